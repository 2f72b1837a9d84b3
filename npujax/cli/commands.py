"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from npujax.cli.flags import with_option_flags
from npujax.cli.reporting import exit_status, print_findings, print_json
from npujax.diagnostics import Error, KernelWarning

app = typer.Typer(
    help="Run Ascend NPU programs on JAX, with no card and no CANN.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Kernel = Annotated[str, typer.Argument(help="An .mlir file, or file.py:name for a PyPTO Pro kernel.")]
Entry = Annotated[str | None, typer.Option(help="The function to run, if the file has several.")]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", help="An .npy file for the next argument, or NAME=FILE.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="The next argument's shape, such as 8x4096, or NAME=SHAPE."),
]
Scalars = Annotated[
    list[str] | None, typer.Option("--scalar", help="The next scalar's value, or NAME=VALUE.")
]
TilingKey = Annotated[list[str] | None, typer.Option(help="A field of a kernel's tiling key: NAME=VALUE.")]
Datatypes = Annotated[list[str] | None, typer.Option(help="The type of a kernel's parameter: NAME=FP16.")]
MaxSteps = Annotated[int | None, typer.Option(help="The most iterations of a kernel's `while` loops.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the inputs that npujax makes.")]
Strict = Annotated[bool, typer.Option("--strict", help="Treat warnings as faults.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _open(
    kernel: str, entry: str | None, options: dict[str, Any], *flags: list[str] | None
) -> tuple[Any, Any]:
    from npujax.cli.arguments import Arguments, match_arguments
    from npujax.cli.sources import open_program
    from npujax.runtime.kernel_function import KernelFunction

    program = open_program(kernel, entry, options)
    inputs, shapes, scalars = (flag or [] for flag in flags)
    arguments = match_arguments(program._parameters(), inputs, shapes, scalars)
    if isinstance(program, KernelFunction):  # what it does with a tensor shows only once the shapes are known
        arguments = Arguments(program._parameters(*arguments.described()), arguments.known)
    return program, arguments


def _made(program: Any, arguments: Any, seed: int) -> list[Any]:
    """A kernel's scalars are often counts, so say which were drawn."""
    from npujax.runtime.kernel_function import KernelFunction

    arrays = arguments.made(seed)
    for each, known, array in zip(arguments.parameters, arguments.known, arrays, strict=True):
        if isinstance(program, KernelFunction) and each.shape is None and known is None:
            print(
                f"note: drew {each.name} = {array}; set it with --scalar {each.name}=VALUE", file=sys.stderr
            )
    return arrays


@app.command()
@with_option_flags
def golden(
    kernel: Kernel,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    *,
    entry: Entry = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    scalars: Scalars = None,
    tiling_key: TilingKey = None,
    datatype: Datatypes = None,
    max_steps: MaxSteps = None,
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

    from npujax.golden.files import write_array
    from npujax.golden.folder import check_free, whole_folder

    options |= {"tiling_key": tiling_key, "datatype": datatype, "max_steps": max_steps}
    program, arguments = _open(kernel, entry, options, inputs, shapes, scalars)
    check_free(out, replace=force)
    found = program.plan(*arguments.described()).diagnostics
    print_findings(found)
    if status := exit_status(found, strict=strict):
        raise typer.Exit(status)
    arrays = _made(program, arguments, seed)
    with warnings.catch_warnings(action="ignore", category=KernelWarning):  # they were printed above
        results = program(*arrays)
    names = f" ({', '.join(results)})" if isinstance(results, dict) else ""
    if not isinstance(results, tuple):
        results = tuple(results.values()) if isinstance(results, dict) else (results,)
    with whole_folder(out, replace=force) as folder:
        for kind, values in (("input", arrays), ("golden", results)):
            for number, value in enumerate(values):
                write_array(folder / f"{kind}_{number}.{file_format}", np.asarray(value))
    print(f"wrote {len(arrays)} input and {len(results)} golden files{names} to {out}")


@app.command()
@with_option_flags
def plan(
    kernel: Kernel,
    *,
    entry: Entry = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    scalars: Scalars = None,
    tiling_key: TilingKey = None,
    datatype: Datatypes = None,
    max_steps: MaxSteps = None,
    as_json: AsJson = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Show the fusion groups, tilings, schedules and UB maps.

    Example: npujax plan softmax.mlir --block-dim 20
    """
    options |= {"tiling_key": tiling_key, "datatype": datatype, "max_steps": max_steps}
    program, arguments = _open(kernel, entry, options, inputs, shapes, scalars)
    planned = program.plan(*(arguments.described() if inputs or shapes or scalars else ()))
    if as_json:
        print_json(planned.to_dict())
    else:
        print(planned)
    print_findings(planned.diagnostics)
    raise typer.Exit(exit_status(planned.diagnostics, strict=strict))


@app.command()
@with_option_flags
def check(
    kernel: Kernel,
    *,
    entry: Entry = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    scalars: Scalars = None,
    tiling_key: TilingKey = None,
    datatype: Datatypes = None,
    max_steps: MaxSteps = None,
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
        options |= {"tiling_key": tiling_key, "datatype": datatype, "max_steps": max_steps}
        program, arguments = _open(kernel, entry, options, inputs, shapes, scalars)
        found = program.plan(*arguments.described()).diagnostics
        found = found if exit_status(found) else api.check(program, *_made(program, arguments, seed))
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
