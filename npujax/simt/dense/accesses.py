"""Emits the nodes for loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from npujax.kernel import ir
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address, is_one_to_one
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import LARGEST, Axes, Axis, StaticIndex, along
from npujax.simt.dense.proofs import active_range
from npujax.simt.dense.state import State, Unsuitable
from npujax.simt.dense.values import Value


def address_of(state: State, view: ir.View, index: Iterable[tuple[Value, int]]) -> Address:
    """Return the address of a view's element. `index` pairs each coordinate with its stride."""
    buffer = state.analysis.layout[view.allocation]
    itemsize = view.dtype.itemsize
    if view.dtype != buffer.cell:
        raise Unsuitable(state.at, f"the bytes of {view.allocation.name} are seen as several types")
    static_part = StaticIndex((min(view.allocation.addresses) - buffer.start) // itemsize)
    if buffer.is_on_chip:  # the blocks' copies lie one after another
        static_part += state.lanes.index(along(state.block)) * (buffer.bytes // itemsize)
    dynamic_parts = []
    for coordinate, stride in ((state.get(view.offset), 1), *index):
        if isinstance(coordinate, Array):
            dynamic_parts.append((coordinate, stride))
        elif isinstance(coordinate, StaticIndex) and coordinate.magnitude * abs(stride) < LARGEST:
            static_part += coordinate * stride
        else:
            raise Unsuitable(state.at, f"an index into {view.allocation.name} is too large")
    return Address(buffer, state.lanes.index(static_part), tuple(dynamic_parts))


def element(state: State, statement: ir.Load | ir.Store | ir.Atomic) -> Address:
    """Return the address that a statement indexes."""
    coordinates = map(state.get, statement.index)
    return address_of(state, statement.view, zip(coordinates, statement.view.strides, strict=False))


def read(state: State, statement: ir.Statement, address: Address) -> Array:
    result = Array(address.buffer.cell, address.axes)
    state.body.append(nodes.Read(statement, address, state.mask, state.lanes.order, result))
    return result


def write(
    state: State, statement: ir.Statement, address: Address, value: Array, element_axes: Axes = ()
) -> None:
    """Emit a store. Each lane stores an element for each position along `element_axes`."""
    order = (*state.lanes.order, *element_axes)
    active = state.mask
    for axis, index in _sole_active_indices(state.mask, order):
        if axis not in address.axes:
            value = picked(state, value, axis, index)
            active = _picked_condition(state, active, axis, index)
    node = nodes.Write(statement, address, active, order, value)
    _require_order(state, node)
    state.body.append(node)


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
    order = (*state.lanes.order, *element_axes)
    old = Array(address.buffer.cell, state.lanes.axes) if is_used else None
    node = nodes.Update(statement, address, state.mask, order, op, operands, old)
    if not node.commutes:
        _require_order(state, node)
    state.body.append(node)
    return old


def _require_order(state: State, node: nodes.Write | nodes.Update) -> None:
    """Refuse an access whose lanes may share a cell, and would not act in the order of the grid engine."""
    unordered = node.axes if state.config.shuffles_writes else state.lanes.unordered.intersection(node.axes)
    if not is_one_to_one(tuple(unordered), node.address, node.active):
        raise Unsuitable(
            state.at, "order_seed decides which of the lanes that may share a cell writes it last"
        )


def picked(state: State, value: Array, axis: Axis, index: int) -> Array:
    """Return the value at one index of an axis."""
    if axis not in value.axes:
        return value
    result = Array(value.dtype, tuple(own for own in value.axes if own != axis))
    state.body.append(nodes.Pick(result, value, axis, index))
    return result


def _picked_condition(state: State, condition: Condition, axis: Axis, index: int) -> Condition:
    return condition.mapped(
        lambda bound: bound.at(axis, index), lambda flag: picked(state, flag, axis, index)
    )


def _sole_active_indices(mask: Condition, axes: Axes) -> Iterator[tuple[Axis, int]]:
    """Yield each axis along which only one index is active, as after `if thread == 0`, with that index."""
    for axis in axes:
        active = active_range(axis, mask.bounds)
        if len(active) == 1 < axis.size:
            yield axis, active[0]
