"""Steers XLA's fusion on large arrays. Nothing here changes a value."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import BF16, BY_NUMPY, F32, DType

_PIECES = 16  # XLA will not copy a producer into a fusion that reads it at this many places
LARGE = 1 << 14  # below this many elements, steering costs more than it saves


def any_nan(x: jax.Array, dtype: DType) -> jax.Array:
    """Whether a stored float array has a NaN. A plain `any` would compute `x` a second time, and slowly."""
    if x.size < LARGE:
        return jnp.any(floats.is_nan(x, dtype))
    return nans_along_middle(x.reshape(1, 1, -1), dtype)[0]


def nans_along_middle(x: jax.Array, dtype: DType) -> jax.Array:
    """As `any_nan`, for each index of the second of three axes."""
    if x.shape[2] < _PIECES**2:
        return jnp.any(floats.is_nan(x, dtype), (0, 2))
    length = -(-x.shape[2] // _PIECES)
    starts = (min(number * length, x.shape[2] - length) for number in range(_PIECES))
    magnitudes = (floats.magnitude_bits(x[..., start : start + length], dtype) for start in starts)
    return nans_along_middle(floats.from_bits(functools.reduce(jnp.maximum, magnitudes), dtype), dtype)


def has_nan(result: jax.Array) -> jax.Array:
    """As `any_nan`, for a released float array, which has to be written to memory anyway."""
    dtype = BY_NUMPY[result.dtype]
    if result.size < LARGE:
        return jnp.any(result != result)
    if dtype in (F32, BF16):  # XLA leaves this sum to a library, and so does not compute the array anew
        return jnp.isnan(jnp.sum(jnp.square(result.astype(jnp.float32))))
    return unfused(lambda x: any_nan(floats.from_bits(floats.to_bits(x), dtype), dtype), result)


def unfused(flags_of: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Call `flags_of(x)` in a branch that is always taken. XLA fuses nothing into a branch."""
    shape = jax.eval_shape(flags_of, x).shape
    return jax.lax.cond(jax.lax.optimization_barrier(True), flags_of, lambda _: jnp.ones(shape, bool), x)


def computed_once(x: jax.Array) -> jax.Array:
    """Make the CPU back end keep a float32 array of the fast path in memory, for all its readers.

    It drops barriers before it fuses, but it never repeats a division.
    """
    if x.dtype != jnp.float32:
        return x
    return jax.lax.platform_dependent(x, cpu=lambda x: x / jnp.where(x != x, x, 1), default=lambda x: x)
