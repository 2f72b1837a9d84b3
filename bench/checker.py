"""The cost of `npujax.check` beside an unchecked launch: `python -m bench.checker`.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import npujax
from bench.kernels.tuning import CASES
from bench.timing import median_milliseconds

MOST_TIMES, MOST_BYTES, MOST_GROWTH = 20, 2 * 2**30, 15


def measure(name: str, scale: int) -> tuple[float, float, int]:
    """Milliseconds unchecked and checked, and the process's peak bytes."""
    case = CASES[name](np.random.default_rng(0), scale)
    variant = case.variants[0]
    launch = variant.kernel[None, variant.blocks]
    arguments = list(case.arguments.values())
    launch(*arguments)
    assert np.array_equal(case.arguments["out"], case.script(*arguments)["out"])
    assert npujax.check(launch, *arguments) == []
    times = median_milliseconds(
        lambda: launch(*arguments),
        lambda: npujax.check(launch, *arguments),
        repeats=7 if scale == 1 else 3,
    )
    return times[0], times[1], 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    print(f"{'kernel':<12}{'size':>5}{'launch ms':>11}{'check ms':>10}{'ratio':>7}{'peak MiB':>10}")
    context = multiprocessing.get_context("spawn")
    for name in ("gather", "tiled_add"):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            small, large = (pool.submit(measure, name, scale).result() for scale in (1, 10))
        for scale, (plain, checked, peak) in ((1, small), (10, large)):
            print(
                f"{name:<12}{scale:>4}x{plain:>11.1f}{checked:>10.1f}{checked / plain:>7.1f}"
                f"{peak / 2**20:>10.0f}"
            )
        growth = (large[1] / small[1], large[2] / small[2])
        is_met = small[1] <= MOST_TIMES * small[0] and small[2] < MOST_BYTES and max(growth) <= MOST_GROWTH
        print(
            f"  time grows {growth[0]:.1f}-fold and memory {growth[1]:.1f}-fold; "
            f"targets {'met' if is_met else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
