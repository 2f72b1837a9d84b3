"""Votes, shuffles and reductions among the active lanes of a warp."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.simt.grid import turns
from npujax.simt.grid.arithmetic import compute
from npujax.simt.grid.lanes import THREAD, Lane
from npujax.simt.grid.memory import take


def _by_warp(lane: Lane, value: jax.Array) -> jax.Array:
    """The block's values, a warp to a row, with zeros for the lanes that the last warp lacks."""
    missing = jnp.zeros(-lane.threads % ir.WARP_SIZE, value.dtype)
    return jnp.concatenate([lax.all_gather(value, THREAD), missing]).reshape(-1, ir.WARP_SIZE)


def _of_own_warp(lane: Lane, per_warp: jax.Array) -> jax.Array:
    assert lane.thread is not None
    return take(per_warp, lane.thread // ir.WARP_SIZE)


def _converge(lane: Lane, statement: ir.Statement) -> None:
    turns.meet(
        lane, statement, lambda flag: _of_own_warp(lane, _by_warp(lane, flag).any(1)), turns.WARPS_SPLIT
    )


def vote(lane: Lane, statement: ir.Vote) -> None:
    _converge(lane, statement)
    votes = _by_warp(lane, lane.active & lane.get(statement.predicate)).astype(np.uint32)
    ballots = (votes << np.arange(ir.WARP_SIZE, dtype=np.uint32)[None]).sum(1, dtype=np.uint32)
    lane.define(statement.result, _of_own_warp(lane, ballots))


def shuffle(lane: Lane, statement: ir.Shuffle) -> None:
    # The warp has converged at the vote that `guard_shuffles` puts before every shuffle.
    assert lane.thread is not None
    source = (lane.thread & -ir.WARP_SIZE) + lane.get(statement.source)
    lane.define(statement.result, take(lax.all_gather(lane.get(statement.value), THREAD), source))


def reduce(lane: Lane, statement: ir.WarpReduce) -> None:
    """Combine neighbouring pairs, level by level; a value without an active partner passes through."""
    _converge(lane, statement)
    values, present = _by_warp(lane, lane.get(statement.value)), _by_warp(lane, lane.active)
    while values.shape[1] > 1:
        (left, right), (has_left, has_right) = (
            jnp.unstack(x.reshape(len(x), -1, 2), axis=2) for x in (values, present)
        )
        both = has_left & has_right
        combined = compute(lane, statement.op, statement.result.dtype, both, left, right)
        values, present = jnp.where(both, combined, jnp.where(has_left, left, right)), has_left | has_right
    lane.define(statement.result, _of_own_warp(lane, values.ravel()))
