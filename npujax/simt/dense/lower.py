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
from npujax.simt.common.memory import is_cpu
from npujax.simt.common.run import Run
from npujax.simt.dense import boxes, calls, moves, nodes, recomputation, repetition, scans, schedule
from npujax.simt.dense.frame import Frame, LaneFlags, Spent
from npujax.simt.dense.indices import StaticIndex, along, points, shape_of, without_serial
from npujax.simt.dense.program import DenseProgram
from npujax.simt.dense.step_count import most_steps
from npujax.simt.grid.lower import run_grid

# XLA computes each part of a concatenation by itself, and so repeats what they share. Selects share it.
_MOST_CONCATENATED = 4
_WORTH_A_FENCE = 2**17  # lanes


def run_dense(run: Run, program: DenseProgram, arguments: Sequence[jax.Array]) -> Outcome:
    """Return the final value of each output."""
    frame = _initial_frame(run, program, arguments)
    _execute(frame, _scheduled(frame))
    if program.whiles and not frame.is_tangent:
        frame.math.needs_exact.append(_most_steps(frame) > run.max_steps)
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
    if _may_give_up(program) and not frame.is_tangent:
        on_grid = partial(run_grid, run, arguments)
        outcome = lax.cond(anywhere(has_failed), lambda: on_grid()[:2], lambda: (results, run.faultless))
        return Outcome(*outcome)

    def locate() -> Faults:
        faults = run_grid(run, [lax.stop_gradient(argument) for argument in arguments]).faults
        assert faults is not None
        site = jnp.where(has_failed & ~faults.failed, np.int32(UNLOCATED), faults.site)
        return Faults(jnp.where(has_failed, site, NO_FAULT), faults.details, run.analysis.describe)

    return Outcome(results, lax.cond(anywhere(has_failed), locate, lambda: run.faultless))


def _scheduled(frame: Frame) -> nodes.Body:
    program = frame.program
    numerics = frame.run.numerics
    if frame.is_tangent or not is_cpu():  # in chunks, each would have a cotangent for a whole tensor
        return program.body
    retries = numerics.path is Path.EXACT and numerics.has_fast_path and not numerics.native
    return schedule.for_a_cpu(
        program.body,
        program.patterns,
        lambda buffer: frame.memory[buffer].size,
        copies_tensors=frame.run.has_sliced_arguments,
        retries=retries,
    )


def _initial_frame(run: Run, program: DenseProgram, arguments: Sequence[jax.Array]) -> Frame:
    values = scalar_arguments(run, arguments)
    arrays = {array: values[variable] for variable, array in program.scalars.items()}
    memory = initial_memory(run, arguments)
    math = Evaluator(run.numerics)
    for buffer, cells in memory.items():
        if buffer in program.patterns.overwritten:
            memory[buffer] = jnp.zeros_like(cells)
        if buffer in program.patterns.summed and run.is_fast:
            math.require_ordinary(math.from_memory(cells, buffer.cell))
    repeated = tuple(dict.fromkeys(loop.label for loop in _repeats(program)))
    counted = repeated if program.whiles else ()
    spent = Spent(jnp.int32(0) if program.fallbacks else None, [jnp.int64(0) for _ in counted])
    may_fold_flags = not repeated and not program.fallbacks
    return Frame(run, program, math, memory, arrays, counted, spent, may_fold_flags)


def _repeats(program: DenseProgram) -> list[nodes.Repeat]:
    return [node for node in nodes.walk(program.body) if isinstance(node, nodes.Repeat)]


def _most_steps(frame: Frame) -> jax.Array:
    program = frame.program
    trips: dict[ir.Label, Any] = dict(program.most_trips)
    for label, most in zip(frame.counted, frame.spent.trips, strict=True):
        trips[label] = jnp.maximum(most, trips.get(label, 0)).astype(np.float64)
    on_grid = frame.spent.on_grid
    steps = jnp.float64(most_steps(program.source, program.whiles, trips))
    return steps if on_grid is None else steps + on_grid


def _may_give_up(program: DenseProgram) -> bool:
    """Whether a flag may be set with no fault, since an assumption fails or a loop may be too long."""
    return bool(program.whiles) or program.has_assumptions or any(loop.going for loop in _repeats(program))


def _may_fault(run: Run, program: DenseProgram) -> bool:
    """Whether a run must test for a fault.

    The tangent path runs beside an exact one, which finds the failed checks. So on that path only a loop that
    is too long, or a launch on the grid, counts.
    """
    kinds = {type(node) for node in nodes.walk(program.body)}
    if nodes.Repeat in kinds or nodes.OnGrid in kinds:
        return True
    return (nodes.Assert in kinds or bool(program.whiles)) and run.numerics.path is not Path.TANGENT


def _execute(frame: Frame, body: nodes.Body) -> None:
    for node in body:
        _HANDLERS[type(node)](frame, node)


def _constant(frame: Frame, node: nodes.Constant) -> None:
    dtype = node.result.dtype
    if isinstance(node.value, StaticIndex):
        frame.define(
            node.result, Encoded(frame.index(node.value, node.result.axes).astype(dtype.numpy), dtype)
        )
    else:
        frame.define(node.result, frame.math.constant(node.value.value, dtype))


def _holds(frame: Frame, node: nodes.Holds) -> None:
    frame.define(node.result, Encoded(frame.holds(node.condition, node.result.axes), node.result.dtype))


def _compute(frame: Frame, node: nodes.Compute) -> None:
    statement = node.statement
    dtype = node.result.dtype
    axes = node.result.axes
    _materialise_broadcast(frame, node)
    math = frame.math.nested()
    active = None if node.active.is_always else frame.any_active(node.active, axes)
    operands = [frame.get(operand, axes) for operand in node.inputs]
    if isinstance(statement, ir.Apply):
        result = math.apply(statement.op, *operands, active=active)
    elif isinstance(statement, ir.Cast):
        result = math.cast(operands[0], dtype, statement.rounding, statement.overflow, active)
    else:
        result = math.bitcast(operands[0], dtype, statement.at, active)
    frame.define(node.result, result)
    frame.lane_flags += (LaneFlags(flags, axes, node.active) for flags in math.needs_exact)


def _materialise_broadcast(frame: Frame, node: nodes.Compute) -> None:
    """Keep XLA from computing a small float operand again for each element of a much larger result."""
    lanes = points(node.result.axes)
    for operand in node.inputs:
        is_computed = operand.dtype.is_float and not frame.arrays[operand].is_raw
        if (
            is_computed
            and lanes >= _WORTH_A_FENCE
            and 1 < points(operand.axes) <= lanes // 8
            and not frame.is_tangent
        ):
            frame.materialise(operand)


def _select(frame: Frame, node: nodes.Select) -> None:
    axes = node.result.axes
    chosen = frame.get(node.chosen, axes)
    otherwise = frame.get(node.otherwise, axes)
    frame.define(node.result, frame.math.select(frame.holds(node.condition, axes), chosen, otherwise))


def _stack(frame: Frame, node: nodes.Stack) -> None:
    axes = node.result.axes
    values = [frame.get(value, axes) for value in node.values]
    if len(values) <= _MOST_CONCATENATED:
        shape = [1 if axis == node.axis else axis.size for axis in axes]
        parts = [value.moved(jnp.broadcast_to(value.array, shape)) for value in values]
        frame.define(node.result, frame.math.concatenate(parts, axes.index(node.axis)))
        return
    positions = frame.index(along(node.axis), axes)
    result = values[0]
    for number, value in enumerate(values[1:], start=1):
        result = frame.math.select(positions == number, value, result)
    frame.define(node.result, result)


def _pick(frame: Frame, node: nodes.Pick) -> None:
    value = frame.get(node.value, node.value.axes)
    number = node.value.axes.index(node.axis)
    frame.define(node.result, value.moved(lax.index_in_dim(value.array, node.index, number, keepdims=False)))


def _resize(frame: Frame, node: nodes.Resize) -> None:
    if node.starts and frame.indices:
        frame.materialise(node.value)  # LLVM vectorises nothing that reads a step's slice at several places
    places = sorted({(axis.place, axis.number) for axis in node.value.axes + node.result.axes})
    old_sizes = {(axis.place, axis.number): axis.size for axis in node.value.axes}
    new_sizes = {(axis.place, axis.number): axis.size for axis in node.result.axes}
    value = frame.arrays[node.value]
    array = value.array.reshape([old_sizes.get(place, 1) for place in places])
    array = array[tuple(slice(node.starts.get(place), None) for place, _ in places)]
    array = boxes.resized(array, [new_sizes.get(place, 1) for place in places])
    frame.define(node.result, value.moved(array.reshape(shape_of(node.result.axes))))


def _assert(frame: Frame, node: nodes.Assert) -> None:
    axes = without_serial(node.condition.axes)
    fails = frame.any_active(node.active, axes) & ~frame.holds(node.condition, axes)
    frame.lane_flags.append(LaneFlags(fails, axes, node.active))


_HANDLERS: dict[type[nodes.Node], Callable[[Frame, Any], None]] = {
    nodes.Constant: _constant,
    nodes.Holds: _holds,
    nodes.Compute: _compute,
    nodes.Select: _select,
    nodes.Stack: _stack,
    nodes.Pick: _pick,
    nodes.Resize: _resize,
    nodes.Assert: _assert,
    nodes.Read: moves.read,
    nodes.Write: moves.write,
    nodes.Update: moves.update,
    nodes.Call: calls.call,
    nodes.InWarp: calls.in_warp,
    nodes.OnGrid: calls.on_grid,
    nodes.Retried: partial(recomputation.retried, execute=_execute),
    nodes.Steps: partial(scans.steps, execute=_execute),
    nodes.Repeat: partial(repetition.repeat, execute=_execute),
}
