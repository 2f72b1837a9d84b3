"""Derives tolerances from a golden's own magnitudes, for when no program gives a bound.

In a row of sums such as [3.1, -2.7, 0.001], the last element is small because its terms cancelled, and its
error is as large as its neighbours'. So an error is measured against the larger of the element and a typical
value near it. All of this is heuristic, and typical values are estimated from samples.
"""

import functools
import math

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.ops.dtypes import DType

_SHORTEST_ROW = 16  # a shorter row says too little about its scale, and takes the whole array's
# A short row of at least this length caps that scale at its own largest element, since cancellation is
# unlikely to make all its elements small.
_SHORTEST_TELLING_ROW = 4
_SAMPLES_A_ROW = 64
_OF_THE_SMALL = 16  # the typical size is at most this many times the 10th percentile
_COLUMN_MARGIN = 4  # a column counts only where it is much smaller than the row
_SAMPLES = 4096
# Values of one sign seldom come from cancellation, so a small one among them is still accurate.
_WITHOUT_CANCELLATION = 1 / 64


def relative_tolerance(dtype: DType) -> float:
    """Return the relative error that is allowed with no bound.

    It is 2^-13 for float32, which a running sum of 32,000 terms needs; 4 ULP in 16 bits, and 1 ULP in 8.
    """
    if dtype.bits >= 32:
        return 2.0**-13
    ulps = 4 if dtype.bits == 16 else 1
    return ulps * 2.0**-dtype.fraction_bits


@functools.lru_cache(maxsize=64)
def sample_positions(size: int, count: int = _SAMPLES) -> Array:
    """Return positions all over an array. They are irregular, so that no stride of the data biases them."""
    if size <= count:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, count, replace=False))


def row_length(shape: tuple[int, ...]) -> int:
    """Return the length of the last axis, or the size of the whole if rows are too short for statistics."""
    return shape[-1] if len(shape) > 1 and shape[-1] >= _SHORTEST_ROW else math.prod(shape)


def typical_size(golden: Array) -> float:
    """Return the median magnitude of the finite elements that are not zero."""
    return float(_typical_sizes(numbers.wide(golden.reshape(-1)[sample_positions(golden.size)])[None])[0])


def _typical_sizes(lines: Array) -> Array:
    """Return the median of each line's distinct magnitudes that are finite and not zero.

    It is capped by `_OF_THE_SMALL`, so that the huge values of a mask, such as -1e9, do not count as typical.
    """
    sizes = np.abs(lines)
    sizes = np.sort(np.where(np.isfinite(sizes) & (sizes > 0), sizes, np.inf), axis=1)
    sizes[:, 1:][sizes[:, 1:] == sizes[:, :-1]] = np.inf  # a fill value counts once
    sizes.sort(axis=1)
    last = np.maximum(np.isfinite(sizes).sum(1) - 1, 0)
    each = np.arange(len(lines))
    typical = np.minimum(sizes[each, last // 2], _OF_THE_SMALL * sizes[each, last // 10])
    return np.where(np.isfinite(typical), typical, 0.0)


def _scales(lines: Array) -> Array:
    """Return each line's typical size, or a small share of that if all its values have one sign."""
    has_one_sign = (lines > 0).all(1) | (lines < 0).all(1)
    return _typical_sizes(lines) * np.where(has_one_sign, _WITHOUT_CANCELLATION, 1.0)


class Magnitudes:
    """The size by which each element's error is measured: its own, or that typical of its row and column.

    An element that cancellation made small still has the error of the larger values that it came from.
    """

    def __init__(self, golden: Array) -> None:
        self._matrix = golden.reshape(-1, golden.shape[-1] if golden.ndim else 1)

    def at(self, positions: Array) -> Array:
        """Return the size for each row-major position."""
        height, width = self._matrix.shape
        rows, columns = np.divmod(positions, width)
        if width >= _SHORTEST_ROW:
            scales = _line_scales(self._matrix, rows)
        else:
            flat = self._matrix.reshape(1, -1)
            scales = _line_scales(flat, np.zeros_like(rows))
            if width >= _SHORTEST_TELLING_ROW:
                scales = np.fmin(scales, np.abs(numbers.wide(self._matrix[rows])).max(1))
        if height >= _SHORTEST_ROW and width > 1:
            scales = np.minimum(scales, _COLUMN_MARGIN * _line_scales(self._matrix.T, columns, signed=False))
        return np.maximum(np.abs(numbers.wide(self._matrix[rows, columns])), scales)

    def tolerance(self, positions: Array, dtype: DType, relative: float) -> Array:
        """Return the error allowed at each flat position. It is never below the gap between subnormals."""
        least = max(relative * 2.0**dtype.fraction_bits / 2, 1.0) if dtype.bits < 32 else 4.0
        return np.maximum(relative * self.at(positions), least * numbers.ulp(np.zeros(()), dtype))


def _line_scales(matrix: Array, rows: Array, *, signed: bool = True) -> Array:
    """Return the scale of each of these rows, from a sample of its elements."""
    distinct, place_of_each = np.unique(rows, return_inverse=True)
    count = _SAMPLES if len(matrix) == 1 else _SAMPLES_A_ROW
    lines = numbers.wide(matrix[distinct[:, None], sample_positions(matrix.shape[1], count)])
    return (_scales(lines) if signed else _typical_sizes(lines))[place_of_each]
