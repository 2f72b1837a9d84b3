"""Compiles templates, and runs launches on them."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from npujax.ops.faults import Outcome
from npujax.runtime.executable import Executable
from npujax.runtime.kernels.templates import Instance
from npujax.simt.common.run import Run
from npujax.simt.grid.lower import run_grid


class CompiledOnce:
    """Wraps a function that compiles for each set of shapes, so that threads wait for one compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: set[tuple[Any, ...]] = set()
        self._lock = threading.Lock()

    def __call__(self, *arrays: Any) -> Any:
        shapes = tuple(map(np.shape, arrays))
        if shapes in self._compiled:
            return self._function(*arrays)
        with self._lock:
            result = self._function(*arrays)
            self._compiled.add(shapes)
        return result


def run_shared(instance: Instance, arrays: Sequence[Any]) -> Outcome | None:
    """Return what the launch's own code would, or None if only that code can tell."""
    results, faults, needs_exact = _executable(instance.shared)(*instance.arguments(arrays))
    if instance.may_have_stopped_early(int(faults.site)):
        return None
    with jax.enable_x64(True), jax.core.eval_context():
        # Copied, so that a small result does not keep its padding alive.
        trimmed = jax.device_put(tuple(result.copy() for result in instance.trimmed(results)))
    return Outcome(trimmed, instance.own_faults(faults), needs_exact)


@functools.lru_cache(maxsize=256)
def _executable(run: Run) -> CompiledOnce:
    executable = Executable(
        lambda numerics, arrays: run_grid(dataclasses.replace(run, numerics=numerics), arrays),
        run.numerics,
        try_fast=not run.analysis.prints,  # a second try would print again
        faultless=run.faultless,
    )
    return CompiledOnce(executable)
