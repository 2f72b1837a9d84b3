"""Which axes of a graph are independent, so that a large case can be explained from some of its rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.golden.explain.rows import row_axes
from npujax.graph.mlir.reader import read_module


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * 2, [[0, 0], [1, 1]]),
        (jax.nn.softmax, [[0, 0]]),
        (lambda x: x.cumsum(0), [[1, 1]]),
        (lambda x: (x.T * 2, x.sum(1)), [[0, 1, 0]]),
        (lambda x: jnp.concatenate([x[:, 3:], x[:, :3]], 1), [[0, 0]]),
        (lambda x: x + x.T, []),
        (lambda x: x @ x, []),
        (lambda x: x.reshape(-1) * 2, []),
        (lambda x: (x * 2, x.sum()), []),
    ],
)
def test_rows_run_along_an_axis_that_no_op_works_across(function, expected):
    """Each expected list has the axis of the rows in the argument, and then in each result."""
    graph = read_module(npujax.trace(function, np.ones((6, 6), np.float32)).to_mlir(), "f").entry
    outer = (*graph.args, *graph.results)
    found = row_axes(graph, {value: value.type.shape for value in outer})
    assert [[axes[value] for value in outer] for axes in found] == expected
