"""Static indices: integers that depend only on a lane's position, and so can be computed before the run.

A static index is a base plus one entry from each of a few small tables. With 64 blocks of 1024 threads,

    5 + block * 1024 + thread  is  StaticIndex(5, {(block,): [0, 1024, ...], (thread,): [0, 1, ...]})

which takes 64 + 1024 entries, not 64 * 1024. So its least and greatest values are cheap to find, and that is
how bounds checks and masks are proved. A function here returns None where a table would grow too large.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LARGEST = 2**56  # bounds the magnitude of a static index, so that sums of a few stay within int64
MAX_ENTRIES = 2**14  # limits a table over several axes, as a larger one would slow compilation down

Table = np.ndarray[Any, np.dtype[Any]]


class Axis(NamedTuple):
    """One coordinate of a position: the block, the thread, a loop's iteration, or a tile's row or column."""

    place: int  # the sort key: an array has its axes in ascending order of place
    size: int
    is_serial: bool = False  # it runs one index at a time, so no array has it


Axes = tuple[Axis, ...]


def union(*many: Iterable[Axis]) -> Axes:
    """Return all these axes in order, without those of size 1."""
    return tuple(sorted({axis for axes in many for axis in axes if axis.size > 1}))


def without_serial(axes: Iterable[Axis]) -> Axes:
    return tuple(axis for axis in axes if not axis.is_serial)


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def points(axes: Iterable[Axis]) -> int:
    """Return the number of positions along these axes together."""
    return math.prod(shape_of(axes))


def aligned(array: Any, axes: Axes, wanted: Axes) -> Any:
    """Reshape a NumPy or JAX array over `axes` so that it broadcasts against one over `wanted`."""
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in wanted])


@dataclass(frozen=True, eq=False)
class StaticIndex:
    """`base` plus an entry from each table. Each table starts with 0, and none is all zero."""

    base: int
    tables: dict[Axes, Table] = field(default_factory=dict)

    @functools.cached_property
    def axes(self) -> Axes:
        return union(*self.tables)

    @functools.cached_property
    def low(self) -> int:
        return self.base + sum(int(table.min()) for table in self.tables.values())

    @functools.cached_property
    def high(self) -> int:
        return self.base + sum(int(table.max()) for table in self.tables.values())

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_constant(self) -> bool:
        """Whether it is `base` at every position."""
        return not self.tables

    def over(self, axes: Axes) -> Table:
        """Return all its values, shaped to broadcast against an array over `axes`."""
        start = np.full([1] * len(axes), self.base, np.int64)
        return sum((aligned(table, own, axes) for own, table in self.tables.items()), start)

    def at(self, axis: Axis, index: int) -> StaticIndex:
        """Return this index with one axis fixed at `index`."""
        total = StaticIndex(self.base, {own: table for own, table in self.tables.items() if axis not in own})
        for own, table in self.tables.items():
            if axis in own:
                others = tuple(other for other in own if other != axis)
                total += from_table(table.take(index, own.index(axis)), others)
        return total

    def equals(self, other: StaticIndex) -> bool:
        return self is other or (self.base == other.base and (self - other).is_constant)

    def __add__(self, other: StaticIndex | int) -> StaticIndex:
        """Add two indices. Tables that share an axis are merged where that fits, so that they can cancel."""
        if isinstance(other, int):
            return StaticIndex(self.base + other, self.tables)
        tables = dict(self.tables)
        for axes, table in other.tables.items():
            to_merge = [own for own in tables if not set(own).isdisjoint(axes)]
            if points(union(axes, *to_merge)) > MAX_ENTRIES:
                to_merge = [own for own in to_merge if own == axes]
            if not to_merge:
                tables[axes] = table
                continue
            joint = union(axes, *to_merge)
            merged = aligned(table, axes, joint)
            for own in to_merge:
                merged = merged + aligned(tables.pop(own), own, joint)
            for own, part in from_table(merged, joint).tables.items():
                tables[own] = tables.get(own, 0) + part
        return StaticIndex(self.base + other.base, tables)

    def __mul__(self, factor: int) -> StaticIndex:
        if factor == 0:
            return StaticIndex(0)
        return StaticIndex(self.base * factor, {own: table * factor for own, table in self.tables.items()})

    def __neg__(self) -> StaticIndex:
        return self * -1

    def __sub__(self, other: StaticIndex | int) -> StaticIndex:
        return self + -other


def along(axis: Axis) -> StaticIndex:
    """Return the index that counts 0, 1, 2 and so on along an axis."""
    if axis.size <= 1:
        return StaticIndex(0)
    return StaticIndex(0, {(axis,): np.arange(axis.size, dtype=np.int64)})


def from_table(values: Any, axes: Axes) -> StaticIndex:
    """Return the index with these values over `axes`.

    An axis that adds the same amounts wherever the others stand is split off into a table of its own.
    """
    rest: Table = np.broadcast_to(np.asarray(values, np.int64), shape_of(axes))
    base = int(rest.flat[0])
    rest = rest - base
    tables: dict[Axes, Table] = {}
    remaining = list(axes)
    for axis in axes:
        number = remaining.index(axis)
        at_zero = rest.take([0], number)
        line = np.moveaxis(rest, number, 0).reshape(axis.size, -1)[:, 0]
        is_separable = len(remaining) == 1 or (np.moveaxis(rest - at_zero, number, -1) == line).all()
        if is_separable:
            tables[(axis,)] = line
            rest = at_zero.squeeze(number)
            remaining.remove(axis)
    tables[tuple(remaining)] = rest
    return StaticIndex(base, {own: table for own, table in tables.items() if table.any()})


def mapped(function: Callable[..., Any], *operands: StaticIndex) -> StaticIndex | None:
    """Apply a NumPy function at every position, or return None if there are too many."""
    axes = union(*(operand.axes for operand in operands))
    if points(axes) > MAX_ENTRIES:
        return None
    result = function(*(operand.over(axes) for operand in operands))
    return from_table(result, axes) if axes else StaticIndex(int(result))


def divided(dividend: StaticIndex, divisor: int) -> tuple[StaticIndex, StaticIndex] | None:
    """Return Python's `divmod` by a positive number. Tables of its multiples are divided one by one."""
    multiples = {own: table for own, table in dividend.tables.items() if not (table % divisor).any()}
    others = {own: table for own, table in dividend.tables.items() if own not in multiples}
    rest = StaticIndex(dividend.base, others)
    quotient = mapped(lambda values: values // divisor, rest)
    if quotient is None:
        if rest.low // divisor != rest.high // divisor:
            return None
        quotient = StaticIndex(rest.low // divisor)
    exact_part = StaticIndex(0, {own: table // divisor for own, table in multiples.items()})
    return quotient + exact_part, rest - quotient * divisor


def highest(value: StaticIndex, active_bounds: Sequence[StaticIndex]) -> int:
    """Return an upper bound of `value`, which need not be tight, over the active positions.

    A position is active where each of `active_bounds` is at most 0.
    """
    if value.is_constant:
        return value.base
    axes = union(value.axes, *(bound.axes for bound in active_bounds))
    if points(axes) <= MAX_ENTRIES:
        return _highest_entry(value.over(axes), axes, active_bounds)
    # Where `bound <= 0`, `value <= value - bound`; and the tables that the two share cancel.
    candidates = [value, *(value - bound for bound in active_bounds)]
    return min(_highest_by_table(candidate, active_bounds) for candidate in candidates)


def is_at_most_zero(value: StaticIndex, active_bounds: Sequence[StaticIndex]) -> bool:
    """Whether `value <= 0` can be proved wherever each of `active_bounds` is at most 0."""
    return value.high <= 0 or highest(value, active_bounds) <= 0


def _highest_by_table(value: StaticIndex, active_bounds: Sequence[StaticIndex]) -> int:
    """Return the sum of a bound for each table, under the active bounds that are small enough to list."""
    total = value.base
    for own, table in value.tables.items():
        axes = own
        usable = []
        for bound in active_bounds:
            if not set(own).isdisjoint(bound.axes) and points(union(axes, bound.axes)) <= MAX_ENTRIES:
                axes = union(axes, bound.axes)
                usable.append(bound)
        total += _highest_entry(aligned(table, own, axes), axes, usable)
    return total


def _highest_entry(entries: Table, axes: Axes, active_bounds: Sequence[StaticIndex]) -> int:
    least = entries.min()
    for bound in active_bounds:
        entries = np.where(bound.over(axes) <= 0, entries, least)
    return int(entries.max())
