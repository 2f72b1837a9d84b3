"""A sort that breaks ties as the compiler's does.

The compiler orders edges and groups with C++'s unstable sort, and the order of equals decides which ops
share a kernel. That sort is a median-of-three quicksort down to short runs, and then an insertion sort.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
_SHORT_RUN = 16


def introsorted(items: Iterable[T], key: Callable[[T], int]) -> list[T]:
    pairs = [(key(item), item) for item in items]
    pending = [(0, len(pairs), 2 * (len(pairs).bit_length() - 1))]
    while pending:
        start, end, levels_left = pending.pop()
        if end - start > _SHORT_RUN and levels_left:
            cut = _partition(pairs, start, end)
            pending += (start, cut, levels_left - 1), (cut, end, levels_left - 1)
    return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]


def _partition(pairs: list[tuple[int, T]], start: int, end: int) -> int:
    first = start + 1
    middle = (start + end) // 2
    last = end - 1
    a = pairs[first][0]
    b = pairs[middle][0]
    c = pairs[last][0]
    if a < b < c or c <= b <= a:
        median = middle
    elif b <= a < c or c <= a < b:
        median = first
    else:
        median = last
    pairs[start], pairs[median] = pairs[median], pairs[start]
    pivot = pairs[start][0]
    left = first
    right = last
    while True:
        while pairs[left][0] < pivot:
            left += 1
        while pivot < pairs[right][0]:
            right -= 1
        if left >= right:
            return left
        pairs[left], pairs[right] = pairs[right], pairs[left]
        left = left + 1
        right = right - 1
