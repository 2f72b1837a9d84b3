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
from npujax.golden.kinds import inspector_of
from npujax.golden.numbers import Array
from npujax.runtime.runnable import Runnable

_LARGE = 1 << 20  # from this many elements on, a run for each cause takes long
_NEARLY_ALL = 0.9
_NOT_CLEARED = "this output is a sum, and would be wrong all over if the device's was not cleared first"
_ONLY_SHORTLIST = (
    "the values are far off and the kernel is long, so most losses of precision were not tried; "
    "to try them, give --explain or explain=True"
)

# Gives the program that made the golden, or None if it is not at hand.
OpenRunnable = Callable[[], Runnable | None]


def explanations(
    judged: Sequence[Judged], case: Case, open_runnable: OpenRunnable, explain: bool | None
) -> list[Explanation]:
    """Return an explanation of each output.

    Causes are tried for all outputs if `explain` is true, for none if it is false, and by default for those
    that fail. Patterns that are hard to mistake come first, then the hypotheses, then the other patterns.
    """
    found = [located(each, case) for each in judged]
    inquiries: dict[int, Inquiry] = {}  # by position in `judged`
    for position, each in enumerate(judged):
        is_asked = not each.verdict.passed if explain is None else explain
        if is_asked and found[position].differing:
            # What rounding explains needs no cause, and a large output is not run again for what is allowed.
            only_wrong = not explain and (each.is_by_rounding or each.actual.size >= _LARGE)
            inquiries[position] = _inquiry(each, found[position], only_wrong)
        # The output passes, but gets a warning. Try only the causes that need no run.
        elif explain is None and found[position].hidden:
            inquiry = _inquiry(each, found[position], only_wrong=True)
            inquiry.try_patterns(_misplaced(each, case))
            found[position] = dataclasses.replace(found[position], causes=inquiry.causes)
    if not inquiries:
        return found

    open_runnable = functools.cache(open_runnable)
    sums = _summed_outputs(case, open_runnable)
    to_run: dict[int, Inquiry] = {}  # by the number of the program's output
    for position, inquiry in inquiries.items():
        number = judged[position].number
        _try_obvious_patterns(inquiry, judged[position], found[position], case, number in sums)
        if number is not None and inquiry.is_open:
            to_run[number] = inquiry
    obstacles = _run_hypotheses(to_run, case, open_runnable, tries_all=bool(explain)) if to_run else []
    for position, inquiry in inquiries.items():
        number = judged[position].number
        _try_other_patterns(inquiry, judged[position], case, number in sums)
        found[position] = _concluded(
            found[position], inquiry, obstacles if number in to_run else [], number in sums
        )
    return found


def _concluded(found: Explanation, inquiry: Inquiry, obstacles: Sequence[str], is_sum: bool) -> Explanation:
    """Return the explanation with what the inquiry found. `obstacles` say why some causes were not run."""
    unexplained_wrong = numbers.count_both(inquiry.open, found.masks.wrong)
    notes = list(obstacles) if inquiry.is_open else []
    if is_sum and unexplained_wrong + found.never_written > _NEARLY_ALL * inquiry.actual.size:
        notes.append(_NOT_CLEARED)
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
    wrong = judged.badly_wrong if found.hidden and not found.wrong else masks.wrong
    has_bound = judged.is_by_rounding and judged.output.bound is not None and not judged.verdict.undecided
    is_bounded = only_wrong and has_bound
    return Inquiry(judged.actual, judged.golden, written, wrong, masks.never_written, only_wrong, is_bounded)


def _summed_outputs(case: Case, open_runnable: OpenRunnable) -> set[int]:
    """Return the numbers of the outputs that a device builds up by adding into them."""
    sums = {number for number in range(len(case.outputs)) if uncleared.starts_from_zero(case, number)}
    try:
        runnable = open_runnable()
        if runnable:
            sums |= inspector_of(runnable, [each.array for each in case.inputs]).summed_outputs()
    except Error:  # `_run_hypotheses` meets it again, and reports it
        pass
    return sums


def _misplaced(judged: Judged, case: Case) -> Callable[[Array, Array, Array], Iterable[patterns.Pattern]]:
    return functools.partial(patterns.misplaced, output=judged.output, inputs=case.inputs)


def _try_obvious_patterns(
    inquiry: Inquiry, judged: Judged, found: Explanation, case: Case, is_sum: bool
) -> None:
    """Try the causes that need no run and are hard to mistake."""
    if numbers.dtype_of(judged.actual).is_float:
        inquiry.try_zeros()
    if is_sum:
        inquiry.try_patterns(functools.partial(uncleared.leftovers, is_known_sum=True))
    if found.places or found.hidden:  # arithmetic seldom goes wrong in one place alone
        inquiry.try_patterns(_misplaced(judged, case))


def _try_other_patterns(inquiry: Inquiry, judged: Judged, case: Case, is_sum: bool) -> None:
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
    inquiries: dict[int, Inquiry], case: Case, open_runnable: OpenRunnable, *, tries_all: bool
) -> list[str]:
    """Try the causes that need a run, and return what kept any from being tried."""
    try:
        runnable = open_runnable()
        if runnable is None:
            return ["no causes were run: give the kernel, with --kernel or program="]
        if runnable.options.mode == "float64":
            return ["no causes were run: a golden in float64 mode has no device order"]
        inspector = inspector_of(runnable, runnable.arrays(*(each.array for each in case.inputs)))
        if inspector.search_excerpt([each.array for each in case.outputs], inquiries):
            return []
        base = inspector.run()
        for number, inquiry in inquiries.items():
            if number >= len(base) or not _is_like(base[number], inquiry.base):
                return ["no causes were run: the kernel's outputs are not those of the golden"]
            text = "the golden is not what this kernel gives, and the device is"
            inquiry.try_values("golden", text, base[number])
            inquiry.base = base[number]
        if inspector.search_excerpt(base, inquiries):
            return []
        actuals = [inquiries[n].actual if n in inquiries else x for n, x in enumerate(base)]
        shortlist = None if tries_all else inspector.shortlist(base, actuals)
        if shortlist is not None and all(each.is_far_off for each in inquiries.values()):
            run_causes(shortlist, inquiries)
            return [_ONLY_SHORTLIST]
        causes, magnifiers = inspector.hypotheses(base, actuals)
        run_causes(causes, inquiries)
        run_magnifiers(magnifiers, inquiries)
    except Error as refusal:
        first = refusal.diagnostics[0]
        advice = f"; {first.help}" if first.help else ""
        return [f"not all causes were run: {first.message}{advice}"]
    return []


def _is_like(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape
