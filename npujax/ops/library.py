"""Library functions: evaluated in float64 and rounded once. The chip's approximations are unpublished."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import floats, guard, integers, series
from npujax.ops.dtypes import F32, DType
from npujax.ops.op import Function, Op


def _never(x: jax.Array) -> jax.Array:
    """Return where `x` is NaN, for a function whose result is tiny only if it equals `x`.

    A mask of all false would leave no select, and XLA might then skip the rounding to float32.
    """
    return x != x


def _between(low: float, high: float, x: jax.Array) -> jax.Array:
    return (low < x) & (x < high)


def _exp2(x: jax.Array) -> jax.Array:
    # Whole powers must be exact: 2**-150 lies on a float32 tie.
    whole = jnp.clip(jnp.floor(x), -1022, 1023)
    return jnp.exp((x - whole) * math.log(2)) * floats.power_of_two(whole.astype(jnp.int32))


def _ldexp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    # Beyond these, every float32 gives zero or infinity, and a finite power must itself be neither.
    return x * _exp2(jnp.where(jnp.isinf(exponent), exponent, jnp.clip(exponent, -400, 400)))


def _rsqrt(x: jax.Array) -> jax.Array:
    root = jnp.sqrt(x)
    return 1 / jnp.where(x < 0, jnp.nan, root)  # the select keeps XLA from using its rough rsqrt


def _short_pow(x: jax.Array, y: jax.Array) -> jax.Array:
    return series.with_small_powers(x, y, lax.pow(x, y))


def _lgamma(x: jax.Array) -> jax.Array:
    """Return lgamma, from Taylor series near its zeros at 1 and 2: XLA's has only absolute accuracy."""
    euler = 0.5772156649015329
    zeta = (math.pi**2 / 6, 1.2020569031595942, math.pi**4 / 90, 1.03692775514337)  # of 2, 3, 4 and 5
    near_two = x > 1.5
    t = x - jnp.where(near_two, 2.0, 1.0)
    shift = near_two.astype(x.dtype)
    taylor = sum((z - shift) * (-t) ** k / k for k, z in enumerate(zeta, start=2)) + (shift - euler) * t
    return jnp.where(jnp.abs(t) < 2.0**-9, taylor, lax.lgamma(x))


def _exponent(x: jax.Array) -> jax.Array:
    regular = jnp.isfinite(x) & (x != 0)
    exponent = floats.exponent_of(x.astype(jnp.float64)).astype(x.dtype)
    return lax.stop_gradient(jnp.where(regular, exponent, jnp.where(x == 0, -jnp.inf, jnp.abs(x))))


def _plus_zero(function: Function, x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0.0, function(x))


def _in_quarter_turns(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the sine and cosine of pi * abs(x). The reduction is exact, and so are the zeros."""
    quarters = jnp.round(2 * jnp.abs(x))
    angle = (jnp.abs(x) - quarters * 0.5) * math.pi
    quadrant = quarters - 4 * jnp.floor(quarters * 0.25)
    odd = (quadrant == 1) | (quadrant == 3)
    sine = jnp.where(odd, jnp.cos(angle), jnp.sin(angle))
    cosine = jnp.where(odd, jnp.sin(angle), jnp.cos(angle))
    sine = jnp.where(quadrant >= 2, -sine, sine)
    cosine = jnp.where((quadrant == 1) | (quadrant == 2), -cosine, cosine)
    return jnp.where(sine == 0, 0.0, sine), jnp.where(cosine == 0, 0.0, cosine)


def _sinpi(x: jax.Array) -> jax.Array:
    sine = _in_quarter_turns(x)[0]
    return jnp.where(jnp.signbit(x), -sine, sine)


def _tanpi(x: jax.Array) -> jax.Array:
    sine, cosine = _in_quarter_turns(x)
    tangent = jnp.where(sine == 0, 0.0, sine / cosine)
    return jnp.where(jnp.signbit(x), -tangent, tangent)


def _floor_remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    rest = lax.rem(a, b)
    return jnp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _signed_floor_remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.copysign(_floor_remainder(a, b), b)


def _floor_quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    rest = lax.rem(a, b)
    divisor = jnp.where(a != a, jnp.nan, b)  # XLA would multiply by the reciprocal of a broadcast one
    quotient = a / divisor
    was_rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    whole = jnp.round((a - rest) / divisor) - was_rounded_up
    return lax.stop_gradient(jnp.where(b == 0, quotient, jnp.copysign(whole, quotient)))


def _next_after(dtype: DType, value: jax.Array, direction: jax.Array) -> jax.Array:
    sign = floats.sign_bit(dtype)
    value = floats.disguised(value)
    direction = floats.disguised(direction)
    size = value & ~sign
    other_size = direction & ~sign
    outwards = (value & sign == direction & sign) & (other_size > size)
    stepped = jnp.where(size == 0, direction & sign | 1, jnp.where(outwards, value + 1, value - 1))
    result = jnp.where((value == direction) | (size | other_size == 0), value, stepped)
    any_nan = jnp.maximum(size, other_size) > floats.overflow_bits(dtype)
    return jnp.where(any_nan, sign.dtype.type(floats.nan_bits(dtype)), result)


OPS = (
    Op("ldexp", "a times 2 to the power b.", real=_ldexp),
    Op("cbrt", "Cube root.", real=jnp.cbrt),
    Op("rcbrt", "One over the cube root.", real=lambda x: 1 / jnp.cbrt(x)),
    Op("exp10", "10 to the power.", real=lambda x: lax.pow(jnp.full_like(x, 10), x)),
    Op("sinpi", "Sine of pi times the operand.", real=lambda x: jnp.sin(math.pi * x), exact=_sinpi),
    Op(
        "cospi",
        "Cosine of pi times the operand.",
        real=lambda x: jnp.cos(math.pi * x),
        exact=lambda x: _in_quarter_turns(x)[1],
    ),
    Op("tanpi", "Tangent of pi times the operand.", real=lambda x: jnp.tan(math.pi * x), exact=_tanpi),
    Op(
        "log1p_plus_zero",
        "log1p, but +0 for either zero.",
        real=jnp.log1p,
        exact=partial(_plus_zero, jnp.log1p),
        short=partial(_plus_zero, series.log1p),
        underflows=_never,
    ),
    Op(
        "tanh_plus_zero",
        "tanh, but +0 for either zero.",
        real=jnp.tanh,
        exact=partial(_plus_zero, jnp.tanh),
        short=partial(_plus_zero, series.tanh),
        underflows=_never,
    ),
    Op("floordivf", "Quotient, rounded down to a whole number.", real=_floor_quotient),
    Op(
        "mod",
        "Remainder with the divisor's sign.",
        real=_floor_remainder,
        exact=_signed_floor_remainder,
        integer=integers.floor_remainder,
        divides=True,
    ),
    Op(
        "nextafter",
        "The neighbour of a towards b; a if they are equal.",
        real=lambda a, b: a,
        bitwise=_next_after,
    ),
    Op(
        "exp",
        "e to the power.",
        real=jnp.exp,
        short=series.exp,
        underflows=partial(_between, -103.98, -71.39),  # just beyond the logarithms of 2**-150 and TINY
    ),
    Op(
        "exp2",
        "2 to the power.",
        real=jnp.exp2,
        exact=_exp2,
        short=series.exp2,
        underflows=partial(_between, -150, -103),
    ),
    Op("expm1", "exp(x) - 1, accurate near 0.", real=jnp.expm1, underflows=_never),
    Op("log", "Natural logarithm.", real=jnp.log, short=series.log, underflows=_never),
    Op("log2", "Base-2 logarithm.", real=jnp.log2, short=series.log2, underflows=_never),
    Op("log10", "Base-10 logarithm.", real=jnp.log10, short=series.log10, underflows=_never),
    Op("log1p", "log(1 + x), accurate near 0.", real=jnp.log1p, short=series.log1p, underflows=_never),
    Op("logb", "floor(log2(abs(x))), as a float.", real=_exponent),
    Op(
        "pow",
        "a to the power b, with C's special values.",
        real=lax.pow,
        short=_short_pow,
        bounds=series.pow_bounds,
        absorbs_nan=True,
    ),
    Op("rsqrt", "One over the square root.", real=lax.rsqrt, exact=_rsqrt, underflows=_never),
    Op("sin", "Sine.", real=jnp.sin, short=series.sin, underflows=_never),
    Op("cos", "Cosine.", real=jnp.cos, short=series.cos, underflows=_never),
    Op("tan", "Tangent.", real=jnp.tan),
    Op("asin", "Inverse sine.", real=jnp.arcsin),
    Op("acos", "Inverse cosine.", real=jnp.arccos),
    Op("atan", "Inverse tangent.", real=jnp.arctan),
    Op("atan2", "The angle of the point (b, a).", real=jnp.arctan2),
    Op("sinh", "Hyperbolic sine.", real=jnp.sinh),
    Op("cosh", "Hyperbolic cosine.", real=jnp.cosh),
    Op("tanh", "Hyperbolic tangent.", real=jnp.tanh, short=series.tanh, underflows=_never),
    Op("asinh", "Inverse hyperbolic sine.", real=jnp.arcsinh),
    Op("acosh", "Inverse hyperbolic cosine.", real=jnp.arccosh),
    Op("atanh", "Inverse hyperbolic tangent.", real=jnp.arctanh),
    Op(
        "erf", "Error function.", real=lax.erf, short=series.erf, underflows=partial(guard.is_tiny, dtype=F32)
    ),
    Op("lgamma", "Logarithm of the magnitude of the gamma function.", real=lax.lgamma, exact=_lgamma),
)
