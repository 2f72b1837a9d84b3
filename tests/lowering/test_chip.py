"""Flushing, saturation, contraction, the order of cores and the dropped init."""

from fractions import Fraction

import numpy as np
import pytest

import npujax
from tests.model.rounding import exact_float
from tests.numerics.kernels import kernel, one_op_kernel, reduce_kernel
from tests.support import BF16, assert_same_bits, ordinary

pytestmark = pytest.mark.filterwarnings("ignore::npujax.KernelWarning")

A5 = "Ascend950PR_9589"


def binary(name, element, size, **options):
    op = f"linalg.elemwise_binary {{fun = #linalg.binary_fn<{name}>}}"
    return npujax.parse(one_op_kernel(op, (size,), [element] * 2, element), **options)


def test_a_950_flushes_in_division_and_not_in_multiplication():
    a = np.float32([1, 1e-39, 1e-30, -1e-39])
    b = np.float32([-5.02e-39, 1e-39, 1e10, 1])
    with np.errstate(all="ignore"):
        assert_same_bits(
            binary("div", "f32", 4, mode="compiled", target=A5)(a, b), np.float32([-np.inf, np.nan, 0, -0.0])
        )
        assert_same_bits(binary("mul", "f32", 4, mode="compiled", target=A5)(a, b), a * b)
        assert_same_bits(binary("div", "f32", 4, mode="compiled")(a, b), a / b)
        assert_same_bits(binary("div", "f32", 4, target=A5)(a, b), a / b)


def test_saturation_of_arithmetic():
    a = np.float16([60000, -60000, np.inf, np.nan, 1])
    b = np.float16([60000, -60000, -np.inf, 1, 2])
    assert_same_bits(binary("add", "f16", 5, saturate=True)(a, b), np.float16([65504, -65504, 0, 0, 3]))
    assert np.isnan(binary("max_signed", "f16", 5, saturate=True)(a, b)[3])
    assert np.isinf(binary("add", "f32", 5, saturate=True)(np.full(5, np.inf, "f"), np.ones(5, "f"))).all()
    huge = np.full(5, 3e38, BF16)
    assert np.isfinite(np.float32(binary("add", "bf16", 5, saturate=True)(huge, huge))).all()
    assert np.isinf(np.float32(binary("add", "bf16", 5, saturate=True, target=A5)(huge, huge))).all()


def test_saturation_of_casts_and_of_partial_sums():
    cast = npujax.parse(one_op_kernel("hfusion.cast", (4,), ["f32"], "f16"), saturate=True)
    assert_same_bits(cast(np.float32([1e6, -np.inf, np.nan, -0.0])), np.float16([65504, -65504, 0, -0.0]))
    total = npujax.parse(reduce_kernel((1, 4), [1], "f16"), saturate=True)
    assert total(np.float16([[60000, 60000, -30000, 100]]))[0] == 35584


@pytest.mark.parametrize("sum_of", [lambda p, c: p + c, lambda p, c: p - c, lambda p, c: c - p])
def test_contraction_rounds_once_and_keeps_the_tiling(sum_of):
    a, b, c = ordinary(np.random.default_rng(0), (3, 200), np.float32)
    plain = npujax.trace(lambda a, b, c: sum_of(a * b, c), *[npujax.spec(200, dtype="float32")] * 3)
    fused = plain.with_options(contract=True)
    exact = (
        sum_of(Fraction(float(x)) * Fraction(float(y)), Fraction(float(z)))
        for x, y, z in zip(a, b, c, strict=True)
    )
    assert_same_bits(fused(a, b, c), np.float32([exact_float(value, np.float32, "rint") for value in exact]))
    assert_same_bits(plain(a, b, c), sum_of(a * b, c))
    assert (fused(a, b, c) != plain(a, b, c)).any()
    assert fused.plan().to_dict() == plain.plan().to_dict()


def test_order_seed_shuffles_the_cores_reproducibly():
    x = ordinary(np.random.default_rng(0), (70001, 3), np.float32)
    program = npujax.parse(reduce_kernel(x.shape, [0]), deterministic=False)
    ordered, first, again = (np.asarray(program.with_options(order_seed=seed)(x)) for seed in (None, 1, 1))
    assert_same_bits(first, again)
    assert (first != ordered).any()
    np.testing.assert_allclose(first, x.sum(0, np.float64), rtol=1e-4)


@pytest.mark.parametrize(("start", "warns"), [("5.0", True), ("0.0", False)])
def test_compiled_mode_drops_the_init_of_a_returned_reduce(start, warns):
    program = npujax.parse(reduce_kernel((2, 8), [1], start=start))
    x = np.ones((2, 8), np.float32)
    assert program(x).tolist() == [8 + float(start)] * 2
    assert program.with_options(mode="compiled")(x).tolist() == [8, 8]
    assert ["drops the init" in found.message for found in npujax.check(program, mode="compiled")] == [
        True
    ] * warns


def test_compiled_mode_says_whose_rewrites_a_950_gets():
    (found,) = npujax.check(binary("add", "f32", 8, mode="compiled", target=A5))
    assert (found.code, found.severity) == ("rewrite", "warning") and "910B" in found.message


@pytest.mark.parametrize(
    ("flag", "expected"), [("", 1), ("arith.fastmath = #arith.fastmath<contract>", 1 + 2**-10)]
)
def test_compiled_mode_drops_a_round_trip_that_is_marked_to_allow_it(flag, expected):
    wide = "tensor<8xf32>"
    narrow = "tensor<8xbf16>"
    text = kernel(
        [wide],
        wide,
        f"%half = tensor.empty() : {narrow}",
        f"%down = hfusion.cast {{{flag}}} ins(%a : {wide}) outs(%half : {narrow}) -> {narrow}",
        f"%up = hfusion.cast {{{flag}}} ins(%down : {narrow}) outs(%empty : {wide}) -> {wide}",
        f"%result = linalg.abs ins(%up : {wide}) outs(%empty : {wide}) -> {wide}",
    )
    assert npujax.parse(text, mode="compiled")(np.full(8, 1 + 2**-10, np.float32))[0] == expected


def test_ldexp_scales_by_a_power_of_two():
    op = "hfusion.elemwise_binary {fun = #hfusion.binary_fn<ldexp>}"
    x = np.float32([3, 3, 0, 1.5, -1e-40, np.inf])
    powers = np.int32([4, -150, 9999, 9999, 200, -9999])
    with np.errstate(all="ignore"):
        expected = np.ldexp(x, powers)
    assert_same_bits(
        npujax.parse(one_op_kernel(op, (6,), ["f32"] * 2, "f32"))(x, np.float32(powers)), expected
    )
