"""Votes and reductions among the active lanes of each warp.

The operands have the block's threads along their last axis, and the results have its warps there.

Here a *lane* is one of the 32 threads of a warp.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel.ir import WARP_SIZE
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Evaluator


def by_warp(x: jax.Array) -> jax.Array:
    """Split the last axis into warps and their lanes, with zeros for the lanes that the last warp lacks."""
    *outer, threads = x.shape
    missing = jnp.zeros((*outer, -threads % WARP_SIZE), x.dtype)
    return jnp.concatenate([x, missing], axis=-1).reshape(*outer, -1, WARP_SIZE)


def ballots(votes: jax.Array) -> jax.Array:
    """Return a word for each warp, with a bit set for each lane whose vote is true."""
    bits = by_warp(votes).astype(np.uint32)
    places = np.arange(WARP_SIZE, dtype=np.uint32).reshape([1] * (bits.ndim - 1) + [WARP_SIZE])
    return (bits << places).sum(-1, dtype=np.uint32)


def reduced(math: Evaluator, op: str, x: Encoded, active: jax.Array) -> Encoded:
    """Combine neighbouring pairs, level by level. A value without an active partner passes through."""
    x = math.for_arithmetic(x)
    values = by_warp(x.array)
    present = by_warp(active)
    while values.shape[-1] > 1:
        left, right = _pairs(values)
        has_left, has_right = _pairs(present)
        has_both = has_left & has_right
        combined = math.apply(op, x.moved(left), x.moved(right), active=has_both)
        values = jnp.where(has_both, combined.array, jnp.where(has_left, left, right))
        present = has_left | has_right
    return x.moved(values[..., 0])


def _pairs(x: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
