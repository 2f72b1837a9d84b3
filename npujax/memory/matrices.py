"""Where the elements of a tile's region lie, for the rules that follow a matrix from memory to memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from npujax.memory.arrays import Array


@dataclass(frozen=True)
class Matrices:
    """The logical matrix that each core touches in one access. Each array has an entry for each core.

    A fractal layout cuts one axis into *strips*. Its strides hold within one strip, and its *pitch* is the
    number of lines (rows of NZ, columns of ZN) from the start of one strip to that of the next.
    """

    lanes: Array  # in rising order
    starts: Array  # the cell of element (0, 0)
    tile_starts: Array  # the first cell of the tile, of which the matrix may be a window
    shapes: Array  # rows and columns
    strides: Array  # in elements
    element_cells: int
    pitches: Array | None = None  # None unless the layout is fractal
    strip_axis: int = 1
    strip_width: int = 1

    @property
    def line_cells(self) -> int:
        return self.strip_width * self.element_cells

    @property
    def strip_counts(self) -> Array:
        counts: Array = (self.shapes[:, self.strip_axis] + self.strip_width - 1) // self.strip_width
        return counts

    def number_of(self, lanes: Array) -> Array:
        """Return the place of each of these lanes among the cores."""
        return np.searchsorted(self.lanes, lanes)

    def of_lanes(self, lanes: Array) -> Matrices:
        """Return the matrices of some of the cores."""
        kept = np.isin(self.lanes, lanes)
        return replace(
            self,
            lanes=self.lanes[kept],
            starts=self.starts[kept],
            tile_starts=self.tile_starts[kept],
            shapes=self.shapes[kept],
            strides=self.strides[kept],
            pitches=None if self.pitches is None else self.pitches[kept],
        )

    def cells(self, number: int) -> Array:
        """Return the cells of one core's matrix, by row, by column and by the cell within an element."""
        offsets = []
        for axis, (size, stride) in enumerate(zip(self.shapes[number], self.strides[number], strict=True)):
            positions = np.arange(size)
            if self.pitches is not None and axis == self.strip_axis:
                strips, within = np.divmod(positions, self.strip_width)
                positions = strips * self.pitches[number] * self.strip_width + within
            offsets.append(positions * stride * self.element_cells)
        rows, columns = offsets
        within_rows = np.add.outer(columns, np.arange(self.element_cells))
        cells: Array = np.add.outer(self.starts[number] + rows, within_rows)
        return cells
