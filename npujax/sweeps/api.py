"""The Python entry point `npujax.sweep`, which turns its keywords into cases and runs them.

`cli/sweep.py` does the same for the command. It runs cases in processes, where this module uses threads.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.runtime.runnable import Runnable
from npujax.sweeps import runners
from npujax.sweeps.cases import Case
from npujax.sweeps.harness import Harness, JudgingSettings, judging_settings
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

    The manual's page on sweeps (docs/sweeps.md) has examples. These parameters choose the cases:

    - `cases` is a number of cases to generate, the path of a table, or a list whose members are a shape,
      a sequence of arguments (shapes, arrays or scalars), or a dict of them by name.
    - `shapes` and `scalars` fix or tie sizes, as in `{"x": "Nx4096"}`. Names in capitals vary.
    - `data` says how to draw inputs, as in `{"x": "normal:0,1"}`. A lone string serves every float input.
    - `seed` seeds the shapes and the inputs, and `max_elements` limits the size of a generated tensor.
    - `encoding` is the table's text encoding, if it is not UTF-8.

    These say how each case is judged:

    - `reference` is a function that takes the program's arguments and returns the expected outputs.
    - `outputs` is a folder that is read. It holds a device's results, as `CASE/output_0.bin`, and these
      are judged in place of the emulation's.
    - `standard` names one of the vendor's precision standards, and `thresholds` overrides its limits. By
      default, a case passes if rounding can explain its errors.
    - `strict` treats warnings as faults, and `unordered` lets elements that atomics place stand in any order.
    - `allow_skipped` lets the sweep pass though it skipped cases of other types or formats.

    These say what is stored, and what runs again:

    - `out` is a folder that is written. It gets results.csv, and a sweep that was stopped resumes from it.
    - `goldens` is a file format: "npy", "bin", "pt" or "ttk". It writes each case's golden under `out`.
    - `only` runs just the cases with these names or patterns, and `failed` just those that went wrong or
      are out of date. `force` discards the results that are in `out`.
    - `shrink` searches for smaller shapes at which failing generated cases still fail.

    `workers` is the number of batches of cases that run at once. They run on threads, or on the Ray cluster
    at the address `ray`. `progress` shows a progress bar. Other keywords are the program's options
    (docs/options.md).
    """
    batcher = batcher_of(program, **options)
    folder = None if out is None else Path(out)
    if reference is not None and not callable(reference):
        raise error("usage", f"reference must be a function, not {type(reference).__name__}")
    settings = judging_settings(
        standard, thresholds or {}, outputs, goldens, folder, strict=strict, unordered=unordered
    )
    harness = Harness(batcher, settings, reference)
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
    worker_count = None if workers is None else whole_number("workers", workers, 1)

    def runner() -> runners.Runner:
        if ray is None:
            return runners.Threads(harness, worker_count)
        make_harness = functools.partial(_worker_harness, batcher.runnable, settings, reference)
        return runners.Ray(make_harness, ray, worker_count)

    def command(case: Case, is_shrunk: bool) -> str:
        """Return the call that repeats one case, for the `command` column of results.csv."""
        words = [f"only={case.name!r}"]
        if is_shrunk:
            words += (f"{name}={value!r}" for name, value in case.pinned(batcher.parameters).items() if value)
        return f"npujax.sweep(..., {', '.join(words)})"

    names = [only] if isinstance(only, str) else list(only)
    request = Request(
        runner,
        command,
        out=folder,
        only=names,
        failed=failed,
        force=force,
        shrink=shrink,
        progress=progress,
        allow_skipped=allow_skipped,
    )
    return run_sweep(harness, selected, request)


def _worker_harness(
    runnable: Runnable, settings: JudgingSettings, reference: Callable[..., Any] | None
) -> Harness:
    """Build the harness on a Ray worker. A batcher's locks and compilations cannot be pickled."""
    return Harness(batcher_of(runnable), settings, reference)
