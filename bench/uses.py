"""What other uses of a graph cost beside an ordinary call: `python -m bench.uses [NAME...]`."""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench.graph_cases import DTYPES, Case, cases, library
from bench.targets import print_measure, print_measure_titles
from bench.timing import finished, median_milliseconds, steady_milliseconds

FEW = 8  # special values in the first input


class Row(NamedTuple):
    """Times over that of an ordinary call."""

    nans: float
    subnormals: float
    first_nan: float  # this call compiles the exact path
    gradient: float  # with respect to every input, under `jax.jit`
    jit_gradient: float  # plain JAX's, over its own forward time


def _pulled_back(function):
    return jax.jit(lambda weights, *arrays: jax.vjp(function, *arrays)[1](weights))


def measure(case: Case, dtype: str) -> tuple[float, Row]:
    program, arrays = npujax.parse(case.mlir(dtype)), case.inputs(dtype)
    held = [jax.device_put(array.copy()) for array in arrays]
    calls, firsts = [finished(program, *held)], []
    weights = calls[0]()
    for special in (np.nan, 1e-39):
        first = arrays[0].copy()
        first.flat[np.random.default_rng(1).choice(first.size, FEW)] = special
        calls.append(finished(program, jax.device_put(first), *held[1:]))
        firsts += median_milliseconds(calls[-1], repeats=1)
        with np.errstate(invalid="ignore"):
            case.check(calls[-1](), case.typed(library(np, wide=True), dtype)(first, *arrays[1:]))
    plain = jax.jit(case.typed(library(jnp), dtype))
    calls += [finished(_pulled_back(each), weights, *held) for each in (program, plain)]
    for ours, expected in zip(calls[-2](), calls[-1](), strict=True):
        ours, expected = np.float32(ours), np.float32(expected)
        assert np.linalg.norm(ours - expected) <= 4 * float(jnp.finfo(dtype).eps) ** 0.7 * np.linalg.norm(
            expected
        )
    calls.append(finished(plain, *held))
    ordinary, *others, plain_gradient, plain_forward = steady_milliseconds(*calls)
    others.insert(2, firsts[0])
    return ordinary, Row(*(time / ordinary for time in others), plain_gradient / plain_forward)


def tiny_call() -> None:
    def function(x, y):
        return x * y + x

    x = jnp.arange(64, dtype=jnp.float32)
    program = npujax.trace(function, npujax.spec(64), npujax.spec(64))
    calls = finished(program, x, x), finished(jax.jit(function), x, x)
    np.testing.assert_array_equal(*(call() for call in calls))
    ours, plain = median_milliseconds(*calls, repeats=2001)
    print(f"a tiny call: {1000 * ours:.1f} us, {ours / plain:.1f} times jit's {1000 * plain:.1f}")


def main(*names: str) -> None:
    print(f"{'':<21}{'ms':>8}{''.join(f'{name:>14}' for name in Row._fields)}")
    rows = {}
    for case in cases(names=names):
        for dtype in DTYPES:
            time, row = measure(case, dtype)
            rows[f"{case.name} {dtype}"] = row
            print(f"{case.name:<12}{dtype:<9}{time:8.2f}{''.join(f'{r:14.1f}' for r in row)}", flush=True)
    print_measure_titles("graphs, over the plain run")
    print_measure("With a few NaNs", {name: row.nans for name, row in rows.items()}, 4)
    print_measure("With a few subnormal numbers", {name: row.subnormals for name, row in rows.items()}, 4)
    print_measure("A gradient", {name: row.gradient for name, row in rows.items()}, 6)
    print_measure(
        "Plain jit's gradient, over its own run", {name: row.jit_gradient for name, row in rows.items()}
    )
    tiny_call()


if __name__ == "__main__":
    main(*sys.argv[1:])
