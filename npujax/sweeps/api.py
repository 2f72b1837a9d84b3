"""`npujax.sweep`."""

from __future__ import annotations

import ast
import copyreg
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.pypto.source import Source
from npujax.runtime.runnable import Runnable
from npujax.sweeps import runners
from npujax.sweeps.cases import Case
from npujax.sweeps.engine import Engine, Judge, judge_of
from npujax.sweeps.kinds import batcher_of
from npujax.sweeps.report import Report
from npujax.sweeps.running import Request, run_sweep
from npujax.sweeps.selection import select, whole_number

PathLike = str | os.PathLike[str]


def sweep(
    program: Any,
    cases: int | PathLike | Sequence[Any] | None = None,
    *,
    out: PathLike | None = None,
    seed: int = 0,
    shapes: Mapping[str, Any] | None = None,
    scalars: Mapping[str, Any] | None = None,
    data: Mapping[str, str] | str | None = None,
    max_elements: int | None = None,
    encoding: str | None = None,
    standard: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    reference: Callable[..., Any] | None = None,
    outputs: PathLike | None = None,
    goldens: str | None = None,
    strict: bool = False,
    unordered: bool = False,
    allow_skipped: bool = False,
    only: str | Sequence[str] = (),
    failed: bool = False,
    force: bool = False,
    shrink: bool = True,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Plan, check, run and judge many cases of a graph or a kernel. A case that fails raises nothing.

    `cases` is a number of cases to generate, the path of a table, or a list whose members are a shape,
    a sequence of arguments (shapes, arrays or scalars), or a dict of them by name.
    With `out`, the sweep writes results.csv there, and goes on from where it stood if it was stopped.
    """
    batcher = batcher_of(program, **options)
    folder = None if out is None else Path(out)
    if reference is not None and not callable(reference):
        raise error("usage", f"reference must be a function, not {type(reference).__name__}")
    settings = judge_of(
        standard, thresholds or {}, outputs, goldens, folder, strict=strict, unordered=unordered
    )
    engine = Engine(batcher, settings, reference)
    selected = select(
        batcher,
        cases,
        seed=seed,
        shapes=shapes,
        scalars=scalars,
        data=data,
        max_elements=max_elements,
        encoding=encoding,
    )
    count = None if workers is None else whole_number("workers", workers, 1)

    def runner() -> runners.Runner:
        if ray is None:
            return runners.Threads(engine, count)
        copyreg.pickle(Source, _packed)
        return runners.Ray(functools.partial(_reopened, batcher.runnable, settings, reference), ray, count)

    def command(case: Case, is_shrunk: bool) -> str:
        words = [f"only={case.name!r}"]
        if is_shrunk:
            words += (f"{name}={value!r}" for name, value in case.pinned(batcher.parameters).items() if value)
        return f"npujax.sweep(..., {', '.join(words)})"

    names = [only] if isinstance(only, str) else list(only)
    request = Request(runner, command, folder, names, failed, force, shrink, progress, allow_skipped)
    return run_sweep(engine, selected, request)


def _packed(source: Source) -> tuple[Any, ...]:
    """Pickle a kernel's source without its whole module. A worker needs only what its annotations name."""
    annotations = filter(None, (getattr(node, "annotation", None) for node in ast.walk(source.tree)))
    parts = (
        part
        for annotation in (*annotations, source.tree.returns)
        if annotation
        for part in ast.walk(annotation)
    )
    named = {part.id for part in parts if isinstance(part, ast.Name)}
    state = {key: value for key, value in vars(source).items() if key not in ("captured", "annotation_names")}
    state["_factory_names"] = {
        name: value for name, value in source.annotation_names.items() if name in named
    }
    return object.__new__, (Source,), state


def _reopened(runnable: Runnable, settings: Judge, reference: Callable[..., Any] | None) -> Engine:
    return Engine(batcher_of(runnable), settings, reference)
