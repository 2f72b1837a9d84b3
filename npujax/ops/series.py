"""Library functions as float64 polynomials, for operands of float32 or less.

They vectorise, and need no care for arguments or results beyond float32's range. XLA's own are slower.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import floats
from npujax.ops.dtypes import F64

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH = float.fromhex("0x1.62e42fefa0000p-1")
_LN2_LOW = 1.6465949582897082e-12
_WHOLES = 2.0**F64.fraction_bits  # added to this, a small whole number stands in the low bits


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Evaluate a polynomial, lowest power first. Even and odd powers form two chains, which overlap."""

    def horner(terms: Sequence[float]) -> jax.Array | float:
        return terms[0] + square * horner(terms[1:]) if len(terms) > 1 else terms[0]

    square = x * x
    return horner(coefficients[::2]) + x * horner(coefficients[1::2])


def _power_of_two(whole: jax.Array) -> jax.Array:
    biased = floats.to_bits(whole + (_WHOLES + F64.bias))
    return floats.from_bits(biased << F64.fraction_bits, F64)


def _reciprocal(x: jax.Array) -> jax.Array:
    """Return 1 / x for x from 1.7 to 2.42, by Newton's method. XLA would keep a quotient in memory."""
    estimate = 0.986 - 0.239 * x
    for _ in range(4):
        estimate += estimate * (1 - x * estimate)
    return estimate


def exp(x: jax.Array) -> jax.Array:
    x = jnp.where(x < -200, -200, jnp.where(x > 200, 200, x))
    whole = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    tail = _polynomial([1 / math.factorial(n) for n in range(2, 14)], rest)
    power = _power_of_two(whole)
    return power + power * (rest + rest * rest * tail)


def log(x: jax.Array) -> jax.Array:
    # x is 2**whole * (1 + rest), with 1 + rest within a factor of the root of two from one.
    biased = floats.to_bits(x * math.sqrt(2)) >> F64.fraction_bits
    whole = floats.from_bits(biased | floats.to_bits(jnp.float64(_WHOLES)), F64) - (_WHOLES + F64.bias)
    rest = x * floats.from_bits((2 * F64.bias - biased) << F64.fraction_bits, F64) - 1
    # log(1 + rest) is 2 * atanh(ratio), arranged so that the large terms carry no rounding of the ratio.
    ratio = rest * _reciprocal(2 + rest)
    half_square = 0.5 * rest * rest
    tail = ratio * ratio * _polynomial([2 / n for n in range(3, 23, 2)], ratio * ratio)
    small = half_square - (ratio * (half_square + tail) + whole * _LN2_LOW)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), whole * _LN2_HIGH + (rest - small), special)
