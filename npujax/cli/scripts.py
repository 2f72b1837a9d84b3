"""Runs a user's script for `npujax run`, and turns its end into the exit status."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npujax.cli.reporting import FAULT, FINE, exit_status, print_findings
from npujax.cli.sources import names_python
from npujax.compat.script import run_script
from npujax.diagnostics import Error, KernelWarning, error, install_hint

_PACKAGE = Path(__file__).parents[1]


def script_status(path: Path, arguments: Sequence[str], options: dict[str, Any], *, strict: bool) -> int:
    if path.suffix.lower() == ".mlir" or names_python(str(path)):
        what = "one kernel" if names_python(str(path)) else "a graph"
        other = (
            f"`npujax golden {path} --out DIR` runs it and writes its results; `npujax check` only checks it"
        )
        raise error("usage", f"npujax run takes a Python script, and {path} is {what}", help=other)
    try:
        with warnings.catch_warnings():
            if strict:
                warnings.simplefilter("error", KernelWarning)
            run_script(path, arguments, **options)
    except Error as refusal:
        _print_calls(refusal, path)
        print_findings(refusal.diagnostics)
        return exit_status(refusal.diagnostics)
    except KernelWarning as finding:
        _print_calls(finding, path)
        print(finding, file=sys.stderr)
        return FAULT
    except Exception as problem:
        hint = install_hint(problem)
        if hint:
            raise error("usage", str(problem), file=str(path), help=hint) from None
        frames = problem.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(path):
            frames = frames.tb_next
        traceback.print_exception(type(problem), problem, frames)
        return FAULT
    return FINE


def _print_calls(problem: Exception, path: Path) -> None:
    """Print the way through the user's code to the launch, which the diagnostic itself cannot know."""
    frames = traceback.extract_tb(problem.__traceback__)
    from_script = itertools.dropwhile(lambda frame: frame.filename != str(path), frames)
    theirs = list(itertools.takewhile(_is_outside_npujax, from_script))
    if theirs:
        print("Called from:\n", *traceback.format_list(theirs), sep="", end="", file=sys.stderr)


def _is_outside_npujax(frame: traceback.FrameSummary) -> bool:
    return _PACKAGE not in Path(frame.filename).parents
