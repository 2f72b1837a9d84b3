"""Graphs beside NumPy, plain `jax.jit`, torch and a copy: `python -m bench.graphs [SCALE] [NAME...]`.

npujax is exact and has its checks on. NumPy and jit take exp through float64, as npujax does; their
float32 times stand beside. Each side starts from arrays that it already holds.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import npujax
from bench.graph_cases import Case, cases, library, torch_library
from bench.timing import median_milliseconds

DTYPES = ("float32", "bfloat16")


class Row(NamedTuple):
    """Milliseconds."""

    npujax: float
    numpy: float
    jit: float
    numpy32: float
    jit32: float
    torch: float
    copy: float
    first: float


def program_of(case: Case, dtype: str) -> npujax.Program:
    specs = (npujax.spec(*shape, dtype=dtype) for shape in case.shapes)
    return npujax.trace(case.typed(library(jnp), dtype), *specs)


def inputs_of(case: Case, dtype: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in case.shapes]


def finished(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arrays))


def _jitted(case: Case, dtype: str, *, wide: bool) -> Callable[..., Any]:
    function = jax.jit(case.typed(library(jnp, wide=wide), dtype))

    def call(*arrays: Any) -> Any:
        with jax.enable_x64(wide):
            return function(*arrays)

    return call


def measure(case: Case, dtype: str, repeats: int) -> Row:
    arrays = inputs_of(case, dtype)
    held = [jax.device_put(array.copy()) for array in arrays]
    tensors = [torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype)) for array in arrays]
    (first,) = median_milliseconds(lambda: finished(program_of(case, dtype), *held)(), repeats=1)
    calls = [
        finished(program_of(case, dtype), *held),
        functools.partial(case.typed(library(np, wide=True), dtype), *arrays),
        finished(_jitted(case, dtype, wide=True), *held),
        functools.partial(case.typed(library(np), dtype), *arrays),
        finished(_jitted(case, dtype, wide=False), *held),
        functools.partial(case.typed(torch_library(torch), dtype), *tensors),
        finished(jnp.copy, held[0]),
    ]
    ours, expected, *_ = (call() for call in calls)
    # Sums differ from NumPy's in their order; the tests hold them to the bit.
    tolerance = (
        0 if case.function.__name__ in ("chain", "transpose") else 2e-5 if dtype == "float32" else 2**-7
    )
    np.testing.assert_allclose(np.float32(ours), np.float32(expected), rtol=tolerance, atol=tolerance)
    # Each runs on its own for a while: torch's and XLA's idle threads spin, and would slow the next.
    return Row(*(median_milliseconds(call, repeats=repeats)[0] for call in calls), first)


def main(scale: str = "1", *names: str) -> None:
    print(f"{'ms':<21}{''.join(f'{name:>8}' for name in Row._fields)}  NumPy/ours  ours/jit")
    rows = []
    for case in cases(int(scale)):
        for dtype in DTYPES if not names or case.function.__name__ in names else ():
            rows.append(row := measure(case, dtype, 21 if scale == "1" else 5))
            times = "".join(f"{time:8.1f}" for time in row)
            ratios = f"{row.numpy / row.npujax:12.1f}{row.npujax / row.jit:10.1f}"
            print(f"{case.function.__name__:<12}{dtype:<9}{times}{ratios}", flush=True)
    faster = statistics.geometric_mean(row.numpy / row.npujax for row in rows)
    slower = statistics.geometric_mean(row.npujax / row.jit for row in rows)
    print(f"geometric mean: {faster:.1f} times as fast as NumPy, {slower:.1f} times jit's time")


if __name__ == "__main__":
    main(*sys.argv[1:])
