"""Faults that users of other tools have reported, through whole graphs."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest

import npujax
from tests.model.rounding import MODES, exact_float, exact_integer
from tests.numerics.kernels import many_results_kernel, one_op_kernel
from tests.support import BF16, assert_same_bits

EVERY_F16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@functools.cache
def whole_numbers(mode):
    """Python integers, but for NaN and the infinities."""
    return [exact_integer(Fraction(x), mode) if math.isfinite(x) else x for x in EVERY_F16.tolist()]


def as_integers(mode, bits, is_unsigned, wraps):
    low, high = (0, 2**bits - 1) if is_unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    numbers = (
        0 if n != n else n if wraps and isinstance(n, int) else min(max(n, low), high)
        for n in whole_numbers(mode)
    )
    return np.array([n % 2**bits for n in numbers], np.uint64).astype(f"int{bits}")


def casts_of(mode):
    """(attributes, target, expected values) of each cast from f16."""
    yield "", "f32", EVERY_F16.astype(np.float32)  # nothing is rounded
    yield "", "f16", np.copysign(np.array(whole_numbers(mode), np.float16), EVERY_F16)
    yield "", "i1", EVERY_F16 != 0
    for bits in (8, 16, 32, 64):
        for sign in ("signed", "unsigned"):
            for wraps in (True, False):
                attributes = f"cast = #hfusion.type_fn<cast_{sign}>, enable_overflow = {str(wraps).lower()}, "
                yield attributes, f"i{bits}", as_integers(mode, bits, sign == "unsigned", wraps)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled(1)
def test_every_float16_through_each_cast(mode):
    with np.errstate(invalid="ignore"):
        casts = [(attributes, "%a", target, want) for attributes, target, want in casts_of(mode)]
    # The compiler has no direct cast from f16 to bf16, so this one starts from the f32 result.
    casts.append(
        ("", "%r0", "bf16", np.array([exact_float(x, BF16, mode) for x in EVERY_F16.tolist()], BF16))
    )
    ops = [
        (f"hfusion.cast {{{attributes}round_mode = #hfusion.round_mode<{mode}>}}", [source], target)
        for attributes, source, target, _ in casts
    ]
    results = npujax.parse(many_results_kernel(len(EVERY_F16), {"%a": "f16"}, ops))(EVERY_F16)
    for got, (*_, want) in zip(results, casts, strict=True):
        assert_same_bits(got, want)


def test_bfloat16_adds_as_numbers():
    text = one_op_kernel("linalg.elemwise_binary {fun = #linalg.binary_fn<add>}", [1], ["bf16"] * 2, "bf16")
    assert_same_bits(npujax.parse(text)(np.array([2.5], BF16), np.array([2.0], BF16)), np.array([4.5], BF16))


def test_bfloat16_compares_as_numbers():
    text = one_op_kernel("hfusion.compare {compare_fn = #hfusion.compare_fn<vlt>}", [2], ["bf16"] * 2, "i1")
    x = np.array([-5, -2], BF16)
    assert_same_bits(npujax.parse(text)(x, x[::-1]), np.array([True, False]))
