"""Runs a sweep: decides what is left to do, hands it out, and keeps what comes back."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npujax.diagnostics import Error, did_you_mean, error
from npujax.golden.folder import writing_in
from npujax.golden.writer import versions
from npujax.runtime.buckets import Bucket
from npujax.sweeps import judging
from npujax.sweeps.cases import Case
from npujax.sweeps.engine import Engine, Task
from npujax.sweeps.fingerprints import code_of
from npujax.sweeps.records import Record, described, findings_text, refused
from npujax.sweeps.report import Report
from npujax.sweeps.runners import Runner, run_tasks
from npujax.sweeps.selection import Selected
from npujax.sweeps.shrinking import shrunk
from npujax.sweeps.store import Store
from npujax.sweeps.subjects import limits_of

_TASK_CASES, _TASK_ELEMENTS = 128, 1 << 23  # about a second of work, which is the most that a kill loses
_CAUSES_SHRUNK = 5


@dataclass(frozen=True)
class Request:
    runner: Callable[[], Runner]
    command: Callable[[Case, bool], str]  # that repeats a case; the flag says that it was shrunk
    out: Path | None = None
    only: Sequence[str] = ()  # names, or patterns of them
    failed: bool = False
    force: bool = False
    shrink: bool = True
    progress: bool = False
    sources: str = ""  # the text of the user's files, beyond what the engine can see


def run_sweep(engine: Engine, selected: Selected, request: Request) -> Report:
    rule, asked = _rule(engine), _asked(selected.cases, request.only)
    identity = (
        engine.subject.identity,
        engine.settings.standard,
        engine.reference and code_of(engine.reference),
    )
    settings = engine.settings
    setup = _digest(
        *identity,
        request.sources,
        selected.choices,
        settings.strict,
        bool(settings.outputs),
        settings.goldens and settings.golden_format,
    )
    stamps = {case.name: _stamp(case, settings.outputs) for case in selected.cases}
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(
            contextlib.closing(Store(request.out, _digest(limits_of(engine.subject))))
        )
        due, notes = _due(store, asked, stamps, setup, request)
        store.write_results(store.records(stamps))
        stack.callback(lambda: store.write_results(store.records(stamps)))
        settled, homes = placed(engine, due)
        runner = functools.cache(lambda: stack.enter_context(contextlib.closing(request.runner())))
        by_name = {case.name: case for case in due}
        with _progress(request.progress, len(asked), len(asked) - len(due)) as advance:
            ran = run_tasks(runner(), _tasks(due, homes), engine) if homes else ()
            for records in itertools.chain([settled], ran):
                records = [
                    dataclasses.replace(r, command=request.command(by_name[r.case], False)) for r in records
                ]
                store.add(records, stamps, setup)
                store.append_results(records)
                advance(records)
        if request.shrink and selected.is_generated and selected.space.free and not settings.outputs:
            failures = [each for each in store.records(case.name for case in asked) if each.status == "fail"]
            for record in _shrunk(engine, runner, selected, failures, request):
                store.add([record], stamps, setup)
        results = tuple(store.records(case.name for case in asked))
        notes += filter(None, (findings_text([found]) for found in engine.subject.warnings()))
        missed = {} if request.only else selected.missed_edges
        report = Report(results, rule, request.out, missed, (*selected.notes, *notes))
        if request.out:
            with writing_in(request.out):
                (request.out / "summary.txt").write_text(f"{report}\n", encoding="utf-8", errors="replace")
    return report


def _rule(engine: Engine) -> str:
    standard, outputs = engine.settings.standard, engine.settings.outputs
    if outputs and not outputs.is_dir():
        raise error("file", "there is no such folder", file=str(outputs))
    is_dual = standard is not None and standard.rule == "dual"
    if is_dual and not (outputs or engine.reference):
        hint = "give the device's outputs, or a reference at the device's precision"
        raise error("usage", "L0, L1 and L2 compare two implementations", help=hint)
    golden = "the reference function" if engine.reference and not is_dual else "float64"
    if outputs and standard and not standard.wants_float64 and not engine.reference:
        golden = "the emulation"
    how = "mixed for every element, or else the rounding bound"
    if standard:
        how = ", ".join([standard.name, *(f"{name} {value:g}" for name, value in standard.overrides.items())])
    return f"the {'device' if outputs else 'emulation'} against {golden}, by {how}"


def _asked(cases: list[Case], only: Sequence[str]) -> list[Case]:
    names, chosen = dict.fromkeys(case.name for case in cases), set()
    for pattern in only:
        if not (found := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            raise error("usage", f"there is no case {pattern!r}", help=did_you_mean(pattern, names))
        chosen.update(found)
    return [case for case in cases if case.name in chosen] if only else cases


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).hexdigest()


def _stamp(case: Case, outputs: Path | None) -> str:
    """A case is run again if its row, a file that it reads, or npujax has changed."""
    files = [each for each in case.given if isinstance(each, Path) and each.is_file()]
    files += judging.output_files(outputs, case.name) if outputs else []
    arrays = [hashlib.blake2b(each.tobytes()).digest() for each in case.given if isinstance(each, np.ndarray)]
    seen = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return _digest(case, arrays, seen, versions()["npujax"])


def _due(
    store: Store, asked: Sequence[Case], stamps: Mapping[str, str], setup: str, request: Request
) -> tuple[list[Case], list[str]]:
    """The cases to run, and what the user should know of the others."""
    earlier = store.earlier()
    if request.force and request.failed:
        raise error("usage", "--force would discard the failures that --failed reruns", help="give only one")
    if request.force:
        store.forget(earlier)
        earlier = {}
    if request.failed and not earlier:
        folder = str(request.out) if request.out else None
        raise error("usage", "there is no earlier sweep here whose failures could be rerun", file=folder)
    is_partial = request.failed or bool(request.only)
    is_another = all(old != setup for _, old, _ in earlier.values()) and not is_partial
    if earlier and (is_another or not earlier.keys() <= stamps.keys()):
        what = "another kernel, reference, seed or options" if is_another else "other cases"
        hint = "choose a new folder; --force starts afresh, and --failed reruns only the failures"
        raise error("file", f"the folder holds a sweep of {what}", file=str(request.out), help=hint)
    if request.failed:
        due = [case for case in asked if case.name in earlier and earlier[case.name][2]]
    else:
        due = [
            case
            for case in asked
            if request.only or earlier.get(case.name, ())[:2] != (stamps[case.name], setup)
        ]
    store.forget(case.name for case in due if not request.failed)
    kept = [name for name in {case.name for case in asked} - {case.name for case in due} if name in earlier]
    stale = sum(earlier[name][:2] != (stamps[name], setup) for name in kept)
    notes = [f"kept {len(kept):,} results of an earlier run"] * bool(kept)
    notes += [
        f"{stale:,} of them are of another kernel, reference or options; a plain run redoes those"
    ] * bool(stale)
    unrun = len(asked) - len(due) - len(kept)
    return due, notes + [f"{unrun:,} cases have not run yet; a plain run does those"] * bool(unrun)


def placed(
    engine: Engine, cases: Sequence[Case], *, is_batched: bool = True
) -> tuple[list[Record], dict[str, Bucket]]:
    """The records of the cases that cannot run, and the bucket of each other."""
    subject, settled, tightest, seen = engine.subject, [], {}, dict[Bucket, Bucket]()
    for case in cases:
        try:
            if case.skipped:
                settled.append(
                    Record(status="skipped", cause=case.skipped, **described(case, subject.parameters))
                )
            elif case.refusal:
                settled.append(refused(case, subject.parameters, case.refusal.diagnostics))
            else:
                tightest[case.name] = seen.setdefault(bucket := subject.place(case.sizes), bucket)
        except Error as refusal:
            settled.append(refused(case, subject.parameters, refusal.diagnostics))
    homes = subject.merged(Counter(tightest.values()))
    if not is_batched:
        homes = {bucket: dataclasses.replace(home, members=1) for bucket, home in homes.items()}
    return settled, {name: homes[bucket] for name, bucket in tightest.items()}


def _tasks(cases: Sequence[Case], homes: Mapping[str, Bucket]) -> Iterator[Task]:
    members: dict[Bucket, list[Case]] = {}
    for case in cases:
        if case.name in homes:
            members.setdefault(homes[case.name], []).append(case)
    for bucket, own in members.items():
        own.sort(key=_needs_care)  # one such case sends its whole batch down the careful path
        batches = min(_TASK_CASES, _TASK_ELEMENTS // max(bucket.elements, 1)) // bucket.members
        step = max(batches, 1) * bucket.members
        yield from (Task(bucket, tuple(own[start : start + step])) for start in range(0, len(own), step))


def _needs_care(case: Case) -> bool:
    numbers = (
        n for recipe in case.recipes if recipe for n in (*recipe.including, *(recipe.parameters or ()))
    )
    return not all(abs(n) < np.inf for n in numbers) or any(
        isinstance(s, tuple) and 0 in s for s in case.sizes
    )


def _shrunk(
    engine: Engine,
    runner: Callable[[], Runner],
    selected: Selected,
    failures: Sequence[Record],
    request: Request,
) -> Iterator[Record]:
    """Shrink the smallest case of each of the commonest causes."""
    space, cases = selected.space, {case.name: case for case in selected.cases}
    groups: dict[str, list[Record]] = {}
    for record in failures:
        groups.setdefault(record.cause, []).append(record)

    def run(task: Task) -> Record:
        return next(run_tasks(runner(), [task], engine))[0]

    def elements(record: Record) -> int:
        return space.elements(space.point(cases[record.case].sizes))

    for cause in sorted(groups, key=lambda cause: (-len(groups[cause]), cause))[:_CAUSES_SHRUNK]:
        if any(record.shrunk for record in groups[cause]):  # by an earlier run
            continue
        record = min(groups[cause], key=lambda record: (elements(record), record.case))
        small = shrunk(space, cases[record.case], cause, run)
        shapes = described(small, space.parameters)["shapes"]
        yield dataclasses.replace(record, shrunk=f"{shapes}: {request.command(small, True)}")


@contextlib.contextmanager
def _progress(wanted: bool, total: int, done: int) -> Iterator[Callable[[Sequence[Record]], None]]:
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), Progress.get_default_columns()[-1])
    console, wrong = Console(file=sys.stderr), 0
    with Progress(
        *columns, console=console, disable=not wanted, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("sweep", total=total, completed=done)

        def advance(records: Sequence[Record]) -> None:
            nonlocal wrong
            wrong += sum(record.went_wrong for record in records)
            bar.update(
                task, advance=len(records), description=f"sweep, {wrong:,} wrong" if wrong else "sweep"
            )

        yield advance
