"""Votes, shuffles and reductions, as one lane takes part in them."""

from __future__ import annotations

import jax
from jax import lax

from npujax.kernel import ir
from npujax.ops.indexing import take
from npujax.simt.common import warps
from npujax.simt.grid import scheduling
from npujax.simt.grid.lane import THREAD, Lane


def vote(lane: Lane, statement: ir.Vote) -> None:
    _converge(lane, statement)
    votes = lax.all_gather(lane.active & lane.integer(statement.predicate), THREAD)
    lane.define_integer(statement.result, _of_own_warp(lane, warps.ballots(votes)))


def shuffle(lane: Lane, statement: ir.Shuffle) -> None:
    # The warp has converged at the vote that `guard_shuffles` puts before every shuffle.
    assert lane.thread is not None
    value = lane.get(statement.value)
    source = (lane.thread & -ir.WARP_SIZE) + lane.integer(statement.source)
    lane.define(statement.result, value.moved(take(lax.all_gather(value.array, THREAD), source)))


def reduce(lane: Lane, statement: ir.WarpReduce) -> None:
    _converge(lane, statement)
    values = lax.all_gather(lane.get(statement.value), THREAD)
    totals = warps.reduced(lane.math, statement.op, values, lax.all_gather(lane.active, THREAD))
    lane.define(statement.result, totals.moved(_of_own_warp(lane, totals.array)))


def _of_own_warp(lane: Lane, per_warp: jax.Array) -> jax.Array:
    assert lane.thread is not None
    return take(per_warp, lane.thread // ir.WARP_SIZE)


def _converge(lane: Lane, statement: ir.Statement) -> None:
    """Wait for the lanes of this warp that are suspended on their way here."""

    def any_in_warp(flag: jax.Array) -> jax.Array:
        return _of_own_warp(lane, warps.by_warp(lax.all_gather(flag, THREAD)).any(-1))

    scheduling.wait_for_group(lane, statement, any_in_warp, patience=scheduling.WARPS_SPLIT)
