"""The values that each element of an output may take, united over the runs of a program on intervals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array

# Runs are counted in elements of input and output, so that a large case takes few of them.
_ELEMENTS_IN_VAIN = 2**24
_ELEMENTS_IN_ALL = 2**27
_MOST_RUNS_IN_VAIN = 32
_MOST_RUNS = 256
_FEWEST_RUNS = 8


def _nothing() -> Array:
    return np.zeros((2, 0), np.int64)


@dataclass(frozen=True, eq=False)
class Bound:
    """An element may lie from `low` to `high`, which have the output's type and shape.

    An index may also be one of `others`: a tie allows position 2 or 5, and nothing between them.
    """

    low: Array
    high: Array
    others: Array = field(default_factory=_nothing)  # row-major positions, and below them a value for each


class Ends(NamedTuple):
    """What one run on intervals gives."""

    lows: Sequence[Any]
    highs: Sequence[Any]
    runs_needed: Any  # to see whether any decision is uncertain
    selects: Any  # whether a comparison, a sort or a maximum's position is among the decisions


def united(
    run: Callable[[int], Ends | None], inputs: Sequence[Array], quantised: Callable[[], Sequence[bool]]
) -> list[Bound] | None:
    """Return a bound for each output, or None if the first run faults.

    `run` takes the number of a run. `quantised` says which outputs are integers rounded from floats.
    """
    first = run(0)
    if first is None:
        return None
    bounds = [Bound(*map(np.asarray, pair)) for pair in zip(first.lows, first.highs, strict=True)]
    needed = int(first.runs_needed)
    if needed == 1:
        return bounds
    are_ranges = quantised() if first.selects else [True] * len(bounds)
    elements = sum(np.size(x) for x in (*inputs, *first.lows))
    patience = int(np.clip(_ELEMENTS_IN_VAIN // max(elements, 1), 1, _MOST_RUNS_IN_VAIN))
    most = int(np.clip(_ELEMENTS_IN_ALL // max(elements, 1), _FEWEST_RUNS, _MOST_RUNS))
    last_news = 0
    for number in range(1, most):
        ends = run(number)
        if ends is None:  # a device that decides so faults too, and a loop that never ends is slow to tell
            break
        for position, (low, high) in enumerate(zip(ends.lows, ends.highs, strict=True)):
            wider = _with_run(bounds[position], np.asarray(low), np.asarray(high), are_ranges[position])
            if wider is not bounds[position]:
                bounds[position] = wider
                last_news = number
        is_certain = not last_news and number + 1 >= needed
        if is_certain or number - last_news >= patience:
            break
    return bounds


def _with_run(bound: Bound, low: Array, high: Array, is_range: bool) -> Bound:
    """Return the same object if the run shows nothing new."""
    if is_range or numbers.dtype_of(low).is_float:
        return spanning(bound, Bound(low, high))
    positions = np.flatnonzero(low != bound.low)
    found = np.stack([positions, low.ravel()[positions].astype(np.int64)])
    others = np.unique(np.concatenate([bound.others, found], axis=1), axis=1)
    return bound if others.size == bound.others.size else Bound(bound.low, bound.high, others)


def spanning(first: Bound, second: Bound) -> Bound:
    """Return the smallest bound that holds both, which is `first` itself if that does."""
    low = _extended(first.low, second.low, np.less)
    high = _extended(first.high, second.high, np.greater)
    if low is first.low and high is first.high and not second.others.size:
        return first
    return Bound(low, high, np.concatenate([first.others, second.others], axis=1))


def _extended(end: Array, other: Array, is_beyond: Callable[[Array, Array], Array]) -> Array:
    positions = np.flatnonzero(numbers.bits(end) != numbers.bits(other))
    old, new = end.ravel()[positions], other.ravel()[positions]
    with np.errstate(invalid="ignore"):
        moves = is_beyond(new, old) | ((old != old) & (new == new))
    if not moves.any():
        return end
    extended = end.copy()
    extended.reshape(-1)[positions[moves]] = new[moves]
    return extended
