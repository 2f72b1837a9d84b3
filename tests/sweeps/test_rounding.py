"""The rounding bound lets right results pass, and no more."""

import jax
import ml_dtypes
import numpy as np
import pytest

import npujax
from tests.golden.programs import launched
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


def test_zeros_fail_for_a_softmax_of_small_values(tmp_path):
    program = npujax.trace(
        lambda x: jax.nn.softmax(x.astype("float32")).astype("float16"),
        npujax.spec("N", "V", dtype="float16"),
    )
    x = np.random.default_rng(0).uniform(-5, 5, (3, 9000)).astype(np.float16)
    powers = np.exp(x.astype(np.float64))
    right = (powers / powers.sum(1, keepdims=True)).astype(np.float16)
    for name, output in {"right": right, "zeros": 0 * right}.items():
        np.save(tmp_path / f"{name}.npy", output)
    report = npujax.sweep(program, [{"name": name, "x": x} for name in ("right", "zeros")], outputs=tmp_path)
    assert [record.status for record in report.results] == ["pass", "fail"]


def test_a_kernels_cast_through_a_narrow_type_is_no_fault():
    x = np.random.default_rng(0).uniform(-2000, 2000, 256).astype(np.float32)
    body = "out[i] = simt.cast(simt.cast(simt.cast(x[i], pl.DT_FP16), pl.DT_FP32), pl.DT_INT32)"
    function, arguments = launched(body, 1, 256, x=x, out=np.zeros(256, np.int32))
    (record,) = npujax.sweep(function, [{"x": x, "out": arguments[1]}]).results
    assert record.status == "pass" and record.within_bound > 0, record.diagnostics


def test_an_overflow_on_the_way_fails():
    program = npujax.trace(lambda x: x * x / x, npujax.spec("N", dtype="float16"))
    report = npujax.sweep(program, [np.float16([3, 200]), np.float16([3, 300])])
    assert [record.status for record in report.results] == ["pass", "fail"]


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
