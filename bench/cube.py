"""Kernels of the Cube and of register functions, beside their peers: `python -m bench.cube [NAME ...]`.

Each size of each row runs in a process of its own, so that its peak memory is its own.
To add a row, write a function that returns a `Case`, and list it in `ROWS`.
"""

import multiprocessing
import resource
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench.timing import finished, median_milliseconds

EXAMPLES = Path(__file__).parents[1] / "examples"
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


class Figures(NamedTuple):
    """Times are in milliseconds."""

    first: float  # mostly compilation
    launch: float
    peer: float
    check: float
    peak_bytes: int


def example(name: str) -> dict[str, Any]:
    """Return the names that a file of examples/ defines."""
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def matmul(scale: int) -> Case:
    """A product of float16 matrices of 2048 x 2048, beside one in float32. The left one grows."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((2048 * scale, 2048), np.float32).astype(np.float16)
    b = rng.standard_normal((2048, 2048), np.float32).astype(np.float16)
    peer = finished(jnp.matmul, jnp.asarray(a, np.float32), jnp.asarray(b, np.float32))
    launch = example("tiled_matmul")["matmul"][None, 32]
    return Case(launch, (a, b, np.empty(a.shape, np.float32)), peer, tolerance=2e-3)


ROWS = {
    "matmul": Row(matmul, most_times=10),
}


def measure(name: str, scale: int) -> Figures:
    jax.config.update("jax_enable_compilation_cache", False)
    launch, arguments, peer, tolerance = ROWS[name].case(scale)
    expected = peer()
    start = time.perf_counter()
    launch(*arguments, check=False)
    first = 1000 * (time.perf_counter() - start)
    np.testing.assert_allclose(arguments[-1], expected, atol=tolerance, rtol=0)
    assert npujax.check(launch, *arguments) == []
    times = median_milliseconds(
        lambda: launch(*arguments, check=False),
        peer,
        lambda: npujax.check(launch, *arguments),
        repeats=5 if scale == 1 else 1,
    )
    return Figures(first, *times, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _misses(row: Row, small: Figures, large: Figures) -> list[str]:
    targets = {
        "speed": small.launch <= row.most_times * small.peer,
        "check": small.check <= MOST_CHECK_TIMES * small.launch,
        "memory": max(small.peak_bytes, large.peak_bytes) < MOST_BYTES,
        "growth": max(large.launch / small.launch, large.check / small.check) <= MOST_GROWTH,
    }
    return [name for name, is_met in targets.items() if not is_met]


def main(names: Sequence[str]) -> None:
    headings = ("first ms", "launch ms", "peer ms", "ratio", "check ms", "ratio", "peak MiB")
    print(f"{'kernel':<18}{'size':>4}" + "".join(f"{heading:>11}" for heading in headings))
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = (pool.submit(measure, name, scale).result() for scale in (1, 10))
        for scale, (first, launch, peer, check, peak) in ((1, small), (10, large)):
            shown = (first, launch, peer, launch / peer, check, check / launch, peak / 2**20)
            print(f"{name:<18}{scale:>3}x" + "".join(f"{figure:>11.1f}" for figure in shown))
        misses = _misses(ROWS[name], small, large)
        verdict = f"MISSED: {', '.join(misses)}" if misses else "targets met"
        growth = f"{large.launch / small.launch:.1f}-fold and the check {large.check / small.check:.1f}-fold"
        print(f"  the launch grows {growth}; {verdict}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
