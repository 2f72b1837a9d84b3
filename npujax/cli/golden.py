"""`npujax golden`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from npujax.cli.flags import Data, Seed, Strict, assignments, with_option_flags
from npujax.cli.reporting import exit_status, print_findings, working
from npujax.cli.selection import Selection, draw_and_tell, with_selection
from npujax.diagnostics import Diagnostic


@with_option_flags()
@with_selection
def golden(
    selection: Selection,
    *,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    seed: Seed = 0,
    data: Data = None,
    file_format: Annotated[
        str, typer.Option("--format", help="npy, bin (as the CANN samples), pt, ttk, ttk-npy or ttk-pt.")
    ] = "npy",
    case: Annotated[
        str | None, typer.Option(help="TTK's testcase_name; by default the kernel's name.")
    ] = None,
    rename: Annotated[list[str] | None, typer.Option(help="Give a file another name: OLD=NEW.")] = None,
    values: Annotated[
        list[str] | None, typer.Option("--value", help="Also write this value of a graph, or all.")
    ] = None,
    float64: Annotated[bool, typer.Option(help="Write the float64 reference.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Replace a golden that is already there.")] = False,
    strict: Strict = False,
    options: dict[str, Any],
) -> None:
    """Check and run a kernel, and write its inputs and goldens.

    Example: npujax golden softmax.mlir --shape 8x4096 --out golden
    """
    from npujax.golden.formats import Format
    from npujax.golden.kinds import inspector_of
    from npujax.golden.making import full_case
    from npujax.golden.summary import printable, type_of
    from npujax.golden.writer import check_free, write_case

    said: list[Diagnostic] = []

    def report(*found: Diagnostic) -> None:
        """Print the findings that are new, and end the command if any is a fault."""
        print_findings([finding for finding in found if finding not in said])
        said.extend(found)
        status = exit_status(found, strict=strict)
        if status:
            raise typer.Exit(status)

    runnable, arguments = selection.open(options)
    form = Format(
        file_format, runnable.name if case is None else case, assignments("--rename", rename, "OLD=NEW")
    )
    check_free(out, form, force=force)
    report(*runnable.plan(*arguments.described()).diagnostics)
    arrays, recipes = draw_and_tell(runnable, arguments, seed, data)
    inspector = inspector_of(runnable, arrays)
    with working("checking"):
        report(*inspector.findings())
    names = [name.strip() for text in values or () for name in text.split(",")]
    with working("running"):
        made = full_case(inspector, recipes, seed=seed, values=names, float64=float64, report=report)
    with working("writing"):
        write_case(out, made, form, force=force)
    files = form.files(made)
    outputs = ", ".join(each.name for each in made.outputs)
    print(printable(f"wrote {len(arrays)} input and {len(made.outputs)} golden files ({outputs}) to {out}"))
    for number, each in enumerate(made.outputs):
        print(printable(f"  {files['golden', number]}: {type_of(each.array)}, {each.label}"))
        if each.nonfinite_note:
            print(printable(f"note: in {each.name}, {each.nonfinite_note}"), file=sys.stderr)
    for number, array in enumerate(made.values.values()):
        print(printable(f"  {files['value', number]}: {type_of(array)}"))
