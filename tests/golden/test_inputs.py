"""Drawn inputs: their distributions, their ranges, and that they are the same everywhere."""

import dataclasses
import hashlib
import math

import numpy as np
import pytest

import npujax
import npujax.language as pl
from examples.embedding_bag import embedding_bag
from npujax.golden.inputs import STANDARD_RECIPES, parse_recipe
from npujax.ops.dtypes import BY_NAME, DTYPES
from tests.numerics.kernels import kernel


def drawn(text, size=100_000, dtype="f32", seed=0):
    return parse_recipe(text).make((size,), BY_NAME[dtype], seed)


def test_values_follow_from_the_bit_generators_promised_stream():
    raw = [int(word) for word in np.random.PCG64([7, 0]).random_raw(200)]
    assert drawn("-3,9", 200, "i64", 7).tolist() == [word % 13 - 3 for word in raw]
    shares = [(word >> 11) / 2**53 for word in raw]
    assert drawn("0,1", 200, "f64", 7).tolist() == shares
    pairs = zip(shares[::2], shares[1::2], strict=True)
    normal = [math.sqrt(-2 * math.log(1 - u)) * math.sin((v - 0.5) * math.pi) for u, v in pairs]
    np.testing.assert_allclose(drawn("normal:0,1", 100, "f64", 7), normal, atol=1e-6)


def test_no_release_or_machine_draws_other_bits():
    arrays = (
        recipe.make((50,), dtype, 1, 2) for recipe in STANDARD_RECIPES.values() for dtype in DTYPES[-4:]
    )
    digest = hashlib.sha256(b"".join(np.nan_to_num(x.astype(np.float64)).tobytes() for x in arrays))
    assert digest.hexdigest()[:16] == "f1ef1d6ca2b1b10c"


def test_the_standards_distributions():
    uniform, small, normal = drawn("uniform"), drawn("small"), drawn("normal:3,2")
    assert -5 <= uniform.min() < -4.99 and 4.99 < uniform.max() <= 5 and abs(uniform.mean()) < 0.05
    assert 0.00099 < np.abs(small).max() <= np.float32(0.001)
    assert abs(normal.mean() - 3) < 0.03 and abs(normal.std() - 2) < 0.03
    assert 0.002 < np.mean(np.abs(normal - 3) > 6) < 0.0035
    means, sigmas = zip(
        *((x.mean(), x.std()) for x in (drawn("normal", 4000, seed=s) for s in range(30))), strict=True
    )
    assert 50 < max(map(abs, means)) < 102 and 0.9 < min(sigmas) < max(sigmas) < 26
    assert (drawn("1,2+outliers") >= 1000).sum() == 100 and (drawn("1,2+outliers", 5) >= 1000).sum() == 1


def test_special_and_included_values_appear():
    x = drawn("1,2+specials+including:7,-1e+3", 20, "f16")
    assert np.isnan(x).any() and {np.inf, -np.inf, 65504, 2**-24, 2**-14, 7, -1000} <= set(x.tolist())
    assert {0x0000, 0x8000} <= set(x.view(np.uint16).tolist())
    assert np.isnan(drawn("[nan, nan]", 3)).all() and (drawn("-inf", 3) == -np.inf).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_range_is_cut_to_the_type(dtype):
    x = parse_recipe("-1e30,1e30").make((2000,), dtype, 0)
    assert x.dtype == dtype.numpy and np.isfinite(x.astype(np.float64)).all() and len(np.unique(x)) > 1
    assert parse_recipe("normal+outliers+specials").make((0, 3), dtype, 0).shape == (0, 3)


def test_integer_ranges_hold_both_ends():
    assert set(drawn("-5,5", 500, "u8").tolist()) == set(range(6))
    assert set(drawn(f"{2**64 - 2},{2**64 - 1}", 50, "u64").tolist()) == {2**64 - 2, 2**64 - 1}


@pytest.mark.parametrize(
    "text", ["gauss", "1,2,3", "5,1", "0,x", "0.2,0.8", "constant:300", "nan", "", "nan,3"]
)
def test_a_wrong_recipe_is_refused(text):
    with pytest.raises(npujax.Error, match="usage"):
        drawn(text, 4, "i8")


def test_a_gathers_indices_are_in_range_unless_given_their_own(tmp_path):
    x, i, y = "tensor<4x7xf32>", "tensor<4x50xi32>", "tensor<4x50xf32>"
    gather = f"%result = hfusion.gather ins(%a, %b : {x}, {i}) outs(%empty : {y}) axis = 1 -> {y}"
    program = npujax.parse(kernel([x, i], y, gather))
    table, indices = npujax.save_golden(tmp_path / "a", program, data="100,200").inputs
    assert set(indices.flat) == set(range(7)) and table.min() >= 100
    assert set(npujax.save_golden(tmp_path / "b", program, data={"b": "2,3"}).inputs[1].flat) == {2, 3}


def test_a_kernels_indices_and_offsets_are_in_range(tmp_path):
    golden = npujax.save_golden(tmp_path, embedding_bag[None, 20])
    _, words, _, starts, _ = golden.inputs
    assert 400 < words.max() < 500 and (np.diff(starts) >= 0).all() and 100 < starts[-1] <= 150
    assert np.isfinite(golden.outputs[0]).all()


@dataclasses.dataclass
class Tiling:
    count: int
    scale: float


@pl.jit
def scaled_count(out: pl.Tensor[[1], pl.DT_INT64], tiling: Tiling):
    with pl.section_vector():
        out[0] = tiling.count * 2


def test_a_tiling_struct_may_be_given_whole(tmp_path):
    golden = npujax.save_golden(tmp_path / "golden", scaled_count, (1,), Tiling(21, 0.5))
    assert golden.outputs[0].tolist() == [42] and [x.item() for x in golden.inputs[1:]] == [21, 0.5]
