"""One `Batcher` for each kind of program."""

from collections.abc import Callable
from typing import Any

from npujax.runtime.api import runnable_of
from npujax.runtime.graphs.program import Program
from npujax.runtime.kernels.function import KernelFunction
from npujax.sweeps.batcher import Batcher
from npujax.sweeps.kinds.graph import GraphBatcher
from npujax.sweeps.kinds.kernel import KernelBatcher

_BATCHERS: dict[type, Callable[[Any], Batcher]] = {Program: GraphBatcher, KernelFunction: KernelBatcher}


def batcher_of(program: Any, **options: Any) -> Batcher:
    """Return the batcher of whatever users may pass as a program, with these options applied."""
    runnable = runnable_of(program, **options)
    return _BATCHERS[type(runnable)](runnable)
