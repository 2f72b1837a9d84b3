"""Fusion hints: forms of work on large arrays that XLA fuses well. Nothing here changes a value."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import BF16, BY_NUMPY, F32, DType
from npujax.ops.sizes import ceil_div

_SLICES = 16  # XLA will not copy a producer into a fusion that reads it at this many places
LARGE = 1 << 14  # below this many elements, a hint costs more than it saves


def any_nan(x: jax.Array, dtype: DType) -> jax.Array:
    """Whether a raw float array has a NaN. A plain `any` would compute `x` a second time, and slowly."""
    if x.size < LARGE:
        return jnp.any(floats.is_nan(x, dtype))
    if dtype == F32:
        return has_nan(x)
    return nans_along_middle(x.reshape(1, 1, -1), dtype)[0]


def nans_along_middle(x: jax.Array, dtype: DType) -> jax.Array:
    """Return for each index along the second of three axes whether there is a NaN."""
    if x.shape[2] < _SLICES**2:
        return jnp.any(floats.is_nan(x, dtype), (0, 2))
    length = ceil_div(x.shape[2], _SLICES)
    starts = (min(number * length, x.shape[2] - length) for number in range(_SLICES))
    magnitudes = (floats.magnitude_bits(x[..., start : start + length], dtype) for start in starts)
    return nans_along_middle(floats.from_bits(functools.reduce(jnp.maximum, magnitudes), dtype), dtype)


def has_nan(result: jax.Array) -> jax.Array:
    """Whether a decoded result has a NaN. It is in memory anyway, so the search should read it there."""
    dtype = BY_NUMPY[result.dtype]
    if result.size < LARGE:
        return jnp.any(result != result)
    if dtype in (F32, BF16):  # XLA leaves this sum to a library
        return unfused(lambda x: jnp.isnan(jnp.sum(jnp.square(x.astype(jnp.float32)))), result)
    return unfused(lambda x: any_nan(floats.from_bits(floats.to_bits(x), dtype), dtype), result)


def unfused(flags_of: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Return `flags_of(x)`, with `x` read from memory: XLA fuses nothing into a branch, even a sure one."""
    shape = jax.eval_shape(flags_of, x).shape
    return jax.lax.cond(jax.lax.optimization_barrier(True), flags_of, lambda _: jnp.ones(shape, bool), x)


def computed_once(x: jax.Array) -> jax.Array:
    """Make the CPU back end keep a float32 array of the fast path in memory, for all its readers.

    This divides by one: the back end drops barriers before it fuses, but it never repeats a division.
    """
    if x.dtype != jnp.float32:
        return x
    return jax.lax.platform_dependent(x, cpu=lambda x: x / jnp.where(x != x, x, 1), default=lambda x: x)
