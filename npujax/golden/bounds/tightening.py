"""Tightens bounds that long chains of ops have inflated, by sampling what a faultless device could give.

Intervals forget that errors cancel, so a loop or a few layers of a network widen them until they excuse real
faults. A *sample run* keeps one value for each float instead, as far off as each op allows. The spread of a
few such runs, with a margin, replaces the interval where it is narrower. That is a statistical estimate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npujax.golden import magnitudes, numbers
from npujax.golden.bounds.bound import Bound, Ends, spanning
from npujax.golden.numbers import Array
from npujax.ops.intervals.choices import COHERENT_SAMPLES

_SCATTERED_SAMPLES = 8
_INFLATED_SHARE = 1 / 8  # a bound is inflated if more than this share of its elements are too wide
# A float's interval is too wide beyond this many times `magnitudes.relative_tolerance`, for types below 32
# bits and for wider types. One long sum in float32 rightly comes to more than twice that tolerance.
_INFLATED_NARROW = 2
_INFLATED_WIDE = 3
_INFLATED_INTEGERS = 4  # a range of integers is too wide beyond this, which no single tie explains
_LEAST_ULPS = 2  # no bound is tightened to less, since the samples are rounded to the output's type
_OF_THE_ROW = 4  # caps an element's estimated scatter at this many times its row's largest
_CHUNK = 1 << 18  # elements at a time


def tightened(bounds: Sequence[Bound], sample: Callable[[int], Ends | None]) -> list[Bound]:
    """Return the bounds, with the inflated ones tightened.

    `sample` takes the number of a sample run, and gives None if that faults. In a *coherent* sample an op
    errs to one side in all its elements. In a *scattered* one each element errs in its own way.
    """
    are_inflated = list(map(_is_inflated, bounds))
    if not any(are_inflated):
        return list(bounds)
    coherent = _spanned(map(sample, range(COHERENT_SAMPLES)))
    scattered = _spanned(map(sample, range(COHERENT_SAMPLES, COHERENT_SAMPLES + _SCATTERED_SAMPLES)))
    if coherent is None or scattered is None:
        return list(bounds)
    return [
        _tightened(bound, *samples) if is_inflated else bound
        for bound, is_inflated, *samples in zip(bounds, are_inflated, coherent, scattered, strict=True)
    ]


def _is_inflated(bound: Bound) -> bool:
    """Whether many of the bound's intervals are much wider than the tolerance used when there is no bound."""
    dtype = numbers.dtype_of(bound.low)
    positions = magnitudes.sample_positions(bound.low.size)
    low, high = (numbers.wide(end.reshape(-1)[positions]) for end in (bound.low, bound.high))
    with np.errstate(invalid="ignore"):
        if dtype.is_float:
            sizes = np.minimum(np.abs(low), np.abs(high))
            tolerances = _INFLATED_WIDE if dtype.bits >= 32 else _INFLATED_NARROW
            relative = tolerances * magnitudes.relative_tolerance(dtype)
            allowed = relative * np.maximum(sizes, magnitudes.typical_size(sizes))
            is_wide = (high - low > allowed) | ((low < high) & np.isinf(allowed))
        else:
            is_wide = (high - low > _INFLATED_INTEGERS) & (np.maximum(-low, high) < 2**53)
    return int(np.count_nonzero(is_wide)) > _INFLATED_SHARE * positions.size


def _spanned(runs: Iterable[Ends | None]) -> list[Bound] | None:
    """Return for each output the range of its values over these runs, or None if one faults."""
    spans: list[Bound] = []
    for ends in runs:
        if ends is None:
            return None
        spans = list(map(spanning, spans, ends.bounds())) if spans else ends.bounds()
    return spans


def _tightened(bound: Bound, coherent: Bound, scattered: Bound) -> Bound:
    width = magnitudes.row_length(bound.low.shape)
    ends = [end.reshape(-1, width) for each in (bound, coherent, scattered) for end in (each.low, each.high)]
    step = max(_CHUNK // width, 1)
    chunks = [slice(start, start + step) for start in range(0, len(ends[0]), step)]
    shares = np.concatenate([_shares([end[rows] for end in ends]) for rows in chunks])
    # A whole row may depend on one sum, whose samples all fell to one side by chance. So no row gets less
    # scatter than the median row.
    shares = np.maximum(shares, np.median(shares, axis=0))
    # The range of a few samples shows about two standard deviations, and less where a row has few elements.
    margin = 2 + 8 / width**0.75
    low = ends[0].copy()
    high = ends[1].copy()
    for rows in chunks:
        low[rows], high[rows] = _narrowed([end[rows] for end in ends], shares[rows], margin)
    return Bound(low.reshape(bound.low.shape), high.reshape(bound.high.shape), bound.others)


def _largest_in_row(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0.0).max(1, keepdims=True)


def _shares(ends: Sequence[Array]) -> Array:
    """Return two columns: each row's largest scatter as a share of its interval, and of its largest value.

    An element's *scatter* is the range of its scattered samples. `ends` has six matrices: the low and high
    ends of the bound, of the coherent samples, and of the scattered samples.
    """
    low, high, _, _, scattered_low, scattered_high = map(numbers.wide, ends)
    with np.errstate(all="ignore"):
        of_interval = _largest_in_row((scattered_high - scattered_low) / (high - low))
        of_value = _largest_in_row(scattered_high - scattered_low) / _largest_in_row(
            (scattered_low + scattered_high) / 2
        )
    return np.concatenate([of_interval, np.where(np.isfinite(of_value), of_value, 0.0)], axis=1)


def _narrowed(ends: Sequence[Array], shares: Array, margin: float) -> tuple[Array, Array]:
    """Return the new low and high ends of some rows. `ends` is as for `_shares`, and `shares` its result."""
    dtype = numbers.dtype_of(ends[0])
    low, high, coherent_low, coherent_high, scattered_low, scattered_high = map(numbers.wide, ends)
    of_interval, of_value = np.split(shares, 2, axis=1)
    with np.errstate(all="ignore"):
        middle = (scattered_low + scattered_high) / 2
        scatter = np.fmin(of_interval * (high - low), _OF_THE_ROW * of_value * _largest_in_row(middle))
        radius = margin * np.maximum(scatter, scattered_high - scattered_low) / 2
        radius = np.maximum(radius, _LEAST_ULPS * numbers.ulp(middle, dtype))
        new_low = np.minimum(coherent_low, middle) - radius
        new_high = np.maximum(coherent_high, middle) + radius
        # A NaN among the samples compares false, and leaves its bound as it was.
        return (
            np.where(new_low > low, numbers.narrowed(new_low, dtype), ends[0]),
            np.where(new_high < high, numbers.narrowed(new_high, dtype), ends[1]),
        )
