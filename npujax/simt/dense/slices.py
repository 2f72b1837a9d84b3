"""Finds the known addresses that form a box in a reshaped buffer, which moves as a slice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.simt.dense.indices import Axes, Axis, StaticIndex, Table, is_at_most_zero, points, tabled

MAX_STEPS = 2**20  # of the serial loops that move a window
MAX_PADDING = 4  # a window may be this many times as large as its buffer, or as its box


class Dimension(NamedTuple):
    size: int
    stride: int


class Term(NamedTuple):
    """The positions along some axes, in row-major order, counted in digits. The first may run over."""

    axes: Axes
    digits: tuple[Dimension, ...]

    @property
    def length(self) -> int:
        return math.prod(digit.size for digit in self.digits)


@dataclass(frozen=True, eq=False)
class StridedSlice:
    """The cells from `first` on, seen in `shape`, and of those the box of `sizes` from `starts`.

    Either may overhang, where only inactive lanes lie.
    """

    terms: tuple[Term, ...]
    first: int
    shape: tuple[int, ...]
    starts: tuple[StaticIndex, ...]  # over serial axes
    sizes: tuple[int, ...]

    @property
    def digits(self) -> list[Dimension]:
        return [digit for term in self.terms for digit in term.digits]

    @property
    def is_one_to_one(self) -> bool:
        return all(digit.stride for digit in self.digits)

    @property
    def is_straight(self) -> bool:
        """Whether the lanes, in their own order, take one cell after another."""
        axes, sizes = [axis for term in self.terms for axis in term.axes], [d.size for d in self.digits]
        strides = [math.prod(sizes[number + 1 :]) for number in range(len(sizes))]
        return axes == sorted(axes) and strides == [digit.stride for digit in self.digits]

    @property
    def runs_over(self) -> bool:
        """Whether the box has cells that belong to no lane."""
        return any(term.length > points(term.axes) for term in self.terms)


def slice_of(address: StaticIndex, cells: int, given: Sequence[StaticIndex]) -> StridedSlice | None:
    """`given` holds for the active lanes, as in `known.highest`."""
    wide = {own: table for own, table in address.terms.items() if not any(axis.is_serial for axis in own)}
    start = StaticIndex(address.base, {own: table for own, table in address.terms.items() if own not in wide})
    terms = _terms(wide)
    if terms is None or not all(axis.is_serial for axis in start.axes) or points(start.axes) > MAX_STEPS:
        return None
    digits = [digit for term in terms for digit in term.digits if digit.stride]
    box = _merged(digits)
    if len({digit.stride for digit in digits}) < len(digits):
        return None
    if any(outer.stride % inner.stride for outer, inner in itertools.pairwise(box)):
        return None
    pitch, sizes = box[0].stride, tuple(digit.size for digit in box)
    inner = tuple(outer.stride // digit.stride for outer, digit in itertools.pairwise(box))
    if cells % pitch == 0:
        shape, offsets = (cells // pitch, *inner), start.over(start.axes)
        starts = [offsets // pitch, *(offsets // d.stride % n for d, n in zip(box[1:], inner, strict=True))]
        if all(
            at.min() >= 0 and at.max() + n <= room for at, n, room in zip(starts, sizes, shape, strict=True)
        ):
            return StridedSlice(terms, 0, shape, tuple(tabled(at, start.axes) for at in starts), sizes)
    if start.terms or not -sizes[0] * pitch < start.base < cells:
        return None
    if sizes[0] * pitch > MAX_PADDING * max(cells, math.prod(sizes)):
        return None  # each of many idle lanes would add a long row
    for outer, digit in itertools.pairwise(box):
        overhangs = digit.size * digit.stride > outer.stride
        if overhangs and not is_at_most_zero(_within(terms, outer.stride) - (outer.stride - 1), given):
            return None
    return StridedSlice(terms, start.base, (sizes[0], *inner), (StaticIndex(0),) * len(box), sizes)


def separates(address: StaticIndex, axis: Axis) -> bool:
    """Whether lanes at different indices of `axis` never have one address."""
    terms = _terms(address.terms)
    if terms is None or axis not in address.axes:
        return False
    digits = [digit for term in terms for digit in term.digits if digit.stride or axis in term.axes]
    box = sorted(digits, key=lambda digit: digit.stride)
    return box[0].stride > 0 and all(a.size * a.stride <= b.stride for a, b in itertools.pairwise(box))


def _terms(tables: dict[Axes, Table]) -> tuple[Term, ...] | None:
    terms = []
    for axes in sorted(tables):
        digits = _digits(tables[axes].ravel())
        if digits is None:
            return None
        terms.append(Term(axes, digits))
    axes_used = [axis for axes in tables for axis in axes]
    return tuple(terms) if len(set(axes_used)) == len(axes_used) else None


def _digits(offsets: Table) -> tuple[Dimension, ...] | None:
    if offsets.size == 1:
        return ()
    stride, positions = int(offsets[1]), np.arange(offsets.size)
    breaks = np.flatnonzero(offsets != positions * stride)
    size = int(breaks[0]) if breaks.size else offsets.size
    heads = offsets[::size]
    if stride < 0 or (offsets != heads[positions // size] + positions % size * stride).any():
        return None
    outer = _digits(heads)
    return None if outer is None else (*outer, Dimension(size, stride))


def _merged(digits: list[Dimension]) -> list[Dimension]:
    """From the largest stride down to 1, with each run of cells as one digit."""
    box = [Dimension(1, 1)]
    for digit in sorted(digits, key=lambda digit: digit.stride):
        if digit.stride == box[0].size * box[0].stride:
            box[0] = Dimension(digit.size * box[0].size, box[0].stride)
        else:
            box.insert(0, digit)
    return box


def _within(terms: tuple[Term, ...], pitch: int) -> StaticIndex:
    """The part of the address that the digits with a stride below `pitch` make."""
    total = StaticIndex(0)
    for term in terms:
        indices = np.unravel_index(np.arange(points(term.axes)), [digit.size for digit in term.digits])
        strides = [digit.stride * (digit.stride < pitch) for digit in term.digits]
        offsets = sum(index * stride for index, stride in zip(indices, strides, strict=True))
        total += tabled(np.reshape(offsets, [axis.size for axis in term.axes]), term.axes)
    return total
