"""erf and tanh, as rational functions. Every coefficient is positive, so nothing cancels."""

from collections.abc import Sequence

import jax

from npujax.ops.series import coefficients
from npujax.ops.series.steps import clamped, polynomial, quotient

# From these on, the result rounds to 1 in float32.
_ERF_LIMIT = 3.9375
_TANH_LIMIT = 9.125


def _odd_rational(numerator: Sequence[float], divisor: Sequence[float], x: jax.Array) -> jax.Array:
    square = x * x
    dividend = x * numerator[0] + x * square * polynomial(numerator[1:], square)
    return quotient(dividend, polynomial(divisor, square))


def erf(x: jax.Array) -> jax.Array:
    return _odd_rational(coefficients.ERF, coefficients.ERF_DIVISOR, clamped(x, _ERF_LIMIT))


def tanh(x: jax.Array) -> jax.Array:
    return _odd_rational(coefficients.TANH, coefficients.TANH_DIVISOR, clamped(x, _TANH_LIMIT))
