"""Fuzzes each parser: `python -m bench.conformance.fuzz [mlir py csv json] [--count N] [--first SEED]`."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.release.fuzzing import PARSERS, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=list(PARSERS))
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    asked, failed = parser.parse_args(), False
    for suffix in asked.parsers:
        seeds = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(asked.first, asked.first + asked.count):
                seeds[found := outcome(suffix, seed, Path(folder))].append(seed)
                if found not in ("result", "refusal") and len(seeds[found]) == 1:
                    print(f"{suffix}, seed {seed}: {found}", flush=True)
        results, refusals = (len(seeds.pop(kind, ())) for kind in ("result", "refusal"))
        print(f"{suffix}: {results} results, {refusals} refusals, {sum(map(len, seeds.values()))} failures")
        failed |= bool(seeds)
    sys.exit(failed)


if __name__ == "__main__":
    main()
