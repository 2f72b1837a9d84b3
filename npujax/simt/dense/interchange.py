"""Loop interchange: computes a store's values in the order of its memory, and not in that of its lanes.

Tiles and two-dimensional blocks cut a matrix into chunks, so their stores need transposes, padding and masks:

    for tile, r, c:   if inside: out[top(tile) + r, left(tile) + c] = f(x[top(tile) + r, left(tile) + c])
    for row, column:  out[row, column] = f(x[row, column])

This pass rewrites the first form as the second, which needs none of them. It copies the nodes that a store
depends on, with each static index expressed over the new axes, and leaves the old nodes to be dropped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import ALWAYS, Array, Condition, all_at_most_zero
from npujax.simt.dense.indices import Axis, StaticIndex, Table, from_table, points, shape_of, union
from npujax.simt.dense.operands import arrays_of
from npujax.simt.dense.patterns import write_slice
from npujax.simt.dense.proofs import active_range
from npujax.simt.dense.slices import Split, StridedSlice
from npujax.simt.dense.state import ROW

MAX_TABLE_ENTRIES = 2**20  # the most entries that a table may have


class _CannotInterchange(Exception):
    """The store stays as it is."""


def interchanged(body: nodes.Body, cells: Callable[[Buffer], int]) -> nodes.Body:
    """Return the body with its stores interchanged. Those in loops stay as they are."""
    definitions: dict[Array, nodes.Node] = {
        node.result: node for node in body if isinstance(node, nodes.PURE)
    }
    result: list[nodes.Node] = []
    written: set[Buffer] = set()
    for node in body:
        replacement = [node]
        if isinstance(node, nodes.Write):
            with contextlib.suppress(_CannotInterchange):
                replacement = _in_memory_order(node, cells(node.buffer), definitions, written)
        result += replacement
        written.update(nodes.written((node,)))
    return tuple(result)


def _in_memory_order(
    write: nodes.Write, cells: int, definitions: dict[Array, nodes.Node], written: set[Buffer]
) -> list[nodes.Node]:
    """Return the nodes that replace one store."""
    strided = write_slice(write, cells)
    if strided is None or strided.is_contiguous or strided.backwards:
        raise _CannotInterchange
    (view,) = write.statement.views_written()
    joined = _joined_dimensions(strided, view.strides)
    if joined == [[number] for number in range(len(strided.axes))] and not strided.is_padded:
        raise _CannotInterchange  # its axes are those of memory already
    axes = _MemoryAxes(strided, joined).cut_to(write.active)
    copier = _Copier(axes, definitions, written, stored=all_at_most_zero(*axes.bounds(write.active)))
    flags = (part for part in write.active.parts() if isinstance(part, Array))
    copier.copy((write.value, *flags))
    address = Address(write.buffer, axes.convert(write.address.static_part))
    value = copier.copy_of(write.value)
    return [
        *copier.body,
        nodes.Write(write.statement, address, copier.active(write.active), address.axes, value),
    ]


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
    if any(
        math.prod(dimensions[number].size for number in numbers) > MAX_TABLE_ENTRIES for numbers in joined
    ):
        raise _CannotInterchange
    return joined


@dataclass(frozen=True)
class _MemoryAxes:
    """The new axes of a store, from the largest stride down. They have the places from `ROW` on."""

    strided: StridedSlice
    joined: list[list[int]]  # for each new axis, the numbers of the slice's dimensions that it joins
    # For each axis that is cut, by place: the indices kept.
    kept: dict[float, slice] = field(default_factory=dict)

    def convert(self, value: StaticIndex) -> StaticIndex:
        """Return a static index over the lanes as one over the new axes."""
        total = StaticIndex(value.base)
        for splits in self._linked_splits(value):
            axes = tuple(axis for split in splits for axis in split.axes)
            if points(axes) > MAX_TABLE_ENTRIES:
                raise _CannotInterchange
            part = sum((term for term in value.terms() if term.axes[0] in axes), StaticIndex(0))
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
        bounds = self.bounds(active)
        kept = {}
        for axis in union(*(bound.axes for bound in bounds)):
            indices = active_range(axis, bounds)
            if not indices:
                raise _CannotInterchange
            kept[axis.place] = slice(indices.start, indices.stop)
        return dataclasses.replace(self, kept=kept)

    def _linked_splits(self, value: StaticIndex) -> list[list[Split]]:
        """Return the splits that `value` depends on, in sets such that none of its terms spans two."""
        splits = self.strided.splits
        numbers = {axis: number for number, split in enumerate(splits) for axis in split.axes}
        if not numbers.keys() >= set(value.axes):
            raise _CannotInterchange
        components: list[set[int]] = []
        for term in value.terms():
            own = {numbers[axis] for axis in term.axes}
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
    """Collects the nodes that compute arrays again, over the new axes."""

    axes: _MemoryAxes
    definitions: dict[Array, nodes.Node]  # the pure node that defines each array, in program order
    written: set[Buffer]  # the buffers written before the store, whose reads cannot move down to it
    stored: Condition  # the positions that the store does not skip, as far as that is static
    copies: dict[Array, Array] = field(default_factory=dict)
    body: list[nodes.Node] = field(default_factory=list)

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
            pending += arrays_of(self.definitions[array])
        for array, node in self.definitions.items():
            if array in needed:
                self.body.append(self._copied(node))
                (self.copies[array],) = nodes.defined_by(self.body[-1])

    def copy_of(self, array: Array) -> Array:
        return self.copies[array] if array.axes else array

    def active(self, own: Condition) -> Condition:
        """Return a node's mask, less the positions that the store skips.

        Some of those belong to no lane, and what is read there may have an infinite slope.
        """
        return self.stored & self._condition(own)

    def _condition(self, condition: Condition) -> Condition:
        return condition.mapped(self.axes.convert, self.copy_of)

    def _copied(self, node: nodes.Node) -> nodes.Node:
        match node:
            case nodes.Constant(result, StaticIndex() as old):
                value = self.axes.convert(old)
                return nodes.Constant(Array(result.dtype, value.axes), value)
            case nodes.Holds(result, old_condition):
                condition = self._condition(old_condition)
                return nodes.Holds(Array(result.dtype, condition.axes), condition)
            case nodes.Read(address=Address(static=StaticIndex() as old)) if node.buffer not in self.written:
                address = Address(node.buffer, self.axes.convert(old))
                result = Array(node.result.dtype, address.axes)
                return nodes.Read(node.statement, address, self.active(node.active), address.axes, result)
            case nodes.Compute():
                operands = tuple(map(self.copy_of, node.inputs))
                result = Array(node.result.dtype, union(*(operand.axes for operand in operands)))
                active = self.active(node.active) if operands[0].dtype.is_float else ALWAYS
                return nodes.Compute(result, node.statement, operands, active)
            case nodes.Select():
                condition = self._condition(node.condition)
                arms = [self.copy_of(node.chosen), self.copy_of(node.otherwise)]
                result = Array(node.result.dtype, union(condition.axes, *(arm.axes for arm in arms)))
                return nodes.Select(result, condition, *arms)
        raise _CannotInterchange
