"""Library functions: evaluated in float64 and rounded once. The chip's approximations are unpublished."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import floats
from npujax.ops.op import Op


def _exp2(x: jax.Array) -> jax.Array:
    # Whole powers must be exact: 2**-150 lies on a float32 tie.
    whole = jnp.clip(jnp.floor(x), -1022, 1023)
    return jnp.exp((x - whole) * math.log(2)) * floats.power_of_two(whole.astype(jnp.int32))


def _rsqrt(x: jax.Array) -> jax.Array:
    root = jnp.sqrt(x)
    return 1 / jnp.where(x < 0, jnp.nan, root)  # the select keeps XLA from using its rough rsqrt


def _lgamma(x: jax.Array) -> jax.Array:
    """XLA's lgamma has only absolute accuracy, so its zeros at 1 and 2 get Taylor series."""
    euler, zeta = 0.5772156649015329, (math.pi**2 / 6, 1.2020569031595942, math.pi**4 / 90, 1.03692775514337)
    near_two = x > 1.5
    t = x - jnp.where(near_two, 2.0, 1.0)
    shift = near_two.astype(x.dtype)
    series = sum((z - shift) * (-t) ** k / k for k, z in enumerate(zeta, start=2)) + (shift - euler) * t
    return jnp.where(jnp.abs(t) < 2.0**-9, series, lax.lgamma(x))


def _exponent(x: jax.Array) -> jax.Array:
    regular = jnp.isfinite(x) & (x != 0)
    exponent = floats.exponent_of(x.astype(jnp.float64)).astype(x.dtype)
    return lax.stop_gradient(jnp.where(regular, exponent, jnp.where(x == 0, -jnp.inf, jnp.abs(x))))


OPS = (
    Op("exp", "e to the power.", real=jnp.exp),
    Op("exp2", "2 to the power.", real=jnp.exp2, exact=_exp2),
    Op("expm1", "exp(x) - 1, accurate near 0.", real=jnp.expm1),
    Op("log", "Natural logarithm.", real=jnp.log),
    Op("log2", "Base-2 logarithm.", real=jnp.log2),
    Op("log10", "Base-10 logarithm.", real=jnp.log10),
    Op("log1p", "log(1 + x), accurate near 0.", real=jnp.log1p),
    Op("logb", "floor(log2(abs(x))), as a float.", real=_exponent),
    Op("pow", "a to the power b, with C's special values.", real=lax.pow, absorbs_nan=True),
    Op("rsqrt", "One over the square root.", real=lax.rsqrt, exact=_rsqrt),
    Op("sin", "Sine.", real=jnp.sin),
    Op("cos", "Cosine.", real=jnp.cos),
    Op("tan", "Tangent.", real=jnp.tan),
    Op("asin", "Inverse sine.", real=jnp.arcsin),
    Op("acos", "Inverse cosine.", real=jnp.arccos),
    Op("atan", "Inverse tangent.", real=jnp.arctan),
    Op("atan2", "The angle of the point (b, a).", real=jnp.arctan2),
    Op("sinh", "Hyperbolic sine.", real=jnp.sinh),
    Op("cosh", "Hyperbolic cosine.", real=jnp.cosh),
    Op("tanh", "Hyperbolic tangent.", real=jnp.tanh),
    Op("asinh", "Inverse hyperbolic sine.", real=jnp.arcsinh),
    Op("acosh", "Inverse hyperbolic cosine.", real=jnp.arccosh),
    Op("atanh", "Inverse hyperbolic tangent.", real=jnp.arctanh),
    Op("erf", "Error function.", real=lax.erf),
    Op("lgamma", "Logarithm of the magnitude of the gamma function.", real=lax.lgamma, exact=_lgamma),
)
