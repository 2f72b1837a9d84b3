"""One `Inspector` for each kind of program."""

from collections.abc import Sequence
from typing import Any

from npujax.golden.inspector import Inspector
from npujax.golden.kinds.graph import GraphInspector
from npujax.golden.kinds.kernel import KernelInspector
from npujax.runtime.graphs.program import Program
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.runnable import Runnable

_INSPECTORS: dict[type, type[Inspector]] = {Program: GraphInspector, KernelFunction: KernelInspector}


def inspector_of(runnable: Runnable, arguments: Sequence[Any]) -> Inspector:
    return _INSPECTORS[type(runnable)](runnable, arguments)
