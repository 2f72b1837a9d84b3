"""Kernels of the Cube and of register functions, beside their peers: `python -m bench.cube [NAME ...]`.

Each size of each row runs in a process of its own, so that its peak memory is its own.
To add a row, write a function that returns a `Case`, and list it in `ROWS`.
"""

import importlib
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench import softmaxes
from bench.examples import example
from bench.timing import finished, steady_milliseconds

MOST_CHECK_TIMES = 20
MOST_BYTES = 4 * 2**30
MOST_GROWTH = 15  # at ten times the work, with room for noise


class Case(NamedTuple):
    launch: Any  # a kernel with its brackets
    arguments: Sequence[Any]  # the last is the output
    peer: Callable[[], Any]  # returns the same output, once that is ready
    tolerance: float


class Row(NamedTuple):
    case: Callable[[int], Case]  # takes the multiple of the work
    most_times: float  # the target for the launch's time over the peer's
    most_compile_times: float = math.inf  # and for its compilation over the tiled softmax's


class Figures(NamedTuple):
    """Times are in milliseconds."""

    compilation: float  # what the first launch takes beyond a later one
    launch: float
    peer: float
    check: float
    peak_bytes: int


def matmul(scale: int) -> Case:
    """A product of float16 matrices of 2048 x 2048, beside one in float32. The left one grows."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((2048 * scale, 2048), np.float32).astype(np.float16)
    b = rng.standard_normal((2048, 2048), np.float32).astype(np.float16)
    peer = finished(jnp.matmul, jnp.asarray(a, np.float32), jnp.asarray(b, np.float32))
    launch = example("tiled_matmul")["matmul"][None, 32]
    return Case(launch, (a, b, np.empty(a.shape, np.float32)), peer, tolerance=2e-3)


def attention(name: str, scale: int) -> Case:
    """Flash attention of 8 heads of 1024 x 128, beside the plain formula in float32. The heads grow."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 8 * scale, 1024, 128), np.float32).astype(np.float16)

    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = q.astype(np.float32) @ k.astype(np.float32).mT / np.sqrt(np.float32(128))
        return (jax.nn.softmax(scores) @ v.astype(np.float32)).astype(np.float16)

    peer = finished(jax.jit(plain), *map(jnp.asarray, (q, k, v)))
    return Case(example(name)[name][None, 32], (q, k, v, np.empty_like(q)), peer, tolerance=1e-3)


def softmax(scale: int) -> Case:
    """A softmax of 4096 x 1000 in registers, beside a launch of one in tiles. The rows grow."""
    x = 4 * np.random.default_rng(0).standard_normal((4096 * scale, softmaxes.WIDTH), np.float32)
    by_tiles = np.empty_like(x)

    def peer() -> np.ndarray:
        softmaxes.in_tiles[None, 32](x, by_tiles, check=False)
        return by_tiles

    return Case(softmaxes.in_registers[None, 32], (x, np.empty_like(x)), peer, tolerance=1e-6)


ROWS = {
    "matmul": Row(matmul, most_times=10),
    "attention": Row(partial(attention, "flash_attention"), most_times=15, most_compile_times=5),
    "pipelined": Row(partial(attention, "pipelined_attention"), most_times=15, most_compile_times=5),
    "vf_softmax": Row(softmax, most_times=3),
}


def _first_launch(launch: Any, arguments: Sequence[Any]) -> float:
    """Return the milliseconds of a launch that must compile, leaving out the start of JAX."""
    jax.config.update("jax_enable_compilation_cache", False)
    importlib.import_module("npujax.runtime.kernels.executables")
    jax.jit(lambda x: x + 1)(np.zeros(1)).block_until_ready()
    start = time.perf_counter()
    launch(*arguments, check=False)
    return 1000 * (time.perf_counter() - start)


def tiled_softmax_compilation() -> float:
    """Return the milliseconds of that example's first launch, whose run takes next to none."""
    names = example("tiled_softmax")
    x = np.zeros((names["ROWS"], names["WIDTH"]), np.float32)
    return _first_launch(names["softmax"][None, 2], (x, x.copy()))


def measure(name: str, scale: int) -> Figures:
    launch, arguments, peer, tolerance = ROWS[name].case(scale)
    first = _first_launch(launch, arguments)
    np.testing.assert_allclose(arguments[-1], peer(), atol=tolerance, rtol=0)
    assert npujax.check(launch, *arguments) == []
    times = steady_milliseconds(
        lambda: launch(*arguments, check=False),
        peer,
        lambda: npujax.check(launch, *arguments),
    )
    return Figures(first - times[0], *times, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _misses(row: Row, small: Figures, large: Figures, unit: float) -> list[str]:
    targets = {
        "speed": small.launch <= row.most_times * small.peer,
        "compilation": small.compilation <= row.most_compile_times * unit,
        "check": small.check <= MOST_CHECK_TIMES * small.launch,
        "memory": max(small.peak_bytes, large.peak_bytes) < MOST_BYTES,
        "growth": max(large.launch / small.launch, large.check / small.check) <= MOST_GROWTH,
    }
    return [name for name, is_met in targets.items() if not is_met]


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _line(name: str, scale: int, figures: Figures, unit: float) -> str:
    """Return a line of the table. `unit` is the time in which the tiled softmax compiles."""
    compilation, launch, peer, check, peak_bytes = figures
    shown = [compilation, compilation / unit]
    shown += [launch, peer, launch / peer]
    shown += [check, check / launch, peak_bytes / 2**20]
    return f"{name:<12}{scale:>3}x" + "".join(f"{figure:>11.1f}" for figure in shown)


def main(names: Sequence[str]) -> None:
    unit = statistics.median(_in_new_process(tiled_softmax_compilation) for _ in range(3))
    print(f"the tiled softmax example compiles in {unit:.0f} ms")
    headings = ("compile ms", "ratio", "launch ms", "peer ms", "ratio", "check ms", "ratio", "peak MiB")
    print(f"{'kernel':<12}{'size':>4}" + "".join(f"{heading:>11}" for heading in headings))
    for name in names:
        small, large = (_in_new_process(measure, name, scale) for scale in (1, 10))
        print(_line(name, 1, small, unit))
        print(_line(name, 10, large, unit))
        misses = _misses(ROWS[name], small, large, unit)
        verdict = f"MISSED: {', '.join(misses)}" if misses else "targets met"
        growth = f"{large.launch / small.launch:.1f}-fold and the check {large.check / small.check:.1f}-fold"
        print(f"  the launch grows {growth}; {verdict}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
