"""What a worker does with a case: plan, check, run and judge."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npujax.diagnostics import Diagnostic, Error, error
from npujax.golden import numbers
from npujax.golden.files import need_torch
from npujax.golden.formats import Format
from npujax.golden.numbers import Array
from npujax.golden.standards import Standard, find_standard
from npujax.golden.verdicts import judge
from npujax.runtime.buckets import Bucket
from npujax.sweeps import judging
from npujax.sweeps.cases import Case, is_alike, type_name
from npujax.sweeps.goldens import write_golden
from npujax.sweeps.records import Record, described, findings_text, refused
from npujax.sweeps.subjects import Checked, Job, Subject, refusal_of


@dataclass(frozen=True)
class Judge:
    standard: Standard | None = None  # None is `mixed` for every element, or else the rounding bound
    outputs: Path | None = None  # the device's, which are then judged in place of the emulation
    goldens: Path | None = None
    golden_format: str = "npy"
    strict: bool = False  # a warning fails a case


def judge_of(
    standard: str | None,
    thresholds: Mapping[str, float],
    outputs: Any,
    goldens: str | None,
    out: Path | None,
    *,
    strict: bool = False,
) -> Judge:
    if goldens is not None and out is None:
        raise error(
            "usage", "goldens are written into the sweep's folder, so it needs one", help="give --out"
        )
    if goldens is not None and Format(goldens).suffix == ".pt":
        need_torch()
    return Judge(
        find_standard(standard or "mixed", **thresholds) if standard or thresholds else None,
        Path(outputs).absolute() if outputs else None,
        (out / "goldens").absolute() if out and goldens else None,
        goldens or "npy",
        strict,
    )


@dataclass(frozen=True)
class Task:
    bucket: Bucket
    cases: tuple[Case, ...]
    is_trial: bool = False  # a step of shrinking, which writes nothing


class Engine:
    def __init__(self, subject: Subject, settings: Judge, reference: Callable[..., Any] | None) -> None:
        self.subject, self.settings, self.reference = subject, settings, reference

    def __call__(self, task: Task) -> list[Record]:
        step, cases = task.bucket.members, task.cases
        batches = (cases[start : start + step] for start in range(0, len(cases), step))
        return [record for batch in batches for record in self._isolated(task, batch)]

    def _isolated(self, task: Task, cases: Sequence[Case]) -> list[Record]:
        """Whatever goes wrong with one case must not touch the others."""
        try:
            return self._batch(task, cases)
        except Exception as problem:
            if len(cases) > 1:
                return [record for case in cases for record in self._isolated(task, [case])]
            return [refused(cases[0], self.subject.parameters, refusal_of(problem))]

    def _batch(self, task: Task, cases: Sequence[Case]) -> list[Record]:
        subject, records, jobs = self.subject, {}, {}
        for number, case in enumerate(cases):
            checked = subject.check(case.sizes)
            found = self._graded([*checked.findings, *subject.warnings() * self.settings.strict])
            if not _has_error(found):
                arrays = self._with_indices(case).arguments(checked.parameters)
                found += self._graded(subject.watched((checked, arrays)))
            if _has_error(found):
                records[number] = refused(case, subject.parameters, found, _keys(checked))
            else:
                jobs[number] = dataclasses.replace(checked, findings=found), arrays
        ran = subject.run(task.bucket, list(jobs.values())) if jobs else []

        @functools.cache
        def float64() -> dict[int, Sequence[Array]]:
            precise = subject.float64(task.bucket, list(jobs.values()))
            return {number: each.results for number, each in zip(jobs, precise, strict=True)}

        for (number, job), each in zip(jobs.items(), ran, strict=True):
            case, found = cases[number], [*job[0].findings, *filter(None, [each.fault])]
            try:
                if not each.fault:
                    precise = functools.partial(lambda number: float64()[number], number)
                    records[number] = self._judged(task, case, job, each.results, precise)
                    continue
            except Error as refusal:
                found += refusal.diagnostics
                case = dataclasses.replace(case, must_be_refused=False)  # it ran, and only judging failed
            records[number] = refused(case, subject.parameters, found, _keys(job[0]))
        return [records[number] for number in range(len(cases))]

    def arguments(self, case: Case) -> list[Array]:
        if case.refusal:
            raise case.refusal
        return self._with_indices(case).arguments(self.subject.check(case.sizes).parameters)

    def _with_indices(self, case: Case) -> Case:
        """An index tensor with no range of its own stays within the axis that it indexes."""
        pairs = zip(self.subject.parameters, case.recipes, strict=True)
        if not any(each.shape is not None and not each.dtype.is_float and not own for each, own in pairs):
            return case
        found = self.subject.golden.index_recipes([0 if size is None else size for size in case.sizes])
        return dataclasses.replace(
            case, recipes=tuple(own or found.get(n) for n, own in enumerate(case.recipes))
        )

    def _graded(self, found: Sequence[Diagnostic]) -> list[Diagnostic]:
        return [
            dataclasses.replace(each, severity="error") if self.settings.strict else each for each in found
        ]

    def _judged(
        self,
        task: Task,
        case: Case,
        job: Job,
        results: Sequence[Array],
        float64: Callable[[], Sequence[Array]],
    ) -> Record:
        (checked, arrays), standard = job, self.settings.standard
        _check_expected(case, checked, results)
        if self.settings.goldens and not task.is_trial:
            write_golden(
                self.subject, self.settings.goldens, self.settings.golden_format, case, job, results, float64
            )
        actuals, goldens, seconds = self._sides(case, job, results, float64)
        bound = judging.lazily(lambda: self.subject.bounds(task.bucket, job, results))
        judged = [
            judging.by_default(actual, golden, functools.partial(bound, number))
            if standard is None
            else judging.Judged(
                judge(
                    actual,
                    golden,
                    standard,
                    second=second,
                    quantised=self._is_quantised(arrays, actual, number),
                )
            )
            for number, (actual, golden, second) in enumerate(zip(actuals, goldens, seconds, strict=True))
        ]
        misses = {
            name: each.miss(actual, golden)
            for name, each, actual, golden in zip(checked.outputs, judged, actuals, goldens, strict=True)
            if not each.verdict.passed
        }
        cause = f"wrong {', '.join(misses)}" + f" under tiling key {_keys(checked)}" * bool(checked.keys)
        cause = "it ran, and the table expects a refusal" if case.must_be_refused else cause * bool(misses)
        notes = [*(f"{name}: {miss}" for name, miss in misses.items()), findings_text(checked.findings)]
        errors = [each.verdict.errors for each in judged]
        return Record(
            status="fail" if cause else "pass",
            cause=cause,
            tiling_key=_keys(checked),
            max_error=max((float(each.max_error) for each in errors), default=None),
            mere=max((float(each.mere) for each in errors), default=None),
            mare=max((float(each.mare) for each in errors), default=None),
            outside=sum(int(each.outside) for each in errors),
            within_bound=sum(int(each.within_bound) for each in judged),
            diagnostics=" | ".join(filter(None, notes)),
            **described(case, checked.parameters),
        )

    def _is_quantised(self, arrays: Sequence[Array], actual: Array, number: int) -> bool:
        return not numbers.dtype_of(actual).is_float and self.subject.golden.labels(arrays)[number].quantised

    def _sides(
        self, case: Case, job: Job, results: Sequence[Array], float64: Callable[[], Sequence[Array]]
    ) -> tuple[Sequence[Array], Sequence[Array], Sequence[Array | None]]:
        """What is judged, its golden, and the second implementation that some standards use."""
        (checked, arrays), standard, folder = job, self.settings.standard, self.settings.outputs
        actuals = judging.of_device(folder, case.name, checked.outputs, results) if folder else results
        theirs = self.reference and judging.of_function(self.reference, arrays, checked.outputs, results)
        if standard and standard.rule == "dual":
            narrowed = (
                numbers.narrowed(x, numbers.dtype_of(y))
                for x, y in zip(theirs or results, results, strict=True)
            )
            return actuals, float64(), list(narrowed)
        if theirs is not None:
            return actuals, theirs, [None] * len(results)
        is_plain = folder and standard and not standard.wants_float64
        return actuals, results if is_plain else float64(), results if folder else [None] * len(results)


def _has_error(found: Sequence[Diagnostic]) -> bool:
    return any(finding.severity == "error" for finding in found)


def _keys(checked: Checked) -> str:
    return "+".join(map(str, checked.keys))


def _check_expected(case: Case, checked: Checked, results: Sequence[Array]) -> None:
    """A row for another axis or type than the kernel's would otherwise pass as if it had been run."""
    if len(case.expected) > len(results):
        raise error("shape", f"the table has {len(case.expected)} outputs, and the kernel {len(results)}")
    if len(case.expected) < len(results):
        return
    for name, stated, result in zip(checked.outputs, case.expected, results, strict=True):
        sizes = ([size for size in shape or () if size != 1] for shape in (stated.shape, result.shape))
        is_widened = result.dtype == "float64"
        if next(sizes) != next(sizes) or not (is_widened or is_alike(stated.dtype, numbers.dtype_of(result))):
            table = f"{type_name(stated.dtype or numbers.dtype_of(result))} of shape {stated.shape}"
            raise error(
                "shape", f"the table has {name} as {table}, and the kernel as {result.dtype} {result.shape}"
            )
