"""How often UB verdicts equal the compiler's. Run as `python -m bench.conformance.planner [COUNT [SEED]]`."""

import sys
from collections.abc import Iterator

from npujax.diagnostics import Error
from tests.autoschedule import verdicts
from tests.random_graphs import LARGE, random_kernel

Row = tuple[str, int | None, int | None]  # what, the compiler's verdict, ours


def report(title: str, rows: list[Row]) -> None:
    fits = [ours is None for _, theirs, ours in rows if theirs is None]
    overflows = [(theirs, ours) for _, theirs, ours in rows if theirs]
    found, equal = sum(bool(ours) for _, ours in overflows), sum(a == b for a, b in overflows)
    print(f"{title}: {sum(fits)} of {len(fits)} fits, {found} of {len(overflows)} overflows", end=" ")
    print(f"({equal} to the byte)")
    for what, theirs, ours in rows:
        if theirs != ours:
            print(f"  {what}: {ours or 'fits'}, but the compiler says {theirs or 'fits'}")


def live(seeds: range, options: dict[str, int], flags: list[str]) -> Iterator[Row]:
    for seed in seeds:
        text = random_kernel(seed, elements=LARGE, dynamic=seed % 4 == 0).text
        try:
            yield f"seed {seed}", verdicts.theirs(text, flags), verdicts.ours(text, **options)
        except verdicts.NoVerdictError:
            continue
        except Error as refusal:
            print(f"  seed {seed} is refused: {refusal.diagnostics[0].message}")


def main(count: int = 200, seed: int = 0) -> None:
    rows = [
        (path.stem, verdict, verdicts.ours(path.read_text(encoding="utf-8"), entries))
        for path, entries, verdict in verdicts.recorded()
    ]
    report("recorded", rows)
    for options, flags in verdicts.SETTINGS:
        report(f"live {' '.join(flags)}".strip(), list(live(range(seed, seed + count), options, flags)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
