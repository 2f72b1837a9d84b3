"""The words that pick a kernel and its arguments, declared once for every command."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from npujax.cli.flags import data_recipes
from npujax.diagnostics import error

MaxSteps = Annotated[int | None, typer.Option(help="The most iterations of a kernel's `while` loops.")]
_Repeated = list[str] | None


@dataclasses.dataclass(frozen=True)
class Selection:
    kernel: Annotated[str, typer.Argument(help="An .mlir file, or file.py:name for a PyPTO Pro kernel.")]
    entry: Annotated[
        str | None, typer.Option(help="The function to run; for a file of pieces also NUMBER or NUMBER:NAME.")
    ] = None
    inputs: Annotated[
        _Repeated,
        typer.Option(
            "--input", help="An .npy, .bin or .pt file for the next argument; NAME=FILE; or a folder."
        ),
    ] = None
    shapes: Annotated[
        _Repeated, typer.Option("--shape", help="The next argument's shape, such as 8x4096, or NAME=SHAPE.")
    ] = None
    scalars: Annotated[
        _Repeated, typer.Option("--scalar", help="The next scalar's value, or NAME=VALUE.")
    ] = None
    tiling_key: Annotated[_Repeated, typer.Option(help="A field of a kernel's tiling key: NAME=VALUE.")] = (
        None
    )
    datatype: Annotated[_Repeated, typer.Option(help="The type of a kernel's parameter: NAME=FP16.")] = None
    max_steps: MaxSteps = None

    @property
    def gives_arguments(self) -> bool:
        return bool(self.inputs or self.shapes or self.scalars)

    def open(self, options: dict[str, Any]) -> tuple[Any, Any]:
        """The program or the kernel's function, and its `Arguments`."""
        from npujax.cli.arguments import match_arguments
        from npujax.cli.sources import open_program
        from npujax.runtime.kernel_function import KernelFunction

        own = {"tiling_key": self.tiling_key, "datatype": self.datatype, "max_steps": self.max_steps}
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


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `Selection`. It receives them as its `selection`."""
    kind = inspect.Parameter.KEYWORD_ONLY
    fields = [each.replace(kind=kind) for each in inspect.signature(Selection).parameters.values()]
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "selection"]

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        selection = Selection(**{field.name: given.pop(field.name) for field in fields})
        command(selection, **given)

    wrapped.__signature__ = inspect.Signature([*fields, *own])  # type: ignore[attr-defined]
    return wrapped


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
