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
from npujax.memory.events import SyncKind
from npujax.ops.indexing import take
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
    if lane.run.may_suspend:
        suspend(lane, statement, must_wait)
    else:
        reporting.fault(lane, statement, Fault.OWN, must_wait)


def waits_inside(lane: Lane, body: ir.Body) -> jax.Array:
    """Whether the lane is yet to resume, in this round, at one of these statements or inside it."""
    numbers = [lane.run.analysis.numbers[inner] for inner in ir.walk(body)]
    return (lane.waiting >= numbers[0]) & (lane.waiting <= numbers[-1])


def note_progress(lane: Lane, has_advanced: jax.Array) -> None:
    lane.update(advanced=lane.status.advanced | lane.anyone(has_advanced))


def is_hopeless(lane: Lane) -> jax.Array:
    return lane.status.idle_rounds >= HOPELESS


def wait_for_group(
    lane: Lane, statement: ir.Statement, any_in_group: Callable[[jax.Array], jax.Array], patience: int
) -> None:
    """Suspend the lane while another of its group may still come here, for up to `patience` idle rounds."""
    if not lane.run.may_suspend:
        return
    is_resumed = resume(lane, statement)
    may_come = lane.waiting != 0
    if not isinstance(statement, ir.Barrier):  # each arm of a branch has its own active lanes
        for first, last in lane.run.analysis.other_arms(statement):
            may_come &= (jnp.abs(lane.waiting) < first) | (jnp.abs(lane.waiting) > last)
    must_wait = any_in_group(may_come) & (lane.status.idle_rounds < patience)
    suspend(lane, statement, lane.active & must_wait)
    note_progress(lane, is_resumed & lane.active)


def barrier(lane: Lane, statement: ir.Barrier) -> None:
    axis = lane.axes[0]
    if lane.thread is None and lane.run.may_suspend:
        _wait_at_any_barrier(lane, statement)
    else:
        wait_for_group(lane, statement, lambda flag: lax.all_gather(flag, axis).any(), patience=HOPELESS)
        present = lax.all_gather(lane.active, axis).sum(dtype=np.int32)
        reporting.fault(lane, statement, Fault.OWN, ~lane.active & (present > 0), present)
    tracing.signal(lane, statement)


def all_at_barriers(lane: Lane) -> jax.Array:
    """Whether every core is suspended at some call of `sync_all`."""
    analysis = lane.run.analysis
    numbers = np.array([analysis.numbers[each] for each in analysis.block_barriers], np.int32)
    return ~lane.anyone(~(lane.waiting == numbers).any())


def _wait_at_any_barrier(lane: Lane, statement: ir.Barrier) -> None:
    """Suspend the core until all are at a `sync_all`. They need not all be at the same one."""
    is_resumed = resume(lane, statement)
    is_arriving = lane.active & ~(is_resumed & lane.status.all_at_barriers)
    count = lane.across(is_arriving).sum(dtype=np.int32)
    is_incomplete = count < lane.run.cores
    has_ended = ~lane.active & (lane.waiting == 0)
    never_completes = (count > 0) & is_incomplete & is_hopeless(lane)
    reporting.fault(lane, statement, Fault.OWN, never_completes & has_ended, count)
    suspend(lane, statement, is_arriving & is_incomplete)
    note_progress(lane, is_resumed & lane.active)


def sync(lane: Lane, statement: ir.Sync) -> None:
    """Run a sync call. Within one core, program order satisfies it, and only the checker cares."""
    if statement.kind is SyncKind.CROSS_CORE_SET:
        lane.update(flags_set=_counted(lane, lane.status.flags_set, statement))
    elif statement.kind is SyncKind.CROSS_CORE_WAIT:
        _wait_for_flag(lane, statement)
    tracing.signal(lane, statement, *statement.ids)


def _counted(lane: Lane, counts: jax.Array, statement: ir.Sync) -> jax.Array:
    """Return the counts by core and id, with one more for each active core at the statement's id."""
    is_named = lax.iota(np.int32, ir.CROSS_CORE_IDS) == lane.integer(statement.ids[0]).astype(np.int32)
    return counts + lane.across(lane.active & is_named).reshape(counts.shape)


def _wait_for_flag(lane: Lane, statement: ir.Sync) -> None:
    """Suspend the core until each core of another kind in its block has set the flag once more.

    This stalls the whole core, where the chip stalls one pipe. So a fault here does not prove a deadlock.
    """
    if lane.run.may_suspend:
        resume(lane, statement)
    kinds = lane.run.analysis.module.cores
    flag = lane.integer(statement.ids[0]).astype(np.int32)
    is_partner = take(jnp.array([[a != b for b in kinds] for a in kinds]), lane.core % len(kinds))
    in_block = lane.block * len(kinds) + lax.iota(np.int32, len(kinds))
    sets = take(lane.status.flags_set.ravel(), in_block * ir.CROSS_CORE_IDS + flag)
    passed = take(lane.status.flags_passed.ravel(), lane.core * ir.CROSS_CORE_IDS + flag)
    must_wait = lane.active & (is_partner & (sets <= passed)).any()
    if lane.run.may_suspend:
        reporting.fault(lane, statement, Fault.OWN, must_wait & is_hopeless(lane), flag)
    suspend_or_fault(lane, statement, must_wait)
    lane.update(flags_passed=_counted(lane, lane.status.flags_passed, statement))
    note_progress(lane, lane.active)
