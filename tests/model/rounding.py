"""Rounding by exact rational arithmetic, and by searching a float type's own values."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")


def exact_integer(value, mode):
    """Round a Fraction to an integer."""
    below = math.floor(value)
    if below == value:
        return below
    twice_excess = 2 * (value - below)
    up = {
        "rint": twice_excess > 1 or (twice_excess == 1 and below % 2),
        "round": twice_excess > 1 or (twice_excess == 1 and value > 0),
        "floor": False,
        "ceil": True,
        "trunc": value < 0,
        "odd": below % 2 == 0,
    }[mode]
    return below + bool(up)


def exact_float(value, dtype, mode="rint"):
    """Round an int, float or Fraction to a Python float that `dtype` can hold."""
    if value == 0 or (isinstance(value, float) and not math.isfinite(value)):
        return float(value)
    info, value = ml_dtypes.finfo(dtype), Fraction(value)
    sign = -1 if value < 0 else 1
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = abs(exact_integer(value / step, mode) * step)
    if rounded > float(info.max):
        towards_zero = mode in ("trunc", "odd", "floor" if sign > 0 else "ceil")
        return sign * (float(info.max) if towards_zero else math.inf)
    return math.copysign(rounded, sign)


def round_array(wide, dtype, mode="rint"):
    """Round a float64 (or long double) array to `dtype` by picking one of each value's two neighbours."""
    dtype = np.dtype(dtype)
    if dtype == np.float64:
        return np.asarray(wide, dtype)
    with np.errstate(all="ignore"):
        if mode == "rint" and dtype in (np.float32, np.float16) and wide.dtype == np.float64:
            return wide.astype(dtype)
        bits_type, info = f"u{dtype.itemsize}", ml_dtypes.finfo(dtype)
        size = np.abs(wide)
        guess = np.asarray(np.minimum(size, float(info.max)).astype(np.float64).astype(dtype))
        low_bits = np.asarray(guess.view(bits_type) - (guess.astype(np.float64) > size)).astype(bits_type)
        low = low_bits.view(dtype).astype(wide.dtype)
        high = low + 2.0 ** (np.frexp(np.maximum(low, float(info.tiny)))[1] - 1 - info.nmant)
        excess, odd = np.sign(2 * size - low - high), low_bits % 2 == 1
        up = (size > low) & {
            "rint": (excess > 0) | ((excess == 0) & odd),
            "round": excess >= 0,
            "floor": wide < 0,
            "ceil": wide > 0,
            "trunc": False,
            "odd": ~odd & (low < float(info.max)),
        }[mode]
        chosen = np.where(np.isfinite(wide), np.where(up, high, low), size)
        return np.asarray(np.copysign(chosen, wide).astype(np.float64).astype(dtype))
