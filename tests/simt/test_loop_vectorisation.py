"""The grid's vectorised loops and contiguous stores give what the plain ones do."""

import jax
import numpy as np
import pytest

import npujax
from tests.model.threads import Interpreter
from tests.simt.build import ints, run, simt_kernel


@pytest.mark.parametrize(
    ("statement", "is_independent"),
    [
        ("out[i % 3, k] = x[k] * i", True),  # threads collide, but only within an iteration
        ("if x[k] + i >= 9:\n        continue\n    out[k, i] = (i if k & 1 else 7)", True),
        ("out[i, k] = out[i, k - 1] + x[k]", False),
        ("out[0, (i + k) % 8] = i", False),
        ("out[i, k] = 1\n    out[i, k - 1] = 2", False),
        ("total += x[k]\n    out[i, k] = total", False),
        ("if x[k] == i:\n        break\n    out[i, k] = 1", False),
        ("out[i, k] = k + 0 * i\n    simt.atomic_exch(x[0], i)", False),
    ],
)
def test_only_independent_iterations_run_at_once(statement, is_independent):
    body = f"total = 0\nfor k in pl.range(1, 8, 1):\n    {statement}"
    arrays = {"x": np.arange(8), "out": np.zeros((8, 8), np.int64)}
    function = npujax.as_function(simt_kernel(body, 4, **arrays), 2)
    assert bool(function.bind((), arrays).analysis.independent) == is_independent
    got = np.asarray(function(**arrays)["out"])
    Interpreter(arrays).run(body, 2, 4)
    np.testing.assert_array_equal(got, arrays["out"])


def test_a_large_store_is_right_whether_or_not_its_addresses_are_contiguous():
    lanes = np.arange(8192, dtype=np.int32)
    rng = np.random.default_rng(0)
    places = np.stack(
        [
            lanes,
            lanes + 100,
            np.where(lanes % 3, lanes, -1),
            lanes - 5,
            lanes // 2,
            rng.integers(0, 8292, 8192),
        ]
    ).astype(np.int32)
    places[1, 77] = 5000  # before the lane whose contiguous address that is
    places[1, 7000] = 200  # after it
    kernel = simt_kernel("if place[i] >= 0:\n    out[place[i]] = i + 1", 1024, place=lanes, out=ints(8292))
    function = npujax.as_function(kernel, 8)
    expected = np.full((len(places), 8292), -9, np.int32)
    start = expected[0].copy()
    for row, place in zip(expected, places, strict=True):
        for lane in np.flatnonzero(place >= 0):
            row[place[lane]] = lane + 1
        np.testing.assert_array_equal(function(place, start)["out"], row)
    np.testing.assert_array_equal(jax.vmap(function, (0, None))(places, start)["out"], expected)


def test_order_seed_shuffles_the_threads_of_a_vectorised_loop():
    body = "for k in pl.range(3):\n    out[k] = i"
    winners = run(body, 32, 2, options={"order_seed": 1}, out=ints(3))["out"]
    assert winners.tolist() == [winners[0]] * 3 != [63] * 3
