"""Prints findings, and turns them into the exit status."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from npujax.diagnostics import WRONG_CALL, Diagnostic

# The exit statuses.
FINE = 0
FAULT = 1  # of the kernel
WRONG = 2  # the call or its input
INTERRUPTED = 130


def exit_status(found: Sequence[Diagnostic], *, strict: bool = False) -> int:
    errors = {finding.code for finding in found if finding.severity == "error"}
    if errors & WRONG_CALL:
        return WRONG
    return FAULT if errors or (strict and found) else FINE


def print_findings(found: Sequence[Diagnostic]) -> None:
    for finding in found:
        print(finding, file=sys.stderr)


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """On a terminal, show what is under way and for how long."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), what, TimeElapsedColumn()
    console = Console(file=sys.stderr, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        progress.add_task(what, total=None)
        yield


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, ensure_ascii=False))
