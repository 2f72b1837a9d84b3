"""Runs the nodes that touch memory."""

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

_RUNS = lax.GatherDimensionNumbers((1,), (), (0,))


def read(frame: Frame, node: nodes.Read) -> None:
    frame.define(node.result, frame.math.from_memory(_fetched(frame, node), node.result.dtype))


def _fetched(frame: Frame, node: nodes.Read) -> jax.Array:
    cells = frame.memory[node.buffer]
    place = node.place
    if isinstance(place, StridedSlice):
        return _to_lanes(place, frame.reads.after_read(node.buffer, _box(frame, place, cells)))
    axes = tuple(axis for axis in node.result.axes if axis != place.run)
    addresses = frame.get_full(place.addresses, axes).array
    if place.run is None:
        return frame.reads.after_read(node.buffer, take(cells, addresses))
    runs = lax.gather(cells, addresses.reshape(-1, 1), _RUNS, (place.run.size,), mode="clip")
    return frame.reads.after_read(node.buffer, runs).reshape(*addresses.shape, -1)


def write(frame: Frame, node: nodes.Write) -> None:
    buffer = node.buffer
    cells = frame.memory[buffer]
    place = node.place
    axes = union(node.order)
    if node.value in frame.program.shaped:
        frame.materialise(node.value)
    mask = frame.mask(node.mask, axes)
    bits = _bits_to_store(frame, buffer, frame.get(node.value, axes), mask)
    if isinstance(place, Scattered):
        addresses = jnp.where(mask, frame.get(place.addresses, axes).array, NOWHERE)
        addresses = _in_order(frame, node.order, frame.reads.before_write(buffer, addresses))
        frame.memory[buffer] = _access(frame, node).write(
            cells, addresses, _in_order(frame, node.order, bits)
        )
        return
    box = _from_lanes(place, frame.full(bits, axes))
    if not node.span:
        is_written = _from_lanes(place, unfused(frame.full(mask, axes)))
        old_box = frame.reads.after_read(buffer, _box(frame, place, cells, padded=False))
        box = jnp.where(is_written, box, old_box)
    box = frame.reads.before_write(buffer, box)
    frame.memory[buffer] = _with_box(frame, place, cells, box, node.span or range(cells.size))


def _bits_to_store(frame: Frame, buffer: Buffer, value: Encoded, mask: jax.Array) -> jax.Array:
    """Return a value for memory. An output that is only overwritten is searched for NaN once, at the end."""
    if buffer not in frame.program.overwritten:
        return frame.math.to_memory(value, mask)
    if value.dtype.is_float and not value.is_raw:
        frame.unchecked.add(buffer)
    return value.array


def update(frame: Frame, node: nodes.Update) -> None:
    assert isinstance(node.place, Scattered)
    math = frame.math
    buffer = node.buffer
    cells = frame.memory[buffer]
    access = _access(frame, node)
    axes = union(node.order)
    mask = frame.mask(node.mask, axes)
    is_used = node.result is not None
    addresses = jnp.where(mask, frame.get(node.place.addresses, axes).array, NOWHERE)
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


def _access(frame: Frame, node: nodes.Touch) -> Access:
    return Access(frame.run.numerics.for_memory, node.buffer, node.buffer.cell, node.statement.at)


def _transposed(array: jax.Array, axes: Axes, wanted: Axes) -> jax.Array:
    return array.transpose([axes.index(axis) for axis in wanted])


def _in_order(frame: Frame, order: Axes, array: jax.Array) -> jax.Array:
    return _transposed(frame.full(array, union(order)), union(order), order).ravel()


def resized(array: jax.Array, shape: Sequence[int], before: int = 0) -> jax.Array:
    """Cut or pad with zeros at the far ends, and by `before` at the near end of the first axis."""
    edges = [(before * (n == 0), shape[n] - size - before * (n == 0)) for n, size in enumerate(array.shape)]
    kept = tuple(
        slice(max(-low, 0), size + min(high, 0)) for (low, high), size in zip(edges, array.shape, strict=True)
    )
    padding = [(max(low, 0), max(high, 0), 0) for low, high in edges]
    return lax.pad(array[kept], jnp.zeros((), array.dtype), padding) if np.any(padding) else array[kept]


def _shaped(window: StridedSlice, cells: jax.Array) -> jax.Array:
    return resized(cells, [math.prod(window.shape)], -window.first).reshape(window.shape)


def _box(frame: Frame, window: StridedSlice, cells: jax.Array, padded: bool = True) -> jax.Array:
    shaped, sizes = _shaped(window, cells), tuple(map(min, window.sizes, window.shape))
    if any(start.terms for start in window.starts):
        starts = [frame.index(start).astype(np.int32) for start in window.starts]
        return lax.dynamic_slice(shaped, starts, sizes, allow_negative_indices=False)
    box = shaped[tuple(slice(at.base, at.base + size) for at, size in zip(window.starts, sizes, strict=True))]
    return resized(box, window.sizes) if padded else box


def _with_box(frame: Frame, window: StridedSlice, cells: jax.Array, box: jax.Array, span: range) -> jax.Array:
    """Cells outside `span` stay as they are."""
    first, starts = window.first, [frame.index(start).astype(np.int32) for start in window.starts]
    if len(window.shape) == 1 and not window.starts[0].terms:
        first += window.starts[0].base
    elif box.shape != window.shape:
        box = lax.dynamic_update_slice(_shaped(window, cells), box, starts, allow_negative_indices=False)
        if any(start.terms for start in window.starts):
            return box.ravel()  # a window that moves has no lane outside its span
    start, stop = max(first, span.start), min(first + box.size, span.stop)
    if stop - start == cells.size:
        return box.ravel()[start - first : stop - first]
    return lax.dynamic_update_slice(cells, box.ravel()[start - first : stop - first], (np.int32(start),))


def _by_stride(window: StridedSlice) -> list[int]:
    return sorted(range(len(window.digits)), key=lambda number: -window.digits[number].stride)


def _to_lanes(window: StridedSlice, box: jax.Array) -> jax.Array:
    digits, order = window.digits, _by_stride(window)
    array = box.reshape([digits[n].size if digits[n].stride else 1 for n in order]).transpose(
        np.argsort(order)
    )
    array = jnp.broadcast_to(array, [digit.size for digit in digits])
    array = array.reshape([term.length for term in window.terms])
    array = resized(array, [points(term.axes) for term in window.terms])
    axes = tuple(axis for term in window.terms for axis in term.axes)
    return _transposed(array.reshape(shape_of(axes)), axes, union(axes))


def _from_lanes(window: StridedSlice, array: jax.Array) -> jax.Array:
    """The box, less what overhangs the window's shape. A cell that belongs to no lane is zero."""
    axes = tuple(axis for term in window.terms for axis in term.axes)
    array = _transposed(array, union(axes), axes).reshape([points(term.axes) for term in window.terms])
    array = resized(array, [term.length for term in window.terms])
    box = array.reshape([digit.size for digit in window.digits]).transpose(_by_stride(window))
    return resized(box.reshape(window.sizes), tuple(map(min, window.sizes, window.shape)))
