"""The flags that stand for options, declared once for every command."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from npujax.diagnostics import error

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
}


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option. It receives those that were given as its `options`."""

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        options = {name: value for name in _OPTIONS if (value := given.pop(name)) is not None}
        command(**given, options=options)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text, rich_help_panel="Emulation")],
        )
        for name, (kind, text) in _OPTIONS.items()
    ]
    wrapped.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    return wrapped


def sizes(text: str, flag: str) -> tuple[int, ...]:
    """Read `8x4096`, `8,4096` or `[8, 4096]`; `scalar` or nothing is rank 0."""
    inner = text.strip().strip("[]()").lower().replace("x", ",").replace("\N{MULTIPLICATION SIGN}", ",")
    parts = [] if inner in ("", "scalar") else [part.strip() for part in inner.removesuffix(",").split(",")]
    if not all(part.isdecimal() for part in parts):
        raise error("usage", f"{flag} takes sizes such as 8x4096, not {text!r}")
    return tuple(map(int, parts))
