"""The library functions that npujax computes by polynomials, where their rounding is hardest."""

import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from npujax.ops import series
from npujax.ops.dtypes import BF16, F16, F32
from npujax.ops.elementwise import apply
from npujax.ops.numerics import Numerics, Path
from tests.model.rounding import round_array
from tests.ops.run import on_both_paths, on_path, run_op
from tests.ops.test_elementwise import LIBRARY
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Of all float32 numbers, those whose results lie nearest to a tie.
NEAR_TIES = {
    "exp": "-1.d2259ap3 -1.e1dbe2p-8 1.fdff02p-17 1.cd3982p-14 1.8d7cb6p-12",
    "exp2": "1.853a6ep-9 -1.5a3f34p-21 -1.e7526ep-6 1.0f0af8p-11 -1.a7a04cp-14",
    "log": "1.22d57p-65 1.827a74p-7 1.2f1fd6p3 1.bacb4ap25 1.c09d7cp27",
    "log2": "1.40f572p-2 1.40f572p1 1.22952p-128 1.22952p-127 1.22952p-126",
    "log10": "1.fddcf4p-98 1.7bdb9p12 1.0acfc8p67 1.4d83bap70 1.218c0ep-99",
    "log1p": "1.800006p-21 1.200036p-17 1.fb035ap-2 1.0f1fd6p3 1.30bf04p43",
    "sin": "1.33333p13 -1.33333p13 1.487e0cp103 1.e35bc6p7 1.95f654p44 1.411b04p63 1.524856p80 1.e7061ep-2",
    "cos": "1.887814p51 1.3170fp63 1.2b9622p67 1.96344ep117 1p-12 1.20ffccp-7 1.ca46bap44 1.4555p51",
    "erf": "1.81d5acp-13 1.800afap-12 1.1d3a5ap-20 1.5d48ccp-18 1.546418p-126",
    "tanh": "1.86fbc4p-10 1.dc0accp-2 1.a83722p-6 1.5969ap2 1.f860aap-5",
}


def in_float64(function, *operands):
    with mpmath.workprec(200):
        return np.array([float(function(*map(mpmath.mpf, row))) for row in np.float64(operands).T])


@pytest.mark.parametrize("name", NEAR_TIES)
@pytest.mark.sampled(5)
def test_results_near_ties_round_as_they_do_from_float64(name):
    hard = np.float32([float.fromhex(text) for text in NEAR_TIES[name].split()])
    x = np.tile(hard, 9)  # so that both the vector loop and its scalar end meet them
    expected = np.float32(in_float64(LIBRARY[name][0], x))
    assert_same_bits(run_op(name, x), expected)
    with jax.enable_x64(True), jax.disable_jit():  # as on a CPU that fuses no product into a sum
        assert_same_bits(np.float32(getattr(series, name)(jnp.float64(x))), expected)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", NEAR_TIES)
@pytest.mark.sampled(3)
def test_every_16_bit_operand(name, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    plain = LIBRARY[name][1]
    assert_same_bits(run_op(name, x), round_array(plain(x.astype(np.float64)), dtype.numpy))


def test_a_result_is_rounded_before_the_next_function_takes_it():
    x = np.linspace(-3, 3, 1000, dtype=np.float32)

    def composed(numerics, x):
        return apply(numerics, "exp", F32, apply(numerics, "tanh", F32, x))

    inner = np.float32(np.tanh(np.float64(x)))
    assert_same_bits(on_both_paths(composed, F32, x), np.float32(np.exp(np.float64(inner))))


def test_angles_near_multiples_of_a_right_angle():
    x = np.float32([np.pi / 2, np.pi, 252.898208618164, 16367173 * 2.0**72, 10741887 * 2.0**11])
    assert_same_bits(run_op("sin", x), np.float32(in_float64(mpmath.sin, x)))
    assert_same_bits(run_op("cos", x), np.float32(in_float64(mpmath.cos, x)))


@pytest.mark.parametrize(
    ("bases", "exponents"),
    [
        ((0, 9), (-9, 9)),
        ((0.7, 1.42), (-250, 250)),
        ((1 - 1e-5, 1 + 1e-5), (-1e7, 1e7)),
        ((0, 1e38), (-1, 1)),
    ],
)
def test_the_bounds_of_a_power_hold_and_are_close(bases, exponents):
    rng = np.random.default_rng(0)
    x, y = (np.float64(np.float32(rng.uniform(*ends, 20_000))) for ends in (bases, exponents))
    with jax.enable_x64(True):
        low, high = map(np.asarray, jax.jit(series.pow_bounds)(x, y))
    power = np.array([a**b for a, b in zip(x.tolist(), y.tolist(), strict=True)])
    in_range = (power > 2.0**-150) & (power < 2.0**128)
    assert ((low <= power) & (power <= high))[in_range].all()
    assert ((high - low) / np.spacing(power))[in_range].mean() < 6


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_powers_that_are_exact_or_ties_stay_on_the_fast_path(dtype):
    x, y = (grid.ravel().astype(dtype.numpy) for grid in np.meshgrid(np.arange(-300, 5000), np.arange(5)))
    fast = on_path(Path.FAST, lambda numerics, *xs: apply(numerics, "pow", dtype, *xs), dtype, x, y)
    assert_same_bits(fast, round_array(np.float64(x) ** np.float64(y), dtype.numpy))


def test_a_power_whose_bounds_round_apart_is_left_to_the_exact_path():
    x = np.float32([float.fromhex("1.48a84ap0"), float.fromhex("1.5f2798p0"), 2])
    y = np.float32([204.5, 195.5, 0.5])
    fast = on_path(Path.FAST, lambda numerics, *xs: apply(numerics, "pow", F32, *xs), F32, x, y)
    assert np.isnan(fast).tolist() == [True, True, False]
    assert_same_bits(run_op("pow", x, y), np.float32(in_float64(mpmath.power, x, y)))


@pytest.mark.parametrize("path", [Path.FAST, Path.EXACT], ids=["fast", "exact"])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos"])
@pytest.mark.sampled(6)
def test_a_formula_needs_no_temporary_array_and_no_library_call(name, dtype, path):
    numerics = Numerics(path)

    def formula(x):
        x = numerics.encode(x, dtype)
        divisor = apply(numerics, "add", dtype, x, apply(numerics, name, dtype, x))
        return apply(numerics, "mul", dtype, x, apply(numerics, "div", dtype, x, divisor))

    with jax.enable_x64(True):
        compiled = jax.jit(formula).lower(np.zeros(1 << 16, dtype.numpy)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes == 0
    assert not re.search(r" (exponential|log|tanh|erf|sine|cosine)\(", compiled.as_text())
