"""Recognises the static addresses that form a strided slice, which XLA moves much faster than a gather.

A strided slice is a box in the buffer, once that is reshaped. With 4 blocks of 8 threads and 400 cells,

    x[block * 100 + thread + 2]  is  x.reshape(4, 100)[0:4, 2:10]

Its dimensions are (size 4, stride 100) and (size 8, stride 1). One axis may have several dimensions:
`thread // 4 * 100 + thread % 4` splits the threads into (2, 100) and (4, 1).

A *lane* is one position along an address's axes, such as one thread of one block. A *serial* axis counts the
steps of a loop that runs one step at a time. It is no dimension of the box, but may shift the box.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, Table, along, from_table, points
from npujax.simt.dense.proofs import is_at_most_zero

MAX_STEPS = 2**20  # the most steps of serial loops over which a slice may shift
MAX_PADDING = 4  # the reshaped buffer may be this many times as large as the buffer, or as the box


class Dimension(NamedTuple):
    size: int
    stride: int  # counted in cells; if it is 0, the lanes along the dimension share a cell

    @property
    def extent(self) -> int:
        """The stride that a dimension just outside it needs in order to leave no gap."""
        return self.size * self.stride


class Split(NamedTuple):
    """The positions along some axes, flattened in row-major order and reshaped to `dimensions`."""

    axes: Axes
    dimensions: tuple[Dimension, ...]

    @property
    def length(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions)

    @property
    def padding(self) -> int:
        """The number of places after the last position, which round up the first dimension."""
        return self.length - points(self.axes)


@dataclass(frozen=True, eq=False)
class StridedSlice:
    """A box of cells in a buffer:

        buffer[first : first + prod(shape)].reshape(shape)[starts : starts + sizes]

    The last subscript has a range for each dimension. The shape may overhang the buffer, and the box may
    overhang the shape, but only inactive lanes lie there.
    """

    splits: tuple[Split, ...]  # these say which cell of the box each lane has
    first: int
    shape: tuple[int, ...]
    starts: tuple[StaticIndex, ...]  # each depends on serial axes only
    sizes: tuple[int, ...]
    backwards: Axes = ()  # the lanes go through the box from its far end along these

    @property
    def axes(self) -> Axes:
        return tuple(axis for split in self.splits for axis in split.axes)

    @property
    def dimensions(self) -> list[Dimension]:
        return [dimension for split in self.splits for dimension in split.dimensions]

    @property
    def memory_order(self) -> list[int]:
        """The numbers of the dimensions, from the largest stride down."""
        dimensions = self.dimensions
        return sorted(range(len(dimensions)), key=lambda number: -dimensions[number].stride)

    @property
    def varies_by_step(self) -> bool:
        """Whether the start of the box depends on the step of a serial loop."""
        return not all(start.is_constant for start in self.starts)

    @property
    def overhangs(self) -> bool:
        """Whether the box reaches outside the shape at some step."""
        places = zip(self.starts, self.sizes, self.shape, strict=True)
        return any(start.low < 0 or start.high + size > length for start, size, length in places)

    def is_inside(self, cells: int) -> bool:
        """Whether the shape is just a buffer of so many cells, and the box stays in it."""
        return self.first == 0 and math.prod(self.shape) == cells and not self.overhangs

    def needs_padding(self, cells: int) -> bool:
        return self.first < 0 or self.first + math.prod(self.shape) > cells or self.overhangs

    @property
    def is_one_to_one(self) -> bool:
        return all(dimension.stride for dimension in self.dimensions)

    @property
    def is_contiguous(self) -> bool:
        """Whether the lanes, in their own order, take one cell after another."""
        sizes = tuple(dimension.size for dimension in self.dimensions)
        strides = tuple(dimension.stride for dimension in self.dimensions)
        return list(self.axes) == sorted(self.axes) and strides == ir.row_major(sizes)

    @property
    def is_padded(self) -> bool:
        """Whether the box has cells that belong to no lane."""
        return any(split.padding for split in self.splits)


def slice_of(address: StaticIndex, cells: int, active_bounds: Sequence[StaticIndex]) -> StridedSlice | None:
    """Return a slice that holds the address of each active lane, or None if none is found.

    The buffer has `cells` cells. A lane can be active only where each of `active_bounds` is at most 0.
    """
    for axis, stride in address.strides.items():
        if stride < 0 and not axis.is_serial:
            from_the_end = -along(axis) + (axis.size - 1)
            bounds = [bound.substituted(axis, from_the_end) for bound in active_bounds]
            forwards = slice_of(address.substituted(axis, from_the_end), cells, bounds)
            return forwards and dataclasses.replace(forwards, backwards=(axis, *forwards.backwards))
    serial_terms = (term for term in address.terms() if any(axis.is_serial for axis in term.axes))
    start = sum(serial_terms, StaticIndex(address.base))
    if not all(axis.is_serial for axis in start.axes) or points(start.axes) > MAX_STEPS:
        return None
    splits = _splits(address - start)
    if splits is None:
        return None
    with_stride = [dimension for split in splits for dimension in split.dimensions if dimension.stride]
    box_dimensions = _box_dimensions(with_stride, joins=True)
    if box_dimensions is None:
        return None
    # XLA's loops are simplest if the box has the lanes' own dimensions, so those are joined only at need.
    separate = _box_dimensions(with_stride, joins=False)
    inside = separate and _slice_inside(splits, separate, start, cells)
    inside = inside or _slice_inside(splits, box_dimensions, start, cells)
    return inside or _overhanging_slice(splits, box_dimensions, start, cells, active_bounds)


def provably_separates(address: StaticIndex, axis: Axis) -> bool:
    """Whether lanes at different indices of `axis` provably never share an address.

    False only means that this was not proved, as for an address that is not strided.
    """
    splits = _splits(address)
    if splits is None or axis not in address.axes:
        return False
    dimensions = [each for split in splits for each in split.dimensions if each.stride or axis in split.axes]
    dimensions.sort(key=lambda dimension: dimension.stride)
    are_nested = all(inner.extent <= outer.stride for inner, outer in itertools.pairwise(dimensions))
    return dimensions[0].stride > 0 and are_nested


def _slice_inside(
    splits: tuple[Split, ...], box_dimensions: list[Dimension], start: StaticIndex, cells: int
) -> StridedSlice | None:
    """Return the slice if the whole buffer reshapes to rows, and the box lies inside it at every step."""
    rows, rest = divmod(cells, box_dimensions[0].stride)
    sizes = tuple(dimension.size for dimension in box_dimensions)
    shape = (rows, *_inner_shape(box_dimensions))
    strided = StridedSlice(splits, 0, shape, _coordinates(start, box_dimensions), sizes)
    return None if rest or strided.overhangs else strided


def _overhanging_slice(
    splits: tuple[Split, ...],
    box_dimensions: list[Dimension],
    start: StaticIndex,
    cells: int,
    active_bounds: Sequence[StaticIndex],
) -> StridedSlice | None:
    """Return a slice that starts at the box's lowest cell, or None if the box does not allow one.

    The buffer is cut or padded from that cell on, so that it reshapes to whole rows.
    """
    sizes = tuple(dimension.size for dimension in box_dimensions)
    starts = _coordinates(start - start.low, box_dimensions)
    shape = (starts[0].high + sizes[0], *_inner_shape(box_dimensions))
    reshaped_cells = math.prod(shape)
    if not -reshaped_cells < start.low < cells:
        return None
    if reshaped_cells > MAX_PADDING * max(cells, math.prod(sizes)):
        return None  # mostly padding: each of many inactive lanes would add a long row
    strided = StridedSlice(splits, start.low, shape, starts, sizes)
    if strided.overhangs and any(at.high for at in starts[1:]):
        return None
    for outer, inner in itertools.pairwise(box_dimensions):
        if inner.extent > outer.stride:  # rows overlap, so the active lanes must stay within their own
            excess = _offset_in_row(splits, outer.stride) - (outer.stride - 1)
            if not is_at_most_zero(excess, active_bounds):
                return None
    return strided


def _coordinates(cell: StaticIndex, box_dimensions: list[Dimension]) -> tuple[StaticIndex, ...]:
    """Return where a cell lies in a shape that has the box's strides."""
    rest = cell.over(cell.axes)
    coordinates = []
    for dimension in box_dimensions:
        coordinate, rest = np.divmod(rest, dimension.stride)
        coordinates.append(from_table(coordinate, cell.axes))
    return tuple(coordinates)


def _splits(address: StaticIndex) -> tuple[Split, ...] | None:
    """Return a split for each term, or None if one is not strided or two share an axis."""
    if sum(len(term.axes) for term in address.terms()) > len(address.axes):
        return None
    splits = [Split((axis,), (Dimension(axis.size, stride),)) for axis, stride in address.strides.items()]
    for axes, table in address.tables.items():
        dimensions = _dimensions(table.ravel())
        if dimensions is None:
            return None
        splits.append(Split(axes, dimensions))
    return None if min(address.strides.values(), default=0) < 0 else tuple(sorted(splits))


def _dimensions(offsets: Table) -> tuple[Dimension, ...] | None:
    """Return the dimensions, outermost first, whose row-major walk starts with these offsets, or None.

    The offsets `[0, 1, 2, 10, 11]` give (size 2, stride 10) and (size 3, stride 1).
    """
    if offsets.size == 1:
        return ()
    stride = int(offsets[1])
    if stride < 0:
        return None
    positions = np.arange(offsets.size)
    breaks = np.flatnonzero(offsets != positions * stride)
    size = int(breaks[0]) if breaks.size else offsets.size
    row_starts = offsets[::size]
    as_equal_rows = row_starts[positions // size] + positions % size * stride
    if (offsets != as_equal_rows).any():
        return None
    outer = _dimensions(row_starts)
    return None if outer is None else (*outer, Dimension(size, stride))


def _box_dimensions(dimensions: list[Dimension], *, joins: bool) -> list[Dimension] | None:
    """Return the dimensions from the largest stride down to 1, or None if no reshape has these strides.

    If `joins`, those that have no gap between them become one.
    """
    if len({dimension.stride for dimension in dimensions}) < len(dimensions):
        return None
    box_dimensions = [Dimension(1, 1)]
    for dimension in sorted(dimensions, key=lambda dimension: dimension.stride):
        if dimension.stride == box_dimensions[0].extent and (joins or dimension.stride == 1):
            box_dimensions[0] = Dimension(dimension.size * box_dimensions[0].size, box_dimensions[0].stride)
        else:
            box_dimensions.insert(0, dimension)
    if any(outer.stride % inner.stride for outer, inner in itertools.pairwise(box_dimensions)):
        return None
    return box_dimensions


def _inner_shape(box_dimensions: list[Dimension]) -> tuple[int, ...]:
    """Return all sizes but the first of the shape that has the box's strides."""
    return tuple(outer.stride // inner.stride for outer, inner in itertools.pairwise(box_dimensions))


def _offset_in_row(splits: tuple[Split, ...], pitch: int) -> StaticIndex:
    """Return the part of the address that comes from the dimensions with a stride below `pitch`."""
    total = StaticIndex(0)
    for split in splits:
        if len(split.axes) == len(split.dimensions) == 1:
            stride = split.dimensions[0].stride
            total += along(split.axes[0]) * (stride if stride < pitch else 0)
            continue
        positions = np.arange(points(split.axes))
        indices = np.unravel_index(positions, [dimension.size for dimension in split.dimensions])
        offsets = np.zeros_like(positions)
        for index, dimension in zip(indices, split.dimensions, strict=True):
            if dimension.stride < pitch:
                offsets += index * dimension.stride
        total += from_table(offsets.reshape([axis.size for axis in split.axes]), split.axes)
    return total
