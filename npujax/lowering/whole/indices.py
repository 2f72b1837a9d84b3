"""Indexing by int32 addresses that are known to be in range. `jax.numpy` would widen them to 64 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.fences import before_update
from npujax.ops.transposing import transposed_early

Move = Callable[..., jax.Array]


def iotas(shape: Sequence[int]) -> list[jax.Array]:
    """Return the index along each axis, as arrays that broadcast to `shape`."""
    return [
        lax.broadcasted_iota(jnp.int32, [size if other == axis else 1 for other in range(len(shape))], axis)
        for axis, size in enumerate(shape)
    ]


def _addresses(place: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(*place), axis=-1)


def elements(x: jax.Array, place: Sequence[jax.Array]) -> jax.Array:
    """Return `x[place]`, with one array of indices for each axis."""
    if not place:
        return x
    if not x.size:  # every index is out of range, which the caller has reported
        return jnp.zeros(_addresses(place).shape[:-1], x.dtype)
    axes = tuple(range(x.ndim))
    layout = lax.GatherDimensionNumbers((), axes, axes)
    return _moved(lambda at, x: lax.gather(x, at, layout, (1,) * x.ndim), _addresses(place), x)


def with_elements(x: jax.Array, place: Sequence[jax.Array], new: jax.Array) -> jax.Array:
    """Return `x` with `new` written to `x[place]`, where `place` has an array of indices for each axis."""
    axes = tuple(range(x.ndim))
    layout = lax.ScatterDimensionNumbers((), axes, axes)
    return _moved(lambda at, x, new: lax.scatter(x, at, new, layout), _addresses(place), x, new)


def along_axis(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    """Return what `numpy.take_along_axis` would."""
    place = iotas(positions.shape)
    place[axis] = positions
    return elements(x, place)


def block(x: jax.Array, corner: Sequence[jax.Array], sizes: Sequence[int]) -> jax.Array:
    """Return the block of `x` that has the shape `sizes`, and starts at `corner[axis]` along each axis."""
    return _moved(lambda at, x: lax.dynamic_slice(x, at, sizes, allow_negative_indices=False), corner, x)


def with_block(x: jax.Array, corner: Sequence[jax.Array], new: jax.Array) -> jax.Array:
    def update(at: Sequence[jax.Array], x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(x, new, at, allow_negative_indices=False)

    return _moved(update, corner, x, before_update(new))


def padded(x: jax.Array, border: jax.Array, widths: Sequence[tuple[int, int]]) -> jax.Array:
    return _moved(lambda _, x, border: lax.pad(x, border, [(*pair, 0) for pair in widths]), (), x, border)


def _moved(move: Move, at: Any, *arrays: jax.Array) -> jax.Array:
    """Call `move(at, *arrays)`, which only moves or drops elements, so that float64 keeps its gradient."""
    if arrays[0].dtype != jnp.float64:
        return move(at, *arrays)
    leaves, structure = jax.tree.flatten((at, *arrays))
    return transposed_early(lambda given: [move(*jax.tree.unflatten(structure, given))], leaves)[0]
