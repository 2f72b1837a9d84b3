"""Cuts a memory into segments: ranges of cells that no access splits.

The rules keep their state for each segment, so a tile costs them no more than a single cell.

If the only accesses are to cells 0 to 63 and to cells 32 to 127, there are segments from 0, from 32 and from
64, and one for any rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from npujax.memory.arrays import Array, ragged_indices
from npujax.memory.events import Access, Memory, Site

# With more cells than this for each access to a single cell, sorting the accesses is cheaper than making each
# cell a segment.
_SPARSE = 16


class Segments:
    """The segments of one memory, numbered by address."""

    def __init__(self, memory: Memory, accesses: Sequence[Access]) -> None:
        self.memory = memory
        # The first cell of each segment, and the end; None if each cell is one.
        self._edges: Array | None = None
        counts = Counter(accesses)
        single_cells = sum(access.starts.size for access in accesses if access.stops is None)
        if single_cells * _SPARSE < memory.cells:
            starts = [access.starts for access in counts]
            stops = [access.range_stops() for access in counts]
            self._edges = np.unique(np.concatenate([[0, memory.cells], *starts, *stops]))
        self.count = memory.cells if self._edges is None else self._edges.size - 1
        self._repeated = {access: self._touched(access) for access, count in counts.items() if count > 1}

    def touched(self, access: Access) -> tuple[Array, Array]:
        """Return the segments of an access, and the ids of the lanes that touch them.

        Both arrays have an *entry* for each pair of a lane and a segment, so a segment may repeat. The rules
        take these arrays as their parameters `segments` and `lanes`.
        """
        return self._repeated.get(access) or self._touched(access)

    def _touched(self, access: Access) -> tuple[Array, Array]:
        starts = self._starting_at(access.starts)
        if access.stops is None:
            return starts, access.lanes
        ranges, steps = ragged_indices(self._starting_at(access.stops) - starts)
        return starts[ranges] + steps, access.lanes[ranges]

    def _starting_at(self, cells: Array) -> Array:
        return cells.astype(np.intp) if self._edges is None else np.searchsorted(self._edges, cells)

    def holding(self, cells: Array) -> Array:
        """Return the segment in which each cell lies."""
        return cells if self._edges is None else np.searchsorted(self._edges, cells, "right") - 1

    def access_to(self, site: Site, segments: Array, lanes: Array) -> Access:
        """Return the access that touches just these segments."""
        return Access(site, lanes, self.first_cell(segments), self.first_cell(segments + 1))

    def first_cell(self, segments: Any) -> Any:
        """Return the first cell of a segment, or of each in an array."""
        return segments if self._edges is None else self._edges[segments]

    def per_cell(self, values: Array) -> Array:
        """Return a value for each cell, given one for each segment."""
        return values if self._edges is None else np.repeat(values, np.diff(self._edges))

    def count_cells(self, is_chosen: Array) -> int:
        """Return how many cells the chosen segments have, given a flag for each segment."""
        if self._edges is None:
            return int(np.count_nonzero(is_chosen))
        return int(np.diff(self._edges)[is_chosen].sum())

    def describe(self, site: Site, segments: Array) -> tuple[str, dict[str, Any]]:
        """Return the bytes that these segments span, in words and as the fields of a diagnostic."""
        return describe_cells(site, self.first_cell(segments), self.first_cell(segments + 1))


def describe_cells(site: Site, starts: Array, stops: Array) -> tuple[str, dict[str, Any]]:
    """Return the bytes that some ranges of cells span, in words and as the fields of a diagnostic."""
    memory = site.memory
    if memory.is_on_chip:  # addresses start anew in each copy, so tell of the first copy alone
        copies = starts // memory.cells_per_copy
        stops = stops[copies == copies.min()]
    start = memory.byte(int(starts.min()))
    stop = memory.byte(int(stops.max()) - 1) + memory.cell_bytes
    name, index = site.locate(start)
    whole = memory.space.name if memory.is_on_chip else name
    words = f"{name}{list(index)} (bytes {start} to {stop} of {whole})"
    return words, {"index": index, "byte_range": (start, stop)}
