"""Tolerances that follow from a golden's own magnitudes, for when no program gives a bound."""

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.ops.dtypes import DType

_SHORTEST_ROW = 16  # shorter rows say too little about their scale, and take that of the whole
_SAMPLES_A_ROW = 64
_SAMPLES = 4096
# Values of one sign seldom come from cancellation, so a small one among them is still accurate.
_WITHOUT_CANCELLATION = 1 / 64


def relative_tolerance(dtype: DType) -> float:
    """Return 2^-13 for float32, which a running sum of 32,000 terms needs; 4 ULP in 16 bits, and 1 in 8."""
    if dtype.bits >= 32:
        return 2.0**-13
    return (4 if dtype.bits == 16 else 1) * 2.0**-dtype.fraction_bits


def sample_positions(size: int, count: int = _SAMPLES) -> Array:
    """Return positions all over an array. They are irregular, so that no stride of the data biases them."""
    if size <= count:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, count, replace=False))


def typical_size(golden: Array) -> float:
    """Return the median magnitude of the finite elements that are not zero."""
    return float(_medians(numbers.wide(golden.reshape(-1)[sample_positions(golden.size)])[None])[0])


def _medians(rows: Array) -> Array:
    sizes = np.abs(rows)
    counted = np.isfinite(sizes) & (sizes > 0)
    ordered = np.sort(np.where(counted, sizes, np.inf), axis=1)
    medians = ordered[np.arange(len(rows)), np.maximum(counted.sum(1) - 1, 0) // 2]
    return np.where(np.isfinite(medians), medians, 0.0)


def _scales(rows: Array) -> Array:
    has_one_sign = (rows > 0).all(1) | (rows < 0).all(1)
    return _medians(rows) * np.where(has_one_sign, _WITHOUT_CANCELLATION, 1.0)


class Magnitudes:
    """The size by which each element's error is measured: its own, or that which is typical of its row.

    An element that cancellation made small still has the error of the larger values that it came from.
    """

    def __init__(self, golden: Array) -> None:
        self._flat = golden.reshape(-1)
        has_rows = golden.ndim > 1 and golden.shape[-1] >= _SHORTEST_ROW
        self._width = golden.shape[-1] if has_rows else golden.size
        self._columns = sample_positions(self._width, _SAMPLES_A_ROW if has_rows else _SAMPLES)

    def at(self, positions: Array) -> Array:
        rows, row_of_each = np.unique(positions // self._width, return_inverse=True)
        scales = _scales(numbers.wide(self._flat[rows[:, None] * self._width + self._columns]))
        return np.maximum(np.abs(numbers.wide(self._flat[positions])), scales[row_of_each])

    def tolerance(self, positions: Array, dtype: DType, relative: float) -> Array:
        """Return the error allowed to an output of `dtype`, which is never less than its least gaps."""
        least = max(relative * 2.0**dtype.fraction_bits / 2, 1.0) if dtype.bits < 32 else 4.0
        return np.maximum(relative * self.at(positions), least * numbers.ulp(np.zeros(()), dtype))
