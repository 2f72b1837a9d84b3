"""NumPy helpers that the checker's rules share."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def ragged_indices(counts: Array) -> tuple[Array, Array]:
    """Return all pairs `(i, j)` with `j < counts[i]`, as an array of the `i` and an array of the `j`.

    The counts `[2, 0, 1]` give `[0, 0, 2]` and `[0, 1, 0]`.
    """
    groups = np.repeat(np.arange(counts.size), counts)
    firsts = np.cumsum(counts) - counts
    return groups, np.arange(groups.size) - np.repeat(firsts, counts)


def look_up(known: Array, keys: Array) -> tuple[Array, Array]:
    """Return for each key whether the sorted array `known` has it, and if so its position in `known`."""
    positions = np.searchsorted(known, keys).clip(max=known.size - 1)
    return known[positions] == keys, positions


def runs(numbers: Array) -> tuple[Array, Array]:
    """Return the starts and the stops of the fewest ranges that hold just these integers."""
    if not numbers.size:
        return numbers, numbers
    least = numbers.min()
    is_present = np.zeros(numbers.max() - least + 3, bool)  # with a gap at each end
    is_present[numbers - least + 1] = True
    edges = np.flatnonzero(is_present[1:] != is_present[:-1]) + least
    return edges[::2], edges[1::2]
