"""The statements that make array values, and move them between variables and tiles.

A tile operation reads regions, computes on arrays, and writes regions. `Apply`, `Cast`, `Bitcast`, `Load`,
`Store` and `Require` take arrays too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from npujax.kernel.ir.statement import Effect, EffectKind, Leaf, Pure
from npujax.kernel.ir.values import Region, Value, ValueMap, Var
from npujax.ops.dtypes import DType

Attribute = int | str | DType | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Iota(Pure):
    """Gives each element its index along `axis`."""

    axis: int

    def operands(self) -> tuple[Value, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class CreateMask(Pure):
    """Gives a mask that is true for the first `sizes[axis]` elements along every axis."""

    sizes: tuple[Value, ...]

    def operands(self) -> tuple[Value, ...]:
        return self.sizes

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, sizes=tuple(map(change, self.sizes)))


@dataclass(frozen=True, eq=False)
class Select(Pure):
    """Takes each element from `chosen` where `condition` holds, and else from `otherwise`."""

    condition: Value
    chosen: Value
    otherwise: Value

    def operands(self) -> tuple[Value, ...]:
        return (self.condition, self.chosen, self.otherwise)

    def map_operands(self, change: ValueMap) -> Self:
        condition, chosen, otherwise = map(change, self.operands())
        return replace(self, condition=condition, chosen=chosen, otherwise=otherwise)


@dataclass(frozen=True, eq=False)
class Call(Leaf):
    """Applies a row of `ops.array_ops.ARRAY_OPS`, such as a reduction or a sort."""

    outputs: tuple[Var, ...]
    op: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Attribute]  # the keywords of the row's rule
    # The rule takes arrays of one axis, and runs for each position along the axes before the last.
    is_by_rows: bool = False

    def results(self) -> tuple[Var, ...]:
        return self.outputs

    def operands(self) -> tuple[Value, ...]:
        return self.inputs

    def effects(self) -> tuple[Effect, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, inputs=tuple(map(change, self.inputs)))


@dataclass(frozen=True, eq=False)
class Unstack(Leaf):
    """Gives each entry of `value` along an axis. The outputs keep that axis with size 1, or lack it.

    `value` may stem from an arm that the lane has not taken. Then the lane does not read the outputs.
    """

    outputs: tuple[Var, ...]
    value: Value
    axis: int  # negative, so that it stays right when an axis is added in front

    def results(self) -> tuple[Var, ...]:
        return self.outputs

    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def effects(self) -> tuple[Effect, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, value=change(self.value))


@dataclass(frozen=True, eq=False)
class ReadRegion(Leaf):
    """Reads a tile as an array of its view's shape. Elements outside the valid region may hold anything."""

    result: Var
    region: Region

    def results(self) -> tuple[Var, ...]:
        return (self.result,)

    def operands(self) -> tuple[Value, ...]:
        return self.region.operands()

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.READ, self.region.view),)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, region=self.region.map_operands(change))


@dataclass(frozen=True, eq=False)
class WriteRegion(Leaf):
    """Writes the valid region of a tile, to whose shape `value` broadcasts. The rest becomes undefined."""

    region: Region
    value: Value
    is_padding: bool = False  # if true, a later load of part of the tile leaves these bytes defined

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return (*self.region.operands(), self.value)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.WRITE, self.region.view),)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, region=self.region.map_operands(change), value=change(self.value))


@dataclass(frozen=True, eq=False)
class Invalidate(Leaf):
    """Says that the chip uses a region as scratch space. Its bytes stay as they are here."""

    region: Region

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return self.region.operands()

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.INVALIDATE, self.region.view),)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, region=self.region.map_operands(change))
