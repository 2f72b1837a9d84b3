"""Bounds of a static index over the active positions, which are those where each of some *bounds* is <= 0."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.simt.dense import indices
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, Table, points, union

Bounds = Sequence[StaticIndex]


def highest(value: StaticIndex, active_bounds: Bounds) -> int:
    """Return an upper bound of `value`, which need not be tight, over the active positions."""
    if value.is_constant or not active_bounds:
        return value.high
    axes = union(value.axes, *(bound.axes for bound in active_bounds))
    if points(axes) <= indices.MAX_ENTRIES:
        return _highest_entry(value.over(axes), axes, active_bounds)
    # Where `bound <= 0`, `value <= value - k * bound` for any k > 0; and the terms that the two share cancel.
    candidates = [value, *(value - bound * _cancelling_factor(value, bound) for bound in active_bounds)]
    return min(_highest_by_term(candidate, active_bounds) for candidate in candidates)


def lowest(value: StaticIndex, active_bounds: Bounds) -> int:
    return -highest(-value, active_bounds)


def is_at_most_zero(value: StaticIndex, active_bounds: Bounds) -> bool:
    """Whether `value <= 0` can be proved at the active positions."""
    return value.high <= 0 or highest(value, active_bounds) <= 0


def active_range(axis: Axis, active_bounds: Bounds) -> range:
    """Return a range that holds the index along `axis` of each active position. It may be empty."""
    first = 0
    last = axis.size - 1
    for bound in active_bounds:
        stride = bound.strides.get(axis, 0)
        if stride > 0:
            last = min(last, -bound.low // stride)
        elif stride < 0:
            first = max(first, axis.size - 1 - -bound.low // -stride)
        elif axis in bound.axes:
            may_hold = np.flatnonzero(_lowest_along(bound, axis) <= 0)
            first = max(first, int(may_hold.min(initial=axis.size)))
            last = min(last, int(may_hold.max(initial=-1)))
    return range(first, last + 1)


def effective_range(axis: Axis, masks: Sequence[Bounds]) -> range:
    """Return a range along `axis` that holds the active positions of all these masks. It is not empty."""
    ranges = list(filter(None, (active_range(axis, bounds) for bounds in masks))) or [range(axis.size)]
    return range(min(each.start for each in ranges), max(each.stop for each in ranges))


def _lowest_along(bound: StaticIndex, axis: Axis) -> Table:
    """Return a lower bound of `bound` for each index of an axis that is in its tables."""
    line = np.full(axis.size, bound.low)
    for own, table in bound.tables.items():
        if axis in own:
            line += np.moveaxis(table, own.index(axis), 0).reshape(axis.size, -1).min(1) - table.min()
    return line


def _cancelling_factor(value: StaticIndex, bound: StaticIndex) -> int:
    """Return how many times `bound` goes into `value` along the longest axis that both step along."""
    shared = [axis for axis in bound.strides if axis in value.strides]
    if not shared:
        return 1
    axis = max(shared, key=lambda axis: axis.size * abs(bound.strides[axis]))
    factor = max(1, value.strides[axis] // bound.strides[axis])
    return factor if factor * bound.magnitude < indices.LARGEST else 1


def _highest_by_term(value: StaticIndex, active_bounds: Bounds) -> int:
    """Return the sum of an upper bound for each stride and each table."""
    total = value.base
    for axis, stride in value.strides.items():
        active = active_range(axis, active_bounds) or range(1)
        total += stride * (active[-1] if stride > 0 else active[0])
    for own, table in value.tables.items():
        axes = own
        usable = []
        for bound in active_bounds:
            if not set(own).isdisjoint(bound.axes) and points(union(axes, bound.axes)) <= indices.MAX_ENTRIES:
                axes = union(axes, bound.axes)
                usable.append(bound)
        total += _highest_entry(indices.aligned(table, own, axes), axes, usable)
    return total


def _highest_entry(entries: Table, axes: Axes, active_bounds: Bounds) -> int:
    least = entries.min()
    for bound in active_bounds:
        entries = np.where(bound.over(axes) <= 0, entries, least)
    return int(entries.max())
