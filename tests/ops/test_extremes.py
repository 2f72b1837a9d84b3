"""Extremes along an axis, against Python's own comparison of the values."""

import math

import jax
import numpy as np
import pytest

from npujax.ops import extremes
from npujax.ops.dtypes import BF16, F16, F32, I8, U64
from tests.support import assert_same_bits

LENGTH = 1001  # so that the slices of both passes overlap


def by_value_and_sign(number):
    return number, math.copysign(1, number)


def rows_of(dtype):
    """Return rows of random bits with no NaN, and for floats some of zeros and subnormals alone."""
    bits = np.random.default_rng(0).integers(0, 256, (6, LENGTH * dtype.itemsize), np.uint8)
    x = bits.view(dtype.numpy)
    if dtype.is_float:
        with np.errstate(invalid="ignore"):
            x[x != x] = 1
        words = x.view(dtype.unsigned.numpy)
        sign = 1 << (dtype.bits - 1)
        words[0] &= sign
        words[1] &= sign | 7
        words[2] |= sign
        x[3, [0, -1]] = [-np.inf, np.inf]
    return x


def raw(x, dtype):
    return x.view(dtype.unsigned.numpy) if dtype in (F16, BF16) else x


@pytest.mark.parametrize("dtype", [F32, BF16, F16, I8, U64], ids=str)
@pytest.mark.parametrize(("choose", "axis"), [(max, 1), (min, 0)])
def test_the_extreme_and_its_first_position(dtype, choose, axis):
    x = rows_of(dtype)
    rows = (x.astype(np.float64) if dtype.is_float else x).tolist()

    @jax.jit
    def both(x):
        settings = {"dtype": dtype, "axis": axis, "largest": choose is max}
        return extremes.extreme(x, **settings), extremes.first_extreme(x, **settings, is_hidden=False)

    with jax.enable_x64(True):
        best, first = both(raw(x if axis == 1 else x.T, dtype))
    expected = np.array([choose(row, key=by_value_and_sign) for row in rows], dtype.numpy)
    assert_same_bits(np.asarray(best).view(dtype.numpy), expected)
    assert first.tolist() == [row.index(choose(row)) for row in rows]


@pytest.mark.parametrize("largest", [True, False])
def test_any_nan_gives_the_usual_nan(largest):
    x = np.ones((3, 40), np.float32)
    x.view(np.uint32)[[0, 1], [39, 7]] = [0x7F800001, 0xFFFFFFFF]
    best = np.asarray(extremes.extreme(x, F32, 1, largest=largest))
    assert best.view(np.uint32).tolist() == [0x7FC00000, 0x7FC00000, 0x3F800000]
