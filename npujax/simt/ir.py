"""The typed IR of one specialised kernel: structured statements over scalar variables.

Statements outside a `Launch` run once per block, those inside it once per thread. Callees are inlined, every
conversion is explicit, and so is every check on a value: an access trusts the `Require` before it.
Variables, labels, allocations and statements compare by identity, so they can key the facts about them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import Diagnostic, Location
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow, Rounding

WARP_SIZE = 32


@dataclass(frozen=True)
class Const:
    value: int | float  # one that `dtype` can represent
    dtype: DType


@dataclass(frozen=True, eq=False)
class Var:
    """Defined by one statement. Only `Assign` may change it afterwards."""

    dtype: DType


Value = Const | Var


@dataclass(frozen=True, eq=False)
class Label:
    """Names the end of a `Scope` or of a loop."""


@dataclass(frozen=True, eq=False)
class Allocation:
    """The bytes of a tensor argument, or of a tile or tile group in each block's UB."""

    name: str
    space: Literal["GM", "UB"]
    dtype: DType
    slot_bytes: int
    at: Location
    shape: tuple[int, ...]  # of each slot
    addresses: tuple[int, ...] = (0,)  # of each slot


@dataclass(frozen=True)
class View:
    """A tensor or tile. `offset` and `strides` count elements, from the allocation's lowest address."""

    allocation: Allocation
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Value


@dataclass(frozen=True)
class Region:
    """The valid rows and columns of a tile."""

    view: View
    valid: tuple[Value, Value]
    mutex_ids: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Statement:
    at: Location


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Let(Statement):
    result: Var
    value: Value


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    """Changes `result` in the threads that get here, and in no others."""

    result: Var
    value: Value


@dataclass(frozen=True, eq=False)
class Apply(Statement):
    result: Var
    op: str  # a row of the op tables
    operands: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Cast(Statement):
    result: Var
    value: Value
    rounding: Rounding
    overflow: Overflow


@dataclass(frozen=True, eq=False)
class Bitcast(Statement):
    result: Var
    value: Value


@dataclass(frozen=True, eq=False)
class Position(Statement):
    result: Var
    of: Literal["thread", "block", "block_count"]


@dataclass(frozen=True, eq=False)
class Require(Statement):
    """A fault where `condition` is false. `message` is a format string over `values`."""

    condition: Value
    code: str
    message: str
    values: tuple[Value, ...] = ()
    help: str | None = None
    index_rank: int = 0  # how many of the leading values are an index


@dataclass(frozen=True, eq=False)
class Load(Statement):
    result: Var
    view: View
    index: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Store(Statement):
    view: View
    index: tuple[Value, ...]
    value: Value


@dataclass(frozen=True, eq=False)
class Atomic(Statement):
    result: Var  # the old value
    op: str
    view: View
    index: tuple[Value, ...]
    operands: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Vote(Statement):
    """One bit for each active lane of the warp whose predicate holds."""

    result: Var
    predicate: Value


@dataclass(frozen=True, eq=False)
class Shuffle(Statement):
    """The value that lane `source` of the warp holds; undefined if that lane is not active."""

    result: Var
    value: Value
    source: Value


@dataclass(frozen=True, eq=False)
class WarpReduce(Statement):
    result: Var
    op: str
    value: Value


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Among the threads of a block or, outside a launch, among the blocks."""


@dataclass(frozen=True, eq=False)
class Sync(Statement):
    """A fence, flag, pipe barrier or mutex call. Running in program order satisfies them all."""

    name: str
    pipes: tuple[str, ...] = ()
    id: Value | None = None


@dataclass(frozen=True, eq=False)
class Transfer(Statement):
    """Copies between a tile and the window at `offsets` on the last axes of a tensor."""

    direction: Literal["load", "store"]
    tile: Region
    tensor: View
    offsets: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class TileApply(Statement):
    op: str
    out: Region
    operands: tuple[Region | Value, ...]


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Value
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Scope(Statement):
    label: Label
    body: Body


@dataclass(frozen=True, eq=False)
class Exit(Statement):
    """Jumps to the end of an enclosing scope or loop: `break`, `continue` and `return`."""

    label: Label


@dataclass(frozen=True, eq=False)
class While(Statement):
    """Repeats until an `Exit`."""

    label: Label
    body: Body


@dataclass(frozen=True, eq=False)
class For(Statement):
    label: Label
    result: Var  # start + count * step
    count: Var  # of finished iterations
    start: Value
    stop: Value
    step: Value
    body: Body


@dataclass(frozen=True, eq=False)
class Launch(Statement):
    name: str
    threads: int
    tiles: tuple[Region, ...]  # the arguments that Auto Mutex may guard
    body: Body


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    at: Location
    holds: Var | Allocation  # parameters that were given the same memory share one allocation
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    at: Location
    parameters: tuple[Parameter, ...]
    tiles: tuple[Allocation, ...]
    body: Body
    auto_mutex: bool
    warnings: tuple[Diagnostic, ...]


BODY_FIELDS = ("body", "then", "otherwise")


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def bodies(statement: Statement) -> dict[str, Body]:
    return {name: getattr(statement, name) for name in BODY_FIELDS if hasattr(statement, name)}


def walk(body: Body) -> Iterator[Statement]:
    """Every statement, nested ones too, in source order."""
    for statement in body:
        yield statement
        for inner in bodies(statement).values():
            yield from walk(inner)


def escapes(body: Body) -> list[Label]:
    """The labels outside `body` that it jumps to."""
    statements = list(walk(body))
    inside = {s.label for s in statements if isinstance(s, Scope | While | For)}
    return list(dict.fromkeys(s.label for s in statements if isinstance(s, Exit) and s.label not in inside))


def defined(statement: Statement) -> tuple[Var, ...]:
    return tuple(getattr(statement, name) for name in ("result", "count") if hasattr(statement, name))


def used(statement: Statement) -> list[Var]:
    """The variables that a statement itself reads, leaving out its bodies."""
    names = [f.name for f in dataclasses.fields(statement) if f.name not in (*BODY_FIELDS, "result", "count")]
    return list(_variables(tuple(getattr(statement, name) for name in names)))


def _variables(part: Any) -> Iterator[Var]:
    match part:
        case Var():
            yield part
        case View():
            yield from _variables(part.offset)
        case Region():
            yield from _variables((part.view, part.valid, part.mutex_ids))
        case tuple():
            for item in part:
                yield from _variables(item)


def views_read(statement: Statement) -> tuple[View, ...]:
    match statement:
        case Load() | Atomic():
            return (statement.view,)
        case Transfer():
            return (statement.tensor if statement.direction == "load" else statement.tile.view,)
        case TileApply():
            return tuple(operand.view for operand in statement.operands if isinstance(operand, Region))
    return ()


def views_written(statement: Statement) -> tuple[View, ...]:
    match statement:
        case Store() | Atomic():
            return (statement.view,)
        case Transfer():
            return (statement.tile.view if statement.direction == "load" else statement.tensor,)
        case TileApply():
            return (statement.out.view,)
    return ()
