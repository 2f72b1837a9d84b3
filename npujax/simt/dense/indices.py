"""Static indices: integers that depend only on a lane's position, and so can be computed before the run.

A static index is a base, plus a stride times the position along each of some axes. With 1024 threads,

    5 + block * 1024 + thread  is  StaticIndex(5, strides={block: 1024, thread: 1})

however long the axes are. What is not affine, such as `thread ^ 1`, adds an entry from a small table. So the
least and greatest values are cheap to find, and that is how bounds checks and masks are proved. A function
here returns None where a table would grow too large.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LARGEST = 2**56  # bounds the magnitude of a static index, so that sums of a few stay within int64
MAX_ENTRIES = 2**14  # limits a table, as a larger one would slow compilation down

Table = np.ndarray[Any, np.dtype[Any]]


class Axis(NamedTuple):
    """One coordinate of a position: the block, the thread, a loop's iteration, or a tile's row or column.

    `lanes` derives further axes from those, by splitting, merging and trimming them.
    """

    place: float  # the sort key: an array has its axes in ascending order of place
    size: int
    is_serial: bool = False  # it runs one index at a time, so no array has it
    number: int = 0  # tells a derived axis from every other
    origins: tuple[float, ...] = ()  # the places of the axes that it is derived from

    @property
    def sources(self) -> tuple[float, ...]:
        """The places of the original axes that it runs over."""
        return self.origins or (self.place,)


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
    """`base`, plus a multiple of each axis in `strides`, plus an entry from each table.

    No stride is 0, and no axis has both a stride and a table. Each table starts with 0, and is not affine.
    """

    base: int
    strides: dict[Axis, int] = field(default_factory=dict)
    tables: dict[Axes, Table] = field(default_factory=dict)

    @functools.cached_property
    def axes(self) -> Axes:
        return union(self.strides, *self.tables)

    @functools.cached_property
    def low(self) -> int:
        affine = sum(min(stride, 0) * (axis.size - 1) for axis, stride in self.strides.items())
        return self.base + affine + sum(int(table.min()) for table in self.tables.values())

    @functools.cached_property
    def high(self) -> int:
        affine = sum(max(stride, 0) * (axis.size - 1) for axis, stride in self.strides.items())
        return self.base + affine + sum(int(table.max()) for table in self.tables.values())

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_constant(self) -> bool:
        """Whether it is `base` at every position."""
        return not self.strides and not self.tables

    @property
    def pitch(self) -> int:
        """The greatest number that divides each difference between two of its values, or 0."""
        of_tables = (int(np.gcd.reduce(table, None)) for table in self.tables.values())
        return math.gcd(*self.strides.values(), *of_tables)

    def terms(self) -> Iterator[StaticIndex]:
        """Yield each stride and each table as an index of its own. With `base`, they add up to this one."""
        yield from (StaticIndex(0, {axis: stride}) for axis, stride in self.strides.items())
        yield from (StaticIndex(0, tables={own: table}) for own, table in self.tables.items())

    def over(self, axes: Axes) -> Table:
        """Return all its values, shaped to broadcast against an array over `axes`."""
        total = np.full([1] * len(axes), self.base, np.int64)
        for axis, stride in self.strides.items():
            total = total + aligned(_ramp(axis, stride), (axis,), axes)
        return sum((aligned(table, own, axes) for own, table in self.tables.items()), total)

    def at(self, axis: Axis, index: int) -> StaticIndex:
        """Return this index with one axis fixed at `index`."""
        return self.substituted(axis, StaticIndex(index))

    def substituted(self, axis: Axis, position: StaticIndex) -> StaticIndex:
        """Return this index where `axis` stands at `position`. Past the axis's end, it may be anything."""
        if axis not in self.axes:
            return self
        strides = {own: stride for own, stride in self.strides.items() if own != axis}
        tables = {own: table for own, table in self.tables.items() if axis not in own}
        total = StaticIndex(self.base, strides, tables) + position * self.strides.get(axis, 0)
        for own, table in self.tables.items():
            if axis in own:
                axes = union((other for other in own if other != axis), position.axes)
                positions = [position if other == axis else along(other) for other in own]
                places = np.ravel_multi_index([each.over(axes) for each in positions], table.shape, "clip")
                total += from_table(table.take(places), axes)
        return total

    def equals(self, other: StaticIndex) -> bool:
        return self is other or (self.base == other.base and (self - other).is_constant)

    def __add__(self, other: StaticIndex | int) -> StaticIndex:
        """Add two indices. Tables that share an axis are merged where that fits, so that they can cancel."""
        if isinstance(other, int):
            return StaticIndex(self.base + other, self.strides, self.tables)
        affine_parts = [self.strides, other.strides]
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
            parts = from_table(merged, joint)
            affine_parts.append(parts.strides)
            for own, part in parts.tables.items():
                tables[own] = tables.get(own, 0) + part
        return _normalised(self.base + other.base, affine_parts, tables)

    def __mul__(self, factor: int) -> StaticIndex:
        if factor == 0:
            return StaticIndex(0)
        strides = {axis: stride * factor for axis, stride in self.strides.items()}
        tables = {own: table * factor for own, table in self.tables.items()}
        return StaticIndex(self.base * factor, strides, tables)

    def __neg__(self) -> StaticIndex:
        return self * -1

    def __sub__(self, other: StaticIndex | int) -> StaticIndex:
        return self + -other


def _ramp(axis: Axis, stride: int) -> Table:
    return np.arange(axis.size, dtype=np.int64) * stride


def _normalised(base: int, affine_parts: list[dict[Axis, int]], tables: dict[Axes, Table]) -> StaticIndex:
    """Return the sum of these parts, with each stride moved into a table that has its axis, if any."""
    strides = {}
    for axis in dict.fromkeys(axis for part in affine_parts for axis in part):
        stride = sum(part.get(axis, 0) for part in affine_parts)
        own = next((own for own in tables if axis in own), None)
        if own:
            tables[own] = tables[own] + aligned(_ramp(axis, stride), (axis,), own)
        elif stride:
            strides[axis] = stride
    return StaticIndex(base, strides, {own: table for own, table in tables.items() if table.any()})


def along(axis: Axis) -> StaticIndex:
    """Return the index that counts 0, 1, 2 and so on along an axis."""
    return StaticIndex(0, {axis: 1}) if axis.size > 1 else StaticIndex(0)


def from_table(values: Any, axes: Axes) -> StaticIndex:
    """Return the index with these values over `axes`.

    An axis that adds the same amounts wherever the others stand gets a stride or a table of its own.
    """
    rest: Table = np.broadcast_to(np.asarray(values, np.int64), shape_of(axes))
    base = int(rest.flat[0])
    rest = rest - base
    strides: dict[Axis, int] = {}
    tables: dict[Axes, Table] = {}
    remaining = list(axes)
    for axis in axes:
        number = remaining.index(axis)
        at_zero = rest.take([0], number)
        line = np.moveaxis(rest, number, 0).reshape(axis.size, -1)[:, 0]
        is_separable = len(remaining) == 1 or (np.moveaxis(rest - at_zero, number, -1) == line).all()
        if not is_separable:
            continue
        rest = at_zero.squeeze(number)
        remaining.remove(axis)
        if not line.any():
            continue
        if (line == _ramp(axis, int(line[1]))).all():
            strides[axis] = int(line[1])
        else:
            tables[(axis,)] = line
    if rest.any():
        tables[tuple(remaining)] = rest
    return StaticIndex(base, strides, tables)


def mapped(function: Callable[..., Any], *operands: StaticIndex) -> StaticIndex | None:
    """Apply a NumPy function at every position, or return None if there are too many."""
    axes = union(*(operand.axes for operand in operands))
    if points(axes) > MAX_ENTRIES:
        return None
    result = function(*(operand.over(axes) for operand in operands))
    return from_table(result, axes) if axes else StaticIndex(int(result))


def quotient_of_multiples(dividend: StaticIndex, divisor: int) -> StaticIndex:
    """Return the quotient of those terms that are always multiples of `divisor`."""
    strides = {axis: each // divisor for axis, each in dividend.strides.items() if each % divisor == 0}
    tables = {own: table // divisor for own, table in dividend.tables.items() if not (table % divisor).any()}
    return StaticIndex(0, strides, tables)


def divides_by_terms(dividend: StaticIndex, divisor: int) -> bool:
    """Whether each term goes wholly into the quotient or wholly into the remainder."""
    rest = dividend - quotient_of_multiples(dividend, divisor) * divisor
    return rest.low // divisor == rest.high // divisor


def divided(dividend: StaticIndex, divisor: int) -> tuple[StaticIndex, StaticIndex] | None:
    """Return Python's `divmod` by a positive number."""
    whole_part = quotient_of_multiples(dividend, divisor)
    rest = dividend - whole_part * divisor
    quotient: StaticIndex | None = StaticIndex(rest.low // divisor)
    if rest.low // divisor != rest.high // divisor:
        quotient = mapped(lambda values: values // divisor, rest)
    if quotient is None:
        return None
    return quotient + whole_part, rest - quotient * divisor
