"""Runs a sweep: decides what is left to do, hands it out, and keeps what comes back."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npujax.diagnostics import Error, did_you_mean, error
from npujax.golden.folder import write_whole, writing_in
from npujax.sweeps.buckets import Bucket
from npujax.sweeps.cases import Case
from npujax.sweeps.fingerprints import digest
from npujax.sweeps.goldens import GoldenFolder
from npujax.sweeps.harness import Harness, Task
from npujax.sweeps.opened_files import have_changed
from npujax.sweeps.records import Record, described, findings_text, refused
from npujax.sweeps.report import Report
from npujax.sweeps.resuming import check_same_sweep, resumption
from npujax.sweeps.runners import Done, Runner, run_tasks
from npujax.sweeps.selection import Selected
from npujax.sweeps.shrinking import shrunk
from npujax.sweeps.stamps import code_of, limits_of, setup_of, stamps_of
from npujax.sweeps.store import GOLDENS, SUMMARY, UNWRITTEN, Earlier, Store

# A task is about a second of work, which is the most that a kill loses.
_TASK_CASES = 128
_TASK_ELEMENTS = 1 << 23
_CAUSES_SHRUNK = 5


@dataclass(frozen=True)
class Request:
    """How to run the selected cases. The fields from `out` on are the keywords of `npujax.sweep`."""

    runner: Callable[[], Runner]  # starts the workers; it is not called if no case is left to run
    command: Callable[[Case, bool], str]  # given a case and whether it was shrunk, the text that repeats it
    out: Path | None = None
    only: Sequence[str] = ()  # names, or patterns of them
    failed: bool = False
    force: bool = False
    shrink: bool = True
    progress: bool = False
    allow_skipped: bool = False


def run_sweep(harness: Harness, selected: Selected, request: Request) -> Report:
    """Run the cases that have no valid result yet, store each result as it arrives, and report on all."""
    rule = _comparison_text(harness)
    asked = _asked(selected.cases, request.only)
    settings = harness.settings
    setup = setup_of(harness, selected.choices)
    names = [case.name for case in selected.cases]
    goldens = GoldenFolder(
        request.out and request.out / GOLDENS, settings.golden_format if settings.golden_folder else None
    )
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(request.out, limits_of(harness.batcher))))
        earlier = _earlier(store, names, setup, request)
        if request.out:
            stamps = stamps_of(harness, asked, stack.enter_context(_code_digest(harness, store)))
        else:  # nothing will be resumed
            stamps = {case.name: "" for case in asked}
        resumed = resumption(
            asked, earlier, stamps, setup, goldens, failed=request.failed, only=bool(request.only)
        )
        by_name = {case.name: case for case in resumed.due}
        _clear(store, goldens, earlier, by_name.keys(), selected, request)
        store.write_results(store.records(names))
        stack.callback(lambda: store.write_results(store.records(names)))
        not_run, buckets = placed(harness, resumed.due)
        runner = functools.cache(lambda: stack.enter_context(contextlib.closing(request.runner())))
        with _progress(request.progress, len(asked), len(asked) - len(resumed.due)) as advance:
            tasks = _tasks(resumed.due, buckets, records_files=bool(request.out))
            ran = run_tasks(runner(), tasks, harness) if buckets else ()
            for done in itertools.chain([Done(not_run)], ran):
                records = [
                    dataclasses.replace(each, command=request.command(by_name[each.case], False))
                    for each in done.records
                ]
                store.add_opened(done.opened)
                store.add(records, stamps, setup, {each.case: goldens.checksum(each) for each in records})
                store.append_results(records)
                advance(records)
        if request.shrink and selected.is_generated and selected.space.free and not settings.device_outputs:
            failures = [each for each in store.records(stamps) if each.status == "fail"]
            for record in _shrunk(harness, runner, selected, failures, request):
                store.add([record], stamps, setup, {})
        warnings = (findings_text([found]) for found in harness.batcher.warnings())
        report = Report(
            tuple(store.records(stamps)),
            rule,
            request.out,
            {} if request.only else selected.missed_edges,
            (*selected.notes, *resumed.notes, *warnings),
            allow_skipped=request.allow_skipped,
            scope=_scope(harness),
        )
        if request.out:
            write_whole(request.out / SUMMARY, f"{report}\n".encode(errors="replace").decode())
    return report


def _earlier(store: Store, names: Sequence[str], setup: str, request: Request) -> dict[str, Earlier]:
    """Return what the folder holds of an earlier run that this one may build on."""
    if request.force and request.failed:
        raise error("usage", "--force would discard the failures that --failed reruns", help="give only one")
    if request.force or have_changed(store.opened()):
        store.invalidate_all()
    if request.force:
        return {}
    earlier = store.earlier()
    if request.failed and not earlier:
        folder = str(request.out) if request.out else None
        raise error("usage", "there is no earlier sweep here whose failures could be rerun", file=folder)
    is_partial = request.failed or bool(request.only)
    check_same_sweep(earlier, names, None if is_partial else setup, str(request.out))
    return earlier


def _clear(
    store: Store,
    goldens: GoldenFolder,
    earlier: Mapping[str, Earlier],
    due: Set[str],
    selected: Selected,
    request: Request,
) -> None:
    """Remove the summary, and the goldens and records that this run does not keep."""
    kept = earlier.keys() - due
    outdated = store.with_goldens() - kept
    if not (goldens.format_name or request.force) and goldens.has_any(outdated):
        message = "this run would remove goldens, and write none in their place"
        raise error("file", message, file=str(goldens.root), help="give --goldens as before, or --force")
    if request.out:
        with writing_in(request.out):
            (request.out / SUMMARY).unlink(missing_ok=True)
    # A kill must not lose the list of failures that --failed works from.
    failures = {name for name, each in earlier.items() if each.went_wrong and request.failed}
    store.set_goldens(outdated, UNWRITTEN)
    store.forget(store.earlier().keys() - kept - failures)
    inputs = {each.resolve() for case in selected.cases for each in case.given if isinstance(each, Path)}
    goldens.remove(outdated, inputs)
    store.set_goldens(outdated, None)
    if goldens.format_name:  # a worker may write one whose record never arrives
        store.set_goldens(due, UNWRITTEN)


@contextlib.contextmanager
def _code_digest(harness: Harness, store: Store) -> Iterator[str]:
    """Yield a digest of the user's code, which ignores the changes that the run itself makes.

    A reference function may fill a log or a cache, which changes its fingerprint and would make the next run
    redo every case. So the digest after the run is stored as an alias of the digest before it.
    """
    before = code_of(harness)
    original = store.original(digest(before))
    try:
        yield original
    finally:
        after = dataclasses.replace(before, state=code_of(harness).state)
        if after != before:
            store.add_alias(digest(after), original)


def _scope(harness: Harness) -> tuple[str, ...]:
    """Return what a pass does and does not show, if the kernel is compared with nothing but itself."""
    if harness.reference or harness.settings.device_outputs:
        return ()
    return (
        f"checked: {harness.batcher.checks}",
        "not checked: that it computes what you intend (give --reference), or a device's results (--outputs)",
    )


def _comparison_text(harness: Harness) -> str:
    """Return in words what is compared with what, and how. Settings that compare nothing are refused."""
    standard = harness.settings.standard
    outputs = harness.settings.device_outputs
    if outputs and not outputs.is_dir():
        raise error("file", "there is no such folder", file=str(outputs))
    is_dual = standard is not None and standard.rule == "dual"
    if is_dual and not (outputs or harness.reference):
        hint = "give the device's outputs, or a reference at the device's precision"
        raise error("usage", "L0, L1 and L2 compare two implementations", help=hint)
    golden = "the reference function" if harness.reference and not is_dual else "float64"
    if outputs and not (standard and standard.wants_float64) and not harness.reference:
        golden = "the emulation"
    how = "what rounding can explain of each element"
    if standard:
        how = ", ".join([standard.name, *(f"{name} {value:g}" for name, value in standard.overrides.items())])
    return f"the {'device' if outputs else 'emulation'} against {golden}, by {how}"


def _asked(cases: list[Case], only: Sequence[str]) -> list[Case]:
    """Return the cases that `only` names or matches, or all if it is empty."""
    names = dict.fromkeys(case.name for case in cases)
    chosen = set()
    for pattern in only:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise error("usage", f"there is no case {pattern!r}", help=did_you_mean(pattern, names))
        chosen.update(found)
    return [case for case in cases if case.name in chosen] if only else cases


def placed(
    harness: Harness, cases: Sequence[Case], *, is_batched: bool = True
) -> tuple[list[Record], dict[str, Bucket]]:
    """Return the records of the cases that cannot run, and the bucket of every other case by name."""
    batcher = harness.batcher
    not_run = []
    tightest = {}
    distinct: dict[Bucket, Bucket] = {}  # so that equal buckets are one object
    for case in cases:
        try:
            if case.skipped:
                not_run.append(
                    Record(status="skipped", cause=case.skipped, **described(case, batcher.parameters))
                )
            elif case.refusal:
                not_run.append(refused(case, batcher.parameters, case.refusal.diagnostics))
            else:
                bucket = batcher.place(case.sizes)
                tightest[case.name] = distinct.setdefault(bucket, bucket)
        except Error as refusal:
            not_run.append(refused(case, batcher.parameters, refusal.diagnostics))
    buckets = batcher.merged(Counter(tightest.values()))
    if not is_batched:
        buckets = {bucket: dataclasses.replace(merged, members=1) for bucket, merged in buckets.items()}
    return not_run, {name: buckets[bucket] for name, bucket in tightest.items()}


def _tasks(cases: Sequence[Case], buckets: Mapping[str, Bucket], *, records_files: bool) -> Iterator[Task]:
    """Split the cases into tasks, each with whole batches of one bucket. `buckets` is by case name."""
    members: dict[Bucket, list[Case]] = {}
    for case in cases:
        if case.name in buckets:
            members.setdefault(buckets[case.name], []).append(case)
    for bucket, own in members.items():
        own.sort(key=_needs_exact)  # one such case sends its whole batch down the exact path
        batches = min(_TASK_CASES, _TASK_ELEMENTS // max(bucket.elements, 1)) // bucket.members
        step = max(batches, 1) * bucket.members
        for start in range(0, len(own), step):
            yield Task(bucket, tuple(own[start : start + step]), records_files=records_files)


def _needs_exact(case: Case) -> bool:
    """Whether the case is known to have a NaN, an infinity or an empty tensor."""
    recipes = filter(None, case.recipes)
    numbers = (n for recipe in recipes for n in (*recipe.including, *(recipe.parameters or ())))
    has_empty_tensor = any(isinstance(size, tuple) and 0 in size for size in case.sizes)
    return has_empty_tensor or not all(abs(n) < np.inf for n in numbers)


def _shrunk(
    harness: Harness,
    runner: Callable[[], Runner],
    selected: Selected,
    failures: Sequence[Record],
    request: Request,
) -> Iterator[Record]:
    """Shrink the smallest case of each of the commonest causes, and yield its updated record."""
    space = selected.space
    cases = {case.name: case for case in selected.cases}
    groups: dict[str, list[Record]] = {}
    for record in failures:
        groups.setdefault(record.cause, []).append(record)

    def run(task: Task) -> Record:
        return next(run_tasks(runner(), [task], harness)).records[0]

    def elements(record: Record) -> int:
        return space.elements(space.point(cases[record.case].sizes))

    for cause in sorted(groups, key=lambda cause: (-len(groups[cause]), cause))[:_CAUSES_SHRUNK]:
        if any(record.shrunk for record in groups[cause]):  # an earlier run has shrunk one
            continue
        record = min(groups[cause], key=lambda record: (elements(record), record.case))
        small = shrunk(space, cases[record.case], cause, run)
        shapes = described(small, space.parameters)["shapes"]
        yield dataclasses.replace(record, shrunk=f"{shapes}: {request.command(small, True)}")


@contextlib.contextmanager
def _progress(wanted: bool, total: int, done: int) -> Iterator[Callable[[Sequence[Record]], None]]:
    """Show a progress bar, and give the function that advances it by some records."""
    usual = Progress.get_default_columns()
    columns = (*usual[:2], MofNCompleteColumn(), usual[-1])
    console = Console(file=sys.stderr)
    wrong = 0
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
