"""Steers XLA's fusion on large arrays. Nothing here changes a value."""

import functools

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import DType

_PIECES = 16  # XLA will not copy a producer into a fusion that reads it at this many places
LARGE = 1 << 14  # below this many elements, steering costs more than it saves


def any_nan(x: jax.Array, dtype: DType) -> jax.Array:
    """Whether a stored float array has a NaN. A plain `any` would compute `x` a second time, and slowly."""
    if x.size < LARGE:
        return jnp.any(floats.is_nan(x, dtype))
    flat, length = x.ravel(), -(-x.size // _PIECES)
    starts = (min(number * length, flat.size - length) for number in range(_PIECES))
    magnitudes = (floats.magnitude_bits(flat[start : start + length], dtype) for start in starts)
    return any_nan(floats.from_bits(functools.reduce(jnp.maximum, magnitudes), dtype), dtype)


def doubt_of_result(result: jax.Array, dtype: DType, argument: jax.Array) -> jax.Array:
    """Whether a released result has a NaN, or else an argument starts with one.

    XLA would compute a 16-bit result once as floats and once as bits, unless a branch stands between.
    """

    def scan() -> jax.Array:
        return any_nan(floats.from_bits(floats.to_bits(result), dtype), dtype)

    if result.size < LARGE or dtype.bits >= 32 or not argument.size:
        return scan()
    first = argument.ravel()[0]
    return jax.lax.cond(anywhere(first != first), lambda: jnp.ones((), bool), scan)


def computed_once(x: jax.Array) -> jax.Array:
    """Make the CPU back end keep a float32 array of the FAST path in memory, for all its readers.

    It drops barriers before it fuses, but it never repeats a division.
    """
    if x.dtype != jnp.float32:
        return x
    return jax.lax.platform_dependent(x, cpu=lambda x: x / jnp.where(x != x, x, 1), default=lambda x: x)
