"""Each transfer of the Cube's memories against NumPy. A product is the only way to look into L1 and L0."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from tests.cube.transfer_kernels import BF16, FP8, kernel_of, name_of, run, small, times, to_nz

pytestmark = pytest.mark.usefixtures("unoptimised")
OPERANDS = [np.float16, BF16, np.float32, FP8, np.int8]


def blank(*shape, dtype=np.float32):
    return np.full(shape, 99, dtype)


def placed(values, into, row=0, column=0):
    expected = into.copy()
    expected[row : row + values.shape[0], column : column + values.shape[1]] = values
    return expected


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", OPERANDS)
def test_tails_of_any_size_at_run_time(dtype):
    a, b = small(48, 64, dtype=dtype), small(64, 64, dtype=dtype)
    out = blank(50, 70, dtype=np.int32 if dtype == np.int8 else np.float32)
    body = f"pl.store(out, product(a, b, 48, 64, 64, {name_of(dtype)}, (m, k, n)), [1, 3])"
    sizes = dict.fromkeys("mkn", np.int32(0))
    function = npujax.as_function(kernel_of(body, a=a, b=b, out=out, **sizes))
    random = np.random.default_rng(1).integers(1, (49, 65, 65), (20, 3)).tolist()
    for m, k, n in [(48, 64, 64), (1, 1, 1), (17, 33, 15), (0, 5, 7), (5, 5, 0), *random]:
        expected = placed(times(a[:m, :k], b[:k, :n]), out, 1, 3)
        assert_array_equal(function(a, b, out, m, k, n)["out"], expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("dtype", "layout"), [(np.float16, "NZ"), *((dtype, "ZN") for dtype in OPERANDS)])
def test_transposing_loads_and_windows_along_k(dtype, layout):
    a, b = small(2, 128, 3, 64, dtype=dtype), small(64, 128, dtype=dtype)
    kind = name_of(dtype)
    body = f"""
        a_l1 = tile(Mat, [32, 128], {kind}, 0, [21, 128], pl.{layout})
        b_l1 = tile(Mat, [128, 32], {kind}, 0x8000, layout=pl.{layout})
        left, right = tile(Left, [32, 64], {kind}, valid=[21, 64], compact=1), tile(Right, [64, 32], {kind})
        acc = tile(Acc, [32, 32], out.dtype, valid=[21, 32], compact=1)
        pl.load(dst_tile=a_l1, src_tensor=a, offsets=[1, 0, 2, 5], order=[3, 1])
        pl.load_tile(b_l1, b, tile_offsets=[1, 0], order=[1, 0])
        for k in pl.range(0, 128, 64):
            pl.move(left, a_l1, [0, k])
            pl.move(dst_tile=right, src_tile=b_l1[k : k + 64, :])
            pl.matmul(acc, left, right)
            pl.store(out, acc, [0, 0], atomic=pl.AtomicType.AtomicAdd)
    """
    out = blank(21, 32, dtype=np.int32 if dtype == np.int8 else np.float32)
    assert_array_equal(run(body, a=a, b=b, out=out)["out"], 99 + times(a[1, :, 2, 5:26].T, b[32:].T))


def test_loads_that_merge_two_axes():
    a, b = small(9, 2, 4, 32), small(8, 2, 4, 32, seed=1)
    body = """
        a_l1, b_l1 = tile(Mat, [32, 32], valid=[22, 32]), tile(Mat, [32, 32], at=4096, layout=pl.ZN)
        left, right, acc = tile(Left, [32, 32]), tile(Right, [32, 32]), tile(Acc, [32, 32], F32)
        pl.load(a_l1, a, [3, 1, 0, 0], order=[0, 2, 3])
        pl.load(b_l1, b, [0, 1, 0, 0], order=[3, 2, 0])
        pl.move(left, a_l1)
        pl.move(right, b_l1)
        pl.matmul(acc, left, right)
        pl.store(out, acc[:22, :], [0, 0])
    """
    expected = times(a[3:, 1].reshape(-1, 32)[:22], b[:, 1].reshape(-1, 32).T)
    assert_array_equal(run(body, a=a, b=b, out=blank(22, 32))["out"], expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("transposes", [False, True])
def test_mx_scales_and_four_bit_operands(transposes):
    rng = np.random.default_rng(2)
    numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    a, b = rng.integers(0, 16, (32, 256), np.uint8), rng.integers(0, 16, (256, 64), np.uint8)
    sa, sb = rng.integers(126, 129, (32, 8), np.uint8), rng.integers(126, 129, (8, 64), np.uint8)
    left = numbers[a] * np.repeat(2.0 ** (sa - 127.0), 32, 1)
    right = numbers[b] * np.repeat(2.0 ** (sb - 127.0), 32, 0)
    sa, sb = sa.reshape(32, 4, 2), sb.reshape(4, 2, 64).swapaxes(1, 2)
    if transposes:
        b, sa, sb = b.T, sa.swapaxes(0, 1), sb.swapaxes(0, 1)
    arrays = {"a": a[:, ::2] | a[:, 1::2] << 4, "b": b[:, ::2] | b[:, 1::2] << 4, "sa": sa, "sb": sb}
    annotations = {name: f"{list(x.shape)}, {'E8M0' if x.ndim == 3 else 'FP4'}" for name, x in arrays.items()}
    order = [1, 0] if transposes else [0, 1]
    body = f"""
        a_l1 = tile(Mat, [32, 256], FP4)
        b_l1 = tile(Mat, [256, 64], FP4, 4096, None, pl.{"ZN" if transposes else "NZ"})
        sa_l1 = tile(Mat, [32, 8], E8M0, 16384, layout=pl.ZZ)
        sb_l1 = tile(Mat, [4, 64], E8M0, 20480, layout=pl.NN)
        left, right, acc = tile(Left, [32, 128], FP4), tile(Right, [128, 64], FP4), tile(Acc, [32, 64], F32)
        sa_l0, sb_l0 = tile(ScaleLeft, [32, 4], E8M0), tile(ScaleRight, [4, 64], E8M0)
        pl.load(a_l1, a, [0, 0])
        pl.load(b_l1, b, [0, 0], order={order})
        pl.load(sa_l1, sa, [0, 0, 0], order={order})
        pl.load(sb_l1, sb, {[0, 2, 0] if transposes else [2, 0, 0]}, order={order})
        pl.move(left, a_l1, [0, 128])
        pl.move(right, b_l1[128:, :])
        pl.move(sa_l0, sa_l1, [0, 4])
        pl.move(sb_l0, sb_l1)
        pl.matmul_mx(acc, left, right, sa_l0, sb_l0)
        pl.store(out, acc, [0, 0])
    """
    out = run(body, annotations=annotations, **arrays, out=blank(32, 64))["out"]
    assert_array_equal(out, left[:, 128:] @ right[128:])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.int32])
def test_bias_is_widened_and_scales_reach_their_columns(dtype):
    operand, total = (np.int8, "I32") if dtype == np.int32 else (np.float16, "F32")
    a, b, bias = small(16, 32, dtype=operand), small(32, 32, dtype=operand), small(1, 32, dtype=dtype)
    factors = 2.0 ** np.arange(-4, 4, dtype=np.float32).repeat(4)
    words = factors.view(np.uint32).astype(np.int64)[None]
    body = f"""
        left = fetch(tile(Left, [16, 32], a.dtype), a, 0)
        right = fetch(tile(Right, [32, 32], b.dtype), b, 4096)
        bias_l1, bias_l0 = tile(Mat, [1, 32], bias.dtype, 8192), tile(Bias, [1, 32], {total})
        words_l1, scaling = tile(Mat, [1, 32], I64, 9216, layout=pl.ND), tile(Scaling, [1, 32], I64)
        acc = tile(Acc, [16, 32], {total})
        pl.load(bias_l1, bias, [0, 0])
        pl.load(words_l1, words, [0, 0])
        pl.move(bias_l0, bias_l1)
        pl.move(scaling, words_l1)
        pl.matmul(acc, left, right, bias_l0)
        pl.store_tile(out, acc, [1, 0], scale=scaling)
    """
    out = blank(32, 32, dtype=np.float16)
    expected = placed((times(a, b) + bias.astype(np.float64)) * factors, out, 16)
    assert_array_equal(run(body, a=a, b=b, bias=bias, words=words, out=out)["out"], expected)


def shares(mode, result):
    rows, columns = result.shape
    height, width = (rows + 1) // 2, (columns + 31) // 32 * 16
    return {
        "None": (result, result[:0]),
        "Mode.SingleModeVec0": (result, result[:0]),
        "Mode.SingleModeVec1": (result[:0], result),
        "Mode.DualModeSplitM": (result[:height], result[height:]),
        "Mode.DualModeSplitN": (result[:, :width], result[:, width:]),
    }[mode]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("dtype", "layout"), [(np.float32, "ND"), (np.float32, "DN"), (np.float16, "NZ")])
def test_each_mode_gives_each_vector_core_its_share(dtype, layout):
    modes = ["None", *(f"Mode.{name}" for name in npujax.language.AccToVecMode.__members__)]
    a, b, out = small(48, 16), small(16, 96), blank(len(modes), 2, 48, 96, dtype=dtype)
    shared = "\n".join(f"t{n} = tile(Vec, [48, 96], out.dtype, {n * 20480})" for n in range(len(modes)))
    cube = "acc = product(a, b, 48, 16, 96, F16, (m, 16, n))\nwait(Pipe.FIX)\n"
    for number, mode in enumerate(modes):
        target = f"pl.reinterpret(t{number}, layout=pl.{layout})"
        cube += f"pl.move({target}, acc, acc_to_vec_mode={mode}, relu_pre_mode=pl.ReluPreMode.NormalRelu)\n"
    vector = (
        "".join(f"pl.expands(t{n}, 99.0)\n" for n in range(len(modes))) + "signal(Pipe.V)\nwait(Pipe.MTE3)\n"
    )
    vector += "".join(f"pl.store(out, t{n}, [{n}, pl.get_subblock_idx(), 0, 0])\n" for n in range(len(modes)))
    sizes = dict.fromkeys("mn", np.int32(0))
    function = npujax.as_function(
        kernel_of(cube + "signal(Pipe.FIX)", vector, shared, a=a, b=b, out=out, **sizes)
    )
    as_stored = {"ND": np.ravel, "DN": lambda x: x.T.ravel(), "NZ": to_nz}[layout]
    for m, n in [(48, 96), (33, 33), (1, 16), (20, 65), (0, 8)]:
        got = np.asarray(function(a, b, out, m, n)["out"])
        for mode, tiles in zip(modes, got, strict=True):
            for share, actual in zip(shares(mode, np.maximum(times(a[:m], b[:, :n]), 0)), tiles, strict=True):
                expected = out[0, 0].copy()
                if layout == "NZ":  # the last line of 32 bytes is written whole
                    expected[: len(share), : share.shape[1] + -share.shape[1] % (32 // out.itemsize)] = 0
                assert_array_equal(actual.ravel(), as_stored(placed(share, expected)), f"{mode} {m} {n}")


@pytest.mark.exhaustive
def test_a_window_of_acc_and_a_way_back_to_l1():
    a, b = small(32, 16), small(16, 32)
    cube = """
        acc = product(a, b, 32, 16, 32)
        pl.move(part, acc, [3, 16])
        signal(Pipe.FIX)
        wide, whole = tile(Mat, [32, 64]), tile(Mat, [32, 32], at=4096)
        pl.insert(wide, acc, [0, 0])
        pl.move(wide, acc, [0, 32], scale=2.0)
        pl.move(whole, acc)
        left, right = tile(Left, [32, 32]), tile(Right, [32, 32])
        pl.move(left, wide, [0, 16])
        pl.move(right, whole)
        pl.matmul(acc, left, right)
        pl.store(again, acc, [0, 0])
    """
    vector = "wait(Pipe.MTE3)\nif pl.get_subblock_idx() == 0:\n    pl.store(out, part, [0, 0])"
    got = run(cube, vector, "part = tile(Vec, [8, 16], F32)", a=a, b=b, out=blank(8, 16), again=blank(32, 32))
    first = times(a, b)
    assert_array_equal(got["out"], first[3:11, 16:])
    assert_array_equal(got["again"], np.hstack([first[:, 16:], 2 * first[:, :16]]) @ first)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "compact", "rows"), list(zip(OPERANDS, [2, 0, 1, 1, 2], [33, 32, 32, 32, 33], strict=True))
)
def test_both_vector_cores_insert_their_rows(dtype, compact, rows):
    a, b = small(41, 64, dtype=dtype), small(64, 32, dtype=dtype)
    vector = f"""
        first = 32 * pl.get_subblock_idx()
        valid = [pl.min(32, m - first), 64]
        plain = tile(Vec, [32, 64], a.dtype, 0, [pl.max(valid[0], 0), 64])
        cut = tile(Vec, [{rows}, 64], a.dtype, 8192, plain.valid_shape, pl.NZ, {compact})
        pl.load(plain, a, [first, 0])
        pl.move(cut, plain)
        pl.insert(a_l1, cut, [first, 0])
        signal(Pipe.MTE3)
    """
    cube = """
        left = tile(Left, [64, 64], a.dtype, valid=[m, 64], compact=1)
        acc = tile(Acc, [64, 32], out.dtype, valid=[m, 32], compact=1)
        wait(Pipe.MTE1)
        pl.move(left, a_l1)
        pl.matmul(acc, left, fetch(tile(Right, [64, 32], b.dtype), b, 0x8000))
        pl.store(out, acc, [0, 0])
    """
    out = blank(41, 32, dtype=np.int32 if dtype == np.int8 else np.float32)
    kernel = kernel_of(cube, vector, "a_l1 = tile(Mat, [64, 64], a.dtype)", a=a, b=b, out=out, m=np.int32(0))
    assert npujax.check(kernel, a, b, out, 41) == []
    for m in (41, 7):
        assert_array_equal(npujax.as_function(kernel)(a, b, out, m)["out"], placed(times(a[:m], b), out))


@pytest.mark.exhaustive
def test_l1_can_be_filled_and_padded():
    a, b = small(9, 20), small(32, 16)
    body = """
        right = fetch(tile(Right, [32, 16]), b, 4096)
        left, acc = tile(Left, [16, 32]), tile(Acc, [16, 16], F32)
        staged = tile(Mat, [16, 32], pad=pl.TilePad.zero)
        pl.expands(staged, 2.0)
        pl.move(left, staged)
        pl.matmul(acc, left, right)
        pl.store(out, acc, [0, 0])
        narrow = pl.reinterpret(staged, shape=[16, 32])
        pl.set_validshape(narrow, [9, 20])
        pl.load(narrow, a, [0, 0])
        pl.fillpad(staged, narrow, mode=pl.FillPadMode.INPLACE)
        pl.move(left, staged)
        pl.matmul(acc, left, right)
        pl.store(out, acc, [16, 0])
        pl.set_validshape(narrow, [5, 7])
        pl.fillpad(narrow, narrow)
        pl.move(left, staged)
        pl.matmul(acc, left, right)
        pl.store(out, acc, [32, 0])
    """
    zeros = np.zeros((16, 32))
    factor = np.vstack([zeros + 2, placed(a, zeros), placed(a[:5, :7], zeros)])
    assert_array_equal(run(body, a=a, b=b, out=blank(48, 16))["out"], times(factor, b))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("name", "per_byte"), [("HF8", 1), ("INT4", 2), ("FP4E1M2", 2)])
def test_a_storage_type_goes_to_l1_and_back(name, per_byte):
    x = np.random.default_rng(3).integers(0, 256, (21, 96), np.uint8)
    strip = 32 * per_byte
    vector = f"""
        if pl.get_subblock_idx() == 0:
            plain = tile(Vec, [32, {3 * strip}], x.dtype, 0, [21, {3 * strip}])
            cut = tile(Vec, [32, {2 * strip}], x.dtype, 4096, [21, {2 * strip}], pl.NZ)
            staged = tile(Mat, [48, {3 * strip}], x.dtype)
            back = tile(Vec, [32, {strip}], x.dtype, 8192, [21, {strip}], pl.NZ)
            pl.load(plain, x, [0, 0])
            pl.move(cut, plain[:, {strip}:])
            pl.insert(staged, cut, [16, {strip}])
            pl.move(back, staged[16:, :], [0, {2 * strip}])
            pl.store(out, tile(Vec, [32, {strip}], x.dtype, 8192, [21, {strip}]), [0, 0])
    """
    annotations = {"x": f"[21, {3 * strip}], pl.DT_{name}", "out": f"[21, {strip}], pl.DT_{name}"}
    arrays = {"x": x, "out": np.zeros((21, 32), np.uint8)}
    kernel = kernel_of("pass", vector, annotations=annotations, **arrays)
    assert [each for each in npujax.check(kernel, *arrays.values()) if each.code != "tile-overlap"] == []
    assert_array_equal(npujax.as_function(kernel)(**arrays)["out"], x[:, 64:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("operand", [np.float16, np.int8])
def test_acc_reaches_ub_and_adds_to_tensors_in_each_type(operand):
    a, b = small(32, 32, dtype=operand), small(32, 64, dtype=operand)
    factors = 2.0 ** np.arange(-2, 2, dtype=np.float32).repeat(16)
    words = factors.view(np.uint32).astype(np.int64)[None] | 1 << 46
    whole = np.int32 if operand == np.int8 else np.float32
    cases = [(whole, "None", 1), (BF16, "None", 1), (np.float16, "scaling", factors[:41])]
    cases += [(np.int8, "0.5", 0.5), (np.int8, "scaling", factors[:41])]
    shared = ""
    cube = """
acc = product(a, b, 32, 32, 64, a.dtype, (19, 32, 41))
scaling = fetch(tile(Scaling, [1, 64], I64), words, 0)
"""
    vector = "wait(Pipe.MTE3)\nif pl.get_subblock_idx() == 0:\n"
    outputs = {}
    for n, (dtype, scale, _) in enumerate(cases):
        outputs[f"out{n}"] = np.ones((2, 19, 41), dtype)
        shared += f"t{n} = tile(Vec, [32, 64], out{n}.dtype, {n * 8192}, [19, 41])\n"
        cube += f"pl.move(t{n}, acc, scale={scale})\n"
        cube += f"pl.store(out{n}, acc, [1, 0, 0], scale={scale}, atomic=pl.AtomicType.AtomicAdd)\n"
        vector += f"    pl.store(out{n}, t{n}, [0, 0, 0])\n"
    got = run(cube + "signal(Pipe.FIX)", vector, shared, a=a, b=b, words=words, **outputs)
    for n, (dtype, _, factor) in enumerate(cases):
        expected = times(a[:19], b[:, :41]) * factor
        if dtype == np.int8:
            expected = np.rint(expected).clip(-128, 127)
        assert_array_equal(got[f"out{n}"][0], expected.astype(dtype))
        assert_array_equal(got[f"out{n}"][1], expected.astype(dtype) + np.ones((), dtype))


@pytest.mark.exhaustive
def test_a_window_of_acc_is_printed_as_its_matrix(capsys):
    a, b = small(32, 16), small(16, 48)
    body = """
        acc = product(a, b, 32, 16, 48, F16, (9, 16, 48))
        pl.dump_data(acc, [2, 14], [2, 20], workspace=out, flag="part")
        pl.store(out, acc, [0, 0])
    """
    run(body, a=a, b=b, out=blank(32, 48))
    title, _, numbers = capsys.readouterr().out.partition("\n")
    assert title == "part: f32 [2, 20] in block 0"
    printed = [float(word) for word in numbers.replace("[", " ").replace("]", " ").split()]
    assert printed == times(a, b)[2:4, 14:34].ravel().tolist()


def random_operand(rng, name, space, shape, valid, dtype, address):
    """The lines that bring a random window of a tensor to L0, the tensor, and the window's valid part."""
    starts = [32 * int(rng.integers(2)) for _ in shape]
    staged = [start + size for start, size in zip(starts, shape, strict=True)]
    loaded = [start + size for start, size in zip(starts, valid, strict=True)]
    matrix = small(*loaded, dtype=dtype, seed=address)
    transposes = rng.random() < 0.5
    layout, order = ("ZN", [1, 0]) if transposes else ("NZ", [0, 1])
    pitch_axis = 0 if space == "Left" else 1
    compact = int(valid[pitch_axis] < shape[pitch_axis] or rng.random() < 0.5)
    source = f"{name}_l1"
    if any(starts):
        source += rng.choice([f", {starts}", f"[{starts[0]}:, {starts[1]}:]"])
    lines = f"""
        {name}_l1 = tile(Mat, {staged}, {name}.dtype, {address}, {loaded}, pl.{layout})
        {name}_l0 = tile({space}, {shape}, {name}.dtype, 0, {valid}, compact={compact})
        pl.load({name}_l1, {name}, [0, 0], order={order})
        pl.move({name}_l0, {source})
    """
    return lines, matrix.T.copy() if transposes else matrix, matrix[starts[0] :, starts[1] :]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(24))
def test_random_windows_layouts_and_constant_tails(seed):
    rng = np.random.default_rng(seed)
    dtype = OPERANDS[seed % len(OPERANDS)]
    whole_m, whole_k, whole_n = whole = (32 * rng.integers(1, 3, 3)).tolist()
    m, k, n = (size if rng.random() < 0.6 else int(rng.integers(1, size)) for size in whole)
    to_left, a, left = random_operand(rng, "a", "Left", [whole_m, whole_k], [m, k], dtype, 0)
    to_right, b, right = random_operand(rng, "b", "Right", [whole_k, whole_n], [k, n], dtype, 0x10000)
    body = f"""{to_left}{to_right}
        acc = tile(Acc, [{whole_m}, {whole_n}], out.dtype, 0, [{m}, {n}], compact={int(m < whole_m)})
        pl.matmul(acc, a_l0, b_l0)
        pl.matmul_acc(acc, acc, a_l0, b_l0)
        pl.store(out, acc, [pl.get_block_idx(), 0, 0])
    """
    out = blank(2, m, n, dtype=np.int32 if dtype == np.int8 else np.float32)
    kernel_of(body, a=a, b=b, out=out)[None, 2](a, b, out, check=True)
    assert_array_equal(out, [2 * times(left, right)] * 2)
