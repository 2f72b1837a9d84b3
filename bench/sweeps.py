"""1,000 small shapes of an RMS norm: a sweep against `jax.jit` for each shape, and memory as sweeps grow.

    python -m bench.sweeps [--shapes 1000] [--no-memory]

Each figure is a whole process, start-up included. The sweep also plans, checks and judges each case against
float64; plain JAX and NumPy only compute it.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

KERNEL = Path(__file__).parents[1] / "examples" / "rms_norm.mlir"

_PLAIN = """
import sys, numpy as np
xp, wrap = np, lambda f: f
if sys.argv[1] == "jax":
    import jax
    xp, wrap = jax.numpy, jax.jit
norm = wrap(lambda x, gamma: x / xp.sqrt(xp.mean(x * x, 1, keepdims=True) + np.float32(1e-6)) * gamma)
rng = np.random.default_rng(0)
for shape in {shapes}:
    np.asarray(norm(rng.random(shape, np.float32), rng.random(shape[1], np.float32)))
"""

# The sweep's workers are its children, so their time and memory count in its own.
_SWEEP = [sys.executable, "-m", "npujax", "sweep", str(KERNEL)]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak of the largest process


def cost_of(command: list[str], cache: Path | None = None) -> Cost:
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {}
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)[:200]}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def small_shapes(count: int) -> list[tuple[int, int]]:
    return random.Random(0).sample([(rows, n) for rows in range(1, 65) for n in range(1, 513)], count)


def sweep_cost(folder: Path, count: int, name: str) -> Cost:
    lines = (f'"[{rows}, {n}], [{n}]",fp32' for rows, n in small_shapes(count))
    (table := folder / "cases.csv").write_text("\n".join(["input_shape,input_dtype", *lines]))
    return cost_of([*_SWEEP, str(table), "--out", str(folder / name)], folder / "cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--no-memory", action="store_true")
    given = parser.parse_args()
    plain = [sys.executable, "-c", _PLAIN.format(shapes=small_shapes(given.shapes))]
    with tempfile.TemporaryDirectory() as name:
        costs = {
            f"sweep, {cache} cache": sweep_cost(Path(name), given.shapes, cache) for cache in ("cold", "warm")
        }
        costs |= {"NumPy": cost_of([*plain, "numpy"]), "jax.jit for each shape": cost_of([*plain, "jax"])}
        base = costs["jax.jit for each shape"]
        for title, cost in costs.items():
            wall, cpu = base.seconds / cost.seconds, base.cpu_seconds / cost.cpu_seconds
            print(
                f"{title:<24}{cost.seconds:7.1f} s ({wall:.1f}x) {cost.cpu_seconds:7.1f} CPU s ({cpu:.1f}x)",
                flush=True,
            )
        if not given.no_memory:
            small, large = costs["sweep, warm cache"], sweep_cost(Path(name), 10 * given.shapes, "large")
            print(
                f"peak memory: {small.megabytes:.0f} MB, and {large.megabytes:.0f} MB for ten times the cases"
            )


if __name__ == "__main__":
    main()
