"""Exact conversions between a float type and float32 or float64.

XLA's own conversions flush subnormals on the CPU, round twice on the way to 16 bits, and are dropped
in pairs on the GPU. These work on the bit pattern, which no compiler may touch.

A *raw* float is an array of its `storage_type`. Below 32 bits that is an unsigned integer, because XLA
changes the bits of a bf16 that it merely selects, scatters or concatenates.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.dtypes import BF16, BY_NUMPY, F16, F32, F64, DType
from npujax.ops.modes import Rounding


def storage_type(dtype: DType) -> np.dtype[Any]:
    return dtype.unsigned.numpy if dtype.is_float and dtype.bits < 32 else dtype.numpy


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def signed_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def flip_negatives(bits: jax.Array) -> jax.Array:
    """Turn a float's signed bits into an integer that rises as the float does, or the other way round.

    -0 comes below +0.
    """
    return bits ^ (bits >> (8 * bits.dtype.itemsize - 1) & np.iinfo(bits.dtype).max)


def disguised(bits: jax.Array) -> jax.Array:
    """Return a float's bits in a form that is safe to test for zero.

    LLVM would compare the float itself, and a CPU would take a subnormal for zero. Barriers are gone by
    then, so this adds a zero that it cannot prove: no square leaves a remainder of 5 when divided by 8.
    """
    return bits + (bits * bits & 7 == 5).astype(bits.dtype)


def literal(array: np.ndarray[Any, Any]) -> jax.Array | np.ndarray[Any, Any]:
    """Return an array in a form whose bits XLA keeps if it becomes a constant of the program.

    XLA takes a subnormal for zero, and -0 for +0, when it compares constants or looks for a pattern in one.
    It would turn [-0.0, 1, 2] into an iota. So an array with such a value is given to it as integers.
    """
    dtype = BY_NUMPY[array.dtype]
    if not dtype.is_float or (not array.ndim and array == 0):  # XLA keeps the sign of a lone zero
        return array
    bits = array.view(dtype.unsigned.numpy)
    reads_as_zero = bits & ~sign_bit(dtype) < 1 << dtype.fraction_bits
    if not np.any(reads_as_zero & (bits != 0)):
        return array
    return lax.bitcast_convert_type(lax.optimization_barrier(bits), array.dtype)


def from_bits(bits: jax.Array, dtype: DType) -> jax.Array:
    """Return the raw float of `dtype` that has these bits."""
    return lax.bitcast_convert_type(bits, storage_type(dtype))


def sign_bit(dtype: DType) -> Any:
    return dtype.unsigned.numpy.type(1 << (dtype.bits - 1))


def magnitude_bits(x: jax.Array, dtype: DType) -> jax.Array:
    return to_bits(x) & ~sign_bit(dtype)


def signed_magnitude(x: jax.Array) -> jax.Array:
    """Return the `magnitude_bits` of a float32 as an int32, since x86 compares only signed vectors."""
    return signed_bits(magnitude_bits(x, F32))


def overflow_bits(dtype: DType) -> int:
    """Return the bits that follow the largest finite number's: infinity, or NaN in a type without one."""
    ones = (1 << (dtype.bits - 1)) - 1
    return ones >> dtype.fraction_bits << dtype.fraction_bits if dtype.has_infinity else ones


def nan_bits(dtype: DType) -> int:
    return overflow_bits(dtype) | 1 << (dtype.fraction_bits - 1)


def is_nan(x: jax.Array, dtype: DType) -> jax.Array:
    if dtype.bits >= 32:
        return x != x
    least_nan = overflow_bits(dtype) + 1 if dtype.has_infinity else overflow_bits(dtype)
    return magnitude_bits(x, dtype) >= least_nan


def nan_where(condition: jax.Array, x: jax.Array, dtype: DType, payload: int = 0) -> jax.Array:
    bits = nan_bits(dtype) | payload % (1 << dtype.fraction_bits)
    nan = np.array(bits, dtype.unsigned.numpy).view(storage_type(dtype))
    return jnp.where(condition, nan, x)


def power_of_two(exponent: jax.Array, dtype: DType = F64) -> jax.Array:
    """Return 2**exponent as a raw float, for exponents of normal numbers."""
    return from_bits((exponent + dtype.bias).astype(dtype.unsigned.numpy) << dtype.fraction_bits, dtype)


def exponent_of(x: jax.Array) -> jax.Array:
    """Return floor(log2(abs(x))) of a normal float32 or float64."""
    dtype = BY_NUMPY[x.dtype]
    return (magnitude_bits(x, dtype) >> dtype.fraction_bits).astype(jnp.int32) - dtype.bias


def to_float32(x: jax.Array, dtype: DType) -> jax.Array:
    """Convert a raw float of at most 32 bits, without loss."""
    if dtype == F32:
        return x
    if dtype == BF16:
        return from_bits(x.astype(jnp.uint32) << 16, F32)
    return lax.bitcast_convert_type(x, dtype.numpy).astype(jnp.float32)


def from_float32(x: jax.Array, dtype: DType, rounding: Rounding = Rounding.RINT) -> jax.Array:
    """Round float32 once to a raw float of at most 32 bits, keeping subnormals."""
    if dtype == F32:
        return x
    if dtype == BF16:
        bits = to_bits(nan_where(x != x, x, F32))  # a select of the 16-bit result would not be vectorised
        return (_rounded_to_upper_half(bits, rounding) >> 16).astype(jnp.uint16)
    if dtype == F16 and rounding == Rounding.ROUND:
        return from_float32(past_ties(x), dtype)
    if dtype != F16 or rounding != Rounding.RINT:
        return _rounded_by_hand(without_subnormals(x, rounding), dtype, rounding)
    return from_arithmetic(nan_where(x != x, x, F32), dtype)


def from_arithmetic(x: jax.Array, dtype: DType) -> jax.Array:
    """Round the float32 result of one op on values of `dtype` to nearest. A NaN may keep its payload.

    A GPU's NaN has every bit but the sign set, and an integer minimum makes it the usual NaN. That also keeps
    XLA from cancelling this rounding against the next widening.
    """
    if dtype == BF16:
        bits = to_bits(jnp.minimum(signed_bits(x), nan_bits(F32)))
        return (_rounded_to_upper_half(bits, Rounding.RINT) >> 16).astype(jnp.uint16)
    if dtype == F16:
        return to_bits(jnp.minimum(signed_bits(x.astype(jnp.float16)), nan_bits(F16)))
    return from_float32(x, dtype)


def _rounded_to_upper_half(bits: jax.Array, rounding: Rounding) -> jax.Array:
    """Return bits whose upper half is the bfloat16 that a float32 rounds to."""
    match rounding:
        case Rounding.RINT:
            return bits + 0x7FFF + (bits >> 16 & 1)
        case Rounding.ROUND:
            return bits + 0x8000
        case Rounding.FLOOR:
            return bits + (bits >> 31) * 0xFFFF
        case Rounding.CEIL:
            return bits + (~bits >> 31) * 0xFFFF
        case Rounding.ODD:
            return bits | (bits & 0xFFFF) + 0xFFFF
        case Rounding.TRUNC:
            return bits


def past_ties(x: jax.Array) -> jax.Array:
    """Set the last bit of each finite float, so that narrowing it takes ties away from zero."""
    return lax.bitcast_convert_type(to_bits(x) | jnp.isfinite(x).astype(to_bits(x).dtype), x.dtype)


def without_subnormals(x: jax.Array, rounding: Rounding) -> jax.Array:
    """Replace each subnormal float32 by a tiny normal number, where flushing would change its rounding.

    This is for a rounding to a whole number, or to a type of a smaller range.
    """
    if rounding in (Rounding.RINT, Rounding.ROUND, Rounding.TRUNC):
        return x  # a subnormal rounds to zero
    least_normal = 1 << F32.fraction_bits
    is_subnormal = magnitude_bits(x, F32) - 1 < least_normal - 1  # zero wraps around
    return from_bits(jnp.where(is_subnormal, to_bits(x) | least_normal, to_bits(x)), F32)


def widen(x: jax.Array, dtype: DType) -> jax.Array:
    """Convert a raw float to float64, keeping subnormals."""
    if dtype == F64:
        return x
    single = to_float32(x, dtype)
    if dtype.bias < F32.bias:  # even its subnormals are normal in float32
        return single.astype(jnp.float64)
    units = lax.bitcast_convert_type(magnitude_bits(single, F32), jnp.int32)
    subnormal = jnp.where(units < 1 << F32.fraction_bits, units, 0).astype(jnp.float64) * 2.0**-149
    # The conversion gives a subnormal's sign, and either its magnitude or zero.
    return from_bits(to_bits(single.astype(jnp.float64)) | to_bits(subnormal), F64)


def round_magnitude(magnitude: jax.Array, negative: jax.Array, rounding: Rounding) -> jax.Array:
    """Round the magnitude of a float to a whole number, in the direction that its sign calls for."""
    if rounding == Rounding.RINT:
        return lax.round(magnitude, lax.RoundingMethod.TO_NEAREST_EVEN)
    down = jnp.floor(magnitude)
    inexact = magnitude != down
    match rounding:
        case Rounding.ROUND:
            up = magnitude - down >= 0.5
        case Rounding.FLOOR:
            up = inexact & negative
        case Rounding.CEIL:
            up = inexact & ~negative
        case Rounding.ODD:
            up = inexact & (jnp.floor(down * 0.5) * 2 == down)
        case Rounding.TRUNC:
            return down
    return jnp.where(up, down + 1, down)


def round_to_integer(x: jax.Array, rounding: Rounding) -> jax.Array:
    """Round a float32 or float64 to a whole number; a zero result keeps the sign."""
    if rounding == Rounding.RINT:
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    if rounding == Rounding.FLOOR:
        return jnp.floor(x)
    if rounding == Rounding.CEIL:
        return jnp.ceil(x)
    return jnp.copysign(round_magnitude(jnp.abs(x), jnp.signbit(x), rounding), x)


def narrow(x: jax.Array, dtype: DType, rounding: Rounding = Rounding.RINT) -> jax.Array:
    """Round a float64 once to a raw float, keeping subnormals. Every NaN becomes the same NaN."""
    if dtype == F64:
        return nan_where(x != x, x, F64)
    if dtype == F32 and rounding == Rounding.RINT:
        return _nearest_float32(x)
    if dtype in (BF16, F16) and rounding == Rounding.RINT:
        return from_float32(_nearest_float32(_rounded_to_odd(x)), dtype)
    return _rounded_by_hand(x, dtype, rounding)


def _rounded_by_hand(x: jax.Array, dtype: DType, rounding: Rounding) -> jax.Array:
    """Round a float32 or float64 to a raw float of a type with a smaller range."""
    negative = jnp.signbit(x)
    least_exponent = 1 - dtype.bias
    # A type without an infinity uses its highest exponent for numbers too.
    overflow_exponent = dtype.bias + 1 if dtype.has_infinity else dtype.bias + 2
    magnitude = jnp.minimum(jnp.abs(x), 2.0**overflow_exponent)
    exponent = jnp.maximum(exponent_of(magnitude), least_exponent)
    in_last_places = magnitude * power_of_two(dtype.fraction_bits - exponent, BY_NUMPY[x.dtype])
    significand = round_magnitude(in_last_places, negative, rounding).astype(jnp.int32)
    # The significand's leading one, and any carry from rounding, add into the exponent field.
    bits = ((exponent - least_exponent) << dtype.fraction_bits) + significand
    limit = overflow_bits(dtype) - (_stays_finite(rounding, negative) & ~jnp.isinf(x)).astype(jnp.int32)
    unsigned = jnp.minimum(bits, limit).astype(jnp.uint32)
    signed = jnp.where(negative, unsigned | sign_bit(dtype), unsigned)
    return from_bits(jnp.where(x != x, nan_bits(dtype), signed).astype(dtype.unsigned.numpy), dtype)


def _nearest_float32(x: jax.Array) -> jax.Array:
    single = x.astype(jnp.float32)  # a subnormal may come out as a zero of its sign
    # The last place of this sum is worth the least subnormal, so its low bits count those.
    units = to_bits(jnp.abs(x) + 2.0 ** (F64.fraction_bits - 149)).astype(jnp.uint32)
    bits = to_bits(single) | jnp.where(magnitude_bits(single, F32) == 0, units, 0)
    return nan_where(single != single, from_bits(bits, F32), F32)


def _rounded_to_odd(x: jax.Array) -> jax.Array:
    """Round a float64 to odd in 16 bits, so that rounding again to 14 or fewer gives what rounding `x` would.

    So few bits fit in a float32, even a subnormal one, unless they are less than half the least bfloat16.
    """
    dropped = np.uint64(2 ** (F64.fraction_bits + 1 - 16) - 1)
    bits = to_bits(x)
    return from_bits((bits | (bits & dropped) + dropped) & ~dropped, F64)


def before_rounding(x: jax.Array, dtype: DType) -> jax.Array:
    """Convert a float64 to a float32 that rounds to the same `dtype`. A CPU may flush a subnormal result."""
    return (x if dtype == F32 else _rounded_to_odd(x)).astype(jnp.float32)


def _stays_finite(rounding: Rounding, negative: jax.Array) -> jax.Array | bool:
    """Whether a number beyond the type's range rounds to the largest finite one."""
    if rounding in (Rounding.FLOOR, Rounding.CEIL):
        return negative == (rounding == Rounding.CEIL)
    return rounding in (Rounding.TRUNC, Rounding.ODD)


def add_rounding_to_odd(a: jax.Array, b: jax.Array) -> jax.Array:
    """Add float64 numbers such that a later `narrow`, in any mode, rounds as if from the exact sum."""
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)  # Knuth's TwoSum
    bits = to_bits(total)
    towards_zero = bits - (jnp.signbit(lost) != jnp.signbit(total)).astype(jnp.uint64)
    return jnp.where((lost != 0) & jnp.isfinite(total), from_bits(towards_zero | 1, F64), total)


def flushed(x: jax.Array, dtype: DType) -> jax.Array:
    """Turn each subnormal of a raw float into a zero of its sign."""
    is_subnormal = magnitude_bits(x, dtype) >> dtype.fraction_bits == 0
    return from_bits(jnp.where(is_subnormal, to_bits(x) & sign_bit(dtype), to_bits(x)), dtype)


def saturated(x: jax.Array, dtype: DType) -> jax.Array:
    """Turn each infinity of a raw float into the largest number of its sign, and NaN into zero."""
    largest = dtype.unsigned.numpy.type(overflow_bits(dtype) - 1)
    bits = to_bits(x) & sign_bit(dtype) | jnp.minimum(magnitude_bits(x, dtype), largest)
    return from_bits(jnp.where(is_nan(x, dtype), jnp.zeros_like(bits), bits), dtype)


def largest_finite(dtype: DType) -> float:
    return float(np.array(overflow_bits(dtype) - 1, dtype.unsigned.numpy).view(dtype.numpy))
