"""Indexing by int32 addresses that are known to be in range. `jax.numpy` would widen them to 64 bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

Move = Callable[..., jax.Array]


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
    layout = lax.GatherDimensionNumbers((), axes, axes)
    return _moved(lambda at, x: lax.gather(x, at, layout, (1,) * x.ndim), _addresses(place), x)


def with_elements(x: jax.Array, place: Sequence[jax.Array], new: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    layout = lax.ScatterDimensionNumbers((), axes, axes)
    return _moved(lambda at, x, new: lax.scatter(x, at, new, layout), _addresses(place), x, new)


def along_axis(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    """As `numpy.take_along_axis`."""
    place = iotas(positions.shape)
    place[axis] = positions
    return elements(x, place)


def block(x: jax.Array, corner: Sequence[jax.Array], sizes: Sequence[int]) -> jax.Array:
    return _moved(lambda at, x: lax.dynamic_slice(x, at, sizes, allow_negative_indices=False), corner, x)


def with_block(x: jax.Array, corner: Sequence[jax.Array], new: jax.Array) -> jax.Array:
    return _moved(
        lambda at, x, new: lax.dynamic_update_slice(x, new, at, allow_negative_indices=False), corner, x, new
    )


def padded(x: jax.Array, border: jax.Array, widths: Sequence[tuple[int, int]]) -> jax.Array:
    return _moved(lambda _, x, border: lax.pad(x, border, [(*pair, 0) for pair in widths]), (), x, border)


def _moved(move: Move, at: Any, *arrays: jax.Array) -> jax.Array:
    """Call `move(at, *arrays)`, which only moves or drops elements."""
    return _moved_in_float64(move, at, arrays) if arrays[0].dtype == jnp.float64 else move(at, *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moved_in_float64(move: Move, at: Any, arrays: Sequence[jax.Array]) -> jax.Array:
    return move(at, *arrays)


@_moved_in_float64.defjvp
def _with_early_transpose(move: Move, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A 32-bit caller's `grad` transposes once 64-bit types are off again, and would mix float32 zeros in.

    `custom_linear_solve` traces its transpose at once, and keeps `jvp` and `vmap`. It wants a square map,
    so it gets one vector that holds the result and the operands.
    """
    at, arrays = primals
    result = _moved_in_float64(move, at, arrays)
    vector, unpacked = ravel_pytree((jnp.zeros_like(result), tangents[1]))

    def square(vector: jax.Array) -> jax.Array:
        given = unpacked(vector)[1]
        return ravel_pytree((move(at, *given), jax.tree.map(jnp.zeros_like, given)))[0]

    def transposed(_: Any, vector: jax.Array) -> jax.Array:
        return jax.vjp(square, jnp.zeros_like(vector))[1](vector)[0]

    solved = lax.custom_linear_solve(lambda x: x, vector, lambda _, x: square(x), transposed)
    return result, unpacked(solved)[0]
