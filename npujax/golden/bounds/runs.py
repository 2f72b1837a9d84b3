"""Unites the runs of a program on intervals into one bound for each output.

One run is enough unless a *decision*, such as a comparison or a cast to an integer, may go either way. If x
lies in [2.999, 3.001], then `int(x)` is 2 or 3, and one run can follow only one of them. Further runs take
other outcomes. They sample the combinations and do not try all, so `_with_unseen` adds a margin.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from npujax.golden import numbers
from npujax.golden.bounds.bound import Bound, Ends, spanning
from npujax.golden.bounds.tightening import tightened
from npujax.golden.numbers import Array
from npujax.ops.intervals.choices import ENDS

# The budgets count the elements of input and output that all runs process, so a large case gets few runs.
# A run is *in vain* if it widens no bound. The search stops after enough of those in a row.
_ELEMENTS_IN_VAIN = 2**24
_ELEMENTS_IN_ALL = 2**27
_MOST_RUNS_IN_VAIN = 32
_MOST_RUNS = 256
_FEWEST_RUNS = 8
# Where many outcomes mix, the runs show about three standard deviations. This share of the range on each
# side makes it six, and adds nothing to a range of one step.
_UNSEEN = 0.49

# Takes the number of a run, and whether it is a sample run (see `tightening`). Gives None on a fault.
Run = Callable[[int, bool], Ends | None]


def bounds_of(
    run: Run, inputs: Sequence[Array], quantised: Callable[[], Sequence[bool]]
) -> list[Bound] | None:
    """Return a bound for each output, or None if the first run faults.

    `quantised` says which outputs are integers rounded from floats.
    """
    first = run(0, False)
    if first is None:
        return None
    bounds = first.bounds()
    if int(first.runs_needed) > 1:
        are_ranges = quantised() if first.selects else [True] * len(bounds)
        elements = max(sum(np.size(x) for x in (*inputs, *first.lows)), 1)
        bounds = _with_other_outcomes(bounds, run, int(first.runs_needed), elements, are_ranges)
    return tightened(bounds, lambda number: run(number, True))


def _with_other_outcomes(
    first: Sequence[Bound], run: Run, needed: int, elements: int, are_ranges: Sequence[bool]
) -> list[Bound]:
    """Widen the first run's bounds by runs with other outcomes, until those add nothing or the budget ends.

    `are_ranges` says for each output whether the integers between two outcomes are legal too.
    """
    patience = int(np.clip(_ELEMENTS_IN_VAIN // elements, 1, _MOST_RUNS_IN_VAIN))
    most = int(np.clip(_ELEMENTS_IN_ALL // elements, _FEWEST_RUNS, _MOST_RUNS))
    bounds = list(first)
    last_widened = [0] * len(bounds)  # for each bound, the number of the last run that widened it
    for number in range(1, most):
        ends = run(number, False)
        # A device with these outcomes would fault too. Stop here, since the fault may be an endless loop,
        # which is slow to detect.
        if ends is None:
            break
        for position, found in enumerate(ends.bounds()):
            wider = _with_outcome(bounds[position], found, are_ranges[position])
            if wider is not bounds[position]:
                bounds[position] = wider
                last_widened[position] = number
        is_certain = not any(last_widened) and number + 1 >= needed
        if is_certain or number - max(last_widened) >= patience:
            break
    pairs = zip(bounds, last_widened, strict=True)
    return [_with_unseen(bound) if number >= ENDS else bound for bound, number in pairs]


def _with_outcome(bound: Bound, found: Bound, is_range: bool) -> Bound:
    """Return a bound that also allows what a run found, which is `bound` itself if it already does."""
    if is_range or numbers.dtype_of(bound.low).is_float:
        return spanning(bound, found)
    positions = np.flatnonzero(found.low != bound.low)
    pairs = np.stack([positions, found.low.ravel()[positions].astype(np.int64)])
    others = np.unique(np.concatenate([bound.others, pairs], axis=1), axis=1)
    return bound if others.size == bound.others.size else Bound(bound.low, bound.high, others)


def _with_unseen(bound: Bound) -> Bound:
    """Return the bound widened for the outcomes that the runs are likely to have missed."""
    dtype = numbers.dtype_of(bound.low)
    if dtype.kind == "bool":
        return bound
    with np.errstate(all="ignore"):
        unseen = _UNSEEN * numbers.distance(bound.high, bound.low)
        unseen = np.where(np.isfinite(unseen), unseen, 0.0)
        if dtype.is_float:
            low = numbers.narrowed(numbers.wide(bound.low) - unseen, dtype)
            high = numbers.narrowed(numbers.wide(bound.high) + unseen, dtype)
        else:  # an end that wraps moves inwards, and `spanning` drops it
            low = bound.low - unseen.astype(dtype.numpy)
            high = bound.high + unseen.astype(dtype.numpy)
    return spanning(bound, Bound(np.asarray(low), np.asarray(high)))
