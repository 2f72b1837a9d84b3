"""Times `npujax.compare` on 100M mapped float32 elements against `numpy.isclose`, and measures its memory."""

import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import npujax
from bench.timing import median_milliseconds

ELEMENTS, PIECE = 100_000_000, 1_000_000


def mapped_pair(folder: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The device is off by up to 2 ULP everywhere, and quite wrong in one stretch."""
    rng = np.random.default_rng(0)
    with (folder / "output.bin").open("wb") as actual, (folder / "golden.bin").open("wb") as golden:
        for start in range(0, size, PIECE):
            values = rng.standard_normal(min(PIECE, size - start), np.float32)
            values.tofile(golden)
            values = (values.view(np.int32) + rng.integers(-2, 3, values.size, np.int32)).view(np.float32)
            values[: 4096 * (start == 0)] = 0
            values.tofile(actual)
    return np.memmap(folder / "output.bin", np.float32, "r"), np.memmap(
        folder / "golden.bin", np.float32, "r"
    )


def peak_mebibytes(call) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main(size: int = ELEMENTS) -> None:
    with tempfile.TemporaryDirectory() as folder:
        actual, golden = mapped_pair(Path(folder), size)
        calls = {"numpy.isclose": lambda: np.isclose(actual, golden).all()}
        for name in ("rounding", "mixed", "exact", "mere", "ulp", "tolerance"):
            calls[f"verdict, {name}"] = lambda name=name: npujax.compare(actual, golden, name).passed
        calls["verdict and explanation"] = lambda: str(npujax.compare(actual, golden))
        times = median_milliseconds(*calls.values(), repeats=3)
        print(f"{size:,} float32 elements\n{'':<26}{'ms':>8}{'of isclose':>12}{'peak MiB':>10}")
        for (name, call), taken in zip(calls.items(), times, strict=True):
            print(f"{name:<26}{taken:>8.0f}{taken / times[0]:>12.2f}{peak_mebibytes(call):>10.0f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
