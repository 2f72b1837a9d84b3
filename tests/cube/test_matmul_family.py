"""The matmul family and the way out of Acc, in whole kernels: their bits, and rule C3."""

import jax
import ml_dtypes
import numpy as np
import pytest

import npujax
from npujax.compat.stand_ins import stand_ins
from tests.model.cube_numbers import NUMBERS, hf8_code, packed, product, truncated
from tests.simt.build import cell, refusal
from tests.support import assert_same_bits

M, K, N = 32, 128, 64
NUMPY = {
    "FP16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP32": np.float32,
    "FP8E4M3FN": ml_dtypes.float8_e4m3fn,
    "FP8E5M2": ml_dtypes.float8_e5m2,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
}
HELPERS = """
S = pl.MemorySpace
RELU = pl.ReluPreMode.NormalRelu

def tile(memory, address, dtype, shape, valid=None, layout=None):
    made = pl.make_tile(pl.TileType(shape, dtype, memory, layout=layout, compact=1), addr=address)
    if valid is not None:
        pl.set_validshape(made, valid)
    return made

def fetched(memory, address, tensor, shape, valid, offsets, dtype=None, layout=None):
    # No derivative passes through bytes that also hold the words of a scale.
    staged = tile(S.Mat, 0x40000 if memory == S.Scaling else 0, tensor.dtype, shape, valid, layout)
    made = tile(memory, address, tensor.dtype if dtype is None else dtype, shape, valid)
    pl.load(staged, tensor, offsets)
    pl.system.bar_all()
    pl.move(made, staged)
    pl.system.bar_all()
    return made
"""


def cube_function(body, types, mode="source"):
    """The function of a cube section. `types` has each parameter's type, or its type and rank."""

    def annotation(kind):
        name, _, rank = kind.partition("/")
        return f"pl.Tensor[[{'pl.STATIC, ' * int(rank)}], pl.DT_{name}]" if rank else f"pl.DT_{name}"

    parameters = ", ".join(f"{name}: {annotation(kind)}" for name, kind in types.items())
    lines = "".join(f"\n        {line.strip()}" for line in body.strip().splitlines())
    text = f"{HELPERS}\n@pl.jit\ndef kernel({parameters}):\n    with pl.section_cube():{lines}\n"
    return npujax.as_function(cell(text, M=M, K=K, N=N)["kernel"], mode=mode)


def drawn(rng, name, shape):
    """Return an array as a launch takes it, and the numbers in it."""
    if name == "INT8":
        x = rng.integers(-128, 128, shape, np.int8)
        return x, x
    if name in NUMPY:
        x = rng.standard_normal(shape).astype(NUMPY[name])
        return x, x
    codes = rng.choice(np.flatnonzero(np.isfinite(NUMBERS[name])), shape).astype(np.uint8)
    return packed(codes) if name.startswith("FP4") else codes, NUMBERS[name][codes]


EXTENTS = dict.fromkeys("mkn", "INT64")
PLAIN = """
    x = fetched(S.Left, 0, a, [M, K], [m, k], [0, 0])
    y = fetched(S.Right, 0, b, [K, N], [k, n], [0, 0])
    z = fetched(S.Bias, 0, bias, [1, N], [1, n], [0, 0])
    first, second = tile(S.Acc, 0, out.dtype, [M, N], [m, n]), tile(S.Acc, 8192, out.dtype, [M, N], [m, n])
    pl.matmul(first, x, y, z)
    pl.matmul_acc(second, first, x, y)
    pl.matmul(dst_tile=first, lhs_tile=x, rhs_tile=y)
    pl.store(out, first, [0, 0])
    pl.store(out, second, [M, 0])
"""
FP8 = ("FP8E4M3FN", "FP8E5M2")
FP4 = ("FP4E2M1", "FP4E1M2")
FP8_PAIRS = [(a, b) for a in FP8 for b in FP8]


def plain_function(left, right, mode="source"):
    result = "INT32/2" if left == "INT8" else "FP32/2"
    return cube_function(
        PLAIN, {"a": f"{left}/2", "b": f"{right}/2", "bias": result, "out": result} | EXTENTS, mode
    )


@pytest.mark.parametrize(
    ("left", "right"), [*((x, x) for x in ("FP16", "BF16", "FP32", "HF8", "INT8")), *FP8_PAIRS]
)
@pytest.mark.sampled(1)
def test_the_bits_of_each_pair_of_types(left, right):
    rng = np.random.default_rng(0)
    (a, x), (b, y) = drawn(rng, left, (M, K)), drawn(rng, right, (K, N))
    bias = (100 * rng.standard_normal((1, N))).astype(np.int32 if left == "INT8" else np.float32)
    run = plain_function(left, right)
    for m, k, n in [(M, K, N), (1, 1, 1), (17, 33, 15), (M, 100, 33), (5, K, N)]:
        out = np.full((2 * M, N), 7, bias.dtype)
        expected = out.copy()
        factors = x[:m, :k], y[:k, :n]
        expected[:m, :n] = product(*factors)
        expected[M : M + m, :n] = product(*factors, product(*factors, bias[:, :n]))
        assert_same_bits(np.asarray(run(a, b, bias, out, m, k, n)["out"]), expected)


@pytest.mark.exhaustive
def test_float64_mode_and_the_gradient():
    rng = np.random.default_rng(1)
    a, b, bias, out = (
        rng.standard_normal(shape, np.float32) for shape in ((M, K), (K, N), (1, N), (2 * M, N))
    )
    wide = plain_function("FP32", "FP32", "float64")(a, b, bias, out, 17, 33, 15)["out"]
    np.testing.assert_allclose(wide[:17, :15], np.float64(a[:17, :33]) @ b[:33, :15], rtol=1e-11)
    run = plain_function("FP32", "FP32")

    def ours(a, b, bias):
        return (run(a, b, bias, out, *np.int64([17, 33, 15]))["out"][M : M + 17, :15] ** 2).sum()

    def plain(a, b, bias):
        return ((2 * a[:17, :33] @ b[:33, :15] + bias[:, :15]) ** 2).sum()

    for actual, expected in zip(*(jax.grad(f, (0, 1, 2))(a, b, bias) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


MX = """
    x = fetched(S.Left, 4096, a, [M, K], [m, k], [0, 0])
    y = fetched(S.Right, 8192, b, [K, N], [k, n], [0, 0])
    of_x = fetched(S.ScaleLeft, 256, sa, [M, K // 32], [m, k // 32], [0, 0, 0], None, pl.Layout.ZZ)
    of_y = fetched(S.ScaleRight, 512, sb, [K // 32, N], [k // 32, n], [0, 0, 0], None, pl.Layout.NN)
    acc = tile(S.Acc, 0, pl.DT_FP32, [M, N], [m, n])
    pl.matmul_mx(acc, x, y, of_x, of_y)
    pl.matmul_mx_acc(acc, acc, x, y, scale_a=of_x, scale_b=of_y)
    pl.store(out, acc, [0, 0])
"""
MX_TYPES = {"sa": "FP8E8M0/3", "sb": "FP8E8M0/3", "out": "FP32/2"} | EXTENTS


def with_scales(x, y, sa, sb):
    """Both factors times their scales, which come in pairs."""
    of_x = NUMBERS["FP8E8M0"][sa.reshape(M, -1)].repeat(32, 1)
    of_y = NUMBERS["FP8E8M0"][sb.transpose(0, 2, 1).reshape(-1, N)].repeat(32, 0)
    return x.astype(np.float64) * of_x, y.astype(np.float64) * of_y


@pytest.mark.parametrize(("left", "right"), [*FP8_PAIRS, *((a, b) for a in FP4 for b in FP4)])
@pytest.mark.sampled(1)
def test_the_bits_of_each_mx_pair(left, right):
    rng = np.random.default_rng(2)
    (a, x), (b, y) = drawn(rng, left, (M, K)), drawn(rng, right, (K, N))
    sa, sb = (rng.integers(115, 140, shape, np.uint8) for shape in ((M, K // 64, 2), (K // 64, N, 2)))
    sa[3, 1, 0] = 255
    x, y = with_scales(x, y, sa, sb)
    run = cube_function(MX, {"a": f"{left}/2", "b": f"{right}/2"} | MX_TYPES)
    for m, k, n in [(M, K, N), (17, 64, 34), (5, K, 2)]:
        out = np.asarray(run(a, b, sa, sb, np.zeros((M, N), np.float32), m, k, n)["out"])
        factors = x[:m, :k], y[:k, :n]
        assert_same_bits(out[:m, :n], product(*factors, product(*factors)))
    found = refusal(run, a, b, sa, sb, out, M, 96, N)
    assert found.code == "misaligned" and "96 valid columns" in found.message


@pytest.mark.exhaustive
@pytest.mark.parametrize(("left", "right"), [FP8, FP4])
def test_mx_in_float64_mode_and_its_bounds(left, right):
    rng = np.random.default_rng(5)
    (a, x), (b, y) = drawn(rng, left, (M, K)), drawn(rng, right, (K, N))
    sa, sb = (rng.integers(122, 132, shape, np.uint8) for shape in ((M, K // 64, 2), (K // 64, N, 2)))
    x, y = with_scales(x, y, sa, sb)
    types = {"a": f"{left}/2", "b": f"{right}/2"} | MX_TYPES
    inputs = [a, b, sa, sb, np.zeros((M, N), np.float32), 17, K, 34]
    exact = np.pad(2 * x[:17] @ y[:, :34], ((0, M - 17), (0, N - 34)))
    np.testing.assert_allclose(cube_function(MX, types, "float64")(*inputs)["out"], exact, rtol=1e-13)
    run = cube_function(MX, types)
    assert npujax.compare({"out": np.float32(exact)}, program=run, inputs=inputs)
    exact[:17, :34] -= np.outer(x[:17, 5], y[5, :34])
    assert not npujax.compare({"out": np.float32(exact)}, program=run, inputs=inputs)


WAY_OUT = """
    x = fetched(S.Left, 0, a, [M, K], [20, K], [0, 0])
    y = fetched(S.Right, 0, b, [K, N], [K, 40], [0, 0])
    per_column = fetched(S.Scaling, 0, words, [1, N], None, [0, 0], None, pl.ND)
    acc = tile(S.Acc, 0, pl.DT_{}, [M, N], [20, 40])
    pl.matmul(acc, x, y)
"""
SCALED = {
    "FP32": ("INT8", "UINT8", "FP16", "BF16", "FP32", "FP8E4M3FN", "HF8"),
    "INT32": ("INT8", "UINT8", "FP16", "BF16"),
}


def rounded(x, name):
    if name == "HF8":
        return np.uint8([[hf8_code(each, saturates=False) for each in row] for row in x])
    if name in ("INT8", "UINT8"):
        return np.rint(x).clip(np.iinfo(NUMPY[name]).min, np.iinfo(NUMPY[name]).max).astype(NUMPY[name])
    with np.errstate(over="ignore"):
        return x.astype(NUMPY[name])


def left_acc(source, stores, words, **scalars):
    """Return Acc, and what each store wrote. A store is the target's type and its keywords."""
    rng = np.random.default_rng(3)
    operand = "INT8" if source == "INT32" else "FP16"
    a, b = (rng.integers(-8, 9, shape).astype(NUMPY[operand]) for shape in ((M, K), (K, N)))
    calls = [f"pl.store(out{n}, acc, [0, 0], {keywords})" for n, (_, keywords) in enumerate(stores)]
    types = {"a": f"{operand}/2", "b": f"{operand}/2", "words": "INT64/2"}
    types |= {f"out{n}": f"{name}/2" for n, (name, _) in enumerate(stores)}
    types |= {name: {"f": "FP32", "i": "INT64"}[value.dtype.kind] for name, value in scalars.items()}
    outputs = [np.zeros((20, 40), NUMPY.get(name, np.uint8)) for name, _ in stores]
    run = cube_function(WAY_OUT.format(source) + "\n".join(calls), types)
    results = run(a, b, words, *outputs, **scalars)
    return product(a[:20], b[:, :40]), [np.asarray(results[f"out{n}"]) for n in range(len(stores))]


@pytest.mark.parametrize("source", SCALED)
@pytest.mark.sampled(1)
def test_the_bits_of_each_target(source):
    unscaled = [(name, "") for name in (source, "FP16", "BF16")]
    scaled = [(name, "scale=0.5") for name in SCALED[source]]  # half of the results are ties
    acc, results = left_acc(source, unscaled + scaled, np.zeros((1, N), np.int64))
    for (name, keywords), actual in zip(unscaled + scaled, results, strict=True):
        assert_same_bits(actual, rounded(np.float32(acc) * np.float32(0.5 if keywords else 1), name))


@pytest.mark.parametrize("source", SCALED)
@pytest.mark.sampled(1)
def test_the_bits_of_each_form_of_scale(source):
    rng = np.random.default_rng(4)
    factors = rng.uniform(-0.5, 0.5, (1, N)).astype(np.float32)
    offsets, is_signed = rng.integers(-256, 256, (1, N)), rng.integers(0, 2, (1, N))
    words = factors.view(np.uint32) | (offsets & 511) << 37 | is_signed << 46
    forms = ["0.1", "3", "factor", "bits", "-0.1, relu_pre_mode=RELU", "per_column"]
    stores = [*(("FP16", f"scale={form}") for form in forms), ("FP16", "relu_pre_mode=RELU")]
    scalars = {"factor": np.float32(0.3), "bits": np.int64(np.float32(-0.7).view(np.int32))}
    acc, results = left_acc(source, [*stores, ("INT8", "scale=per_column")], words, **scalars)
    acc = np.float32(acc)
    by_column = acc * truncated(factors[:, :40])
    expected = [acc * truncated(each) for each in (0.1, 3, 0.3, -0.7)]
    expected += [np.maximum(acc, 0) * truncated(-0.1), by_column, np.maximum(acc, 0)]
    for actual, wanted in zip(results, expected, strict=False):
        assert_same_bits(actual, np.float16(wanted))
    shifted = by_column + np.float32(offsets[:, :40])
    as_bytes = np.where(is_signed[:, :40], rounded(shifted, "INT8"), rounded(shifted, "UINT8").view(np.int8))
    assert_same_bits(results[-1], as_bytes)


@pytest.mark.exhaustive
def test_the_way_out_has_bounds_a_float64_form_and_a_gradient():
    rng = np.random.default_rng(6)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((M, K), (K, N)))
    factors = rng.uniform(1, 3, (1, N)).astype(np.float32)
    words = factors.view(np.uint32).astype(np.int64) | 1 << 46
    body = WAY_OUT.format("FP32") + "pl.store(out, acc, [0, 0], relu_pre_mode=RELU, scale=per_column)"

    def plain(a, b):
        total = a[:20] @ b[:, :40]
        return total * (total > 0) * truncated(factors[:, :40])

    def function(target, mode="source"):
        return cube_function(
            body, {"a": "FP16/2", "b": "FP16/2", "words": "INT64/2", "out": f"{target}/2"}, mode
        )

    exact = plain(np.float64(a), np.float64(b))
    for target in ("FP16", "INT8", "HF8"):
        device = rounded(exact, target)
        inputs = [a, b, words, np.zeros_like(device)]
        run = function(target)
        assert npujax.compare({"out": device}, program=run, inputs=inputs)
        assert not npujax.compare({"out": rounded(1.3 * exact, target)}, program=run, inputs=inputs)
    out = np.zeros((20, 40), np.float32)
    np.testing.assert_allclose(function("FP32", "float64")(a, b, words, out)["out"], exact, rtol=1e-12)
    ours = jax.grad(lambda a: function("FP32")(a, b, words, out)["out"].sum())(a)
    theirs = jax.grad(lambda a: plain(a, np.float32(b)).sum())(np.float32(a))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.exhaustive
def test_the_stand_in_makes_scale_words():
    torch = pytest.importorskip("torch")
    with stand_ins():
        import torch_npu

        scale = torch.tensor([0.1, -2.0]).npu()
        assert torch_npu.npu_trans_quant_param(scale).cpu().tolist() == [0x40003DCCC000, 0x4000C0000000]
        words = torch_npu.npu_trans_quant_param(scale, torch.tensor([-1.0, 300.0]).npu()).cpu()
        assert (words >> 37).tolist() == [0x3FF, 0x2FF]


TILES = """
    x, y = tile(S.Left, 0, pl.DT_FP16, [M, K]), tile(S.Right, 0, pl.DT_FP16, [K, N])
    acc = tile(S.Acc, 0, pl.DT_FP32, [M, N])
    x8, y8 = tile(S.Left, 8192, pl.DT_FP8E5M2, [M, K]), tile(S.Right, 16384, pl.DT_FP8E5M2, [K, N])
    sx, sy = tile(S.ScaleLeft, 512, pl.DT_FP8E8M0, [M, 4]), tile(S.ScaleRight, 1024, pl.DT_FP8E8M0, [4, N])
"""
PARTIAL = "phase=pl.AccPhase.Partial"


def planned(line):
    function = cube_function(TILES + line, {"out": "FP32/2", "half": "FP16"})
    return function.plan(np.zeros((M, N), np.float32), np.float16(1))


@pytest.mark.parametrize(
    ("line", "faulty", "clean", "code", "words"),
    [
        ("pl.matmul(acc, {})", "y, x", "x, y", "type", "must be in pl.MemorySpace.Left"),
        ("pl.matmul(acc, x, {})", "y8", "y", "type", "does not multiply f16 by f8E5M2"),
        ("pl.matmul(tile(S.Acc, 0, pl.DT_{}, [M, N]), x, y)", "FP16", "FP32", "type", "gives f32"),
        ("pl.matmul(acc, x, y, tile(S.Bias, 0, pl.DT_{}, [1, N]))", "INT32", "FP32", "type", "not i32"),
        ("pl.matmul_mx(acc, {}, sx, sy)", "x, y", "x8, y8", "type", "does not multiply"),
        (
            "pl.matmul_mx(acc, x8, y8, tile(S.ScaleLeft, {}, pl.DT_FP8E8M0, [M, 4]), sy)",
            *("0", "512", "misaligned", "at byte 512, but"),
        ),
        (
            "pl.matmul_acc(tile(S.Acc, 8192, pl.DT_FP32, [M, N]), acc, x, y, {})",
            *(PARTIAL, "", "phase-mismatch", "at byte 8192"),
        ),
        ("pl.store(out, acc, [0, 0], scale={})", "half", "2.0", "type", "but this is f16"),
        ("pl.store(out, acc, [0, 0], scale={})", "out", "2.0", "type", "not a tensor"),
        (
            "pl.store(out, acc, [0, 0], scale=tile(S.Scaling, 0, pl.DT_INT64, [1, {}]))",
            *("72", "N", "shape", "multiple of 16"),
        ),
        (
            "pl.store(pl.make_tensor(out, [M, N], dtype=pl.DT_INT8), acc, [0, 0], {})",
            *("", "scale=1.0", "type", "without a scale"),
        ),
        ("pl.{}(acc, x, y)", "gemm", "matmul", "unsupported", "pl.gemm"),
    ],
)
def test_a_faulty_call_is_refused_and_its_twin_is_not(line, faulty, clean, code, words):
    planned(line.format(clean))
    found = refusal(planned, line.format(faulty))
    assert found.code == code and words in found.message


NARROWED = "pl.set_validshape(x, [M, 0]); pl.set_validshape(y, [0, N])"
WHOLE = "whole = pl.make_tile(pl.TileType([K, N], pl.DT_FP16, S.Right), addr=0)"
# The first is clean. The next two are warnings, since the chip ignores those valid shapes.
EXTENT_CASES = [
    ("pl.matmul(acc, x, y, tile(S.Bias, 0, pl.DT_FP32, [1, N])); pl.matmul_mx(acc, x8, y8, sx, sy)", None),
    ("pl.set_validshape(x, [20, K]); pl.matmul(acc, x, y)", "[20, 128]"),
    (f"{WHOLE}; pl.set_validshape(whole, [100, N]); pl.matmul(acc, x, whole)", "[100, 64]"),
    ("pl.matmul(acc, x, y, tile(S.Bias, 0, pl.DT_FP32, [1, 32]))", "whose shape is [1, 32]"),
    ("pl.matmul(acc, x, tile(S.Right, 0, pl.DT_FP16, [256, N]))", "[256, 64]"),
    ("pl.matmul(tile(S.Acc, 0, pl.DT_FP32, [16, N]), x, y)", "[16, 64]"),
    ("pl.set_validshape(y, [100, N]); pl.matmul(acc, x, y)", "[100, 64]"),
    (f"{NARROWED}; pl.matmul(acc, x, y)", "1..4095"),
    ("pl.matmul_mx(acc, x8, y8, sx, tile(S.ScaleRight, 1024, pl.DT_FP8E8M0, [2, N]))", "reads [4, 64]"),
]


@pytest.mark.usefixtures("unoptimised")
def test_the_extents_must_agree():
    lines = [f"if case == {number}: {line}" for number, (line, _) in enumerate(EXTENT_CASES)]
    function = cube_function(TILES + "\n".join(lines), {"case": "INT64"})
    for number, (_, words) in enumerate(EXTENT_CASES):
        found = [each for each in npujax.check(function, number) if each.code in ("shape", "out-of-bounds")]
        assert [each.severity for each in found] == [[], ["warning"], ["warning"], ["error"]][min(number, 3)]
        assert all(words in each.message for each in found)
