"""Gradients and `float64` mode, against the model in float64."""

import jax
import numpy as np
import pytest

import npujax
from tests.model.graph import evaluate
from tests.numerics.checks import as_list
from tests.numerics.kernels import layer_norm, softmax
from tests.random_graphs import random_kernel
from tests.support import FLOATS, ordinary

ROWS, COLUMNS = 3, 21
SHAPES = {layer_norm: [(ROWS, COLUMNS), (COLUMNS,), (COLUMNS,)], softmax: [(ROWS, COLUMNS)]}


def slope(text, inputs, directions, step=1e-6):
    """A central difference of the model."""
    ahead, behind = (
        evaluate(
            text, *(x.astype(float) + h * d for x, d in zip(inputs, directions, strict=True)), mode="float64"
        )[0]
        for h in (step, -step)
    )
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize(("write", "tile_sizes"), [(layer_norm, None), (softmax, (1, 8))])
def test_gradients_agree_with_finite_differences(write, tile_sizes):
    text, rng = write(ROWS, COLUMNS), np.random.default_rng(0)
    inputs, weights = [ordinary(rng, s, np.float32) for s in SHAPES[write]], rng.normal(size=(ROWS, COLUMNS))
    program = npujax.parse(text, tile_sizes=tile_sizes)
    gradients = jax.jit(jax.grad(lambda xs: (program(*xs) * weights).sum()))(inputs)
    for at, gradient in enumerate(gradients):
        want = np.zeros(gradient.shape)
        for index in np.ndindex(want.shape):
            directions = [np.zeros(x.shape) for x in inputs]
            directions[at][index] = 1
            want[index] = (slope(text, inputs, directions) * weights).sum()
        np.testing.assert_allclose(gradient, want, rtol=0, atol=2e-6 * np.abs(want).max())


@pytest.mark.parametrize("write", SHAPES)
def test_tangents_agree_with_finite_differences(write):
    text, rng = write(ROWS, COLUMNS), np.random.default_rng(0)
    inputs, directions = ([ordinary(rng, shape, np.float32) for shape in SHAPES[write]] for _ in range(2))
    _, tangent = jax.jvp(npujax.parse(text), inputs, directions)
    want = slope(text, inputs, [direction.astype(float) for direction in directions])
    np.testing.assert_allclose(tangent, want, rtol=0, atol=2e-6 * np.abs(want).max())


@pytest.mark.parametrize("element", FLOATS)
def test_float64_mode_gives_the_real_layer_norm(element):
    rng = np.random.default_rng(0)
    inputs = [ordinary(rng, shape, FLOATS[element]) for shape in ((5, 128), (128,), (128,))]
    x, gamma, beta = (array.astype(float) for array in inputs)
    epsilon = float(FLOATS[element].type(1e-5))
    want = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon) * gamma + beta
    got = np.asarray(npujax.parse(layer_norm(5, 128, element), mode="float64")(*inputs))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-13, strict=True)


@pytest.mark.parametrize("seed", range(4000, 4006))
def test_float64_mode_matches_the_model_on_random_kernels(seed):
    kernel = random_kernel(seed)
    inputs = kernel.inputs(np.random.default_rng(seed))
    got = as_list(npujax.parse(kernel.text, mode="float64")(*inputs))
    for actual, want in zip(got, evaluate(kernel.text, *inputs, mode="float64"), strict=True):
        np.testing.assert_allclose(actual, want, rtol=1e-10, atol=1e-12, strict=True)
