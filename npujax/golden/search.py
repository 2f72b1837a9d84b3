"""Explains each output: locates its differences, and searches for their causes."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers, patterns
from npujax.golden.case import Case
from npujax.golden.causes import Inquiry, run_causes, run_magnifiers
from npujax.golden.explanation import Explanation, Judged, located
from npujax.golden.numbers import Array
from npujax.golden.subject import Subject


def explanations(
    judged: Sequence[Judged], case: Case, subject: Callable[[], Subject | None], explain: bool | None
) -> list[Explanation]:
    found = [located(each) for each in judged]
    is_wanted = any(not each.verdict.passed for each in judged) if explain is None else explain
    return with_causes(judged, found, case, subject) if is_wanted else found


def with_causes(
    judged: Sequence[Judged], found: Sequence[Explanation], case: Case, subject: Callable[[], Subject | None]
) -> list[Explanation]:
    inquiries: dict[int, Inquiry] = {}
    wrong: dict[int, Array] = {}
    for key, (each, explanation) in enumerate(zip(judged, found, strict=True)):
        if explanation.differing > explanation.never_written:
            blank, differing, wrong[key] = each.masks.never_written, each.masks.differing, each.masks.wrong
            if explanation.hidden and not explanation.wrong:
                wrong[key] = each.spoiled
            written = (
                numbers.piecewise(lambda a, b: a & ~b, differing, blank)
                if explanation.never_written
                else differing
            )
            inquiries[key] = inquiry = Inquiry(each.actual, each.golden, written, blank)
            if numbers.dtype_of(each.actual).is_float:
                inquiry.try_zeros()
    runnable = {
        number: inquiry for key, inquiry in inquiries.items() if (number := judged[key].number) is not None
    }
    for key, inquiry in inquiries.items():
        if found[key].places or found[key].hidden:  # arithmetic seldom goes wrong in one place alone
            inquiry.try_guesses(wrong[key], judged[key].output, case.inputs)
    notes = _run_trials(runnable, case, subject) if any(each.open.any() for each in runnable.values()) else []
    explained = list(found)
    for key, inquiry in inquiries.items():
        output = judged[key].output
        for code, text, change, values in (
            patterns.rewritten_values(judged[key].golden, output.reference) if inquiry.open.any() else ()
        ):
            inquiry.try_whole(code, text, values, change=change)
        inquiry.try_guesses(wrong[key], output, case.inputs)
        left = int(np.count_nonzero(inquiry.open))
        tried = list(dict.fromkeys(code for codes in inquiry.tried for code in codes.split("+")))
        explained[key] = dataclasses.replace(
            found[key], causes=inquiry.causes, tried=tried, unexplained=left, notes=notes if left else ()
        )
    return explained


def _run_trials(
    inquiries: dict[int, Inquiry], case: Case, open_subject: Callable[[], Subject | None]
) -> list[str]:
    """Return what kept causes from being tried."""
    try:
        if (subject := open_subject()) is None:
            return ["no causes were run: give the kernel, with --kernel or program="]
        if subject.options["mode"] == "float64":
            return ["no causes were run: a golden in float64 mode has no device order"]
        arrays = subject.bound([each.array for each in case.inputs])
        base = subject.run(arrays)
        for number, inquiry in inquiries.items():
            if number >= len(base) or (base[number].dtype, base[number].shape) != (
                inquiry.base.dtype,
                inquiry.base.shape,
            ):
                return ["no causes were run: the kernel's outputs are not those of the golden"]
            inquiry.try_whole(
                "golden", "the golden is not what this kernel gives, and the device is", base[number]
            )
            inquiry.base = base[number]
        actuals = [inquiries[number].actual if number in inquiries else x for number, x in enumerate(base)]
        causes, magnifiers = subject.trials(arrays, base, actuals)
        run_causes(causes, inquiries)
        run_magnifiers(magnifiers, inquiries)
    except Error as refusal:
        first = refusal.diagnostics[0]
        return [f"not all causes were run: {first.message}" + f"; {first.help}" * bool(first.help)]
    return []
