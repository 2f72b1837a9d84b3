"""Runs the nodes that access memory: as a strided slice, by whole rows, or cell by cell."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.arrays import Encoded
from npujax.ops.fences import materialised
from npujax.ops.indexing import take
from npujax.simt.common import rows
from npujax.simt.common.memory import MANY_LANES, NOWHERE, Access, is_cpu
from npujax.simt.common.updates import added_by_rows, is_native_sum, updated
from npujax.simt.dense import boxes, nodes, patterns
from npujax.simt.dense.addresses import Address, is_one_to_one, row_axes
from npujax.simt.dense.frame import Frame, LaneFlags, full, in_order, transposed
from npujax.simt.dense.indices import Axes, aligned, points, shape_of, union
from npujax.simt.dense.slices import StridedSlice

SHORTEST_ROW = 8  # the fewest adjacent cells that are worth moving as one
CHEAP_COPY = 2**15  # a buffer with fewer cells is quicker to copy than to fence
MAX_REWRITTEN_PER_STORED = 4  # in a loop, a store may rewrite at most this many cells for each that it sets


def read(frame: Frame, node: nodes.Read) -> None:
    memory = frame.old_memory if node.is_of_old_memory else frame.memory
    cells = aligned(_fetched(frame, node, memory[node.buffer]), node.address.axes, node.result.axes)
    frame.define(node.result, frame.math.from_memory(cells, node.result.dtype))


def _fetched(frame: Frame, node: nodes.MemoryAccess, cells: jax.Array) -> jax.Array:
    """Return the cells of an access, over the axes of its address."""
    strided = patterns.read_slice(node, cells.size)
    # A padded slice costs the CPU a branch for each cell, which a gather does not.
    if strided and not (strided.needs_padding(cells.size) and is_cpu() and not frame.is_tangent):
        box = frame.reads.after_read(node.buffer, boxes.read_box(frame, strided, cells))
        if frame.is_tangent and MANY_LANES <= box.size <= cells.size // 2:
            # Its cotangent is padded, and all that XLA fused into that would be scalar.
            box = materialised(box)
        return boxes.to_lanes(strided, box)
    axes = node.address.axes
    columns = _columns(node, cells.size)
    if not columns:
        addresses = full(_addresses(frame, node.address, axes), axes)
        return frame.reads.after_read(node.buffer, take(cells, addresses))
    # A gather clamps a row that overhangs the buffer. With no mask along it, no active row does.
    row_order = tuple(axis for axis in axes if axis not in columns)
    starts = full(_addresses(frame, _row_start(node.address, columns), row_order), row_order)
    found = frame.reads.after_read(node.buffer, rows.gathered(cells, starts.ravel(), points(columns)))
    order = (*row_order, *columns)
    return transposed(found.reshape(shape_of(order)), order, axes)


def _columns(node: nodes.MemoryAccess, cells: int) -> Axes:
    """Return the axes along which an access is best moved in whole rows, if any."""
    columns = row_axes(node.address, node.active)
    return columns if SHORTEST_ROW <= points(columns) <= cells else ()


def _row_start(address: Address, columns: Axes) -> Address:
    static_part = address.static_part
    for axis in columns:
        static_part = static_part.at(axis, 0)
    return Address(address.buffer, static_part, address.dynamic_parts)


def _addresses(frame: Frame, address: Address, axes: Axes) -> jax.Array:
    """Compute addresses in 32 bits. One beyond them belongs to an inactive lane, or to a fault."""
    total = frame.index(address.static_part, axes).astype(np.int32)
    for index, stride in address.dynamic_parts:
        total += frame.get(index, axes).array.astype(np.int32) * np.int64(stride).astype(np.int32)
    return total


def write(frame: Frame, node: nodes.Write) -> None:
    strided = patterns.write_slice(node, frame.memory[node.buffer].size)
    if strided and not _is_wasteful(frame, node, strided):
        _write_slice(frame, node, strided)
        return
    cells = frame.memory[node.buffer]
    bits = _bits_to_store(frame, node)
    columns = _aligned_columns(node, cells.size)
    addresses, (values,) = _scattered(frame, node, columns, [bits])
    is_unique = is_one_to_one(node.axes, node.address, node.active)
    if columns or is_unique:
        is_in_order = is_unique or (is_cpu() and not frame.is_tangent)
        starts = addresses if is_in_order else rows.last_of_each(addresses)
        frame.memory[node.buffer] = rows.scattered(
            cells, starts, values, is_unique=is_unique or not is_in_order
        )
    else:
        frame.memory[node.buffer] = _access(frame, node).write(cells, addresses, values.ravel())


def _is_wasteful(frame: Frame, node: nodes.Write, strided: StridedSlice) -> bool:
    """Whether each step of a loop would rewrite far more cells than it stores: all those between its rows."""
    is_in_place = len(strided.shape) == 1 or strided.is_inside(frame.memory[node.buffer].size)
    is_sparse = math.prod(strided.shape) > MAX_REWRITTEN_PER_STORED * math.prod(strided.sizes)
    return node.buffer in frame.carried_shapes and is_sparse and not is_in_place


def _write_slice(frame: Frame, node: nodes.Write, strided: StridedSlice) -> None:
    buffer = node.buffer
    cells = frame.memory[buffer]
    axes = node.axes
    box = boxes.from_lanes(strided, full(_bits_to_store(frame, node), axes))
    span = None if strided.is_padded else patterns.span_of(node, cells.size)
    if not span:
        is_written = boxes.from_lanes(strided, full(frame.holds(node.active, axes), axes))
        old_box = frame.reads.after_read(buffer, boxes.read_box(frame, strided, cells, padded=False))
        box = jnp.where(is_written, box, old_box)
    box = frame.reads.before_write(buffer, box)
    if _is_flattened(frame, buffer, box):
        box = materialised(box)
    kept = span if span and not node.active.is_always else range(cells.size)
    frame.memory[buffer] = boxes.with_box(frame, strided, cells, box, kept, _fence(frame, buffer, strided))


def _fence(frame: Frame, buffer: Buffer, strided: StridedSlice) -> boxes.Fence:
    is_reshaped = frame.carried_shapes.get(buffer, strided.shape) != strided.shape
    is_stored_often = buffer in frame.program.patterns.stored_often
    if (is_reshaped or is_stored_often) and frame.memory[buffer].size >= CHEAP_COPY and not frame.is_tangent:
        return boxes.Fence.ALL
    # What a loop carries is an array of its own, and `ReadOrder` has fenced each read of it.
    is_own_array = buffer in frame.carried_shapes and not is_stored_often
    return boxes.Fence.NONE if is_own_array else boxes.Fence.BOX


def _is_flattened(frame: Frame, buffer: Buffer, box: jax.Array) -> bool:
    """Whether a box becomes a whole tensor with fewer axes. XLA would then divide for each element."""
    shape = buffer.allocations[0].shape
    is_whole = not buffer.is_on_chip and box.size == math.prod(shape) >= CHEAP_COPY
    return is_whole and len(shape) < box.ndim and not frame.is_tangent


def _bits_to_store(frame: Frame, node: nodes.Write) -> jax.Array:
    """Return a value for memory, and arrange for a computed NaN in it to ask for the exact path.

    An output whose every cell is stored is searched once, at the end. If each is stored once, that search can
    also find the other flags of the lanes, which saves a pass for them. Any other value is checked here.
    """
    written = frame.program.patterns
    is_register = isinstance(node.statement, ir.Store) and node.statement.value.shape
    if is_register and node.value.dtype.is_float and not frame.arrays[node.value].is_raw:
        frame.materialise(node.value)  # or the search for NaN would compute it again
    value = frame.get(node.value, node.axes)
    if node.buffer not in written.set_once | written.overwritten:
        return _checked(frame, node, value)
    may_fold = (
        frame.run.is_fast and frame.may_fold_flags and node.buffer in written.keep_nans and not value.is_raw
    )
    flags = frame.take_lane_flags(node.axes, node.active) if may_fold else None
    if flags is not None:
        value = frame.math.flagged(value, flags)
    if value.dtype.is_float and not value.is_raw:
        frame.unchecked.add(node.buffer)
    return value.array


def _checked(frame: Frame, node: nodes.Write, value: Encoded) -> jax.Array:
    math = frame.math.nested()
    bits = math.to_memory(value, frame.holds(node.active, node.axes))
    frame.lane_flags += (LaneFlags(flags, node.axes, node.active) for flags in math.needs_exact)
    return bits


def flag_stored_nans(frame: Frame, node: nodes.Write) -> None:
    """Flag each lane of a store whose cell now holds a NaN."""
    stored = aligned(_fetched(frame, node, frame.memory[node.buffer]), node.address.axes, node.axes)
    _checked(frame, node, Encoded(stored, node.buffer.cell))


def _aligned_columns(node: nodes.Write | nodes.Update, cells: int) -> Axes:
    """Return axes for moving whole rows, such that any two rows are the same cells or have none in common."""
    columns = _columns(node, cells)
    while points(columns) >= SHORTEST_ROW:
        start = _row_start(node.address, columns)
        pitch = math.gcd(start.static_part.pitch, *(stride for _, stride in start.dynamic_parts))
        if not 0 < pitch < points(columns):
            return columns
        columns = columns[1:]
    return ()


def _scattered(
    frame: Frame, node: nodes.Write | nodes.Update, columns: Axes, values: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """Return where each row starts, in the order of the lanes, and each of `values` as a matrix of rows.

    Without `columns`, a row is one cell. An inactive row starts at `NOWHERE`.
    """
    row_order = tuple(axis for axis in node.order if axis in node.axes and axis not in columns)
    axes = union(row_order)
    starts = _addresses(frame, _row_start(node.address, columns), axes)
    starts = frame.reads.before_write(node.buffer, jnp.where(frame.holds(node.active, axes), starts, NOWHERE))
    matrices = [in_order(value, (*row_order, *columns)).reshape(-1, points(columns)) for value in values]
    return in_order(starts, row_order).ravel(), matrices


def update(frame: Frame, node: nodes.Update) -> None:
    math = frame.math
    buffer = node.buffer
    cells = frame.memory[buffer]
    access = _access(frame, node)
    is_used = node.result is not None
    is_native = is_native_sum(math.numerics, access, node.op, is_used)
    values = _terms(frame, node) if is_native else _operands(frame, node)
    columns = _aligned_columns(node, cells.size) if node.op == "add" and not is_used else ()
    addresses, matrices = _scattered(frame, node, columns, values)
    if columns:
        frame.memory[buffer] = added_by_rows(math.numerics, access, cells, addresses, *matrices)
        return
    operands = [matrix.ravel() for matrix in matrices]
    frame.memory[buffer], old = updated(math.numerics, access, node.op, cells, addresses, operands, is_used)
    if node.result:
        order = tuple(axis for axis in node.order if axis in node.axes)
        old = transposed(old.reshape(shape_of(order)), order, node.axes)
        frame.define(node.result, math.from_memory(old, buffer.cell))


def _operands(frame: Frame, node: nodes.Update) -> list[jax.Array]:
    active = frame.holds(node.active, node.axes)
    return [frame.math.to_memory(frame.get(operand, node.axes), active) for operand in node.inputs]


def _terms(frame: Frame, node: nodes.Update) -> list[jax.Array]:
    """Return the terms of a sum that is left to XLA, and flag what would make that inexact."""
    math = frame.math
    active = frame.holds(node.active, node.axes)
    terms = frame.get(node.inputs[0], node.axes)
    math.require_ordinary(terms, active)
    if node.buffer not in frame.program.patterns.summed:
        old_cells = take(frame.memory[node.buffer], _addresses(frame, node.address, node.axes))
        old_cells = frame.reads.after_read(node.buffer, old_cells)
        math.require_ordinary(math.from_memory(old_cells, node.buffer.cell), active)
    return [terms.array]


def _access(frame: Frame, node: nodes.MemoryAccess) -> Access:
    return Access(frame.run.numerics.for_memory, node.buffer, node.buffer.cell, node.statement.at)
