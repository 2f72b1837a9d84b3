"""The statements that work on whole tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from npujax.kernel.ir.statement import Effect, EffectKind, Leaf
from npujax.kernel.ir.values import Region, Value, ValueMap, Var
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow, Rounding


@dataclass(frozen=True)
class Step:
    """A row of the op tables in a tile formula. A bare number stands for that operand."""

    op: str
    inputs: tuple[Formula, ...]


@dataclass(frozen=True)
class Convert:
    operand: Formula
    dtype: DType
    rounding: Rounding
    overflow: Overflow = Overflow.SATURATE


Formula = int | Step | Convert


@dataclass(frozen=True, eq=False)
class TileApply(Leaf):
    """A vector tile operation. It does nothing where the valid shape of `out` is empty."""

    name: str  # as the kernel calls it
    rule: str  # how to run it
    outs: tuple[Region, ...]
    inputs: tuple[Region | Value, ...]
    settings: tuple[Any, ...] = ()  # for the rule "map", a formula for each of `outs`
    scratch: tuple[Region, ...] = ()  # left undefined
    fault: tuple[str, str] | None = None  # a code, and a message over an element's value, row and column

    @property
    def out(self) -> Region:
        return self.outs[-1]

    @property
    def op(self) -> str:
        """The row of the op tables that gives the result, or else the name."""
        last = self.settings[-1] if self.rule == "map" else self.settings[0] if self.settings else None
        return last.op if isinstance(last, Step) else last if type(last) is str else self.name

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        parts = (*self.outs, *self.inputs, *self.scratch)
        return tuple(x for part in parts for x in (part.operands() if isinstance(part, Region) else (part,)))

    def effects(self) -> tuple[Effect, ...]:
        reads = (Effect(EffectKind.READ, x.view) for x in self.inputs if isinstance(x, Region))
        return (*reads, *(Effect(EffectKind.WRITE, x.view) for x in self.outs + self.scratch))

    def map_operands(self, change: ValueMap) -> Self:
        return replace(
            self,
            outs=tuple(x.map_operands(change) for x in self.outs),
            inputs=tuple(x.map_operands(change) if isinstance(x, Region) else change(x) for x in self.inputs),
            scratch=tuple(x.map_operands(change) for x in self.scratch),
        )
