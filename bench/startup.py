"""`npujax golden` with a warm cache, beside `python -c "import jax"`. The target is a ratio of 2 at most."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
KERNELS = {
    "softmax.mlir": ("--shape", "8x64"),
    "histogram.py:histogram": ("--block-dim", "8"),
}


def cpu_seconds(words, folder, repeats):
    """The least of some runs after one that warms the caches, Python's bytecode among them."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
    variables["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/jax"
    totals = []
    for _ in range(1 + repeats):
        subprocess.run([sys.executable, *words], env=variables, stdout=subprocess.DEVNULL, check=True)
        totals.append(os.times().children_user + os.times().children_system)
    return min(later - earlier for earlier, later in itertools.pairwise(totals))


def main(repeats=3):
    with tempfile.TemporaryDirectory() as folder:
        floor = cpu_seconds(["-c", "import jax"], folder, repeats)
        print(f"{'import jax':24}{floor:6.2f} CPU s")
        for kernel, flags in KERNELS.items():
            words = ["-m", "npujax", "golden", EXAMPLES / kernel, *flags, "--out", f"{folder}/g", "--force"]
            taken = cpu_seconds(words, folder, repeats)
            print(f"{kernel:24}{taken:6.2f} CPU s, ratio {taken / floor:.2f}")


if __name__ == "__main__":
    main()
