"""Vectorised group-by operations.

The arrays that one function takes are parallel: a *row* is one position in all of them. A *run* is a stretch
of consecutive rows with equal keys. `groups` gives each row's group as a number below `count`.
"""

from __future__ import annotations

import math

import numpy as np

from npujax.golden.numbers import Array
from npujax.memory.arrays import ragged_indices


def starts_run(*keys: Array) -> Array:
    """Return whether each row is the first, or differs from the one before it in some key."""
    starts = np.zeros(keys[0].size, bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def sorted_by(*keys: Array) -> Array:
    """Return the indices that stably sort the rows by the first key, then the second, and so on."""
    count = keys[0].size
    if not count or any(key.dtype.kind not in "ib" for key in keys):
        return np.lexsort(keys[::-1])
    spans = [int(key.max()) - int(key.min()) + 1 for key in keys]
    if math.prod(spans) * count >= 2**63:
        return np.lexsort(keys[::-1])
    # Pack the keys and the row's number into one int64. Sorting that is several times quicker than lexsort.
    packed = np.zeros(count, np.int64)
    for key, span in zip(keys, spans, strict=True):
        packed = packed * span + (key.astype(np.int64) - int(key.min()))
    return np.sort(packed * count + np.arange(count)) % count


def numbered(*keys: Array) -> Array:
    """Return each row's dense rank: equal keys share a number, and the numbers rise from 0 with the keys."""
    order = sorted_by(*keys)
    numbers = np.empty(order.size, np.int64)
    numbers[order] = np.cumsum(starts_run(*(key[order] for key in keys))) - 1
    return numbers


def place_in_run(starts: Array) -> Array:
    """Return each row's distance from the start of its run. `starts` is a result of `starts_run`."""
    positions = np.arange(starts.size)
    return positions - np.maximum.accumulate(np.where(starts, positions, 0))


def occurrence(*keys: Array) -> Array:
    """Return how many earlier rows have the same keys as each row."""
    order = sorted_by(*keys)
    counts = np.empty(order.size, np.int64)
    counts[order] = place_in_run(starts_run(*(key[order] for key in keys)))
    return counts


def least(groups: Array, values: Array, count: int) -> Array:
    """Return the least int64 in each of `count` groups; the largest possible one for an empty group."""
    result = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(result, groups, values)
    return result


def greatest(groups: Array, values: Array, count: int) -> Array:
    """Return the greatest int64 in each of `count` groups; a hugely negative one for an empty group."""
    return -least(groups, -values, count)


def first_of(groups: Array, count: int) -> Array:
    """Return the first row of each group. Every group must have a row."""
    return least(groups, np.arange(groups.size), count)


def any_in(groups: Array, flags: Array, count: int) -> Array:
    """Return, for each of `count` groups, whether one of its rows has the flag."""
    return np.bincount(groups[flags], minlength=count) > 0


def ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Concatenate some ranges of integers. Return the number of each member's range, and the members.

    Starts [10, 20] and lengths [2, 1] give ([0, 0, 1], [10, 11, 20]).
    """
    owners, members = ragged_indices(lengths)
    members += starts[owners]
    return owners, members


def hashed(*columns: Array) -> Array:
    """Return a 64-bit hash of each row. Hashes are meant to be summed, to stand for a set of rows."""
    state = np.zeros(columns[0].shape, np.uint64)
    for column in columns:
        state = (state + column.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
        state ^= state >> np.uint64(29)
    return state
