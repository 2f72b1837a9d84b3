"""Measures an output against a golden in one pass, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.golden.standards import GUARD


@dataclass(frozen=True)
class ElementRule:
    """Says which elements miss a standard.

    `outside` decides. `atol` and `rtol` are only a quick filter: an error below `atol + rtol * |golden|` must
    be one that `outside` would accept, since it is never asked about those.
    """

    atol: float
    rtol: float
    outside: Callable[[Array, Array], Array]  # takes |actual - golden| and |golden|, finite float64s


# This rule accepts every finite error, for callers that want only the figures.
ANYTHING = ElementRule(math.inf, 0, lambda apart, size: apart > math.inf)


@dataclass(frozen=True)
class Errors:
    """The largest and mean errors are over the pairs in which both values are finite."""

    count: int
    outside: int  # elements that miss the rule, the nonfinite ones included
    nonfinite: int  # how many elements are NaN or infinite on one side, and something else on the other
    max_error: float
    worst: int  # the row-major position of that error
    mere: float  # the mean relative error
    mare: float  # the largest relative error
    rmse: float  # the root mean square error


def measure(
    actual: Array,
    golden: Array,
    rule: ElementRule,
    *,
    second: Array | None = None,
    least: float = 0.0,
    mask: Array | None = None,
) -> Errors:
    """Return the errors of `actual`, and mark the elements that miss the rule in the flat `mask`.

    Goldens below `least` stay out of the figures. A NaN or infinity that `second` shares is right.
    """
    is_single = all(x.itemsize <= 4 and numbers.dtype_of(x).is_float for x in (actual, golden))
    scratch = np.empty((3, min(actual.size, numbers.CHUNK)), np.float32 if is_single else np.float64)
    outside = nonfinite = counted = worst = 0
    max_error = mare = relative_sum = square_sum = 0.0
    second = golden if second is None else second
    with np.errstate(all="ignore"):
        for start, (a, g, other) in numbers.chunks(actual, golden, second):
            error, size, spare = scratch[:, : a.size]  # |a - g|, |g|, and a temporary
            expected = numbers.converted(g, size.dtype)
            np.abs(expected, out=size)
            if a.dtype.kind in "iu":
                error[:] = numbers.distance(a, g)
            else:
                np.subtract(numbers.converted(a, size.dtype), expected, out=error)
                np.abs(error, out=error)
            top = int(error.argmax())
            wrong = np.zeros(0, np.intp)
            left_out = None
            if not error[top] < 1e15:  # NaN, or so large that float32 could not square it
                error = numbers.distance(a, g)
                size = np.abs(numbers.wide(g))
                spare = np.empty(a.size)
                left_out = ~(np.isfinite(numbers.wide(a)) & np.isfinite(size))
                wrong = np.flatnonzero(left_out & _unlike(a, g) & _unlike(a, other))
                nonfinite += wrong.size
                error[left_out] = 0
                size[left_out] = 0
                top = int(error.argmax())
            # Pick out the elements near the limit with a margin, then judge those in float64.
            if error[top] * 1.001 > rule.atol:
                np.multiply(size, rule.rtol * 0.999, out=spare)
                near = np.flatnonzero(error > np.add(spare, rule.atol * 0.999, out=spare))
                if near.size:
                    missed = rule.outside(numbers.distance(a[near], g[near]), numbers.wide(size[near]))
                    wrong = np.concatenate([wrong, near[missed]])
            outside += wrong.size
            if mask is not None:
                mask[start + wrong] = True
            if least:
                left_out = size < least
                error[left_out] = 0
                top = int(error.argmax())
            counted += a.size - (0 if left_out is None else int(np.count_nonzero(left_out)))
            if not error[top]:
                continue
            found = float(numbers.distance(a[top : top + 1], g[top : top + 1])[0])
            if found > max_error:
                max_error = found
                worst = start + top
            relative = np.divide(error, np.add(size, GUARD, out=spare), out=spare)
            mare = max(mare, float(relative.max()))
            relative_sum += float(relative.sum())
            small = error if found > 1e-15 else numbers.wide(error)  # float32 squares would underflow
            square_sum += float(np.einsum("i,i", small, small))
    mere = relative_sum / max(counted, 1)
    rmse = math.sqrt(square_sum / max(counted, 1))
    return Errors(actual.size, outside, nonfinite, max_error, worst, mere, mare, rmse)


def _unlike(a: Array, g: Array) -> Array:
    """Return where the bits differ. A golden too large for the type counts as what it overflows to."""
    return numbers.differ(a, numbers.narrowed(g, numbers.dtype_of(a)))
