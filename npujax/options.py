"""The options that graphs and kernels share, with their defaults and their validation.

A user's keywords are checked once, in `Options.updated`, so all later code can trust the fields.
"""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Error, Location, did_you_mean, error
from npujax.targets import GRAPH_TARGET, Target, find_target

MODES = ("source", "compiled", "float64")
FUSION_OPTIONS = ("fusion_kind", "output_mode", "max_horizontal_fusion_size", "multi_kernel")
FOR_GRAPHS = (
    "multi_buffer",
    "count_buffer_dma_opt",
    "max_buffer_count_tuning",
    "deterministic",
    "symbol_analysis",
    "scheduler",
    "tile_sizes",
    "tiles_per_step",
    "max_constant_bytes",
    *FUSION_OPTIONS,
)
FOR_KERNELS = ("max_steps", "max_gradient_steps")
_FRAMES_PER_LEVEL = 25  # of Python's stack, to read and run one level of nesting
_DEEPEST = 1000  # much more would overflow the C stack


@dataclass(frozen=True)
class Options:
    """The options of one program, which docs/options.md explains. None selects its kind's default."""

    target: Target | None = None
    mode: str = "source"
    block_dim: int | None = None
    multi_buffer: bool = False
    count_buffer_dma_opt: bool = False
    max_buffer_count_tuning: int = 0
    deterministic: bool = True
    symbol_analysis: bool = False
    scheduler: Any = None  # an autoschedule.Scheduler
    tile_sizes: tuple[int, ...] | None = None
    saturate: bool = False
    contract: bool = False
    order_seed: int | None = None
    tiles_per_step: int | None = None
    max_bytes: int = 8 << 30
    max_file_bytes: int = 64 << 20
    max_constant_bytes: int = 16 << 20  # of one constant's text
    max_ops: int = 50_000
    max_nesting: int = 40

    @property
    def chip(self) -> Target:
        """The target, or the default one. A PyPTO kernel's options have another default."""
        return self.target or GRAPH_TARGET

    def updated(self, **given: Any) -> Options:
        """Return these options with a user's keywords applied; a None changes nothing."""
        for name in given:
            if name not in _CHECKS:
                hint = (
                    did_you_mean(name, self.suggested_names())
                    or f"the options are {', '.join(self.suggested_names())}"
                )
                raise error("usage", f"unknown option {name!r}", help=hint)
        checked: dict[str, Any] = {
            name: _CHECKS[name](name, value) for name, value in given.items() if value is not None
        }
        return dataclasses.replace(self, **checked)

    def suggested_names(self) -> list[str]:
        """Return the options to list when a user gives an unknown one."""
        return list(_CHECKS)


def past_limit(name: str, options: Options, what: str, at: Location | None = None, **details: Any) -> Error:
    """Return the error for exceeding the option `name`. `what` reads like "the file has more bytes"."""
    hint = f"raise it with {name} or --{name.replace('_', '-')}"
    return error("limit", f"{what} than the limit of {getattr(options, name):,}", at, help=hint, **details)


def check_file_size(size: int, file: str, options: Options) -> None:
    if size > options.max_file_bytes:
        raise past_limit("max_file_bytes", options, "the file has more bytes", file=file)


def too_deep(what: str, options: Options, at: Location | None, **details: Any) -> Error:
    return past_limit("max_nesting", options, f"{what} are nested deeper", at, **details)


def _target(name: str, value: object) -> Target:
    return value if isinstance(value, Target) else find_target(str(value))


def _mode(name: str, value: object) -> object:
    if value not in MODES:
        raise error("usage", f"mode must be one of {', '.join(MODES)}, not {value!r}")
    return value


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise error("usage", f"{name} must be True or False, not {value!r}")
    return value


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise error("usage", f"{name} must be an integer, not {value!r}")
    return int(value)


def _positive(name: str, value: object) -> int:
    number = _integer(name, value)
    if number < 1:
        raise error("usage", f"{name} must be at least 1, not {number}")
    return number


def _depth(name: str, value: object) -> int:
    """Check a nesting limit. One above the default also raises Python's recursion limit to match."""
    depth = _positive(name, value)
    if depth > _DEEPEST:
        raise error("usage", f"{name} can be at most {_DEEPEST:,}, not {depth:,}")
    if depth > Options.max_nesting:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), depth * _FRAMES_PER_LEVEL))
    return depth


def affordable_nesting() -> int:
    """Return the largest `max_nesting` that leaves Python's recursion limit as it is."""
    return max(Options.max_nesting, sys.getrecursionlimit() // _FRAMES_PER_LEVEL)


def _sizes(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise error("usage", f"{name} must be a sequence of integers, not {value!r}")
    return tuple(_positive(f"each of {name}", size) for size in value)


_CHECKS = {
    "target": _target,
    "mode": _mode,
    "block_dim": _positive,
    "multi_buffer": _switch,
    "count_buffer_dma_opt": _switch,
    "max_buffer_count_tuning": _integer,
    "deterministic": _switch,
    "symbol_analysis": _switch,
    "scheduler": lambda name, value: value,
    "tile_sizes": _sizes,
    "saturate": _switch,
    "contract": _switch,
    "order_seed": _integer,
    "tiles_per_step": _positive,
    "max_bytes": _positive,
    "max_file_bytes": _positive,
    "max_constant_bytes": _positive,
    "max_ops": _positive,
    "max_nesting": _depth,
}
