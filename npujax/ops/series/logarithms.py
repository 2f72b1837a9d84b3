"""log, log2, log10 and log1p."""

import math

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import F64
from npujax.ops.series import coefficients
from npujax.ops.series.steps import LN2_HIGH, LN2_LOW, WHOLES, polynomial, quotient


def normalised(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `whole` and `rest` such that x is 2**whole * (1 + rest), with 1 + rest from 0.707 to 1.415."""
    biased = floats.to_bits(x * math.sqrt(2)) >> F64.fraction_bits
    whole = floats.from_bits(biased | floats.to_bits(jnp.float64(WHOLES)), F64) - (WHOLES + F64.bias)
    significand = x * floats.from_bits((2 * F64.bias - biased) << F64.fraction_bits, F64)
    return whole, significand - 1


def _log_of_parts(whole: jax.Array, rest: jax.Array) -> jax.Array:
    # log(1 + rest) is 2 * atanh(ratio), arranged so that the large terms carry no rounding of the ratio.
    ratio = quotient(rest, 2 + rest)
    half_square = 0.5 * rest * rest
    tail = ratio * ratio * polynomial(coefficients.LOG, ratio * ratio)
    small = half_square - (ratio * (half_square + tail) + whole * LN2_LOW)
    return whole * LN2_HIGH + (rest - small)


def _with_special_values(x: jax.Array, logarithm: jax.Array) -> jax.Array:
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), logarithm, special)


def log(x: jax.Array) -> jax.Array:
    return _with_special_values(x, _log_of_parts(*normalised(x)))


def log2(x: jax.Array) -> jax.Array:
    return log(x) * (1 / math.log(2))


def log10(x: jax.Array) -> jax.Array:
    return log(x) * math.log10(math.e)


def log1p(x: jax.Array) -> jax.Array:
    whole, rest = normalised(1 + x)
    rest = jnp.where(whole == 0, x, rest)  # the sum may have been rounded
    return jnp.where(x == 0, x, _with_special_values(1 + x, _log_of_parts(whole, rest)))
