"""Lets lanes that wait on memory yield to the others.

Lanes advance together, so one that spins would hold up the very lane that it waits for. It is *parked*
instead: it notes its statement and turns inactive, and the others run to the end. Then the program runs
another *round*, in which lanes start inactive and wake where they were parked. Barriers and warp functions
park the lanes whose companions are parked elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis import Fault
from npujax.simt.grid import notes
from npujax.simt.grid.lanes import Lane

# After this many rounds in which no lane got further:
WARPS_SPLIT = 1  # warp functions stop waiting for their absent lanes
HOPELESS = 2  # whatever still waits is a fault


def park(lane: Lane, statement: ir.Statement, parking: jax.Array) -> None:
    lane.waiting = jnp.where(parking, np.int32(-lane.run.analysis.numbers[statement]), lane.waiting)
    lane.active &= ~parking


def wake(lane: Lane, statement: ir.Statement) -> jax.Array:
    waking = lane.waiting == lane.run.analysis.numbers[statement]
    lane.waiting = jnp.where(waking, np.int32(0), lane.waiting)
    lane.active |= waking
    return waking


def waits_inside(lane: Lane, statement: ir.Statement) -> jax.Array:
    """Whether the lane is yet to be woken, in this round, inside a compound statement."""
    numbers = [lane.run.analysis.numbers[inner] for inner in ir.walk((statement,))]
    return (lane.waiting >= numbers[0]) & (lane.waiting <= numbers[-1])


def meet(
    lane: Lane, statement: ir.Statement, companions: Callable[[jax.Array], jax.Array], patience: int
) -> None:
    """Go on only together with one's companions."""
    if lane.run.takes_turns:
        woken = wake(lane, statement)
        may_come = lane.waiting != 0
        if not isinstance(statement, ir.Barrier):  # each arm of a branch has its own active lanes
            for first, last in lane.run.analysis.other_arms(statement):
                may_come &= (jnp.abs(lane.waiting) < first) | (jnp.abs(lane.waiting) > last)
        absent = companions(may_come).any() & (lane.status.idle_rounds < patience)
        park(lane, statement, lane.active & absent)
        lane.update(advanced=lane.status.advanced | lane.anyone(woken & lane.active))


def barrier(lane: Lane, statement: ir.Barrier) -> None:
    def companions(flag: jax.Array) -> jax.Array:
        return lax.all_gather(flag, lane.axes[0])

    if lane.thread is None and lane.run.takes_turns:
        _meet_at_any_barrier(lane, statement)
    else:
        meet(lane, statement, companions, HOPELESS)
        present = companions(lane.active).sum(dtype=np.int32)
        lane.fault(statement, Fault.OWN, ~lane.active & (present > 0), present)
    notes.signal(lane, statement)


def all_at_barriers(lane: Lane) -> jax.Array:
    numbers = np.array(
        [lane.run.analysis.numbers[each] for each in lane.run.analysis.block_barriers], np.int32
    )
    return ~lane.anyone(~(lane.waiting == numbers).any())


def _meet_at_any_barrier(lane: Lane, statement: ir.Barrier) -> None:
    """Blocks must call `sync_all` equally often, but not all at one line."""
    woken = wake(lane, statement)
    arriving = lane.active & ~(woken & lane.status.released)
    count = lane.across(arriving).sum(dtype=np.int32)
    is_hopeless = (count > 0) & (count < lane.run.blocks) & (lane.status.idle_rounds >= HOPELESS)
    lane.fault(statement, Fault.OWN, is_hopeless & ~lane.active & (lane.waiting == 0), count)
    park(lane, statement, arriving & (count < lane.run.blocks))
    lane.update(advanced=lane.status.advanced | lane.anyone(woken & lane.active))
