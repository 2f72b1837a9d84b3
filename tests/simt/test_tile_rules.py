"""The tile operations whose results a NumPy one-liner would get wrong, on both engines."""

from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest

from tests.model.rounding import exact_float
from tests.simt.build import dt, floats, ints, refusal, run_on_tiles, tile_function
from tests.support import BF16, assert_same_bits, ordinary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def groups_of(row):
    size = 256 // row.itemsize
    return [row[start : start + size] for start in range(0, len(row), size)]


def row_sum(row):
    total = row.dtype.type(0)
    for group in groups_of(row):
        while len(group) > 1:
            group = np.pad(group, (0, len(group) % 2))
            group = group[::2] + group[1::2]
        total += group[0]
    return total


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 256), (np.float16, 400), (np.float32, 1200)])
def test_a_row_sum_adds_groups_of_256_bytes_in_turn(dtype, width, engine):
    body = f"""
        a = tile(0, {dt(dtype)}, [4, {width}], [4, {width} - 67 * b])
        total = tile(1, {dt(dtype)}, [16, 1], [4, 1])
        pl.load(a, x, [0, 0]); pl.sum(total, a, a, dim=0); pl.store(out, total, [0, b])
    """
    x = ordinary(np.random.default_rng(0), (4, width), dtype)
    x[3] = -0.0
    got = run_on_tiles(body, 4, x=x, out=np.ones((4, 4), dtype))["out"]
    assert_same_bits(got, [[row_sum(row[: width - 67 * b]) for b in range(4)] for row in x])


def first_best(values, is_better):
    best = 0
    for place, value in enumerate(values):
        if is_better(value, values[best]):
            best = place
    return best


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_never_replaces_the_best_of_argmax(dtype, engine):
    body = f"""
        a = tile(0, {dt(dtype)}, [8, 320], [7, 300])
        rows, columns = tile(1, I32, [8, 1], [7, 1]), tile(2, I32, [1, 320], [1, 300])
        pl.load(a, x, [0, 0])
        pl.argmax(rows, a, a, dim=0); pl.store(of_rows, rows, [0, 0])
        pl.argmin(rows, a, a, dim=0); pl.store(of_rows, rows, [0, 1])
        pl.argmax(columns, a, a, dim=1); pl.store(of_columns, columns, [0, 0])
        pl.argmin(columns, a, a, dim=1); pl.store(of_columns, columns, [1, 0])
    """
    rng = np.random.default_rng(0)
    x = rng.integers(-30, 30, (7, 300)).astype(dtype)
    x[rng.random(x.shape) < 0.008] = np.nan
    x[0, ::50] = np.nan
    got = run_on_tiles(body, x=x, of_rows=ints(7, 2), of_columns=ints(2, 300))
    for number, (is_better, worst) in enumerate([(np.greater, -np.inf), (np.less, np.inf)]):
        for row, found in zip(x, got["of_rows"][:, number], strict=True):
            seen = [np.full_like(g, worst) if np.isnan(g).any() else g for g in groups_of(row)]
            assert found == first_best(np.concatenate(seen), is_better)
        assert got["of_columns"][number].tolist() == [first_best(column, is_better) for column in x.T]


@pytest.mark.parametrize("name", ["sum", "maximum", "minimum", "argmax", "argmin"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_reduction_refuses_a_dn_tile(name, dim):
    kind = "I32" if name.startswith("arg") else "F32"
    body = f"a = tile(0, F32, [8, 8], layout=pl.DN); pl.{name}(tile(1, {kind}, [8, 8]), a, a, dim={dim})"
    found = refusal(run_on_tiles, body, x=floats(1))
    assert (found.code, "is DN" in found.message) == ("shape", True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_multiply_adds_round_once_and_keep_their_operands(dtype, engine):
    body = f"""
        a, c, o = tile(0, {dt(dtype)}, [1, 64]), tile(1, {dt(dtype)}, [1, 64]), tile(2, {dt(dtype)}, [1, 64])
        pl.load(a, x, [0, 0]); pl.load(c, x, [1, 0])
        pl.load(o, x, [2, 0]); pl.mul_add_dst(o, a, c); pl.store(out, o, [0, 0])
        pl.load(o, x, [2, 0]); pl.axpy(o, a, x[1, 0]); pl.store(out, o, [1, 0])
        pl.load(o, x, [2, 0]); pl.fused_mul_add(c, a, o); pl.store(out, c, [2, 0])
        pl.store(out, a, [3, 0])
    """
    x = ordinary(np.random.default_rng(0), (3, 64), dtype)
    x[1] = x[1, 0]
    x[2] = -x[0] * x[1]  # so that only the product's rounding error is left
    exact = [exact_float(Fraction(a) * Fraction(b) + Fraction(c), dtype) for a, b, c in x.T.tolist()]
    got = run_on_tiles(body, x=x, out=np.zeros((4, 64), dtype))["out"]
    assert np.count_nonzero(exact) > 32
    assert_same_bits(got, np.array([exact, exact, exact, x[0]], dtype))


NARROW_FLOATS = {"FP16": np.float16, "BF16": BF16}
NARROW_FLOATS |= {"FP8E4M3FN": ml_dtypes.float8_e4m3fn, "FP8E5M2": ml_dtypes.float8_e5m2}
ROUND_TRIPS = "a, o = tile(0, F32, [1, 32], [1, 8]), tile(1, F32, [1, 32], [1, 8]); pl.load(a, x, [0])\n"
ROUND_TRIPS += "\n".join(
    f"n = tile({2 + row}, pl.DT_{name}, [1, 32], [1, 8]); "
    f"pl.cast(n, a); pl.cast(o, n); pl.store(out, o, [{row}, 0])"
    for row, name in enumerate(NARROW_FLOATS)
)
LARGEST = np.array([[float(ml_dtypes.finfo(dtype).max)] for dtype in NARROW_FLOATS.values()])


@pytest.mark.parametrize("odd", [2.0, np.nan, 1e-39])
@pytest.mark.sampled(2)
def test_a_cast_to_a_narrow_float_saturates(odd, engine):
    """Without an odd value the first, fast run stands. 17 and 19 are ties in FP8, which go to even."""
    x = np.float32([17, 19, 1000, -1e5, 3.4e38, np.inf, -np.inf, odd])
    got = run_on_tiles(ROUND_TRIPS, x=x, out=floats(4, 8))["out"]
    clamped = np.where(np.isnan(x), 0, np.clip(x, -LARGEST, LARGEST))
    rounded = [row.astype(dtype) for row, dtype in zip(clamped, NARROW_FLOATS.values(), strict=True)]
    assert_same_bits(got, np.array(rounded, np.float32))


def test_saturation_holds_in_float64_and_has_no_slope(engine):
    x, out = np.float32([0.1, 19, 1000, -1e5, 3.4e38, np.inf, -np.inf, np.nan]), floats(4, 8)
    got = run_on_tiles(ROUND_TRIPS, options={"mode": "float64"}, x=x, out=out)["out"]
    assert_same_bits(got, np.where(np.isnan(x), 0, np.clip(x, -LARGEST, LARGEST)))
    function = tile_function(ROUND_TRIPS, x=x, out=out)
    slopes = jax.jvp(lambda x: function(x, out)["out"], (x,), (np.ones_like(x),))[1]
    assert np.array_equal(slopes, abs(x) <= LARGEST)


def test_some_casts_to_integers_wrap_and_quant_adds_before_it_rounds(engine):
    body = """
        a, short = tile(0, F32, [8, 32], [1, 4]), tile(1, pl.DT_INT16, [8, 32], [1, 4])
        wide = tile(2, I32, [8, 32], [1, 4])
        pl.load(a, x, [0, 0]); pl.cast(short, a); pl.store(shorts, short, [0, 0])
        pl.cast(wide, a); pl.cast(short, wide); pl.store(shorts, short, [1, 0])
        byte, one = tile(3, pl.DT_UINT8, [8, 32], [1, 4]), tile(4, F32, [8, 1])
        pl.cast(byte, wide); pl.store(codes, byte, [0, 0])
        pl.load(a, x, [1, 0]); pl.expands(one, 1)
        pl.quant(byte, a, one, mode=pl.QuantMode.ASYM, offset=one); pl.store(codes, byte, [1, 0])
    """
    x = np.float32([[40000, -40000, 300, 65536], [0.5, 1.5, 2.5, 254.7]])
    got = run_on_tiles(body, x=x, shorts=np.zeros((2, 4), np.int16), codes=np.zeros((2, 4), np.uint8))
    assert got["shorts"].tolist() == [[-25536, 25536, 300, 0]] * 2
    assert got["codes"].tolist() == [[255, 0, 255, 255], [2, 2, 4, 255]]


SCATTER = """
    a, at = tile(0, {T}, [2, 32], [2, 5 + b]), tile(1, {I}, [2, 32])
    o = tile(2, {T}, [32, 32], layout=pl.{layout})
    pl.load(a, x, [0, 0]); pl.load(at, places, [0, 0])
    pl.expands(o, 9); pl.set_validshape(o, [1, 3]); pl.scatter(o, a, at)
    pl.set_validshape(o, [32, 32]); pl.store(out, o, [b, 0, 0])
"""


@pytest.mark.parametrize(
    ("dtype", "index", "layout"), [(np.float16, np.int16, "ND"), (np.int64, np.uint32, "DN")]
)
def test_scatter_clears_the_whole_tile(dtype, index, layout, engine):
    rng = np.random.default_rng(0)
    x, places = ordinary(rng, (2, 32), dtype), rng.permutation(1024)[:64].reshape(2, 32).astype(index)
    places[1, 2] = places[0, 1]
    places[:, 6:] = 5000  # outside the valid shape, so no fault
    body = SCATTER.format(T=dt(dtype), I=dt(index), layout=layout)
    got = run_on_tiles(body, 2, x=x, places=places, out=np.ones((2, 32, 32), dtype))["out"]
    for block, actual in enumerate(got):
        expected = np.zeros(1024, dtype)
        expected[places[:, : 5 + block].ravel()] = x[:, : 5 + block].ravel()
        assert_same_bits(actual, expected.reshape(32, 32, order="C" if layout == "ND" else "F"))


@pytest.mark.parametrize(("dtype", "mode"), [(np.float32, 1), (np.int8, 6), (np.float16, 7)])
def test_gathermask_writes_one_run(dtype, mode, engine):
    body = f"""
        a, o = tile(0, {dt(dtype)}, [4, 32], [4 - b, 32 - 9 * b]), tile(1, {dt(dtype)}, [4, 64])
        pl.load(a, x, [0, 0]); pl.expands(o, -1)
        pl.gathermask(o, a, pattern_mode={mode}); pl.store(out, o, [b, 0, 0])
    """
    x = ordinary(np.random.default_rng(0), (4, 32), dtype)
    got = run_on_tiles(body, 3, x=x, out=np.zeros((3, 4, 64), dtype))["out"]
    columns = {1: slice(0, None, 2), 6: slice(3, None, 4), 7: slice(None)}[mode]
    for block, actual in enumerate(got):
        kept = x[: 4 - block, : 32 - 9 * block][:, columns].ravel()
        assert_same_bits(actual.ravel(), np.pad(kept, (0, 256 - kept.size), constant_values=-1))


def test_gradients_pass_through_runs_scatters_tails_and_sums(engine):
    body = """
        a, run, o = tile(0, F32, [2, 8], [2, 5 + b]), tile(1, F32, [1, 8], [1, 6]), tile(2, F32, [1, 80])
        at, total = tile(3, I32, [1, 8]), tile(4, F32, [8, 1], [1, 1])
        pl.load(a, x, [0, 0]); pl.load(at, places, [0]); pl.set_validshape(a, [2, 6])
        pl.gathermask(run, a, pattern_mode=2); pl.scatter(o, run, at)
        pl.mul_add_dst(o, o, o); pl.sum(total, o, o); pl.store(out, total, [b, 0])
    """
    x, places = ordinary(np.random.default_rng(0), (2, 6), np.float32), np.int32([70, 3, 9, 8, 64, 1, 0, 0])
    function = tile_function(body, 2, x=x, places=places, out=floats(2, 1))
    slopes = jax.grad(lambda x: function(x, places, floats(2, 1))["out"].sum())(x)
    # Block 0 loads five columns, so its sixth is a copy of the first.
    np.testing.assert_allclose(slopes, (2 * x + 1) * [1, 2, 0, 2, 0, 1], 1e-6)


def test_positions_of_matches_run_on_in_steps_of_64():
    body = """
        a, found = tile(0, I32, [3, 136], [3, 64 + 33 * b]), tile(1, I32, [3, 8])
        keys, counts = tile(2, pl.DT_UINT32, [1, 8]), tile(3, I32, [1, 8])
        pl.load(a, x, [0, 0]); pl.expands(keys, 7)
        pl.gather(found, a, keys, counts, a, cmp_mode=0, offset=1000); pl.store(out, found[:, :1], [0, b])
    """
    x = ints(3, 136)
    x[[0, 1, 2], [3, 5, 63]] = 7
    got = run_on_tiles(body, 3, x=x, out=ints(3, 3))["out"]
    assert (got - 1000).T.tolist() == [[3, 69, 191], [3, 133, 319], [3, 197, 447]]


def test_column_0_filters_every_row_of_a_histogram_of_words(engine):
    body = """
        a, upper = tile(0, pl.DT_UINT32, [40, 32]), tile(1, pl.DT_UINT8, [3, 32])
        counts = tile(2, pl.DT_UINT32, [40, 256])
        pl.load(a, x, [0, 0]); pl.load(upper, filters, [0, 0])
        pl.histogram(counts, a, upper, is_msb=False); pl.store(out, counts, [0, 0])
    """
    rng = np.random.default_rng(0)
    x = (rng.choice([0x01020300, 0x03020100], (40, 32)) + rng.integers(0, 256, (40, 32))).astype(np.uint32)
    filters = np.repeat(np.uint8([[3], [2], [1]]), 32, axis=1)
    filters[:, 0] = 1, 2, 3
    got = run_on_tiles(body, x=x, filters=filters, out=np.zeros((40, 256), np.uint32))["out"]
    assert np.array_equal(got, (x[..., None] <= 0x01020300 + np.arange(256)).sum(1))


def test_contract_leaves_a_scalar_product_that_a_tile_adds_rounded(engine):
    body = """
        a = tile(0, F32, [1, 8])
        pl.load(a, x, [0, 0]); pl.adds(a, a, s * s); pl.store(out, a, [0, 0])
        pl.load(a, x, [0, 0]); pl.subs(a, a, s * -s); pl.store(out, a, [1, 0])
    """
    x = np.full((1, 8), -1, np.float32)
    s = np.float32(1 + 2**-12)
    got = run_on_tiles(body, options={"contract": True}, x=x, s=s, out=floats(2, 8))["out"]
    assert_same_bits(got, np.vstack([x + s * s, x - s * -s]))


def test_a_seed_keeps_its_order_after_checked_tile_operations():
    """The order follows from a store's place among the statements, the front end's own checks included."""
    body = """
        a, other = tile(0, F32, [2, 64]), tile(1, F32, [1, 16], [1, 2 + b % 2 * 2])
        pl.load(a, x, [2 * b, 0]); pl.load(other, x, [0, 0])
        pl.move(a[:, 8 + b % 2 * 8 : 16 + b % 2 * 8], a[:, 32:40]); pl.store(out, a[:, :8], [0, 0])
        pl.mrgsort2(other, other, tile(2, F32, [1, 32]), tile(3, F32, [1, 32]))
        pl.store(out, a[:, :8], [2, 0])
    """
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    got = run_on_tiles(body, 32, {"order_seed": 5}, x=x, out=floats(4, 8))["out"]
    last_blocks = [20, 30]  # recorded, so that a change of order is noticed
    assert_same_bits(got, x.reshape(32, 2, 64)[last_blocks, :, :8].reshape(4, 8))


def test_a_lone_valid_nan_is_reduced_to_the_usual_nan(engine):
    body = """
    source, spare = tile(0, F32, [8, 8], valid=[1, 8]), tile(1, F32, [8, 8])
    line = tile(2, F32, [1, 8])
    pl.load(source, x, [0, 0])
    pl.maximum(line, source, spare, dim=1)
    pl.store(out, line, [0, 0])
    pl.sum(line, source, spare, dim=1)
    pl.store(out, line, [1, 0])
    """
    x = np.uint32([[0xFF800001, 0x80000000, 1, 0, 0, 0, 0, 0]]).view(np.float32)
    out = run_on_tiles(body, x=x, out=np.ones((2, 8), np.float32))["out"]
    assert out.view(np.uint32)[:, :4].tolist() == [[0x7FC00000, 0x80000000, 1, 0]] * 2


def test_equal_maxima_share_a_gradient_by_the_tree_of_the_whole_tile(engine):
    body = """
    source, spare = tile(0, F32, [8, 256], valid=[1, 130]), tile(1, F32, [8, 256])
    column = tile(2, F32, [8, 1], valid=[1, 1])
    pl.load(source, x, [0, 0])
    pl.maximum(column, source, spare, dim=0)
    pl.store(out, column, [0, 0])
    """
    x, out = np.zeros((1, 130), np.float32), np.zeros((1, 1), np.float32)
    x[0, ::64] = 1
    function = tile_function(body, x=x, out=out)
    slopes = jax.grad(lambda x: function(x, out)["out"].sum())(x)
    assert slopes[0, ::64].tolist() == [0.25, 0.5, 0.25]  # the two halves of the tile meet first
