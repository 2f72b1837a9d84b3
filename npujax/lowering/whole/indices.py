"""Indexing by int32 addresses that are known to be in range. `jax.numpy` would widen them to 64 bits."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def iotas(shape: Sequence[int]) -> list[jax.Array]:
    """The index along each axis, as arrays that broadcast to `shape`."""
    return [
        lax.broadcasted_iota(jnp.int32, [size if other == axis else 1 for other in range(len(shape))], axis)
        for axis, size in enumerate(shape)
    ]


def _addresses(place: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(*place), axis=-1)


def elements(x: jax.Array, place: Sequence[jax.Array]) -> jax.Array:
    """`x[place]`, with one array of indices for each axis."""
    if not place:
        return x
    if not x.size:  # every index is out of range, which the caller has reported
        return jnp.zeros(_addresses(place).shape[:-1], x.dtype)
    axes = tuple(range(x.ndim))
    return lax.gather(x, _addresses(place), lax.GatherDimensionNumbers((), axes, axes), (1,) * x.ndim)


def with_elements(x: jax.Array, place: Sequence[jax.Array], new: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    return lax.scatter(x, _addresses(place), new, lax.ScatterDimensionNumbers((), axes, axes))


def along_axis(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    """As `numpy.take_along_axis`."""
    place = iotas(positions.shape)
    place[axis] = positions
    return elements(x, place)
