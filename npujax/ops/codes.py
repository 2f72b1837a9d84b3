"""The formats that are for storage only, such as HF8 and FP4. An element is a code, which is held as a u8."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.diagnostics import error
from npujax.ops import floats
from npujax.ops.arrays import ArrayOp, Encoded
from npujax.ops.dtypes import F64, U8, DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.indexing import take
from npujax.ops.modes import Rounding
from npujax.ops.numerics import Path
from npujax.ops.sorts import comparable
from npujax.ops.tangents import without_derivative

Table = np.ndarray[Any, Any]

# For each prefix of an HF8 magnitude, the width of the exponent that follows. The rest is the mantissa.
_HF8_PREFIXES = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_HF8_INFINITY = 0x6F
_HF8_NAN = 0x80  # in place of -0
_E8M0_NAN = 0xFF

# No format has more than three mantissa bits. So four, and whether any later one is set, settle a rounding.
_DROPPED_BITS = F64.fraction_bits - 4
_CLASSES = 32  # of the numbers with one exponent, by those five bits
_EXPONENTS = range(-128, 129)  # these reach beyond every format at both ends


def _hf8_magnitude(code: int) -> float:
    """Return the number that the seven bits after the sign stand for."""
    bits = f"{code:07b}"
    if code == _HF8_INFINITY:
        return np.inf
    if bits.startswith("0000"):  # subnormal numbers are bare powers of two
        return 2.0 ** (code - 23) if code else 0.0
    prefix = next(each for each in _HF8_PREFIXES if bits.startswith(each))
    width = _HF8_PREFIXES[prefix]
    field = bits[len(prefix) :][:width]
    mantissa = bits[len(prefix) + width :]
    exponent = int(f"1{field[1:]}", 2) if width else 0  # its sign takes the place of the leading 1
    if field.startswith("1"):
        exponent = -exponent
    return int(f"1{mantissa}", 2) * 2.0 ** (exponent - len(mantissa))


def _with_signs(magnitudes: Any) -> Table:
    positive = np.array(magnitudes, np.float64)
    return np.concatenate([positive, -positive])


def _with_nan(values: Table, code: int) -> Table:
    return np.where(np.arange(len(values)) == code, np.nan, values)


# The number that each code stands for.
VALUES: dict[str, Table] = {
    "fp4e2m1": _with_signs([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    "fp4e1m2": _with_signs(np.arange(8) / 4),
    "hf8": _with_nan(_with_signs([_hf8_magnitude(code) for code in range(128)]), _HF8_NAN),
    "fp8e8m0": _with_nan(2.0 ** (np.arange(256) - 127), _E8M0_NAN),
    "int4": np.array([*range(8), *range(-8, 0)]),
    "uint4": np.arange(16),
}


def rounded_codes(x: Table, format: str, rounding: Rounding, saturates: bool) -> Table:
    """Return the codes of float64 numbers in a float format, on the host."""
    found = _magnitude_codes(x, format, rounding, saturates)
    if format == "fp8e8m0":  # it has no sign
        return np.where(np.isnan(x), _E8M0_NAN, found)
    signed = found + np.where(np.signbit(x), len(VALUES[format]) // 2, 0)
    if format != "hf8":
        return np.where(np.isnan(x), 0, signed)
    without_minus_zero = np.where(found == 0, 0, signed)
    return np.where(np.isnan(x), 0 if saturates else _HF8_NAN, without_minus_zero)


def _magnitude_codes(x: Table, format: str, rounding: Rounding, saturates: bool) -> Table:
    """Return the code of each number's rounded magnitude."""
    values = VALUES[format]
    positive = np.flatnonzero(np.isfinite(values) & ~np.signbit(values))
    codes = positive[np.argsort(values[positive])]
    sizes = values[codes]
    if format == "hf8" and not saturates:  # the infinity stands where the next number would
        codes = np.append(codes, _HF8_INFINITY)
        sizes = np.append(sizes, 1.5 * sizes[-1])
    size = np.clip(np.nan_to_num(np.abs(x)), sizes[0], sizes[-1])
    below = np.searchsorted(sizes, size, "right") - 1
    above = np.searchsorted(sizes, size, "left")
    middle = (sizes[below] + sizes[above]) / 2
    is_odd = codes[below] % 2 == 1
    goes_up = {
        Rounding.RINT: (size > middle) | ((size == middle) & is_odd),
        Rounding.ROUND: size >= middle,
        Rounding.FLOOR: x < 0,
        Rounding.CEIL: x > 0,
        Rounding.TRUNC: False,
        Rounding.ODD: ~is_odd,
    }[rounding]
    found: Table = codes[np.where(goes_up, above, below)]
    return found


@functools.cache
def _code_table(format: str, rounding: Rounding, saturates: bool) -> Table:
    """Return the code for each class of numbers: zero and those of each exponent, for each sign, then NaN."""
    significands = 1 + np.arange(_CLASSES) / _CLASSES  # an odd one stands for all between its neighbours
    numbers = np.outer(2.0 ** np.array(_EXPONENTS), significands).ravel()
    examples = np.append(_with_signs([0, *numbers]), np.nan)
    return rounded_codes(examples, format, rounding, saturates).astype(np.uint8)


def _class_of(x: jax.Array) -> jax.Array:
    """Return the place of each float64 in a `_code_table`."""
    per_sign = _CLASSES * len(_EXPONENTS) + 1
    magnitude = floats.magnitude_bits(x, F64)
    is_inexact = (magnitude & ((1 << _DROPPED_BITS) - 1)) != 0
    leading_bits = (magnitude >> _DROPPED_BITS).astype(np.int32) * 2 + is_inexact
    of_least_exponent = _CLASSES * (_EXPONENTS.start + F64.bias)
    place = jnp.clip(leading_bits - of_least_exponent + 1, 1, per_sign - 1)
    place = jnp.where(x == 0, 0, place) + jnp.where(jnp.signbit(x), per_sign, 0)
    return jnp.where(x != x, 2 * per_sign, place).astype(np.int32)


def _integer_codes(x: jax.Array, format: str, rounding: Rounding, saturates: bool) -> jax.Array:
    whole = jnp.where(x != x, 0, floats.round_to_integer(x, rounding))
    clamped = jnp.clip(whole, VALUES[format].min(), VALUES[format].max())
    kept = clamped if saturates else jnp.where(jnp.isinf(whole), clamped, whole)
    return jnp.mod(kept, 16).astype(np.uint8)


def _encode(
    math: Evaluator, x: Encoded, *, format: str, rounding: Rounding, saturates: bool = False
) -> list[Encoded]:
    """Return the codes of numbers. FP4 and E8M0 always saturate, and E8M0 always rounds down."""
    is_integer = VALUES[format].dtype.kind == "i"
    if math.numerics.path is Path.TANGENT and x.dtype.is_float and not is_integer:
        refusal = error("unsupported", f"a cast to {format.upper()} has no derivative", math.at)
        x = x.moved(without_derivative(x.array, refusal))
    numbers = comparable(math, x)
    if is_integer:
        return [Encoded(_integer_codes(numbers, format, rounding, saturates), U8)]
    table = _code_table(format, Rounding.TRUNC if format == "fp8e8m0" else rounding, saturates)
    return [Encoded(take(jnp.asarray(table), _class_of(numbers)), U8)]


def _decode(math: Evaluator, codes: Encoded, *, format: str, dtype: DType) -> list[Encoded]:
    values = math.constant(VALUES[format], dtype)
    return [values.moved(take(values.array, codes.array.astype(np.int32)))]


def _pack_nibbles(math: Evaluator, codes: Encoded, *, axis: int) -> list[Encoded]:
    low, high = (jax.lax.slice_in_dim(codes.array, first, None, 2, axis) for first in (0, 1))
    return [Encoded(low | high << 4, U8)]


def _unpack_nibbles(math: Evaluator, pairs: Encoded, *, axis: int) -> list[Encoded]:
    shape = list(pairs.array.shape)
    shape[axis] *= 2
    return [Encoded(jnp.stack([pairs.array & 15, pairs.array >> 4], axis + 1).reshape(shape), U8)]


OPS = (
    ArrayOp("encode", "The code of each number in a storage format.", _encode),
    ArrayOp("decode", "The number that each code stands for.", _decode, is_piecewise_linear=True),
    ArrayOp("pack_nibbles", "Pairs of 4-bit codes as bytes, the first in the low half.", _pack_nibbles),
    ArrayOp("unpack_nibbles", "The inverse of pack_nibbles.", _unpack_nibbles),
)
