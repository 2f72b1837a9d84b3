"""Compiles a kernel on the engine that `simt.selection` chooses, and keeps what it has compiled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.elementwise import OPS
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Numerics, Path
from npujax.runtime.arrays import is_traced
from npujax.runtime.executable import Executable
from npujax.runtime.kernels.specialisation import Specialiser, Values
from npujax.runtime.shifted import is_large_numpy
from npujax.simt import selection
from npujax.simt.common.run import Run
from npujax.simt.declined import Declined
from npujax.simt.dense.lower import run_dense
from npujax.simt.dense.program import DenseProgram
from npujax.simt.dense.state import LaunchConfig
from npujax.simt.grid.lower import run_grid

# The ops whose slopes stay finite where a subnormal operand is flushed to zero.
_FINITE_SLOPES = {"add", "sub", "mul", "square", "fma", "neg", "abs", "relu"}
_FINITE_SLOPES |= {name for name, op in OPS.items() if op.chooses}


class _Compiled(NamedTuple):
    executable: Executable
    unread: frozenset[int] = frozenset()  # the arguments whose contents do not matter


class Executables:
    """Runs one kernel, whose shapes and options are settled, on either engine. Both give the same bits."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._native_slopes = all(map(_has_finite_slopes, run.analysis.statements))
        grid = Executable(
            lambda numerics, arrays: run_grid(dataclasses.replace(run, numerics=numerics), arrays),
            run.numerics,
            try_fast=not run.analysis.prints,  # a second try would print again
            native_slopes=self._native_slopes,
            faultless=run.faultless,
        )
        self._grid = _Compiled(grid)
        self._may_be_dense = not selection.declined_for_any_scalars(run.analysis)
        self._constants = selection.specialisation_constants(run.analysis) if self._may_be_dense else {}
        self._by_constants: dict[tuple[Values, bool], _Compiled] = {}
        self._specialiser = Specialiser()

    def __call__(self, arrays: Sequence[Any]) -> Outcome:
        if not self._may_be_dense:
            return self._grid.executable(*arrays)
        executable, unread = self._compiled_for(arrays)
        arguments = list(arrays)
        for number in unread:
            if type(arguments[number]) is np.ndarray:
                arguments[number] = np.False_  # saves copying in an array that the kernel only overwrites
        return executable(*arguments)

    def _compiled_for(self, arrays: Sequence[Any]) -> _Compiled:
        scalars = (arrays[number] for number in self._constants)
        given = tuple(None if is_traced(scalar) else int(np.asarray(scalar)) for scalar in scalars)
        key = (self._specialiser.constants_for(given), any(map(is_large_numpy, arrays)))
        if key not in self._by_constants:
            self._by_constants[key] = self._compile(*key)
        return self._by_constants[key]

    def _compile(self, values: Values, has_sliced_arguments: bool) -> _Compiled:
        run = dataclasses.replace(self._run, has_sliced_arguments=has_sliced_arguments)
        analysis = run.analysis
        parameters = analysis.module.parameters
        pairs = zip(self._constants.values(), values, strict=True)
        constants = tuple((variable, value) for variable, value in pairs if value is not None)
        config = LaunchConfig(
            run.blocks, constants, ITERATIONS_PER_STEP * run.max_steps, run.order_seed is not None
        )
        program = selection.choose(analysis, config)
        if isinstance(program, Declined):
            return self._grid

        @functools.cache
        def for_derivatives() -> DenseProgram | Declined:
            return selection.choose(analysis, dataclasses.replace(config, for_derivatives=True))

        def computation(numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
            arguments = [
                array if array.shape == parameter.shape else jnp.zeros(parameter.shape, parameter.dtype.numpy)
                for array, parameter in zip(arrays, parameters, strict=True)
            ]
            on_path = dataclasses.replace(run, numerics=numerics)
            chosen = for_derivatives() if numerics.path is Path.TANGENT else program
            if isinstance(chosen, Declined):
                return run_grid(on_path, arguments)
            return run_dense(on_path, chosen, arguments)

        buffers = () if program.has_assumptions else program.patterns.overwritten
        overwritten = {allocation for buffer in buffers for allocation in buffer.allocations}
        unread = frozenset(number for number, each in enumerate(parameters) if each.holds in overwritten)
        executable = Executable(
            computation, run.numerics, native_slopes=self._native_slopes, faultless=run.faultless
        )
        return _Compiled(executable, unread)


def _has_finite_slopes(statement: ir.Statement) -> bool:
    """Whether a statement's derivative is safe in float32 instructions, even if its result is dropped."""
    if isinstance(statement, ir.Apply) and statement.result.dtype.is_float:
        return statement.op in _FINITE_SLOPES
    if isinstance(statement, ir.Call) and any(result.dtype.is_float for result in statement.outputs):
        return ARRAY_OPS[statement.op].has_finite_slopes
    return True
