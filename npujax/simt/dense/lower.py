"""Turns a dense program into JAX. It only notices a fault, and the grid then says what and where."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.faults import UNLOCATED
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.evaluate import Evaluator
from npujax.ops.faults import NO_FAULT, Faults, Outcome
from npujax.ops.numerics import Path
from npujax.simt.common.buffers import decoded_outputs, initial_memory, output_cells, scalar_arguments
from npujax.simt.common.run import Run
from npujax.simt.dense import calls, moves, nodes, repetition
from npujax.simt.dense.frame import Frame
from npujax.simt.dense.indices import StaticIndex
from npujax.simt.dense.partial_evaluator import DenseProgram
from npujax.simt.grid.lower import run_grid


def run_dense(run: Run, program: DenseProgram, arguments: Sequence[jax.Array]) -> Outcome:
    """Return the final value of each output."""
    frame = _initial_frame(run, program, arguments)
    _execute(frame, program.body)
    results = decoded_outputs(run, output_cells(run, frame.memory))
    if run.is_fast:
        for output, result in zip(run.analysis.outputs, results, strict=True):
            assert isinstance(output.holds, ir.Allocation)
            if run.analysis.layout[output.holds] in frame.unchecked:
                frame.math.check_result(result)
        return Outcome(results, None, frame.needs_exact_or_fault())
    if not _may_fault(run, program):
        return Outcome(results, None)  # so that an eager caller need not wait for a GPU
    has_failed = frame.needs_exact_or_fault()

    def locate() -> Faults:
        faults = run_grid(run, [lax.stop_gradient(argument) for argument in arguments]).faults
        assert faults is not None
        site = jnp.where(has_failed & ~faults.failed, np.int32(UNLOCATED), faults.site)
        return Faults(jnp.where(has_failed, site, NO_FAULT), faults.details, run.analysis.describe)

    return Outcome(results, lax.cond(anywhere(has_failed), locate, lambda: run.faultless))


def _initial_frame(run: Run, program: DenseProgram, arguments: Sequence[jax.Array]) -> Frame:
    values = scalar_arguments(run, arguments)
    arrays = {array: values[variable] for variable, array in program.scalars.items()}
    memory = initial_memory(run, arguments)
    math = Evaluator(run.numerics)
    for buffer, cells in memory.items():
        if buffer in program.overwritten:
            memory[buffer] = jnp.zeros_like(cells)
        if buffer in program.summed and run.is_fast:
            math.require_ordinary(math.from_memory(cells, buffer.cell))
    while_steps = jnp.int32(0) if program.fallbacks else None
    return Frame(run, program, math, memory, arrays, while_steps)


def _may_fault(run: Run, program: DenseProgram) -> bool:
    """Whether a run must test for a fault.

    The tangent path runs beside an exact one, which finds the failed checks. So on that path only a loop that
    is too long, or a launch on the grid, counts.
    """
    kinds = {type(node) for node in nodes.walk(program.body)}
    if nodes.Repeat in kinds or nodes.OnGrid in kinds:
        return True
    return nodes.Assert in kinds and run.numerics.path is not Path.TANGENT


def _execute(frame: Frame, body: nodes.Body) -> None:
    for node in body:
        _HANDLERS[type(node)](frame, node)


def _constant(frame: Frame, node: nodes.Constant) -> None:
    dtype = node.result.dtype
    if isinstance(node.value, StaticIndex):
        frame.define(node.result, Encoded(frame.index(node.value).astype(dtype.numpy), dtype))
    else:
        frame.define(node.result, frame.math.constant(node.value.value, dtype))


def _compute(frame: Frame, node: nodes.Compute) -> None:
    statement = node.statement
    dtype = node.result.dtype
    axes = node.result.axes
    active = frame.any_active(node.mask, axes)
    operands = [frame.get(operand, axes) for operand in node.inputs]
    if isinstance(statement, ir.Apply):
        result = frame.math.apply(statement.op, *operands, active=active)
    elif isinstance(statement, ir.Cast):
        result = frame.math.cast(operands[0], dtype, statement.rounding, statement.overflow, active)
    else:
        result = frame.math.bitcast(operands[0], dtype, statement.at, active)
    frame.define(node.result, result)


def _select(frame: Frame, node: nodes.Select) -> None:
    parts = (node.condition, node.chosen, node.otherwise)
    condition, chosen, otherwise = (frame.get(part, node.result.axes) for part in parts)
    frame.define(node.result, frame.math.select(condition.array, chosen, otherwise))


def _pick(frame: Frame, node: nodes.Pick) -> None:
    value = frame.get(node.value, node.value.axes)
    number = node.value.axes.index(node.axis)
    frame.define(node.result, value.moved(lax.index_in_dim(value.array, node.index, number, keepdims=False)))


def _resize(frame: Frame, node: nodes.Resize) -> None:
    places = sorted({axis.place for axis in node.value.axes + node.result.axes})
    old_sizes = {axis.place: axis.size for axis in node.value.axes}
    new_sizes = {axis.place: axis.size for axis in node.result.axes}
    value = frame.arrays[node.value]
    array = value.array.reshape([old_sizes.get(place, 1) for place in places])
    array = moves.resized(array, [new_sizes.get(place, 1) for place in places])
    frame.define(node.result, value.moved(array.reshape(frame.shape(node.result.axes))))


def _assert(frame: Frame, node: nodes.Assert) -> None:
    axes = node.condition.axes
    frame.math.needs_exact.append(frame.any_active(node.mask, axes) & ~frame.get(node.condition, axes).array)


_HANDLERS: dict[type[nodes.Node], Callable[[Frame, Any], None]] = {
    nodes.Constant: _constant,
    nodes.Compute: _compute,
    nodes.Select: _select,
    nodes.Pick: _pick,
    nodes.Resize: _resize,
    nodes.Assert: _assert,
    nodes.Read: moves.read,
    nodes.Write: moves.write,
    nodes.Update: moves.update,
    nodes.Call: calls.call,
    nodes.InWarp: calls.in_warp,
    nodes.OnGrid: calls.on_grid,
    nodes.Steps: partial(repetition.steps, execute=_execute),
    nodes.Repeat: partial(repetition.repeat, execute=_execute),
}
