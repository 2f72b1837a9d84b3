"""Finds the cells that a device never wrote, by the prefill that they still hold.

A computed value can look like the prefill, so a cell counts only where chance is no likely reason.
"""

import math

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.ops.prefill import unwritten

_CONVINCING_BITS = 15  # cells count as unwritten if the odds of a coincidence are below 2**-15
_NEIGHBOURS = 2  # this many values on each side of the prefill show how common such values are


def never_written(actual: Array, golden: Array, missed: Array) -> Array:
    """Return which cells of the flat mask `missed` were never written. A boolean has no prefill."""
    dtype = numbers.dtype_of(actual)
    if dtype.kind == "bool":
        return np.zeros_like(missed)
    if dtype.is_float:
        return _holding_nan(actual, golden, missed)
    return _holding_mark(actual, missed)


def _holding_nan(actual: Array, golden: Array, missed: Array) -> Array:
    """Return the missed floats that hold the prefill's NaN, where the golden has a number."""
    dtype = numbers.dtype_of(actual)
    # Memory is filled with the plain NaN, or with bytes of 0xFF. Arithmetic often gives other NaNs.
    plain = numbers.bits(unwritten(dtype))
    all_ones = np.iinfo(plain.dtype).max

    def is_blank(a: Array, g: Array, chosen: Array) -> Array:
        if not chosen.any():
            return chosen
        return chosen & ((numbers.bits(a) == plain) | (numbers.bits(a) == all_ones)) & (g == g)

    blank = numbers.map_chunks(is_blank, actual, golden, missed)
    for _, (g, chosen) in numbers.chunks(golden, blank):
        if (np.abs(numbers.wide(g[chosen])) < numbers.largest(dtype)).any():
            return blank
    return np.zeros_like(blank)  # NaNs that stand only where the golden overflows were computed


def _holding_mark(actual: Array, missed: Array) -> Array:
    """Return the missed integers that hold the prefill. In a narrow type they must be many, or in a run."""
    mark = unwritten(numbers.dtype_of(actual))
    is_marked = actual.reshape(-1) == mark
    blank = is_marked & missed
    count = int(np.count_nonzero(blank))
    if not count or actual.itemsize >= 4:
        return blank

    def is_neighbour(a: Array, chosen: Array) -> Array:
        return chosen & (a != mark) & (np.abs(a.astype(np.int32) - int(mark)) <= _NEIGHBOURS)

    total = int(np.count_nonzero(missed))
    neighbours = np.count_nonzero(numbers.map_chunks(is_neighbour, actual, missed))
    chance = max(2.0 ** (-8 * actual.itemsize), neighbours / (2 * _NEIGHBOURS * total))
    surprise = -math.log2(chance)  # the bits of evidence that one marked cell gives
    is_common = 2 * count >= total and count >= 4 * neighbours
    if is_common and count * surprise >= _CONVINCING_BITS:
        return blank
    return blank & _in_runs(is_marked, math.ceil((_CONVINCING_BITS + math.log2(total)) / surprise))


def _in_runs(mask: Array, length: int) -> Array:
    """Return which elements of a flat mask lie in a run of at least `length`."""
    starts = np.ones(max(mask.size - length + 1, 0), bool)
    for offset in range(length):
        starts &= mask[offset : offset + starts.size]
    inside = np.zeros_like(mask)
    for offset in range(length):
        inside[offset : offset + starts.size] |= starts
    return inside
