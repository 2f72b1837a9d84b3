"""exp and exp2."""

import math

import jax

from npujax.ops.series import coefficients
from npujax.ops.series.steps import LN2_HIGH, LN2_LOW, clamped, nearest_whole, polynomial, power_of_two

LIMIT = 200  # beyond this exponent, in either base, a float32 is zero or infinite


def exp(x: jax.Array) -> jax.Array:
    x = clamped(x, LIMIT)
    whole = nearest_whole(x * (1 / math.log(2)))
    rest = x - whole * LN2_HIGH - whole * LN2_LOW
    power = power_of_two(whole)
    return power + power * (rest + rest * rest * polynomial(coefficients.EXP, rest))


def exp2(x: jax.Array) -> jax.Array:
    x = clamped(x, LIMIT)
    whole = nearest_whole(x)
    rest = x - whole
    power = power_of_two(whole)
    return power + power * (rest * math.log(2) + rest * rest * polynomial(coefficients.EXP2, rest))
