"""Moves a strided slice as a box of cells, which reshapes and transposes turn into lanes and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.fences import before_update, materialised
from npujax.simt.dense.frame import Frame, transposed
from npujax.simt.dense.indices import points, shape_of, union
from npujax.simt.dense.slices import StridedSlice


class Fence(Enum):
    """What XLA is kept from fusing into the write of a box."""

    NONE = auto()  # only where the box cannot be computed from the buffer's own array
    BOX = auto()
    ALL = auto()  # the reshapes of the buffer too, which would make XLA copy it


def resized(array: jax.Array, shape: Sequence[int], before: int = 0) -> jax.Array:
    """Cut an array or pad it with zeros to `shape`.

    That happens at the far ends, after `before` zeros are put in front of the first axis. If `before` is
    negative, so many are cut off there.
    """
    kept = []
    padding = []
    for number, (size, wanted) in enumerate(zip(array.shape, shape, strict=True)):
        low = before if number == 0 else 0
        high = wanted - size - low
        kept.append(slice(max(-low, 0), size + min(high, 0)))
        padding.append((max(low, 0), max(high, 0), 0))
    array = array[tuple(kept)]
    return lax.pad(array, jnp.zeros((), array.dtype), padding) if np.any(padding) else array


def _reshaped(strided: StridedSlice, cells: jax.Array) -> jax.Array:
    """Return a buffer from the slice's first cell on, in the slice's shape."""
    return resized(cells, [math.prod(strided.shape)], before=-strided.first).reshape(strided.shape)


def _clipped_sizes(strided: StridedSlice) -> tuple[int, ...]:
    """Return the sizes of the box, less what overhangs the slice's shape."""
    return tuple(map(min, strided.sizes, strided.shape))


def _starts(frame: Frame, strided: StridedSlice) -> list[jax.Array]:
    return [frame.index(start).astype(np.int32) for start in strided.starts]


def read_box(frame: Frame, strided: StridedSlice, cells: jax.Array, padded: bool = True) -> jax.Array:
    """Read the box. What overhangs the slice's shape is zero if `padded`, and else left out."""
    reshaped = _reshaped(strided, cells)
    sizes = _clipped_sizes(strided)
    if strided.varies_by_step:
        box = lax.dynamic_slice(reshaped, _starts(frame, strided), sizes, allow_negative_indices=False)
    else:
        starts = [start.base for start in strided.starts]
        box = lax.slice(reshaped, starts, [start + size for start, size in zip(starts, sizes, strict=True)])
    return resized(box, strided.sizes) if padded else box


def with_box(
    frame: Frame, strided: StridedSlice, cells: jax.Array, box: jax.Array, span: range, fence: Fence
) -> jax.Array:
    """Return a buffer with the box written to it. Cells outside `span` stay as they are."""

    def updated(array: jax.Array, part: jax.Array, starts: Sequence[jax.Array]) -> jax.Array:
        if fence is not Fence.NONE:
            part = before_update(part)
        if fence is not Fence.ALL:
            return lax.dynamic_update_slice(array, part, starts, allow_negative_indices=False)
        array = materialised(array, after=[part])
        return materialised(lax.dynamic_update_slice(array, part, starts, allow_negative_indices=False))

    first = strided.first  # the address of the first cell of `new`
    new = box
    if len(strided.shape) == 1 and not strided.varies_by_step:
        first += strided.starts[0].base
    elif box.shape != strided.shape:
        new = updated(_reshaped(strided, cells), box, _starts(frame, strided))
        if strided.varies_by_step:
            return new.ravel()  # such a slice has no lane outside its span
    start = max(first, span.start)
    stop = min(first + new.size, span.stop)
    new = new.ravel()[start - first : stop - first]
    return new if stop - start == cells.size else updated(cells, new, [jnp.int32(start)])


def to_lanes(strided: StridedSlice, box: jax.Array) -> jax.Array:
    """Return a box as an array over the lanes."""
    dimensions = strided.dimensions
    order = strided.memory_order
    stored_sizes = [dimension.size if dimension.stride else 1 for dimension in dimensions]
    array = box.reshape([stored_sizes[number] for number in order]).transpose(np.argsort(order))
    array = jnp.broadcast_to(array, [dimension.size for dimension in dimensions])
    array = array.reshape([split.length for split in strided.splits])
    array = resized(array, [points(split.axes) for split in strided.splits])
    array = _flipped(strided, array.reshape(shape_of(strided.axes)))
    return transposed(array, strided.axes, union(strided.axes))


def from_lanes(strided: StridedSlice, array: jax.Array) -> jax.Array:
    """Return an array over the lanes as a box of the clipped sizes. A cell that has no lane is zero."""
    array = _flipped(strided, transposed(array, union(strided.axes), strided.axes))
    array = array.reshape([points(split.axes) for split in strided.splits])
    array = resized(array, [split.length for split in strided.splits])
    box = array.reshape([dimension.size for dimension in strided.dimensions]).transpose(strided.memory_order)
    return resized(box.reshape(strided.sizes), _clipped_sizes(strided))


def _flipped(strided: StridedSlice, array: jax.Array) -> jax.Array:
    return jnp.flip(array, [strided.axes.index(axis) for axis in strided.backwards])
