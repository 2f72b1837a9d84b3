import math
from fractions import Fraction

import numpy as np
import pytest

from npujax.ops.casts import cast
from npujax.ops.dtypes import BY_NAME, BY_NUMPY
from npujax.ops.modes import Overflow, Rounding
from tests.model.rounding import MODES, exact_float, exact_integer, round_array
from tests.ops.run import on_both_paths
from tests.support import any_bits, assert_same_bits, ordinary, special_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_cast(x, target, mode="rint", overflow="wrap"):
    def convert(numerics, encoded):
        return cast(numerics, encoded, BY_NUMPY[x.dtype], target, Rounding(mode), Overflow(overflow))

    return on_both_paths(convert, target, x)


def samples(dtype):
    rng = np.random.default_rng(1)
    patterns = any_bits(rng, 600, dtype)
    bits = patterns.view(f"u{dtype.itemsize}")
    places = rng.integers(1, 7 * dtype.itemsize, bits.size).astype(bits.dtype)
    ties = ((bits >> places | 1) << places).view(dtype)
    x = np.concatenate([np.array(special_values(dtype), dtype), patterns, ties, ordinary(rng, 300, dtype)])
    if dtype == np.float64:  # a CPU takes its subnormals for zero
        return x[~((abs(x) < np.finfo(dtype).tiny) & (x != 0))]
    return x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "pair",
    [
        "f32 f16",
        "f32 bf16",
        "bf16 f16",
        "bf16 f32",
        "f32 f8E5M2",
        "f32 f8E4M3FN",
        "i32 f32",
        "i64 f32",
        "u64 bf16",
        "i32 f16",
        "i16 bf16",
        "f64 f32",
    ],
)
@pytest.mark.sampled(15)
def test_casts_to_floats_round_once(pair, mode):
    source, target = (BY_NAME[name] for name in pair.split())
    x = samples(source.numpy)
    values = x.astype(np.float64).tolist() if source.is_float else x.tolist()
    expected = np.array([exact_float(value, target.numpy, mode) for value in values]).astype(target.numpy)
    assert_same_bits(run_cast(x, target, mode), expected)
    if source.is_float:  # the graph model relies on this quicker rounding
        assert_same_bits(round_array(np.array(values), target.numpy, mode), expected)


def test_int64_just_above_a_tie_rounds_up():
    x = np.array([2**62 + 2**38 + 1, -(2**62) - 2**38 - 1])  # float64 would lose the 1
    assert run_cast(x, BY_NAME["f32"]).tolist() == [2.0**62 + 2.0**39, -(2.0**62) - 2.0**39]


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
@pytest.mark.parametrize(
    ("pair", "mode"),
    [*((pair, mode) for pair in ("f32 i32", "f16 i8") for mode in MODES)]
    + [(pair, "floor") for pair in ("f64 i32", "f64 u64", "f32 u32", "f32 i16")]
    + [
        (pair, "ceil") for pair in ("f32 i64", "f32 u64", "bf16 u8", "i64 i8", "i32 u16", "u32 i32", "i8 u64")
    ],
)
@pytest.mark.sampled(8)
def test_casts_to_integers(pair, mode, overflow):
    source, target = (BY_NAME[name] for name in pair.split())
    x = samples(source.numpy)
    info = np.iinfo(target.numpy)

    def convert(value):
        if not math.isfinite(value):
            return 0 if math.isnan(value) else info.max if value > 0 else info.min
        whole = exact_integer(Fraction(value), mode)
        return min(max(whole, info.min), info.max) if overflow == "saturate" else whole

    values = x.astype(np.float64).tolist() if source.is_float else x.tolist()
    expected = np.array([convert(value) % 2**64 for value in values], np.uint64).astype(target.numpy)
    assert_same_bits(run_cast(x, target, mode, overflow), expected)
