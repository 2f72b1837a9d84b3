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
        record = self._run()
        if record.status != "pass":
            raise AssertionError(f"{record.case} {record.shapes}: {record.cause}\n{record.diagnostics}")


def sweep_cases(program: Any, cases: Any = None, **keywords: Any) -> list[Any]:
    """Return parameters for `pytest.mark.parametrize`, given what `npujax.sweep` takes for its cases.

    Each has `name`, `arguments()` and `check()`. Only `check` runs, and the cases share compilations.
    """
    import pytest

    from npujax.sweeps.harness import Harness, Task, judging_settings
    from npujax.sweeps.kinds import batcher_of
    from npujax.sweeps.running import placed
    from npujax.sweeps.selection import select
    from npujax.sweeps.tables.rows import DISABLED

    selecting = {name: keywords.pop(name) for name in _SELECTING if name in keywords}
    judging = {name: keywords.pop(name, None) for name in _JUDGING}
    batcher = batcher_of(program, **keywords)
    settings = judging_settings(
        judging["standard"],
        judging["thresholds"] or {},
        judging["outputs"],
        goldens=None,
        out=None,
        strict=bool(judging["strict"]),
        unordered=bool(judging["unordered"]),
    )
    harness = Harness(batcher, settings, judging["reference"])
    chosen = select(batcher, cases, **selecting).cases

    @functools.cache
    def places() -> Any:
        not_run, buckets = placed(harness, chosen, is_batched=False)
        return {record.case: record for record in not_run}, buckets

    def run(case: Any) -> Any:
        not_run, buckets = places()
        return not_run.get(case.name) or harness(Task(buckets[case.name], (case,)))[0]

    def is_excused(case: Any) -> bool:
        return case.skipped == DISABLED or bool(case.skipped and judging["allow_skipped"])

    return [
        pytest.param(
            SweepCase(case.name, functools.partial(harness.arguments, case), functools.partial(run, case)),
            id=case.name,
            marks=[pytest.mark.skip(reason=str(case.skipped))] if is_excused(case) else [],
        )
        for case in chosen
    ]
