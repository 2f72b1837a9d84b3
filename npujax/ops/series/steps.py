"""The steps on float64 that the series share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import floats
from npujax.ops.dtypes import F64

# ln 2 in two parts, the first so short that its product with any exponent is exact.
LN2_HIGH = float.fromhex("0x1.62e42fefa0000p-1")
LN2_LOW = 1.6465949582897082e-12
WHOLES = 2.0**F64.fraction_bits  # added to this, a small whole number stands in the low bits

# Less a float's bits, these are the bits of its reciprocal to within 5.1%.
_RECIPROCAL_BITS = np.uint64(0x7FDE6238 << 32)


def polynomial(coefficients: Sequence[Any], x: jax.Array) -> jax.Array:
    """Evaluate a polynomial, lowest power first, by Estrin's scheme: few steps wait for each other."""
    if len(coefficients) == 1:
        return coefficients[0]
    pairs = [low + x * high for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    unpaired = coefficients[2 * len(pairs) :]
    return polynomial([*pairs, *unpaired], x * x)


def nearest_whole(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def clamped(x: jax.Array, limit: float) -> jax.Array:
    """Limit the magnitude of `x`. NaN stays."""
    x = jnp.where(x < -limit, -limit, x)
    return jnp.where(x > limit, limit, x)


def power_of_two(whole: jax.Array) -> jax.Array:
    biased = floats.to_bits(whole + (WHOLES + F64.bias))
    return floats.from_bits(biased << F64.fraction_bits, F64)


def reciprocal(x: jax.Array) -> jax.Array:
    """Return 1 / x for a positive x, by Newton's method, to about 34 bits."""
    estimate = floats.from_bits(_RECIPROCAL_BITS - floats.to_bits(x), F64)
    error = 1 - x * estimate
    for _ in range(3):
        estimate += estimate * error
        error *= error
    return estimate


def quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a / b for a positive b, to about an ULP."""
    inverse = reciprocal(b)
    estimate = a * inverse
    return estimate - (estimate * b - a) * inverse  # in this order, -0 keeps its sign
