"""Bounds on pow, as exp2(y * log2(x)) with the leading terms kept exact."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops import floats
from npujax.ops.dtypes import F64
from npujax.ops.series import coefficients
from npujax.ops.series.exponentials import LIMIT
from npujax.ops.series.logarithms import normalised
from npujax.ops.series.steps import nearest_whole, polynomial, power_of_two, quotient, reciprocal

# A "high" part has at most this many bits. The product of two such is exact, whether or not it is fused.
_HIGH_BITS = 26
_HIGH_MASK = np.uint64(2**64 - 2 ** (F64.fraction_bits + 1 - _HIGH_BITS))
_LN2_HIGH = float.fromhex("0x1.62e43p-1")
_LN2_LOW = -1.904654299957768e-09
_TWO_OVER_LN2_HIGH = float.fromhex("0x1.715476p+1")
_TWO_OVER_LN2_LOW = 3.851925982253235e-08
_HUGE = 2.0**200  # stands for an infinite logarithm, but gives zero with a zero exponent

# The first two are relative to their terms, and allow for every rounding in them.
_LOG_TAIL_ERROR = 2.0**-49
_EXP_TAIL_ERROR = 2.0**-50
_LIBRARY_ERROR = 2.0**-56  # of the C library's result, before it is rounded to float64


def _log2(size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return a whole number, a high part and a tail of at most 1% of that, whose sum is the logarithm."""
    is_infinite = size == jnp.inf
    whole, rest = normalised(jnp.where(is_infinite, 1.0, size))
    whole = jnp.where(size == 0, -_HUGE, jnp.where(is_infinite, _HUGE, whole))
    # The series starts with rest / (2 + rest), times 2 / ln 2.
    divisor = 2 + rest
    estimate = rest * (2 / math.log(2)) * reciprocal(divisor)
    high = floats.from_bits(floats.to_bits(estimate) & _HIGH_MASK, F64)
    low = quotient(rest * _TWO_OVER_LN2_HIGH - high * divisor + rest * _TWO_OVER_LN2_LOW, divisor)
    first = high + low
    square = first * first
    return whole, high, low + first * square * polynomial(coefficients.LOG2, square)


def _bounds_of_magnitude(size: jax.Array, y: jax.Array) -> list[jax.Array]:
    whole_term, high_term, log_tail = (y * part for part in _log2(size))
    exponent = whole_term + high_term + log_tail
    whole = nearest_whole(exponent)
    high = nearest_whole((exponent - whole) * 2.0**_HIGH_BITS) * 2.0**-_HIGH_BITS
    low = whole_term - whole - high + high_term + log_tail
    rest = high + low
    leading = 1 + high * _LN2_HIGH
    exp_tail = high * _LN2_LOW + low * math.log(2) + rest * rest * polynomial(coefficients.EXP2, rest)
    error = jnp.abs(log_tail) * _LOG_TAIL_ERROR + jnp.abs(exp_tail) * _EXP_TAIL_ERROR + _LIBRARY_ERROR
    is_beyond = jnp.abs(exponent) > LIMIT
    beyond = jnp.where(exponent > 0, jnp.inf, 0.0)
    bounds = [(leading + tail) * power_of_two(whole) for tail in (exp_tail - error, exp_tail + error)]
    return [jnp.where(is_beyond, beyond, bound) for bound in bounds]


def pow_bounds(x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Return two numbers between which the C library's `pow` lies, as far as a float32 can tell, or NaNs.

    They are mostly the same float64, and round to different float32 numbers about once in 10**9.
    """
    is_whole = nearest_whole(y) == y
    is_odd = is_whole & (nearest_whole(y * 0.5) * 2 != y)
    sign = jnp.where((x < 0) & ~is_whole, jnp.nan, jnp.where(jnp.signbit(x) & is_odd, -1.0, 1.0))
    return [with_small_powers(x, y, sign * bound) for bound in _bounds_of_magnitude(jnp.abs(x), y)]


def with_small_powers(x: jax.Array, y: jax.Array, power: jax.Array) -> jax.Array:
    """Return `power`, or a product with one rounding where the exponent is 2, 3 or 4.

    If the exponent is such a constant, LLVM drops all the work that went into `power`.
    """
    square = x * x
    for exponent, product in ((2, square), (3, square * x), (4, square * square)):
        power = jnp.where(y == exponent, product, power)
    return power
