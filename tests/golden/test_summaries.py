"""What a summary says of places, prefills, lines and names, and what it leaves unsaid."""

import inspect
import re
import textwrap

import jax
import numpy as np
import pytest

import npujax
from npujax.golden.kinds import inspector_of
from npujax.golden.manifest import read_manifest, write_manifest
from npujax.golden.verdicts import judge
from npujax.ops import accuracy
from npujax.ops.elementwise import OPS
from tests.golden import programs
from tests.golden.programs import normal
from tests.simt.build import outer_kernel


def facts_of(*arguments, **keywords):
    comparison = npujax.compare(*arguments, **keywords)
    return comparison.to_dict()["outputs"][0] | {"text": str(comparison)}


@pytest.mark.parametrize("standard", ["mixed", "mere", "ulp"])
def test_the_kernels_own_rounding_is_no_wrong_place(standard):
    def add_norm(x, residual):
        h = (x + residual).astype("float32")
        h = h - h.mean(1, keepdims=True)
        return (h * 100 * jax.lax.rsqrt((h * h).mean(1, keepdims=True))).astype("float16")

    inputs = list(normal(0, 2, 16, 515, dtype=np.float16))
    program = npujax.trace(add_norm, *inputs)
    actual = np.array(program(*inputs))
    actual[:, -3:] = 0
    facts = facts_of(actual, standard=standard, program=program, inputs=inputs, against="float64")
    assert facts["wrong"] == 48 and facts["inherent"] > 0
    assert "all lie in the unaligned row tails: the last 3" in facts["text"]
    assert all(element["index"][1] >= 512 for element in facts["worst"])


def test_the_worst_are_among_the_wrong():
    golden = np.ones(100, np.float32)
    golden[7] = 1e-9
    actual = golden.copy()
    actual[7], actual[50] = 2e-9, 1.5
    assert [element["index"] for element in facts_of(actual, golden, "mixed")["worst"]] == [[50]]


@pytest.mark.exhaustive
def test_a_pass_tries_causes_only_on_request(command):
    program, (a, b, c) = programs.mul_add()
    fused = (a.astype(np.float64) * b + c).astype(np.float32)
    golden = npujax.save_golden("golden", program, a, b, c)
    quiet = facts_of(fused, golden)
    assert quiet["passed"] and not quiet["tried"] and "the differences are within" in quiet["text"]
    assert [cause["code"] for cause in facts_of(fused, golden, explain=True)["causes"]] == ["contract"]
    np.save("fused.npy", fused)
    assert "--contract" not in command("compare golden fused.npy")[1]
    assert "--contract" in command("compare golden fused.npy --explain")[1]
    assert "--contract" not in command("compare golden fused.npy --standard exact --no-explain")[1]

    some_fused = np.where(np.arange(a.size) % 2, fused, a * b + c)
    asked = facts_of(some_fused, golden, explain=True)
    assert asked["passed"] and asked["tried"] and "nothing fits" not in asked["text"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_an_integer_that_equals_the_prefill_by_chance_was_written(dtype):
    rng = np.random.default_rng(1)
    limits = np.iinfo(dtype)
    golden, actual = rng.integers(limits.min, limits.max, (2, 400_000), dtype)
    mark = np.frombuffer(b"\xa5\xa5", dtype)[0]
    assert (actual == mark).any() and not facts_of(actual, golden)["never_written"]
    actual[-100:] = mark
    assert 98 <= facts_of(actual, golden)["never_written"] <= 102
    scattered = np.where(np.arange(golden.size) % 1000, golden, mark)
    assert not facts_of(scattered, golden)["wrong"]


def test_one_byte_is_too_little_to_tell_and_so_is_a_neighbour_of_the_prefill():
    golden = np.full(1000, 5, np.int8)
    assert not facts_of(np.where(np.arange(1000) == 3, np.int8(-91), golden), golden)["never_written"]
    golden = np.random.default_rng(2).integers(-93, -88, 1000, np.int8)
    assert not facts_of(golden + np.int8(1), golden)["never_written"]


def test_a_nan_that_was_computed_is_no_prefill():
    golden = normal(3, 100)
    actual = golden.copy()
    actual.view(np.uint32)[:10] = 0x7FFFFFFF
    assert facts_of(actual, golden)["wrong"] == 10
    golden = np.array([1, 448, 2, -448], "float8_e4m3fn")
    overflowed = np.array([1, np.nan, 2, np.nan], "float8_e4m3fn")
    assert facts_of(overflowed, golden)["wrong"] == 2


def two_results(x):
    total = x.sum(1)
    return {"total": total, "largest": x.argmax(1)}


@pytest.mark.exhaustive
def test_a_stored_golden_keeps_the_python_lines_and_names(tmp_path):
    x = normal(4, 64, 500)
    golden = npujax.save_golden(tmp_path, npujax.trace(two_results, x), x)
    actual = {"total": x.cumsum(1)[:, -1], "largest": x.argmax(1).astype(np.int32)}
    text = str(npujax.compare(actual, tmp_path, "exact"))
    line = str(inspect.getsourcelines(two_results)[1] + 1)
    assert re.findall(r"reduce \(%\w+\) at line (\d+)", text) == [line, line]
    assert "FAIL  total (%" in text and "PASS  largest (%" in text
    numbered = golden.manifest["outputs"][1]["name"]
    assert npujax.compare({numbered: golden.outputs[1]}, golden)

    # The first release stored no lines, and those of the MLIR text would mislead.
    manifest = read_manifest(tmp_path / "manifest.json")
    del manifest["kernel"]["lines"], manifest["kernel"]["results"]
    write_manifest(tmp_path / "manifest.json", manifest)
    text = str(npujax.compare([actual["largest"], actual["total"]], tmp_path, "exact"))
    assert re.findall(r"at line (\d+)", text) == [line] and "running sum" in text and "output 1 (%" in text


def test_all_the_threads_are_no_place():
    x, out = normal(5, 512), np.zeros(1024, np.float32)
    function, inputs = programs.launched("out[2 * i] = x[i]", 8, 64, x=x, out=out)
    actual = np.stack([x + 1, x * 0], 1).ravel()
    assert "should write" not in facts_of(actual, program=function, inputs=inputs, explain=False)["text"]


@pytest.mark.parametrize(
    ("lost", "place"), [(512, "all that the kernel writes"), (128, "what blocks 0-1 should")]
)
def test_a_warning_lists_blocks_only_if_it_singles_some_out(lost, place):
    x, out = normal(5, 512) * np.float32(1e-6), np.ones(4096, np.float32)
    function, inputs = programs.launched("out[2 * i] = x[i]", 8, 64, x=x, out=out)
    actual = out.copy()
    actual[:1024:2] = np.where(np.arange(512) < lost, 0, x)
    facts = facts_of(actual, standard="mixed", program=function, inputs=inputs, explain=False)
    assert f"far-off values fill {place}" in facts["text"]


def test_the_limit_on_the_largest_error_says_where_it_comes_from():
    golden = np.full(10, 300, np.float16)
    assert (
        "<= 8 (32 ULP of that element's golden"
        in facts_of(golden + np.float16(0.25), golden, "mixed")["text"]
    )
    # A sweep prints the checks that fail, one by one.
    failed = [str(check) for check in judge(golden + np.float16(9), golden).checks if not check.passed]
    assert failed[-1].startswith("largest error 9 > 8 (32 ULP of that element's golden")
    assert str(judge(golden / 1000 + np.float16(1), golden / 1000).checks[-1]).endswith("> 0.1")


TWO_RESULTS = """func.func @f(%a: tensor<4x8xf32>, %b: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {{
  {}
  return %r#0, %r#1 : tensor<4xf32>, tensor<4xf32>
}}"""
LOOP = """%zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %r:2 = scf.for %i = %zero to %three step %one
    iter_args(%x = %b, %y = %b) -> (tensor<4xf32>, tensor<4xf32>) {{
    %sum = arith.addf %x, {} : tensor<4xf32>
    %quotient = arith.divf %y, %x : tensor<4xf32>
    scf.yield %sum, %quotient : tensor<4xf32>, tensor<4xf32>
  }}"""
REDUCE = """%r:2 = linalg.reduce ins(%a, %a : tensor<4x8xf32>, tensor<4x8xf32>)
    outs(%b, %b : tensor<4xf32>, tensor<4xf32>) dimensions = [1]
    (%x: f32, %y: f32, %most: f32, %total: f32) {{
      %larger = arith.maximumf %x, %most : f32
      %square = arith.mulf %y, %y : f32
      %sum = arith.addf {}, %total : f32
      linalg.yield %larger, %sum : f32, f32
    }}"""


@pytest.mark.parametrize(
    ("ops", "labels"),
    [
        (LOOP.format("%b"), ("exact", "ulp-bounded")),
        (LOOP.format("%y"), ("ulp-bounded", "ulp-bounded")),  # from the second trip on
        (REDUCE.format("%y"), ("exact", "order-dependent")),
        (REDUCE.format("%square"), ("exact", "order-dependent")),
    ],
    ids=["loop", "crossing loop", "plain reduce", "reduce with a body"],
)
def test_each_result_of_one_op_has_its_own_label(ops, labels, tmp_path):
    program = npujax.parse(TWO_RESULTS.format(ops))
    assert (
        npujax.save_golden(tmp_path, program, normal(7, 4, 8), normal(8, 4), float64=False).labels == labels
    )


def test_no_op_that_picks_an_operand_counts_as_approximate():
    assert {name for name, op in OPS.items() if op.chooses} <= accuracy.UNROUNDED <= set(OPS)


@pytest.mark.parametrize("rows", [32, 30])
@pytest.mark.sampled(1)
def test_each_output_of_a_kernel_has_its_own_label(rows, tmp_path):
    body = f"""
        kind = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32, valid_shape=[-1, -1])
        values, spare = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=2048)
        top = pl.make_tile(pl.TileType(shape=[8, 1], dtype=pl.DT_FP32, valid_shape=[-1, -1]), addr=4096)
        for row in pl.range(0, {rows}, 8):
            count = pl.min(8, {rows} - row)
            pl.set_validshape(values, [count, 64])
            pl.set_validshape(top, [count, 1])
            pl.load(values, x, [row, 0])
            pl.system.bar_all()
            pl.maximum(top, values, spare, dim=0)
            pl.expand_div(values, values, top)
            pl.system.bar_all()
            pl.store(y, values, [row, 0])
            pl.store(scale, top, [row, 0])
            pl.system.bar_all()
    """
    arrays = {"x": normal(6, rows, 64), "y": normal(0, rows, 64), "scale": normal(0, rows, 1)}
    golden = npujax.save_golden(tmp_path, outer_kernel(body, **arrays)[None, 1], *arrays.values())
    assert golden.labels == ("ulp-bounded", "exact")


LOAD = "pl.load(values, x, [row, 0])"


@pytest.mark.parametrize(
    ("load", "source", "label"),
    [
        (f"if row > 8: {LOAD}\nelse: pl.load(values, x, [0, 0])", "values", "exact"),
        (LOAD, "values[:, :32]", "exact"),
        (LOAD, "values[:, 16:]", "exact"),
        (f"{LOAD}; pl.set_validshape(values, [count, 32])", "values", "exact"),
        (f"{LOAD}; pl.set_validshape(values, [pl.min(count, 4), 64])", "values", "exact"),
        # In each of these, the maximum may read a quotient that an earlier iteration left.
        (f"if row != 8: {LOAD}", "values", "ulp-bounded"),
        (f"if row != 8: {LOAD}\nelse: pl.load(values[:, :32], x, [0, 0])", "values", "ulp-bounded"),
        (f"if row != 8: {LOAD}\nelse: pl.abs(values, values)", "values", "ulp-bounded"),
        ("pl.load(values[:, :32], x, [row, 0])", "values[:, 8:40]", "ulp-bounded"),
        ("pl.load(values[:, 32:], x, [row, 0])", "values[:, 24:]", "ulp-bounded"),
        (f"{LOAD}; pl.set_validshape(values, [8, 64])", "values", "ulp-bounded"),
    ],
)
def test_a_reused_tile_has_the_label_of_its_last_writers(load, source, label):
    body = f"""
kind = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32, valid_shape=[-1, -1])
values, spare = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=2048)
top = pl.make_tile(pl.TileType(shape=[8, 1], dtype=pl.DT_FP32, valid_shape=[-1, -1]), addr=4096)
for row in pl.range(0, 30, 8):
    count = pl.min(8, 30 - row)
    pl.set_validshape(values, [count, 64])
    pl.set_validshape(top, [count, 1])
    pl.expands(top, 0)
{textwrap.indent(load, "    ")}
    pl.maximum(top, {source}, spare, dim=0)
    pl.expand_div(values, values, top)
    pl.store(scale, top, [row, 0])
"""
    arrays = {"x": normal(6, 30, 64), "scale": normal(0, 30, 1)}
    function = npujax.as_function(outer_kernel(body, **arrays), 1)
    assert [each.kind for each in inspector_of(function, list(arrays.values())).labels()] == [label]
