"""A pass that computes a store's values in the order of its memory, in place of that of its lanes.

Tiles and two-dimensional blocks cut a matrix into pieces, and its ragged edge needs masks. Seen from the
matrix, such a kernel is `out[row, column] = f(x[row, column])`: it has no transposes, no padding and no mask.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import accesses, nodes
from npujax.simt.dense.conditions import ALWAYS, Array, Condition
from npujax.simt.dense.indices import Axis, StaticIndex, Table, points, shape_of, tabled, union
from npujax.simt.dense.liveness import arrays_of
from npujax.simt.dense.slices import StridedSlice, Term
from npujax.simt.dense.state import ROW, State

LONGEST = 2**20  # entries of a table


class _Crooked(Exception):
    """The store stays as it is."""


@dataclass
class _Coordinates:
    """Positions in a window's box. Each of its `dimensions` is some digits, given by their numbers."""

    window: StridedSlice
    dimensions: list[list[int]]
    ranges: list[slice]

    def of(self, value: StaticIndex) -> StaticIndex:
        total = StaticIndex(value.base)
        for terms in self._linked(value):
            joint = tuple(axis for term in terms for axis in term.axes)
            if points(joint) > LONGEST:
                raise _Crooked
            part = StaticIndex(0, {axes: table for axes, table in value.terms.items() if axes[0] in joint})
            entries = np.broadcast_to(part.over(union(joint)), shape_of(union(joint)))
            entries = entries.transpose([union(joint).index(axis) for axis in joint])
            entries = entries.reshape([points(term.axes) for term in terms])
            padding = [(0, term.length - points(term.axes)) for term in terms]
            exists = np.pad(np.ones(entries.shape, bool), padding)
            total += self._split(terms, np.pad(entries, padding), exists)
        return total

    def _linked(self, value: StaticIndex) -> list[list[Term]]:
        """The window's terms that `value` depends on, in groups that no table of it joins."""
        numbers = {axis: number for number, term in enumerate(self.window.terms) for axis in term.axes}
        if not numbers.keys() >= set(value.axes):
            raise _Crooked
        groups: list[set[int]] = []
        for axes in value.terms:
            own = {numbers[axis] for axis in axes}
            groups = [*(g for g in groups if not g & own), own.union(*(g for g in groups if g & own))]
        return [[self.window.terms[number] for number in sorted(group)] for group in groups]

    def overruns(self) -> list[StaticIndex]:
        """Bounds that leave out the positions which belong to no lane."""
        terms = (term for term in self.window.terms if term.length > points(term.axes))
        return [
            self._split([t], np.arange(t.length), np.ones(t.length, bool)) - (points(t.axes) - 1)
            for t in terms
        ]

    def _split(self, terms: list[Term], entries: Table, exists: Table) -> StaticIndex:
        """Entries for the positions of these terms, as a sum of one table for each dimension."""
        shape = [digit.size if term in terms else 1 for term in self.window.terms for digit in term.digits]
        entries, total = entries.reshape(shape), StaticIndex(0)
        rest = entries
        for place, (numbers, kept) in enumerate(zip(self.dimensions, self.ranges, strict=True)):
            line = entries[tuple(slice(None) if n in numbers else slice(1) for n in range(len(shape)))]
            rest = rest - line
            line = np.moveaxis(line, numbers, range(len(numbers))).reshape([shape[n] for n in numbers])
            line = np.broadcast_to(line, [self.window.digits[n].size for n in numbers]).ravel()[kept]
            total += tabled(line, (Axis(ROW + place, line.size),))
        if rest[exists.reshape(shape)].any():
            raise _Crooked
        return total


def _dimensions(window: StridedSlice, pitches: tuple[int, ...]) -> list[list[int]]:
    """Digits that follow each other in memory join, but not across the end of a tensor's row."""
    found: list[list[int]] = []
    digits = window.digits
    for number in sorted(range(len(digits)), key=lambda number: -digits[number].stride):
        span = digits[number].size * digits[number].stride
        if found and digits[found[-1][-1]].stride == span and span not in pitches:
            found[-1].append(number)
        else:
            found.append([number])
    if any(np.prod([digits[number].size for number in numbers]) > LONGEST for numbers in found):
        raise _Crooked
    return found


@dataclass
class _Copy:
    """Adds to `state` the nodes that give an array in other coordinates."""

    state: State
    convert: Callable[[StaticIndex], StaticIndex]
    definitions: dict[Array, nodes.Node]
    changing: set[Buffer]  # the buffers that may be written between a read and the store
    done: dict[Array, Array] = field(default_factory=dict)

    def include(self, arrays: Iterable[Array]) -> None:
        """Copy these, after all that they are computed from."""
        pending, needed = list(arrays), set()
        while pending:
            if (array := pending.pop()).axes and array not in needed:
                if array not in self.definitions:
                    raise _Crooked
                needed.add(array)
                pending += () if isinstance(node := self.definitions[array], nodes.Read) else arrays_of(node)
        for array in filter(needed.__contains__, self.definitions):
            self.done[array] = self._defined(array)

    def of(self, array: Array) -> Array:
        return self.done[array] if array.axes else array

    def _mask(self, own: Array | None) -> Array | None:
        """Some positions belong to no lane. What is read there may have an infinite slope."""
        flags = tuple(flag for flag in (own and self.of(own), self.state.flag(self.state.mask)) if flag)
        return self.state.flag(Condition(flags=flags))

    def _defined(self, array: Array) -> Array:
        node, state = self.definitions[array], self.state
        if isinstance(node, nodes.Constant) and isinstance(node.value, StaticIndex):
            return state.array(self.convert(node.value), array.dtype)
        if isinstance(node, nodes.Read) and node.address and node.buffer not in self.changing:
            address = accesses.Address(node.buffer, self.convert(node.address), ())
            return accesses.read(state, node.statement, address, is_checked=False)
        if isinstance(node, nodes.Compute):
            operands = tuple(map(self.of, node.inputs))
            result = dataclasses.replace(array, axes=union(*(operand.axes for operand in operands)))
            mask = self._mask(node.mask) if operands[0].dtype.is_float else None
            state.body.append(nodes.Compute(result, node.statement, operands, mask))
            return result
        if isinstance(node, nodes.Select):
            parts = [self.of(part) for part in (node.condition, node.chosen, node.otherwise)]
            result = dataclasses.replace(array, axes=union(*(part.axes for part in parts)))
            state.body.append(nodes.Select(result, *parts))
            return result
        raise _Crooked


def interchanged(state: State) -> nodes.Body:
    """The body of a finished plan. Stores inside its loops stay as they are."""
    definitions: dict[Array, nodes.Node] = {
        node.result: node for node in state.body if isinstance(node, nodes.PURE)
    }
    body: list[nodes.Node] = []
    changing: set[Buffer] = set()
    for node in state.body:
        replacement = [node]
        if (
            isinstance(node, nodes.Write)
            and isinstance(node.place, StridedSlice)
            and not node.place.is_straight
        ):
            with contextlib.suppress(_Crooked):
                replacement = _straightened(state.fork(), node, definitions, changing)
        body += replacement
        changing.update(nodes.written((node,)))
    return tuple(body)


def _straightened(
    state: State, write: nodes.Write, definitions: dict[Array, nodes.Node], changing: set[Buffer]
) -> list[nodes.Node]:
    window, active = write.place, write.active
    assert isinstance(window, StridedSlice) and write.address is not None
    dimensions = _dimensions(window, write.statement.views_written()[0].strides)
    coordinates = _Coordinates(window, dimensions, [slice(None)] * len(dimensions))
    whole = [*map(coordinates.of, active.bounds), *coordinates.overruns()]
    coordinates.ranges = [_active_range(whole, ROW + place) for place in range(len(dimensions))]
    state.masks.clear()  # they may be computed after this store
    state.mask = ALWAYS & Condition((*map(coordinates.of, active.bounds), *coordinates.overruns()))
    copy = _Copy(state, coordinates.of, definitions, changing)
    copy.include((write.value, *active.flags))
    value, flags = copy.of(write.value), tuple(map(copy.of, active.flags))
    address = accesses.Address(write.buffer, coordinates.of(write.address), ())
    state.mask &= Condition(flags=flags)
    state.loops, state.grid = (), ()
    accesses.write(state, write.statement, address, value, address.axes)
    return state.body


def _active_range(bounds: list[StaticIndex], place: int) -> slice:
    """The indices of a dimension at which each bound may hold."""
    own = []
    for bound in bounds:
        for (axis,), line in bound.terms.items():
            if axis.place == place:
                own.append(bound.low - line.min() + line <= 0)
    if not own:
        return slice(None)
    active = np.flatnonzero(np.all(own, axis=0))
    if not active.size:
        raise _Crooked
    return slice(active[0], active[-1] + 1)
