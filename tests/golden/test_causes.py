"""Faults of type and of starting values are named, in graphs and in kernels. NumPy plays the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import npujax
from examples.quantiser import quantiser
from npujax.golden.explain.excerpt import excerpt_of
from tests.golden import programs
from tests.golden.programs import normal
from tests.simt.build import outer_kernel

TILES = """
    kind = pl.TileType(shape=[16, 128], dtype=pl.DT_FP32)
    tile, spare = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=8192)
    half = pl.make_tile(pl.TileType(shape=[16, 128], dtype=pl.DT_FP16), addr=16384)
    other = pl.make_tile(pl.TileType(shape=[16, 128], dtype=pl.DT_FP16), addr=20480)
    column = pl.make_tile(pl.TileType(shape=[16, 1], dtype=pl.DT_FP32, layout=pl.DN), addr=24576)
"""


def failure(actual, program, inputs, standard="rounding"):
    comparison = npujax.compare(actual, standard=standard, program=program, inputs=inputs)
    (facts,) = comparison.to_dict()["outputs"]
    assert not facts["passed"]
    return facts | {"text": str(comparison)}


def cause_of(actual, program, inputs, standard="rounding"):
    """Return the code and the text of the one cause, which must give nearly all the differences."""
    facts = failure(actual, program, inputs, standard)
    assert len(facts["causes"]) == 1 and facts["causes"][0]["share"] > 0.9, facts["text"]
    return "{code}: {text}".format(**facts["causes"][0])


def traced(function, *inputs):
    return npujax.trace(function, *inputs), list(inputs)


def tile_kernel(body, **arrays):
    return outer_kernel(TILES + body, **arrays)[None, 1], list(arrays.values())


def in_turn(x, dtype):
    return np.add.accumulate(x.astype(dtype), -1, dtype)[..., -1].astype(np.float32)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_narrow_accumulator_inside_a_norm(dtype):
    x = normal(0, 24, 200)
    program, inputs = traced(lambda x: x * jax.lax.rsqrt((x * x).sum(1, keepdims=True)), x)
    found = cause_of(x / np.sqrt(in_turn(x * x, dtype))[:, None], program, inputs)
    assert found.startswith("accumulator: reduce") and f"in {np.dtype(dtype).name}, term by term" in found


def test_a_matrix_product_that_accumulates_its_tiles_in_float16():
    a, b = normal(1, 20, 512, dtype=np.float16), normal(2, 512, 30, dtype=np.float16)
    total = np.zeros((20, 30), np.float16)
    for k in range(0, 512, 64):
        total += (a[:, k : k + 64].astype(np.float32) @ b[k : k + 64].astype(np.float32)).astype(np.float16)
    assert "accumulates in float16, 64 terms at a time" in cause_of(total, *traced(jnp.matmul, a, b))


def test_a_narrow_accumulator_shows_in_the_digits_whatever_its_order():
    x = normal(3, 40, 300)
    actual = in_turn(np.random.default_rng(0).permutation(x, axis=1), np.float16)
    assert "accumulator: the device's values all fit in float16" in cause_of(
        actual, *traced(lambda x: x.sum(1), x)
    )


def test_a_threads_narrow_accumulator():
    x = normal(4, 32, 50)
    body = """
        total = simt.cast(0.0, pl.DT_FP32)
        for k in pl.range(50):
            total = total + x[i, k]
        out[i] = total * 0.3
    """
    function, inputs = programs.launched(body, 1, 32, x=x, out=np.zeros(32, np.float32))
    found = cause_of(in_turn(x, np.float16) * np.float32(0.3), function, inputs)
    assert found.startswith("accumulator: add at line") and "in float16" in found


@pytest.mark.exhaustive
def test_a_tiles_narrow_sum_and_a_narrow_tile_that_a_loop_adds_into():
    x = normal(5, 64, 128)
    body = "pl.load(tile, x, [0, 0]); pl.sum(column, tile, spare, dim=0); pl.mul(column, column, 0.3)"
    launch, inputs = tile_kernel(f"    {body}; pl.store(out, column, [0, 0])", x=x, out=normal(0, 16, 1))
    actual = in_turn(x[:16], np.float16)[:, None] * np.float32(0.3)
    assert cause_of(actual, launch, inputs).startswith("accumulator: sum at line")
    body = """
    pl.expands(spare, 0.0)
    for row in pl.range(0, 64, 16):
        pl.load(tile, x, [row, 0])
        pl.add(spare, spare, tile)
    pl.mul(spare, spare, 0.3)
    pl.store(out, spare, [0, 0])
    """
    actual = in_turn(x.reshape(4, 16, 128).transpose(1, 2, 0), bfloat16) * np.float32(0.3)
    assert "in bfloat16" in cause_of(actual, *tile_kernel(body, x=x, out=normal(0, 16, 128)))


@pytest.mark.parametrize("narrow", [float8_e4m3fn, bfloat16, np.int8])
def test_a_dropped_round_trip(narrow):
    x = normal(6, 500) * 20
    found = cause_of(x * 3, *traced(lambda x: x.astype(narrow).astype("float32") * 3, x))
    assert found.startswith("dropped-cast: cast") and found.endswith(np.dtype(narrow).name)


@pytest.mark.exhaustive
def test_a_dropped_cast_before_a_narrow_product():
    def norm(x, gain, xp):
        h = x.astype("float32")
        return h / xp.sqrt((h * h).mean(1, keepdims=True)), gain

    def program(x, gain):
        return norm(x, gain, jnp)[0].astype(x.dtype) * gain

    x, gain = normal(7, 16, 300, dtype=np.float16), normal(8, 300, dtype=np.float16)
    actual = (norm(x, gain, np)[0] * gain).astype(np.float16)
    assert cause_of(actual, *traced(program, x, gain)).startswith("dropped-cast: cast")


@pytest.mark.exhaustive
def test_a_kernels_dropped_casts():
    x, y = normal(9, 16, 128), normal(10, 16, 128, dtype=np.float16)
    body = "h = simt.cast(x[i], pl.DT_FP16)\nout[i] = simt.cast(h, pl.DT_FP32) * 3.0"
    function, inputs = programs.launched(body, 1, 128, x=x[0], out=np.zeros(128, np.float32))
    assert cause_of(x[0] * 3, function, inputs).startswith("dropped-cast")
    function, inputs = programs.launched(
        "out[i] = simt.cast(x[i], pl.DT_FP16) * y[i]", 1, 128, x=x[0], y=y[0], out=y[1]
    )
    assert cause_of((x[0] * y[0]).astype(np.float16), function, inputs).startswith("dropped-cast")

    narrow = "    pl.load(tile, x, [0, 0]); pl.cast(half, tile, mode=pl.RoundMode.CAST_RINT)"
    body = f"{narrow}; pl.cast(tile, half); pl.store(out, tile, [0, 0])"
    assert cause_of(x, *tile_kernel(body, x=x, out=x * 0)).startswith("dropped-cast")
    body = f"{narrow}; pl.load(other, y, [0, 0]); pl.mul(half, half, other); pl.store(out, half, [0, 0])"
    assert cause_of((x * y).astype(np.float16), *tile_kernel(body, x=x, y=y, out=y * 0)).startswith(
        "dropped-cast"
    )


def test_a_tile_is_divided_by_a_reciprocal():
    x, y = normal(11, 2, 16, 128)
    body = """
    pl.load(tile, x, [0, 0]); pl.load(spare, y, [0, 0])
    pl.div(tile, tile, spare); pl.store(out, tile, [0, 0])
    """
    assert cause_of(x * (1 / y), *tile_kernel(body, x=x, y=y, out=x * 0), "exact").startswith("reciprocal")


def test_a_tiles_cast_magnifies_a_rounded_operand():
    whole = np.random.default_rng(0).integers(1, 10**5, (16, 128)).astype(np.float32)
    x = whole / np.float32(7)
    body = """
    pl.load(tile, x, [0, 0]); pl.muls(tile, tile, 7.0)
    pl.cast(spare, tile, mode=pl.RoundMode.CAST_FLOOR); pl.store(out, spare, [0, 0])
    """
    actual = np.floor(x * np.float32(7))
    actual[:8] = np.floor(x[:8].astype(np.float64) * 7)
    assert cause_of(actual, *tile_kernel(body, x=x, out=x * 0), "exact").startswith("magnified: cast at line")


def histogram():
    cells = programs.scatter_add()[1][0]
    launch = programs.launched(
        "simt.atomic_add(out[cells[i]], 1)", 8, 64, cells=cells, out=np.zeros(40, np.int32)
    )
    return np.bincount(cells).astype(np.int32), *launch


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda counts: counts * 2, "an earlier run"),
        (lambda counts: counts * 11, "10 earlier runs"),
        (lambda counts: counts + np.uint32(0xA5A5A5A5).view(np.int32), "the prefill (0xA5)"),
        (lambda counts: counts + 1000, "onto 1000"),
    ],
)
def test_counts_that_nobody_cleared(spoil, words, tmp_path):
    counts, function, inputs = histogram()
    found = cause_of(spoil(counts), function, inputs)
    assert found.startswith("not-cleared") and words in found
    golden = npujax.save_golden(tmp_path / "golden", function, *inputs)
    assert words in str(npujax.compare(spoil(counts), golden, "exact")), "it needs no kernel"


@pytest.mark.exhaustive
def test_float_atomics_onto_stale_values_or_nan():
    function, (cells, x, out) = programs.scatter_add()
    twice = np.zeros(40, np.float32)
    for _ in range(2):
        np.add.at(twice, cells[::-1], x[::-1])
    assert cause_of(twice, function, [cells, x, out]).startswith("not-cleared")
    facts = failure(np.full(40, np.nan, np.float32), function, [cells, x, out])
    assert not facts["never_written"] and [cause["code"] for cause in facts["causes"]] == ["not-cleared"]
    facts = failure(twice / 2 + normal(11, 40), function, [cells, x, out])
    assert not facts["causes"] and "not cleared" in facts["notes"][0]


def test_a_maximum_that_starts_from_the_prefill():
    cells = programs.scatter_add()[1][0]
    x, out = np.arange(512, dtype=np.uint32), np.zeros(40, np.uint32)
    function, inputs = programs.launched(
        "simt.atomic_max(out[cells[i]], x[i])", 8, 64, cells=cells, x=x, out=out
    )
    assert "not cleared" in failure(np.full(40, 0xA5A5A5A5, np.uint32), function, inputs)["text"]


def test_only_a_sum_is_said_not_to_be_cleared():
    x = normal(12, 30, 64)
    assert cause_of(2 * x.mean(1), *traced(lambda x: x.mean(1), x)).startswith("not-cleared")
    assert not failure(2 * np.abs(x), *traced(jnp.abs, x))["causes"]


@pytest.mark.parametrize("given", [-128, 127, 1])
@pytest.mark.sampled(1)
def test_a_nan_that_a_graph_casts_to_an_integer(given):
    x = normal(13, 8, 64)
    x[3] = 0
    program, inputs = traced(lambda x: jnp.round(x / (abs(x).max(1, keepdims=True) / 127)).astype("int8"), x)
    actual = np.array(program(x))
    actual[3] = given
    assert cause_of(actual, program, inputs).startswith("nan-cast: a NaN reaches cast")
    actual[3], actual[4] = 0, 0
    assert "NaN reaches" not in failure(actual, program, inputs)["text"]


@pytest.mark.exhaustive
def test_a_nan_that_a_kernel_casts_to_an_integer():
    x = normal(14, 32, 64)
    x[5] = 0
    inputs = [x, np.zeros(x.shape, np.int8), np.zeros((32, 1), np.float32)]
    actual = np.array(npujax.as_function(quantiser, 2)(*inputs)["codes"])
    actual[5] = -128
    assert cause_of({"codes": actual}, quantiser[None, 2], inputs).startswith("nan-cast: a NaN reaches quant")
    x = np.where(np.arange(64) % 4, np.float32(7.5), np.float32("nan"))
    function, inputs = programs.launched(
        "out[i] = simt.cast(x[i], pl.DT_INT32)", 1, 64, x=x, out=np.zeros(64, np.int32)
    )
    actual = np.array(function(*inputs)["out"])
    actual[::4] = -(2**31)
    assert cause_of(actual, function, inputs).startswith("nan-cast")


@pytest.mark.exhaustive
def test_an_exact_operand_magnifies_nothing():
    x, y = np.random.default_rng(0).integers(2, 50, (2, 256)).astype(np.float32)
    actual = x * y - (np.arange(256) % 7 == 0)
    graph = traced(lambda x, y: jnp.floor(x * y), x, y)
    kernel = programs.launched("out[i] = simt.floor(x[i] * y[i])", 1, 256, x=x, y=y, out=x * 0)
    for program, inputs in (graph, kernel):
        assert not failure(actual, program, inputs)["causes"]


def test_a_rounded_operand_is_magnified():
    whole = np.random.default_rng(0).integers(1, 10**5, 256).astype(np.float32)
    x, y = whole / np.float32(7), np.full(256, 7, np.float32)
    unrounded = np.floor(x.astype(np.float64) * y).astype(np.float32)
    actual = np.where(np.arange(256) < 128, unrounded, np.floor(x * y))
    graph = traced(lambda x, y: jnp.floor(x * y), x, y)
    kernel = programs.launched("out[i] = simt.floor(x[i] * y[i])", 1, 256, x=x, y=y, out=x * 0)
    for program, inputs in (graph, kernel):
        assert cause_of(actual, program, inputs, "exact").startswith("magnified: floor")


@pytest.mark.parametrize(("count", "is_tentative"), [(2, True), (200, False)])
def test_a_cause_that_rests_on_few_elements_says_so(count, is_tentative):
    x = np.random.default_rng(0).integers(1, 10**4, 256).astype(np.float32) * 3
    facts = failure(x / 3 - (np.arange(256) < count), *traced(lambda x: jnp.floor(x / 3), x), "exact")
    (cause,) = facts["causes"]
    assert cause["tentative"] == is_tentative == ("rests on only 2 elements" in facts["text"])


def test_values_that_wait_in_a_file_give_the_same_cause(monkeypatch):
    monkeypatch.setattr("npujax.runtime.graphs.spill._LARGE", 100)
    x = normal(17, 500)
    program, inputs = traced(lambda x: (x / x.max()).astype("bfloat16").astype("float32"), x)
    assert cause_of(x / x.max(), program, inputs).startswith("dropped-cast")


@pytest.mark.exhaustive
def test_a_large_graph_is_explained_from_some_of_its_rows():
    def norm(x, gain, xp, narrow):
        h = x / xp.sqrt((x * x).mean(1, keepdims=True))
        return xp.concatenate([h[:, 500:], h[:, :500]], 1).astype(narrow).astype("float32") * gain

    # The gain is as long as the rows are many, and must not be cut. No run could hold all the values.
    x, gain = normal(15, 1000, 1000), normal(16, 1000)
    program = npujax.trace(lambda x, gain: norm(x, gain, jnp, "bfloat16"), x, gain, max_bytes=24 << 20)
    facts = failure(norm(x, gain, np, "float32"), program, [x, gain])
    (cause,) = facts["causes"]
    assert cause["code"] == "dropped-cast" and cause["explained"] > 990_000, facts["text"]


@pytest.mark.parametrize("rows", ["1000", "?"])
def test_an_excerpt_passes_through_a_scan_and_by_an_unused_value(rows):
    t = f"tensor<{rows}x1000xf32>"
    text = f"""func.func @f(%a: {t}, %b: {t}) -> {t} {{
      %sums = hfusion.cumsum %a : {t} cum_dims = [1] reverse = false -> {t}
      %unused = linalg.add ins(%sums, %b : {t}, {t}) outs(%a : {t}) -> {t}
      %result = linalg.div ins(%sums, %b : {t}, {t}) outs(%a : {t}) -> {t}
      return %result : {t}
    }}"""
    a, b = np.rint(normal(17, 1000, 1000) * 9), normal(18, 1000, 1000)
    program = npujax.parse(text)
    golden = np.asarray(program(a, b))
    assert len(excerpt_of(program, [a, b], [golden], {}).chosen) < 250
    facts = npujax.compare(a.cumsum(1) * (1 / b), golden, "exact", program=program, inputs=[a, b]).to_dict()
    assert [cause["code"] for cause in facts["outputs"][0]["causes"]] == ["reciprocal"]
