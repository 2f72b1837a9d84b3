"""The default verdict on 20M elements, beside `mixed`: `python -m bench.verdicts`.

Each measurement has a new process, so that its peak of resident memory is its own. Imports are left out of
the times, and compilation is not.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import npujax

SHAPE = (625, 32000)
MOST_TIMES = 3
MOST_MEBIBYTES = 1536
REPEATS = 3
WAYS = ("bare arrays", "a loaded golden", "a golden's folder", "program and inputs")


def softmax(dtype: str) -> npujax.Program:
    def function(x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x.astype("float32")).astype(dtype)

    return npujax.trace(function, npujax.spec(*SHAPE, dtype=dtype))


def prepare(folder: Path, dtype: str) -> None:
    """Write a golden, and the output of a device that works in float64."""
    (x,) = npujax.save_golden(folder / "golden", softmax(dtype), force=True).inputs
    powers = np.exp(x.astype(np.float64))
    np.save(folder / "output.npy", (powers / powers.sum(1, keepdims=True)).astype(dtype))


def peak_mebibytes() -> float:
    """`getrusage` would count the memory of the process that started this one."""
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in each)
    return int(line.split()[1]) / 1024


def measure(folder: Path, dtype: str, way: str, standard: str | None) -> tuple[float, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    compare = npujax.compare
    actual = np.load(folder / "output.npy")
    if way == "bare arrays":
        given = {"golden": np.load(folder / "golden/golden_0.npy")}
    elif way == "a loaded golden":
        given = {"golden": npujax.load_golden(folder / "golden")}
    elif way == "a golden's folder":
        given = {"golden": folder / "golden"}
    else:
        given = {"program": softmax(dtype), "inputs": [np.load(folder / "golden/input_0.npy")]}
    start = time.perf_counter()
    assert compare(actual, standard=standard, **given).passed
    return time.perf_counter() - start, peak_mebibytes()


def main() -> None:
    print(f"{'softmax of 20M elements':<32}{'mixed s':>9}{'default s':>11}{'ratio':>7}{'peak MiB':>10}")
    is_met = True
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for dtype in ("float16", "float32"):
            pool.submit(prepare, Path(name), dtype).result()
            for way in WAYS:
                runs: dict[str | None, list[tuple[float, float]]] = {"mixed": [], None: []}
                for standard in ("mixed", None) * REPEATS:  # in turns, so that a busy spell slows both
                    runs[standard].append(pool.submit(measure, Path(name), dtype, way, standard).result())
                mixed = statistics.median(seconds for seconds, _ in runs["mixed"])
                default = statistics.median(seconds for seconds, _ in runs[None])
                peak = max(mebibytes for _, mebibytes in runs[None])
                is_met &= default <= MOST_TIMES * mixed and peak < MOST_MEBIBYTES
                title = f"{dtype}, {way}"
                print(
                    f"{title:<32}{mixed:>9.2f}{default:>11.2f}{default / mixed:>7.2f}{peak:>10.0f}",
                    flush=True,
                )
    print(f"the targets of {MOST_TIMES} times and {MOST_MEBIBYTES} MiB are {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main()
