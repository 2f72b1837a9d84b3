"""How often fusion agrees with the compiler. Run as `python -m bench.conformance.fusion [COUNT [SEED]]`."""

import sys
import time

from npujax.diagnostics import Error
from npujax.fusion.kernels import into_kernels
from npujax.fusion.kinds import infer_kind
from npujax.fusion.rules import RULES
from tests import corpus
from tests.fusion.replay import corpus_misses, live_misses, random_function, read_all

INFER = "-hfusion-infer-func-fusion-kind"
LIVE_RUNS = [
    [INFER],
    [INFER, "-hfusion-fuse-ops=multi-kernel=true move-out-to-param=false"],
    ["-hfusion-fuse-ops=multi-kernel=true", "-hfusion-outline-single-op"],
    ["-hfusion-outline-single-op=move-out-to-param=false"],
    *(["-test-assign-fusion-kind", f"-fusion-kind={kind}", "-hfusion-fuse-ops"] for kind in RULES),
    *(
        ["-test-assign-fusion-kind", "-fusion-kind=ANY_PB", f"-hfusion-fuse-ops={setting}"]
        for setting in ("output-mode=single", "output-mode=single-aggr", "max-horizontal-fusion-size=1")
    ),
]


def report(title: str, misses: list[str | None]) -> None:
    print(f"{title}: {misses.count(None)} of {len(misses)}")
    for miss in filter(None, misses):
        print(f"  {miss}")


def recorded_kinds(folder: str) -> list[str | None]:
    misses: list[str | None] = []
    for path, case in corpus.cases(folder).items():
        recorded = {name: f["inferred_kind"] for name, f in case["functions"].items() if f["inferred_kind"]}
        for name, want in recorded.items():
            try:
                got = infer_kind(read_all(path.read_text(encoding="utf-8"), [name]).entry)
            except Error as refusal:
                got = refusal.diagnostics[0].message
            misses.append(None if got == want else f"{path.name} @{name}: {got}, not {want}")
    return misses


def recorded_runs() -> None:
    results = []
    for path, case in corpus.cases("fusion").items():
        try:
            found = list(corpus_misses(path, case))
        except Error as refusal:
            found = [(run, refusal.diagnostics[0].message) for run in case["runs"] if "error" not in run]
        results += [(run, miss and f"{path.name} {run['args']}: {miss}") for run, miss in found]
    report("recorded runs that outline kernels", [miss for run, miss in results if run["kernels"]])
    report("recorded runs that outline none", [miss for run, miss in results if not run["kernels"]])


def seconds(count: int) -> float:
    module = read_all(random_function(0, count, dynamic=False), ["f"])
    times = []
    for _ in range(5):
        start = time.process_time()
        into_kernels(module)
        times.append(time.process_time() - start)
    return min(times)


def main(count: int = 200, seed: int = 0) -> None:
    for folder in corpus.FOLDERS:
        report(f"inferred kinds in {folder}/", recorded_kinds(folder))
    recorded_runs()
    seeds = {random_function(number): number for number in range(seed, seed + count)}
    for arguments in LIVE_RUNS if seeds else ():
        misses = live_misses(list(seeds), arguments)
        report(f"live, {' '.join(arguments)}", [text and f"seed {seeds[text]}" for text in misses])
    short, long = seconds(200), seconds(2000)
    print(f"200 ops: {short * 1e3:.0f} ms; 2,000 ops: {long * 1e3:.0f} ms ({long / short:.1f} times)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
