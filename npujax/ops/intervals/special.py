"""The exact ranges of the norms, the remainder, and the gamma and Bessel functions, which turn round."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.accuracy import BESSEL_WAVES
from npujax.ops.intervals.values import Interval, hull
from npujax.ops.op import Function


def _of_magnitudes(function: Function, *operands: Interval) -> Interval:
    """Return the range of a function that is monotonic in the magnitudes of all its operands alike."""
    least = (jnp.clip(0.0, x.low, x.high) for x in operands)
    greatest = (jnp.maximum(-x.low, x.high) for x in operands)
    return hull(function(*least), function(*greatest))


def _remainder(function: Function, dividend: Interval, divisor: Interval) -> Interval:
    corners = hull(*(function(a, b) for a in dividend for b in divisor))
    quotients = hull(*(a / b for a in dividend for b in divisor))
    is_exact = dividend.is_point & divisor.is_point
    holds_zero = (divisor.low <= 0) & (divisor.high >= 0)
    wraps = ~is_exact & (holds_zero | (jnp.ceil(quotients.low - 0.5) <= jnp.floor(quotients.high - 0.5)))
    half = jnp.maximum(-divisor.low, divisor.high) / 2
    return Interval(jnp.where(wraps, -half, corners.low), jnp.where(wraps, half, corners.high))


def _dip(x: Interval) -> jax.Array:
    """Return how far lgamma may fall below its value at either end. It is convex between its poles."""
    left, right = map(lax.digamma, x)
    return jnp.where((left < 0) & (right > 0), jnp.maximum(-left, right) * (x.high - x.low), 0.0)


def _holds_a_pole(x: Interval) -> jax.Array:
    return ~x.is_point & (jnp.ceil(x.low) <= jnp.minimum(x.high, 0.0))


def _lgamma(function: Function, x: Interval) -> Interval:
    ends = hull(*map(function, x))
    return Interval(ends.low - _dip(x), ends.high).unbounded_where(_holds_a_pole(x))


def _gamma(function: Function, x: Interval) -> Interval:
    ends = [function(end) for end in x]
    return hull(*ends, *(end * jnp.exp(-_dip(x)) for end in ends)).unbounded_where(_holds_a_pole(x))


def _wave(function: Function, *operands: Interval) -> Interval:
    """Return the range of J or Y, whose order is exact. Past a turning point, their curvature is below 1."""
    *order, x = operands
    orders = [each.low for each in order]
    # Y has no values below zero, and falls without bound towards it.
    at_zero = jnp.where((x.low < 0) & (x.high > 0), 0.0, x.low)
    values = function(*(jnp.stack([each] * 3) for each in orders), jnp.stack([x.low, x.high, at_zero]))
    ends = hull(*values)
    bulge = 2 * x.radius**2
    return Interval(ends.low - bulge, jnp.minimum(ends.high + bulge, 1.0))


_EVEN = ("hypot", "rhypot", "norm3d", "rnorm3d", "norm4d", "rnorm4d", "cyl_bessel_i0")
# Each rule takes the function, and then its operands.
RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(_EVEN, _of_magnitudes),
    **dict.fromkeys(BESSEL_WAVES, _wave),
    "remainder": _remainder,
    "lgamma": _lgamma,
    "tgamma": _gamma,
}
