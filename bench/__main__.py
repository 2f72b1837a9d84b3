"""Runs every benchmark, each in a process of its own: `python -m bench`."""

import subprocess
import sys

SCALED = ("graphs", "graphs 10", "kernels --group all", "kernels 10 --group all")
BENCHMARKS = (
    *SCALED,
    "functions",
    "uses",
    "planning",
    "checker",
    "cube",
    "first_launch",
    "compare",
    "verdicts",
    "sweeps",
    "startup",
)

for benchmark in BENCHMARKS:
    print(f"\n== {benchmark}", flush=True)
    subprocess.run([sys.executable, "-m", *f"bench.{benchmark}".split()], check=True)
