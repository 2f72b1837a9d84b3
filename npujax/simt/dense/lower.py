"""Turns a dense program into JAX.

It only notices a fault, and the grid then says what and where. If an assumption fails or a loop may be too
long, the grid gives the results too.
"""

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
from npujax.ops.batching import anywhere
from npujax.ops.evaluate import Evaluator
from npujax.ops.faults import NO_FAULT, Faults, Outcome
from npujax.ops.numerics import Path
from npujax.simt.common.buffers import decoded_outputs, initial_memory, output_cells, scalar_arguments
from npujax.simt.common.memory import is_cpu
from npujax.simt.common.run import Run
from npujax.simt.dense import (
    calls,
    elementwise,
    moves,
    nodes,
    recomputation,
    repetition,
    scans,
    schedule,
)
from npujax.simt.dense.frame import Frame, Spent
from npujax.simt.dense.program import DenseProgram
from npujax.simt.dense.step_count import most_steps
from npujax.simt.grid.lower import run_grid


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
    cpu = schedule.CpuSchedule(
        program.patterns,
        cells=lambda buffer: frame.memory[buffer].size,
        retries=numerics.path is Path.EXACT and numerics.has_fast_path and not numerics.native,
        copies_tensors=frame.run.has_sliced_arguments,
    )
    return cpu.scheduled(program.body)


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


_HANDLERS: dict[type[nodes.Node], Callable[[Frame, Any], None]] = {
    nodes.Constant: elementwise.constant,
    nodes.Holds: elementwise.holds,
    nodes.Compute: elementwise.compute,
    nodes.Select: elementwise.select,
    nodes.Stack: elementwise.stack,
    nodes.Pick: elementwise.pick,
    nodes.Resize: elementwise.resize,
    nodes.Assert: elementwise.check,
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
