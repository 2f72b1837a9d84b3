"""Says which values an element may take: those inside its bound or, with no bound, those near the golden.

Each test has a quick pass that picks out the positions worth a closer look, and an exact one for those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from npujax.golden import magnitudes, numbers
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Label
from npujax.golden.magnitudes import Magnitudes
from npujax.golden.numbers import Array

# A golden that misses its bound by at most this share of its value got there by rounding. One that is further
# off overflowed, or stalled: its running sum grew too large for the terms to change it.
_NEAR = 1 / 8


@dataclass(frozen=True, eq=False)
class Expected:
    """What is known of an output. The bound is costly, so it is computed only if some bit differs."""

    golden: Array  # in the device's order and precision, or wider
    label: Label | None = None
    bound: Callable[[], Bound | None] = lambda: None
    float64: Array | None = None  # the reference of a stored golden


def far_positions(actual: Array, golden: Array, relative: float) -> Iterator[Array]:
    """Yield the row-major positions whose error may exceed a share of their own golden."""
    is_float = numbers.dtype_of(actual).is_float
    working_type: type = np.float32 if max(actual.itemsize, golden.itemsize) <= 4 else np.float64
    for start, (a, g) in numbers.chunks(actual, golden):
        if is_float:
            with np.errstate(all="ignore"):
                a = numbers.converted(a, working_type)
                g = numbers.converted(g, working_type)
                # An infinite error must not pass for a share of an infinite golden.
                is_near = (np.abs(a - g) < relative * np.abs(g)) | (a == g)
        else:
            is_near = a == g
        if not is_near.all():
            yield start + np.flatnonzero(~is_near)


def are_within(values: Array, golden: Array, tolerance: Array | float) -> Array:
    """Return which values lie within `tolerance` of the golden.

    NaN and infinities must agree. A golden too large for the type counts as what it overflows to.
    """
    is_same = ~numbers.differ(values, numbers.narrowed(golden, numbers.dtype_of(values)))
    return is_same | (np.isfinite(numbers.wide(golden)) & (numbers.distance(values, golden) <= tolerance))


def are_near(positions: Array, values: Array, golden: Array, more: float = 0.0) -> Array:
    """Return which floats lie within the tolerance that the golden's own magnitudes give, plus `more`."""
    dtype = numbers.dtype_of(values)
    tolerance = Magnitudes(golden).tolerance(positions, dtype, magnitudes.relative_tolerance(dtype))
    return are_within(values, golden.reshape(-1)[positions], tolerance + more)


class Allowance:
    """The legal values of an output: those inside its bound, and its golden whatever the bound says."""

    def __init__(self, expected: Expected, bound: Bound) -> None:
        self._expected = expected
        self._bound = bound
        self._dtype = numbers.dtype_of(bound.low)
        self._golden = expected.golden.reshape(-1)

    def suspects(self, actual: Array) -> Iterator[Array]:
        """Yield, chunk by chunk, the flat positions that a quick test cannot place inside a finite bound."""
        is_narrow = self._dtype.is_float and self._dtype.bits < 32
        for start, parts in numbers.chunks(actual, self._bound.low, self._bound.high):
            values, low, high = (numbers.converted(x, np.float32) if is_narrow else x for x in parts)
            is_inside = (values >= low) & (values <= high)
            if self._dtype.is_float:
                is_inside &= low != -np.inf
            if not is_inside.all():
                yield start + np.flatnonzero(~is_inside)

    def allows(self, positions: Array, values: Array, slack: Array | float = 0.0) -> Array:
        """Return which `values` are legal at their flat `positions`, give or take `slack`."""
        if not self._dtype.is_float:
            return self._allows_integers(positions, values)
        values = numbers.wide(values)
        golden = numbers.wide(self._golden[positions])
        low, high = self._finite_ends(positions)
        with np.errstate(invalid="ignore"):
            is_inside = (values >= low - slack) & (values <= high + slack)
            allowed = is_inside | _are_like_golden(values, golden, low, high, slack)
            is_unbounded = self.is_unbounded(positions)
            if is_unbounded.any():
                relative = magnitudes.relative_tolerance(self._dtype)
                tolerance = Magnitudes(self._expected.golden).tolerance(positions, self._dtype, relative)
                allowed = np.where(is_unbounded, np.abs(values - golden) - tolerance <= 0, allowed)
        return allowed | ~numbers.differ(values, golden)

    def is_unbounded(self, positions: Array) -> Array:
        """Return where the bound would excuse anything, so that only nearness to the golden tells."""
        if not self._dtype.is_float:
            return np.zeros(positions.shape, bool)
        low, high = map(numbers.wide, self._ends(positions))
        is_finite = np.isfinite(numbers.wide(self._golden[positions]))
        return ((low == -np.inf) & (high == np.inf)) | (np.isnan(low) & np.isnan(high) & is_finite)

    def _ends(self, positions: Array) -> tuple[Array, Array]:
        return self._bound.low.reshape(-1)[positions], self._bound.high.reshape(-1)[positions]

    def _finite_ends(self, positions: Array) -> tuple[Array, Array]:
        """Return the ends of the bound in float64. An end that is NaN is replaced by the other end.

        A type with no infinity overflows to NaN.
        """
        low, high = map(numbers.wide, self._ends(positions))
        return np.where(np.isnan(low), high, low), np.where(np.isnan(high), low, high)

    def _allows_integers(self, positions: Array, values: Array) -> Array:
        low, high = self._ends(positions)
        allowed = ((values >= low) & (values <= high)) | (values == self._golden[positions])
        if self._bound.others.size:
            pairs = np.stack([positions, values.astype(np.int64)])
            allowed |= np.isin(_as_records(pairs), _as_records(self._bound.others))
        return allowed


def _are_like_golden(values: Array, golden: Array, low: Array, high: Array, slack: Array | float) -> Array:
    """Return which values are legal because they are like a golden that lies outside its own bound.

    The emulator's order of adding may lose more than the bound allows. Then a value is legal if it is no
    further from the golden than the bound is wide. So is a value between the golden and the bound, unless the
    golden overflowed or stalled.
    """
    gap = np.maximum(low - golden, golden - high)
    width = np.where((gap > 0) & np.isfinite(high - low), high - low, 0.0)
    is_near = np.abs(values - golden) - (width + slack) <= 0
    is_between = (values >= np.minimum(low, golden)) & (values <= np.maximum(high, golden))
    return is_near | (is_between & (gap - _NEAR * np.abs(golden) <= 0))


def _as_records(pairs: Array) -> Array:
    """Return each column of two integers as one item."""
    return np.ascontiguousarray(pairs.T, np.int64).view("V16").ravel()
