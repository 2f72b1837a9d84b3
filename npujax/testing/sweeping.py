"""Turns the cases of a sweep into pytest parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_SELECTING = ("seed", "shapes", "scalars", "data", "max_elements", "encoding")
_JUDGING = ("standard", "thresholds", "reference", "outputs", "strict", "unordered", "allow_skipped")


@dataclass(frozen=True)
class SweepCase:
    name: str
    arguments: Callable[[], list[Any]] = field(repr=False)  # makes the kernel's arguments, as NumPy arrays
    _run: Callable[[], Any] = field(repr=False)

    def check(self) -> None:
        """Run and judge the case as a sweep does. A miss is an `AssertionError` with the cause."""
        __tracebackhide__ = True
        if (record := self._run()).status != "pass":
            raise AssertionError(f"{record.case} {record.shapes}: {record.cause}\n{record.diagnostics}")


def sweep_cases(program: Any, cases: Any, **keywords: Any) -> list[Any]:
    """Parameters for `pytest.mark.parametrize`, given what `npujax.sweep` takes to make and judge cases.

    Each has `name`, `arguments()` and `check()`. Only `check` runs, and the cases share compilations.
    """
    import pytest

    from npujax.sweeps.engine import Engine, Task, judge_of
    from npujax.sweeps.running import placed
    from npujax.sweeps.selection import select
    from npujax.sweeps.subjects import subject_of
    from npujax.sweeps.tables.rows import DISABLED

    selecting, judging = (
        {k: keywords.pop(k) for k in names if k in keywords} for names in (_SELECTING, _JUDGING)
    )
    subject, get = subject_of(program, keywords), judging.get
    settings = judge_of(
        get("standard"),
        get("thresholds") or {},
        get("outputs"),
        None,
        None,
        strict=get("strict", False),
        unordered=get("unordered", False),
    )
    engine, chosen = Engine(subject, settings, get("reference")), select(subject, cases, **selecting).cases

    @functools.cache
    def places() -> Any:
        settled, homes = placed(engine, chosen, is_batched=False)
        return {record.case: record for record in settled}, homes

    def run(case: Any) -> Any:
        settled, homes = places()
        return settled.get(case.name) or engine(Task(homes[case.name], (case,)))[0]

    def is_excused(case: Any) -> bool:
        return case.skipped == DISABLED or bool(case.skipped and get("allow_skipped"))

    return [
        pytest.param(
            SweepCase(case.name, functools.partial(engine.arguments, case), functools.partial(run, case)),
            id=case.name,
            marks=[pytest.mark.skip(reason=str(case.skipped))] if is_excused(case) else [],
        )
        for case in chosen
    ]
