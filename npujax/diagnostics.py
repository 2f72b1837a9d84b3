"""Errors and warnings as plain data, and the one exception that carries them.

Every part of npujax reports a problem as a `Diagnostic`, so that the library, the command and its JSON output
all show the same code, place and advice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from unicodedata import east_asian_width

Severity = Literal["error", "warning"]
# Tells apart the findings of one code that npujax itself acts on. Users see only the code.
Subcode = Literal[
    "past-argument",
    "unfinished-check",
    "dropped-casts",
    "undefined-name",
    "load-leaves-tile",
    "use-leaves-tile",
    "stalled-core",
]

# These say that the call or its input was wrong. Every other code is a finding about the kernel.
WRONG_CALL = frozenset(
    {"syntax", "unsupported", "type", "shape", "limit", "usage", "file", "schedule", "pipeline"}
)

_SHOWN = 240  # characters on each side of the column: a line that holds a constant can run to megabytes


@dataclass(frozen=True)
class Location:
    """A place in the user's source. Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1
    text: str = ""  # the whole source line


@dataclass(frozen=True)
class Diagnostic:
    """One finding: what went wrong, where, and what to try next."""

    code: str
    severity: Severity
    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None
    source: str | None = None
    help: str | None = None
    block: int | None = None
    thread: int | None = None
    index: tuple[int, ...] | None = None
    byte_range: tuple[int, int] | None = None  # start, and one past the end
    count: int = 1  # how often it was found at this line
    subcode: Subcode | None = dataclasses.field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["subcode"]
        return fields

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        heading = f"{self.severity}[{self.code}]: {self.message}"
        lines = [f"{place}: {heading}" if place else heading]
        ids = {"block": self.block, "thread": self.thread}
        lane = ", ".join(f"{name} {number}" for name, number in ids.items() if number is not None)
        if self.source:
            excerpt, indent = _excerpt(self.source, self.column or 1)
            lines += [f"{self.line:>5} | {excerpt}", f"      | {indent}^ {lane}".rstrip()]
        elif lane:
            lines.append(f"in {lane}")
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)


def _excerpt(line: str, column: int) -> tuple[str, str]:
    """Return the part of a line around a column, and the white space that puts a caret under that column."""
    before = line[: column - 1]
    after = line[column - 1 :]
    if len(before) > _SHOWN:
        before = f"...{before[-_SHOWN:]}"
    if len(after) > _SHOWN:
        after = f"{after[:_SHOWN]}..."
    blanks = ("  " if east_asian_width(character) in "WF" else " " for character in before)
    indent = "".join(
        "\t" if character == "\t" else blank for character, blank in zip(before, blanks, strict=True)
    )
    return before + after, indent


class Error(Exception):
    """The exception that npujax raises. `diagnostics` holds the findings, and `str(error)` renders them."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class KernelWarning(UserWarning):
    """The category under which a call reports a kernel's warnings."""


_FILTERS = threading.RLock()


def announce(finding: Diagnostic, stacklevel: int) -> None:
    """Issue a KernelWarning. `stacklevel` counts from the caller, as that of `warnings.warn` does."""
    warnings.warn(str(finding), KernelWarning, stacklevel=stacklevel + 1)


@contextlib.contextmanager
def ignoring_warnings(module: str) -> Iterator[None]:
    """Ignore the Python warnings that a module issues.

    Threads take turns, because two that overlap in `catch_warnings` would leave their filter behind.
    """
    with _FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=module)
        yield


def diagnostic(
    code: str, message: str, at: Location | None = None, *, severity: Severity = "error", **details: Any
) -> Diagnostic:
    if at is None:
        return Diagnostic(code, severity, message, **details)
    return Diagnostic(code, severity, message, at.file, at.line, at.column, at.text, **details)


def warning(code: str, message: str, at: Location | None = None, **details: Any) -> Diagnostic:
    return diagnostic(code, message, at, severity="warning", **details)


def error(code: str, message: str, at: Location | None = None, **details: Any) -> Error:
    """Return the exception for one finding: `raise error(...)`."""
    return Error(diagnostic(code, message, at, **details))


_EXTRAS = {"torch": "torch", "ray": "ray", "openpyxl": "xlsx"}


def install_hint(problem: BaseException) -> str | None:
    """Return the pip command that helps, if the problem is that an optional package is missing."""
    extra = _EXTRAS.get(problem.name or "") if isinstance(problem, ModuleNotFoundError) else None
    return extra and f"pip install 'npujax[{extra}]'"


def optional_module(name: str, purpose: str) -> Any:
    """Import an optional package, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as problem:
        raise error("usage", f"{purpose} needs {name}: {problem}", help=install_hint(problem)) from None


@contextlib.contextmanager
def reading(file: str, if_not_text: str | None = None) -> Iterator[None]:
    """Turn a failure to read or to decode the file into a `file` error."""
    try:
        yield
    except OSError as problem:
        raise error("file", f"cannot read it: {problem.strerror}", file=file) from None
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error("file", "this is not UTF-8 text", file=file, line=line, help=if_not_text) from None


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 tile` or `2,048 tiles`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else None
