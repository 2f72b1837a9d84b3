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


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Lowest power first. Even and odd powers form two chains, which the CPU runs side by side."""

    def horner(terms: Sequence[float]) -> jax.Array | float:
        return terms[0] + square * horner(terms[1:]) if len(terms) > 1 else terms[0]

    square = x * x
    return horner(coefficients[::2]) + x * horner(coefficients[1::2])


def _power_of_two(whole: jax.Array) -> jax.Array:
    """In this sum the exponent lands in the low bits, which spares a conversion to an integer."""
    biased = floats.to_bits(whole + (2.0**F64.fraction_bits + F64.bias))
    return floats.from_bits(biased << F64.fraction_bits, F64)


def _reduced(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two p and a small s, for which exp(x) is p * (1 + s)."""
    x = jnp.where(x < -200, -200, jnp.where(x > 200, 200, x))
    whole = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    tail = _polynomial([1 / math.factorial(n) for n in range(2, 14)], rest)
    return _power_of_two(whole), rest + rest * rest * tail


def exp(x: jax.Array) -> jax.Array:
    power, small = _reduced(x)
    return power + power * small
