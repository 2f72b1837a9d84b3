"""Kernels that use the Cube or registers, under JAX's transforms, in float64 mode, and in sweeps."""

import jax
import jax.numpy as jnp
import mx_matmul
import numpy as np
import pytest
import tiled_matmul

import npujax
import npujax.language as pl
from npujax.testing import sweep_cases
from tests.golden import cube_devices as devices
from tests.golden import cube_kernels as kernels
from tests.golden.cube_devices import F16, F32, F64
from tests.golden.cube_kernels import K, M, N
from tests.model.cube_numbers import product, truncated
from tests.simt.build import refusal

RNG = np.random.default_rng(0)
A, B = (RNG.standard_normal(shape).astype(F16) for shape in ((M, K), (K, N)))
BIAS = RNG.standard_normal((1, N), F32)
DIRECTION = RNG.integers(-3, 4, (M, N)).astype(F32)


def of_operands(kernel, blocks=1, **options):
    """Return the kernel as a function of `a`, `b` and `bias`. Its other tensors start as zeros."""
    function = npujax.as_function(kernel, blocks, **options)
    zeros = [np.zeros(each.shape, each.dtype.numpy) for each in function.parameters()[3:]]
    return lambda *operands: function(*operands, *zeros)


def in_strips(x):
    return x.reshape(M, -1, 16).swapaxes(0, 1).reshape(M, N)


def assert_same_gradients(ours, plain):
    def gradients(function, *operands):
        return jax.grad(lambda *given: jnp.sum(function(*given) * DIRECTION), (0, 1, 2))(*operands)

    wanted = gradients(plain, A.astype(F32), B.astype(F32), BIAS)
    for got, expected in zip(gradients(ours, A, B, BIAS), wanted, strict=True):
        # A cotangent is rounded to float16 at the result and at the inputs.
        np.testing.assert_allclose(got, expected, atol=np.finfo(F16).eps * np.abs(expected).max())


@pytest.mark.exhaustive
def test_gradients_pass_through_each_way_out_of_acc():
    function = of_operands(kernels.linear(stores_codes=False), 2)

    def ours(*operands):
        outputs = function(*operands)
        return outputs["plain"] + outputs["halves"] + outputs["added"] + outputs["strips"]

    def plain(a, b, bias):
        acc = a @ b + bias
        return 3 * acc + jax.nn.relu(acc) * truncated(kernels.SCALE) + in_strips(acc)

    assert_same_gradients(ours, plain)


@pytest.mark.exhaustive
def test_gradients_pass_between_cores():
    function = of_operands(kernels.exponential(0x4000))
    assert_same_gradients(lambda *x: function(*x)["out"], lambda a, b, bias: jnp.exp((a @ b + bias) / 64))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error")
def test_the_gradient_of_an_mx_product():
    m, k, n = mx_matmul.M, mx_matmul.K, mx_matmul.N
    a, b = (RNG.integers(-2, 3, shape).astype("float8_e4m3fn") for shape in ((m, k), (k, n)))
    a_codes = RNG.integers(125, 129, (m, k // 32), np.uint8)
    scales = a_codes.reshape(m, -1, 2), np.full((k // 64, n, 2), 126, np.uint8)
    function = npujax.as_function(mx_matmul.mx_matmul)
    got = jax.grad(lambda a: function(a, b, *scales, np.zeros((m, n), F32))["out"].sum())(jnp.asarray(a))
    wanted = b.astype(F64).sum(1) / 2 * np.exp2(a_codes - 127.0).repeat(32, 1)
    np.testing.assert_array_equal(np.asarray(got, F32), wanted.astype(a.dtype).astype(F32))


def test_a_gradient_through_a_cast_to_hf8_is_refused():
    function = of_operands(kernels.linear())
    found = refusal(jax.grad(lambda bias: function(A, B, bias)["plain"].sum()), BIAS)
    assert found.code == "unsupported" and "HF8" in found.message


@pytest.mark.exhaustive
def test_a_gradient_through_memory_of_two_types_is_refused():
    function = of_operands(kernels.exponential(0))
    found = refusal(jax.grad(lambda bias: function(A, B, bias)["out"].sum()), BIAS)
    assert found.code == "unsupported" and "source and target are seen as several types" in found.message


@pytest.mark.exhaustive
def test_jit_and_vmap_give_the_bits_of_a_mixed_kernel():
    function = of_operands(kernels.exponential(0x4000))
    batch = np.stack([A, np.where(A > 2, np.nan, A * F16(2**-20))])
    outputs = jax.jit(jax.vmap(function, (0, None, None)))(batch, B, BIAS)
    for a, workspace, out in zip(batch, outputs["workspace"], outputs["out"], strict=True):
        acc = product(a, B, BIAS)
        np.testing.assert_array_equal(workspace, acc)
        np.testing.assert_array_equal(out, np.exp(acc.astype(F64) / 64).astype(F32).astype(F16))


def test_float64_mode_rounds_nowhere_but_in_a_scale_and_a_code():
    outputs = of_operands(kernels.linear(), 2, mode="float64")(A, B, BIAS)
    acc = A.astype(F64) @ B.astype(F64) + BIAS
    scaled = acc * F64(truncated(kernels.SCALE))
    expected = {"plain": acc, "halves": scaled.clip(0), "added": 2 * acc, "strips": in_strips(acc)}
    for name, wanted in expected.items():
        np.testing.assert_allclose(outputs[name], wanted, atol=1e-12, rtol=0)
    np.testing.assert_array_equal(outputs["quantised"], np.rint(scaled))


def test_a_sweep_takes_the_matrices_of_a_product_to_be_square():
    cases = sweep_cases(tiled_matmul.matmul[None, 2], 12, max_elements=2**12)
    shapes = [{x.shape for x in case.values[0].arguments()} for case in cases]
    assert all(len(each) == 1 and len(set(*each)) == 1 for each in shapes), shapes


@pl.jit
def scaled_product(
    a: pl.Tensor[[M, K], pl.DT_FP16],
    b: pl.Tensor[[K, N], pl.DT_FP16],
    bias: pl.Tensor[[1, N], pl.DT_FP32],
    out: pl.Tensor[[M, N], pl.DT_FP16],
    scale: pl.DT_FP32,
):
    with pl.section_cube():
        pl.store(out, kernels.multiplied(a, b, bias), [0, 0], scale=scale)


def test_a_sweep_gives_a_scalar_scale_its_own_range():
    scales = [case.values[0].arguments()[-1] for case in sweep_cases(scaled_product[None, 1], 6)]
    assert len(scales) == 6 and all(0.05 <= scale <= 0.5 for scale in scales), scales


@pytest.mark.exhaustive
def test_a_sweep_of_a_product_shares_code_and_keeps_the_bits(tmp_path):
    given = {"shapes": {"a": "MxK", "b": "KxN", "out": "MxN"}, "max_elements": 2**14, "workers": 1}
    kernel = tiled_matmul.matmul[None, 2]
    report = npujax.sweep(kernel, 24, reference=lambda a, b, _: product(a, b), standard="exact", **given)
    assert report.passed, report
    report = npujax.sweep(kernel, 16, reference=lambda a, b, _: devices.product(a, b), **given)
    assert report.passed, report
    short = npujax.sweep(kernel, [((20, 70), (69, 30), (20, 30))], workers=1)
    assert short.counts["fail"] == 1 and "out-of-bounds" in str(short)
