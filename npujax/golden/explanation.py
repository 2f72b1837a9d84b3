"""Says where and why each output differs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from npujax.golden import numbers, patterns
from npujax.golden.case import Output
from npujax.golden.causes import Cause, is_far
from npujax.golden.numbers import Array
from npujax.golden.places import Place, filled_places, find_places, index_of, maker_of
from npujax.golden.verdicts import Verdict

ULP_EDGES = (0, 1, 2, 4, 8, 16, 32, 64, 256, 1024, 1 << 16)  # each bin holds what is at most its edge
_WORST = 10
_LOST = 1 / 16  # a relative error


@dataclass(frozen=True, eq=False)
class Judged:
    """One output of the device, with its verdict."""

    number: int | None  # among the case's outputs; None for an intermediate value
    output: Output
    actual: Array
    against: Array  # the golden or the float64 reference
    verdict: Verdict
    notes: tuple[str, ...] = ()

    @cached_property
    def masks(self) -> Masks:
        """Where a case fails by a mean alone, every element that differs counts as wrong."""
        differing, verdict = numbers.piecewise(numbers.differ, self.actual, self.golden), self.verdict
        missed = verdict.outside if verdict.passed or verdict.errors.outside else differing
        if missed.any() and (blank := patterns.never_written(self.actual, self.golden, missed)).any():
            return Masks(differing, blank, missed ^ blank)
        return Masks(differing, np.broadcast_to(False, missed.shape), missed)

    @cached_property
    def golden(self) -> Array:
        golden, dtype = self.output.array, numbers.dtype_of(self.actual)
        if golden.dtype == dtype.numpy:
            return golden
        narrow = numbers.piecewise(lambda x: numbers.narrowed(x, dtype), golden, dtype=dtype.numpy)
        return narrow.reshape(golden.shape)

    @cached_property
    def spoiled(self) -> Array:
        """What a pass may conceal. Small values stay within an absolute tolerance even if they are lost."""

        def is_spoiled(actual: Array, golden: Array, against: Array, outside: Array) -> Array:
            if self.verdict.errors.outside:
                outside = outside | is_far(actual, golden)
            return np.asarray(outside | (_is_lost(actual, golden) & _is_lost(actual, against)))

        return numbers.piecewise(is_spoiled, self.actual, self.golden, self.against, self.verdict.outside)


def _is_lost(actual: Array, golden: Array) -> Array:
    """Zero in place of a value, or further from it than rounding takes even a long sum."""
    if not numbers.dtype_of(actual).is_float:
        return np.zeros(actual.shape, bool)
    lost = numbers.distance(actual, golden) > _LOST * np.abs(numbers.wide(golden))
    if lost.any():
        lost &= (actual == 0) | (numbers.ulps_apart(actual, golden) > 2)
    return lost


def _is_mute(spoiled: Array, golden: Array, against: Array) -> Array:
    """Where the golden is zero, or mere rounding noise, a lost value does not show."""
    return np.asarray(~spoiled & ((golden == 0) | _is_lost(golden, against)))


@dataclass(frozen=True)
class Element:
    index: list[int]
    actual: float | int
    golden: float | int
    ulps: float
    maker: str


@dataclass(frozen=True)
class Explanation:
    differing: int  # from the device-order golden, in any bit
    wrong: int  # of those that miss the standard, the ones that were written
    never_written: int
    places: Sequence[Place]
    never_written_places: Sequence[Place]
    hidden: Sequence[Place]  # filled by mismatches, in a case that passes
    histogram: Sequence[int]  # by ULP_EDGES, then the larger, then NaN or infinite on one side
    worst: Sequence[Element]
    causes: Sequence[Cause] = ()
    tried: Sequence[str] = ()
    unexplained: int = 0
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        facts = dataclasses.asdict(self)
        facts["causes"] = [dataclasses.asdict(cause) | {"share": cause.share} for cause in self.causes]
        return facts | {"histogram": {"at_most_ulps": ULP_EDGES, "counts": self.histogram}}


@dataclass(frozen=True, eq=False)
class Masks:
    differing: Array
    never_written: Array
    wrong: Array


def located(judged: Judged) -> Explanation:
    """All that needs no run."""
    masks, output, itemsize = judged.masks, judged.output, judged.actual.itemsize
    places, blank_places = (find_places(x, output, itemsize) for x in (masks.wrong, masks.never_written))
    hidden: list[Place] = []
    if judged.verdict.passed and masks.differing.any() and judged.spoiled.any():
        mute = numbers.piecewise(_is_mute, judged.spoiled, judged.golden, judged.against)
        hidden = filled_places(judged.spoiled, mute, output, itemsize)
    counts = (int(np.count_nonzero(mask)) for mask in (masks.differing, masks.wrong, masks.never_written))
    differing, wrong, blank = counts
    return Explanation(differing, wrong, blank, places, blank_places, hidden, *_spread(judged, masks))


def _spread(judged: Judged, masks: Masks) -> tuple[list[int], list[Element]]:
    """The histogram, and the worst elements: of the wrong ones if there are any, else of all."""
    histogram, worst = np.zeros(len(ULP_EDGES) + 2, np.int64), np.zeros((2, 0))
    among = (
        masks.wrong
        if masks.wrong.any()
        else masks.never_written
        if masks.never_written.any()
        else masks.differing
    )
    for start, (a, g, chosen) in numbers.chunks(judged.actual, judged.against, among):
        if a.dtype == g.dtype and np.array_equal(numbers.bits(a), numbers.bits(g)):
            histogram[0] += a.size
            continue
        apart = numbers.ulps_apart(a, g)
        histogram += _binned(apart)
        if not chosen.any():
            continue
        positions = np.flatnonzero(chosen & (apart > (worst[0, -1] if worst.shape[1] == _WORST else -1)))
        worst = np.concatenate([worst, [apart[positions], start + positions]], axis=1)
        worst = worst[:, np.argsort(-worst[0], kind="stable")[:_WORST]]

    def element(ulps: float, position: int) -> Element:
        a, g = (x.flat[position] for x in (judged.actual, judged.against))
        plain = float if numbers.dtype_of(judged.actual).is_float else int
        index = index_of(position, judged.actual.shape)
        return Element(index, plain(a), plain(g), ulps, maker_of(judged.output, position))

    return histogram.tolist(), [element(float(ulps), int(position)) for ulps, position in worst.T]


def _binned(apart: Array) -> Array:
    """Most errors are small, so a few comparisons settle it sooner than a search for each element."""
    beyond = np.zeros(len(ULP_EDGES) + 1, np.int64)
    for number, edge in enumerate((*ULP_EDGES, np.finfo(np.float64).max)):
        beyond[number] = np.count_nonzero(apart > edge)
        if not beyond[number]:
            break
    return -np.diff(beyond, prepend=apart.size, append=0)
