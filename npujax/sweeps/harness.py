"""The test harness of a sweep: it checks, runs and judges cases. Every worker runs tasks through one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from npujax.diagnostics import Diagnostic, Error, error
from npujax.golden import numbers
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import on_demand
from npujax.golden.deciding import Question
from npujax.golden.files import need_torch
from npujax.golden.formats import Format
from npujax.golden.inspector import Inspector
from npujax.golden.kinds import inspector_of
from npujax.golden.numbers import Array
from npujax.golden.rules import check_rules, rules_of
from npujax.golden.standards import Standard, chosen_standard
from npujax.golden.verdicts import judge
from npujax.runtime.runnable import with_scalars
from npujax.sweeps import judging
from npujax.sweeps.batcher import Batcher, Checked, FindBounds, Job
from npujax.sweeps.buckets import Bucket
from npujax.sweeps.cases import Case, is_alike, type_name
from npujax.sweeps.goldens import write_golden
from npujax.sweeps.records import Record, described, findings_text, refused


@dataclass(frozen=True)
class JudgingSettings:
    """How a sweep judges its cases, and where it writes their goldens."""

    standard: Standard | None = None  # None judges by what rounding can explain
    device_outputs: Path | None = None  # a folder of a device's results, to judge in place of the emulation's
    golden_folder: Path | None = None  # None if no goldens are written
    golden_format: str = "npy"
    strict: bool = False  # a warning fails a case
    unordered: bool = False  # the elements that atomics place may stand in any order


def judging_settings(
    standard: str | None,
    thresholds: Mapping[str, float],
    outputs: Any,
    goldens: str | None,
    out: Path | None,
    *,
    strict: bool = False,
    unordered: bool = False,
) -> JudgingSettings:
    """Validate the keywords of `npujax.sweep` that have these names, and return them as settings."""
    chosen = chosen_standard(standard, thresholds)
    check_rules(rules_of(bool(unordered)), chosen)
    if goldens is not None and out is None:
        raise error(
            "usage", "goldens are written into the sweep's folder, so it needs one", help="give --out"
        )
    if goldens is not None and Format(goldens).suffix == ".pt":
        need_torch()
    return JudgingSettings(
        standard=chosen,
        device_outputs=Path(outputs).absolute() if outputs else None,
        golden_folder=(out / "goldens").absolute() if out and goldens else None,
        golden_format=goldens or "npy",
        strict=strict,
        unordered=bool(unordered),
    )


@dataclass(frozen=True)
class Task:
    """The unit of work that a worker receives: some cases of one bucket, which run in one or more batches."""

    bucket: Bucket
    cases: tuple[Case, ...]
    is_shrinking: bool = False  # whether it only tries smaller sizes, and so writes no golden
    records_files: bool = False  # whether to list the files that the reference opens, for resuming


@dataclass(frozen=True)
class _Outputs:
    """The outputs of one case, from each source that a verdict may compare."""

    actuals: Sequence[Array]  # the outputs under test: the device's if given, or else `results`
    results: Sequence[Array]  # from the emulation
    reference: Sequence[Array] | None  # from the user's reference function
    float64: Callable[[], Sequence[Array]]  # runs the program in float64 when it is first called


class Harness:
    """Turns a task into a record for each of its cases."""

    def __init__(
        self, batcher: Batcher, settings: JudgingSettings, reference: Callable[..., Any] | None
    ) -> None:
        self.batcher = batcher
        self.settings = settings
        self.reference = reference

    def __call__(self, task: Task) -> list[Record]:
        step = task.bucket.members
        batches = (task.cases[start : start + step] for start in range(0, len(task.cases), step))
        return [record for batch in batches for record in self._run_isolating_errors(task, batch)]

    def _run_isolating_errors(self, task: Task, cases: Sequence[Case]) -> list[Record]:
        """Run a batch. If that raises, run each case alone, so that one cannot fail the others."""
        try:
            return self._run_batch(task, cases)
        except Exception as problem:
            if len(cases) > 1:
                return [record for case in cases for record in self._run_isolating_errors(task, [case])]
            refusal = problem if isinstance(problem, Error) else error("internal", repr(problem))
            return [refused(cases[0], self.batcher.parameters, refusal.diagnostics)]

    def _run_batch(self, task: Task, cases: Sequence[Case]) -> list[Record]:
        batcher = self.batcher
        records: dict[int, Record] = {}
        jobs: dict[int, Job] = {}
        for number, case in enumerate(cases):
            job = self._job(task.bucket, case)
            if _has_error(job.checked.findings):
                records[number] = refused(case, batcher.parameters, job.checked.findings, _keys(job.checked))
            else:
                jobs[number] = job
        outcomes = batcher.run(task.bucket, list(jobs.values())) if jobs else []

        @functools.cache
        def all_in_float64() -> dict[int, Sequence[Array]]:
            precise = batcher.run_in_float64(task.bucket, list(jobs.values()))
            return {number: each.results for number, each in zip(jobs, precise, strict=True)}

        def float64(number: int) -> Sequence[Array]:
            return all_in_float64()[number]

        for (number, job), outcome in zip(jobs.items(), outcomes, strict=True):
            case = cases[number]
            if outcome.fault:
                errors = [outcome.fault]
            else:
                try:
                    precise = functools.partial(float64, number)
                    records[number] = self._judged(task, case, job, outcome.results, precise)
                    continue
                except Error as refusal:
                    errors = refusal.diagnostics
                    case = dataclasses.replace(case, must_be_refused=False)  # it ran, and only judging failed
            found = [*job.checked.findings, *errors]
            records[number] = refused(case, batcher.parameters, found, _keys(job.checked))
        return [records[number] for number in range(len(cases))]

    def _job(self, bucket: Bucket, case: Case) -> Job:
        """Check a case and make its arguments. If its sizes already give an error, no arguments are made."""
        checked = self.batcher.check(case.sizes)
        found = self._with_strictness(checked.findings)
        if self.settings.strict:  # otherwise the report gives these once
            found += self._with_strictness(self.batcher.warnings())
        arrays = []
        if not _has_error(found):
            arrays = self._with_special_recipes(case).arguments(checked.parameters)
            found += self._with_strictness(self.batcher.run_findings(bucket, Job(checked, arrays)))
        return Job(dataclasses.replace(checked, findings=found), arrays)

    def arguments(self, case: Case) -> list[Array]:
        if case.refusal:
            raise case.refusal
        return self._with_special_recipes(case).arguments(self.batcher.check(case.sizes).parameters)

    def _with_special_recipes(self, case: Case) -> Case:
        """Give a recipe to each argument that has none and needs its own, as an index needs a range."""
        pairs = zip(self.batcher.parameters, case.recipes, strict=True)
        may_index = any(each.shape is not None and not each.dtype.is_float and not own for each, own in pairs)
        if not may_index and not self.batcher.uses_cube:
            return case
        found = inspector_of(self.batcher.runnable, with_scalars(case.sizes)).special_recipes()
        recipes = tuple(own or found.get(number) for number, own in enumerate(case.recipes))
        return dataclasses.replace(case, recipes=recipes)

    def _with_strictness(self, found: Sequence[Diagnostic]) -> list[Diagnostic]:
        """Return the findings, with each warning as an error if the sweep is strict."""
        if self.settings.strict:
            return [dataclasses.replace(each, severity="error") for each in found]
        return list(found)

    def _judged(
        self,
        task: Task,
        case: Case,
        job: Job,
        results: Sequence[Array],
        float64: Callable[[], Sequence[Array]],
    ) -> Record:
        """Write the golden of a case that has run, if that is asked for, and judge the case."""
        settings = self.settings
        names = job.checked.outputs
        _check_expected(case, job.checked, results)
        inspector = inspector_of(self.batcher.runnable_for(task.bucket), job.arrays)
        golden_bounds = functools.cache(inspector.bounds)
        if settings.golden_folder and not task.is_shrinking:
            write_golden(
                inspector,
                settings.golden_folder,
                settings.golden_format,
                case,
                results,
                float64,
                golden_bounds,
            )
        actuals = (
            judging.of_device(settings.device_outputs, case.name, names, results)
            if settings.device_outputs
            else results
        )
        reference = self.reference and judging.of_function(self.reference, job.arrays, names, results)
        outputs = _Outputs(actuals, results, reference, float64)
        if settings.standard:
            judged = self._by_standard(settings.standard, inspector, outputs)
        else:
            bounds = functools.partial(self.batcher.bounds, task.bucket, job, golden_bounds)
            judged = self._by_default(names, inspector, outputs, bounds)
        return _record(case, job.checked, judged, actuals)

    def _by_default(
        self, names: Sequence[str], inspector: Inspector, outputs: _Outputs, bounds: FindBounds
    ) -> list[judging.Judged]:
        """Judge each output by what rounding can explain, which is the rule when no standard is chosen."""
        bound = on_demand(bounds)
        if outputs.reference is None and not self.settings.device_outputs:
            return [
                judging.against_float64(actual, outputs.float64()[number], functools.partial(bound, number))
                for number, actual in enumerate(outputs.actuals)
            ]
        labels = inspector.labels() if self.batcher.judges_with_labels else None
        questions = []
        for number, name in enumerate(names):
            label = labels[number] if labels else None
            expected = Expected(outputs.results[number], label, functools.partial(bound, number))
            another = outputs.reference[number] if outputs.reference else None
            questions.append(Question(name, outputs.actuals[number], expected, another))
        return judging.by_default(
            questions, outputs.float64, rules_of(self.settings.unordered), lambda: inspector
        )

    def _by_standard(
        self, standard: Standard, inspector: Inspector, outputs: _Outputs
    ) -> list[judging.Judged]:
        """Judge each output by one of the vendor's precision standards."""
        goldens, seconds = self._goldens_for(standard, outputs)
        labels = functools.cache(inspector.labels)
        judged = []
        for number, (actual, golden, second) in enumerate(
            zip(outputs.actuals, goldens, seconds, strict=True)
        ):
            quantised = not numbers.dtype_of(actual).is_float and labels()[number].quantised
            verdict = judge(actual, golden, standard, second=second, quantised=quantised)
            judged.append(judging.Judged(verdict, golden))
        return judged

    def _goldens_for(
        self, standard: Standard, outputs: _Outputs
    ) -> tuple[Sequence[Array], Sequence[Array | None]]:
        """Return two lists by output: the golden, and a second implementation's result or None.

        The "dual" standards (L0, L1 and L2) compare the error of the output under test with the error of the
        second implementation.
        """
        results = outputs.results
        if standard.rule == "dual":
            pairs = zip(outputs.reference or results, results, strict=True)
            return outputs.float64(), [numbers.narrowed(x, numbers.dtype_of(like)) for x, like in pairs]
        if outputs.reference is not None:
            return outputs.reference, [None] * len(results)
        if not self.settings.device_outputs:
            return outputs.float64(), [None] * len(results)
        return outputs.float64() if standard.wants_float64 else results, results


def _record(
    case: Case, checked: Checked, judged: Sequence[judging.Judged], actuals: Sequence[Array]
) -> Record:
    """Return the record of a case that ran. `judged` and `actuals` have an entry for each output."""
    misses = {
        name: each.miss(actual)
        for name, each, actual in zip(checked.outputs, judged, actuals, strict=True)
        if not each.verdict.passed
    }
    is_undecided = bool(misses) and all(each.verdict.word != "FAIL" for each in judged)
    cause = ""
    if case.must_be_refused:
        cause = "it ran, and the table expects a refusal"
    elif misses:
        cause = f"{'undecided' if is_undecided else 'wrong'} {', '.join(misses)}"
        if checked.keys:
            cause += f" under tiling key {_keys(checked)}"
    status: Literal["fail", "pass"] = "fail" if cause else "pass"
    notes = [*(f"{name}: {miss}" for name, miss in misses.items()), findings_text(checked.findings)]
    errors = [each.verdict.errors for each in judged]
    return Record(
        status="error" if is_undecided else status,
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


def _has_error(found: Sequence[Diagnostic]) -> bool:
    return any(finding.severity == "error" for finding in found)


def _keys(checked: Checked) -> str:
    """Return the tiling keys as results.csv shows them: one for each kernel, joined by "+"."""
    return "+".join(map(str, checked.keys))


def _check_expected(case: Case, checked: Checked, results: Sequence[Array]) -> None:
    """Refuse a row whose outputs are not the kernel's. It would otherwise pass as if it had been run."""
    if len(case.expected) > len(results):
        raise error("shape", f"the table has {len(case.expected)} outputs, and the kernel {len(results)}")
    if len(case.expected) < len(results):
        return
    for name, stated, result in zip(checked.outputs, case.expected, results, strict=True):
        dtype = numbers.dtype_of(result)
        has_type = result.dtype == "float64" or is_alike(stated.dtype, dtype)  # float64 mode widens any float
        if not has_type or _squeezed(stated.shape or ()) != _squeezed(result.shape):
            table = f"{type_name(stated.dtype or dtype)} of shape {stated.shape}"
            message = f"the table has {name} as {table}, and the kernel as {result.dtype} {result.shape}"
            raise error("shape", message)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
