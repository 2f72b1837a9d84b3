"""The verdict on a device's outputs, and its explanation as text, JSON and HTML."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from npujax.diagnostics import error
from npujax.golden import numbers
from npujax.golden.case import Case, Output
from npujax.golden.deciding import Answer
from npujax.golden.explain.explanation import Explanation, Judged
from npujax.golden.explain.search import explanations
from npujax.golden.numbers import Array
from npujax.golden.standards import Standard
from npujax.golden.summary import summary
from npujax.golden.verdicts import judge
from npujax.runtime.runnable import Runnable

AGAINST = ("golden", "float64")


class Comparison:
    """What `npujax.compare` returns. It is true if every output passes.

    `str`, `to_dict` and `to_html` explain. Only they run the kernel again, to try causes.
    """

    def __init__(
        self,
        judged: Sequence[Judged],
        case: Case,
        open_runnable: Callable[[], Runnable | None],
        explain: bool | None,
    ) -> None:
        self._judged = judged
        self._case = case
        self._open_runnable = open_runnable
        self._explain = explain

    @property
    def passed(self) -> bool:
        return all(each.verdict.passed for each in self._judged)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<npujax.Comparison: {'passed' if self.passed else 'failed'}>"

    def __str__(self) -> str:
        return summary(self._judged, self._explanations)

    def to_dict(self) -> dict[str, Any]:
        """Return what `npujax compare --json` prints. A NaN or an infinity is a string in it."""
        outputs = list(map(_output_dict, self._judged, self._explanations))
        return _as_json({"passed": self.passed, "outputs": outputs})

    def to_html(self) -> str:
        """Return one page that needs no other file."""
        from npujax.golden.report import page

        return page(self._judged, self._explanations, self._case.origin)

    @cached_property
    def _explanations(self) -> list[Explanation]:
        return explanations(self._judged, self._case, self._open_runnable, self._explain)


def _output_dict(each: Judged, explanation: Explanation) -> dict[str, Any]:
    mixed = each.beside and each.beside()
    fields: dict[str, Any] = {
        "name": each.output.name,
        "dtype": each.actual.dtype.name,
        "shape": each.actual.shape,
        "label": each.output.label and each.output.label.kind,
        "against": "float64" if each.against is each.output.reference else "golden",
        **each.verdict.to_dict(),
        **explanation.to_dict(),
        "nonfinite": each.output.nonfinite_note,
        "notes": [*each.notes, *explanation.notes],
        "undecided": each.verdict.undecided,
        "mixed": mixed and mixed.to_dict(),
    }
    if mixed:  # readers count on the keys and types that `mixed` gave when it was the default
        fields["thresholds"] = dict(mixed.thresholds)
        fields["checks"] = [
            check | {"value": float(check["value"]), "limit": float(check["limit"])}
            for check in fields["checks"]
        ]
    return fields


def _as_json(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _as_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_as_json(each) for each in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _sets_ratios(standard: Standard) -> bool:
    return any(name.endswith("_ratio") for name in standard.overrides)


def judged_by_default(number: int | None, output: Output, actual: Array, answer: Answer) -> Judged:
    """Return an output with its default verdict. The `mixed` verdict is added lazily, for display."""
    beside = functools.cache(lambda: judged(number, output, actual, Standard(), None, None).verdict)
    shown = dataclasses.replace(output, array=answer.golden)
    return Judged(number, shown, actual, answer.golden, answer.verdict, answer.notes, beside)


def judged(
    number: int | None,
    output: Output,
    actual: Array,
    standard: Standard,
    against: str | None,
    second: Array | None,
) -> Judged:
    """Judge an output under a vendor's standard, against the golden or the float64 reference.

    The standard decides which, unless `against` does. If the golden itself would fail against float64, a
    device that fails too is judged against the golden instead.
    """
    golden = output.array
    reference = output.reference
    label = output.label
    is_float = numbers.dtype_of(actual).is_float
    if against not in (None, *AGAINST):
        raise error("usage", f"against must be {' or '.join(AGAINST)}, not {against!r}")
    if against == "float64" and is_float and reference is None and golden.itemsize < 8:
        raise error("usage", f"there is no float64 reference for {output.name}")

    def verdict(expected: Array, own: Standard = standard, *notes: str) -> Judged:
        other = golden if second is None and expected is reference and own.rule == "dual" else second
        found = judge(actual, expected, own, second=other, quantised=bool(label and label.quantised))
        return Judged(number, output, actual, expected, found, notes)

    if standard.rule == "dual" and is_float and label and label.moved and not _sets_ratios(standard):
        return verdict(golden, Standard("exact"), f"{standard.name} asks that moves and casts match exactly")
    if reference is None or against == "golden" or (against is None and not standard.wants_float64):
        return verdict(golden)
    first = verdict(reference)
    is_final = first.verdict.passed or against or standard.rule == "dual"
    if is_final or judge(golden, reference, standard).passed:
        return first
    note = (
        f"the kernel's own arithmetic misses {standard.name} against float64, so the device is held to the "
        "device-order golden; --against float64 insists"
    )
    return verdict(golden, standard, note)
