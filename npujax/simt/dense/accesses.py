"""Emits the nodes for loads, stores and atomics.

An access becomes a strided slice where its address is static and regular, and else a gather or a scatter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import I32
from npujax.ops.modes import Overflow, Rounding
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import LARGEST, Axes, Axis, StaticIndex, along, highest, union, without_serial
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.slices import StridedSlice, slice_of
from npujax.simt.dense.state import State, Unsuitable
from npujax.simt.dense.values import Value

SHORTEST_ROW = 8  # the fewest adjacent cells that are worth gathering as one slice
SPARSEST = 4  # in a loop, a store may rewrite at most this many cells for each that it sets


@dataclass(frozen=True)
class Address:
    """A cell of a buffer: `static_part`, plus each run-time index of `dynamic_parts` times its stride."""

    buffer: Buffer
    static_part: StaticIndex
    dynamic_parts: tuple[tuple[Array, int], ...] = ()

    @property
    def static(self) -> StaticIndex | None:
        """The whole address, or None if it depends on data."""
        return None if self.dynamic_parts else self.static_part

    @property
    def axes(self) -> Axes:
        return without_serial(union(self.static_part.axes, *(index.axes for index, _ in self.dynamic_parts)))


def address_of(state: State, view: ir.View, index: Iterable[tuple[Value, int]]) -> Address:
    """Return the address of a view's element. `index` pairs each coordinate with its stride."""
    buffer = state.analysis.layout[view.allocation]
    itemsize = view.dtype.itemsize
    if view.dtype != buffer.cell:
        raise Unsuitable(state.at, f"the bytes of {view.allocation.name} are seen as several types")
    static_part = StaticIndex((min(view.allocation.addresses) - buffer.start) // itemsize)
    if buffer.is_on_chip:  # the blocks' copies lie one after another
        static_part += along(state.block) * (buffer.bytes // itemsize)
    dynamic_parts = []
    for coordinate, stride in ((state.get(view.offset), 1), *index):
        if isinstance(coordinate, Array):
            dynamic_parts.append((coordinate, stride))
        elif isinstance(coordinate, StaticIndex) and coordinate.magnitude * abs(stride) < LARGEST:
            static_part += coordinate * stride
        else:
            raise Unsuitable(state.at, f"an index into {view.allocation.name} is too large")
    return Address(buffer, static_part, tuple(dynamic_parts))


def element(state: State, statement: ir.Load | ir.Store | ir.Atomic) -> Address:
    """Return the address that a statement indexes."""
    coordinates = map(state.get, statement.index)
    return address_of(state, statement.view, zip(coordinates, statement.view.strides, strict=False))


def read(state: State, statement: ir.Statement, address: Address, is_checked: bool = True) -> Array:
    """Emit a load. `is_checked` promises that an active lane's address is inside the buffer, or a fault."""
    pattern: StridedSlice | Scattered | None = _strided_slice(state, address)
    if pattern is None:
        contiguous = _contiguous_axis(state, address) if is_checked else None
        pattern = _scattered(state, address, contiguous)
    result = Array(address.buffer.cell, address.axes)
    state.body.append(nodes.Read(statement, address.buffer, address.static, pattern, result))
    return result


def write(
    state: State, statement: ir.Statement, address: Address, value: Array, element_axes: Axes = ()
) -> None:
    """Emit a store. Each lane stores an element for each position along `element_axes`."""
    mask = state.mask_array(state.mask)
    for axis, index in _sole_active_indices(state.mask):
        if mask is not None and axis not in address.axes:
            value = picked(state, value, axis, index)
            mask = picked(state, mask, axis, index)
    # Lanes that agree in address, value and mask write the same thing, so one of them will do.
    axes = union(address.axes, value.axes, mask.axes if mask else ())
    strided = _strided_slice(state, address)
    pattern: StridedSlice | Scattered
    span = None
    if strided and strided.is_one_to_one and axes == address.axes and not _is_wasteful(state, strided):
        pattern = strided
        if not strided.is_padded:
            span = _span(state, address.static_part, state.cells(address.buffer))
    else:
        pattern = _scattered(state, address)
    order = _store_order(address, (*state.order, *element_axes), axes)
    state.body.append(
        nodes.Write(statement, address.buffer, address.static, pattern, value, mask, order, state.mask, span)
    )


def update(
    state: State,
    statement: ir.Statement,
    address: Address,
    op: str,
    operands: tuple[Array, ...],
    element_axes: Axes = (),
    is_used: bool = False,
) -> Array | None:
    """Emit an atomic update, and return the old values if `is_used`."""
    order = _store_order(address, (*state.order, *element_axes), union(state.order, element_axes))
    old = Array(address.buffer.cell, union(order)) if is_used else None
    pattern = _scattered(state, address)
    mask = state.mask_array(state.mask)
    state.body.append(
        nodes.Update(statement, address.buffer, address.static, pattern, op, operands, mask, order, old)
    )
    return old


def picked(state: State, value: Array, axis: Axis, index: int) -> Array:
    """Return the value at one index of an axis."""
    if axis not in value.axes:
        return value
    result = Array(value.dtype, tuple(own for own in value.axes if own != axis))
    state.body.append(nodes.Pick(result, value, axis, index))
    return result


def _strided_slice(state: State, address: Address) -> StridedSlice | None:
    if address.static is None:
        return None
    return slice_of(address.static, state.cells(address.buffer), state.mask.bounds)


def _span(state: State, address: StaticIndex, cells: int) -> range | None:
    """Return a range of cells such that a lane is active exactly when its address is in it, or None.

    A store then needs no mask. None may also mean that this could not be proved.
    """
    low = max(address.low, 0)
    high = min(address.high, cells - 1)
    if not any(axis.is_serial for axis in address.axes):
        low = max(low, -highest(-address, state.mask.bounds))
        high = min(high, highest(address, state.mask.bounds))
    is_in_range = Condition((-address + low, address - high))
    if low <= high and is_in_range.implies(state.mask):
        return range(low, high + 1)
    return None


def _is_wasteful(state: State, strided: StridedSlice) -> bool:
    """Whether each step of a loop would rewrite far more cells than it stores.

    A box with the same start in every step is written back with all the cells between its rows.
    """
    is_updated_in_place = len(strided.shape) == 1 or strided.varies_by_step
    is_sparse = math.prod(strided.shape) > SPARSEST * math.prod(strided.sizes)
    return state.is_repeated and is_sparse and not is_updated_in_place


def _has_unit_stride(address: Address, axis: Axis) -> bool:
    """Whether a step along `axis` adds 1 to the address, and does nothing else."""
    rest = address.static_part - along(axis)
    return axis not in rest.axes and not any(axis in index.axes for index, _ in address.dynamic_parts)


def _contiguous_axis(state: State, address: Address) -> Axis | None:
    """Return the last axis if the load is contiguous and unmasked along it, so whole rows can be gathered.

    A gather clamps a row that overhangs the buffer. Without a mask along it, no active row does.
    """
    if not address.axes:
        return None
    axis = address.axes[-1]
    is_worth_it = SHORTEST_ROW <= axis.size <= state.cells(address.buffer)
    return axis if is_worth_it and axis not in state.mask.axes and _has_unit_stride(address, axis) else None


def _store_order(address: Address, program_order: Axes, axes: Axes) -> Axes:
    """Return `axes` in the order in which their lanes store.

    That is the program's order, except that an axis over a matrix's columns stays innermost, which saves a
    transpose. Lanes in different columns never share a cell, so their order cannot be seen.
    """
    order = tuple(axis for axis in program_order if axis in axes)
    if not order or not _has_unit_stride(address, axes[-1]):
        return order
    columns = axes[-1]
    row_start = address.static_part - along(columns)
    static_strides = [int(np.gcd.reduce(table, None)) for table in row_start.tables.values()]
    pitch = math.gcd(*static_strides, *(stride for _, stride in address.dynamic_parts))
    if 0 < pitch < columns.size:  # the rows may overlap
        return order
    return (*(axis for axis in order if axis != columns), columns)


def _scattered(state: State, address: Address, contiguous: Axis | None = None) -> Scattered:
    """Compute the addresses in 32 bits. One beyond them belongs to an inactive lane, or to a fault."""
    static_part = address.static_part - along(contiguous) if contiguous else address.static_part
    total: Value = state.array(static_part, I32)
    for index, stride in address.dynamic_parts:
        cast = ir.Cast(state.at, ir.Var(I32), ir.Var(index.dtype), Rounding.RINT, Overflow.WRAP)
        offset = state.apply("mul", I32, state.convert(cast, index), StaticIndex(stride))
        total = state.apply("add", I32, total, offset)
    return Scattered(state.array(total, I32), contiguous)


def _sole_active_indices(mask: Condition) -> Iterator[tuple[Axis, int]]:
    """Yield each axis along which only one index is active, as after `if thread == 0`, with that index."""
    for axis in without_serial(mask.axes):
        holds = [bound.over((axis,)) <= 0 for bound in mask.bounds if bound.axes == (axis,)]
        if holds:
            active = np.flatnonzero(np.all(holds, axis=0))
            if active.size == 1:
                yield axis, int(active[0])
