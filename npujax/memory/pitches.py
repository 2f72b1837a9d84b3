"""Finds the elements of a fractal tile that are read with another pitch than they were written with.

The write that last touched a tile's first element says how the tile is laid out. If a read assumes another
pitch, only its first strip finds the right elements. It may still be harmless, as when it copies stale bytes
that are dropped later, so the elements are only marked here.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.causes import Misplaced, Side
from npujax.memory.events import Access
from npujax.memory.segments import Segments


class Pitches:
    """The last write to each segment of one on-chip memory."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._writes: list[Access] = []
        self._last_writes = np.full(segments.count, -1, np.int32)  # places in `_writes`
        # The cells from one strip to the next, or 0 if the last write did not have several strips.
        self._distances = np.zeros(segments.count, np.int32)

    def write(self, access: Access, segments: Array, lanes: Array) -> None:
        self._last_writes[segments] = len(self._writes)
        self._writes.append(access)
        matrices = access.matrices
        if matrices is None or matrices.pitches is None:
            self._distances[segments] = 0
            return
        distances = np.where(matrices.strip_counts > 1, matrices.pitches * matrices.line_cells, 0)
        self._distances[segments] = distances[matrices.number_of(lanes)]

    def misplaced(self, read: Access) -> Iterator[tuple[int, Misplaced, Array]]:
        """Yield for each core that has some: its place among the read's, the cause, and a mask of them."""
        matrices = read.matrices
        if matrices is None or matrices.pitches is None:
            return
        firsts = self._segments.holding(matrices.tile_starts)
        written = self._distances[firsts]
        distances = matrices.pitches * matrices.line_cells
        for number in np.flatnonzero((written != 0) & (written != distances)).tolist():
            last_write = self._last_writes[firsts[number]]
            write = self._writes[last_write]
            assert write.matrices
            tile_start = matrices.tile_starts[number]
            is_there = (write.starts <= tile_start) & (tile_start < write.range_stops())
            writer = int(write.matrices.number_of(write.lanes[is_there])[0])
            cells = matrices.cells(number)[..., 0]
            agreeing = distances[number]  # so many cells lie in the first strip with either pitch
            if matrices.strip_counts[number] > 1:
                agreeing = min(agreeing, written[number])
            end = write.matrices.strip_counts[writer] * max(distances[number], written[number])
            is_misplaced = (cells >= tile_start + agreeing) & (cells < tile_start + end)
            is_misplaced &= self._last_writes[self._segments.holding(cells)] <= last_write
            if is_misplaced.any():
                yield number, Misplaced(_side(write, writer), _side(read, number)), is_misplaced


def _side(access: Access, number: int) -> Side:
    site = access.site
    matrices = access.matrices
    assert matrices is not None and matrices.pitches is not None
    tile, _ = site.locate(site.memory.byte(int(matrices.tile_starts[number])))
    return Side(site, tile, int(matrices.pitches[number]), "rows" if matrices.strip_axis else "columns")
