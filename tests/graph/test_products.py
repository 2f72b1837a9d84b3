import itertools

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import npujax
from tests.graph.programs import assert_transforms_hold, expect, program_for, refusal
from tests.support import BF16, assert_same_bits, ordinary

MATMUL = "%r = linalg.{} ins(%a, %b : $a, $b) outs(%c : $c) -> $r"


def in_order(a, b, init):
    """`a` is (..., m, k) and `b` is (..., k, n)."""
    wide = np.float32 if "float" in init.dtype.name else init.dtype
    a, b, total = (x.astype(init.dtype).astype(wide) for x in (a, b, init))
    with np.errstate(all="ignore"):
        for k in range(a.shape[-1]):
            total = total + a[..., :, k, None] * b[..., None, k, :]
    return total.astype(init.dtype)


def operands(k, given, result, batch=()):
    rng = np.random.default_rng(0)
    shapes = [(*batch, *shape) for shape in ((5, k), (k, 19), (5, 19))]
    return [ordinary(rng, shape, dtype) for shape, dtype in zip(shapes, (given, given, result), strict=True)]


@pytest.mark.parametrize(
    ("k", "given", "result"),
    [
        (0, np.float32, np.float32),
        (37, np.float16, np.float16),
        (16, BF16, np.float32),
        (5, ml_dtypes.float8_e4m3fn, np.float32),
        (9, np.int8, np.int16),
    ],
)
def test_matmul_sums_in_ascending_order(k, given, result):
    arrays = operands(k, given, result)
    expect(MATMUL.format("matmul"), arrays, in_order(*arrays))


def test_matmul_keeps_subnormals_infinities_and_nan():
    a, b, c = operands(21, np.float32, np.float32)
    program = expect(MATMUL.format("matmul"), [a, b, c], in_order(a, b, c))
    a[0], a[1, 3], a[2, 4], c[0] = a[0] * np.float32(1e-39), np.inf, np.nan, 0
    assert_same_bits(program(a, b, c), in_order(a, b, c))


def test_other_layouts():
    a, b, c = operands(3, np.float32, np.float32, batch=(2,))
    expected = in_order(a, b, c)
    expect(MATMUL.format("batch_matmul_transpose_a"), [a.mT, b, c], expected)
    expect(MATMUL.format("matmul_transpose_b"), [a[0], b[0].T, c[0]], expected[0])
    expect(MATMUL.format("dot"), [a[0, 0], b[0, :, 0], c[0, 0, 0, ...]], expected[0, 0, 0, ...])


def test_an_unfilled_init_is_zero():
    a, b, c = operands(3, np.float32, np.float32)
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        expect(
            "%c = tensor.empty() : $r\n" + MATMUL.format("matmul").replace("$c", "$r"),
            [a, b],
            in_order(a, b, 0 * c),
        )


def test_matmul_under_transforms_and_in_float64():
    a, b, c = operands(3, np.float32, np.float32)
    program = program_for(MATMUL.format("matmul"), [a, b, c], [c], types={"a": "tensor<5x?xf32>"})
    assert_transforms_hold(program, lambda a, b, c: c + a @ b, a, b, c)
    wide = program.with_options(mode="float64")(a, b, c)
    np.testing.assert_allclose(np.asarray(wide), c + a.astype(float) @ b, rtol=1e-13)
    assert refusal(program, a[:, :2], b, c).code == "shape"


def convolution(rank, stride, padding, dilation, groups, ins="%a, %b, %c : $a, $b, $c"):
    numbers = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    attrs = ", ".join(f"{name} = {number} : i32" for name, number in numbers.items())
    return f"%e = tensor.empty() : $r\n%r = hfusion.conv{rank}d {{{attrs}}} ins({ins}) outs(%e : $r) -> $r"


def test_convolution_sums_channel_by_channel():
    rng = np.random.default_rng(0)
    x, w, bias = (ordinary(rng, shape, np.float16) for shape in ((2, 4, 7, 6), (6, 2, 3, 2), (6,)))
    padded, total = (
        np.pad(x.astype(np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)]),
        np.zeros((2, 6, 3, 3), np.float32),
    )
    for f, c, i, j in itertools.product(*map(range, w.shape)):
        total[:, f] += padded[:, f // 3 * 2 + c, 2 * i :: 2, 2 * j :: 2][:, :3, :3] * np.float32(
            w[f, c, i, j]
        )
    expected = (total + bias[:, None, None]).astype(np.float16)
    expect(convolution(2, 2, 1, 2, 2), [x, w, bias], expected, vendor_reads=False)


def test_convolution_under_transforms():
    rng = np.random.default_rng(0)
    x, w = (ordinary(rng, shape, np.float32) for shape in ((2, 6), (3, 2, 2)))

    def reference(x, w):
        return lax.conv_general_dilated(jnp.asarray(x)[None], w, (1,), [(1, 1)])[0]

    expected = np.asarray(reference(x, w))
    program = program_for(convolution(1, 1, 1, 1, 1, "%a, %b : $a, $b"), [x, w], [expected])
    np.testing.assert_allclose(program(x, w), expected, atol=1e-5)
    assert_transforms_hold(program, reference, x, w)
