"""Measures an output against a golden in one pass, a piece at a time."""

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
    """Which elements miss a standard. Errors well below atol + rtol * |g| never reach `outside`."""

    atol: float
    rtol: float
    outside: Callable[[Array, Array], Array]  # given |a - g| and |g| of finite pairs, in float64


ANYTHING = ElementRule(math.inf, 0, lambda apart, size: apart > math.inf)


@dataclass(frozen=True)
class Errors:
    """The largest and mean errors are over the pairs in which both values are finite."""

    count: int
    outside: int  # elements that miss the rule, with the next
    nonfinite: int  # NaNs and infinities that the other side lacks
    max_error: float
    worst: int  # the row-major position of that error
    mere: float
    mare: float
    rmse: float


def measure(
    actual: Array,
    golden: Array,
    rule: ElementRule,
    *,
    second: Array | None = None,
    least: float = 0.0,
    mask: Array | None = None,
) -> Errors:
    """Goldens below `least` stay out of the figures. A NaN or infinity that `second` shares is right.

    The elements that miss the rule are marked in `mask`, which is flat.
    """
    is_single = all(x.itemsize <= 4 and numbers.dtype_of(x).is_float for x in (actual, golden))
    scratch = np.empty((3, min(actual.size, numbers.CHUNK)), np.float32 if is_single else np.float64)
    outside = nonfinite = counted = worst = 0
    max_error = mare = relative_sum = square_sum = 0.0
    with np.errstate(all="ignore"):
        for start, (a, g, other) in numbers.chunks(actual, golden, golden if second is None else second):
            error, size, spare = scratch[:, : a.size]
            expected = numbers.converted(g, size.dtype)
            np.abs(expected, out=size)
            if a.dtype.kind in "iu":
                error[:] = numbers.distance(a, g)
            else:
                np.subtract(numbers.converted(a, size.dtype), expected, out=error)
                np.abs(error, out=error)
            top, wrong, left_out = int(error.argmax()), _NOWHERE, None
            if not error[top] < 1e15:  # NaN, or so large that float32 could not square it
                error, size, spare = numbers.distance(a, g), np.abs(numbers.wide(g)), np.empty(a.size)
                left_out = ~(np.isfinite(numbers.wide(a)) & np.isfinite(size))
                wrong = np.flatnonzero(left_out & _unlike(a, g) & _unlike(a, other))
                error[left_out], size[left_out], nonfinite = 0, 0, nonfinite + wrong.size
                top = int(error.argmax())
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
            if (found := float(numbers.distance(a[top : top + 1], g[top : top + 1])[0])) > max_error:
                max_error, worst = found, start + top
            relative = np.divide(error, np.add(size, GUARD, out=spare), out=spare)
            mare, relative_sum = max(mare, float(relative.max())), relative_sum + float(relative.sum())
            small = error if found > 1e-15 else numbers.wide(error)  # float32 squares would underflow
            square_sum += float(np.einsum("i,i", small, small))
    mere, rmse = relative_sum / max(counted, 1), math.sqrt(square_sum / max(counted, 1))
    return Errors(actual.size, outside, nonfinite, max_error, worst, mere, mare, rmse)


_NOWHERE = np.zeros(0, np.intp)


def _unlike(a: Array, g: Array) -> Array:
    """A golden too large for the output's type counts as what it overflows to."""
    return numbers.differ(a, numbers.narrowed(g, numbers.dtype_of(a)))
