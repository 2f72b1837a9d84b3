"""Compares a case's outputs with what they should be."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from npujax.diagnostics import error
from npujax.golden import numbers
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import Bound
from npujax.golden.deciding import OpenInspector, Question, decide
from npujax.golden.files import read_exactly
from npujax.golden.formats import ttk_folder
from npujax.golden.numbers import Array
from npujax.golden.rounding import by_rounding, verdict_of
from npujax.golden.rules import Rules
from npujax.golden.standards import Standard
from npujax.golden.verdicts import Verdict, judge
from npujax.runtime.host import as_numpy

_EVERY_ELEMENT = Standard("mixed", {"share": 0.0})
_ONE_AT_A_TIME = threading.Lock()  # a user's function need not be safe for threads


@dataclass(frozen=True)
class Judged:
    """The verdict on one output of a case, with the golden that a message quotes."""

    verdict: Verdict
    golden: Array
    within_bound: int = 0  # elements that pass, though they lie outside the tolerance of `mixed`
    notes: tuple[str, ...] = ()

    def miss(self, actual: Array) -> str:
        """Return in words how an output that did not pass has missed."""
        checks = "; ".join(str(check) for check in self.verdict.checks if not check.passed)
        errors = self.verdict.errors
        first = int(np.argmax(self.verdict.outside)) if errors.outside else errors.worst
        index = [int(n) for n in np.unravel_index(first, actual.shape)]
        found = f"element {index} is {actual.flat[first]!s} and should be {self.golden.flat[first]!s}"
        return "; ".join(filter(None, [checks, found, self.verdict.undecided, *self.notes]))


def against_float64(actual: Array, precise: Array, bound: Callable[[], Bound | None]) -> Judged:
    """Judge an emulated output against the float64 result `precise`, with no device or reference.

    An element fails only if it is outside both the tolerance of the standard `mixed` and the rounding bound.
    The emulation rounds as a faultless device does, so the costly bound is computed only if `mixed` fails.
    """
    mixed = judge(actual, precise, _EVERY_ELEMENT)
    if mixed.passed or bound() is None:
        return Judged(mixed, precise)
    rounding = by_rounding(actual, Expected(precise, bound=bound))
    outside = np.zeros(actual.size, bool) if rounding.undecided else rounding.outside & mixed.outside
    return _with_figures(verdict_of(actual, precise, outside), actual, precise, precise)


def by_default(
    questions: Sequence[Question],
    precise: Callable[[], Sequence[Array]],
    rules: Rules,
    open_inspector: OpenInspector,
) -> list[Judged]:
    """Judge each output by what rounding can explain, given a device's outputs or a reference function.

    The error figures of results.csv are measured against the reference if there is one. Otherwise they are
    measured against float64, which `precise` computes, or against the golden if the elements were reordered.
    """
    answers = decide(questions, rules, open_inspector)
    judged = []
    for number, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        assert answer is not None and question.actual is not None
        if question.another is not None:
            against = question.another
        else:
            against = answer.golden if question.is_reordered else precise()[number]
        found = _with_figures(answer.verdict, question.actual, answer.golden, against)
        judged.append(dataclasses.replace(found, notes=answer.notes))
    return judged


def _with_figures(verdict: Verdict, actual: Array, golden: Array, against: Array) -> Judged:
    """Return the verdict with its error figures measured against `against`. Pass or fail stays."""
    mixed = judge(actual, against, _EVERY_ELEMENT)
    errors = dataclasses.replace(mixed.errors, outside=verdict.errors.outside)
    within_bound = int(np.count_nonzero(mixed.outside & ~verdict.outside))
    return Judged(dataclasses.replace(verdict, errors=errors), golden, within_bound)


def of_function(
    function: Callable[..., Any], arrays: Sequence[Array], names: Sequence[str], like: Sequence[Array]
) -> list[Array]:
    """Call the user's reference function, and return its results in the form of the outputs `like`.

    The function gets copies of `arrays`, since a kernel's reference may well write into its arguments.
    """
    try:
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            given = function(*(np.array(x) if x.ndim else x[()] for x in arrays))
    except (Exception, SystemExit) as problem:
        raise error("usage", f"the reference raised {type(problem).__name__}: {problem}") from None
    if isinstance(given, Mapping):
        given = [given[name] for name in names if name in given]
    elif given is None:
        given = []
    results = given if isinstance(given, tuple | list) else [given]
    if len(results) != len(like):
        raise error("usage", f"the reference must return {', '.join(names)}, but gave {len(results)} of them")
    return [_comparable(*each) for each in zip(results, names, like, strict=True)]


def _comparable(result: Any, name: str, like: Array) -> Array:
    """Return a reference's result in a type that can be compared with the output `like`, or raise."""
    golden = np.asarray(as_numpy(result, name, None))
    if golden.shape != like.shape:
        raise error(
            "shape", f"the reference gives {name} the shape {golden.shape}, and the kernel {like.shape}"
        )
    is_float = numbers.dtype_of(golden).is_float
    if numbers.dtype_of(like).is_float:
        return golden if golden.dtype == like.dtype else numbers.wide(golden)
    with np.errstate(invalid="ignore"):
        converted = golden.astype(like.dtype)  # wider integers wrap, as the kernel's do
    if (is_float or like.dtype == bool) and not np.array_equal(converted, golden):
        raise error("type", f"the reference gives {name} values that no {like.dtype.name} has")
    return converted


def folder_name(case: str) -> str:
    """Return a case's name with the characters quoted that could lead out of a folder."""
    return re.sub(r'^\.|[/\\:*?"<>|%\x00-\x1f]', lambda found: quote(found[0], "").replace(".", "%2E"), case)


def output_files(folder: Path, case: str) -> list[Path]:
    """Return the files in `folder` that may hold a device's outputs for this case."""
    name = folder_name(case)
    own = folder / name if os.path.isdir(folder / name) else folder / ttk_folder(case)
    files = [*own.glob("output*"), *(own / "output").glob("output*")]
    files += (folder / f"{name}{suffix}" for suffix in (".npy", ".bin", ".pt"))
    return sorted(path for path in files if path.is_file())


def of_device(folder: Path, case: str, names: Sequence[str], like: Sequence[Array]) -> list[Array]:
    """Read the outputs that the device wrote for a case. `like` gives the shape and type of each."""
    files = output_files(folder, case)
    results = []
    for number, (name, array) in enumerate(zip(names, like, strict=True)):
        alone = f"|output|{re.escape(folder_name(case))}" if len(like) == 1 else ""
        # A result that MLIR calls %1 need not be output 1.
        by_name = "" if name.isdecimal() else f"|output_{re.escape(name)}"
        pattern = re.compile(rf"output_?{number}(_.*)?{by_name}{alone}")
        found = [path for path in files if pattern.fullmatch(path.stem)]
        if len(found) != 1:
            wanted = folder / folder_name(case) / f"output_{number}"
            message = f"{' and '.join(path.name for path in found)} both" if found else "no file here"
            raise error("file", f"{message} can be this output (.npy, .bin or .pt)", file=str(wanted))
        results.append(np.array(read_exactly(found[0], numbers.dtype_of(array), array.shape)))
    return results
