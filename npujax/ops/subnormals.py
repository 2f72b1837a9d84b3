"""Float32 ops that are exact even where the hardware takes subnormals for zero.

The exact path uses these in place of float64, which would need a conversion by hand on each side.
"""

import functools

import jax
import jax.numpy as jnp

from npujax.ops import floats
from npujax.ops.dtypes import F32
from npujax.ops.op import Function

_SIGN = floats.sign_bit(F32)
_LEAST_NORMAL = 1 << F32.fraction_bits  # as bits, and also in units of the least subnormal
_TIMES_UNITS = 149 << F32.fraction_bits  # added to the bits, this multiplies a normal number by 2**149
# The bits of 2**-100. Beside a larger number a subnormal is lost in a sum, and no sum is subnormal.
_SMALL = (F32.bias - 100) << F32.fraction_bits


def _all_small(*operands: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, (floats.signed_magnitude(x) for x in operands)) < _SMALL


def _in_units(x: jax.Array) -> jax.Array:
    """Return a small number in units of the least subnormal."""
    bits = floats.to_bits(x)
    magnitude = floats.signed_magnitude(x)
    of_subnormal = floats.to_bits(magnitude.astype(jnp.float32)) | bits & _SIGN
    return floats.from_bits(jnp.where(magnitude < _LEAST_NORMAL, of_subnormal, bits + _TIMES_UNITS), F32)


def _from_units(units: jax.Array) -> jax.Array:
    """Undo `_in_units`."""
    bits = floats.to_bits(units)
    size = jnp.abs(units)
    subnormal = floats.to_bits(size + _LEAST_NORMAL) & _LEAST_NORMAL - 1 | bits & _SIGN
    return floats.from_bits(jnp.where(size < _LEAST_NORMAL, subnormal, bits - _TIMES_UNITS), F32)


def sum_of(function: Function, a: jax.Array, b: jax.Array) -> jax.Array:
    """Apply an addition or a subtraction."""
    return jnp.where(_all_small(a, b), _from_units(function(_in_units(a), _in_units(b))), function(a, b))


def compared(function: Function, *operands: jax.Array) -> jax.Array:
    """Apply a comparison, or another test that does not depend on scale."""
    is_small = _all_small(*operands)
    return function(*(jnp.where(is_small, _in_units(x), x) for x in operands))


def extremum(choose: Function, a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the maximum or the minimum, as `choose` picks between integers. NaN wins, and +0 is above -0."""
    keys = (floats.flip_negatives(floats.signed_bits(x)) for x in (a, b))
    chosen = floats.from_bits(floats.flip_negatives(choose(*keys)), F32)
    return floats.nan_where((a != a) | (b != b), chosen, F32)
