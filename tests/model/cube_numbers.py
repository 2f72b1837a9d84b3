"""The Cube's arithmetic and the storage formats, in NumPy."""

import ml_dtypes
import numpy as np


def _hf8():
    """The number of each code, found by encoding every exponent and mantissa."""
    values = np.zeros(256)
    values[1:8] = 2.0 ** np.arange(-22, -15)
    for exponent in range(-15, 16):
        width = abs(exponent).bit_length()
        prefix, places = [(0b0001, 3), (0b001, 3), (0b01, 3), (0b10, 2), (0b11, 1)][width]
        field = (exponent < 0) << width - 1 | abs(exponent) - (1 << width - 1) if width else 0
        for mantissa in range(1 << places):
            values[(prefix << width | field) << places | mantissa] = (
                1 + mantissa / 2**places
            ) * 2.0**exponent
    values[0x6F] = np.inf
    values[128:] = -values[:128]
    values[0x80] = np.nan
    return values


NUMBERS = {
    "HF8": _hf8(),
    "FP4E2M1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64),
    "FP4E1M2": np.array([sign * code / 4 for sign in (1.0, -1.0) for code in range(8)]),
    "FP8E8M0": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float64),
}


def hf8_code(x, saturates):
    """The nearest code. A tie goes away from zero."""
    if np.isnan(x):
        return 0 if saturates else 0x80
    sizes = np.where(np.isinf(NUMBERS["HF8"][:128]), 49152, NUMBERS["HF8"][:128])
    size = min(abs(float(x)), 32768 if saturates else 49152)
    code = int(np.lexsort((-sizes, abs(sizes - size)))[0])
    return code | 0x80 if x < 0 and code else code


def packed(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def product(a, b, start=0):
    """Add the terms in turn, with each product and each sum rounded to float32."""
    if a.dtype == np.int8:
        return a.astype(np.int32) @ b + np.int32(start)
    total = np.broadcast_to(np.float32(start), (len(a), b.shape[1]))
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype(np.float64), b.astype(np.float64), strict=True):
            total = total + np.outer(column, row).astype(np.float32)
    return total


def truncated(factor):
    return (np.float32(factor).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
