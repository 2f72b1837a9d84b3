"""With `jax_debug_nans`, a NaN in a result raises, and one that npujax uses inside does not."""

import jax
import numpy as np
import pytest

import npujax
from tests.simt.build import TILE, floats, outer_kernel

BODY = """
    a, c = tile(0, F32, [2, 8], [1, 8]), tile(1, F32, [2, 8], [1, 8])
    pl.load(a, x, [0]); pl.load(c, y, [0]); pl.system.bar_all()
    pl.mul(a, a, c); pl.system.bar_all(); pl.store(out, a, [0])
"""
X, Y = np.full(8, 1e-20, np.float32), np.full(8, 1e-15, np.float32)


def product(kind):
    if kind == "graph":
        return npujax.trace(lambda x, y: x * y, *[npujax.spec(8, dtype="float32")] * 2)
    function = npujax.as_function(outer_kernel(BODY, TILE, x=X, y=Y, out=X))
    return lambda x, y: function(x, y, floats(8))["out"]


@pytest.mark.parametrize("kind", ["graph", "kernel"])
def test_only_results_count(kind):
    multiply = product(kind)
    with jax.debug_nans(True):
        np.testing.assert_array_equal(multiply(X, Y), X * Y)
        np.testing.assert_array_equal(jax.jit(multiply)(X, Y), X * Y)
        np.testing.assert_array_equal(jax.vmap(multiply)(X[None], Y[None]), [X * Y])
        np.testing.assert_array_equal(jax.grad(lambda x: multiply(x, Y).sum())(X), Y)
        with pytest.raises(FloatingPointError):
            multiply(X * np.inf, Y * 0)


def test_a_launch_with_a_tiny_result():
    out = floats(8)
    with jax.debug_nans(True):
        outer_kernel(BODY, TILE, x=X, y=Y, out=out)(X, Y, out)
    np.testing.assert_array_equal(out, X * Y)
