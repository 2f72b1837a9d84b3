"""Faults of a device, made with NumPy, are named; noise is not."""

import jax
import numpy as np
import pytest

import npujax
from examples.quantiser import quantiser
from tests.golden import programs
from tests.golden.programs import normal
from tests.numerics.kernels import one_op_kernel, reduce_kernel
from tests.simt.build import outer_kernel

TINY = np.finfo(np.float32).tiny


def explained(actual, program, inputs, standard="exact", **more):
    comparison = npujax.compare(actual, standard=standard, program=program, inputs=inputs, **more)
    (facts,) = comparison.to_dict()["outputs"]
    return facts | {"text": str(comparison)}


def places(facts, key="places"):
    return {place["code"]: place["groups"] for place in facts[key]}


def only_cause(facts):
    (cause,) = facts["causes"]
    assert cause["share"] == 1 and not facts["unexplained"], facts["text"]
    return f"{cause['code']}: {cause['text']}"


def fused(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)


def flushed(x):
    return np.where(np.abs(x) < TINY, np.copysign(np.float32(0), x), x)


def scattered(cells, x, size):
    np.add.at(total := np.zeros(size, x.dtype), cells, x)
    return total


def test_a_stale_tail():
    program, (a, b, c) = programs.mul_add()
    actual = a * b + c
    actual[-100:] = actual[-100 - 4 * 512 : -4 * 512]  # what that core's buffer held before
    facts = explained(actual, program, [a, b, c])
    assert "tail" in places(facts) and "2,048 elements earlier, 4 tiles" in only_cause(facts)


def test_a_dropped_tile():
    program, (a, b, c) = programs.mul_add()
    actual = a * b + c
    actual[7 * 512 : 8 * 512] = 0
    facts = explained(actual, program, [a, b, c], "mixed")
    assert places(facts) == {"tile": [7]} and "[3584:4096], on core 3" in facts["text"]
    assert only_cause(facts).startswith("constant: the device holds 0.0")


def test_a_dead_core():
    program, (a, b, c) = programs.mul_add()
    actual = np.where(np.arange(a.size) // 512 % 4 == 2, np.float32("nan"), a * b + c)
    facts = explained(actual, program, [a, b, c], "mixed")
    assert places(facts, "never_written_places")["core"] == [2]
    assert (facts["never_written"], facts["wrong"], facts["causes"]) == (5120, 0, [])


def test_a_tile_that_passes_its_input_through():
    program, (a, b, c) = programs.mul_add()
    actual = a * b + c
    actual[:512] = a[:512]
    facts = explained(actual, program, [a, b, c])
    assert places(facts) == {"tile": [0]} and "the input a, unchanged" in only_cause(facts)


@pytest.mark.parametrize("make", [programs.mul_add, programs.simt_mul_add])
def test_fused_multiply_add(make):
    program, inputs = make()
    facts = explained(fused(*inputs[:3]), program, inputs)
    assert only_cause(facts).startswith("contract") and not places(facts)


def test_two_faults_at_once_are_told_apart():
    program, (a, b, c) = programs.mul_add()
    actual = fused(a, b, c)
    actual[512:1024] = 0
    facts = explained(actual, program, [a, b, c], "mixed")
    assert places(facts) == {"tile": [1]}
    assert {cause["code"] for cause in facts["causes"]} == {"contract", "constant"}


@pytest.mark.parametrize("make", [programs.mul_add, programs.simt_mul_add])
def test_flushing_of_a_value_that_never_reaches_the_output(make):
    program, (a, b, c, *out) = make()
    a, b, c = a * np.float32(1e-19), b * np.float32(1e-19), np.abs(c) * np.float32(1e-37) + np.float32(2e-37)
    assert only_cause(explained(flushed(a * b) + c, program, [a, b, c, *out])).startswith("flush")


def test_saturation():
    a, b = normal(4, 2, 500, dtype=np.float16) * np.float16(300)
    program = npujax.parse(one_op_kernel(programs.MUL, (500,), ["f16"] * 2, "f16"))
    actual = (a.astype(np.float32) * b).clip(-65504, 65504).astype(np.float16)
    assert "(--saturate)" in only_cause(explained(actual, program, [a, b], "mixed"))


def test_a_cast_that_truncates():
    x = normal(5, 512)
    actual = (x.view(np.uint32) >> 16).astype(np.uint16).view("bfloat16")
    assert "rounds towards zero" in only_cause(explained(actual, programs.cast("f32", "bf16", 512), [x]))


def test_a_kernels_cast_that_rounds_down():
    x, out = normal(6, 64) * 50, np.zeros(64, np.int32)
    function, inputs = programs.launched(
        "out[i] = simt.cast(simt.rint(x[i]), pl.DT_INT32)", 1, 64, x=x, out=out
    )
    assert "rounds down" in only_cause(explained(np.floor(x).astype(np.int32), function, inputs))


def test_a_tile_op_that_truncates():
    x = normal(16, 32, 64)
    scales = 127 / np.abs(x).max(1, keepdims=True)
    inputs, codes = [x, np.zeros(x.shape, np.int8), np.zeros_like(scales)], (x * scales).astype(np.int8)
    facts = explained({"codes": codes}, quantiser[None, 2], inputs, "mixed", explain=True)
    assert facts["passed"] and "rounds towards zero" in only_cause(facts)


def test_a_tile_that_is_summed_in_turn():
    body = """
        kind = pl.TileType(shape=[16, 128], dtype=pl.DT_FP32)
        tile, spare = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=8192)
        column = pl.make_tile(pl.TileType(shape=[16, 1], dtype=pl.DT_FP32, layout=pl.DN), addr=16384)
        pl.load(tile, x, [0, 0])
        pl.sum(column, tile, spare, dim=0)
        pl.store(out, column, [0, 0])
    """
    x, out = normal(17, 16, 128), np.zeros((16, 1), np.float32)
    facts = explained(x.cumsum(1)[:, -1:], outer_kernel(body, x=x, out=out)[1], [x, out])
    assert "running sum" in only_cause(facts)


def test_an_integer_cast_that_saturates():
    x = np.random.default_rng(7).integers(-300, 300, 256, np.int32)
    facts = explained(x.clip(-128, 127).astype(np.int8), programs.cast("i32", "i8", 256), [x])
    assert "saturates in place of wrapping" in only_cause(facts)


@pytest.mark.parametrize(
    ("add_up", "words"),
    [(lambda x: x.cumsum(1)[:, -1], "running sum, first to last"), (lambda x: x.sum(1), "pairwise")],
)
def test_another_order_of_adding(add_up, words):
    program, (x,) = programs.row_sum()
    facts = explained(add_up(x), program, [x])
    assert words in only_cause(facts) and facts["label"] == "order-dependent"


def test_a_sum_that_lacks_a_tile():
    program, (x,) = programs.row_sum()
    actual = np.delete(x, slice(256, 512), 1).sum(1)
    assert "leaves out tile 1 of axis 1" in only_cause(explained(actual, program, [x], "mixed"))


def test_a_core_whose_atomic_add_is_lost():
    x = normal(8, 2, 4096)
    options = {"tile_sizes": [1, 256], "block_dim": 8, "deterministic": False}
    program = npujax.parse(reduce_kernel(x.shape, [1]), **options)
    cores = program.plan().to_dict()["kernels"][0]["reductions"][0]["cores"]
    actual = x[:, np.arange(4096) // 256 % cores != 1].sum(1)
    assert only_cause(explained(actual, program, [x], "mixed")).startswith("lost-atomic: reduce (%result)")


def test_a_division_by_a_reciprocal_and_a_rewrite_of_the_compiler():
    program = npujax.trace(lambda x: x / 3, npujax.spec(512, dtype="float32"))
    x = normal(9, 512)
    assert only_cause(explained(x * (np.float32(1) / np.float32(3)), program, [x])).startswith("reciprocal")
    program, x = npujax.trace(jax.lax.rsqrt, npujax.spec(512, dtype="float32")), np.abs(x)
    assert only_cause(explained(1 / np.sqrt(x), program, [x])).startswith("compiled")


def test_a_lost_atomic_and_a_block_that_loses_all():
    function, (cells, x, out) = programs.scatter_add()
    actual = scattered(np.delete(cells, [100, 333]), np.delete(x, [100, 333]), 40)
    assert "one in each wrong cell" in only_cause(explained(actual, function, [cells, x, out], "mixed"))
    alive = np.arange(512) // 64 != 5
    facts = explained(scattered(cells[alive], x[alive], 40), function, [cells, x, out], "mixed")
    assert "from block 5 is lost" in only_cause(facts)


def test_lost_counts():
    cells, out = programs.scatter_add()[1][0], np.zeros(40, np.int32)
    function, inputs = programs.launched("simt.atomic_add(out[cells[i]], 1)", 8, 64, cells=cells, out=out)
    right = np.bincount(cells).astype(np.int32)
    actual = np.bincount(cells[np.arange(512) % 9 > 0]).astype(np.int32)
    facts = explained(actual, function, inputs)
    assert "counts of atomic_add" in only_cause(facts)
    noisy = right + np.random.default_rng(0).integers(-3, 4, 40, np.int32)
    assert not explained(noisy, function, inputs)["causes"]


def test_a_block_and_a_thread():
    function, (a, b, c, out) = programs.simt_mul_add()
    right, lanes = a * b + c, np.arange(512)
    for wrong, expected in ((lanes // 64 == 6, {"block": [6]}), (lanes % 64 == 17, {"thread": [17]})):
        facts = explained(np.where(wrong, right + 1, right), function, [a, b, c, out], "mixed")
        assert places(facts) == expected and not facts["causes"]
    assert facts["worst"][0]["maker"].endswith("thread 17")


def test_swapped_axes_need_no_kernel():
    golden = normal(10, 24, 40)
    (facts,) = npujax.compare(golden.T.reshape(24, 40), golden).to_dict()["outputs"]
    assert [cause["code"] for cause in facts["causes"]] == ["transposed"]


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (programs.mul_add, "last bit"),
        (programs.mul_add, "large"),
        (programs.row_sum, "last bit"),
        (programs.simt_mul_add, "last bit"),
        (programs.scatter_add, "large"),
    ],
)
def test_noise_gets_no_cause_and_no_place(make, kind):
    program, inputs = make()
    results = program(*inputs)
    golden = np.asarray(results["out"] if isinstance(results, dict) else results)
    rng = np.random.default_rng(11)
    if kind == "last bit":
        actual = (golden.view(np.int32) + rng.integers(-1, 2, golden.shape, np.int32)).view(np.float32)
    else:
        actual = golden + normal(12, *golden.shape) * (rng.random(golden.shape) < 0.2)
    facts = explained(actual, program, inputs)
    assert not facts["causes"] and not facts["places"] and facts["tried"], facts["text"]
    assert "nothing fits" in facts["text"]


def test_scattered_errors_seldom_get_a_place():
    golden, rng = normal(13, 60, 100), np.random.default_rng(13)
    found = [
        npujax.compare(golden + (rng.random(golden.shape) < share), golden).to_dict()["outputs"][0]["places"]
        for share in (0.0005, 0.002, 0.02, 0.3, 0.9) * 10
    ]
    assert not any(found)


def test_a_pass_that_hides_a_whole_tail_says_so():
    program, (a, b, c) = programs.mul_add()
    actual = a * b + c
    actual[-100:] += 0.005
    facts = explained(actual, program, [a, b, c], "mixed")
    assert (
        facts["passed"]
        and "only through the allowed share, but the mismatches fill the tail" in facts["text"]
    )
    actual = a * b + c
    actual[::206] += 0.005
    assert npujax.compare(actual, a * b + c).to_dict()["outputs"][0]["hidden"] == []


def test_field_case_7_row_tails():
    x = np.random.default_rng(14).integers(-(2**31), 2**31, (1024, 100), np.int32)
    op = "hfusion.elemwise_unary {fun = #hfusion.unary_fn<vnot>}"
    actual = ~x
    actual[:, -4:] = x[:, -4:]
    facts = explained(actual, npujax.parse(one_op_kernel(op, x.shape, ["i32"], "i32")), [x], "mixed")
    assert "all lie in the unaligned row tails: the last 4" in facts["text"] and len(facts["places"]) == 1
    assert "unaligned row tails" in str(npujax.compare(actual, ~x))


def test_field_case_9_floor_magnifies_a_last_bit():
    program, x = npujax.parse(programs.softmax_floor_text()), normal(15, 32, 32)
    actual = np.array(program(x))
    has_e = np.flatnonzero(actual == np.float32(np.e))
    actual[has_e[::3]] = 1
    facts = explained(actual, program, [x], "mixed")
    assert not facts["passed"] and only_cause(facts).startswith("magnified: floor")
    share = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    summed_in_turn = np.exp(np.floor(share.cumsum(1)[:, -1]).astype(np.float64)).astype(np.float32)
    assert "magnifies" in explained(summed_in_turn, program, [x])["text"]


def test_a_kernels_floor_magnifies_too():
    x, out = np.arange(1, 65, dtype=np.float32) * 3, np.zeros(64, np.float32)
    function, inputs = programs.launched("out[i] = simt.floor(x[i] / 3.0)", 1, 64, x=x, out=out)
    actual = x / 3 - (np.arange(64) % 5 == 0)
    assert only_cause(explained(actual, function, inputs)).startswith("magnified: floor")


def test_field_case_10_ties():
    x, away = np.array([0.5, 1.5, 2.5], np.float32), np.array([1, 2, 3], np.int32)
    to_even = programs.cast("f32", "i32", 3)
    assert np.asarray(to_even(x)).tolist() == [0, 2, 2]
    assert np.asarray(programs.cast("f32", "i32", 3, "round")(x)).tolist() == away.tolist()
    facts = explained(away, to_even, [x], "L1", explain=True)
    assert facts["passed"] and facts["thresholds"] == {"off_by": 1} and "ties away" in only_cause(facts)
    assert not npujax.compare(away, standard="exact", program=to_even, inputs=[x])
    assert not npujax.compare(away + 1, standard="L1", program=to_even, inputs=[x])


@pytest.mark.parametrize(("dtype", "prefill"), [(np.float16, np.nan), (np.uint16, 0xA5A5)])
def test_field_case_11_cells_that_were_never_written(dtype, prefill):
    golden = np.arange(1000).astype(dtype)
    actual = golden.copy()
    actual[900:], actual[[3, 77, 500]] = prefill, 9
    comparison = npujax.compare(actual, golden)
    (facts,) = comparison.to_dict()["outputs"]
    assert (facts["passed"], facts["never_written"], facts["wrong"]) == (False, 100, 3)
    assert "3 wrong, 100 never written" in str(comparison)
