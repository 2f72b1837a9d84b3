"""Checks the tests' NumPy model against the vendor's compiler, by compiling modules for the CPU.

    python -m bench.conformance.cpu_route [--random 200] [--max-elements 5000000]

It needs `mlir-translate-19` on the PATH, `libmlir_c_runner_utils` where the loader finds it (Debian's
mlir-19-tools and libmlir-19), and llvmlite.
"""

import argparse
import collections
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from tests.numerics import corpus_inputs
from tests.numerics.cpu_route import IS_INSTALLED, OutsideLimits, both_routes, distance
from tests.random_graphs import random_kernel

# The route rounds twice in rsqrt, and in the library functions of 16-bit floats.
CLOSE = 4


def compare(text, calls):
    """(verdict, detail) of one module, given its arguments by entry."""
    try:
        results = [both_routes(text, entry, arguments) for entry, arguments in calls.items()]
    except OutsideLimits as reason:
        return f"outside the route's limits: {reason}", None
    except (NotImplementedError, ValueError) as reason:
        return "not modelled", reason
    worst = max(distance(*pair) for ours, theirs in results for pair in zip(ours, theirs, strict=True))
    if worst <= CLOSE:
        return f"within {CLOSE} last places" if worst else "same bits", None
    return "differs", f"by {worst:.3g} last places"


def report(title, modules):
    counts = collections.Counter()
    for name, text, calls in modules:
        # A process each, since the compiled code frees nothing and may crash.
        with ProcessPoolExecutor(1) as pool:
            try:
                verdict, detail = pool.submit(compare, text, calls).result() if calls else ("too large", None)
            except BrokenProcessPool:
                verdict, detail = "outside the route's limits: its code crashes", None
        counts[verdict] += 1
        if detail:
            print(f"  {name}: {verdict}: {detail}", flush=True)
    print(f"{title}: {counts.total()}")
    for verdict, count in counts.most_common():
        print(f"  {count:4} {verdict}")


def corpus_modules(max_elements):
    for path, case in corpus_inputs.modules():
        text = path.read_text(encoding="utf-8")
        entries = case["entries"] if corpus_inputs.largest_tensor(text, case) <= max_elements else []
        yield path.stem, text, {entry: corpus_inputs.arguments(text, case, entry) for entry in entries}


def random_modules(count):
    for seed in range(count):
        kernel = random_kernel(seed, dynamic=seed % 4 == 0)
        yield f"seed {seed}", kernel.text, {"kernel": kernel.inputs(np.random.default_rng(seed))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", type=int, default=200)
    parser.add_argument("--max-elements", type=int, default=5_000_000)
    options = parser.parse_args()
    if not IS_INSTALLED:
        parser.error("mlir-translate-19 or llvmlite is absent")
    report("corpus modules", corpus_modules(options.max_elements))
    report("random kernels", random_modules(options.random))


if __name__ == "__main__":
    main()
