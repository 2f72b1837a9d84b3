"""Runs every benchmark, each in a process of its own: `python -m bench`."""

import subprocess
import sys

BENCHMARKS = ("graphs", "kernels", "planning", "checker", "compare", "sweeps", "startup")

for name in BENCHMARKS:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"bench.{name}"], check=True)
