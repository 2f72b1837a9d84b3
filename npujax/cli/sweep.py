"""`npujax sweep`."""

import contextlib
import dataclasses
import functools
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from npujax.cli.flags import (
    Datatype,
    Entry,
    Grid,
    KernelName,
    Repeated,
    Threads,
    TilingKey,
    threshold_values,
    with_option_flags,
)
from npujax.cli.reporting import FAULT, FINE, WRONG
from npujax.diagnostics import error


def _flag(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


_CASES = functools.partial(_flag, "Cases")
_JUDGE = functools.partial(_flag, "Judging")
_RUN = functools.partial(_flag, "Running")


@with_option_flags()
def sweep(
    kernel: KernelName,
    table: Annotated[
        Path | None, typer.Argument(help="PyPTO's or TTK's CSV or xlsx; ATK's or msOpST's JSON.")
    ] = None,
    *,
    out: Annotated[
        Path | None, typer.Option(help="The folder of results.csv. A sweep there is resumed.")
    ] = None,
    cases: Annotated[int | None, _CASES("Generate so many cases.", min=1)] = None,
    encoding: Annotated[
        str | None, _CASES("Of the table, if not UTF-8: gbk for Chinese Excel's CSV.")
    ] = None,
    seed: Annotated[int, _CASES("The seed of the shapes and the inputs.", min=0)] = 0,
    max_elements: Annotated[int | None, _CASES("Of a generated tensor; 2,097,152 by default.", min=1)] = None,
    shape: Annotated[Repeated, _CASES("Fix or tie sizes: x=Nx4096. Names in capitals vary.")] = None,
    scalar: Annotated[Repeated, _CASES("A scalar's value: eps=1e-6, or count=N*D.")] = None,
    data: Annotated[
        Repeated, _CASES("How to draw an input: NAME=0,99. With no name, every float input.")
    ] = None,
    only: Annotated[Repeated, _CASES("Run just this case, or those that match a pattern with *.")] = None,
    write_cases: Annotated[Path | None, _CASES("Write the cases to this CSV file, to run on a card.")] = None,
    dialect: Annotated[Literal["ttk", "pypto"], _CASES("Of the table that is written.")] = "ttk",
    standard: Annotated[str | None, _JUDGE("One of the vendor's, in place of the default, rounding.")] = None,
    threshold: Annotated[Repeated, _JUDGE("Override one of the standard's: rtol=1e-3.")] = None,
    reference: Annotated[str | None, _JUDGE("file.py:function, which takes the kernel's arguments.")] = None,
    outputs: Annotated[Path | None, _JUDGE("Judge the device's outputs: FOLDER/CASE/output_0.bin.")] = None,
    goldens: Annotated[str | None, _JUDGE("Write each case's golden, as npy, bin, pt or ttk.")] = None,
    strict: Annotated[bool, _JUDGE("Treat warnings as faults.", "--strict")] = False,
    unordered: Annotated[
        bool, _JUDGE("Let the elements that atomics place stand in any order.", "--unordered")
    ] = False,
    allow_skipped: Annotated[
        bool, _JUDGE("Pass though cases of other types or formats were skipped.", "--allow-skipped")
    ] = False,
    workers: Annotated[int | None, _RUN("By default, one for each core or GPU.", min=1)] = None,
    ray: Annotated[str | None, _RUN("The address of a Ray cluster.")] = None,
    failed: Annotated[
        bool, _RUN("Rerun the cases that went wrong, and any that are out of date.", "--failed")
    ] = False,
    force: Annotated[bool, _RUN("Discard the results that are in the folder.", "--force")] = False,
    shrink: Annotated[bool, _RUN("Shrink failing generated cases.")] = True,
    entry: Entry = None,
    tiling_key: TilingKey = None,
    datatype: Datatype = None,
    grid: Grid = None,
    threads: Threads = None,
    options: dict[str, Any],
) -> None:
    """Run and judge many cases, from a table or generated, and write results.csv.

    Example: npujax sweep rms_norm.mlir --cases 5000 --out results
    """
    from npujax.sweeps import runners
    from npujax.sweeps.goldens import as_rows
    from npujax.sweeps.harness import judging_settings
    from npujax.sweeps.records import shape_text
    from npujax.sweeps.running import Request, run_sweep
    from npujax.sweeps.selection import select
    from npujax.sweeps.tables.writing import write_table

    if (table is None) == (cases is None):
        raise error("usage", "give either a table of cases or --cases N")
    if write_cases and write_cases.exists() and (not force or (table and write_cases.samefile(table))):
        raise error("file", "it is already there", file=str(write_cases), help="choose another name")
    options |= {"tiling_key": tiling_key, "datatype": datatype, "grid": grid, "threads": threads}
    settings = judging_settings(
        standard, threshold_values(threshold), outputs, goldens, out, strict=strict, unordered=unordered
    )
    source = _Source(kernel, entry, options, reference, settings)
    harness = source.harness()
    parameters = harness.batcher.parameters
    dynamic = [each.name for each in parameters if not each.has_static_shape]
    selected = select(
        harness.batcher,
        table or cases,
        seed=seed,
        shapes=_named("--shape", shape, dynamic),
        scalars=_named("--scalar", scalar, [each.name for each in parameters if each.shape is None]),
        data=_named("--data", data, [""]),
        max_elements=max_elements,
        encoding=encoding,
    )
    if write_cases:
        rows = as_rows(harness.batcher, selected.cases)
        quoted = write_table(write_cases, rows, harness.batcher.runnable.name, dialect)
        print(f"wrote the cases to {write_cases}")
        if quoted:
            print(
                f"note: names such as {quoted[0]!r} got an apostrophe, to stay text in a spreadsheet. "
                "A card's tools take it for a part of the name, so rename those cases to use their goldens"
            )
        if out is None:
            return
    flags = {"entry": entry, "cases": cases, "seed": seed or None, "max_elements": max_elements, **options}
    flags |= {"standard": standard, "threshold": threshold, "reference": reference, "outputs": outputs}
    flags["strict"] = strict or None
    flags["encoding"] = encoding
    flags["unordered"] = unordered or None

    def repeating(chosen: Mapping[str, Any]) -> str:
        """Return the command line that runs this sweep again, with the `chosen` flags added."""
        files = [kernel, str(table)] if table else [kernel]
        return shlex.join(["npujax", "sweep", *files, *_words(flags | dict(chosen))])

    usual = repeating({"shape": shape, "scalar": scalar, "data": data})

    def command(case: Any, is_shrunk: bool) -> str:
        start = usual
        if is_shrunk:
            pinned = {
                keyword.removesuffix("s"): [f"{name}={shape_text(value)}" for name, value in by_name.items()]
                for keyword, by_name in case.pinned(parameters).items()
            }
            start = repeating(pinned)
        return f"{start} {shlex.join(_words({'only': case.name}))}"

    def runner() -> runners.Runner:
        if ray:
            return runners.Ray(source.portable(harness.batcher.runnable), ray, workers)
        return runners.Processes(source, workers)

    request = Request(
        runner,
        command,
        out=out,
        only=only or (),
        failed=failed,
        force=force,
        shrink=shrink,
        progress=True,
        allow_skipped=allow_skipped,
    )
    report = run_sweep(harness, selected, request)
    print(report)
    if report.counts["skipped"] == len(report.results):
        raise typer.Exit(WRONG)
    raise typer.Exit(FINE if report.passed else FAULT)


@dataclasses.dataclass(frozen=True)
class _Source:
    """All that a worker needs to make a harness of its own."""

    kernel: str
    entry: str | None
    options: dict[str, Any]
    reference: str | None
    settings: Any
    graph: Any = None  # a `Program` that was sent along, so that its file need not be there
    folder: str | None = None  # from which the paths count

    def __call__(self) -> Any:
        """Return a worker's harness. The reference may import its neighbours as late as when it is called."""
        if self.reference:
            file = Path(self.folder or "", self.reference.rpartition(":")[0])
            sys.path.insert(0, str(file.resolve().parent))
        return self.harness()

    def harness(self) -> Any:
        from npujax.cli.sources import open_program, python_object
        from npujax.compat.script import as_on_a_card
        from npujax.sweeps.harness import Harness
        from npujax.sweeps.kinds import batcher_of

        with contextlib.chdir(self.folder) if self.folder else contextlib.nullcontext():
            program = self.graph or open_program(self.kernel, self.entry, self.options)
            function = None
            if self.reference:
                with as_on_a_card(Path(self.reference.rpartition(":")[0] or self.reference)):
                    function = python_object(self.reference)
                if not callable(function):
                    raise error("usage", f"{self.reference} is not a function")
        return Harness(batcher_of(program), self.settings, function)

    def portable(self, runnable: Any) -> "_Source":
        """Return the source for a cluster. A graph travels; Python files must lie at the same paths there."""
        from npujax.runtime.graphs.program import Program

        can_travel = isinstance(runnable, Program) and not self.options.get("scheduler")
        folder = None if can_travel and not self.reference else str(Path.cwd())
        return dataclasses.replace(self, graph=runnable if can_travel else None, folder=folder)


def _named(flag: str, texts: Sequence[str] | None, takers: Sequence[str]) -> dict[str, str]:
    """Return the values by name. Each text is NAME=VALUE, or a bare value for the next of `takers`."""
    pairs = [text.partition("=") for text in texts or ()]
    named = {name.strip() for name, equals, _ in pairs if equals}
    free = (name for name in takers if name not in named)
    found: dict[str, str] = {}
    for first, equals, value in pairs:
        name = first.strip().removeprefix("%") if equals else next(free, None)
        if name is None or name in found:
            raise error(
                "usage", f"{flag} takes NAME=VALUE, once for each name, not {first + equals + value!r}"
            )
        found[name] = value if equals else first
    return found


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield the words of a command line that gives these values. A None is left out."""
    for name, value in flags.items():
        flag = name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, bool):
                yield f"--{flag}" if each else f"--no-{flag}"
            elif each is not None:
                yield from (f"--{flag}", str(each))
