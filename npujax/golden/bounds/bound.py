"""The values that each element of an output may take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array


def _nothing() -> Array:
    return np.zeros((2, 0), np.int64)


@dataclass(frozen=True, eq=False)
class Bound:
    """Each element may lie from `low` to `high`, which have the output's type and shape.

    An integer may also take the single values in `others`. If elements 2 and 5 of a row nearly tie for its
    maximum, an argmax may give 2 or 5, but not 3 or 4.
    """

    low: Array
    high: Array
    others: Array = field(default_factory=_nothing)  # int64 [2, n]: n flat positions, then their values


class Ends(NamedTuple):
    """The low and high ends of each output, from one run on intervals."""

    lows: Sequence[Any]
    highs: Sequence[Any]
    runs_needed: Any  # if this many runs agree, no decision was uncertain
    selects: Any  # whether a decision picks among values, so that a result between two outcomes is wrong

    def bounds(self) -> list[Bound]:
        return [
            Bound(np.asarray(low), np.asarray(high)) for low, high in zip(self.lows, self.highs, strict=True)
        ]


def on_demand(work_out: Callable[[], Sequence[Bound] | None]) -> Callable[[int], Bound | None]:
    """Return a function that gives an output's bound by number. All are worked out at its first call."""
    bounds = functools.cache(work_out)

    def bound(number: int) -> Bound | None:
        found = bounds()
        return found[number] if found else None

    return bound


def spanning(first: Bound, second: Bound) -> Bound:
    """Return the smallest bound that holds both, which is `first` itself if that does."""
    low = _extended(first.low, second.low, np.less)
    high = _extended(first.high, second.high, np.greater)
    if low is first.low and high is first.high and not second.others.size:
        return first
    return Bound(low, high, np.concatenate([first.others, second.others], axis=1))


def _extended(end: Array, other: Array, is_beyond: Callable[[Array, Array], Array]) -> Array:
    """Return `end`, moved out to `other` where that lies beyond it. A number also replaces a NaN."""
    positions = np.flatnonzero(numbers.bits(end) != numbers.bits(other))
    old = end.ravel()[positions]
    new = other.ravel()[positions]
    with np.errstate(invalid="ignore"):
        moves = is_beyond(new, old) | ((old != old) & (new == new))
    if not moves.any():
        return end
    extended = end.copy()
    extended.reshape(-1)[positions[moves]] = new[moves]
    return extended
