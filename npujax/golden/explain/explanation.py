"""Says which elements of an output are wrong, where they lie, and which are the worst."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from npujax.golden import numbers, traced
from npujax.golden.case import Case, Output
from npujax.golden.explain import uncleared
from npujax.golden.explain.causes import Cause, is_far
from npujax.golden.explain.places import Place, filled_places, find_places, index_of, maker_of
from npujax.golden.numbers import Array
from npujax.golden.unwritten import never_written
from npujax.golden.verdicts import Verdict

ULP_EDGES = (0, 1, 2, 4, 8, 16, 32, 64, 256, 1024, 1 << 16)  # each bin holds what is at most its edge
_WORST = 10
_LOST = 1 / 16  # a value is *lost* if its relative error is above this
# An element's error is the kernel's own if the device differs from the golden by less than this share of the
# golden's own error.
_NEGLIGIBLE = 1 / 16


@dataclass(frozen=True, eq=False)
class Judged:
    """One output of the device, with its verdict."""

    number: int | None  # among the case's outputs; None for an intermediate value
    output: Output
    actual: Array
    against: Array  # the golden or the float64 reference
    verdict: Verdict
    notes: tuple[str, ...] = ()
    beside: Callable[[], Verdict] | None = None  # the verdict of `mixed`, shown beside the default one

    @cached_property
    def golden(self) -> Array:
        """The golden in the device's type."""
        golden = self.output.array
        dtype = numbers.dtype_of(self.actual)
        if golden.dtype == dtype.numpy:
            return golden
        narrow = numbers.map_chunks(lambda x: numbers.narrowed(x, dtype), golden, dtype=dtype.numpy)
        return narrow.reshape(golden.shape)

    @property
    def is_by_rounding(self) -> bool:
        """Whether each element was held to what rounding can explain, and not to a vendor's standard."""
        return self.beside is not None

    @cached_property
    def badly_wrong(self) -> Array:
        """A flat mask of the elements that are far off, even if the standard passes them.

        A small value that has become zero, say, still meets an absolute tolerance.
        """

        def is_badly_wrong(actual: Array, golden: Array, against: Array, outside: Array) -> Array:
            if self.verdict.errors.outside:
                outside = (outside & numbers.differ(actual, golden)) | is_far(actual, golden)
            return np.asarray(outside | (_is_lost(actual, golden) & _is_lost(actual, against)))

        return numbers.map_chunks(
            is_badly_wrong, self.actual, self.golden, self.against, self.verdict.outside
        )


def _is_lost(actual: Array, golden: Array) -> Array:
    """Return where a value has become zero, or is further off than rounding takes even a long sum."""
    if not numbers.dtype_of(actual).is_float:
        return np.zeros(actual.shape, bool)
    lost = numbers.distance(actual, golden) > _LOST * np.abs(numbers.wide(golden))
    if lost.any():
        lost &= (actual == 0) | (numbers.ulps_apart(actual, golden) > 2)
    return lost


def _cannot_tell(badly_wrong: Array, golden: Array, against: Array) -> Array:
    """Return where a lost value would not show, as the golden is zero or mere rounding noise."""
    return np.asarray(~badly_wrong & ((golden == 0) | _is_lost(golden, against)))


@dataclass(frozen=True, eq=False)
class Masks:
    """Flat masks over an output. `never_written` and `wrong` are disjoint parts of `differing`."""

    differing: Array
    never_written: Array
    wrong: Array


@dataclass(frozen=True)
class Element:
    index: list[int]
    actual: float | int
    golden: float | int
    ulps: float
    maker: str


@dataclass(frozen=True)
class Explanation:
    title: str
    masks: Masks = field(repr=False)
    differing: int  # how many elements differ from the golden in any bit
    wrong: int  # how many written elements miss the standard
    never_written: int
    inherent: int  # how many miss the standard only because the golden itself does
    places: Sequence[Place]
    never_written_places: Sequence[Place]
    hidden: Sequence[Place]  # the places that are full of badly wrong values, in an output that passes
    # Counts of elements: one for each of ULP_EDGES, one for larger errors, and one for a NaN or an infinity
    # on only one side.
    histogram: Sequence[int]
    worst: Sequence[Element]
    causes: Sequence[Cause] = ()
    tried: Sequence[str] = ()
    unexplained: int = 0  # how many of the differing elements no cause explains
    unexplained_wrong: int = 0
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, masks=None))  # type: ignore[arg-type]
        del fields["masks"]
        fields["causes"] = [dataclasses.asdict(cause) | {"share": cause.share} for cause in self.causes]
        return fields | {"histogram": {"at_most_ulps": ULP_EDGES, "counts": self.histogram}}


def located(judged: Judged, case: Case) -> Explanation:
    """Return the part of an explanation that needs no run: what is wrong, and where."""
    output = judged.output
    number = judged.number
    itemsize = judged.actual.itemsize
    # A cell that the kernel reads before it writes does not start as the prefill.
    has_prefill = number is None or uncleared.start_of(case, number) is None
    masks, inherent = _masks(judged, has_prefill)
    histogram, worst = _spread(judged, masks)
    return Explanation(
        title=output.name if number is None else traced.title_of(case, number),
        masks=masks,
        differing=int(np.count_nonzero(masks.differing)),
        wrong=int(np.count_nonzero(masks.wrong)),
        never_written=int(np.count_nonzero(masks.never_written)),
        inherent=inherent,
        places=find_places(masks.wrong, output, itemsize),
        never_written_places=find_places(masks.never_written, output, itemsize),
        hidden=_hidden_places(judged) if masks.differing.any() else [],
        histogram=histogram,
        worst=worst,
    )


def _masks(judged: Judged, has_prefill: bool) -> tuple[Masks, int]:
    """Return the masks, and the count of elements whose miss is the kernel's own."""
    verdict = judged.verdict
    differing = numbers.map_chunks(numbers.differ, judged.actual, judged.golden)
    inherent = 0
    if verdict.errors.outside:
        missed = _misses_of_the_device(judged, differing)
        inherent = int(np.count_nonzero(verdict.outside)) - int(np.count_nonzero(missed))
    elif verdict.passed:
        missed = np.zeros_like(differing)
    else:  # it fails by a mean alone
        missed = differing
    if has_prefill and missed.any():
        blank = never_written(judged.actual, judged.golden, missed)
        if blank.any():
            return Masks(differing, blank, missed ^ blank), inherent
    return Masks(differing, np.broadcast_to(False, missed.shape), missed), inherent


def _misses_of_the_device(judged: Judged, differing: Array) -> Array:
    """Return the elements that miss the standard, less those whose error is the golden's own."""
    missed = judged.verdict.outside & differing
    if judged.against is not judged.output.array:
        chunks = numbers.chunks(missed, judged.actual, judged.golden, judged.against)
        for _, (part, a, g, reference) in chunks:
            at = np.flatnonzero(part)
            own_error = numbers.distance(g[at], reference[at])
            is_inherent = numbers.distance(a[at], g[at]) < _NEGLIGIBLE * own_error
            part[at[is_inherent]] = False
    return missed


def _hidden_places(judged: Judged) -> list[Place]:
    """Return the places that are full of badly wrong values, though a vendor's standard passes them."""
    if not judged.verdict.passed or judged.is_by_rounding or not judged.badly_wrong.any():
        return []
    ignored = numbers.map_chunks(_cannot_tell, judged.badly_wrong, judged.golden, judged.against)
    return filled_places(judged.badly_wrong, ignored, judged.output, judged.actual.itemsize)


def _spread(judged: Judged, masks: Masks) -> tuple[list[int], list[Element]]:
    """Return the histogram of errors, and the worst elements. Those are wrong ones if any are wrong."""
    histogram = np.zeros(len(ULP_EDGES) + 2, np.int64)
    worst = np.zeros((2, 0))  # row 0 has errors in ULP, largest first, and row 1 their flat positions
    among = next((mask for mask in (masks.wrong, masks.never_written) if mask.any()), masks.differing)
    for start, (a, g, chosen) in numbers.chunks(judged.actual, judged.against, among):
        if a.dtype == g.dtype and np.array_equal(numbers.bits(a), numbers.bits(g)):
            histogram[0] += a.size
            continue
        apart = numbers.ulps_apart(a, g)
        histogram += _binned(apart)
        if not chosen.any():
            continue
        to_beat = worst[0, -1] if worst.shape[1] == _WORST else -1
        positions = np.flatnonzero(chosen & (apart > to_beat))
        worst = np.concatenate([worst, [apart[positions], start + positions]], axis=1)
        worst = worst[:, np.argsort(-worst[0], kind="stable")[:_WORST]]

    def element(ulps: float, position: int) -> Element:
        a, g = (x.flat[position] for x in (judged.actual, judged.against))
        plain = float if numbers.dtype_of(judged.actual).is_float else int
        index = index_of(position, judged.actual.shape)
        return Element(index, plain(a), plain(g), ulps, maker_of(judged.output, position))

    return histogram.tolist(), [element(float(ulps), int(position)) for ulps, position in worst.T]


def _binned(apart: Array) -> Array:
    """Return the histogram of errors in ULP. Most are small, so a few comparisons beat a search for each."""
    beyond = np.zeros(len(ULP_EDGES) + 1, np.int64)
    for number, edge in enumerate((*ULP_EDGES, np.finfo(np.float64).max)):
        beyond[number] = np.count_nonzero(apart > edge)
        if not beyond[number]:
            break
    return -np.diff(beyond, prepend=apart.size, append=0)
