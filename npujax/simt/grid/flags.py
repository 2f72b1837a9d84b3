"""Cross-core flags and barriers between cores, in a run that may suspend cores.

A wait stalls its whole core here, where the chip stalls one pipe. `kernel/passes/waits.py` narrows that gap,
but a wait that never ends here does not prove a deadlock. So a traced run lets it pass, and the checker
judges.

The flags within a block are counters, as `memory/cross_core.py` defines them. Cores of all blocks come
together at a *meeting*, which is a barrier or a flag in the mode `INTER_BLOCK`. A core leaves one once every
core has arrived more often than it has itself left.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.faults import Fault
from npujax.memory.cross_core import CROSS_CORE_IDS, FlagMode, id_count, reach
from npujax.memory.events import SyncKind
from npujax.ops.faults import NO_FAULT
from npujax.ops.indexing import take
from npujax.simt.grid import reporting, scheduling, tracing
from npujax.simt.grid.lane import BARRIERS, MEETINGS, Lane
from npujax.targets import CoreKind


def sync(lane: Lane, statement: ir.Sync) -> None:
    """Run a sync call. Within one core, program order satisfies it, and only the checker cares."""
    if statement.kind is SyncKind.CROSS_CORE_SET:
        _set(lane, statement)
    elif statement.stalls:
        _wait(lane, statement)
    if ir.WaitPart.ISSUE in statement.part:
        tracing.signal(lane, statement, *statement.ids)


def barrier(lane: Lane, statement: ir.Barrier) -> None:
    """Suspend the core until all that meet here have come to a barrier. It need not be the same one."""
    if lane.thread is not None or not lane.may_suspend:
        scheduling.barrier(lane, statement)
        return
    kinds = frozenset(statement.among).intersection(lane.run.analysis.module.cores)
    meeting = CROSS_CORE_IDS + BARRIERS.index(kinds)
    _arrive(lane, meeting)
    is_resumed = scheduling.resume(lane, statement)
    is_absent = _absent_cores(lane, meeting, kinds)
    must_wait = lane.active & is_absent.any()
    # A core that is stuck elsewhere is the cause, so it gets a round in which to report that first.
    is_final = lane.status.idle_rounds > scheduling.HOPELESS
    awaited = lane.across(must_wait & is_absent).reshape(len(lane.cores), lane.run.blocks, -1)
    is_block_awaited = awaited.any((0, 2))
    count = lane.across(must_wait).sum(dtype=np.int32)
    reporting.fault(lane, statement, Fault.OWN, is_final & take(is_block_awaited, lane.block), count)
    scheduling.suspend(lane, statement, must_wait)
    _depart(lane, meeting)
    scheduling.note_progress(lane, is_resumed & lane.active)
    tracing.signal(lane, statement)


def _set(lane: Lane, statement: ir.Sync) -> None:
    if statement.mode is FlagMode.INTER_BLOCK:
        _arrive(lane, _id(lane, statement))
        return
    sent = _by_block(lane, lane.active & _partners(lane, statement))
    lane.update(flags=lane.status.flags + sent)


def _wait(lane: Lane, statement: ir.Sync) -> None:
    scheduling.resume(lane, statement)
    flag = _id(lane, statement)
    if statement.mode is FlagMode.INTER_BLOCK:
        _stall(lane, statement, _absent_cores(lane, flag, frozenset({lane.kind})).any())
        _depart(lane, flag)
        return
    partners = _partners(lane, statement)
    by_receiver = lane.status.flags.swapaxes(1, 2).reshape(lane.run.cores, -1, CROSS_CORE_IDS)
    counts = lax.dynamic_index_in_dim(by_receiver, lane.core, keepdims=False)
    _stall(lane, statement, (partners & (counts <= 0)).any())
    taken = _by_block(lane, lane.active & partners).swapaxes(1, 2)
    lane.update(flags=lane.status.flags - taken)


def _stall(lane: Lane, statement: ir.Sync, is_unset: jax.Array) -> None:
    """Suspend the core if its flag is not set."""
    must_wait = lane.active & is_unset
    is_stuck = must_wait & scheduling.is_hopeless(lane)
    if not lane.run.traces:
        reporting.fault(lane, statement, Fault.OWN, is_stuck, _id(lane, statement))
    elif lane.run.can_fault:
        _note_stall(lane, statement, is_stuck)
        must_wait &= ~is_stuck
    scheduling.suspend(lane, statement, must_wait)
    scheduling.note_progress(lane, lane.active)


def _note_stall(lane: Lane, statement: ir.Sync, is_stuck: jax.Array) -> None:
    """Keep the fault of the first wait that is let pass, without ending the run."""
    reporting.flush(lane)
    before = lane.status
    reporting.fault(lane, statement, Fault.OWN, is_stuck, _id(lane, statement))
    reporting.flush(lane)
    found = jnp.append(lane.status.site, lane.status.details)
    is_first = (before.site == NO_FAULT) & (before.stall[0] == NO_FAULT)
    lane.status = before._replace(stall=jnp.where(is_first, found, before.stall))


def _id(lane: Lane, statement: ir.Sync) -> jax.Array:
    return lane.integer(statement.ids[0]).astype(np.int32)


def _partners(lane: Lane, statement: ir.Sync) -> jax.Array:
    """Return for each place in the block and each flag whether the call names them."""
    cores = lane.run.analysis.module.cores
    ids = id_count(lane.kind, statement.mode)
    table = np.zeros((ids, len(cores), CROSS_CORE_IDS), bool)
    for given_id in range(ids):
        flag, places, _ = reach(cores, cores.index(lane.kind), statement.mode, given_id)
        table[given_id, places, flag] = True
    (given,) = statement.ids
    if isinstance(given, ir.Const):
        return jnp.asarray(table[int(given.value) % ids])
    return lax.dynamic_index_in_dim(table, _id(lane, statement), keepdims=False)


def _by_block(lane: Lane, own: jax.Array) -> jax.Array:
    """Return each core's booleans as counts, by block and by place. Cores of the other kind get zeros."""
    cores = lane.run.analysis.module.cores
    first = cores.index(lane.kind)
    count = cores.count(lane.kind)
    everyones = lane.across(own).reshape(lane.run.blocks, count, *own.shape).astype(np.int32)
    padding = [(0, 0) for _ in everyones.shape]
    padding[1] = (first, len(cores) - first - count)
    return jnp.pad(everyones, padding)


def _at_meeting(lane: Lane, meeting: int | jax.Array) -> jax.Array:
    """Return by core and meeting a 1 for each active core."""
    is_named = lax.iota(np.int32, MEETINGS) == meeting
    return _by_block(lane, lane.active & is_named).reshape(lane.run.cores, MEETINGS)


def _arrive(lane: Lane, meeting: int | jax.Array) -> None:
    lane.update(arrivals=lane.status.arrivals + _at_meeting(lane, meeting))


def _depart(lane: Lane, meeting: int | jax.Array) -> None:
    lane.update(departures=lane.status.departures + _at_meeting(lane, meeting))


def _absent_cores(lane: Lane, meeting: int | jax.Array, kinds: frozenset[CoreKind]) -> jax.Array:
    """Return for each core whether it is of these kinds, and has yet to come to the lane's next meeting."""
    run = lane.run
    is_invited = np.tile([kind in kinds for kind in run.analysis.module.cores], run.blocks)
    arrivals = take(lane.status.arrivals.ravel(), lax.iota(np.int32, run.cores) * MEETINGS + meeting)
    departures = take(lane.status.departures.ravel(), lane.core * MEETINGS + meeting)
    return is_invited & (arrivals <= departures)
