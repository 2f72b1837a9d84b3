"""Plans loads, stores and atomics: as slices where the addresses are known to allow it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import I32
from npujax.ops.modes import Overflow, Rounding
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import LARGEST, Axes, Axis, StaticIndex, along, highest, union
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.slices import StridedSlice, slice_of
from npujax.simt.dense.state import State, Unsuitable
from npujax.simt.dense.values import Value

SHORTEST_RUN = 8  # cells that are worth gathering as one slice
SPARSEST = 4  # in a loop, a store may rewrite this many cells for each of its own


@dataclass(frozen=True)
class Address:
    """`known`, plus each index of `others` times its stride."""

    buffer: Buffer
    known: StaticIndex
    others: tuple[tuple[Array, int], ...]

    @property
    def exact(self) -> StaticIndex | None:
        return None if self.others else self.known

    @property
    def axes(self) -> Axes:
        axes = union(self.known.axes, *(index.axes for index, _ in self.others))
        return tuple(axis for axis in axes if not axis.is_serial)


def address_of(state: State, view: ir.View, index: Iterable[tuple[Value, int]]) -> Address:
    """`index` has each position with its stride."""
    buffer, itemsize = state.analysis.layout[view.allocation], view.dtype.itemsize
    if view.dtype != buffer.cell:
        raise Unsuitable(state.at, f"the bytes of {view.allocation.name} are seen as several types")
    known, others = StaticIndex((min(view.allocation.addresses) - buffer.start) // itemsize), []
    if buffer.is_on_chip:
        known += along(state.block) * (buffer.bytes // itemsize)
    for position, stride in ((state.get(view.offset), 1), *index):
        if isinstance(position, Array):
            others.append((position, stride))
        elif isinstance(position, StaticIndex) and position.magnitude * abs(stride) < LARGEST:
            known += position * stride
        else:
            raise Unsuitable(state.at, f"an index into {view.allocation.name} is too large")
    return Address(buffer, known, tuple(others))


def element(state: State, statement: ir.Load | ir.Store | ir.Atomic) -> Address:
    return address_of(state, statement.view, zip(map(state.get, statement.index), statement.view.strides))  # noqa: B905


def read(state: State, statement: ir.Statement, address: Address, is_checked: bool = True) -> Array:
    """`is_checked` promises that an active lane's address is inside the buffer, or a fault."""
    result = Array(address.buffer.cell, address.axes)
    place = _window(state, address) or _scattered(
        state, address, _run(state, address) if is_checked else None
    )
    state.body.append(nodes.Read(statement, address.buffer, address.exact, place, result))
    return result


def write(state: State, statement: ir.Statement, address: Address, value: Array, tile: Axes = ()) -> None:
    mask = state.flag(state.mask)
    for axis, index in _lone_lanes(state.mask):
        if mask is not None and axis not in address.axes:
            value, mask = picked(state, value, axis, index), picked(state, mask, axis, index)
    # Lanes that agree in address, value and mask write the same thing, so one of them will do.
    axes = union(address.axes, value.axes, mask.axes if mask else ())
    window, cells = _window(state, address), state.cells(address.buffer)
    place: StridedSlice | Scattered
    if window and window.is_one_to_one and axes == address.axes and not _is_wasteful(state, window):
        place, span = window, None if window.runs_over else _span(state, address.known, cells)
    else:
        place, span = _scattered(state, address), None
    order = _landing_order(address, (*state.order, *tile), axes)
    state.body.append(
        nodes.Write(statement, address.buffer, address.exact, place, value, mask, order, state.mask, span)
    )


def update(
    state: State,
    statement: ir.Statement,
    address: Address,
    op: str,
    operands: tuple[Array, ...],
    tile: Axes = (),
    is_used: bool = False,
) -> Array | None:
    order = _landing_order(address, (*state.order, *tile), union(state.order, tile))
    old = Array(address.buffer.cell, union(order)) if is_used else None
    touch = (statement, address.buffer, address.exact, _scattered(state, address))
    state.body.append(nodes.Update(*touch, op, operands, state.flag(state.mask), order, old))
    return old


def _window(state: State, address: Address) -> StridedSlice | None:
    return None if address.others else slice_of(address.known, state.cells(address.buffer), state.mask.bounds)


def _span(state: State, address: StaticIndex, cells: int) -> range | None:
    """The addresses of the active lanes, if no inactive lane has one among them. Then no mask is needed."""
    low, high = max(address.low, 0), min(address.high, cells - 1)
    if not any(axis.is_serial for axis in address.axes):
        low, high = (
            max(low, -highest(-address, state.mask.bounds)),
            min(high, highest(address, state.mask.bounds)),
        )
    return (
        range(low, high + 1)
        if low <= high and Condition((-address + low, address - high)).implies(state.mask)
        else None
    )


def _is_wasteful(state: State, window: StridedSlice) -> bool:
    """A box that stays in one place is written back with all that lies between its rows."""
    is_in_place = len(window.shape) == 1 or any(start.terms for start in window.starts)
    return (
        state.is_repeated and not is_in_place and math.prod(window.shape) > SPARSEST * math.prod(window.sizes)
    )


def _counts_cells(address: Address, axis: Axis) -> bool:
    """Whether a step along `axis` adds 1 to the address, and does nothing else."""
    rest = address.known - along(axis)
    return axis not in rest.axes and not any(axis in index.axes for index, _ in address.others)


def _run(state: State, address: Address) -> Axis | None:
    """A run is all active or all inactive, so an active one lies inside the buffer."""
    axis = address.axes[-1] if address.axes else None
    if axis is None or not SHORTEST_RUN <= axis.size <= state.cells(address.buffer):
        return None
    return axis if axis not in state.mask.axes and _counts_cells(address, axis) else None


def _landing_order(address: Address, order: Axes, axes: Axes) -> Axes:
    """Lanes in different columns of a matrix never meet, so a loop over columns may stay innermost."""
    order = tuple(axis for axis in order if axis in axes)
    if not order or not _counts_cells(address, last := axes[-1]):
        return order
    steps = [int(np.gcd.reduce(table, None)) for table in (address.known - along(last)).terms.values()]
    pitch = math.gcd(*steps, *(stride for _, stride in address.others))
    return order if 0 < pitch < last.size else (*(axis for axis in order if axis != last), last)


def _scattered(state: State, address: Address, run: Axis | None = None) -> Scattered:
    """In 32 bits: an address beyond them belongs to an inactive lane, or to a fault."""
    total: Value = state.array(address.known - along(run) if run else address.known, I32)
    for index, stride in address.others:
        cast = ir.Cast(state.at, ir.Var(I32), ir.Var(index.dtype), Rounding.RINT, Overflow.WRAP)
        term = state.apply("mul", I32, state.convert(cast, index), StaticIndex(stride))
        total = state.apply("add", I32, total, term)
    return Scattered(state.array(total, I32), run)


def _lone_lanes(mask: Condition) -> Iterable[tuple[Axis, int]]:
    """The axes of which only one index is active, as after `if thread == 0`."""
    for axis in mask.axes:
        holds = [bound.over((axis,)) <= 0 for bound in mask.bounds if bound.axes == (axis,)]
        if holds and not axis.is_serial:
            active = np.flatnonzero(np.all(holds, axis=0))
            if active.size == 1:
                yield axis, int(active[0])


def picked(state: State, value: Array, axis: Axis, index: int) -> Array:
    """The value at one index of an axis."""
    if axis not in value.axes:
        return value
    result = Array(value.dtype, tuple(own for own in value.axes if own != axis))
    state.body.append(nodes.Pick(result, value, axis, index))
    return result
