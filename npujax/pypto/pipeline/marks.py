"""What an author writes to ask for a pipeline, and what reading a kernel records of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import error
from npujax.kernel import ir
from npujax.pypto.types import is_integer
from npujax.targets import CoreKind

_STAGE_MARK = "is_pipeline_stage"


@dataclass(frozen=True)
class PipelineConfig:
    """Each stage runs `preload` iterations ahead of the next on its core. A list has one for each loop."""

    preload: int | Sequence[int] = 2

    def __post_init__(self) -> None:
        counts = self.preload if isinstance(self.preload, Sequence) else [self.preload]
        if not all(is_integer(count) and count >= 0 for count in counts):
            message = f"preload must be an integer of at least 0, or a list of them, not {self.preload!r}"
            raise error("usage", message)


def stage(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as a stage, and return it. In a kernel without `pipeline=` it is a plain function."""
    if not inspect.isfunction(function):
        raise error("usage", f"only a plain function can be a stage, not {function!r}")
    vars(function)[_STAGE_MARK] = True
    return function


def is_stage(function: Callable[..., Any]) -> bool:
    return _STAGE_MARK in vars(function)


@dataclass(frozen=True, eq=False)
class StageLabel(ir.Label):
    """The label of the `Scope` around one call of a stage. Nothing jumps to it."""

    name: str
    section: CoreKind | None
    has_result: bool
    takes_struct_array: bool


@dataclass(frozen=True)
class SharedGroup:
    """A tile group with `fwd_ids` or `bwd_ids`."""

    allocation: ir.Allocation
    cursor: ir.Var
    mutex_ids: tuple[tuple[int, ...], ...]
    forward_ids: tuple[int, ...]  # the cross-core flags that say that a slot is full
    backward_ids: tuple[int, ...]  # and those that say that it is free
