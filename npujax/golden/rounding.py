"""The default verdict: every element must lie within what rounding can explain for that element."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import numpy as np

from npujax.golden import magnitudes, numbers
from npujax.golden.allowances import Allowance, Expected, are_near, are_within, far_positions
from npujax.golden.errors import ANYTHING, measure
from npujax.golden.magnitudes import Magnitudes
from npujax.golden.numbers import Array
from npujax.golden.standards import ROUNDING
from npujax.golden.verdicts import Check, Verdict, check_pair

_MOST_TIES = 1 / 20  # the largest share of a quantised output that may plausibly lie at rounding ties
_OWN_ERRORS = 8  # with no bound, a device may be off by this many times the golden's RMS error
# Another implementation has errors of its own: so many ULP of the output's type, by its width in bits.
_ULPS_OF_ANOTHER = {8: 1, 16: 2, 32: 16, 64: 16}

_NO_TIES_KNOWN = (
    "they are one off, and only the kernel can tell whether the floats behind them lie at a tie: "
    "give --kernel, or program="
)
_NO_CASTS_KNOWN = (
    "they are as far off as the golden is from float64, and only the kernel can tell whether that is legal: "
    "give --kernel, or program="
)
_NO_BOUND = "rounding has no finite bound for them, as after a division by a sum that cancels"


def by_rounding(actual: Array, expected: Expected) -> Verdict:
    """Return the default verdict on an output: by its bound if there is one, or else by its magnitudes."""
    golden = expected.golden
    check_pair(actual, golden)
    if not _differ_anywhere(actual, golden):
        return verdict_of(actual, golden, np.zeros(actual.size, bool))
    allowance = _allowance(actual, expected)
    if allowance is not None:
        outside = _refused(actual, allowance.suspects(actual), allowance.allows)
        is_undecided = outside.any() and all(
            allowance.is_unbounded(start + np.flatnonzero(part)).all()
            for start, (part,) in numbers.chunks(outside)
        )
        return verdict_of(actual, golden, outside, undecided=_NO_BOUND if is_undecided else None)
    dtype = numbers.dtype_of(actual)
    if not dtype.is_float or (expected.label and expected.label.moved):
        return _without_rounding(actual, expected)
    return _by_magnitudes(actual, expected)


def against_another(actual: Array, another: Array, expected: Expected) -> Verdict:
    """Judge an output when the user's golden, `another`, comes from another implementation of the program.

    `expected` describes the emulator's result. Where `another` lies within the emulator's bound, the output
    must lie within it too. Elsewhere the output must be near `another`.
    """
    check_pair(actual, another)
    dtype = numbers.dtype_of(actual)
    own = by_rounding(actual, expected)
    relative = _ULPS_OF_ANOTHER[dtype.bits] * 2.0**-dtype.fraction_bits if dtype.is_float else 0.0

    def allows(positions: Array, values: Array) -> Array:
        theirs = another.reshape(-1)[positions]
        slack = Magnitudes(another).tolerance(positions, dtype, relative) if dtype.is_float else 0.0
        is_near = are_within(values, theirs, slack)
        is_legal = ~own.outside[positions]
        if (is_near & is_legal).all():
            return is_near
        allowance = _allowance(actual, expected)
        if allowance is not None:
            return np.where(allowance.allows(positions, theirs, slack), is_legal, is_near)
        return are_near(positions, values, another) if dtype.is_float else is_near

    not_legal = (start + np.flatnonzero(part) for start, (part,) in numbers.chunks(own.outside))
    outside = _refused(actual, itertools.chain(far_positions(actual, another, relative), not_legal), allows)
    is_undecided = outside.any() and not (outside & ~own.outside).any()
    return verdict_of(actual, another, outside, undecided=own.undecided if is_undecided else None)


def verdict_of(actual: Array, golden: Array, outside: Array, *, undecided: str | None = None) -> Verdict:
    """Return the verdict for a flat mask of the elements that do not pass."""
    count = int(np.count_nonzero(outside))
    errors = dataclasses.replace(measure(actual, golden, ANYTHING), outside=count)
    check = Check("elements not decided" if undecided else "elements that rounding cannot explain", count, 0)
    return Verdict(ROUNDING, {}, errors, (check,), lambda mask: np.copyto(mask, outside), undecided)


def _allowance(actual: Array, expected: Expected) -> Allowance | None:
    """Return None if there is no bound for the output's type, as for a sweep's outputs in float64 mode."""
    bound = expected.bound()
    return Allowance(expected, bound) if bound is not None and bound.low.dtype == actual.dtype else None


def _differ_anywhere(actual: Array, golden: Array) -> bool:
    for _, (values, expected) in numbers.chunks(actual, golden):
        expected = numbers.narrowed(expected, numbers.dtype_of(actual))
        are_same_bits = np.array_equal(numbers.bits(values), numbers.bits(expected))
        if not are_same_bits and numbers.differ(values, expected).any():
            return True
    return False


def _refused(actual: Array, suspects: Iterable[Array], allows: Callable[[Array, Array], Array]) -> Array:
    """Return a flat mask of the suspect positions whose values are not allowed."""
    flat = actual.reshape(-1)
    outside = np.zeros(actual.size, bool)
    for positions in suspects:
        if positions.size:
            outside[positions] = ~allows(positions, flat[positions])
    return outside


def _by_magnitudes(actual: Array, expected: Expected) -> Verdict:
    """Judge floats that have no bound, by a tolerance that follows from the golden's magnitudes."""
    golden = expected.golden
    dtype = numbers.dtype_of(actual)
    relative = magnitudes.relative_tolerance(dtype)

    def refused(more: float) -> Array:
        suspects = far_positions(actual, golden, relative)
        return _refused(actual, suspects, lambda positions, values: are_near(positions, values, golden, more))

    outside = refused(0.0)
    undecided = None
    if dtype.bits == 8:
        # One step is an eighth of the value here. Ties explain it in a few elements, but not in many.
        steps = _unequal(actual, golden)
        if np.count_nonzero(steps) > max(_MOST_TIES * actual.size, 1):
            outside = steps
    elif outside.any() and expected.float64 is not None:
        # A kernel that adds in 16 bits has errors of its own, and another order has as large ones.
        beyond_own_errors = refused(_OWN_ERRORS * _own_error(golden, expected.float64))
        if dtype.bits == 16:
            outside = beyond_own_errors
        elif not beyond_own_errors.any():  # a device that wrongly skips a cast looks the same
            undecided = _NO_CASTS_KNOWN
    verdict = verdict_of(actual, golden, outside, undecided=undecided)
    return dataclasses.replace(verdict, thresholds={"rtol": relative})


def _own_error(golden: Array, float64: Array) -> float:
    """Return the root mean square of the golden's error, over a sample of its finite elements."""
    sample = magnitudes.sample_positions(golden.size)
    errors = numbers.distance(golden.reshape(-1)[sample], float64.reshape(-1)[sample])
    return float(np.sqrt(np.mean(np.where(np.isfinite(errors), errors, 0.0) ** 2)))


def _unequal(actual: Array, golden: Array) -> Array:
    """Return a flat mask of the elements that have another value than the golden. The two zeros are equal."""
    flat = golden.reshape(-1)
    suspects = far_positions(actual, golden, 0.0)
    return _refused(actual, suspects, lambda positions, values: are_within(values, flat[positions], 0.0))


def _without_rounding(actual: Array, expected: Expected) -> Verdict:
    """Judge integers or moved floats. They must equal the golden, though a quantiser's may lie at ties."""
    golden = expected.golden.reshape(-1)
    outside = _unequal(actual, golden)
    is_quantised = expected.label is not None and expected.label.quantised
    are_few = 0 < np.count_nonzero(outside) <= max(_MOST_TIES * actual.size, 1)
    if is_quantised and are_few and numbers.distance(actual.reshape(-1)[outside], golden[outside]).max() <= 1:
        return verdict_of(actual, expected.golden, outside, undecided=_NO_TIES_KNOWN)
    return verdict_of(actual, expected.golden, outside)
