"""Store-to-load forwarding for tiles: finds what a read would get in the registers of earlier writes.

A read may take a whole register, a part of one, as a sub-view does, or several that lie side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from npujax.kernel import ir
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import ALWAYS, Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, shape_of, union
from npujax.simt.dense.proofs import is_at_most_zero
from npujax.simt.dense.state import Register, State, is_element
from npujax.simt.dense.values import Value

_MAX_CUTS = 3  # one within another; each costs a copy, so more are no quicker than UB

Item = TypeVar("Item")
Offsets = tuple[int, ...]  # in rows and columns


class Rectangle(NamedTuple):
    """The elements of a tile that are read or written."""

    start: StaticIndex  # the address of the first
    strides: tuple[int, ...]
    axes: Axes
    valid: tuple[Value, ...]  # only so many rows and columns of `axes` matter

    @property
    def end(self) -> StaticIndex:
        """The address of the last element."""
        steps = zip(self.axes, self.strides, strict=True)
        return self.start + sum((axis.size - 1) * stride for axis, stride in steps)

    def cut(self, number: int, at: int) -> tuple[Rectangle, Rectangle]:
        """Return the parts before and from an index of the axis with this number."""
        axis = self.axes[number]
        size = self.valid[number]
        rest = size - at if isinstance(size, StaticIndex) else StaticIndex(axis.size - at)
        before = self._replace(axes=_with_item(self.axes, number, Axis(axis.place, at)))
        after = Rectangle(
            self.start + at * self.strides[number],
            self.strides,
            _with_item(self.axes, number, Axis(axis.place, axis.size - at)),
            _with_item(self.valid, number, rest),
        )
        return before, after


def forwarded(
    state: State, registers: Sequence[Register], read: Rectangle, cuts: int = _MAX_CUTS
) -> Array | None:
    """Return what a read gets, or None unless these registers, oldest first, provably hold all of it."""
    for register in reversed(registers):
        if _is_whole_match(register, read) and _covers(state, register, read, (0, 0)):
            return resized(state, register.value, read.axes)
        if _are_apart(state, register, read):
            continue
        offsets = _offsets(register, read)
        if offsets is None:
            return None
        if min(offsets) >= 0 and _covers(state, register, read, offsets):
            return resized(state, register.value, read.axes, offsets)
        # The rows and the columns of the read that the register may have changed.
        shared = [
            range(max(-offset, 0), min(extent - offset, axis.size))
            for axis, offset, extent in zip(read.axes, offsets, register.extents, strict=True)
        ]
        if all(shared):
            return _in_parts(state, registers, read, shared, cuts) if cuts else None
    return None


def resized(state: State, value: Array, axes: Axes, offsets: Offsets = (0, 0)) -> Array:
    """Return an array from `offsets` on, cut or padded to `axes`. It still broadcasts along any it lacks."""
    by_place = {axis.place: axis for axis in axes}
    wanted = union(by_place.get(axis.place, axis) for axis in value.axes)
    own_places = {axis.place for axis in value.axes}
    starts = {
        place: start for place, start in zip(by_place, offsets, strict=False) if start and place in own_places
    }
    if wanted == value.axes and not starts:
        return value
    result = Array(value.dtype, wanted)
    state.body.append(nodes.Resize(result, value, starts))
    return result


def _is_whole_match(register: Register, read: Rectangle) -> bool:
    """Whether the two have each row and column at the same address."""
    strides = zip(read.axes, register.strides, read.strides, strict=True)
    return register.start.equals(read.start) and all(
        axis.size == 1 or old == new for axis, old, new in strides
    )


def _are_apart(state: State, register: Register, read: Rectangle) -> bool:
    """Whether one provably ends before the other starts."""
    is_before = is_at_most_zero(register.end - read.start + 1, state.mask.bounds)
    return is_before or is_at_most_zero(read.end - register.start + 1, state.mask.bounds)


def _offsets(register: Register, read: Rectangle) -> Offsets | None:
    """Return the register's row and column at which the read starts, if both lie in the rows of one tile."""
    distance = read.start - register.start
    pitch, step = read.strides
    width = read.axes[1].size
    own_width = register.extents[1]
    has_same_rows = register.strides == read.strides and step == 1 and max(width, own_width) <= pitch
    if not (has_same_rows and distance.is_constant):
        return None
    row, column = divmod(distance.base, pitch)
    if column + width <= pitch:
        return row, column
    # The read starts to the left of the register, unless it meets it in two of its rows.
    return (row + 1, column - pitch) if column >= own_width else None


def _covers(state: State, register: Register, read: Rectangle, offsets: Offsets) -> bool:
    """Whether a register's write provably set each element of a read that starts `offsets` into it."""
    # A block whose valid shape is empty reads nothing.
    readers = state.mask & Condition(tuple(-size + 1 for size in read.valid if isinstance(size, StaticIndex)))
    for written, size, axis, offset in zip(register.valid, read.valid, read.axes, offsets, strict=True):
        if written is size and not offset:
            continue
        if not isinstance(written, StaticIndex):
            return False
        limits = [size, StaticIndex(axis.size)] if isinstance(size, StaticIndex) else [StaticIndex(axis.size)]
        if not any(is_at_most_zero(limit + offset - written, readers.bounds) for limit in limits):
            return False
    return readers.implies(register.mask)


def _in_parts(
    state: State, registers: Sequence[Register], read: Rectangle, shared: Sequence[range], cuts: int
) -> Array | None:
    """Cut a read at an edge of the rows or the columns in `shared`, and join what its two parts get."""
    edges = [
        (number, edge)
        for number, (axis, span) in enumerate(zip(read.axes, shared, strict=True))
        for edge in (span.start, span.stop)
        if 0 < edge < axis.size
    ]
    if not edges:
        return None
    number, edge = edges[0]
    parts = read.cut(number, edge)
    first, second = (forwarded(state, registers, part, cuts - 1) for part in parts)
    if first is None or second is None:
        return None
    whole, *operands = (ir.Var(first.dtype, shape_of(each.axes)) for each in (read, *parts))
    statement = ir.Call(state.at, (whole,), "concatenate", tuple(operands), {"axis": number})
    lanes = tuple(axis for axis in union(first.axes, second.axes) if not is_element(axis))
    result = Array(first.dtype, union(lanes, read.axes))
    state.body.append(nodes.Call(statement, lanes, (first, second), ALWAYS, (result,)))
    return result


def _with_item(items: tuple[Item, ...], number: int, item: Item) -> tuple[Item, ...]:
    return (*items[:number], item, *items[number + 1 :])
