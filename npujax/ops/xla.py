"""Fusion hints: forms of work on large arrays that XLA fuses well.

None changes a result. `broadcast_for_gradient` changes the order in which a gradient is summed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import BF16, BY_NUMPY, F32, DType
from npujax.ops.sizes import ceil_div

_SLICES = 16  # XLA will not copy a producer into a fusion that reads it at this many places
_PARTS = 8  # it will at this many
LARGE = 1 << 14  # below this many elements, a hint costs more than it saves
_BEYOND_CACHE = 1 << 20  # elements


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
    return nans_along_middle(_largest_of_slices(x, dtype, _SLICES), dtype)


def _largest_of_slices(x: jax.Array, dtype: DType, count: int) -> jax.Array:
    """Cut the last axis into slices, and return their largest magnitudes, among which NaN ranks highest."""
    length = ceil_div(x.shape[-1], count)
    starts = (min(number * length, x.shape[-1] - length) for number in range(count))
    magnitudes = (floats.magnitude_bits(x[..., start : start + length], dtype) for start in starts)
    return floats.from_bits(functools.reduce(jnp.maximum, magnitudes), dtype)


def has_nan(result: jax.Array) -> jax.Array:
    """Whether a decoded result has a NaN. It is in memory anyway, so the search should read it there."""
    dtype = BY_NUMPY[result.dtype]
    if result.size < LARGE:
        return jnp.any(result != result)
    if dtype in (F32, BF16):  # XLA leaves this sum to a library
        return unfused(lambda x: jnp.isnan(jnp.sum(jnp.square(x.astype(jnp.float32)))), result)

    def search(x: jax.Array) -> jax.Array:
        raw = floats.from_bits(floats.to_bits(x.ravel()), dtype)
        return any_nan(_largest_of_slices(raw, dtype, _PARTS), dtype)  # more slices would store `raw`

    return unfused(search, result)


def unfused(flags_of: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Return `flags_of(x)`, with `x` read from memory: XLA fuses nothing into a branch, even a sure one."""
    shape = jax.eval_shape(flags_of, x).shape
    return jax.lax.cond(jax.lax.optimization_barrier(True), flags_of, lambda _: jnp.ones(shape, bool), x)


def computed_once(x: jax.Array) -> jax.Array:
    """Make the CPU back end keep a float32 array of the fast path in memory, for all its readers.

    This divides by one: the back end drops barriers before it fuses, but it never repeats a division.
    That would flush a subnormal, so `x` must be guarded.
    """
    if x.dtype != jnp.float32:
        return x
    return jax.lax.platform_dependent(x, cpu=lambda x: x / jnp.where(x != x, x, 1), default=lambda x: x)


def is_beyond_cpu_cache(shape: Sequence[int]) -> bool:
    """Whether JAX runs on a CPU, where a temporary array of this shape costs more than arithmetic."""
    return jax.default_backend() == "cpu" and math.prod(shape) >= _BEYOND_CACHE


def broadcast_for_gradient(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Broadcast `x`, with a gradient that stores few of the terms of its sum.

    On a CPU a library takes that sum, and needs its terms in memory. So the tangent is made of equal parts,
    which the gradient adds up as it computes them.
    """
    new_axes = [axis for axis, size in enumerate(x.shape) if size == 1 and shape[axis] >= _PARTS**2]
    if not (new_axes and x.dtype == jnp.float32 and x.ndim == len(shape) and is_beyond_cpu_cache(shape)):
        return jnp.broadcast_to(x, shape)
    return _broadcast_in_parts(x, tuple(shape), new_axes[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _broadcast_in_parts(x: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return jnp.broadcast_to(x, shape)


@_broadcast_in_parts.defjvp
def _tangent_in_parts(shape: tuple[int, ...], axis: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def part(length: int) -> jax.Array:
        spread = jnp.broadcast_to(tangents[0], (*shape[:axis], length, *shape[axis + 1 :]))
        always = jax.lax.broadcasted_iota(jnp.int32, spread.shape, axis) >> 31 == 0
        return jnp.where(always, spread, 0)  # or the library would take the additions of the parts too

    length, rest = divmod(shape[axis], _PARTS)
    parts = [part(length)] * _PARTS
    if rest:
        parts.append(part(rest))
    return _broadcast_in_parts(primals[0], shape, axis), jnp.concatenate(parts, axis)
