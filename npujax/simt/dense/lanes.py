"""The axes of the lanes, and the ways to change them: split, merge, trim and move.

A kernel finds its item from the block, the thread and the iteration, and often cuts it up again:

    for i in range(block * 512 + thread, H * W, 33 * 512):  out[i // W, i % W] = ...

Merging the three axes gives one that is `i`, trimming it to `H * W` drops the mask, and splitting it at `W`
makes `i // W` and `i % W` axes themselves. `layouts` chooses the changes.

The axes that a change replaces are *retired*. A static index may still have one, as `block * 512` does until
`thread` is added. That is sound, since proofs then treat it as one more free axis. But no node may have one.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from npujax.kernel.ir import WARP_SIZE
from npujax.ops.sizes import ceil_div
from npujax.simt.dense.conditions import ALWAYS, Condition, all_at_most_zero
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, from_table, union, without_serial

_numbers = itertools.count(1)
_NUDGE = 2.0**-30  # less than any distance between the places of a split


def derived(place: float, size: int, *old: Axis) -> Axis:
    """Return a new axis that runs over some or all of the positions of `old`."""
    origins = tuple(sorted({source for axis in old for source in axis.sources}))
    return Axis(place, size, number=next(_numbers), origins=origins)


def place_in_memory(address: StaticIndex, stride: int) -> float:
    """Return a place for a new axis with this stride: just after the axes with larger ones in an address."""
    places = {axis.place: abs(each) for axis, each in address.strides.items() if not axis.is_serial}
    outer_places = [place for place, each in places.items() if each > abs(stride)]
    if outer_places:
        return max(outer_places) + _NUDGE
    return min(places, default=0) - _NUDGE


@dataclass(frozen=True, eq=False)
class Substitution:
    """A split, a trim or a move: the one axis of `old` stands at `position`, which is an index over `new`."""

    old: Axes
    new: Axes
    position: StaticIndex

    def index(self, value: StaticIndex) -> StaticIndex:
        return value.substituted(self.old[0], self.position)

    def bound(self, value: StaticIndex) -> StaticIndex:
        return self.index(value)

    @property
    def has_lane(self) -> Condition:
        """Where the new axes have a position of the old. A split may round its outer axis up."""
        return all_at_most_zero(self.position - (self.old[0].size - 1))


@dataclass(frozen=True, eq=False)
class Merge:
    """The two axes of `old` become the one of `new`, in row-major order."""

    old: Axes
    new: Axes
    has_lane: Condition = ALWAYS

    def index(self, value: StaticIndex) -> StaticIndex:
        """Return the index over the new axis if it is affine there or one table has both, else as it is."""
        outer, inner = self.old
        if any(outer in own and inner in own for own in value.tables):
            rows, columns = np.divmod(np.arange(self.new[0].size), inner.size)
            return value.substituted(outer, from_table(rows, self.new)).substituted(
                inner, from_table(columns, self.new)
            )
        stride = value.strides.get(inner)
        if stride is None or value.strides.get(outer) != stride * inner.size:
            return value
        return value.at(outer, 0).at(inner, 0) + along(self.new[0]) * stride

    def bound(self, value: StaticIndex) -> StaticIndex:
        """Do as `index` does, but keep only the sign. That also takes a short last row, as `min` makes."""
        outer, inner = self.old
        if set(value.axes) != {outer, inner} or value.strides != {inner: 1}:
            return self.index(value)
        lengths = np.clip(1 - value.at(inner, 0).over((outer,)), 0, inner.size)
        total = int(lengths.sum())
        if (lengths != np.clip(total - np.arange(outer.size) * inner.size, 0, inner.size)).any():
            return value
        return along(self.new[0]) - (total - 1)


Change = Substitution | Merge


@dataclass(frozen=True)
class Lanes:
    """The axes of the lanes at one point of a kernel.

    The lanes of one statement act in row-major order over `loops` and then `grid`. A merge may not keep that
    order. Its axis is then `unordered`, and lanes that differ along it must not write to the same cell.
    """

    grid: Axes  # the blocks and, inside a launch, the threads
    loops: Axes = ()  # outermost first
    warp: Axis | None = None  # along it, each 32 positions are a warp
    unordered: frozenset[Axis] = frozenset()
    has_loop_in_grid: bool = False  # an axis of `grid` also runs over iterations
    changes: tuple[Change, ...] = ()

    @property
    def order(self) -> Axes:
        """The axes that arrays may have, in the order in which the lanes act."""
        return without_serial((*self.loops, *self.grid))

    @property
    def axes(self) -> Axes:
        """The same axes, as an array has them."""
        return union(self.order)

    def index(self, value: StaticIndex) -> StaticIndex:
        """Return a static index over the present axes, as far as it can be."""
        for change in self.changes:
            value = change.index(value)
        return value

    def bound(self, value: StaticIndex) -> StaticIndex:
        for change in self.changes:
            value = change.bound(value)
        return value

    def with_loop(self, axes: Axes) -> Lanes:
        unordered = self.unordered.union(axes) if self.has_loop_in_grid else self.unordered
        return dataclasses.replace(self, loops=self.loops + axes, unordered=unordered)

    def with_threads(self, threads: Axis) -> Lanes:
        return dataclasses.replace(self, grid=(*self.grid, threads), warp=threads)

    def split(self, axis: Axis, size: int) -> Lanes:
        """Return these lanes with `axis` cut into rows of `size`."""
        just_before = axis.place - 0.5 ** (len(self.changes) + 1)
        outer = derived(just_before, ceil_div(axis.size, size), axis)
        inner = derived(axis.place, size, axis)
        lanes = self._changed(Substitution((axis,), (outer, inner), along(outer) * size + along(inner)))
        keeps_warps = axis == self.warp and size % WARP_SIZE == 0
        return dataclasses.replace(lanes, warp=inner) if keeps_warps else lanes

    def trimmed(self, axis: Axis, kept: range) -> Lanes:
        shorter = derived(axis.place, len(kept), axis)
        return self._changed(Substitution((axis,), (shorter,), along(shorter) + kept.start))

    def moved(self, axis: Axis, place: float) -> Lanes:
        """Return these lanes with an axis at another place in arrays. They act in the same order."""
        same = derived(place, axis.size, axis)
        return self._changed(Substitution((axis,), (same,), along(same)))

    def merged(self, outer: Axis, inner: Axis) -> Lanes:
        both = derived(inner.place, outer.size * inner.size, outer, inner)
        lanes = self._changed(Merge((outer, inner), (both,)))
        unordered = lanes.unordered if self.follows(outer, inner) else lanes.unordered | {both}
        joins_loop = (outer in self.loops) != (inner in self.loops)
        return dataclasses.replace(
            lanes, unordered=unordered, has_loop_in_grid=self.has_loop_in_grid or joins_loop
        )

    def follows(self, outer: Axis, inner: Axis) -> bool:
        """Whether `inner` comes directly after `outer` in the order of the lanes."""
        return (outer, inner) in itertools.pairwise(axis for axis in self.order if axis.size > 1)

    def _changed(self, change: Change) -> Lanes:
        """Return these lanes with the new axes in the place of the last old one."""

        def replaced(axes: Axes) -> Axes:
            result: Axes = ()
            for axis in axes:
                if axis == change.old[-1]:
                    result += change.new
                elif axis not in change.old:
                    result += (axis,)
            return result

        is_ordered = self.unordered.isdisjoint(change.old)
        return dataclasses.replace(
            self,
            grid=replaced(self.grid),
            loops=replaced(self.loops),
            warp=None if self.warp in change.old else self.warp,
            unordered=self.unordered if is_ordered else self.unordered.union(change.new),
            changes=(*self.changes, change),
        )
