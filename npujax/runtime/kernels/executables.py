"""Chooses how a launch runs: as a dense plan if it is large and has one, and otherwise on the grid."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.ops.elementwise import OPS
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Numerics, Path
from npujax.runtime.arrays import is_traced
from npujax.runtime.executable import Executable
from npujax.simt.dense.lower import run_plan
from npujax.simt.dense.planner import Plan, plan, steering_scalars
from npujax.simt.dense.state import Setting
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.loops import ITERATIONS_PER_STEP
from npujax.simt.grid.lower import run_grid
from npujax.simt.grid.memory import scatters_in_order

LARGE = 2**16  # elements in all tensors; below that, a launch is quick on the grid
MAX_PLANS = 4  # each is compiled for its own scalars; launches with yet others share the grid's compilation
CACHED_LANES = 2**16
_TAME = {"add", "sub", "mul", "square", "fma", "neg", "abs", "relu"}  # ops with finite slopes at zero
_TAME |= {name for name, op in OPS.items() if op.chooses}


class _Choice(NamedTuple):
    executable: Executable
    unread: frozenset[int]  # the arguments whose contents do not matter


class Executables:
    """Those of one kernel, with its shapes and options settled. All give the same bits."""

    def __init__(self, run: Run) -> None:
        self._run, parameters = run, run.analysis.module.parameters
        self._is_tame = all(map(_has_finite_slopes, run.analysis.statements))  # a guard may drop any value
        grid = Executable(
            lambda numerics, arrays: run_grid(dataclasses.replace(run, numerics=numerics), arrays),
            run.numerics,
            try_fast=not run.analysis.prints,  # a second try would print again
            native_slopes=self._is_tame,
            faultless=run.faultless,
        )
        self._grid = _Choice(grid, frozenset())
        self._is_large = sum(math.prod(parameter.shape) for parameter in parameters) >= LARGE
        steering = steering_scalars(run.analysis) if self._is_large else []
        self._steering = {
            n: p.holds
            for n, p in enumerate(parameters)
            if isinstance(p.holds, ir.Var) and p.holds in steering
        }
        self._planned: dict[tuple[int, ...], _Choice] = {}

    def __call__(self, arrays: Sequence[Any]) -> Outcome:
        if not self._is_large:
            return self._grid.executable(*arrays)
        executable, unread = self._choose(arrays)
        # A placeholder saves copying in a NumPy array that the kernel only overwrites.
        return executable(
            *(np.False_ if n in unread and type(x) is np.ndarray else x for n, x in enumerate(arrays))
        )

    def _choose(self, arrays: Sequence[Any]) -> _Choice:
        if self._run.order_seed is not None or any(is_traced(arrays[number]) for number in self._steering):
            return self._grid
        numbers = tuple(int(np.asarray(arrays[number])) for number in self._steering)
        if numbers not in self._planned and len(self._planned) < MAX_PLANS:
            self._planned[numbers] = self._with_plan(numbers) or self._grid
        return self._planned.get(numbers, self._grid)

    def _with_plan(self, numbers: tuple[int, ...]) -> _Choice | None:
        run, scalars = self._run, tuple(zip(self._steering.values(), numbers, strict=True))
        step = CACHED_LANES if scatters_in_order() else None
        setting = Setting(run.blocks, scalars, ITERATIONS_PER_STEP * run.max_steps, step)
        if (usual := plan(run.analysis, setting)) is None:
            return None

        def computation(numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
            pairs = zip(arrays, run.analysis.module.parameters, strict=True)
            arrays = [x if x.shape == p.shape else jnp.zeros(p.shape, p.dtype.numpy) for x, p in pairs]
            chosen: Plan | None = usual
            if numerics.path is Path.TANGENT:  # each step of a loop would have a cotangent for a whole tensor
                chosen = plan(run.analysis, dataclasses.replace(setting, step=None))
            return run_plan(dataclasses.replace(run, numerics=numerics), chosen or usual, arrays)

        buffers = [run.analysis.layout.get(p.holds) for p in run.analysis.module.parameters]  # type: ignore[arg-type]
        unread = frozenset(number for number, buffer in enumerate(buffers) if buffer in usual.overwritten)
        executable = Executable(
            computation, run.numerics, native_slopes=self._is_tame, faultless=run.faultless
        )
        return _Choice(executable, unread)


def _has_finite_slopes(part: ir.Statement | ir.Formula) -> bool:
    """Whether it keeps them where a subnormal operand is flushed to zero."""
    match part:
        case ir.Apply():
            return part.op in _TAME or not part.result.dtype.is_float
        case ir.TileApply(rule="map"):
            return all(map(_has_finite_slopes, part.settings))
        case ir.Step():
            return part.op in _TAME and all(map(_has_finite_slopes, part.inputs))
        case ir.Convert():
            return _has_finite_slopes(part.operand)
    return True
