"""`as_function` under JAX's transforms, from a caller without 64-bit types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.simt import selection
from tests.simt.build import floats, ints, outer_kernel, refusal, simt_kernel
from tests.support import BF16, assert_same_bits

N = 16
X = np.random.default_rng(0).standard_normal(N, dtype=np.float32)
X[3] = 0
INDEX = np.random.default_rng(1).integers(0, 5, N, dtype=np.int32)
WEIGHTS = np.arange(1, N + 1, dtype=np.float32)


def function_of(body, **options):
    kernel = simt_kernel(body, 8, ub=(8, np.float32), x=X, index=INDEX, out=floats(N))
    function = npujax.as_function(kernel, 2, **options)
    return lambda x, index=INDEX: function(x, index, floats(N))["out"]


def _doubled_until_four(x):
    return (x * x + 1) * 2.0 ** np.maximum(np.ceil(np.log2(4 / (X * X + 1))), 0)


GRADIENTS = {
    "gather": ("out[i] = x[index[i]] * x[i]", lambda x: x[INDEX] * x),
    "branches": (
        "if x[i] > 0:\n    out[i] = simt.log(x[i])\n"
        "elif x[i] < 0:\n    out[i] = 1 / x[i]\nelse:\n    out[i] = x[i] * 3",
        lambda x: jnp.where(
            X > 0, jnp.log(jnp.where(X > 0, x, 1)), jnp.where(X < 0, 1 / jnp.where(X < 0, x, 1), 3 * x)
        ),
    ),
    "run-time for": (
        "y = x[i]\nfor k in pl.range(index[i]):\n    y = y * x[i]\nout[i] = y",
        lambda x: jnp.stack([x[i] ** int(INDEX[i] + 1) for i in range(N)]),
    ),
    "while": ("y = x[i] * x[i] + 1\nwhile y < 4:\n    y = y * 2\nout[i] = y", _doubled_until_four),
    "UB staging": (
        "ub[0, t] = x[i]\nfor k in pl.range(2):\n    simt.syncthreads()\n    out[i] += ub[0, 7 - t] * x[i]",
        lambda x: 2 * x.reshape(2, 8)[:, ::-1].ravel() * x,
    ),
    "atomic_add": (
        "simt.atomic_add(out[index[i]], x[i] * x[i])",
        lambda x: jnp.zeros(N).at[INDEX].add(x * x),
    ),
    "old values": ("out[i] = simt.atomic_add(x[0], x[i])", lambda x: x[0] + jnp.cumsum(x) - x),
    "colliding stores": ("out[i % 4] = x[i]", lambda x: jnp.zeros(N).at[:4].set(x[-4:])),
    "warp": ("out[i] = simt.warp_reduce_add(x[i])", lambda x: jnp.repeat(x.reshape(2, 8).sum(1), 8)),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.sampled(3)
def test_gradients_agree_with_plain_jax(name):
    body, plain = GRADIENTS[name]
    ours, theirs = (jax.value_and_grad(lambda x, f=f: f(x) @ WEIGHTS)(X) for f in (function_of(body), plain))
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-5)


@pytest.mark.exhaustive
def test_transforms_compose():
    body = """
        y = x[i]
        for k in pl.range(index[i]):
            y = y * 0.3 + x[k]
        simt.atomic_add(out[index[i]], y * y)
    """
    function = function_of(body)

    def plain(x, index):
        y = x
        for k in range(5):
            y = jnp.where(k < index, y * 0.3 + x[k], y)
        return jnp.zeros(N).at[index].add(y * y)

    xs, indices = np.stack([X, X * 1e-38, -X]), np.stack([INDEX, INDEX[::-1], INDEX // 2])
    eager = np.stack([function(*pair) for pair in zip(xs, indices, strict=True)])
    assert_same_bits(jax.jit(jax.vmap(function))(xs, indices), eager)
    for transform in (
        lambda f: jax.jvp(lambda x: f(x, INDEX), (X,), (WEIGHTS,))[1],
        lambda f: jax.jit(jax.vmap(jax.grad(lambda x, index: f(x, index) @ WEIGHTS)))(xs[::2], indices[::2]),
    ):
        np.testing.assert_allclose(transform(function), transform(plain), rtol=1e-5)
    assert not jax.config.jax_enable_x64


def test_gradients_pass_through_tiles_halves_and_scalars():
    body = """
        tile = pl.make_tile(pl.TileType([1, 16], pl.DT_BF16), addr=0)
        pl.load(tile, x, [0])
        pl.muls(tile, tile, scale)
        pl.store(x, tile, [0])
    """
    x = WEIGHTS.astype(BF16)
    function = npujax.as_function(outer_kernel(body, x=x, scale=np.float32(0)))
    slopes = jax.grad(lambda x, scale: function(x, scale)["x"].astype(np.float32).sum(), (0, 1))(x, 3.0)
    assert (slopes[0].tolist(), slopes[1]) == ([3.0] * N, WEIGHTS.sum())


def test_bitcast_has_no_gradient_and_says_so():
    function = function_of("out[i] = simt.bitcast(simt.bitcast(x[i], pl.DT_INT32), pl.DT_FP32)")
    found = refusal(jax.grad(lambda x: function(x).sum()), X)
    assert found.code == "unsupported"
    assert "bitcast" in found.message
    assert "simt.bitcast" in found.source


def test_a_loop_too_long_to_differentiate_is_a_fault():
    function = function_of("for k in pl.range(index[i] * 2):\n    out[i] += x[i]", max_gradient_steps=4)
    found = refusal(jax.grad(lambda x: function(x).sum()), X)
    assert (found.code, found.help) == ("limit", "raise the option max_gradient_steps")


def test_a_fault_under_jit_is_never_silent():
    function = function_of("out[i] = x[index[i]]")

    @jax.jit
    def discards_the_result(index):
        function(X, index)
        return 0

    assert discards_the_result(INDEX) == 0
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"out-of-bounds\]: x\[-1\]"):
        jax.block_until_ready(discards_the_result(ints(N) - 1))
        jax.effects_barrier()


def test_python_integers_pass_through_jit():
    kernel = simt_kernel("out[0] = a * 3 + c", a=np.uint32(0), c=np.int64(0), out=ints(1))
    assert jax.jit(npujax.as_function(kernel))(5, -2, ints(1))["out"] == 13


def test_a_tensor_that_jit_has_narrowed_is_refused():
    wide = np.zeros(2, np.int64)
    found = refusal(jax.jit(npujax.as_function(simt_kernel("x[0] = 1", x=wide))), wide)
    assert (found.code, "enable_x64" in found.help) == ("type", True)


def test_float64_mode_keeps_what_float32_rounds_away():
    result = function_of("out[i] = (x[i] + 1024) - 1024", mode="float64")(X)
    assert_same_bits(result, (X.astype(np.float64) + 1024) - 1024)


@pytest.mark.parametrize("least", [1, 2**16], ids=["planned", "on the grid"])
def test_a_dropped_subnormal_leaves_the_slopes_finite(least, monkeypatch):
    monkeypatch.setattr(selection, "LARGE", least)
    function = function_of("y = simt.log(x[i] * 1e30)\nif i > 0:\n    out[i] = y")
    x = np.float32([1e-39, *WEIGHTS[1:]])
    np.testing.assert_allclose(jax.grad(lambda x: function(x).sum())(x), [0, *(1 / x[1:])], rtol=1e-6)


def test_the_gradient_of_a_guarded_read_with_two_checked_indices():
    body = """
        row, column = (simt.thread_idx().y + 0) % 4, i * 9 + (simt.thread_idx().y + i)
        u = i * 0.25
        if column >= 0 and column < 8:
            u = u * 0.5 + a[row, column] * (u + 3)
        out[i] = u
    """
    a, slopes = np.ones((4, 9), np.float32), floats(4, 9)
    function, slopes[0, 0] = npujax.as_function(simt_kernel(body, 40, a=a, out=floats(40))), 3
    assert_same_bits(jax.grad(lambda a: function(a, floats(40))["out"].sum())(a), slopes)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("elements", [[-0.0, 1, 2, 3], [1e-39, 1, 2, 3], [0, -0.0, 1e-39, 0]])
@pytest.mark.sampled(2)
def test_an_array_that_jit_closes_over_keeps_its_bits(elements, as_array):
    x = np.float32(elements)
    function = npujax.as_function(simt_kernel("out[i] = x[i] * y[i]", 4, x=x, y=x, out=x))
    closed_over = as_array(x)
    assert_same_bits(jax.jit(lambda y: function(closed_over, y, y)["out"])(np.ones(4, np.float32)), x)
