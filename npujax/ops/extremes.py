"""The largest or least element along an axis, and its position. Floats are compared as integers.

An extreme does not depend on the order in which elements meet, and integer comparisons are quick and never
flush a subnormal.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.ops import floats
from npujax.ops.dtypes import DType
from npujax.ops.sizes import ceil_div

_SLICES = 8  # that one pass combines; with many more, XLA would store their operand whole
_RUN = 32  # XLA's CPU back end fuses and vectorises a reduction of up to so many neighbours


def extreme(x: jax.Array, dtype: DType, axis: int, *, largest: bool) -> jax.Array:
    """Return the largest or least of raw values. +0 is above -0, and any NaN gives the usual NaN."""
    if not dtype.is_float:
        return greatest(x, axis) if largest else ~greatest(~x, axis)
    keys = floats.flip_negatives(floats.signed_bits(x))
    top = np.iinfo(keys.dtype).max
    best = greatest(jnp.where(floats.is_nan(x, dtype), top, keys if largest else ~keys), axis)
    result = floats.from_bits(floats.flip_negatives(best if largest else ~best), dtype)
    return floats.nan_where(best == top, result, dtype)


def first_extreme(x: jax.Array, dtype: DType, axis: int, *, largest: bool, is_hidden: ArrayLike) -> jax.Array:
    """Return the position of the first extreme of raw values. The two zeros are equal.

    Each NaN must be hidden. A hidden float counts as the worst infinity.
    """
    if dtype.is_float:
        keys = jnp.where(is_hidden, -floats.overflow_bits(dtype), order_keys(x, is_rising=largest))
    else:
        keys = x if largest else ~x
    is_best = keys == jnp.expand_dims(greatest(keys, axis), axis)
    positions = lax.broadcasted_iota(np.int32, keys.shape, axis)
    return ~greatest(~jnp.where(is_best, positions, keys.shape[axis]), axis)


def order_keys(x: jax.Array, *, is_rising: bool) -> jax.Array:
    """Return integers in the order of raw floats if `is_rising`, and else in the opposite order.

    The two zeros are equal. The key of a NaN means nothing.
    """
    bits = floats.signed_bits(x)
    magnitude = bits & np.iinfo(bits.dtype).max
    return jnp.where((bits < 0) == is_rising, -magnitude, magnitude)


def greatest(x: jax.Array, axis: int) -> jax.Array:
    """Return `x.max(axis)` for integers or booleans, more quickly."""
    return _greatest_in_rows(x) if axis == x.ndim - 1 else _greatest_across_rows(x, axis)


def _greatest_in_rows(x: jax.Array) -> jax.Array:
    *outer, size = x.shape
    if size <= _RUN:
        return x.max(-1)
    runs = x[..., : size - size % _RUN].reshape(*outer, -1, _RUN)
    # Without the barrier, XLA would join the two reductions into a long one.
    best = _greatest_in_rows(lax.optimization_barrier(runs.max(-1)))
    return jnp.maximum(best, x[..., -_RUN:].max(-1)) if size % _RUN else best


def _greatest_across_rows(x: jax.Array, axis: int) -> jax.Array:
    size = x.shape[axis]
    if size == 1:
        return x.squeeze(axis)
    length = ceil_div(size, _SLICES)
    starts = [*range(0, size - length, length), size - length]  # the last slice may overlap the one before
    slices = (lax.slice_in_dim(x, start, start + length, axis=axis) for start in starts)
    return _greatest_across_rows(functools.reduce(jnp.maximum, slices), axis)
