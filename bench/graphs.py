"""Graphs beside NumPy, plain `jax.jit`, torch and a copy: `python -m bench.graphs [SCALE] [NAME...]`.

npujax is exact and has its checks on. NumPy and jit take exp through float64, as npujax does; their
float32 times stand beside. Each side starts from arrays that it already holds.
"""

import functools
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
from bench.targets import print_measure, print_measure_titles
from bench.timing import finished, median_milliseconds, steady_milliseconds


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


def measure(case: Case, dtype: str) -> Row:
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
    return Row(*steady_milliseconds(*calls), first, memory)


def main(scale: str = "1", *names: str) -> None:
    print(f"{'ms':<21}{''.join(f'{name:>8}' for name in Row._fields)}  ours/NumPy  ours/jit")
    rows = {}
    for case in cases(int(scale), names):
        for dtype in DTYPES:
            row = measure(case, dtype)
            rows[f"{case.name} {dtype}"] = row
            figures = "".join(f"{figure:8.3g}" if figure < 100 else f"{figure:8.0f}" for figure in row)
            ratios = f"{row.npujax / row.numpy:12.2f}{row.npujax / row.jit:10.2f}"
            print(f"{case.name:<12}{dtype:<9}{figures}{ratios}", flush=True)
    print_measure_titles(f"graphs, {scale}x")
    print_measure(
        "Over plain jit's time", {name: row.npujax / row.jit for name, row in rows.items()}, 2, 1.25
    )
    print_measure("Over NumPy's time", {name: row.npujax / row.numpy for name, row in rows.items()}, 1)
    if scale != "1":  # smaller arrays may reuse memory unseen
        print_measure(
            "Peak memory over inputs and outputs", {name: row.memory for name, row in rows.items()}, 2
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
