"""Decides which results of an earlier run still hold, and which cases are due."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from npujax.diagnostics import error
from npujax.sweeps.cases import Case
from npujax.sweeps.goldens import GoldenFolder
from npujax.sweeps.stamps import is_other_setup
from npujax.sweeps.store import Earlier


@dataclass(frozen=True)
class Resumption:
    due: list[Case]
    notes: list[str]


def check_same_sweep(
    earlier: Mapping[str, Earlier], names: Collection[str], setup: str | None, folder: str
) -> None:
    """Refuse to replace the results of another sweep. With no `setup`, only the cases must be the same."""
    if setup and earlier and all(is_other_setup(each.setup, setup) for each in earlier.values()):
        what = "another kernel, reference, seed or options"
    elif not earlier.keys() <= set(names):
        what = "other cases"
    else:
        return
    hint = "choose a new folder; --force starts afresh"
    raise error("file", f"the folder holds a sweep of {what}", file=folder, help=hint)


def resumption(
    asked: Sequence[Case],
    earlier: Mapping[str, Earlier],
    stamps: Mapping[str, str],
    setup: str,
    goldens: GoldenFolder,
    *,
    failed: bool,
    only: bool,
) -> Resumption:
    """Return the cases that are to run now, and the summary's notes on what is kept or redone.

    `earlier` and `stamps` are by case name. A stored result is stale if its stamp or setup (see `stamps`) is
    not today's. `failed` and `only` say whether the user gave those options.
    """
    known = {case.name: earlier[case.name] for case in asked if case.name in earlier}
    stale = {name for name, each in known.items() if (each.stamp, each.setup) != (stamps[name], setup)}
    damaged = {name for name in known.keys() - stale if not goldens.is_intact(name, known[name].golden)}
    if failed:
        chosen = stale | damaged | {name for name, each in known.items() if each.went_wrong}
    elif only:
        chosen = set(stamps)
    else:
        chosen = stale | damaged | (stamps.keys() - known.keys())
    kept = known.keys() - chosen
    counts = {
        "kept {:,} results of an earlier run": len(kept),
        "{:,} cases have not run yet; a plain run does those": len(asked) - len(chosen) - len(kept),
        "redid {:,} cases, since their code, row, files or limits had changed": 0 if only else len(stale),
        "redid {:,} cases whose goldens were missing or altered": 0 if only else len(damaged),
    }
    notes = [text.format(count) for text, count in counts.items() if count]
    return Resumption([case for case in asked if case.name in chosen], notes)
