"""Runs the nodes that access memory.

A strided slice moves as a box of cells, which reshapes and transposes turn into an array over the lanes and
back. Any other access is a gather or a scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.arrays import Encoded
from npujax.ops.indexing import take
from npujax.simt.common.memory import NOWHERE, Access
from npujax.simt.common.updates import is_native_sum, updated
from npujax.simt.dense import nodes
from npujax.simt.dense.frame import Frame, unfused
from npujax.simt.dense.indices import Axes, points, shape_of, union
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.slices import StridedSlice

_WHOLE_ROWS = lax.GatherDimensionNumbers((1,), (), (0,))


def read(frame: Frame, node: nodes.Read) -> None:
    frame.define(node.result, frame.math.from_memory(_fetched(frame, node), node.result.dtype))


def _fetched(frame: Frame, node: nodes.Read) -> jax.Array:
    cells = frame.memory[node.buffer]
    pattern = node.pattern
    if isinstance(pattern, StridedSlice):
        return _to_lanes(pattern, frame.reads.after_read(node.buffer, _box(frame, pattern, cells)))
    axes = tuple(axis for axis in node.result.axes if axis != pattern.contiguous)
    addresses = frame.get_full(pattern.addresses, axes).array
    if pattern.contiguous is None:
        return frame.reads.after_read(node.buffer, take(cells, addresses))
    rows = lax.gather(cells, addresses.reshape(-1, 1), _WHOLE_ROWS, (pattern.contiguous.size,), mode="clip")
    return frame.reads.after_read(node.buffer, rows).reshape(*addresses.shape, -1)


def write(frame: Frame, node: nodes.Write) -> None:
    buffer = node.buffer
    cells = frame.memory[buffer]
    pattern = node.pattern
    axes = union(node.order)
    if node.value in frame.program.shaped:
        frame.materialise(node.value)
    mask = frame.mask(node.mask, axes)
    bits = _bits_to_store(frame, buffer, frame.get(node.value, axes), mask)
    if isinstance(pattern, Scattered):
        addresses = jnp.where(mask, frame.get(pattern.addresses, axes).array, NOWHERE)
        addresses = _in_order(frame, node.order, frame.reads.before_write(buffer, addresses))
        bits = _in_order(frame, node.order, bits)
        frame.memory[buffer] = _access(frame, node).write(cells, addresses, bits)
        return
    box = _from_lanes(pattern, frame.full(bits, axes))
    if not node.span:
        is_written = _from_lanes(pattern, unfused(frame.full(mask, axes)))
        old_box = frame.reads.after_read(buffer, _box(frame, pattern, cells, padded=False))
        box = jnp.where(is_written, box, old_box)
    box = frame.reads.before_write(buffer, box)
    frame.memory[buffer] = _with_box(frame, pattern, cells, box, node.span or range(cells.size))


def _bits_to_store(frame: Frame, buffer: Buffer, value: Encoded, mask: jax.Array) -> jax.Array:
    """Return a value for memory, and arrange for a computed NaN in it to ask for the exact path.

    An output that is only overwritten is searched once, at the end. Any other value is checked here.
    """
    if buffer not in frame.program.overwritten:
        return frame.math.to_memory(value, mask)
    if value.dtype.is_float and not value.is_raw:
        frame.unchecked.add(buffer)
    return value.array


def update(frame: Frame, node: nodes.Update) -> None:
    assert isinstance(node.pattern, Scattered)
    math = frame.math
    buffer = node.buffer
    cells = frame.memory[buffer]
    access = _access(frame, node)
    axes = union(node.order)
    mask = frame.mask(node.mask, axes)
    is_used = node.result is not None
    addresses = jnp.where(mask, frame.get(node.pattern.addresses, axes).array, NOWHERE)
    operands = [frame.get(operand, axes) for operand in node.inputs]
    if is_native_sum(math.numerics, access, node.op, is_used):
        (terms,) = operands
        math.require_ordinary(terms, mask)
        if buffer not in frame.program.summed:
            old_cells = frame.reads.after_read(buffer, take(cells, addresses))
            math.require_ordinary(math.from_memory(old_cells, buffer.cell), mask)
        values = [terms.array]
    else:
        values = [math.to_memory(operand, mask) for operand in operands]
    values = [_in_order(frame, node.order, value) for value in values]
    addresses = _in_order(frame, node.order, frame.reads.before_write(buffer, addresses))
    frame.memory[buffer], old = updated(math.numerics, access, node.op, cells, addresses, values, is_used)
    if node.result:
        old = _transposed(old.reshape(shape_of(node.order)), node.order, axes)
        frame.define(node.result, math.from_memory(old, buffer.cell))


def _access(frame: Frame, node: nodes.MemoryAccess) -> Access:
    return Access(frame.run.numerics.for_memory, node.buffer, node.buffer.cell, node.statement.at)


def _transposed(array: jax.Array, axes: Axes, wanted: Axes) -> jax.Array:
    return array.transpose([axes.index(axis) for axis in wanted])


def _in_order(frame: Frame, order: Axes, array: jax.Array) -> jax.Array:
    """Return an array's value for each lane, flat and in row-major order over `order`."""
    axes = union(order)
    return _transposed(frame.full(array, axes), axes, order).ravel()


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


def _box(frame: Frame, strided: StridedSlice, cells: jax.Array, padded: bool = True) -> jax.Array:
    """Read the box. What overhangs the slice's shape is zero if `padded`, and else left out."""
    reshaped = _reshaped(strided, cells)
    sizes = _clipped_sizes(strided)
    if strided.varies_by_step:
        return lax.dynamic_slice(reshaped, _starts(frame, strided), sizes, allow_negative_indices=False)
    ranges = (slice(start.base, start.base + size) for start, size in zip(strided.starts, sizes, strict=True))
    box = reshaped[tuple(ranges)]
    return resized(box, strided.sizes) if padded else box


def _with_box(
    frame: Frame, strided: StridedSlice, cells: jax.Array, box: jax.Array, span: range
) -> jax.Array:
    """Return a buffer with the box written to it. Cells outside `span` stay as they are."""
    starts = _starts(frame, strided)
    first = strided.first  # the address of the first cell of `new`
    new = box
    if len(strided.shape) == 1 and not strided.varies_by_step:
        first += strided.starts[0].base
    elif box.shape != strided.shape:
        new = lax.dynamic_update_slice(_reshaped(strided, cells), box, starts, allow_negative_indices=False)
        if strided.varies_by_step:
            return new.ravel()  # such a slice has no lane outside its span
    start = max(first, span.start)
    stop = min(first + new.size, span.stop)
    new = new.ravel()[start - first : stop - first]
    if stop - start == cells.size:
        return new
    return lax.dynamic_update_slice(cells, new, (np.int32(start),))


def _to_lanes(strided: StridedSlice, box: jax.Array) -> jax.Array:
    """Return a box as an array over the lanes."""
    dimensions = strided.dimensions
    order = strided.memory_order
    stored_sizes = [dimension.size if dimension.stride else 1 for dimension in dimensions]
    array = box.reshape([stored_sizes[number] for number in order]).transpose(np.argsort(order))
    array = jnp.broadcast_to(array, [dimension.size for dimension in dimensions])
    array = array.reshape([split.length for split in strided.splits])
    array = resized(array, [points(split.axes) for split in strided.splits])
    return _transposed(array.reshape(shape_of(strided.axes)), strided.axes, union(strided.axes))


def _from_lanes(strided: StridedSlice, array: jax.Array) -> jax.Array:
    """Return an array over the lanes as a box of the clipped sizes. A cell that has no lane is zero."""
    array = _transposed(array, union(strided.axes), strided.axes)
    array = array.reshape([points(split.axes) for split in strided.splits])
    array = resized(array, [split.length for split in strided.splits])
    box = array.reshape([dimension.size for dimension in strided.dimensions]).transpose(strided.memory_order)
    return resized(box.reshape(strided.sizes), _clipped_sizes(strided))
