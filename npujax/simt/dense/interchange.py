"""Loop interchange: computes a store's values in the order of its memory, and not in that of its lanes.

Tiles and two-dimensional blocks cut a matrix into chunks, so their stores need transposes, padding and masks:

    for tile, r, c:   if inside: out[top(tile) + r, left(tile) + c] = f(x[top(tile) + r, left(tile) + c])
    for row, column:  out[row, column] = f(x[row, column])

This pass rewrites the first form as the second, which needs none of them. It copies the nodes that a store
depends on, with each static index expressed over the new axes, and leaves the old nodes to `liveness`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import accesses, nodes
from npujax.simt.dense.conditions import Array, Condition, all_at_most_zero
from npujax.simt.dense.indices import Axis, StaticIndex, Table, from_table, points, shape_of, union
from npujax.simt.dense.liveness import arrays_of
from npujax.simt.dense.slices import Split, StridedSlice
from npujax.simt.dense.state import ROW, State

LONGEST = 2**20  # the most entries that a table may have


class _CannotInterchange(Exception):
    """The store stays as it is."""


def interchanged(state: State) -> nodes.Body:
    """Return the finished body of `state` with its stores interchanged. Those in loops stay as they are."""
    definitions: dict[Array, nodes.Node] = {
        node.result: node for node in state.body if isinstance(node, nodes.PURE)
    }
    body: list[nodes.Node] = []
    written: set[Buffer] = set()
    for node in state.body:
        replacement = [node]
        match node:
            case nodes.Write(pattern=StridedSlice(is_contiguous=False) as strided):
                with contextlib.suppress(_CannotInterchange):
                    replacement = _in_memory_order(state.fork(), node, strided, definitions, written)
        body += replacement
        written.update(nodes.written((node,)))
    return tuple(body)


def _in_memory_order(
    state: State,
    write: nodes.Write,
    strided: StridedSlice,
    definitions: dict[Array, nodes.Node],
    written: set[Buffer],
) -> list[nodes.Node]:
    """Return the nodes that replace one store."""
    assert write.address is not None
    (view,) = write.statement.views_written()
    whole = _MemoryAxes(strided, _joined_dimensions(strided, view.strides))
    axes = whole.cut_to(write.active)
    state.masks.clear()  # they may be computed after this store
    state.mask = all_at_most_zero(*axes.bounds(write.active))
    copier = _Copier(state, axes, definitions, written)
    copier.copy((write.value, *write.active.flags))
    address = accesses.Address(write.buffer, axes.convert(write.address))
    state.mask &= Condition(flags=tuple(map(copier.copy_of, write.active.flags)))
    state.loops = ()  # the new axes replace the lanes
    state.grid = ()
    accesses.write(state, write.statement, address, copier.copy_of(write.value), address.axes)
    return state.body


def _joined_dimensions(strided: StridedSlice, pitches: tuple[int, ...]) -> list[list[int]]:
    """Return, for each new axis, the numbers of the slice's dimensions that it joins.

    Dimensions that follow each other in memory are joined, but not across the end of a tensor's row.
    """
    dimensions = strided.dimensions
    joined: list[list[int]] = []
    outer_stride = None
    for number in strided.memory_order:
        extent = dimensions[number].extent
        if extent == outer_stride and extent not in pitches:
            joined[-1].append(number)
        else:
            joined.append([number])
        outer_stride = dimensions[number].stride
    if any(math.prod(dimensions[number].size for number in numbers) > LONGEST for numbers in joined):
        raise _CannotInterchange
    return joined


@dataclass(frozen=True)
class _MemoryAxes:
    """The new axes of a store, from the largest stride down. They have the places from `ROW` on."""

    strided: StridedSlice
    joined: list[list[int]]  # for each new axis, the numbers of the slice's dimensions that it joins
    # For each axis that is cut, by place: the indices kept.
    kept: dict[int, slice] = field(default_factory=dict)

    def convert(self, value: StaticIndex) -> StaticIndex:
        """Return a static index over the lanes as one over the new axes."""
        total = StaticIndex(value.base)
        for splits in self._linked_splits(value):
            axes = tuple(axis for split in splits for axis in split.axes)
            if points(axes) > LONGEST:
                raise _CannotInterchange
            part = StaticIndex(0, {own: table for own, table in value.tables.items() if own[0] in axes})
            in_order = union(axes)
            entries = np.broadcast_to(part.over(in_order), shape_of(in_order))
            entries = entries.transpose([in_order.index(axis) for axis in axes])
            entries = entries.reshape([points(split.axes) for split in splits])
            padding = [(0, split.padding) for split in splits]
            has_lane = np.pad(np.ones(entries.shape, bool), padding)
            total += self._separated(splits, np.pad(entries, padding), has_lane)
        return total

    def bounds(self, active: Condition) -> list[StaticIndex]:
        """Return the bounds of `active` over the new axes, and more that leave out the slice's padding."""
        bounds = [self.convert(bound) for bound in active.bounds]
        for split in self.strided.splits:
            if split.padding:
                position = self._separated([split], np.arange(split.length), np.ones(split.length, bool))
                bounds.append(position - (points(split.axes) - 1))
        return bounds

    def cut_to(self, active: Condition) -> _MemoryAxes:
        """Return these axes without the indices at their ends where no lane is active."""
        may_hold: dict[int, list[Table]] = {}
        for bound in self.bounds(active):
            for (axis,), line in bound.tables.items():
                lowest = bound.low - line.min() + line  # at each index, over all the other axes
                may_hold.setdefault(axis.place, []).append(lowest <= 0)
        kept = {}
        for place, flags in may_hold.items():
            indices = np.flatnonzero(np.all(flags, axis=0))
            if not indices.size:
                raise _CannotInterchange
            kept[place] = slice(indices[0], indices[-1] + 1)
        return dataclasses.replace(self, kept=kept)

    def _linked_splits(self, value: StaticIndex) -> list[list[Split]]:
        """Return the splits that `value` depends on, in sets such that none of its tables spans two."""
        splits = self.strided.splits
        numbers = {axis: number for number, split in enumerate(splits) for axis in split.axes}
        if not numbers.keys() >= set(value.axes):
            raise _CannotInterchange
        components: list[set[int]] = []
        for axes in value.tables:
            own = {numbers[axis] for axis in axes}
            linked = [component for component in components if component & own]
            components = [component for component in components if not component & own]
            components.append(own.union(*linked))
        return [[splits[number] for number in sorted(component)] for component in components]

    def _separated(self, splits: list[Split], entries: Table, has_lane: Table) -> StaticIndex:
        """Return entries over the positions of `splits` as a sum of one table for each new axis.

        The sum must be right wherever `has_lane`, or the store cannot be interchanged.
        """
        sizes = [dimension.size for dimension in self.strided.dimensions]
        shape = [
            each.size if split in splits else 1 for split in self.strided.splits for each in split.dimensions
        ]
        entries = entries.reshape(shape)
        error = entries
        total = StaticIndex(0)
        for place, numbers in enumerate(self.joined, start=ROW):
            others_at_zero = tuple(slice(None) if n in numbers else slice(1) for n in range(len(shape)))
            line = entries[others_at_zero]
            error = error - line
            line = np.moveaxis(line, numbers, range(len(numbers))).reshape([shape[n] for n in numbers])
            line = np.broadcast_to(line, [sizes[n] for n in numbers]).ravel()
            line = line[self.kept.get(place, slice(None))]
            total += from_table(line, (Axis(place, line.size),))
        if error[has_lane.reshape(shape)].any():
            raise _CannotInterchange
        return total


@dataclass
class _Copier:
    """Emits into `state` the nodes that compute arrays again, over the new axes."""

    state: State
    axes: _MemoryAxes
    definitions: dict[Array, nodes.Node]  # the pure node that defines each array, in program order
    written: set[Buffer]  # the buffers written before the store, whose reads cannot move down to it
    copies: dict[Array, Array] = field(default_factory=dict)

    def copy(self, arrays: Iterable[Array]) -> None:
        """Copy these arrays, after all that they are computed from. Scalars need no copy."""
        pending = list(arrays)
        needed = set()
        while pending:
            array = pending.pop()
            if not array.axes or array in needed:
                continue
            if array not in self.definitions:
                raise _CannotInterchange
            needed.add(array)
            node = self.definitions[array]
            if not isinstance(node, nodes.Read):  # a read is emitted anew from its static address
                pending += arrays_of(node)
        for array, node in self.definitions.items():
            if array in needed:
                self.copies[array] = self._emit(node)

    def copy_of(self, array: Array) -> Array:
        return self.copies[array] if array.axes else array

    def _emit(self, node: nodes.Node) -> Array:
        state = self.state
        match node:
            case nodes.Constant(value=StaticIndex() as value):
                return state.array(self.axes.convert(value), node.result.dtype)
            case nodes.Read(address=StaticIndex() as static) if node.buffer not in self.written:
                address = accesses.Address(node.buffer, self.axes.convert(static))
                return accesses.read(state, node.statement, address, is_checked=False)
            case nodes.Compute():
                operands = tuple(map(self.copy_of, node.inputs))
                result = Array(node.result.dtype, union(*(operand.axes for operand in operands)))
                mask = self._mask(node.mask) if operands[0].dtype.is_float else None
                state.body.append(nodes.Compute(result, node.statement, operands, mask))
                return result
            case nodes.Select():
                parts = [self.copy_of(part) for part in (node.condition, node.chosen, node.otherwise)]
                result = Array(node.result.dtype, union(*(part.axes for part in parts)))
                state.body.append(nodes.Select(result, *parts))
                return result
        raise _CannotInterchange

    def _mask(self, own: Array | None) -> Array | None:
        """Return a node's mask, less the positions that the store skips.

        Some of those belong to no lane, and what is read there may have an infinite slope.
        """
        flags = [] if own is None else [self.copy_of(own)]
        is_stored = self.state.mask_array(self.state.mask)
        if is_stored is not None:
            flags.append(is_stored)
        return self.state.mask_array(Condition(flags=tuple(flags)))
