"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from npujax.cli.flags import with_option_flags
from npujax.cli.reporting import exit_status, print_findings, print_json
from npujax.cli.selection import MaxSteps, Selection, made_aloud, with_selection
from npujax.diagnostics import Error, KernelWarning

app = typer.Typer(
    help="Run Ascend NPU programs on JAX, with no card and no CANN.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Seed = Annotated[int, typer.Option(min=0, help="The seed of the inputs that npujax makes.")]
Strict = Annotated[bool, typer.Option("--strict", help="Treat warnings as faults.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
@with_option_flags
@with_selection
def golden(
    selection: Selection,
    *,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    seed: Seed = 0,
    file_format: Annotated[Literal["npy"], typer.Option("--format", help="The file format.")] = "npy",
    force: Annotated[bool, typer.Option("--force", help="Replace a golden that is already there.")] = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Check and run a kernel, and write its inputs and goldens.

    Example: npujax golden softmax.mlir --shape 8x4096 --out golden
    """
    import numpy as np

    from npujax.golden.case import Case, Input, Output
    from npujax.golden.formats import Format
    from npujax.golden.writer import check_free, write_case

    program, arguments = selection.open(options)
    check_free(out, Format(), replace=force)
    found = program.plan(*arguments.described()).diagnostics
    print_findings(found)
    if status := exit_status(found, strict=strict):
        raise typer.Exit(status)
    arrays = made_aloud(arguments, seed)
    with warnings.catch_warnings(action="ignore", category=KernelWarning):  # they were printed above
        results = program(*arrays)
    names = f" ({', '.join(results)})" if isinstance(results, dict) else ""
    if not isinstance(results, tuple):
        results = tuple(results.values()) if isinstance(results, dict) else (results,)
    inputs = tuple(Input(each.name, x) for each, x in zip(arguments.parameters, arrays, strict=True))
    outputs = tuple(Output(str(number), np.asarray(x)) for number, x in enumerate(results))
    write_case(out, Case(inputs, outputs), Format(file_format), replace=force)
    print(f"wrote {len(arrays)} input and {len(results)} golden files{names} to {out}")


@app.command()
@with_option_flags
@with_selection
def plan(
    selection: Selection,
    *,
    as_json: AsJson = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Show the fusion groups, tilings, schedules and UB maps.

    Example: npujax plan softmax.mlir --block-dim 20
    """
    program, arguments = selection.open(options)
    planned = program.plan(*(arguments.described() if selection.gives_arguments else ()))
    if as_json:
        print_json(planned.to_dict())
    else:
        print(planned)
    print_findings(planned.diagnostics)
    raise typer.Exit(exit_status(planned.diagnostics, strict=strict))


@app.command()
@with_option_flags
@with_selection
def check(
    selection: Selection,
    *,
    seed: Seed = 0,
    as_json: AsJson = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Report a kernel's faults and warnings, and write nothing.

    Example: npujax check softmax.mlir --shape 8x4096 --strict
    """
    from npujax.runtime import api

    try:
        program, arguments = selection.open(options)
        found = program.plan(*arguments.described()).diagnostics
        found = found if exit_status(found) else api.check(program, *made_aloud(arguments, seed))
    except Error as refusal:
        found = refusal.diagnostics
    if as_json:
        print_json({"diagnostics": [finding.to_dict() for finding in found]})
    elif not found:
        print("no faults found")
    print_findings(found)
    raise typer.Exit(exit_status(found, strict=strict))


@app.command(context_settings={"ignore_unknown_options": True})
def run(
    script: Annotated[Path, typer.Argument(help="A PyPTO Pro script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Its own arguments; all after `--` are.")
    ] = None,
    *,
    target: Annotated[str | None, typer.Option(help="The Ascend 950 part to stand in for.")] = None,
    order_seed: Annotated[int | None, typer.Option(help="Shuffle the order of atomics.")] = None,
    max_steps: MaxSteps = None,
    strict: Strict = False,
) -> None:
    """Run a script that imports pypto_pro and torch_npu, with no edit and no card.

    Example: npujax run affine.py --order-seed 1
    """
    from npujax.cli.scripts import script_status

    options = {"target": target, "order_seed": order_seed, "max_steps": max_steps}
    raise typer.Exit(script_status(script, arguments or [], options, strict=strict))


def main() -> None:
    try:
        app(prog_name="npujax")
    except Error as refusal:
        print_findings(refusal.diagnostics)
        sys.exit(exit_status(refusal.diagnostics))
