"""The statements that compute values, and touch no memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Self

from npujax.kernel.ir.statement import Body, Effect, Leaf, Pure, walk
from npujax.kernel.ir.values import Value, ValueMap, Var
from npujax.ops.modes import Overflow, Rounding

WARP_SIZE = 32


@dataclass(frozen=True, eq=False)
class _Unary(Pure):
    value: Value

    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, value=change(self.value))


@dataclass(frozen=True, eq=False)
class _Nullary(Pure):
    def operands(self) -> tuple[Value, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Let(_Unary):
    """Defines `result` as a copy of `value`, which broadcasts to its shape."""


@dataclass(frozen=True, eq=False)
class Assign(_Unary):
    """Changes `result` in the lanes that get here, and in no others."""


@dataclass(frozen=True, eq=False)
class Cast(_Unary):
    """Converts each element to the type of `result`."""

    rounding: Rounding
    overflow: Overflow


@dataclass(frozen=True, eq=False)
class Bitcast(_Unary):
    """Reads the bits of each element as the type of `result`, which is as wide."""


@dataclass(frozen=True, eq=False)
class Apply(Pure):
    """Applies a row of `ops.elementwise.OPS` to inputs of one type, which broadcast as in NumPy."""

    op: str
    inputs: tuple[Value, ...]
    is_operator: bool = False  # a `//` or `%` of the kernel's own source
    # It returns its first operand for this shape, as a product with a stride of 1 does. It is emitted only so
    # that all shapes have the same statements.
    is_identity: bool = False

    def operands(self) -> tuple[Value, ...]:
        return self.inputs

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, inputs=tuple(map(change, self.inputs)))


class Coordinate(StrEnum):
    THREAD = auto()
    SUBBLOCK = auto()  # its place among the cores of its kind in its block
    IS_CUBE = auto()  # a boolean: whether its core is a Cube core
    BLOCK = auto()
    BLOCK_COUNT = auto()


@dataclass(frozen=True, eq=False)
class Position(_Nullary):
    """Tells a lane where it is in the grid."""

    of: Coordinate


@dataclass(frozen=True, eq=False)
class WarpFunction(Leaf):
    """A statement whose result depends on the other active lanes of the warp."""

    result: Var

    def results(self) -> tuple[Var, ...]:
        return (self.result,)

    def effects(self) -> tuple[Effect, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Vote(WarpFunction):
    """Gives one bit for each active lane of the warp whose predicate holds."""

    predicate: Value

    def operands(self) -> tuple[Value, ...]:
        return (self.predicate,)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, predicate=change(self.predicate))


@dataclass(frozen=True, eq=False)
class Shuffle(WarpFunction):
    """Gives the value that lane `source` of the warp holds. It is undefined if that lane is not active."""

    value: Value
    source: Value

    def operands(self) -> tuple[Value, ...]:
        return (self.value, self.source)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, value=change(self.value), source=change(self.source))


@dataclass(frozen=True, eq=False)
class WarpReduce(WarpFunction):
    """Combines the values of the warp's active lanes with a row of `ops.elementwise.OPS`."""

    op: str
    value: Value

    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, value=change(self.value))


def assigned_in(body: Body) -> list[Var]:
    """Return the variables that an `Assign` in the body changes, in source order."""
    return list(dict.fromkeys(statement.result for statement in walk(body) if isinstance(statement, Assign)))
