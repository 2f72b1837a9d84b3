"""Cuts a memory into the pieces that its accesses never split, so that a tile costs no more than a cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.memory.events import Access, Array, Memory, Site, spread

_SPARSE = 16  # cells for each access; from here on, sorting the accesses is cheaper than a table of all cells


class Pieces:
    def __init__(self, memory: Memory, accesses: Sequence[Access]) -> None:
        self.memory = memory
        self._edges: Array | None = None  # None: each cell is a piece
        single_cells = sum(access.starts.size for access in accesses if access.stops is None)
        if single_cells * _SPARSE < memory.cells:
            starts = [access.starts for access in accesses]
            stops = [access.starts + 1 if access.stops is None else access.stops for access in accesses]
            self._edges = np.unique(np.concatenate([[0, memory.cells], *starts, *stops]))
        self.count = memory.cells if self._edges is None else self._edges.size - 1

    def touched(self, access: Access) -> tuple[Array, Array]:
        """The pieces of an access, and who touches each."""
        starts = self._piece_at(access.starts)
        if access.stops is None:
            return starts, access.who
        runs, places = spread(self._piece_at(access.stops) - starts)
        return starts[runs] + places, access.who[runs]

    def _piece_at(self, cells: Array) -> Array:
        return cells.astype(np.intp) if self._edges is None else np.searchsorted(self._edges, cells)

    def access_to(self, site: Site, pieces: Array, who: Array) -> Access:
        return Access(site, who, self.first_cells(pieces), self.first_cells(pieces + 1))

    def first_cells(self, pieces: Array) -> Array:
        return pieces if self._edges is None else self._edges[pieces]

    def first_cell(self, piece: int) -> int:
        return int(piece if self._edges is None else self._edges[piece])

    def per_cell(self, values: Array) -> Array:
        return values if self._edges is None else np.repeat(values, np.diff(self._edges))

    def cells_in(self, chosen: Array) -> int:
        return int(np.count_nonzero(chosen) if self._edges is None else np.diff(self._edges)[chosen].sum())

    def byte_range(self, pieces: Array) -> tuple[int, int]:
        """From the first to the last of these pieces, which in UB must be of one block."""
        first, last = self.first_cell(pieces.min()), self.first_cell(pieces.max() + 1) - 1
        return self.memory.byte(first), self.memory.byte(last) + self.memory.cell_bytes

    def spelled(self, site: Site, pieces: Array) -> tuple[str, dict[str, object]]:
        """These pieces in words, and as the fields of a diagnostic."""
        span = self.byte_range(pieces)
        name, index = site.locate(span[0])
        where = f"bytes {span[0]} to {span[1]} of {'UB' if self.memory.space == 'UB' else name}"
        return f"{name}{list(index)} ({where})", {"index": index, "byte_range": span}
