"""Cooperative scheduling: lets a lane that waits give way to the others.

Lanes advance together, so one that spins would hold up the very lane that it waits for. It is *suspended*
instead: it remembers its statement and turns inactive, and the others run to the end. Then the kernel runs
another *round*, in which lanes start inactive and resume where they were suspended. Barriers, warp functions
and cross-core flags suspend the lanes whose partners are suspended elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.faults import Fault
from npujax.simt.grid import reporting, tracing
from npujax.simt.grid.lane import Lane

# After this many rounds in which no lane got further:
WARPS_SPLIT = 1  # warp functions stop waiting for their absent lanes
HOPELESS = 2  # whatever still waits is a fault


def suspend(lane: Lane, statement: ir.Statement, must_wait: jax.Array) -> None:
    lane.waiting = jnp.where(must_wait, np.int32(-lane.run.analysis.numbers[statement]), lane.waiting)
    lane.active &= ~must_wait


def resume(lane: Lane, statement: ir.Statement) -> jax.Array:
    """Turn the lane active if it was suspended at this statement, and return whether it was."""
    is_resumed = lane.waiting == lane.run.analysis.numbers[statement]
    lane.waiting = jnp.where(is_resumed, np.int32(0), lane.waiting)
    lane.active |= is_resumed
    return is_resumed


def suspend_or_fault(lane: Lane, statement: ir.Statement, must_wait: jax.Array) -> None:
    """Suspend the lane where `must_wait`. In a run that cannot suspend lanes, report a fault instead."""
    if lane.may_suspend:
        suspend(lane, statement, must_wait)
    else:
        reporting.fault(lane, statement, Fault.OWN, must_wait)


def waits_inside(lane: Lane, body: ir.Body) -> jax.Array:
    """Whether the lane is yet to resume, in this round, at one of these statements or inside it."""
    return _is_among(lane.waiting, lane.run.analysis.numbers_in(body))


def _is_among(number: jax.Array, numbers: range) -> jax.Array:
    return (number >= numbers.start) & (number < numbers.stop)


def note_progress(lane: Lane, has_advanced: jax.Array) -> None:
    lane.update(advanced=lane.status.advanced | lane.anyone(has_advanced))


def is_hopeless(lane: Lane) -> jax.Array:
    return lane.status.idle_rounds >= HOPELESS


def wait_for_group(
    lane: Lane, statement: ir.Statement, any_in_group: Callable[[jax.Array], jax.Array], patience: int
) -> None:
    """Suspend the lane while another of its group may still come here, for up to `patience` idle rounds."""
    if not lane.may_suspend:
        return
    is_resumed = resume(lane, statement)
    may_come = lane.waiting != 0
    if not isinstance(statement, ir.Barrier):  # each arm of a branch has its own active lanes
        for arm in lane.run.analysis.other_arms(statement):
            may_come &= ~_is_among(jnp.abs(lane.waiting), arm)
    must_wait = any_in_group(may_come) & (lane.status.idle_rounds < patience)
    suspend(lane, statement, lane.active & must_wait)
    note_progress(lane, is_resumed & lane.active)


def grid_barrier(lane: Lane, statement: ir.GridBarrier) -> None:
    """Run a barrier of the threads of all blocks."""
    wait_for_group(lane, statement, lane.anyone, patience=HOPELESS)
    present = lane.across(lane.active).sum(dtype=np.int32)
    reporting.fault(lane, statement, Fault.OWN, ~lane.active & (present > 0), present)
    tracing.signal(lane, statement)


def barrier(lane: Lane, statement: ir.Barrier) -> None:
    """Run a barrier of a block's threads, or of cores that advance together."""
    axis = lane.axes[0]
    wait_for_group(lane, statement, lambda flag: lax.all_gather(flag, axis).any(), patience=HOPELESS)
    present = lax.all_gather(lane.active, axis).sum(dtype=np.int32)
    reporting.fault(lane, statement, Fault.OWN, ~lane.active & (present > 0), present)
    tracing.signal(lane, statement)
