"""The rounding bound lets right results pass, and no more."""

import ml_dtypes
import numpy as np
import pytest

import npujax
from npujax.ops.dtypes import F16
from npujax.sweeps.rounding import kernel_bounds
from tests.sweeps import kernels


@pytest.mark.parametrize(
    ("element", "dtype", "length"), [("f16", np.float16, 4096), ("bf16", ml_dtypes.bfloat16, 200)]
)
def test_a_narrow_sum_passes_and_one_that_drops_an_element_fails(element, dtype, length):
    x = np.random.default_rng(0).uniform(-5, 5, (64, length)).astype(dtype)
    x[:, -1] = 5
    dropping = x.copy()
    dropping[0, 0] = 0.125

    def reference(x):
        return x[:, : length - (x[0, 0] == 0.125)].astype(np.float64).sum(1)

    program = npujax.parse(kernels.ROW_SUM.replace("f32", element))
    right, wrong = npujax.sweep(program, [x, dropping], reference=reference).results
    assert right.status == "pass" and right.within_bound > 0
    assert wrong.outside > 56


def test_an_exact_step_excuses_nothing():
    program = npujax.trace(lambda x: (abs(x) + 1).astype(np.int32), npujax.spec("N", dtype="float32"))
    (record,) = npujax.sweep(program, [np.float32([3, -7])], reference=lambda x: np.int32([3, 7])).results
    assert (record.status, record.outside) == ("fail", 2)


def bound_of(function, x):
    return kernel_bounds(lambda cases: [[function(*each)] for each in cases], [x], [F16])[0]


def test_a_kernels_narrow_sum_has_a_bound_below_its_large_elements():
    x = np.random.default_rng(0).uniform(-5, 5, (32, 4096)).astype(np.float16)
    bound, total = bound_of(lambda x: x.sum(1), x.astype(np.float64)), x
    while total.shape[1] > 1:
        total = total[:, ::2] + total[:, 1::2]
    assert (np.abs(total[:, 0] - x.astype(np.float64).sum(1)) < bound).all() and bound.max() < 4


def test_a_kernels_step_is_no_slope():
    assert not bound_of(lambda x: np.ceil(x) + 0.5, np.array([3.0, -2.0])).any()


def test_a_narrow_dot_product_that_drops_an_element_fails():
    x, y = np.random.default_rng(0).uniform(-5, 5, (2, 64, 2000)).astype(np.float16)
    x[:, -1], y[:, -1] = 2, 3
    dropping = x.copy()
    dropping[0, 0] = 0.125

    def reference(x, y):
        return (x.astype(np.float64) * y)[:, : 2000 - (x[0, 0] == 0.125)].sum(1)

    program = npujax.trace(lambda x, y: (x * y).sum(1), *[npujax.spec(64, 2000, dtype="float16")] * 2)
    right, wrong = npujax.sweep(program, [(x, y), (dropping, y)], reference=reference).results
    assert right.status == "pass" and right.within_bound > 0
    assert wrong.outside == 64
