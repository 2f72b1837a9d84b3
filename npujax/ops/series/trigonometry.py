"""sin and cos, over the whole range of float32."""

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import F32, F64
from npujax.ops.series import coefficients
from npujax.ops.series.steps import WHOLES, nearest_whole, polynomial

_PLACES = 192
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041  # times 2**_PLACES
_PIECE = F64.fraction_bits - F32.fraction_bits  # a number of this many bits, times a float32, is exact
# The first n binary places of 2 / pi give only whole turns for a float32 from 2**(n + 25) up.
_SKIPPED_PLACES = (26, 52, 78)
_HALF_PI_REST = 0.07079632679489662  # pi / 2 - 1.5
# In float64 this sine lies exactly between two float32 numbers, so the least error would change its rounding.
_ANGLE_OF_TIE = 9830.3984375
_SINE_OF_TIE = float.fromhex("-0x1.63f4bbp-2")


def _pieces(skipped: int) -> list[float]:
    """Return two short numbers and a long one, whose sum is 2 / pi without its first places."""
    rests = [_TWO_OVER_PI % 2 ** (_PLACES - skipped - number * _PIECE) for number in range(3)]
    return [piece / 2**_PLACES for piece in (rests[0] - rests[1], rests[1] - rests[2], rests[2])]


def _in_quarter_turns(size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a positive angle as a whole number and a rest of about a half at most, less some whole turns."""
    pieces = list(map(jnp.float64, _pieces(0)))
    for skipped in _SKIPPED_PLACES:
        is_large = size >= 2.0 ** (skipped + F32.fraction_bits + 2)
        pieces = [jnp.where(is_large, new, old) for new, old in zip(_pieces(skipped), pieces, strict=True)]
    high, middle, low = (size * piece for piece in pieces)
    high -= 4 * nearest_whole(high * 0.25)
    whole = nearest_whole(high + middle)
    return whole, high - whole + middle + low


def _sine_ahead(size: jax.Array, quarter_turns: int) -> jax.Array:
    """Return the sine of a positive angle plus some quarter turns."""
    whole, rest = _in_quarter_turns(size)
    square = rest * rest
    sine = rest * 1.5 + rest * (_HALF_PI_REST + square * polynomial(coefficients.SINE, square))
    cosine = 1 + square * polynomial(coefficients.COSINE, square)
    quadrant = floats.to_bits(whole + (1.5 * WHOLES + quarter_turns))  # in the last two bits
    return _times_sign(jnp.where(quadrant & 1 == 1, cosine, sine), quadrant << F64.bits - 2)


def _times_sign(x: jax.Array, bits: jax.Array) -> jax.Array:
    """Negate `x` where the first of the bits is set."""
    return floats.from_bits(floats.to_bits(x) ^ bits & floats.sign_bit(F64), F64)


def sin(x: jax.Array) -> jax.Array:
    size = jnp.abs(x)
    sine = jnp.where(size == _ANGLE_OF_TIE, _SINE_OF_TIE, _sine_ahead(size, 0))
    return _times_sign(sine, floats.to_bits(x))


def cos(x: jax.Array) -> jax.Array:
    return _sine_ahead(jnp.abs(x), 1)
