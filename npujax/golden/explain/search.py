"""Explains each output: locates its differences, and searches for their causes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.case import Case
from npujax.golden.explain import patterns, uncleared
from npujax.golden.explain.causes import Inquiry, run_causes, run_magnifiers
from npujax.golden.explain.explanation import Explanation, Judged, located
from npujax.golden.numbers import Array
from npujax.golden.subject import GraphSubject, KernelSubject, Subject

_LARGE = 1 << 20  # elements, from which on a run for each cause takes long
_NEARLY_ALL = 0.9


def explanations(
    judged: Sequence[Judged], case: Case, open_subject: Callable[[], Subject | None], explain: bool | None
) -> list[Explanation]:
    """Try causes for the outputs that fail or, as `explain` says, for all or none."""
    found = [located(each, case) for each in judged]
    inquiries: dict[int, Inquiry] = {}
    for key, each in enumerate(judged):
        is_asked = not each.verdict.passed if explain is None else explain
        if is_asked and found[key].differing:
            # What rounding explains needs no cause, and a large output is not run again for what is allowed.
            only_wrong = not explain and (each.is_by_rounding or each.actual.size >= _LARGE)
            inquiries[key] = _inquiry(each, found[key], only_wrong)
        elif explain is None and found[key].hidden:  # a warning says what fills its place, with no run
            inquiry = _inquiry(each, found[key], only_wrong=True)
            inquiry.try_patterns(_misplaced(each, case))
            found[key] = dataclasses.replace(found[key], causes=inquiry.causes)
    if not inquiries:
        return found

    subject = functools.cache(open_subject)
    sums = _summed_outputs(case, subject)
    runnable: dict[int, Inquiry] = {}
    for key, inquiry in inquiries.items():
        number = judged[key].number
        _guess_first(inquiry, judged[key], found[key], case, number in sums)
        if number is not None and inquiry.is_open:
            runnable[number] = inquiry
    obstacles = _run_hypotheses(runnable, case, subject) if runnable else []
    for key, inquiry in inquiries.items():
        number = judged[key].number
        _guess_last(inquiry, judged[key], case, number in sums)
        found[key] = _concluded(found[key], inquiry, obstacles if number in runnable else [], number in sums)
    return found


def _concluded(found: Explanation, inquiry: Inquiry, obstacles: Sequence[str], is_sum: bool) -> Explanation:
    unexplained_wrong = numbers.count_both(inquiry.open, found.masks.wrong)
    notes = list(obstacles) if inquiry.is_open else []
    if is_sum and unexplained_wrong + found.never_written > _NEARLY_ALL * inquiry.actual.size:
        notes.append(
            "this output is a sum, and would be wrong all over if the device's was not cleared first"
        )
    return dataclasses.replace(
        found,
        causes=inquiry.causes,
        tried=list(dict.fromkeys(code for codes in inquiry.tried for code in codes.split("+"))),
        unexplained=int(np.count_nonzero(inquiry.open)),
        unexplained_wrong=unexplained_wrong,
        notes=notes,
    )


def _inquiry(judged: Judged, found: Explanation, only_wrong: bool) -> Inquiry:
    masks = found.masks
    written = masks.differing ^ masks.never_written if found.never_written else masks.differing
    wrong = judged.spoiled if found.hidden and not found.wrong else masks.wrong
    return Inquiry(judged.actual, judged.golden, written, wrong, masks.never_written, only_wrong)


def _summed_outputs(case: Case, open_subject: Callable[[], Subject | None]) -> set[int]:
    """Return the numbers of the outputs that a device builds up by adding into them."""
    from npujax.golden.explain import graph_faults, kernel_faults

    sums = {number for number in range(len(case.outputs)) if uncleared.starts_from_zero(case, number)}
    try:
        subject = open_subject()
        if isinstance(subject, GraphSubject):
            sums |= graph_faults.summed_outputs(subject.program._planner.graph)
        elif isinstance(subject, KernelSubject):
            arrays = [each.array for each in case.inputs]
            sums |= kernel_faults.summed_outputs(subject.program.describe(arrays).analysis)
    except Error:  # `_run_hypotheses` meets it again, and reports it
        pass
    return sums


def _misplaced(judged: Judged, case: Case) -> Callable[[Array, Array, Array], Iterable[patterns.Pattern]]:
    return functools.partial(patterns.misplaced, output=judged.output, inputs=case.inputs)


def _guess_first(inquiry: Inquiry, judged: Judged, found: Explanation, case: Case, is_sum: bool) -> None:
    """Try the causes that need no run and are hard to mistake."""
    if numbers.dtype_of(judged.actual).is_float:
        inquiry.try_zeros()
    if is_sum:
        inquiry.try_patterns(functools.partial(uncleared.leftovers, is_known_sum=True))
    if found.places or found.hidden:  # arithmetic seldom goes wrong in one place alone
        inquiry.try_patterns(_misplaced(judged, case))


def _guess_last(inquiry: Inquiry, judged: Judged, case: Case, is_sum: bool) -> None:
    """Try the causes that need no run, and say less than one that a run has found."""
    if not inquiry.is_open:
        return
    for code, text, change, values in patterns.rewritten_values(judged.golden, judged.output.reference):
        inquiry.try_values(code, text, values, change=change)
    inquiry.try_patterns(_misplaced(judged, case))
    inquiry.try_patterns(functools.partial(patterns.narrow_result, output=judged.output))
    if is_sum:
        inquiry.try_patterns(uncleared.other_start)
    elif "kernel" not in case.origin:
        inquiry.try_patterns(functools.partial(uncleared.leftovers, is_known_sum=False))


def _run_hypotheses(
    inquiries: dict[int, Inquiry], case: Case, open_subject: Callable[[], Subject | None]
) -> list[str]:
    """Return what kept causes from being tried."""
    try:
        subject = open_subject()
        if subject is None:
            return ["no causes were run: give the kernel, with --kernel or program="]
        if subject.options["mode"] == "float64":
            return ["no causes were run: a golden in float64 mode has no device order"]
        arrays = subject.bound([each.array for each in case.inputs])
        if _searched_by_rows(subject, arrays, [each.array for each in case.outputs], inquiries):
            return []
        base = subject.run(arrays)
        for number, inquiry in inquiries.items():
            if number >= len(base) or not _is_like(base[number], inquiry.base):
                return ["no causes were run: the kernel's outputs are not those of the golden"]
            text = "the golden is not what this kernel gives, and the device is"
            inquiry.try_values("golden", text, base[number])
            inquiry.base = base[number]
        if not _searched_by_rows(subject, arrays, base, inquiries):
            actuals = [inquiries[n].actual if n in inquiries else x for n, x in enumerate(base)]
            causes, magnifiers = subject.hypotheses(arrays, base, actuals)
            run_causes(causes, inquiries)
            run_magnifiers(magnifiers, inquiries)
    except Error as refusal:
        first = refusal.diagnostics[0]
        advice = f"; {first.help}" if first.help else ""
        return [f"not all causes were run: {first.message}{advice}"]
    return []


def _searched_by_rows(
    subject: Subject, arrays: Sequence[Array], base: Sequence[Array], inquiries: dict[int, Inquiry]
) -> bool:
    """Search a large graph on some of its rows, if those give the values that `base` has there."""
    from npujax.golden.explain.excerpt import excerpt_of

    excerpt = excerpt_of(subject, arrays, base, inquiries) if isinstance(subject, GraphSubject) else None
    if excerpt:
        excerpt.search(inquiries)
    return excerpt is not None


def _is_like(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape
