"""Traced functions with a dynamic batch give the bits of the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from tests.model.graph import evaluate
from tests.numerics import kernels
from tests.support import assert_same_bits, ordinary

COLUMNS = 200


def layer_norm(x, gamma, beta):
    centred = x - jnp.mean(x, axis=-1, keepdims=True)
    variance = jnp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / jnp.sqrt(variance + 1e-5) * gamma + beta


def softmax(x):
    return jax.nn.softmax(x, axis=-1)


def gelu(x):
    return x * 0.5 * (jax.lax.erf(x * 2**-0.5) + 1)


def gelu_kernel(rows, columns):
    k = kernels.Rows(rows, columns, "f32")
    k.apply(
        "mul", k.apply("mul", "%a", 0.5), k.apply("add", k.apply("erf", k.apply("mul", "%a", 2**-0.5)), 1)
    )
    return k.text([k.matrix])


@pytest.mark.parametrize(
    ("function", "write", "vectors"),
    [(layer_norm, kernels.layer_norm, 2), (softmax, kernels.softmax, 0), (gelu, gelu_kernel, 0)],
)
def test_a_traced_function_matches_the_same_ops_written_by_hand(function, write, vectors):
    specs = [npujax.spec("N", COLUMNS, dtype="float32"), *[npujax.spec(COLUMNS, dtype="float32")] * vectors]
    program, rng = npujax.trace(function, *specs), np.random.default_rng(0)
    for rows in (1, 301):
        inputs = [ordinary(rng, shape, np.float32) for shape in [(rows, COLUMNS), *[(COLUMNS,)] * vectors]]
        (kernel,) = program.plan(*inputs).to_dict()["kernels"]
        assert not any(reduction["tiles"] for reduction in kernel["reductions"])  # a row fits in a tile
        assert_same_bits(program(*inputs), evaluate(write(rows, COLUMNS), *inputs)[0])
        assert_same_bits(program(*inputs), evaluate(program.to_mlir(), *inputs)[0])
