"""The default verdict: what rounding explains passes, and nothing else does."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import npujax
from npujax.golden.bounds import chunks
from npujax.golden.kinds import inspector_of
from npujax.testing import assert_matches
from tests.golden.programs import launched, normal
from tests.numerics.kernels import one_op_kernel, reduce_kernel
from tests.support import BF16

STORED = Path(__file__).parents[1] / "release" / "stored"


def judge(program, *inputs):
    """Return a function that gives the first word of the summary for a device's output."""

    def word(actual):
        return str(npujax.compare(actual, program=program, inputs=inputs, explain=False)).split()[0]

    return word


def stepped(x, steps):
    return (x.view(f"i{x.itemsize}") + np.asarray(steps, f"i{x.itemsize}")).view(x.dtype)


def test_one_operation_has_one_right_result():
    a, b = normal(0, 2, 300)
    word = judge(npujax.trace(jnp.add, a, b), a, b)
    assert (word(a + b), word(stepped(a + b, np.arange(300) == 7))) == ("PASS", "FAIL")


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 12), (np.float16, 6), (BF16, 6)])
def test_a_library_function_may_be_a_few_ulp_off(dtype, far):
    x = normal(1, 300, dtype=dtype)
    right = np.exp(x.astype(np.float64)).astype(dtype)
    word = judge(npujax.trace(jnp.exp, x), x)
    assert [word(stepped(right, n)) for n in (-2, 2, -far, far)] == ["PASS", "PASS", "FAIL", "FAIL"]


def test_a_cast_that_the_author_wrote_must_round():
    x = normal(2, 300)
    program = npujax.trace(lambda x: x.astype("bfloat16").astype("float32") * 3, x)
    word = judge(program, x)
    assert (word(x.astype(BF16).astype(np.float32) * 3), word(x * 3)) == ("PASS", "FAIL")


def test_the_cast_inside_a_mean_need_not():
    x = normal(3, 8, 100, dtype=np.float16) + np.float16(3)
    wide = x.astype(np.float64)
    word = judge(npujax.trace(lambda x: x - x.mean(-1, keepdims=True), x), x)
    assert word((wide - wide.mean(-1, keepdims=True)).astype(np.float16)) == "PASS"
    assert word((wide - wide[:, :90].mean(-1, keepdims=True)).astype(np.float16)) == "FAIL"


def test_a_constant_may_keep_its_digits():
    x = normal(4, 300, dtype=BF16)
    word = judge(npujax.trace(lambda x: x * 0.1, x), x)
    assert [word((x.astype(np.float64) * c).astype(BF16)) for c in (0.1, 0.102)] == ["PASS", "FAIL"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.uniform(-5, 5, shape),
        lambda rng, shape: rng.uniform(0, 1, shape),
        lambda rng, shape: np.broadcast_to(rng.uniform(1, 2, (shape[0], 1)), shape),
        lambda rng, shape: rng.choice([0.1, 0.7, 1.3], shape),
        lambda rng, shape: np.exp(rng.normal(0, 5, shape)),
        lambda rng, shape: np.sin(np.linspace(0, 6.28, shape[1])) + rng.normal(0, 0.01, shape),
    ],
)
@pytest.mark.sampled(2)
def test_a_sum_may_take_any_order_and_may_not_lose_a_term(draw):
    x = draw(np.random.default_rng(5), (32, 3000)).astype(np.float32)
    word = judge(npujax.parse(reduce_kernel(x.shape, [1])), x)
    for ordered in (x, x[:, ::-1], np.sort(x)):
        assert word(np.cumsum(ordered, 1, dtype=np.float32)[:, -1]) == "PASS"
    assert word(x.reshape(32, -1, 8).cumsum(1, dtype=np.float32)[:, -1].sum(1)) == "PASS"
    assert word(x.sum(1) - np.abs(x).mean(1)) == "FAIL"


def test_a_count_in_floats_is_exact():
    x = (normal(6, 4, 3000) > 0).astype(np.float32)
    word = judge(npujax.parse(reduce_kernel(x.shape, [1])), x)
    assert word(stepped(x.sum(1), 1)) == "FAIL"


def test_an_integer_is_one_off_only_at_a_tie():
    x = np.float32([0.25, 0.31, 0.65, -0.77])
    scale = np.full(4, 0.1, np.float32)
    word = judge(npujax.trace(lambda x, scale: jnp.round(x / scale).astype("int8"), x, scale), x, scale)
    verdicts = [
        word(np.int8(codes)) for codes in ([2, 3, 6, -8], [3, 3, 7, -8], [2, 4, 6, -8], [4, 3, 6, -8])
    ]
    assert verdicts == ["PASS", "PASS", "FAIL", "FAIL"]


def tied_rows():
    """Experts 1, 4 and 6 add the same numbers in other orders."""
    rng = np.random.default_rng(7)
    x = rng.uniform(0, 1, (5, 8, 200)).astype(np.float32)
    x[:, 1] += 1
    x[:, 4], x[:, 6] = (rng.permuted(x[:, 1], axis=1) for _ in range(2))
    return x


def test_an_argmax_may_take_any_tied_position_and_none_between():
    x = tied_rows()
    word = judge(npujax.trace(lambda x: x.sum(-1).argmax(-1), x), x)
    assert word(np.int32([1, 4, 6, 4, 1])) == word(np.int32([6, 6, 1, 1, 4])) == "PASS"
    assert word(np.int32([1, 4, 5, 4, 1])) == "FAIL"


def test_a_sort_may_swap_tied_elements_and_no_others():
    text = """
    !t = tensor<16x8xf32>
    func.func @ranks(%a: !t, %b: !t) -> tensor<16x8xi32> {
      %ratio = arith.divf %a, %b : !t
      %sorted:2 = hfusion.sort ins(%ratio : !t) descending = false sort_axis = 1 -> !t, tensor<16x8xi32>
      return %sorted#1 : tensor<16x8xi32>
    }"""
    a, b = np.random.default_rng(26).integers(100, 10000, (2, 16, 8)).astype(np.float32)
    a[:, 2], b[:, 2] = 3 * a[:, 5], 3 * b[:, 5]
    ranks = np.argsort(a / b, kind="stable").astype(np.int32)
    word = judge(npujax.parse(text), a, b)
    assert word(np.int32([0, 1, 5, 3, 4, 2, 6, 7])[ranks]) == "PASS"
    assert word(np.int32([0, 1, 2, 4, 3, 5, 6, 7])[ranks]) == "FAIL"


def test_a_kernels_search_may_take_either_tied_position(tmp_path):
    body = """
        best = -1.0
        for n in pl.range(8):
            total = 0.0
            for k in pl.range(200):
                total = total + x[i, n, k]
            if total > best:
                best = total
                out[i] = simt.cast(n, pl.DT_INT32)
    """
    function, arguments = launched(body, 1, 5, x=tied_rows(), out=np.zeros(5, np.int32))
    golden = npujax.save_golden(tmp_path / "golden", function, *arguments)
    assert npujax.compare(np.int32([1, 4, 6, 4, 1]), golden).passed
    assert not npujax.compare(np.int32([1, 4, 5, 4, 1]), golden).passed


def test_a_kernels_golden_holds_its_bounds(tmp_path):
    x = normal(8, 64)
    body = "out[i] = simt.cast(simt.cast(x[i] * 3.0, pl.DT_FP16), pl.DT_FP32) + x[i]"
    function, arguments = launched(body, 1, 64, x=x, out=np.zeros_like(x))
    npujax.save_golden(tmp_path / "golden", function, *arguments)
    right = (x * 3).astype(np.float16) + x
    verdicts = [npujax.compare(y, tmp_path / "golden").passed for y in (right, x * 3 + x, stepped(right, 1))]
    assert verdicts == [True, False, False]


def test_atomic_sums_may_land_in_any_order_and_may_not_get_lost():
    rng = np.random.default_rng(9)
    cells, x = rng.integers(0, 4, 512, np.int32), normal(9, 512)
    arrays = {"cells": cells, "x": x, "out": np.zeros(4, np.float32)}
    function, arguments = launched("simt.atomic_add(out[cells[i]], x[i])", 8, 64, **arrays)

    def landed(order):
        np.add.at(total := np.zeros(4, np.float32), cells[order], x[order])
        return total

    word = judge(function, *arguments)
    assert [word(landed(order)) for order in (rng.permutation(512), np.arange(511))] == ["PASS", "FAIL"]


@pytest.mark.exhaustive
def test_a_bound_that_an_iteration_inflates_excuses_nothing():
    def newton(x):
        root = x
        for _ in range(30):
            root = root - (root * root - x) * 0.3
        return root

    x = np.random.default_rng(10).uniform(1, 2, 64).astype(np.float32)
    word = judge(npujax.trace(newton, x), x)
    assert (word(np.sqrt(x)), word(np.sqrt(x) * np.float32(1.05))) == ("PASS", "FAIL")


@pytest.mark.exhaustive
def test_layers_of_a_network_do_not_inflate_the_bound():
    x, *weights = normal(17, 6, 64, 64) / np.float32(8)
    word = judge(npujax.trace(lambda x, *w: functools.reduce(jnp.matmul, w, x), x, *weights), x, *weights)
    right = functools.reduce(np.matmul, weights, x)
    assert (word(right), word(right * np.float32(1.001))) == ("PASS", "FAIL")


@pytest.mark.exhaustive
def test_attention_in_bfloat16_throughout():
    q, k, v = normal(18, 16, 64, dtype=BF16), *normal(19, 2, 256, 64, dtype=BF16)
    word = judge(npujax.trace(lambda q, k, v: jax.nn.softmax(q @ k.T * 0.125) @ v, q, k, v), q, k, v)
    scores = q.astype(np.float64) @ k.astype(np.float64).T * 0.125
    right = np.exp(scores) / np.exp(scores).sum(1, keepdims=True) @ v.astype(np.float64)
    steps = np.random.default_rng(20).choice([-2, 2], scores.shape)
    powers = stepped(np.exp(scores - scores.max(1, keepdims=True)).astype(BF16), steps).astype(np.float64)
    rough = stepped((powers / powers.sum(1, keepdims=True)).astype(BF16), 2).astype(np.float64) @ v.astype(
        float
    )
    assert [word(y.astype(BF16)) for y in (right, rough, right * 1.1)] == ["PASS", "PASS", "FAIL"]


@pytest.mark.exhaustive
def test_a_row_that_hangs_on_one_sum_keeps_its_bound():
    """Of so many rows, some have all their samples on one side of the sum."""
    x = normal(27, 6000, 32)
    x[:, 0] -= x.sum(1) - 0.01
    word = judge(npujax.trace(lambda x: x / (x * jnp.exp(x * 0)).sum(-1, keepdims=True), x), x)
    for total in (x.cumsum(1)[:, -1:], x.sum(1, keepdims=True, dtype=float)):
        assert word((x / total).astype(np.float32)) == "PASS"


def test_a_kernels_long_loop_may_not_lose_a_term():
    x = np.random.default_rng(21).uniform(1, 2, (32, 8192)).astype(np.float32)
    body = """
        total = 0.0
        for k in pl.range(8192):
            total = total + x[i, k]
        out[i] = total
    """
    function, arguments = launched(body, 1, 32, x=x, out=np.zeros(32, np.float32))
    word = judge(function, *arguments)
    forms = (x.sum(1), x[:, ::-1].cumsum(1)[:, -1], x[:, :-1].sum(1))
    assert [word(y) for y in forms] == ["PASS", "PASS", "FAIL"]


def test_many_ties_of_a_quantiser_may_mix_in_an_integer_product():
    x, w = normal(22, 32, 256, dtype=np.float16), (normal(23, 256, 32) * 30).astype(np.int8)
    scale = np.full((32, 1), 0.037, np.float16)

    def product(x, scale, w):
        return jnp.matmul(jnp.round(x / scale).astype("int8"), w, preferred_element_type="int32")

    word = judge(npujax.trace(product, x, scale, w), x, scale, w)
    forms = (np.round(x * (1 / scale)), np.round(x.astype(np.float32) / scale), np.floor(x / scale))
    assert [word(y.astype(np.int8).astype(np.int32) @ w) for y in forms] == ["PASS", "PASS", "FAIL"]


def test_another_tools_files_are_judged_by_the_kernel_that_is_given(tmp_path):
    x = normal(24, 64, 1)
    function, _ = launched("out[i, 0] = x[i, 0] * 3.0", 1, 64, x=x, out=np.zeros_like(x))
    x.tofile(tmp_path / "input_0_float32.bin")
    (x * 3).tofile(tmp_path / "golden_0_float32__shape_64x1.bin")
    assert npujax.compare(stepped(x * 3, 40), tmp_path).passed
    assert not npujax.compare(stepped(x * 3, 40), tmp_path, program=function).passed
    x.tofile(tmp_path / "input_1_float32.bin")
    x.tofile(tmp_path / "input_2_float32.bin")
    assert "not based on the program" in str(npujax.compare(x * 3, tmp_path, program=function))


@pytest.mark.parametrize("jitter", [0, 1])
def test_a_masks_large_values_excuse_nothing(jitter):
    scores = normal(25, 64, 64)
    is_kept = np.tri(64, dtype=bool)
    golden = np.where(is_kept, scores, jitter * scores - np.float32(1e4))
    for row in (2, 20):
        lost = np.where(is_kept & (np.arange(64) == row)[:, None], np.float32(0.9) * golden, golden)
        assert not npujax.compare(lost, golden).passed


def test_nan_and_infinity_must_agree():
    x = np.float32([1, 0, -1, np.inf])
    word = judge(npujax.trace(jnp.log, x), x)
    right = np.float32([0, -np.inf, np.nan, np.inf])
    assert word(right) == "PASS"
    for position, value in ((0, np.nan), (1, np.inf), (1, -3e38), (2, 0), (3, np.nan)):
        assert word(np.where(np.arange(4) == position, np.float32(value), right)) == "FAIL"


@pytest.mark.exhaustive
def test_chunks_give_the_bounds_of_the_whole(monkeypatch):
    def function(x, w):
        h = jax.nn.softmax(x.reshape(-1, 16))
        joined = jnp.concatenate([h[:, 8:], h[:, :8]], -1) @ w
        return joined.cumsum(-1), joined.argmax(-1)

    inputs = [normal(11, 7, 3, 16), normal(12, 16, 5)]
    whole = inspector_of(npujax.trace(function, *inputs), inputs).bounds()
    monkeypatch.setattr(chunks, "_ELEMENTS", 120)
    program = npujax.trace(function, *inputs)
    sized = program.sized(inputs)
    assert list(chunks.chunks_of(sized.fused.graph, sized.shape).starts()) == [0, 3, 4]
    for cut, uncut in zip(inspector_of(program, inputs).bounds(), whole, strict=True):
        np.testing.assert_allclose([cut.low, cut.high], [uncut.low, uncut.high], rtol=2e-7)


def test_a_golden_of_another_implementation_may_differ_by_rounding():
    x = normal(13, 8, 500, dtype=np.float16)
    program = npujax.trace(lambda x: (x.astype("float32") ** 2).sum(-1), x)
    theirs = (x.astype(np.float64) ** 2).sum(-1)
    device = np.cumsum(x.astype(np.float32) ** 2, -1)[:, -1]
    assert npujax.compare(device, theirs, program=program, inputs=[x]).passed
    assert not npujax.compare(device, theirs * 1.0001, program=program, inputs=[x]).passed


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_bare_arrays_are_judged_by_their_own_magnitudes(dtype, scale):
    a, b = normal(14, 2, 64, 64).astype(np.float64)
    golden = (a @ b * scale).astype(dtype)
    assert_matches((a.astype(np.float32) @ b.astype(np.float32) * np.float32(scale)).astype(dtype), golden)
    one_lost = golden.copy()
    one_lost.flat[np.argsort(np.abs(a @ b), None)[1000]] = 0
    for wrong in (np.zeros_like(golden), (a @ b * scale * 1.05).astype(dtype), one_lost):
        with pytest.raises(AssertionError, match="rounding cannot explain"):
            assert_matches(wrong, golden)


def test_bare_fp8_may_be_a_step_off_only_in_a_few_elements():
    x = normal(16, 1000)
    golden = x.astype(ml_dtypes.float8_e4m3fn)
    assert npujax.compare(stepped(golden, np.arange(1000) < 5), golden).passed
    assert not npujax.compare((x * 1.05).astype(golden.dtype), golden).passed


def test_bare_integers_must_be_equal():
    golden = np.arange(1000, dtype=np.int32)
    assert not npujax.compare(golden + (golden == 5), golden).passed


def test_the_summary_has_the_vendors_verdict_beside_ours():
    golden = np.full((4, 100), 1e-4, np.float16)
    comparison = npujax.compare(np.zeros_like(golden), golden)
    (output,) = comparison.to_dict()["outputs"]
    assert (output["standard"], output["passed"], output["mixed"]["passed"]) == ("rounding", False, True)
    assert "the vendor's default passes it" in str(comparison)


def test_thresholds_alone_select_mixed():
    golden = np.ones(4, np.float32)
    (output,) = npujax.compare(golden * 1.001, golden, rtol=0.01).to_dict()["outputs"]
    assert (output["standard"], output["passed"]) == ("mixed", True)
    with pytest.raises(npujax.Error, match="rounding has no thresholds"):
        npujax.compare(golden, golden, "rounding", rtol=0.01)


def test_a_stored_value_is_judged_by_its_own_bound(tmp_path):
    text = one_op_kernel("linalg.elemwise_unary {fun = #linalg.unary_fn<exp>}", (64,), ["f32"], "f32")
    golden = npujax.save_golden(tmp_path / "golden", npujax.parse(text), values="all")
    name, value = list(golden.values.items())[-1]
    assert [npujax.compare({f"%{name}": stepped(value, n)}, golden).passed for n in (2, 40)] == [True, False]


def test_goldens_of_the_first_release_are_judged_by_rounding(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    graph = npujax.load_golden(tmp_path / "bin")
    x = graph.inputs[0].astype(np.float64)
    assert npujax.compare((x * x + x).astype(BF16), graph).passed
    assert not npujax.compare(stepped(graph.outputs[0], 3), graph).passed
    kernel = npujax.load_golden(tmp_path / "ttk")
    assert npujax.compare(kernel.inputs[0] * 2, kernel).passed
    assert not npujax.compare(kernel.inputs[0] * np.float32(2.001), kernel).passed


def test_a_quantiser_without_its_bounds_is_undecided_where_it_is_one_off(command):
    x = normal(15, 64)
    function, arguments = launched(
        "out[i] = simt.cast(x[i] * 9.0, pl.DT_INT32)", 1, 64, x=x, out=np.zeros(64, np.int32)
    )
    (codes,) = npujax.save_golden("golden", function, *arguments, float64=False).outputs
    np.save("one.npy", codes + (np.arange(64) == 3).astype(np.int32))
    np.save("all.npy", codes + 1)
    status, printed, _ = command("compare golden one.npy --json")
    assert status == 1 and "--kernel" in json.loads(printed)["outputs"][0]["undecided"]
    assert command("compare golden all.npy")[1].startswith("FAIL")
    assert str(npujax.compare("one.npy", "golden", program=function)).startswith("FAIL")
