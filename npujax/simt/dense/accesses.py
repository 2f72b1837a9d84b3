"""Emits the nodes for loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BOOL
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address, is_one_to_one
from npujax.simt.dense.affine import MAX_TERMS, Affine
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, points
from npujax.simt.dense.proofs import active_range
from npujax.simt.dense.state import State, Unsuitable
from npujax.simt.dense.values import Value

_LARGEST_TERM = 2**31 // (MAX_TERMS + 1)  # a sum of such terms has not wrapped


def address_of(state: State, view: ir.View, index: Iterable[tuple[Value, int]]) -> Address:
    """Return the address of a view's element. `index` pairs each coordinate with its stride."""
    buffer = state.analysis.layout[view.allocation]
    itemsize = view.dtype.itemsize
    if view.dtype != buffer.cell:
        raise Unsuitable(state.at, f"the bytes of {view.allocation.name} are seen as several types")
    static_part = StaticIndex((min(view.allocation.addresses) - buffer.start) // itemsize)
    if buffer.is_on_chip:  # the blocks' copies lie one after another
        static_part += state.lanes.index(along(state.block)) * (buffer.bytes // itemsize)
    total = Affine.of(static_part)
    for coordinate, stride in ((state.get(view.offset), 1), *index):
        term = _as_affine(state, coordinate, buffer).times(stride) if stride else Affine.of(StaticIndex(0))
        if term is None:
            raise Unsuitable(state.at, f"an index into {view.allocation.name} is too large")
        total = total.plus(term)
    return Address(buffer, state.lanes.index(total.static_part), total.terms)


def _as_affine(state: State, coordinate: Value, buffer: Buffer) -> Affine:
    """Return a coordinate in the form that tells most about it.

    Addresses are computed in 32 bits, so a form that may wrap finds the right cell. But it proves nothing
    about which lanes share one, unless the run shows that it has not wrapped.
    """
    form = state.as_affine(coordinate)
    if not isinstance(coordinate, Array):
        return form
    as_it_is = Affine.of(coordinate)
    if form.largest_number > _LARGEST_TERM:
        return as_it_is
    if not form.may_wrap or buffer not in state.analysis.written:
        return form
    if state.config.for_derivatives or points(form.static_part.axes) == 1:  # nothing would be gained
        return as_it_is
    for array, factor in form.terms:
        _assume_within(state, array, _LARGEST_TERM // abs(factor))
    return form


def _assume_within(state: State, array: Array, most: int) -> None:
    low, high = array.dtype.limits
    for op, limit, can_fail in (("ge", -most, low < -most), ("le", most, high > most)):
        if can_fail:
            holds = state.apply(op, array.dtype, array, StaticIndex(limit), result=BOOL)
            assert isinstance(holds, Condition)
            state.body.append(nodes.Assert(holds, state.mask, is_assumption=True))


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
    """Refuse an access whose lanes may share a cell, and would not act in the order of the grid engine.

    Without an `order_seed`, this only ends an attempt of `layouts`, and no user sees the reason.
    """
    unordered = node.axes if state.config.shuffles_writes else state.lanes.unordered.intersection(node.axes)
    if not is_one_to_one(tuple(unordered), node.address, node.active):
        raise Unsuitable(
            state.at, "lanes may write the same element here, and order_seed decides which is last"
        )


def picked(state: State, value: Array, axis: Axis, index: int) -> Array:
    """Return the value at one index of an axis."""
    if axis not in value.axes:
        return value
    result = Array(value.dtype, tuple(own for own in value.axes if own != axis))
    state.body.append(nodes.Pick(result, value, axis, index))
    return result


def value_at(state: State, value: Value, axis: Axis, index: int) -> Value:
    """Do as `picked` does, for a value that may be static."""
    if isinstance(value, StaticIndex):
        return value.at(axis, index)
    if isinstance(value, Condition):
        return _picked_condition(state, value, axis, index)
    return picked(state, value, axis, index)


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
