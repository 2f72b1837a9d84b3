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
from bench.graph_cases import DTYPES, Case, cases, library, torch_library
from bench.memory import peak_megabytes
from bench.timing import finished, median_milliseconds


class Row(NamedTuple):
    """Milliseconds, but for the last."""

    npujax: float
    numpy: float
    jit: float
    numpy32: float
    jit32: float
    torch: float
    copy: float
    first: float
    memory: float  # at its peak, over that of inputs and outputs


def _jitted(case: Case, dtype: str, *, wide: bool) -> Callable[..., Any]:
    function = jax.jit(case.typed(library(jnp, wide=wide), dtype))

    def call(*arrays: Any) -> Any:
        with jax.enable_x64(wide):
            return function(*arrays)

    return call


def measure(case: Case, dtype: str, repeats: int) -> Row:
    arrays = case.inputs(dtype)
    held = [jax.device_put(array.copy()) for array in arrays]
    tensors = [torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype)) for array in arrays]
    text = case.mlir(dtype)
    (first,) = median_milliseconds(lambda: finished(npujax.parse(text), *held)(), repeats=1)
    calls = [
        finished(npujax.parse(text), *held),
        functools.partial(case.typed(library(np, wide=True), dtype), *arrays),
        finished(_jitted(case, dtype, wide=True), *held),
        functools.partial(case.typed(library(np), dtype), *arrays),
        finished(_jitted(case, dtype, wide=False), *held),
        functools.partial(case.typed(torch_library(torch), dtype), *tensors),
        finished(jax.jit(jnp.copy), held[0]),
    ]
    ours, expected, *_ = (call() for call in calls)
    case.check(ours, expected)
    given, made = sum(x.nbytes for x in arrays), ours.nbytes
    del ours, expected, _
    memory = (1e6 * peak_megabytes(calls[0]) + given) / (given + made)
    # Each runs on its own for a while: torch's and XLA's idle threads spin, and would slow the next.
    times = [median_milliseconds(call, repeats=repeats)[0] for call in calls]
    return Row(*times, first, memory)


def main(scale: str = "1", *names: str) -> None:
    print(f"{'ms':<21}{''.join(f'{name:>8}' for name in Row._fields)}  NumPy/ours  ours/jit")
    rows = []
    for case in cases(int(scale), names):
        for dtype in DTYPES:
            rows.append(row := measure(case, dtype, 21 if scale == "1" else 5))
            figures = "".join(f"{figure:8.3g}" if figure < 100 else f"{figure:8.0f}" for figure in row)
            ratios = f"{row.numpy / row.npujax:12.1f}{row.npujax / row.jit:10.1f}"
            print(f"{case.name:<12}{dtype:<9}{figures}{ratios}", flush=True)
    faster = statistics.geometric_mean(row.numpy / row.npujax for row in rows)
    slower = statistics.geometric_mean(row.npujax / row.jit for row in rows)
    print(f"geometric mean: {faster:.1f} times as fast as NumPy, {slower:.2f} times jit's time")


if __name__ == "__main__":
    main(*sys.argv[1:])
