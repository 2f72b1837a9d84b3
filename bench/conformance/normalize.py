"""Compares rewrites with the compiler's: `python -m bench.conformance.normalize [COUNT [SEED]]`."""

import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

from npujax.diagnostics import Error
from npujax.fusion.normalize import normalized
from npujax.graph.mlir.reader import read_module
from tests import corpus
from tests.fusion import rewrite_cases
from tests.fusion.normal_forms import count_miss, miss
from tests.random_graphs import random_kernel


def report(title: str, checks: Mapping[str, Callable[[], str | None]]) -> None:
    """A check gives "" for a match, what differs for a miss, and None where there is nothing to compare."""
    outcomes = {}
    for name, check in checks.items():
        try:
            outcomes[name] = check()
        except Error as refusal:
            outcomes[name] = f"unreadable: {refusal.diagnostics[0].message}"
    compared = {name: outcome for name, outcome in outcomes.items() if outcome is not None}
    misses = {name: outcome for name, outcome in compared.items() if outcome}
    print(
        f"{title}: {len(compared) - len(misses)} of {len(compared)} ({len(checks) - len(compared)} left out)"
    )
    for name, outcome in misses.items():
        lines = [line for line in outcome.splitlines() if not line.startswith(("---", "+++", "@@", " "))]
        print(f"  {name}: {lines[0][:150]}")


def report_texts(title: str, texts: Mapping[str, str]) -> None:
    report(title, {name: partial(miss, text) for name, text in texts.items()})


def milliseconds(text: str) -> float:
    module, times = read_module(text, "bench.mlir"), []
    for _ in range(3):
        start = time.process_time()
        normalized(module)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main(count: int = 300, seed: int = 0) -> None:
    changed = {path.stem: partial(count_miss, path, case) for path, case in corpus.cases("ops").items()}
    report("ops/, op counts after normalize-ops alone", changed)
    for folder in corpus.FOLDERS:
        checks = {
            path.stem: partial(miss, path.read_text(encoding="utf-8"), case["entries"][0])
            for path, case in corpus.cases(folder).items()
        }
        report(f"{folder}/, op for op", checks)
    report_texts("each function and type", rewrite_cases.function_cases())
    report_texts("the same with a dynamic axis", rewrite_cases.function_cases(("?", 16)))
    report_texts("arith and math", rewrite_cases.arith_cases())
    report_texts("each cast", rewrite_cases.cast_cases())
    seeds = range(seed, seed + count)
    for dynamic, kind in enumerate(("static", "dynamic")):
        report_texts(
            f"random {kind} kernels", {f"seed {s}": random_kernel(s, dynamic=dynamic).text for s in seeds}
        )
        report_texts(f"random {kind} tangles", {f"seed {s}": rewrite_cases.tangle(s, dynamic) for s in seeds})
    typical = sorted(milliseconds(random_kernel(s).text) for s in range(21))[10]
    short, long = (milliseconds(rewrite_cases.chain(length)) for length in (200, 2000))
    print(f"median random kernel {typical:.1f} ms; 200 ops {short:.0f} ms; 2,000 ops {long:.0f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
