"""What a sweep keeps of a case: one row of plain values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import WRONG_CALL, Diagnostic
from npujax.runtime.parameters import Parameter
from npujax.sweeps.cases import Case

Status = Literal["pass", "fail", "error", "skipped"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "skipped")
_NOT_THE_KERNELS = ("internal", "file", "usage", "limit", "unsupported")  # a card would not refuse for these


@dataclass(frozen=True, slots=True)
class Record:
    """The fields are the columns of results.csv. A new one goes last, with a default: see docs/formats.md."""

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
    return "x".join(map(str, size)) or "scalar" if isinstance(size, tuple) else str(size)


def described(case: Case, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """The columns that need no run."""
    sizes, recipes = (zip(parameters, each, strict=False) for each in (case.sizes, case.recipes))
    drawn = {each.name: str(recipe) for each, recipe in recipes if recipe}
    return {
        "case": case.name,
        "shapes": " ".join(f"{each.name}={shape_text(size)}" for each, size in sizes if size is not None),
        "data": " ".join(f"{name}={recipe}" for name, recipe in drawn.items()),
        "edges": "; ".join(case.edges),
    }


def findings_text(found: Sequence[Diagnostic]) -> str:
    def line(finding: Diagnostic) -> str:
        place = (
            f"{finding.file}:{finding.line}: " if finding.line else f"{finding.file}: " * bool(finding.file)
        )
        who = f" (block {finding.block}, thread {finding.thread})" * (finding.thread is not None)
        return f"{place}{finding.severity}[{finding.code}]: {' '.join(finding.message.split())}{who}"

    return " | ".join(map(line, found))


def refused(
    case: Case, parameters: Sequence[Parameter], found: Sequence[Diagnostic], keys: str = ""
) -> Record:
    """A fault of the kernel fails a case. One that could not be run or judged is an error."""
    first = next(finding for finding in found if finding.severity == "error")
    status: Status = "error" if first.code in WRONG_CALL or first.code == "internal" else "fail"
    cause = first.code + (f" at line {first.line}" if first.line else "")
    if case.must_be_refused and first.code not in _NOT_THE_KERNELS:
        status, cause = "pass", ""
    columns = described(case, parameters)
    return Record(status=status, cause=cause, tiling_key=keys, diagnostics=findings_text(found), **columns)
