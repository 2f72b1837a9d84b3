"""`for` and `while`. One `lax` loop runs while any lane is still in it; the others are masked."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.kernel.analysis.faults import Fault
from npujax.kernel.analysis.loops import INNER_ITERATIONS_PER_STEP, ITERATIONS_PER_STEP, static_trips
from npujax.ops.arrays import Encoded
from npujax.simt.common.loops import iteration_count
from npujax.simt.common.memory import differs
from npujax.simt.grid import reporting, scheduling
from npujax.simt.grid.lane import ITERATION, Execute, Lane
from npujax.simt.grid.repetition import repeat

# A loop that reads shared memory gives way after this many iterations in which no lane left it.
TIME_SLICE = 4096
POLL_SLICE = 16  # the same for a loop that polls one cell, since it may give up long before `TIME_SLICE`
MAX_VECTORISED_LANES = 2**22  # limits threads times iterations, and so the memory that one step takes


def for_loop(lane: Lane, loop: ir.For, execute: Execute) -> None:
    run = lane.run
    trips = static_trips(loop)
    is_independent = run.is_fast and loop in run.analysis.independent
    if trips and is_independent and len(lane.cores) * lane.threads * trips <= MAX_VECTORISED_LANES:
        _vectorised(lane, loop, trips, execute)
    elif lane.may_suspend and _waits_for_cores(lane, loop):
        _one_iteration_a_round(lane, loop, execute)
    elif lane.may_suspend or ir.escapes(loop.body):
        _until_all_leave(lane, loop, execute)
    else:
        _counted(lane, loop, execute)


def _iteration_count(lane: Lane, loop: ir.For) -> jax.Array:
    return iteration_count(*map(lane.integer, (loop.start, loop.stop, loop.step)))


def _position(lane: Lane, loop: ir.For, count: jax.Array) -> jax.Array:
    return lane.integer(loop.start) + count * lane.integer(loop.step)


def _one_iteration(lane: Lane, loop: ir.For, execute: Execute) -> None:
    lane.define_integer(loop.result, _position(lane, loop, lane.integer(loop.count)))
    execute(lane, loop.body)
    lane.define_integer(loop.count, lane.integer(loop.count) + 1)


def _require_not_too_long(lane: Lane, loop: ir.For, is_too_long: jax.Array, iterations: jax.Array) -> None:
    trips = static_trips(loop)
    if trips is None or trips > ITERATIONS_PER_STEP * lane.run.max_steps:
        reporting.fault(lane, loop, Fault.TOO_MANY_STEPS, is_too_long, iterations)


def _waits_for_cores(lane: Lane, loop: ir.For) -> bool:
    """Whether a loop's own code waits for flags or at barriers, and never for memory to change."""
    watches = lane.run.analysis.watches
    return lane.thread is None and not any(each in watches for each in ir.walk((loop,)))


def _one_iteration_a_round(lane: Lane, loop: ir.For, execute: Execute) -> None:
    """Run a loop in which cores hand work to each other. The rounds repeat it, so it needs no `lax` loop."""
    own_count = _iteration_count(lane, loop)
    lane.define_integer(loop.count, jnp.int64(0))
    lane.leave(loop.label, lane.active & (own_count == 0))
    scheduling.resume(lane, loop)
    scheduling.note_progress(lane, lane.active)
    _one_iteration_or_leave(lane, loop, own_count, execute)
    scheduling.suspend(lane, loop, lane.active)
    lane.arrive(loop.label)


def _one_iteration_or_leave(lane: Lane, loop: ir.For, own_count: jax.Array, execute: Execute) -> None:
    """Run an iteration, after which the lanes that have made their last one leave the loop."""
    entered = lane.active
    _one_iteration(lane, loop, execute)
    done = lane.integer(loop.count)
    lane.leave(loop.label, lane.active & (done >= own_count))
    is_too_long = lane.active & (done > ITERATIONS_PER_STEP * lane.run.max_steps)
    _require_not_too_long(lane, loop, is_too_long, own_count)
    if lane.in_while:
        spends_step = lane.anyone(entered & (done % INNER_ITERATIONS_PER_STEP == 0))
        lane.update(steps=lane.status.steps + spends_step)


def _until_all_leave(lane: Lane, loop: ir.For, execute: Execute) -> None:
    """Run a loop that lanes may leave early, or be suspended in."""
    own_count = _iteration_count(lane, loop)
    polls = loop in lane.run.analysis.watches

    def iteration(quiet: jax.Array) -> jax.Array:
        """`quiet` counts the iterations since a lane last left."""
        entered = lane.active
        _one_iteration_or_leave(lane, loop, own_count, execute)
        if not polls:
            return quiet
        quiet = jnp.where(lane.anyone(entered != lane.active), np.int32(0), quiet + 1)
        scheduling.note_progress(lane, entered)
        scheduling.suspend_or_fault(lane, loop, lane.active & (quiet >= POLL_SLICE))
        return quiet

    lane.define_integer(loop.count, jnp.int64(0))
    lane.leave(loop.label, lane.active & (own_count == 0))
    if polls and lane.may_suspend:
        scheduling.resume(lane, loop)
    labels = [loop.label, *ir.escapes((loop,))]
    repeat(lane, (loop,), iteration, jnp.int32(0), labels=labels, trips=static_trips(loop))
    lane.arrive(loop.label)


def _counted(lane: Lane, loop: ir.For, execute: Execute) -> None:
    """Run a loop that no lane leaves early. Its steps are known, so no mask has to be carried or reduced."""
    run = lane.run
    entered = lane.active
    own_count = jnp.where(entered, _iteration_count(lane, loop), 0)
    # A loop that is too long still starts, since a bad index in it tells more than its length does.
    is_too_long = own_count > ITERATIONS_PER_STEP * run.max_steps
    most = lane.across(jnp.where(is_too_long, min(TIME_SLICE, run.max_steps), own_count)).max()
    if lane.in_while:
        spent = lane.status.steps + most // INNER_ITERATIONS_PER_STEP
        lane.update(steps=jnp.minimum(spent, run.max_steps).astype(np.int32))

    def iteration(_: None) -> None:
        lane.active = lane.integer(loop.count) < own_count
        _one_iteration(lane, loop, execute)
        lane.active = lane.integer(loop.count) < most

    lane.define_integer(loop.count, jnp.int64(0))
    lane.active = most > 0
    repeat(lane, (loop,), iteration, trips=static_trips(loop), is_uniform=True)
    _require_not_too_long(lane, loop, is_too_long, own_count)
    lane.active = entered


def _vectorised(lane: Lane, loop: ir.For, trips: int, execute: Execute) -> None:
    """Run all iterations at once, as a third axis of the grid. Which of them faults first is lost."""
    buffers = written_by(loop.body, lane.run.analysis.layout)
    reporting.flush_needs_exact(lane)

    def iteration(count: jax.Array) -> Any:
        inner = lane.nested(iterations=trips)
        inner.values[loop.result] = Encoded(_position(lane, loop, count), loop.result.dtype)
        execute(inner, loop.body)
        reporting.flush_needs_exact(inner)
        return [inner.memory[buffer] for buffer in buffers], inner.status

    cells, lane.status = jax.vmap(iteration, out_axes=None, axis_name=ITERATION)(lax.iota(np.int64, trips))
    lane.memory |= zip(buffers, cells, strict=True)


def while_loop(lane: Lane, loop: ir.While, execute: Execute) -> None:
    """Run a loop until all lanes leave it. A lane that can get no further by itself gives way."""
    run = lane.run
    watch = run.analysis.watches[loop]

    def iteration(quiet: jax.Array) -> jax.Array:
        """`quiet` counts the iterations since a lane last left."""
        before = lane.status
        entered = lane.active
        someone_resumes = lane.anyone(scheduling.waits_inside(lane, (loop,)))
        old_values = _watched_values(lane, watch.variables)
        lane.update(changed_awaited=jnp.bool_(False))
        execute(lane, loop.body)

        has_changed = jnp.bool_(False)
        for variable, old in old_values.items():
            has_changed |= differs(old, lane.math.for_arithmetic(lane.values[variable]).array).any()
        someone_left = lane.anyone(entered != lane.active)
        has_progress = someone_left | lane.status.changed_awaited | lane.anyone(lane.active & has_changed)
        lane.update(
            steps=lane.status.steps + lane.anyone(lane.active),
            changed_awaited=before.changed_awaited | lane.status.changed_awaited,
            advanced=before.advanced | has_progress | (someone_resumes & lane.status.advanced),
        )
        is_too_long = lane.active & (lane.status.steps > run.max_steps)
        reporting.fault(lane, loop, Fault.TOO_MANY_STEPS, is_too_long, run.max_steps)

        quiet = jnp.where(someone_left, np.int32(0), quiet + 1)
        must_wait = lane.active & ~has_progress
        if lane.may_suspend:
            reporting.fault(lane, loop, Fault.OWN, must_wait & scheduling.is_hopeless(lane))
        if watch.buffers:
            must_wait |= lane.active & (quiet >= (POLL_SLICE if watch.polls else TIME_SLICE))
        scheduling.suspend_or_fault(lane, loop, must_wait)
        return quiet

    if lane.may_suspend:
        scheduling.resume(lane, loop)
    was_in_while = lane.in_while
    lane.in_while = True
    repeat(lane, (loop,), iteration, jnp.int32(0), labels=[loop.label, *ir.escapes((loop,))])
    lane.in_while = was_in_while
    lane.arrive(loop.label)


def _watched_values(lane: Lane, variables: tuple[ir.Var, ...]) -> dict[ir.Var, jax.Array]:
    """Return the values of the watched variables that belong to this lane.

    The variables of the threads of a launch inside the loop are left out, since each launch starts them
    afresh.
    """
    known = {variable: lane.values[variable].array for variable in variables if variable in lane.values}
    return {variable: array for variable, array in known.items() if array.shape == variable.shape}
