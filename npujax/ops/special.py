"""Norms, and the error, normal and gamma functions. Like `library`, they are evaluated in float64."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri

from npujax.ops.op import Op, in_float64

_ROOT_2 = math.sqrt(2)
_ERFC_UNDERFLOWS = 25.0  # a little before erfc leaves float64's range


def _norm(*components: jax.Array) -> jax.Array:
    """Return the Euclidean length. An infinite component beats a NaN."""
    return functools.reduce(jnp.hypot, components)


def _positive_difference(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(a <= b, 0.0, a - b)


def _remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return `a` less the nearest multiple of `b`, which is the even one in a tie. Each step is exact."""
    period = jnp.abs(b)
    rest = lax.rem(jnp.abs(a), 2 * period)
    once_less = rest - period
    nearest = jnp.where(2 * once_less >= period, once_less - period, once_less)
    rest = jnp.where(2 * rest > period, nearest, rest)
    return jnp.where(jnp.signbit(a), -rest, rest)


def _erfcx(x: jax.Array) -> jax.Array:
    is_large = x > _ERFC_UNDERFLOWS
    # Each formula gets a harmless operand where the other is used, or its derivative would be NaN there.
    near = jnp.where(is_large, 0.0, x)
    far = jnp.where(is_large, x, _ERFC_UNDERFLOWS)
    fraction = far
    for k in range(8, 0, -1):  # Laplace's continued fraction
        fraction = far + 0.5 * k / fraction
    return jnp.where(is_large, 1 / (math.sqrt(math.pi) * fraction), jnp.exp(near * near) * lax.erfc(near))


def _normal_quantile(p: jax.Array) -> jax.Array:
    return jnp.where((p >= 0) & (p <= 1), ndtri(p), jnp.nan)


def _erfcinv(x: jax.Array) -> jax.Array:
    return -_normal_quantile(x / 2) / _ROOT_2


def _gamma(x: jax.Array) -> jax.Array:
    is_negative = (x < 0) & (jnp.floor(x) % 2 == 1)
    magnitude = jnp.exp(lax.lgamma(x))
    result = jnp.where(is_negative, -magnitude, magnitude)
    at_pole = jnp.where(x == 0, jnp.copysign(jnp.inf, x), jnp.nan)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), lax.stop_gradient(at_pole), result)


OPS = (
    Op("hypot", "Length of the vector (a, b).", real=lambda a, b: _norm(a, b), absorbs_nan=True),
    Op("rhypot", "One over the length of (a, b).", real=lambda a, b: 1 / _norm(a, b), absorbs_nan=True),
    Op("norm3d", "Length of a vector of three.", real=lambda a, b, c: _norm(a, b, c), absorbs_nan=True),
    Op("norm4d", "Length of a vector of four.", real=lambda a, b, c, d: _norm(a, b, c, d), absorbs_nan=True),
    Op(
        "rnorm3d",
        "One over the length of a vector of three.",
        real=lambda a, b, c: 1 / _norm(a, b, c),
        absorbs_nan=True,
    ),
    Op(
        "rnorm4d",
        "One over the length of a vector of four.",
        real=lambda a, b, c, d: 1 / _norm(a, b, c, d),
        absorbs_nan=True,
    ),
    Op("fdim", "a - b if that is positive, and else +0.", real=_positive_difference),
    Op("remainder", "a less the nearest multiple of b; the even one in a tie.", real=_remainder),
    Op("erfc", "1 - erf(x), accurate for large x.", real=lax.erfc),
    Op("erfcx", "exp(x * x) * erfc(x).", real=in_float64(_erfcx)),
    Op("erfinv", "Inverse of erf.", real=lax.erf_inv),
    Op("erfcinv", "Inverse of erfc.", real=_erfcinv, exact=lambda x: jnp.where(x == 1, 0.0, _erfcinv(x))),
    Op("normcdf", "Distribution function of the standard normal.", real=lambda x: lax.erfc(-x / _ROOT_2) / 2),
    Op("normcdfinv", "Inverse of normcdf.", real=_normal_quantile),
    Op("tgamma", "Gamma function.", real=in_float64(_gamma)),
)
