"""Element types, and conversions between them."""

import ml_dtypes
import numpy as np

from tests.model.rounding import round_array

DTYPES = {
    "i1": np.dtype(bool),
    "index": np.dtype(np.int64),
    **{f"{sign}i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "s")},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
}


def is_float(dtype):
    return dtype.kind not in "biu"


def wide(x):
    return np.asarray(x, np.float64)


def rounded(x, dtype, mode="rint"):
    return np.asarray(round_array(np.asarray(x), dtype, mode))


def unsigned(x):
    return x.astype(np.uint8) if x.dtype == bool else x.view(f"u{x.itemsize}")


def signed(x):
    """MLIR reads a set `i1` as -1."""
    return -x.astype(np.int8) if x.dtype == bool else x.view(f"i{x.itemsize}")


def low_bits(x, dtype):
    x = np.asarray(x)
    return np.asarray(x.astype(np.uint8) & 1 if dtype == np.dtype(bool) else x).astype(dtype)


def whole(x, mode):
    """Round floats to whole numbers, in float64."""
    x = wide(x)
    inner = np.trunc(x)
    outer = inner + np.copysign(1, x)
    if mode == "round":
        return np.where(np.abs(x - inner) >= 0.5, outer, inner)
    if mode == "odd":
        return np.where((x != inner) & (inner % 2 == 0), outer, inner)
    return {"rint": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}[mode](x)


def _float_to_integer(x, dtype, mode, clamp):
    info, x = np.iinfo(dtype), whole(x, mode)
    size = np.fmod(np.abs(np.where(np.isfinite(x), x, 0)), 2.0**64).astype(np.uint64)
    wrapped = np.where(x < 0, -size, size).astype(dtype)
    limited = clamp | np.isinf(x)
    wrapped = np.where(limited & (x >= float(info.max + 1)), dtype.type(info.max), wrapped)
    return np.where(limited & (x < info.min), dtype.type(info.min), wrapped)


def convert(x, dtype, mode="rint", as_unsigned=False, clamp=False):
    """`x` as `dtype`. Integers on either side are read as signed unless told otherwise."""
    if not is_float(x.dtype):
        x = unsigned(x) if as_unsigned or x.dtype.kind == "u" else signed(x)
    elif is_float(dtype) and x.itemsize < dtype.itemsize:
        return x.astype(dtype)
    if is_float(dtype):
        # The x87 long double holds every 64-bit integer.
        return rounded(
            x.astype(np.longdouble if x.dtype.kind in "iu" and x.itemsize == 8 else float), dtype, mode
        )
    if dtype == np.dtype(bool):
        return low_bits(whole(x, mode).astype(np.int64) if is_float(x.dtype) else x, dtype)
    reading = np.dtype(f"u{dtype.itemsize}") if as_unsigned else dtype
    if is_float(x.dtype):
        return _float_to_integer(x, reading, mode, clamp).astype(dtype)
    if clamp:
        have, want = np.iinfo(x.dtype), np.iinfo(reading)
        x = np.clip(x, max(have.min, want.min), min(have.max, want.max))
    return np.asarray(x).astype(dtype)


def literal(text, dtype):
    if text in ("true", "false"):
        return np.asarray(text == "true").astype(dtype)
    if not is_float(dtype):
        return low_bits(np.asarray(int(text, 16 if "x" in text else 10) % 2**64, np.uint64), dtype)
    if text.startswith("0x"):
        return np.asarray(int(text, 16), f"u{dtype.itemsize}").view(dtype)
    return rounded(wide(float(text)), dtype)
