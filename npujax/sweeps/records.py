"""What a sweep keeps of a case: one row of plain values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import WRONG_CALL, Diagnostic
from npujax.runtime.runnable import Parameter
from npujax.sweeps.cases import Case

Status = Literal["pass", "fail", "error", "skipped"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "skipped")
# A card would not give these errors, so they do not pass a case that the table expects to be refused.
_EMULATOR_ERRORS = ("internal", "file", "usage", "limit", "unsupported")


@dataclass(frozen=True, slots=True)
class Record:
    """The result of one case, as a row of results.csv. docs/formats.md explains the columns.

    progress.sqlite stores the fields by position, so a new field goes last, and has a default.
    """

    case: str
    status: Status
    cause: str = ""  # shared by cases that went wrong in the same way
    shapes: str = ""
    data: str = ""
    tiling_key: str = ""
    edges: str = ""
    max_error: float | None = None
    mere: float | None = None
    mare: float | None = None
    outside: int | None = None
    within_bound: int | None = None
    diagnostics: str = ""
    shrunk: str = ""  # the smallest shapes that were found to fail alike
    command: str = ""

    @property
    def went_wrong(self) -> bool:
        return self.status in ("fail", "error")


def met_a_limit(record: Record) -> bool:
    """Whether a higher limit could change the record: a check was cut short, or a loop did not end."""
    return "[limit]" in record.diagnostics or "[no-progress]" in record.diagnostics


def shape_text(size: Any) -> str:
    """Return a shape as "8x64", or a scalar's value."""
    if not isinstance(size, tuple):
        return str(size)
    return "x".join(map(str, size)) or "scalar"


def described(case: Case, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Return the columns of a case's record that need no run."""
    sizes = zip(parameters, case.sizes, strict=False)
    recipes = zip(parameters, case.recipes, strict=False)
    return {
        "case": case.name,
        "shapes": " ".join(f"{each.name}={shape_text(size)}" for each, size in sizes if size is not None),
        "data": " ".join(f"{each.name}={recipe}" for each, recipe in recipes if recipe),
        "edges": "; ".join(case.edges),
    }


def findings_text(found: Sequence[Diagnostic]) -> str:
    """Return the findings on one line."""
    return " | ".join(map(_finding_text, found))


def _finding_text(finding: Diagnostic) -> str:
    message = " ".join(finding.message.split())
    text = f"{finding.severity}[{finding.code}]: {message}"
    if finding.thread is not None:
        text += f" (block {finding.block}, thread {finding.thread})"
    if finding.line:
        return f"{finding.file}:{finding.line}: {text}"
    return f"{finding.file}: {text}" if finding.file else text


def refused(
    case: Case, parameters: Sequence[Parameter], found: Sequence[Diagnostic], keys: str = ""
) -> Record:
    """Return the record of a case whose findings include an error.

    The status is "fail" for a fault of the kernel, and "error" for a wrong call or a fault of npujax. It is
    "pass" if the table expects the kernel to refuse the case.
    """
    first = next(finding for finding in found if finding.severity == "error")
    status: Status = "error" if first.code in WRONG_CALL or first.code == "internal" else "fail"
    cause = f"{first.code} at line {first.line}" if first.line else first.code
    if case.must_be_refused and first.code not in _EMULATOR_ERRORS:
        status = "pass"
        cause = ""
    columns = described(case, parameters)
    return Record(status=status, cause=cause, tiling_key=keys, diagnostics=findings_text(found), **columns)
