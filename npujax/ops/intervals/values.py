"""Intervals of floats, and how one rounding widens them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import floats
from npujax.ops.dtypes import F32, F64, DType

ENCODED_TYPE = np.dtype(np.complex128)

_EXPONENT_BITS = np.uint64(0x7FF << F64.fraction_bits)
_SHORT_CONSTANT_BITS = 4  # a constant of so few significant bits was written exactly, as 0.375 is


class Interval(NamedTuple):
    """Its ends are float64. Both are NaN for a value that is surely NaN."""

    low: jax.Array
    high: jax.Array

    @staticmethod
    def of(encoded: jax.Array) -> "Interval":
        return Interval(jnp.real(encoded), jnp.imag(encoded))

    @staticmethod
    def around(middle: jax.Array, radius: jax.Array) -> "Interval":
        radius = jnp.where(jnp.isfinite(middle), radius, 0.0)
        return Interval(middle - radius, middle + radius)

    @property
    def encoded(self) -> jax.Array:
        return lax.complex(*jnp.broadcast_arrays(self.low, self.high))

    @property
    def is_point(self) -> jax.Array:
        return self.low == self.high

    @property
    def middle(self) -> jax.Array:
        is_unbounded = (self.low == -jnp.inf) & (self.high == jnp.inf)
        return jnp.where(is_unbounded, 0.0, 0.5 * self.low + 0.5 * self.high)

    @property
    def radius(self) -> jax.Array:
        return jnp.where(self.is_point, 0.0, 0.5 * (self.high - self.low))

    def unbounded_where(self, condition: jax.Array) -> "Interval":
        return Interval(jnp.where(condition, -jnp.inf, self.low), jnp.where(condition, jnp.inf, self.high))


def point(x: jax.Array) -> jax.Array:
    """Encode a float64 that is known exactly."""
    return lax.complex(x, x)


def hull(*candidates: jax.Array) -> Interval:
    """Return the smallest interval that holds the candidates, leaving NaN out unless all are NaN."""
    low = high = candidates[0]
    for candidate in candidates[1:]:
        low = jnp.where((candidate < low) | (low != low), candidate, low)
        high = jnp.where((candidate > high) | (high != high), candidate, high)
    return Interval(low, high)


def constant(value: np.ndarray[Any, Any], dtype: DType) -> jax.Array:
    """Encode a scalar constant. One such as 0.1 stands for any number that rounds to it.

    A device that works in higher precision keeps more of its digits.
    """
    number = np.float64(value)
    significand, exponent = np.frexp(number)
    radius = 0.0
    if np.isfinite(number) and number % 1 and (significand * 2**_SHORT_CONSTANT_BITS) % 1:
        last_place = max(int(exponent) - 1, 1 - dtype.bias) - dtype.fraction_bits
        radius = 0.499 * 2.0**last_place
    return lax.optimization_barrier(jnp.asarray(complex(number - radius, number + radius), ENCODED_TYPE))


def unit_roundoff(dtype: DType) -> float:
    """Return the largest relative error of one rounding to nearest."""
    return 2.0 ** -(dtype.fraction_bits + 1)


def ulp(x: jax.Array, dtype: DType) -> jax.Array:
    """Return the gap between the numbers of `dtype` at the size of each float64."""
    power = floats.from_bits(floats.to_bits(x) & _EXPONENT_BITS, F64)
    return jnp.clip(power, 2.0 ** (1 - dtype.bias), 2.0**1000) * 2.0**-dtype.fraction_bits


def nearest(x: jax.Array, dtype: DType) -> jax.Array:
    """Round each float64 to the precision of `dtype`. Nothing overflows: that would be no rounding."""
    gap = ulp(x, dtype)
    # Subtracting the exponent gives the reciprocal of a power of two, and spares a division.
    inverse = floats.from_bits(np.uint64(2 * F64.bias << F64.fraction_bits) - floats.to_bits(gap), F64)
    return lax.round(x * inverse, lax.RoundingMethod.TO_NEAREST_EVEN) * gap


def grown(x: Interval, share: jax.Array | float) -> Interval:
    """Move each end outwards by a share of its own size."""
    low = x.low * jnp.where(x.low > 0, 1 - share, 1 + share)
    high = x.high * jnp.where(x.high < 0, 1 - share, 1 + share)
    return Interval(low, high)


def maybe_rounded(x: Interval, dtype: DType) -> Interval:
    """Widen to hold each value both as it is and as rounded to `dtype`."""
    if dtype == F64:
        return x
    return Interval(jnp.minimum(x.low, nearest(x.low, dtype)), jnp.maximum(x.high, nearest(x.high, dtype)))


def after_arithmetic(exact: Interval, dtype: DType) -> Interval:
    """Widen the exact result of an op to what a device gives, in `dtype` or in any higher precision.

    A result that is already uncertain gets one more ULP of float32, for the ways to group a formula.
    """
    if dtype == F64:
        return grown(exact, 2 * unit_roundoff(F64))
    regrouped = grown(exact, jnp.where(exact.is_point, 0.0, 2 * unit_roundoff(F32)))
    single = maybe_rounded(regrouped, F32)
    return single if dtype == F32 else maybe_rounded(single, dtype)


def after_library_function(exact: Interval, dtype: DType) -> Interval:
    """Widen the exact result of an approximated function by a few ULP. Signs and zeros stay."""
    if dtype.bits >= 32:
        wide = grown(exact, 8 * unit_roundoff(dtype))
    else:
        steps = 2 if dtype.bits == 16 else 1
        low = -_steps_up(-exact.low, steps, dtype)
        high = _steps_up(exact.high, steps, dtype)
        wide = Interval(
            jnp.where(exact.low >= 0, jnp.maximum(low, 0.0), low),
            jnp.where(exact.high <= 0, jnp.minimum(high, 0.0), high),
        )
    return _flushed_or_not(wide, dtype) if dtype.bias == F32.bias else wide


def _steps_up(x: jax.Array, steps: int, dtype: DType) -> jax.Array:
    rounded = nearest(x, dtype)
    # The steps may cross a power of two, beyond which they are twice as long.
    reached = rounded + steps * ulp(rounded, dtype)
    return rounded + steps * jnp.maximum(ulp(rounded, dtype), ulp(reached, dtype))


def _flushed_or_not(x: Interval, dtype: DType) -> Interval:
    """Libraries and the 950 flush results below float32's least normal number, and others keep them."""
    least = 2.0 ** (1 - dtype.bias)
    slack = 4 * least * 2.0**-dtype.fraction_bits
    low = jnp.where(jnp.abs(x.low) < least, jnp.where(x.low < 0, x.low - slack, 0.0), x.low)
    high = jnp.where(jnp.abs(x.high) < least, jnp.where(x.high > 0, x.high + slack, 0.0), x.high)
    return Interval(low, high)
