"""What XLA stores on a CPU beside the inputs and outputs of a graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.lowering import steps
from npujax.ops import xla
from npujax.ops.numerics import Numerics, Path
from tests.numerics.checks import assert_same_results, modelled
from tests.support import BF16, ordinary

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the hints are for a CPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def parsed(function, *arrays):
    """Through text, so that derivatives are those of the graph, and not of the function."""
    specs = (npujax.spec(*x.shape, dtype=x.dtype.name) for x in arrays)
    return npujax.parse(npujax.trace(function, *specs).to_mlir())


def stored_share(function, *arrays):
    """The temporary bytes of a call, over those of the first array in float32."""
    compiled = jax.jit(function).lower(*arrays).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * arrays[0].size)


def stored_share_on_fast_path(function, x):
    lowered = parsed(function, x).sized([x.shape]).lowered
    with jax.enable_x64(True):
        return stored_share(lambda x: lowered(Numerics(Path.FAST), [x]), x)


def softmax(x):
    x = x.astype("float32")
    exp = jnp.exp(x - x.max(1)[:, None])
    return (exp / exp.sum(1)[:, None]).astype("bfloat16")


def quantised(x):
    x = x.astype("float32")
    return jnp.rint(x / (abs(x).max(1) / 127)[:, None]).astype("int8")


def rms_norm(x, gamma):
    wide = x.astype("float32")
    scale = 1 / jnp.sqrt((wide * wide).mean(1) + 1e-5)
    return (wide * scale[:, None] * gamma.astype("float32")).astype(x.dtype)


@pytest.mark.parametrize("length", [3001, 4096, 5120, 16384])
@pytest.mark.sampled(1)
def test_a_sum_of_squares_stores_only_a_part_of_its_terms(length):
    x = jax.ShapeDtypeStruct((256, length), np.float32)
    assert stored_share_on_fast_path(lambda x: (x * x).sum(1), x) < 0.4


@pytest.mark.parametrize("function", [softmax, quantised])
@pytest.mark.sampled(1)
def test_a_huge_graph_with_narrow_results_stores_no_whole_float32_array(function):
    assert stored_share_on_fast_path(function, jax.ShapeDtypeStruct((20480, 2048), BF16)) < 0.7


@pytest.mark.exhaustive
def test_a_subnormal_in_a_later_step_is_recomputed(monkeypatch):
    monkeypatch.setattr(steps, "STORING_STEP_ELEMENTS", 1 << 17)
    x = ordinary(np.random.default_rng(0), (1100, 256), BF16)
    x[700] = x[700] * BF16.type(1e-36)
    program = parsed(quantised, x)
    assert_same_results(program(x), modelled(program, program.to_mlir(), [x]))


@pytest.mark.exhaustive
def test_the_gradient_of_a_norm_stores_at_most_one_whole_array():
    x = jax.ShapeDtypeStruct((2048, 2048), BF16)
    gamma = jax.ShapeDtypeStruct((2048,), BF16)
    program = parsed(rms_norm, x, gamma)
    assert stored_share(lambda weights, *arrays: jax.vjp(program, *arrays)[1](weights), x, x, gamma) < 1.5


def test_the_derivatives_of_a_broadcast_in_parts(monkeypatch):
    monkeypatch.setattr(xla, "_BEYOND_CACHE", 0)
    x, weights = ordinary(np.random.default_rng(0), (2, 67, 72), np.float32)
    gamma = x[0]

    def derivatives(function):
        gradient = jax.grad(lambda x, gamma: (function(x, gamma) * weights).sum(), (0, 1))
        return jax.jit(lambda: jax.jvp(gradient, (x, gamma), (weights, weights[0])))()

    found = jax.tree.leaves(derivatives(parsed(rms_norm, x, gamma)))
    for ours, expected in zip(found, jax.tree.leaves(derivatives(rms_norm)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"tile_sizes": [1, 64]}])
@pytest.mark.parametrize("extremum", [jnp.max, jnp.min])
@pytest.mark.sampled(1)
def test_the_terms_that_tie_for_an_extremum_share_its_slope(extremum, options, monkeypatch):
    monkeypatch.setattr(xla, "_BEYOND_CACHE", 0)
    x = np.random.default_rng(0).integers(-40, 40, (90, 200)).astype(np.float32)
    x[3, 5:7] = np.inf, -np.inf
    program = parsed(lambda x: extremum(x, 1), x).with_options(**options)
    ties = x == np.asarray(extremum(x, 1, keepdims=True))
    np.testing.assert_allclose(
        jax.grad(lambda x: program(x).sum())(x), ties / ties.sum(1, keepdims=True), 1e-6
    )
