"""Gathers the lanes that stay long in a loop, and puts their values back. `compaction` says why."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.batching import anywhere
from npujax.ops.indexing import take
from npujax.simt.common.memory import any_of, count_of
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.frame import Frame, in_order, transposed
from npujax.simt.dense.indices import Axes, shape_of, union


def bulk(own_count: jax.Array, few: int) -> jax.Array:
    """Return the greatest count, halved for as long as at most `few` lanes would exceed it."""

    def may_halve(end: jax.Array) -> jax.Array:
        return (end > 1) & (count_of((own_count > end // 2).ravel()) <= few)

    return lax.while_loop(may_halve, lambda end: end // 2, own_count.max())


def positions(flags: jax.Array, size: int) -> jax.Array:
    """Return where the flags are set, and then places past the end, up to `size`. Mostly none is set."""

    def found() -> jax.Array:
        return jnp.nonzero(flags, size=size, fill_value=flags.size)[0].astype(np.int32)

    return lax.cond(anywhere(any_of(flags)), found, lambda: jnp.full(size, flags.size, np.int32))


def _by_lane(frame: Frame, array: Array, axes: Axes) -> tuple[jax.Array, Axes]:
    """Return an array with a row for each position along `axes`, and its other axes."""
    others = tuple(own for own in array.axes if own not in axes)
    ordered = in_order(frame.get(array, union(axes, others)).array, (*axes, *others))
    return ordered.reshape(-1, *shape_of(others)), others


def gather(frame: Frame, stragglers: nodes.Stragglers, lanes: jax.Array) -> None:
    for whole, part in stragglers.inputs:
        rows, others = _by_lane(frame, whole, stragglers.axes)
        taken = transposed(take(rows, lanes), (stragglers.axis, *others), part.axes)
        frame.arrays[part] = frame.arrays[whole].moved(taken)


def put_back(frame: Frame, loop: nodes.Repeat, stragglers: nodes.Stragglers, lanes: jax.Array) -> None:
    """Put what the stragglers have carried among the values of the other lanes."""
    for (whole, *_), (part, *_) in zip(loop.carries, stragglers.loop.carries, strict=True):
        rows, others = _by_lane(frame, whole, stragglers.axes)
        new = frame.arrays[part]
        rows = rows.at[lanes].set(transposed(new.array, part.axes, (stragglers.axis, *others)), mode="drop")
        order = (*stragglers.axes, *others)
        frame.arrays[whole] = new.moved(transposed(rows.reshape(shape_of(order)), order, whole.axes))
