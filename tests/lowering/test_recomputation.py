"""Large inputs with a few special values: only the chunks around those take the exact path."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.lowering import accumulators, chunks, recomputation
from npujax.runtime import executable
from tests.numerics.checks import assert_same_results, modelled
from tests.random_graphs import random_kernel
from tests.support import BF16, assert_same_bits, ordinary, with_specials

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::npujax.KernelWarning")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):  # a GPU has nothing to recompute
        yield


@pytest.fixture
def recomputed(monkeypatch):
    """Lists the chunks of each step that runs on the fast path first."""
    seen = []
    original = recomputation._recompute

    def recording(scope, loop, chunks, *others):
        seen.append(chunks)
        return original(scope, loop, chunks, *others)

    monkeypatch.setattr(recomputation, "_recompute", recording)
    return seen


def scaled_where_positive(x, y):
    return x * y[:, None], x * y[:, None] > 0


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BF16], ids=str)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_subnormals_in_the_first_a_middle_and_the_last_chunk(transform, dtype, recomputed):
    rng = np.random.default_rng(0)
    x = ordinary(rng, (1031, 256), dtype)
    y = ordinary(rng, 1031, dtype)
    x[0, 0] = 1e-39
    x[500, 255] = np.nan
    x[-1, 7] = -1e-39
    y[77] = 1e-38
    y[78] = 0
    specs = npujax.spec(*x.shape, dtype=dtype.name), npujax.spec(*y.shape, dtype=dtype.name)
    program = transform(npujax.trace(scaled_where_positive, *specs))
    assert_same_results(program(x, y), scaled_where_positive(x, y))
    assert recomputed
    assert all(each.extent % each.length for each in recomputed)


def test_a_subnormal_that_reaches_no_float_result(recomputed):
    x = ordinary(np.random.default_rng(1), (2, 1 << 18), np.float32)
    x[0, 5] = 1e-40
    x[1, 200_000] = 3e-45
    program = npujax.trace(lambda x: x + x > 0, npujax.spec(1 << 18))
    assert_same_bits(jax.vmap(program)(x), x > 0)
    assert recomputed


def test_only_true_faults_are_reported(recomputed):
    def divided(x, n):
        return jax.lax.div(n, (x > 0).astype(jnp.int32))

    x = np.ones(1 << 18, np.float32)
    n = np.arange(1 << 18, dtype=np.int32)
    program = npujax.trace(divided, npujax.spec(len(x)), npujax.spec(len(x), dtype="int32"))
    x[9] = 1e-40  # the fast path divides by zero here
    assert_same_bits(program(x, n), n)
    x[200_001] = -1
    with pytest.raises(npujax.Error, match="at element 200001 "):
        program(x, n)
    assert recomputed


@pytest.mark.parametrize("seed", range(4000, 4004))
@pytest.mark.sampled(1)
def test_random_kernels_in_small_chunks(seed, monkeypatch):
    for name, value in {"CHUNK_ELEMENTS": 8, "FEWEST_CHUNKS": 2, "SHORTEST_RUN": 1}.items():
        monkeypatch.setattr(chunks, name, value)
    kernel = random_kernel(seed, floats=["f32", "bf16"], integers=[])
    program = npujax.parse(kernel.text)
    inputs = kernel.inputs(np.random.default_rng(seed), lambda *given: with_specials(*given, share=0.005))
    assert_same_results(program(*inputs), modelled(program, kernel.text, inputs))


@pytest.mark.parametrize("least", [0.5, 1e-40])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_slopes_follow_the_branch_that_a_subnormal_takes(transform, least, monkeypatch):
    monkeypatch.setattr(executable, "_WORTH_TWO_FORMS", 0)
    x = np.float32([[least, -least, 2, -3]] * 2)
    shape = x.shape[1:] if transform is jax.vmap else x.shape
    traced = npujax.trace(lambda x: jnp.where(x + x > 0, 3 * x, 5 * x), npujax.spec(*shape))
    program = npujax.parse(traced.to_mlir())
    assert_same_bits(transform(jax.grad(lambda x: program(x).sum()))(x), np.float32([[3, 5, 3, 5]] * 2))


@pytest.mark.parametrize("drop", [lambda y: y[1:], lambda y: jnp.where(jnp.arange(3) > 0, y, 0)])
def test_a_dropped_subnormal_leaves_the_slopes_finite(drop):
    program = npujax.parse(npujax.trace(lambda x: drop(jnp.log(x * 1e30)), npujax.spec(3)).to_mlir())
    slopes = jax.grad(lambda x: program(x).sum())(np.float32([1e-39, 2, 4]))
    np.testing.assert_allclose(slopes, [0, 0.5, 0.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "count", "transform"),
    [
        (np.dtype(np.float32), 40, lambda f: f),
        (BF16, 3, jax.jit),
        (np.dtype(np.float32), 3, jax.vmap),
        (BF16, 2000, lambda f: f),
    ],
)
@pytest.mark.sampled(1)
def test_subnormals_in_a_few_lanes_of_a_long_sum(dtype, count, transform, monkeypatch):
    spy = mock.Mock(wraps=accumulators.accumulate_lanes)
    monkeypatch.setattr(accumulators, "accumulate_lanes", spy)
    rng = np.random.default_rng(0)
    x = ordinary(rng, (3, 100_003), dtype)
    x[1] = 0
    x[1, [-1, *rng.choice(x.shape[1], count)]] = 1e-39
    x[2, 77] = np.nan
    text = npujax.trace(
        lambda x: x.astype("float32").sum(1), npujax.spec(*x.shape, dtype=dtype.name)
    ).to_mlir()
    program = npujax.parse(text)
    found = (
        transform(program)(np.stack([np.ones_like(x), x]))[1]
        if transform is jax.vmap
        else transform(program)(x)
    )
    assert_same_results(found, modelled(program, text, [x]))
    assert spy.called


def test_a_subnormal_that_is_only_compared_in_a_long_sum():
    x = np.zeros((2, 1 << 18), np.float32)
    x[1, 5] = 1e-40
    program = npujax.trace(lambda x: (x + x > 0).astype("float32").sum(1), npujax.spec(*x.shape))
    assert_same_bits(program(x), np.float32([0, 1]))
