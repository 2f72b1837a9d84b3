"""Runs the nodes that touch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.dtypes import F32
from npujax.simt.dense import nodes
from npujax.simt.dense.frame import Frame, apart
from npujax.simt.dense.known import Axes, points, shape_of, union
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.windows import Window
from npujax.simt.grid.memory import NOWHERE, Access, take
from npujax.simt.grid.updates import is_native_sum, summand, updated

_RUNS = lax.GatherDimensionNumbers((1,), (), (0,))


def read(frame: Frame, node: nodes.Read) -> None:
    cells, place = frame.memory[node.buffer], node.place
    if isinstance(place, Window):
        frame.define(node.result, _to_lanes(place, frame.reads.taken(node.buffer, _box(frame, place, cells))))
        return
    axes = tuple(axis for axis in node.result.axes if axis != place.run)
    addresses = frame.full(frame.stored(place.addresses, axes), axes)
    if place.run is None:
        frame.define(node.result, frame.reads.taken(node.buffer, take(cells, addresses)))
    else:
        runs = lax.gather(cells, addresses.reshape(-1, 1), _RUNS, (place.run.size,), mode="clip")
        frame.define(node.result, frame.reads.taken(node.buffer, runs).reshape(*addresses.shape, -1))


def write(frame: Frame, node: nodes.Write) -> None:
    cells, place, axes = frame.memory[node.buffer], node.place, union(node.order)
    frame.settle_shape(node.value)
    value, mask = frame.stored(node.value, axes), frame.mask(node.mask, axes)
    if isinstance(place, Scattered):
        addresses = jnp.where(mask, frame.stored(place.addresses, axes), NOWHERE)
        addresses = frame.reads.after(node.buffer, addresses)
        cells = _access(frame, node).write(
            cells, *(_in_order(frame, node.order, x) for x in (addresses, value))
        )
    else:
        box = _from_lanes(place, frame.full(value, axes))
        if not node.span:
            chosen = _from_lanes(place, apart(frame.full(mask, axes)))
            box = jnp.where(
                chosen, box, frame.reads.taken(node.buffer, _box(frame, place, cells, padded=False))
            )
        box = frame.reads.after(node.buffer, box)
        cells = _with_box(frame, place, cells, box, node.span or range(cells.size))
    frame.memory[node.buffer] = cells
    if not node.value.is_stored and node.buffer not in frame.plan.overwritten:
        frame.doubt(value, node.value.dtype, mask)


def update(frame: Frame, node: nodes.Update) -> None:
    assert isinstance(node.place, Scattered)
    access, axes, numerics = _access(frame, node), union(node.order), frame.run.numerics
    cells, mask, is_used = frame.memory[node.buffer], frame.mask(node.mask, axes), node.result is not None
    addresses = jnp.where(mask, frame.stored(node.place.addresses, axes), NOWHERE)
    if is_native_sum(numerics, access, node.op, is_used):
        frame.doubt(summand(numerics, frame.stored(node.inputs[0], axes)), F32, mask)
        if node.buffer not in frame.plan.summed:
            frame.doubt(
                numerics.admit(frame.reads.taken(node.buffer, take(cells, addresses)), F32), F32, mask
            )
    else:
        for operand in (operand for operand in node.inputs if not operand.is_stored):
            frame.doubt(frame.get(operand, axes), operand.dtype, mask)
    operands = [_in_order(frame, node.order, frame.stored(operand, axes)) for operand in node.inputs]
    addresses = _in_order(frame, node.order, frame.reads.after(node.buffer, addresses))
    frame.memory[node.buffer], old = updated(numerics, access, node.op, cells, addresses, operands, is_used)
    if node.result:
        frame.define(node.result, _transposed(old.reshape(shape_of(node.order)), node.order, axes))


def _access(frame: Frame, node: nodes.Touch) -> Access:
    return Access(frame.run.stored, node.buffer, node.buffer.cell, node.statement.at)


def _transposed(array: jax.Array, axes: Axes, wanted: Axes) -> jax.Array:
    return array.transpose([axes.index(axis) for axis in wanted])


def _in_order(frame: Frame, order: Axes, held: jax.Array) -> jax.Array:
    return _transposed(frame.full(held, union(order)), union(order), order).ravel()


def resized(array: jax.Array, shape: Sequence[int], before: int = 0) -> jax.Array:
    """Cut or pad with zeros at the far ends, and by `before` at the near end of the first axis."""
    edges = [(before * (n == 0), shape[n] - size - before * (n == 0)) for n, size in enumerate(array.shape)]
    kept = tuple(
        slice(max(-low, 0), size + min(high, 0)) for (low, high), size in zip(edges, array.shape, strict=True)
    )
    padding = [(max(low, 0), max(high, 0), 0) for low, high in edges]
    return lax.pad(array[kept], jnp.zeros((), array.dtype), padding) if np.any(padding) else array[kept]


def _shaped(window: Window, cells: jax.Array) -> jax.Array:
    return resized(cells, [math.prod(window.shape)], -window.first).reshape(window.shape)


def _box(frame: Frame, window: Window, cells: jax.Array, padded: bool = True) -> jax.Array:
    shaped, sizes = _shaped(window, cells), tuple(map(min, window.sizes, window.shape))
    if any(start.terms for start in window.starts):
        starts = [frame.known(start).astype(np.int32) for start in window.starts]
        return lax.dynamic_slice(shaped, starts, sizes, allow_negative_indices=False)
    box = shaped[tuple(slice(at.base, at.base + size) for at, size in zip(window.starts, sizes, strict=True))]
    return resized(box, window.sizes) if padded else box


def _with_box(frame: Frame, window: Window, cells: jax.Array, box: jax.Array, span: range) -> jax.Array:
    """Cells outside `span` stay as they are."""
    first, starts = window.first, [frame.known(start).astype(np.int32) for start in window.starts]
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


def _by_stride(window: Window) -> list[int]:
    return sorted(range(len(window.digits)), key=lambda number: -window.digits[number].stride)


def _to_lanes(window: Window, box: jax.Array) -> jax.Array:
    digits, order = window.digits, _by_stride(window)
    array = box.reshape([digits[n].size if digits[n].stride else 1 for n in order]).transpose(
        np.argsort(order)
    )
    array = jnp.broadcast_to(array, [digit.size for digit in digits])
    array = array.reshape([term.length for term in window.terms])
    array = resized(array, [points(term.axes) for term in window.terms])
    axes = tuple(axis for term in window.terms for axis in term.axes)
    return _transposed(array.reshape(shape_of(axes)), axes, union(axes))


def _from_lanes(window: Window, array: jax.Array) -> jax.Array:
    """The box, less what overhangs the window's shape. A cell that belongs to no lane is zero."""
    axes = tuple(axis for term in window.terms for axis in term.axes)
    array = _transposed(array, union(axes), axes).reshape([points(term.axes) for term in window.terms])
    array = resized(array, [term.length for term in window.terms])
    box = array.reshape([digit.size for digit in window.digits]).transpose(_by_stride(window))
    return resized(box.reshape(window.sizes), tuple(map(min, window.sizes, window.shape)))
