"""The words that pick a kernel and its arguments, declared once for every command."""

import dataclasses
import inspect
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npujax.cli.flags import (
    Datatype,
    Entry,
    Grid,
    KernelName,
    Repeated,
    Threads,
    TilingKey,
    data_recipes,
    gathering,
)
from npujax.diagnostics import error

if TYPE_CHECKING:
    from npujax.cli.arguments import Arguments
    from npujax.runtime.runnable import Runnable


@dataclasses.dataclass(frozen=True)
class Selection:
    kernel: KernelName
    entry: Entry = None
    inputs: Annotated[
        Repeated,
        typer.Option(
            "--input", help="An .npy, .bin or .pt file for the next argument; NAME=FILE; or a folder."
        ),
    ] = None
    shapes: Annotated[
        Repeated, typer.Option("--shape", help="The next argument's shape, such as 8x4096, or NAME=SHAPE.")
    ] = None
    scalars: Annotated[Repeated, typer.Option("--scalar", help="The next scalar's value, or NAME=VALUE.")] = (
        None
    )
    tiling_key: TilingKey = None
    datatype: Datatype = None
    grid: Grid = None
    threads: Threads = None

    @property
    def gives_arguments(self) -> bool:
        return bool(self.inputs or self.shapes or self.scalars)

    def open(self, options: dict[str, Any]) -> tuple["Runnable", "Arguments"]:
        """Return the program that is named, and what the flags say of its arguments."""
        from npujax.cli.arguments import match_arguments
        from npujax.cli.sources import open_program
        from npujax.runtime.graphs.program import Program

        own = {
            "tiling_key": self.tiling_key,
            "datatype": self.datatype,
            "grid": self.grid,
            "threads": self.threads,
        }
        runnable = open_program(self.kernel, self.entry, options | own)
        arguments = match_arguments(
            runnable.parameters(), self.inputs or [], self.shapes or [], self.scalars or []
        )
        if not isinstance(runnable, Program):  # a kernel's use of a tensor shows only at known shapes
            arguments = dataclasses.replace(arguments, parameters=runnable.parameters(*arguments.described()))
        for each in arguments.parameters:
            if each.use == "written" and each.name in arguments.by_order:
                message = f"in order, an input file would go to {each.name}, which is only written"
                raise error("usage", message, help="give each file as --input NAME=FILE")
        return runnable, arguments


with_selection = gathering(
    "selection", Selection, before=list(inspect.signature(Selection).parameters.values())
)


def draw_and_tell(
    runnable: "Runnable", arguments: "Arguments", seed: int, data: list[str] | None
) -> tuple[list[Any], list[Any]]:
    """Return the arrays and their recipes. A scalar is often a count, so print each that is drawn."""
    from npujax.golden.making import draw

    arrays, recipes = draw(runnable, arguments.known, seed, data_recipes(data))
    for each, known, array in zip(arguments.parameters, arguments.known, arrays, strict=True):
        if each.shape is None and known is None:
            print(
                f"note: drew {each.name} = {array}; set it with --scalar {each.name}=VALUE", file=sys.stderr
            )
    return arrays, recipes
