"""Tilings against the compiler's: `python -m bench.conformance.tilings [random FIRST_SEED COUNT]`."""

import itertools
import sys
from collections import Counter

from tests import corpus
from tests.autoschedule import replay


def _recorded():
    return (each for case in corpus.cases("schedule").items() for each in replay.recorded(*case))


def _random(first, count, passes):
    for name in passes:
        compared = (replay.live_by_seed(seed, name) for seed in itertools.count(first))
        yield from itertools.islice(filter(None, compared), count)


def main(source="recorded", first=100_000, count=500, *passes):
    comparisons = (
        _recorded() if source == "recorded" else _random(int(first), int(count), passes or replay.PASSES)
    )
    totals, equal = Counter(), Counter()
    for comparison in comparisons:
        totals[comparison.mode] += 1
        equal[comparison.mode] += comparison.agrees
        if not comparison.agrees:
            print(
                f"{comparison.what}\n  compiler {comparison.theirs}\n  npujax   {comparison.ours}", flush=True
            )
    for mode, total in totals.items():
        print(f"{mode}: {equal[mode]} of {total} tilings are equal in every field")


if __name__ == "__main__":
    main(*sys.argv[1:])
