"""Sweeps of many small shapes, against a compilation for each shape, and memory as sweeps grow.

    python -m bench.sweeps [--only graph] [--shapes 1000] [--no-memory]
    python -m bench.sweeps [--only kernel] [--kernel-shapes 200] [--sample 8]

Each way runs in a new process, and is timed from when its libraries are loaded. The sweep also plans, checks
and judges each case against float64; plain JAX and NumPy only compute it. The command is timed whole.

The graph is an RMS norm. The kernel is a DYNAMIC tile quantiser, in a sweep and in plain launches. Its peer
is npujax with no shared code, which is timed on the first `--sample` shapes and scaled up to all.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

KERNEL = Path(__file__).parents[1] / "examples" / "rms_norm.mlir"
KERNEL_WAYS = ["kernel sweep", "kernel launches"]
UNSHARED = ", unshared"
LEAST_TIMES = 30  # as fast as a compilation for each shape, for the kernel's sweep


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def small_shapes(count: int) -> list[tuple[int, int]]:
    return random.Random(0).sample([(rows, n) for rows in range(1, 65) for n in range(1, 513)], count)


def measure(way: str, count: int) -> None:
    import jax
    import numpy as np

    from npujax import load, sweep

    def norm(xp, x, gamma):
        return x / xp.sqrt(xp.mean(x * x, 1, keepdims=True) + np.float32(1e-6)) * gamma

    shapes, rng = small_shapes(count), np.random.default_rng(0)
    plain = jax.jit(partial(norm, jax.numpy)) if way == "jax" else partial(norm, np)
    jax.devices()
    wall, cpu = time.perf_counter(), time.process_time()
    if way == "sweep":
        assert sweep(load(KERNEL), shapes).counts["pass"] == count
    else:
        for shape in shapes:
            np.asarray(plain(rng.random(shape, np.float32), rng.random(shape[1], np.float32)))
    print(time.perf_counter() - wall, time.process_time() - cpu)


def measure_kernel(way: str, count: int) -> None:
    import jax
    import numpy as np

    from bench.dynamic_quantiser import quantiser
    from npujax import as_function, sweep

    # Imported now, so that the time is that of the work.
    from npujax.runtime.kernels import executables, shared_code, templates, trace  # noqa: F401

    if way.endswith(UNSHARED):
        mock.patch.object(templates, "instances", return_value=()).start()
    draw = random.Random(0)
    shapes = [(draw.randint(1, 128), draw.randint(1, 512)) for _ in range(count)]
    rng = np.random.default_rng(0)
    jax.devices()
    wall = time.perf_counter()
    cpu = time.process_time()
    if way.startswith("kernel sweep"):
        assert sweep(as_function(quantiser, 4), shapes).counts["pass"] == count
    else:
        for shape in shapes:
            x = rng.standard_normal(shape, np.float32)
            codes = np.empty(shape, np.int8)
            quantiser[None, 4](x, codes, np.empty((len(x), 1), np.float32))
            np.testing.assert_array_equal(codes, np.rint(x * (127 / np.abs(x).max(1, keepdims=True))))
    print(time.perf_counter() - wall, time.process_time() - cpu)


def environment(cache: Path | None) -> dict[str, str]:
    own = {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return {name: value for name, value in os.environ.items() if name not in own} | (own if cache else {})


def cost_of(way: str, count: int, cache: Path | None = None) -> Cost:
    command = [sys.executable, "-m", "bench.sweeps", "--shapes", str(count), "--way", way]
    return Cost(*map(float, subprocess.check_output(command, env=environment(cache)).split()))


def command_cost(folder: Path, count: int, name: str) -> tuple[Cost, float]:
    """With the peak megabytes of the largest process. Workers are children, so they count."""
    lines = (f'"[{rows}, {n}], [{n}]",fp32' for rows, n in small_shapes(count))
    (table := folder / "cases.csv").write_text("\n".join(["input_shape,input_dtype", *lines]))
    command = [sys.executable, "-m", "npujax", "sweep", KERNEL, table, "--out", folder / name]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment(folder / f"{name}-cache"), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the sweep failed")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime), usage.ru_maxrss / 1024


def report_graph(count: int, with_memory: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        costs = {
            f"sweep, {state} cache": cost_of("sweep", count, folder / "cache") for state in ("cold", "warm")
        }
        costs["the command, cold"], megabytes = command_cost(folder, count, "small")
        costs |= {"NumPy": cost_of("numpy", count), "jax.jit for each shape": (base := cost_of("jax", count))}
        for title, (wall, cpu) in costs.items():
            ratios = f"{base.seconds / wall:.1f}x, and {base.cpu_seconds / cpu:.1f}x in CPU time"
            print(f"{title:<24}{wall:7.2f} s {cpu:7.2f} CPU s  {ratios}", flush=True)
        if with_memory:
            more = command_cost(folder, 10 * count, "large")[1]
            print(
                f"peak memory of the command: {megabytes:.0f} MB, and {more:.0f} MB for ten times the cases"
            )


def report_kernel(count: int, sample: int) -> None:
    for way in KERNEL_WAYS:
        shared = cost_of(way, count)
        each = Cost(*(seconds * count / sample for seconds in cost_of(way + UNSHARED, sample)))
        ratio = each.seconds / shared.seconds
        print(
            f"{way + UNSHARED:<26}{each.seconds:7.0f} s {each.cpu_seconds:7.0f} CPU s  from {sample} shapes"
        )
        ratios = f"{ratio:.1f}x, and {each.cpu_seconds / shared.cpu_seconds:.1f}x in CPU time"
        print(f"{way:<26}{shared.seconds:7.1f} s {shared.cpu_seconds:7.1f} CPU s  {ratios}", flush=True)
        if way == "kernel sweep":
            print(f"the target of {LEAST_TIMES}x is {'met' if ratio >= LEAST_TIMES else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["graph", "kernel"])
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--kernel-shapes", type=int, default=200)
    parser.add_argument("--sample", type=int, default=8)
    parser.add_argument("--no-memory", action="store_true")
    ways = ["sweep", "jax", "numpy", *KERNEL_WAYS, *(way + UNSHARED for way in KERNEL_WAYS)]
    parser.add_argument("--way", choices=ways, help="time just this, in this process")
    given = parser.parse_args()
    if given.way:
        run = measure_kernel if given.way.startswith("kernel") else measure
        run(given.way, given.shapes)
        return
    if given.only != "kernel":
        report_graph(given.shapes, with_memory=not given.no_memory)
    if given.only != "graph":
        report_kernel(given.kernel_shapes, given.sample)


if __name__ == "__main__":
    main()
