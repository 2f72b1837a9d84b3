"""Compares the engines on a range of seeds. It prints a line for each, and the source of any that differs."""

import argparse
import sys
import time
import traceback

from tests.simt.random_kernels.cases import FEATURES, random_case
from tests.simt.random_kernels.comparison import compare, first_difference, left_to_grid
from tests.simt.random_kernels.plants import PLANTS


def report(seeds, *features):
    """Print the comparison of each seed, and return the seeds that differ or crash."""
    failed = []
    taken = 0
    for seed in seeds:
        started = time.process_time()
        try:
            comparison = compare(seed, *features)
        except Exception:
            traceback.print_exc(limit=-6, file=sys.stdout)
            failed.append(seed)
            continue
        reason = left_to_grid(comparison.case)
        taken += not reason
        engine = f"grid ({reason})" if reason else "dense"
        outcome = "faults" if comparison.has_fault else "passes"
        seconds = time.process_time() - started
        print(
            f"{seed}: {' '.join(comparison.case.features)}: {outcome}, {seconds:.1f} s, {engine}", flush=True
        )
        if comparison.difference:
            print(f"\n{comparison}\n", flush=True)
            failed.append(seed)
    print(f"The dense engine took {taken} of {len(seeds)} kernels. Seeds that failed: {failed or 'none'}.")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Features: {', '.join(FEATURES)}.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("features", nargs="*")
    parser.add_argument("--source", action="store_true", help="print the kernels, and run nothing")
    parser.add_argument("--plant", choices=PLANTS, help="print the first kernel that catches this fault")
    arguments = parser.parse_args()
    seeds = range(arguments.start, arguments.stop)
    if arguments.source:
        print(*(random_case(seed, *arguments.features) for seed in seeds), sep="\n\n")
    elif arguments.plant:
        plant = PLANTS[arguments.plant]
        print(first_difference(seeds, *plant.features.split(), plant=plant) or "No kernel catches it.")
    elif report(seeds, *arguments.features):
        sys.exit(1)


if __name__ == "__main__":
    main()
