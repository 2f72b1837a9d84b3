"""The flags that stand for options, declared once for every command."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from npujax.diagnostics import error
from npujax.options import FOR_GRAPHS, FOR_KERNELS

Command = Callable[..., None]
Repeated = list[str] | None

KernelName = Annotated[str, typer.Argument(help="An .mlir file, or file.py:name for a PyPTO Pro kernel.")]
Entry = Annotated[
    str | None, typer.Option(help="The function to run; for a file of pieces also NUMBER or NUMBER:NAME.")
]
TilingKey = Annotated[Repeated, typer.Option(help="A field of a kernel's tiling key: NAME=VALUE.")]
Datatype = Annotated[Repeated, typer.Option(help="The type of a kernel's parameter: NAME=FP16.")]
Grid = Annotated[str | None, typer.Option(help='The blocks of a kernel with mode="simt", such as 8x4.')]
Threads = Annotated[
    str | None, typer.Option(help="The threads of each block of such a kernel, such as 16x16.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the inputs that npujax makes.")]
Strict = Annotated[bool, typer.Option("--strict", help="Treat warnings as faults.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[
    Repeated, typer.Option(help="How to draw all inputs, or NAME=HOW: 0,99 or normal:0,1+outliers.")
]
StandardName = Annotated[
    str | None,
    typer.Option(
        "--standard",
        help="In place of the default, rounding: exact, mixed, mixed-v1, mere, L0, L1, L2, ulp or tolerance.",
    ),
]
Unordered = Annotated[
    bool, typer.Option("--unordered", help="Let the elements that atomics place stand in any order.")
]
Thresholds = Annotated[
    Repeated, typer.Option("--threshold", help="Override one of the standard's, such as rtol=1e-3.")
]

_OPTIONS: dict[str, tuple[type, str]] = {
    "target": (str, "The chip, by its vendor name, such as Ascend910B4."),
    "mode": (str, "source (the ops as written), compiled (after the compiler's rewrites) or float64."),
    "block_dim": (int, "The number of cores."),
    "tile_sizes": (str, "Force the tiles: one size for each anchor axis, such as 4x1024."),
    "scheduler": (str, "file.py:name, or PureElemwise."),
    "multi_buffer": (bool, "Give each load and store a second buffer."),
    "count_buffer_dma_opt": (bool, "Never reuse the buffer of a load or store."),
    "max_buffer_count_tuning": (int, "Add this to the buffer count."),
    "deterministic": (bool, "Keep each reduce on one core; on by default."),
    "symbol_analysis": (bool, "Tie dynamic sizes that are provably equal."),
    "fusion_kind": (str, "Fuse as this kind, such as ANY_PBR."),
    "output_mode": (str, "Results of a fused kernel: multi, single or single-aggr."),
    "max_horizontal_fusion_size": (int, "The most merges of independent groups; -1 for no limit."),
    "multi_kernel": (bool, "Fuse in rounds, into several kernels."),
    "saturate": (bool, "Set the chip's saturation flag for 16-bit floats."),
    "contract": (bool, "Fuse a*b+c, rounding once."),
    "order_seed": (int, "Shuffle what the hardware leaves unordered."),
    "tiles_per_step": (int, "The most tiles that run at once. It changes no result."),
    "max_bytes": (int, "Refuse tensors that take more than this in all; 8 GiB by default."),
    "max_file_bytes": (int, "Refuse a larger .mlir or .py file; 64 MiB by default."),
    "max_constant_bytes": (int, "Refuse a constant with a longer text; 16 MiB by default."),
    "max_ops": (int, "Refuse more ops, with calls inlined; 50,000 by default."),
    "max_nesting": (int, "Refuse deeper nesting; 40 by default."),
    "max_steps": (int, "The most iterations of a kernel's `while` loops."),
}


def with_option_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command a flag for these options, or for all. It receives those that were given as `options`."""
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(help=_whose(name) + text, rich_help_panel="Emulation")
            ],
        )
        for name, (kind, text) in _OPTIONS.items()
        if name in names or not names
    ]

    def options(**given: Any) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value is not None}

    return gathering("options", options, after=flags)


def _whose(option: str) -> str:
    """Return the start of a flag's help, if only one kind of program takes it."""
    if option in FOR_GRAPHS:
        return "(Graphs) "
    return "(PyPTO) " if option in FOR_KERNELS else ""


def gathering(
    name: str,
    gather: Callable[..., Any],
    before: Sequence[inspect.Parameter] = (),
    after: Sequence[inspect.Parameter] = (),
) -> Callable[[Command], Command]:
    """Show Typer more parameters, and pass the command what `gather` makes of them as its `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapped(**given: Any) -> None:
            gathered = gather(**{each.name: given.pop(each.name) for each in (*before, *after)})
            command(**given, **{name: gathered})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        shown = [each.replace(kind=each.KEYWORD_ONLY) for each in (*before, *own, *after)]
        wrapped.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        wrapped.__annotations__ = {each.name: each.annotation for each in shown}
        return wrapped

    return decorate


def assignments(flag: str, texts: Sequence[str] | None, form: str = "NAME=VALUE") -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or name in found:
            raise error("usage", f"{flag} takes {form}, once for each name, not {text!r}")
        found[name] = value
    return found


def data_recipes(texts: Sequence[str] | None) -> dict[str | None, str]:
    """Return the recipes of `--data` by argument, and under None the one for all."""
    named = assignments(
        "--data", [text if "=" in text else f"={text}" for text in texts or ()], "HOW or NAME=HOW"
    )
    return {name.removeprefix("%") or None: how for name, how in named.items()}


def threshold_values(texts: Sequence[str] | None) -> dict[str, float]:
    values = {}
    for name, text in assignments("--threshold", texts).items():
        try:
            values[name.replace("-", "_")] = float(text)
        except ValueError:
            raise error("usage", f"the threshold {name} must be a number, not {text!r}") from None
    return values


def sizes(text: str, flag: str) -> tuple[int, ...]:
    """Read `8x4096`, `8,4096` or `[8, 4096]`; `scalar` or nothing is rank 0."""
    inner = text.strip().strip("[]()").lower().replace("x", ",").replace("\N{MULTIPLICATION SIGN}", ",")
    parts = [] if inner in ("", "scalar") else [part.strip() for part in inner.removesuffix(",").split(",")]
    if not all(part.isdecimal() for part in parts):
        example = "x".join(part if part.isdecimal() else "64" for part in parts)
        hint = f"write a number for each size, as in {example}"
        raise error("usage", f"{flag} takes sizes such as 8x4096, not {text!r}", help=hint)
    return tuple(map(int, parts))
