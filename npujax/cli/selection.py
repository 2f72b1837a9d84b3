"""The words that pick a kernel and its arguments, declared once for every command."""

import dataclasses
import inspect
import sys
from typing import Annotated, Any

import typer

from npujax.cli.flags import Datatype, Entry, KernelName, Repeated, TilingKey, data_recipes, gathering
from npujax.diagnostics import error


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

    @property
    def gives_arguments(self) -> bool:
        return bool(self.inputs or self.shapes or self.scalars)

    def open(self, options: dict[str, Any]) -> tuple[Any, Any]:
        """The program or the kernel's function, and its `Arguments`."""
        from npujax.cli.arguments import match_arguments
        from npujax.cli.sources import open_program
        from npujax.runtime.kernels.function import KernelFunction

        own = {"tiling_key": self.tiling_key, "datatype": self.datatype}
        program = open_program(self.kernel, self.entry, options | own)
        flags = (flag or [] for flag in (self.inputs, self.shapes, self.scalars))
        arguments = match_arguments(program._parameters(), *flags)
        if isinstance(program, KernelFunction):  # its use of a tensor shows only once the shapes are known
            arguments = dataclasses.replace(arguments, parameters=program._parameters(*arguments.described()))
        for each in arguments.parameters:
            if each.use == "written" and each.name in arguments.by_order:
                message = f"in order, an input file would go to {each.name}, which is only written"
                raise error("usage", message, help="give each file as --input NAME=FILE")
        return program, arguments


with_selection = gathering(
    "selection", Selection, before=list(inspect.signature(Selection).parameters.values())
)


def made_aloud(
    subject: Any, arguments: Any, seed: int, data: list[str] | None
) -> tuple[list[Any], list[Any]]:
    """Every argument as an array, and the recipes. A scalar is often a count, so say which were drawn."""
    from npujax.golden.making import draw

    arrays, recipes = draw(subject, arguments.known, seed, data_recipes(data))
    for each, known, array in zip(arguments.parameters, arguments.known, arrays, strict=True):
        if each.shape is None and known is None:
            print(
                f"note: drew {each.name} = {array}; set it with --scalar {each.name}=VALUE", file=sys.stderr
            )
    return arrays, recipes
