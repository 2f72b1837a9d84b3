"""What the default check adds to the first launch of each example: `python -m bench.first_launch [REPEATS]`.

Each measurement has a new process and no cache of compilations. Importing and starting JAX are left out.
"""

import copy
import importlib
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from bench.examples import EXAMPLES, example
from npujax.runtime.kernels.jit import launching_with
from npujax.runtime.kernels.launch import Launch

MOST_TIMES = 2


def measure(path: Path, check: bool | None) -> tuple[float, float]:
    """Return the milliseconds that the example's launches take the first time, and the second."""
    jax.config.update("jax_enable_compilation_cache", False)
    importlib.import_module("npujax.runtime.kernels.executables")
    jax.jit(lambda x: x + 1)(np.zeros(1)).block_until_ready()
    launch = Launch.__call__
    taken = [0.0, 0.0]

    def twice(self: Launch, *arguments: object) -> None:
        for number, given in enumerate((arguments, copy.deepcopy(arguments))):
            start = time.perf_counter()
            launch(self, *given)
            taken[number] += 1000 * (time.perf_counter() - start)

    with launching_with(check=check), mock.patch.object(Launch, "__call__", twice):
        example(path.stem, "__main__")  # it compares its results with NumPy's
    return taken[0], taken[1]


def main(repeats: int) -> None:
    print(f"{'example':<20}{'unchecked ms':>13}{'checked ms':>12}{'ratio':>7}{'second ms':>11}")
    paths = [path for path in sorted(EXAMPLES.glob("*.py")) if "[None, " in path.read_text()]  # it launches
    ratios = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for path in paths:
            times: dict[bool | None, list[tuple[float, float]]] = {False: [], None: []}
            for check in (False, None) * repeats:  # in turns, so that a busy spell slows both
                times[check].append(pool.submit(measure, path, check).result())
            unchecked = statistics.median(first for first, _ in times[False])
            checked = statistics.median(first for first, _ in times[None])
            second = statistics.median(second for _, second in times[None])
            ratios.append(checked / unchecked)
            print(
                f"{path.stem:<20}{unchecked:>13.0f}{checked:>12.0f}{ratios[-1]:>7.2f}{second:>11.1f}",
                flush=True,
            )
    verdict = "met" if max(ratios) <= MOST_TIMES else "MISSED"
    print(f"the largest ratio is {max(ratios):.2f}; the target of {MOST_TIMES} is {verdict}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
