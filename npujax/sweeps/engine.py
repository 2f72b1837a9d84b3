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
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import on_demand
from npujax.golden.deciding import Question
from npujax.golden.files import need_torch
from npujax.golden.formats import Format
from npujax.golden.numbers import Array
from npujax.golden.rules import check_rules, rules_of
from npujax.golden.standards import Standard, chosen_standard
from npujax.golden.subject import KernelSubject
from npujax.golden.verdicts import judge
from npujax.runtime.graphs.buckets import Bucket
from npujax.sweeps import judging
from npujax.sweeps.cases import Case, is_alike, type_name
from npujax.sweeps.goldens import write_golden
from npujax.sweeps.records import Record, described, findings_text, refused
from npujax.sweeps.subjects import Checked, Job, Subject, refusal_of


@dataclass(frozen=True)
class Judge:
    standard: Standard | None = None  # None is the default verdict, by what rounding can explain
    outputs: Path | None = None  # the device's, which are then judged in place of the emulation
    goldens: Path | None = None
    golden_format: str = "npy"
    strict: bool = False  # a warning fails a case
    unordered: bool = False  # the elements that atomics place may stand in any order


def judge_of(
    standard: str | None,
    thresholds: Mapping[str, float],
    outputs: Any,
    goldens: str | None,
    out: Path | None,
    *,
    strict: bool = False,
    unordered: bool = False,
) -> Judge:
    chosen = chosen_standard(standard, thresholds)
    check_rules(rules_of(bool(unordered)), chosen)
    if goldens is not None and out is None:
        raise error(
            "usage", "goldens are written into the sweep's folder, so it needs one", help="give --out"
        )
    if goldens is not None and Format(goldens).suffix == ".pt":
        need_torch()
    return Judge(
        chosen,
        Path(outputs).absolute() if outputs else None,
        (out / "goldens").absolute() if out and goldens else None,
        goldens or "npy",
        strict,
        bool(unordered),
    )


@dataclass(frozen=True)
class Task:
    bucket: Bucket
    cases: tuple[Case, ...]
    is_trial: bool = False  # a step of shrinking, which writes nothing
    notes_files: bool = False  # those that the reference opens, which a resumed sweep must know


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
        folder = self.settings.outputs
        actuals = judging.of_device(folder, case.name, checked.outputs, results) if folder else results
        theirs = self.reference and judging.of_function(self.reference, arrays, checked.outputs, results)
        if standard is None:
            judged = self._by_default(task, job, actuals, results, theirs, float64)
        else:
            judged = self._by_standard(standard, arrays, actuals, results, theirs, float64)
        misses = {
            name: each.miss(actual)
            for name, each, actual in zip(checked.outputs, judged, actuals, strict=True)
            if not each.verdict.passed
        }
        is_undecided = bool(misses) and all(each.verdict.word != "FAIL" for each in judged)
        cause = (
            f"{'undecided' if is_undecided else 'wrong'} {', '.join(misses)}"
            + f" under tiling key {_keys(checked)}" * bool(checked.keys)
        )
        cause = "it ran, and the table expects a refusal" if case.must_be_refused else cause * bool(misses)
        notes = [*(f"{name}: {miss}" for name, miss in misses.items()), findings_text(checked.findings)]
        errors = [each.verdict.errors for each in judged]
        return Record(
            status="error" if is_undecided else "fail" if cause else "pass",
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

    def _by_default(
        self,
        task: Task,
        job: Job,
        actuals: Sequence[Array],
        results: Sequence[Array],
        theirs: Sequence[Array] | None,
        float64: Callable[[], Sequence[Array]],
    ) -> list[judging.Judged]:
        checked, arrays = job
        bound = on_demand(lambda: self.subject.bounds(task.bucket, job))
        if theirs is None and not self.settings.outputs:
            return [
                judging.against_float64(actual, float64()[number], functools.partial(bound, number))
                for number, actual in enumerate(actuals)
            ]
        golden = self.subject.golden
        kernel = (golden, arrays) if isinstance(golden, KernelSubject) else None
        labels = golden.labels(arrays) if kernel else [None] * len(results)
        questions = []
        for number, name in enumerate(checked.outputs):
            expected = Expected(results[number], labels[number], functools.partial(bound, number))
            questions.append(Question(name, actuals[number], expected, theirs[number] if theirs else None))
        return judging.by_default(questions, float64, rules_of(self.settings.unordered), lambda: kernel)

    def _by_standard(
        self,
        standard: Standard,
        arrays: Sequence[Array],
        actuals: Sequence[Array],
        results: Sequence[Array],
        theirs: Sequence[Array] | None,
        float64: Callable[[], Sequence[Array]],
    ) -> list[judging.Judged]:
        goldens, seconds = self._sides(standard, results, theirs, float64)
        judged = []
        for number, (actual, golden, second) in enumerate(zip(actuals, goldens, seconds, strict=True)):
            is_integer = not numbers.dtype_of(actual).is_float
            quantised = is_integer and self.subject.golden.labels(arrays)[number].quantised
            verdict = judge(actual, golden, standard, second=second, quantised=quantised)
            judged.append(judging.Judged(verdict, golden))
        return judged

    def _sides(
        self,
        standard: Standard,
        results: Sequence[Array],
        theirs: Sequence[Array] | None,
        float64: Callable[[], Sequence[Array]],
    ) -> tuple[Sequence[Array], Sequence[Array | None]]:
        """Return the goldens that a standard asks for, and the second implementation that some use."""
        if standard.rule == "dual":
            pairs = zip(theirs or results, results, strict=True)
            return float64(), [numbers.narrowed(x, numbers.dtype_of(like)) for x, like in pairs]
        if theirs is not None:
            return theirs, [None] * len(results)
        if not self.settings.outputs:
            return float64(), [None] * len(results)
        return float64() if standard.wants_float64 else results, results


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
