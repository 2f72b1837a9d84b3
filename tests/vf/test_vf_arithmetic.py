"""Each lanewise operation in each of its types, against NumPy."""

import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from tests.model.rounding import exact_float
from tests.support import BF16, any_bits, is_float, ordinary, with_specials
from tests.vf.expressions import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    NUMBERS,
    SCATTERED,
    U8,
    U16,
    U32,
    U64,
    N,
    assert_gives,
    each_mask,
    findings,
    lanes,
    mask_bits,
    only,
    refused,
    spelled,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands(dtype, draw=with_specials):
    rng = np.random.default_rng(dtype.num)
    return [(draw if is_float(dtype) else any_bits)(rng, lanes(dtype), dtype) for _ in range(3)]


def larger(a, b):
    """As np.maximum, but +0 is above -0."""
    return (
        np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))
        if is_float(a.dtype)
        else np.maximum(a, b)
    )


def smaller(a, b):
    return -larger(-a, -b) if is_float(a.dtype) else np.minimum(a, b)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_arithmetic_and_comparisons(dtype, mask):
    a, b, c = operands(dtype)
    a[5::16] = 3
    b[::7] = a[::7]
    three = np.full_like(a, 3)
    values = {
        "add(a, b, m)": a + b,
        "sub(a, b, m)": a - b,
        "max(a, b, m)": larger(a, b),
        "min(a, b, m)": smaller(a, b),
        "adds(a, 3, m)": a + three,
        "subs(a, n, m)": a - np.full_like(a, N),
        "maxs(a, 3, m)": larger(a, three),
        "mins(a, 3, m)": smaller(a, three),
    }
    if dtype.itemsize > 1:
        values["mul(a, b, m)"] = a * b
    if dtype.itemsize > 1 and dtype != BF16:
        values["muls(a, 3, m)"] = a * three
    if dtype in (I8, I16, I32, I64, F16, F32):
        values |= {"abs(a, m)": np.abs(a), "neg(a, m)": -a}
    if dtype in (I32, I64, F16, F32):
        values["relu(a, m)"] = larger(a, np.zeros_like(a))
    if dtype in (I64, F16, F32):
        values["abs_sub(a, b, m)"] = np.abs(a - b)
    if is_float(dtype):
        values["truncate(a, m)"] = np.trunc(a)
    if dtype in (F16, F32):
        values["div(a, b, m, precision=True)"] = a / b
        values["sqrt(a, m)"] = np.sqrt(a)
        values["leaky_relu(a, 3, m)"] = np.where(a >= 0, a, a * three)
        values["prelu(a, b, m)"] = np.where(a >= 0, a, a * b)
    expected = {f"vf.{text}": mask.zeroed(result) for text, result in values.items()}
    for op in ("eq", "ne", "lt", "le", "gt", "ge"):
        compare = getattr(operator, op)
        expected[f"vf.{op}(a, b, m)"] = mask_bits(compare(a, b) & mask.active(dtype))
        expected[f"vf.{op}(a, 3, m)"] = mask_bits(compare(a, three) & mask.active(dtype))
    constant_tail = f"vf.update_mask({N}, dtype={spelled(dtype)})"
    expected |= {
        "vf.gt(a, 3, every)": mask_bits(a > three),
        "vf.add(a, b, every)": a + b,
        f"vf.add(a, b, {constant_tail})": only(np.arange(len(a)) < N, a + b),
        "vf.select(a, b, m)": np.where(mask.active(dtype), a, b),
    }
    for op in ("add", "max", "min"):
        merged = np.where(mask.active(dtype), values[f"{op}(a, b, m)"], c)
        expected[f"d = c; d = vf.{op}(a, b, m, mode=pl.MergeMode.MERGING)"] = merged
    assert_gives(expected, mask=mask, a=a, b=b, c=c)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_functions_round_once_and_other_logarithms_twice(dtype, mask):
    a, b, _ = operands(dtype, ordinary)
    a = np.abs(a)

    def rounded(function, x, target=dtype):
        with mpmath.workprec(120):
            return np.array([exact_float(float(function(float(each))), target) for each in x], target)

    natural = rounded(mpmath.log, a)
    expected = {
        "vf.exp(b, m, precision=True)": mask.zeroed(rounded(mpmath.exp, b)),
        "vf.ln(a, m)": mask.zeroed(natural),
        "vf.log(a, m)": mask.zeroed(natural),
        "vf.log2(a, m)": mask.zeroed(natural * dtype.type(1 / np.log(2))),
        "vf.log10(a, m)": mask.zeroed(natural * dtype.type(1 / np.log(10))),
    }
    for position, layout in enumerate(("ZERO", "ONE")):
        chosen = slice(position, None, 2) if dtype == F16 else slice(None)
        difference = a[chosen].astype(F32) - b[chosen].astype(F32)
        result = only(mask.active(dtype)[chosen], rounded(mpmath.exp, difference, F32))
        expected[f"vf.exp_sub(a, b, m, layout=pl.CastLayout.{layout}, dtype=pl.DT_FP32)"] = result
    assert_gives(expected, mask=mask, a=a, b=b)


def fused(a, b, c):
    if not is_float(a.dtype):
        return a * b + c
    exact = (
        Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)
    )
    return np.array([exact_float(each, a.dtype) for each in exact], a.dtype)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [each for each in NUMBERS if each.itemsize > 1], ids=str)
def test_multiply_add_reads_the_assigned_name_and_rounds_once(dtype, mask):
    a, b, c = operands(dtype, ordinary)
    forms = {("mul_add_dst", "a, b"): fused(a, b, c)}
    if is_float(dtype):
        forms["mul_dst_add", "a, b"] = fused(c, a, b)
        assert (fused(a, b, c) != a * b + c).any()
    if dtype in (F16, F32, I64, U64):
        forms["axpy", "a, 3"] = fused(a, np.full_like(a, 3), c)
    expected = {}
    for (name, sources), result in forms.items():
        expected[f"d = c; d = vf.{name}({sources}, m)"] = mask.zeroed(result)
        expected[f"vf.{name}_acc(c, {sources}, m)"] = mask.zeroed(result)
    assert_gives(expected, mask=mask, a=a, b=b, c=c)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_integer_division(dtype, mask):
    a, b, _ = operands(dtype)
    width = 8 * dtype.itemsize
    counts = (np.arange(len(a)) * 3 % (width + 9)).astype(dtype)

    def each(function, x, y):
        exact = [function(int(p), int(q)) % 2**width for p, q in zip(x, y, strict=True)]
        return mask.zeroed(np.array(exact, f"u{dtype.itemsize}").view(dtype))

    expected = {
        "vf.shift_left(a, counts, m)": each(int.__lshift__, a, counts),
        "vf.shift_right(a, counts, m)": each(int.__rshift__, a, counts),
        "vf.shift_left(a, 3, m)": each(int.__lshift__, a, [3] * len(a)),
        "vf.shift_right(a, n, m)": each(int.__rshift__, a, [N] * len(a)),
        "vf.shift_right(a, 256, m)": each(int.__rshift__, a, [256] * len(a)),
    }
    b = mask.zeroed(b >> width // 2 | 1)  # the inactive lanes divide by zero
    if width > 8:
        expected["vf.div(a, b, m)"] = each(lambda p, q: int(Fraction(p, q or 1)), a, b)
    assert_gives(expected, mask=mask, a=a, b=b, counts=counts)


@each_mask
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [I32, U32], ids=str)
def test_wide_products_and_carries(dtype, mask):
    a, b, _ = operands(dtype)
    b[:8] = ~a[:8]  # here the incoming carry decides
    b[8:16] = a[8:16]
    wide = I64 if dtype == I32 else U64
    product = a.astype(wide) * b.astype(wide)
    carry = "vf.create_mask(pattern=pl.MaskPattern.M3)"
    expected = {
        "d, high = vf.mull(a, b, m); high = d": mask.zeroed(product.astype(dtype)),
        "low, d = vf.mull(a, b, m); low = d": mask.zeroed((product >> 32).astype(dtype)),
    }
    for name, second in (("addc", b), ("subc", ~b)):
        total = a.view(U32).astype(I64) + second.view(U32) + (np.arange(64) % 3 == 0)
        expected[f"flags, words = vf.{name}(a, b, {carry}, m); d = words"] = mask.zeroed(total.astype(dtype))
        carries = mask_bits((total >= 2**32) & mask.active(dtype))
        expected[f"flags, words = vf.{name}(a, b, {carry}, m); d = flags"] = carries
    assert_gives(expected, mask=mask, a=a, b=b)


def test_the_type_is_a_label():
    rng = np.random.default_rng(0)
    a, b = (any_bits(rng, 64, U32) & 0x83038303 for _ in range(2))
    x = ordinary(rng, 64, F32)
    expected = {
        "vf.eq(a, b, m, cmp_dtype=pl.DT_UINT8)": (a.view(U8) == b.view(U8)) & SCATTERED.bits,
        "vf.lt(a, b, every, cmp_dtype=pl.DT_INT32)": mask_bits(a < b),
        "vf.shift_right(a, 3, every, dtype=pl.DT_INT16)": a.view(I16) >> 3,
        "vf.add(a, x, m)": SCATTERED.zeroed(a + x.view(U32)),
        "vf.add(vf.full(2.0), vf.full(n, dtype=pl.DT_FP32), m)": SCATTERED.zeroed(np.full(64, 2 + N, F32)),
        "vf.add(x, x, vf.create_mask(pattern=pl.MaskPattern.ALLF))": np.zeros(64, F32),
        "vf.muls(src0=x, scaler=2.0, preg=every)": x * 2,
        "d = a; d = vf.mul_add_dst(a, b, every, dtype=pl.DT_UINT16)": a.view(U16) * (b.view(U16) + 1),
        "vf.select(vf.load_align(a_tile, dtype=pl.DT_BOOL), x, m)": np.where(
            SCATTERED.bits, a.view(U8), x.view(U8)
        ),
        "vf.abs(vf.bit_cast(vf.bit_cast(x, dtype=pl.DT_INT8)), every)": np.abs(x),
        "vf.unsqueeze(preg=vf.create_mask())": np.arange(64, dtype=I32),
        "vf.arange(start=0, order='DECREASE_ORDER')": np.arange(64, dtype=I32)[::-1],
    }
    assert_gives(expected, a=a, b=b, x=x)


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("vf.exp(i, m)", "type", "vf.exp takes f16, f32, not i32"),
        ("vf.add(x, 1.0, m)", "type", "takes a register as its second source, not f32"),
        ("vf.adds(x, x, m)", "type", "must be a scalar, not a register"),
        ("vf.add(x, x, x)", "type", "takes a mask as its mask, not a register"),
        ("vf.add(x, x, m, mode=1)", "type", "must be a member of pl.MergeMode"),
        ("d = x; d = vf.sub(x, x, m, mode=pl.MergeMode.MERGING)", "type", "does not take MergeMode.MERGING"),
        ("vf.mul_add_dst(x, x, m)", "usage", "reads the name that it assigns"),
        ("d = m; d = vf.axpy(x, 2.0, m)", "usage", "reads the name that it assigns"),
        ("vf.histograms(i, m)", "usage", "reads the name that it assigns"),
        ("vf.move(x, m, mode=pl.MergeMode.ZEROING)", "type", "does not take MergeMode.ZEROING"),
        ("vf.mask_gen_with_reg_tensor(i, offset=32)", "out-of-bounds", "from 0 to 31 for i32, not 32"),
        ("vf.pack(i, dtype=pl.DT_UINT64)", "type", "at most 32 bits"),
        ("vf.gather(x, bits)", "type", "needs an index as wide as its f32 source"),
    ],
)
def test_refusals(text, code, words):
    found = refused(text, x=np.zeros(64, F32), i=np.zeros(64, I32))
    assert (found.code, words in found.message) == (code, True), found.message
    assert text in found.source


@pytest.mark.usefixtures("unoptimised")
def test_a_check_warns_of_doubtful_lanes_and_not_of_their_clean_twins():
    divisors = np.where(SCATTERED.active(I32), 3, 0).astype(I32)
    faulty = {
        "vf.move(i, m)": ("uninitialized", "holds no register yet"),
        "vf.div(i, i, every)": ("divide-by-zero", f"in lane {np.argmin(divisors)}"),
        "vf.abs(i, vf.update_mask(n - 64))": ("mask-mismatch", f"the count {N - 64} as unsigned"),
    }
    clean = ["d = i; d = vf.move(i, m)", "vf.div(i, i, m)", "vf.abs(i, vf.update_mask(pl.max(n - 64, 0)))"]
    found = findings(dict.fromkeys([*faulty, *clean], I32), i=divisors)
    assert len(found) == len(faulty)
    for each in found:
        code, words = faulty[each.source.strip().removeprefix("d = ")]
        assert (each.code, each.severity, words in each.message) == (code, "warning", True), each.message
