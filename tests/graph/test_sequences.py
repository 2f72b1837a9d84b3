import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import npujax
from tests.graph.programs import assert_transforms_hold, expect, program_for, refusal
from tests.support import BF16, assert_same_bits, ordinary, with_specials

F8 = np.dtype(ml_dtypes.float8_e5m2)


def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, F8, np.int8])
def test_scans_round_every_step(dtype):
    ops = """%r = hfusion.cumsum %a : $a cum_dims = [1] reverse = false -> $r
    %s = hfusion.cumprod %a : $a cum_dims = [0] reverse = true -> $s"""
    x = with_specials(rng(), (6, 40), dtype, share=0.03)
    sums, products = x.copy(), x.copy()
    with np.errstate(all="ignore"):
        for column in range(1, 40):
            sums[:, column] += sums[:, column - 1]
        for row in reversed(range(5)):
            products[row] *= products[row + 1]
    expect(ops, [x], sums, products, vendor_reads=dtype != F8)


def test_a_scan_cannot_change_its_shape():
    x = np.ones(4, np.float32)
    program = program_for("%r = hfusion.cumsum %a : $a cum_dims = [0] reverse = false -> $r", [x], [x[:2]])
    assert refusal(program, x).code == "unsupported"


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int64])
def test_sort_is_stable_with_nan_on_top(dtype):
    ops = """%r, %s = hfusion.sort ins(%a : $a) descending = false sort_axis = 1 -> $r, $s
    %t, %u = hfusion.sort ins(%a : $a) descending = true sort_axis = -1 -> $t, $u"""
    x = with_specials(rng(), (4, 60), dtype, share=0.7)
    keys = [
        [(1, 0) if v != v else (0, v) for v in row]
        for row in x.astype(object if dtype == np.int64 else float)
    ]
    up, down = (
        np.int32([sorted(range(60), key=row.__getitem__, reverse=r) for row in keys]) for r in (False, True)
    )
    expect(ops, [x], np.take_along_axis(x, up, 1), up, np.take_along_axis(x, down, 1), down)


def with_index(kind, left=True, ins="%a : $a", outs="%x, %y"):
    return f"""%x = tensor.empty() : $r
    %y = tensor.empty() : $s
    %r, %s = hfusion.reduce_with_index {{tie_break_left = {str(left).lower()}}} <{kind}> ins({ins})
        outs({outs} : $r, $s) dimensions = [1] -> $r, $s"""


@pytest.mark.parametrize(
    ("kind", "left", "dtype"),
    [
        ("max", True, np.float32),
        ("min", False, np.float16),
        ("min", True, np.int32),
        ("maxui", False, np.int8),
    ],
)
def test_reduce_with_index_matches_numpy(kind, left, dtype):
    x = with_specials(rng(), (60, 9), dtype, share=0.8)
    seen = (x.view(np.uint8) if kind == "maxui" else x)[:, :: 1 if left else -1]
    found = getattr(np, f"arg{kind[:3]}")(seen, axis=1).astype(np.int32)
    found = found if left else 8 - found
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        expect(with_index(kind, left), [x], x[np.arange(60), found], found)


def test_the_init_competes_and_indices_may_be_given():
    x, labels = np.float32([[1, 5, 5], [1, 2, 3], [0, 4, 1]]), np.int64([[9, 8, 7]] * 3)
    arguments = [x, labels, np.float32([4, 4, 4]), np.int64([-1, -2, -3])]
    ops = with_index("max", ins="%a, %b : $a, $b", outs="%c, %d")
    expect(ops, arguments, np.float32([5, 4, 4]), np.int64([8, -2, -3]))


def test_a_subnormal_wins_when_only_the_index_is_returned():
    ops = (
        with_index("max", outs="%b, %c")
        .replace("%r, %s =", "%v, %r =")
        .replace("$r", "$b")
        .replace("$s", "$c")
    )
    x = np.float32([[1e-45, 3e-45, 0]])
    expect(ops, [x, np.float32([-1]), np.int32([0])], np.int32([1]))


GATHER = "%e = tensor.empty() : $r\n%r = hfusion.gather ins(%a, %b : $a, $b) outs(%e : $r) axis = 0 -> $r"


def test_gather_and_its_faults():
    x, index = ordinary(rng(), (4, 3), np.float32), np.int64([[3, 0, 1], [3, 2, 1]])
    program = expect(GATHER, [x, index], np.take_along_axis(x, index, 0))
    assert_transforms_hold(program, lambda x, i: jnp.take_along_axis(x, i, 0), x, index)
    for bad in (4, -1, 2**32):
        index[1, 1] = bad
        found = refusal(program, x, index)
        assert (found.code, found.line) == ("out-of-bounds", 3)
        assert "at element 4" in found.message


def test_scans_sorts_and_extremes_under_transforms():
    ops = """%p = hfusion.cumprod %a : $a cum_dims = [1] reverse = true -> $a
    %q = hfusion.sort ins(%p : $a) descending = false sort_axis = 1 -> $a
    %w = hfusion.cumsum %q : $a cum_dims = [0] reverse = false -> $a
    %r, %i = hfusion.reduce_with_index {tie_break_left = true} <min> ins(%w : $a) outs(%b, %c : $b, $c)
        dimensions = [1] -> $b, $c"""

    def reference(x, *inits):
        return jnp.sort(jnp.cumprod(x[:, ::-1], 1), 1).cumsum(0).min(1)

    arguments = [ordinary(rng(), (3, 5), np.float32), np.full(3, np.inf, np.float32), np.zeros(3, np.int32)]
    program = program_for(ops, arguments, arguments[1:2])
    assert_transforms_hold(program, reference, *arguments)
    wide = np.sort(np.cumprod(arguments[0].astype(float)[:, ::-1], 1), 1).cumsum(0).min(1)
    np.testing.assert_allclose(np.asarray(program.with_options(mode="float64")(*arguments)), wide, rtol=1e-14)


def test_histogram_reads_unsigned_and_skips_the_rest():
    x, mask = np.int8([0, 2, 2, -1, -56, 2, 127]), np.array([1, 1, 0, 1, 1, 1, 1], bool)
    expected = np.bincount(x.view(np.uint8)[mask])[:201].astype(np.int32)
    expect("%r = hfusion.histogram %a, 201, %b : $a, $b -> $r", [x, mask], expected)


def test_arange():
    ops = "%e = tensor.empty() : $r\n%r = hfusion.arange offset[%a] strides[%b, %c] outs(%e : $r) -> $r"
    expect(ops, [5, 100, -2], (5 + 100 * np.arange(3)[:, None] - 2 * np.arange(4)).astype(np.int8))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_wide_products(dtype):
    ops = "%r, %s = hfusion.mulext %a, %b : $a\n%t, %u = arith.mului_extended %a, %b : $a"
    (a, b), bits = with_specials(rng(), (2, 50), dtype, share=0.7), 8 * np.dtype(dtype).itemsize
    signed, unsigned = (a.view(t).astype(object) * b.view(t).astype(object) for t in (dtype, f"u{bits // 8}"))
    halves = [(p >> shift) % 2**bits for p in (signed, unsigned) for shift in (0, bits)]
    expect(ops, [a, b], *(half.astype(f"u{bits // 8}").view(dtype) for half in halves))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_ops_with_names_of_their_own(dtype):
    ops = """%r = hfusion.hypot %a, %b : $a, $a -> $a
    %s = hfusion.isinf %a : $a -> $s
    %t = "hfusion.signbit"(%a) : ($a) -> $t
    %u = linalg.div ins(%a, %b : $a, $a) outs(%a : $a) -> $a
    %v = linalg.max ins(%u, %r : $a, $a) outs(%a : $a) -> $a"""
    a, b = with_specials(rng(), (2, 900), dtype, share=0.6)
    with np.errstate(all="ignore"):
        length = np.hypot(a.astype(float), b.astype(float)).astype(dtype)
        larger = np.maximum(a / b, length) + dtype(0)
        expect(ops, [a, b], length, np.isinf(a), np.signbit(a).astype(np.int8), a / b, larger)


def test_a_step_from_zero_survives_arithmetic():
    ops = """%n = hfusion.nextafter %a, %b : $a, $a -> $a
    %r = linalg.add ins(%n, %n : $a, $a) outs(%a : $a) -> $a"""
    a, b = np.float32([0, 0, 1]), np.float32([1, -1, 0])
    expect(ops, [a, b], 2 * np.nextafter(a, b))


def test_special_functions():
    ops = "%r = hfusion.erfinv %a : $a -> $a\n%s = hfusion.cyl_bessel_i0 %b : $a -> $a"
    a, b = np.float32([-0.999, -0.3, 1e-40, 0.5, 1, 2]), np.float32([-30, 0, 0.1, 91, -np.inf, np.nan])
    inverse, bessel = map(np.asarray, program_for(ops, [a, b], [a, b])(a, b))
    steps = [np.nextafter(inverse[:4], np.float32(side)).astype(float) for side in (-9, 9)]
    assert all(math.erf(low) < x < math.erf(high) for low, high, x in zip(*steps, a.tolist(), strict=False))
    assert_same_bits(inverse[4:], np.float32([np.inf, np.nan]))
    assert_same_bits(bessel, np.float32([*np.i0(b[:4].astype(float)), np.inf, np.nan]))
