"""Turns drawn numbers into the integers that stand for them. See `Parameter.codes`."""

import numpy as np

from npujax.golden.numbers import Array, largest, map_chunks
from npujax.ops.dtypes import F32, DType
from npujax.ops.modes import Rounding
from npujax.pypto.cube.way_out import SIGN_BIT
from npujax.runtime.runnable import SCALE_WORDS

_PACKED = ("fp4e2m1", "fp4e1m2", "int4", "uint4")


def numbers_in_a_code(codes: str) -> int:
    """Return how many numbers one element of the array holds."""
    return 2 if codes in _PACKED else 1


def limits_of(codes: str) -> tuple[float, float]:
    """Return the least and the greatest finite number that has a code."""
    from npujax.ops.codes import VALUES

    if codes == SCALE_WORDS:
        return -largest(F32), largest(F32)
    finite = VALUES[codes][np.isfinite(VALUES[codes])]
    return finite.min().item(), finite.max().item()


def encoded(numbers: Array, codes: str, dtype: DType) -> Array:
    """Return a flat array of float32 numbers as a flat array of their codes."""
    if codes == SCALE_WORDS:
        words = numbers.view(np.uint32).astype(np.uint64) | np.uint64(1 << SIGN_BIT)
        return words.astype(dtype.numpy)  # 32 bits keep only the factor
    each = map_chunks(lambda part: _codes_of(part.astype(np.float64), codes), numbers, dtype=np.uint8)
    return each[::2] | each[1::2] << 4 if codes in _PACKED else each


def _codes_of(numbers: Array, codes: str) -> Array:
    from npujax.ops.codes import VALUES, rounded_codes

    if VALUES[codes].dtype.kind == "i":
        return np.clip(np.rint(np.nan_to_num(numbers)), *limits_of(codes)) % 16
    return rounded_codes(numbers, codes, Rounding.RINT, saturates=False)
