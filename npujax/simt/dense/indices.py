"""Integers that depend on a lane's position alone, and what can be proved about them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LARGEST = 2**56  # of a known value, so that sums of a few stay within int64
TABLE = 2**14  # entries; a larger constant would slow compilation down

Table = np.ndarray[Any, np.dtype[Any]]


class Axis(NamedTuple):
    """Blocks, threads, a loop's iterations, or a tile's rows or columns. Arrays have them by `place`."""

    place: int
    size: int
    is_serial: bool = False  # it runs an index at a time, so no array has it


Axes = tuple[Axis, ...]


def union(*many: Iterable[Axis]) -> Axes:
    """An axis of one index makes no difference, and is left out."""
    return tuple(sorted({axis for axes in many for axis in axes if axis.size > 1}))


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def points(axes: Iterable[Axis]) -> int:
    return math.prod(shape_of(axes))


def aligned(array: Any, axes: Axes, wanted: Axes) -> Any:
    """A NumPy or JAX array over `axes`, ready to broadcast against one over `wanted`."""
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in wanted])


@dataclass(frozen=True, eq=False)
class StaticIndex:
    """`base` plus an entry from each table. No table is all zero, and each starts with 0.

    Most tables have one axis, so `iteration * 65536 + block * 1024 + thread` takes little room.
    """

    base: int
    terms: dict[Axes, Table] = field(default_factory=dict)

    @functools.cached_property
    def axes(self) -> Axes:
        return union(*self.terms)

    @functools.cached_property
    def low(self) -> int:
        return self.base + sum(int(table.min()) for table in self.terms.values())

    @functools.cached_property
    def high(self) -> int:
        return self.base + sum(int(table.max()) for table in self.terms.values())

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def over(self, axes: Axes) -> Table:
        """Every value, ready to broadcast."""
        start = np.full([1] * len(axes), self.base, np.int64)
        return sum((aligned(table, own, axes) for own, table in self.terms.items()), start)

    def at(self, axis: Axis, index: int) -> StaticIndex:
        total = StaticIndex(self.base, {own: table for own, table in self.terms.items() if axis not in own})
        for own, table in self.terms.items():
            if axis in own:
                total += tabled(table.take(index, own.index(axis)), tuple(a for a in own if a != axis))
        return total

    def equals(self, other: StaticIndex) -> bool:
        return self is other or (self.base == other.base and not (self - other).terms)

    def __add__(self, other: StaticIndex | int) -> StaticIndex:
        if isinstance(other, int):
            return StaticIndex(self.base + other, self.terms)
        terms = dict(self.terms)
        for axes, table in other.terms.items():
            touching = [own for own in terms if not set(own).isdisjoint(axes)]
            if points(union(axes, *touching)) > TABLE:
                touching = [own for own in touching if own == axes]
            if touching:
                joint = union(axes, *touching)
                parts = [aligned(terms.pop(own), own, joint) for own in touching]
                pieces = tabled(sum(parts, aligned(table, axes, joint)), joint).terms
                terms |= {own: terms.get(own, 0) + piece for own, piece in pieces.items()}
            else:
                terms[axes] = table
        return StaticIndex(self.base + other.base, terms)

    def __mul__(self, factor: int) -> StaticIndex:
        return StaticIndex(
            self.base * factor, {own: table * factor for own, table in self.terms.items() if factor}
        )

    def __neg__(self) -> StaticIndex:
        return self * -1

    def __sub__(self, other: StaticIndex | int) -> StaticIndex:
        return self + -other


def along(axis: Axis) -> StaticIndex:
    return StaticIndex(0, {(axis,): np.arange(axis.size, dtype=np.int64)} if axis.size > 1 else {})


def tabled(values: Any, axes: Axes) -> StaticIndex:
    """Values over `axes`. An axis whose effect is the same everywhere gets a table of its own."""
    table = np.broadcast_to(np.asarray(values, np.int64), shape_of(axes))
    base, terms, joint = int(table.flat[0]), {}, list(axes)
    table = table - base
    for axis in axes:
        number = joint.index(axis)
        first = table.take([0], number)
        line = np.moveaxis(table, number, 0).reshape(axis.size, -1)[:, 0]
        if len(joint) == 1 or (np.moveaxis(table - first, number, -1) == line).all():
            terms[(axis,)], table = line, first.squeeze(number)
            joint.remove(axis)
    terms[tuple(joint)] = table  # type: ignore[index]
    return StaticIndex(base, {own: table for own, table in terms.items() if table.any()})


def mapped(function: Callable[..., Any], *operands: StaticIndex) -> StaticIndex | None:
    """Apply a NumPy function at every position, unless there are too many."""
    axes = union(*(operand.axes for operand in operands))
    if points(axes) > TABLE:
        return None
    result = function(*(operand.over(axes) for operand in operands))
    return tabled(result, axes) if axes else StaticIndex(int(result))


def divided(dividend: StaticIndex, divisor: int) -> tuple[StaticIndex, StaticIndex] | None:
    """Python's `divmod`, by a positive number. Terms that it divides pass through, however large."""
    whole = {own: table // divisor for own, table in dividend.terms.items() if not (table % divisor).any()}
    rest = StaticIndex(
        dividend.base, {own: table for own, table in dividend.terms.items() if own not in whole}
    )
    quotient = mapped(lambda values: values // divisor, rest)
    if quotient is None and rest.low // divisor == rest.high // divisor:
        quotient = StaticIndex(rest.low // divisor)
    return None if quotient is None else (quotient + StaticIndex(0, whole), rest - quotient * divisor)


def highest(value: StaticIndex, given: Sequence[StaticIndex]) -> int:
    """A number that `value` does not exceed wherever each of `given` is at most 0."""
    if not value.terms:
        return value.base
    axes = union(value.axes, *(bound.axes for bound in given))
    if points(axes) <= TABLE:
        return _highest_entry(value.over(axes), axes, given)
    # Where `bound <= 0`, `value <= value - bound`; and the terms that the two share cancel.
    return min(_highest(each, given) for each in (value, *(value - bound for bound in given)))


def is_at_most_zero(value: StaticIndex, given: Sequence[StaticIndex]) -> bool:
    return value.high <= 0 or highest(value, given) <= 0


def _highest(value: StaticIndex, given: Sequence[StaticIndex]) -> int:
    total = value.base
    for own, table in value.terms.items():
        axes, bounds = own, []
        for bound in given:
            if not set(own).isdisjoint(bound.axes) and points(union(axes, bound.axes)) <= TABLE:
                axes = union(axes, bound.axes)
                bounds.append(bound)
        total += _highest_entry(aligned(table, own, axes), axes, bounds)
    return total


def _highest_entry(entries: Table, axes: Axes, given: Sequence[StaticIndex]) -> int:
    least = entries.min()
    for bound in given:
        entries = np.where(bound.over(axes) <= 0, entries, least)
    return int(entries.max())
