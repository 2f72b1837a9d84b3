"""The typed IR of one specialised kernel: structured statements over scalar variables.

Statements outside a `Launch` run once per block, those inside it once per thread. Callees are inlined, every
conversion is explicit, and so is every check on a value: an access trusts the `Require` before it.
Variables, labels, allocations and statements compare by identity, so they can key the facts about them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import Diagnostic, Location
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow, Rounding
from npujax.simt.placement import Placement

WARP_SIZE = 32
MUTEX_IDS = 32


@dataclass(frozen=True)
class Const:
    value: int | float  # one that `dtype` can represent
    dtype: DType
    is_literal: bool = dataclasses.field(default=False, compare=False)  # written without a type
    # Of a float that constant expressions may go on with: its value as a double, before `dtype` rounded it.
    unrounded: float | None = dataclasses.field(default=None, compare=False)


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
    placements: tuple[Placement, ...] = ()  # the arguments in it, if it is the flat storage behind views

    @property
    def has_gaps(self) -> bool:
        """Whether the elements of some argument in it are no unbroken run, in any order."""
        return not all(placement.is_permuted for placement in self.placements)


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
    """The rows and columns of a tile that a statement touches. The view's shape bounds them."""

    view: View
    valid: tuple[Value, Value]
    name: str
    whole: tuple[int, ...] | None  # the tile's physical shape; None for a part of one

    @property
    def inner_axis(self) -> int:
        """The axis along which neighbours lie side by side in UB: 1 for ND, and 0 for DN."""
        return 1 if self.view.strides[1] == 1 else 0


@dataclass(frozen=True)
class Step:
    """A row of the op tables in a tile formula. A bare number stands for that operand."""

    op: str
    operands: tuple[Formula, ...]


@dataclass(frozen=True)
class Convert:
    operand: Formula
    dtype: DType
    rounding: Rounding
    overflow: Overflow = Overflow.SATURATE


Formula = int | Step | Convert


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
    is_operator: bool = False  # a `//` or `%` of the kernel's own source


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
class Probe(Statement):
    """A finding for the lanes that get here; the run goes on. Only a program under check has these."""

    values: tuple[Value, ...]
    describe: Callable[..., Diagnostic]  # takes the values of the first such lane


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
    """A fence, flag, pipe barrier or mutex call. Running in program order satisfies them all.

    Auto Mutex puts an "auto_lock" and an "auto_unlock" around an operation. Their ids may repeat, a negative
    one stands for none, and those from `MUTEX_IDS` on number `Program.auto_ranges`.
    """

    name: str
    pipes: tuple[str, ...] = ()
    ids: tuple[Value, ...] = ()
    tensor: Allocation | None = None  # for a "dcci" of one cache line, whose number is the id


@dataclass(frozen=True, eq=False)
class Transfer(Statement):
    """Copies or adds between a tile and the window of a tensor that starts at the view's offset."""

    direction: Literal["load", "store", "atomic_store"]
    tile: Region
    tensor: View
    strides: tuple[Value, Value]  # between the window's rows, and between its columns
    # A load writes whole 32-byte blocks. This is `tile` with each row, or DN column, rounded up to one.
    filled: Region | None = None
    padding: Const | None = None  # what the rest of the last block gets; None repeats the row's first element


@dataclass(frozen=True, eq=False)
class Fill(Statement):
    """Sets the first `size` elements of a flat view."""

    view: View
    size: Value
    value: Value


@dataclass(frozen=True, eq=False)
class TileApply(Statement):
    """A vector tile operation. It does nothing where the valid shape of `out` is empty."""

    name: str  # as the kernel calls it
    rule: str  # how to run it
    outs: tuple[Region, ...]
    operands: tuple[Region | Value, ...]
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


@dataclass(frozen=True, eq=False)
class Print(Statement):
    format: str  # for Python's % operator
    values: tuple[Value, ...]
    is_assertion: bool = False


@dataclass(frozen=True, eq=False)
class Dump(Statement):
    title: str
    view: View  # the window starts at its offset
    sizes: tuple[Value, ...]
    strides: tuple[Value, ...]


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
    auto_ranges: tuple[tuple[int, int], ...]  # the bytes of each tile with mutex_ids="auto"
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


def rewritten(body: Body, rewrite: Callable[[Statement], Body]) -> Body:
    """Put `rewrite(statement)` in the place of each statement, inner ones first."""
    result: list[Statement] = []
    for statement in body:
        inner: dict[str, Any] = {name: rewritten(part, rewrite) for name, part in bodies(statement).items()}
        result += rewrite(dataclasses.replace(statement, **inner) if inner else statement)
    return tuple(result)


def escapes(body: Body) -> list[Label]:
    """The labels outside `body` that it jumps to."""
    statements = list(walk(body))
    inside = {s.label for s in statements if isinstance(s, Scope | While | For)}
    return list(dict.fromkeys(s.label for s in statements if isinstance(s, Exit) and s.label not in inside))


def defined(statement: Statement) -> tuple[Var, ...]:
    return tuple(getattr(statement, name) for name in ("result", "count") if hasattr(statement, name))


def used(statement: Statement) -> list[Var]:
    """The variables that a statement itself reads, leaving out its bodies."""
    return list(_variables(tuple(_inputs(statement).values())))


def _inputs(statement: Statement) -> dict[str, Any]:
    names = [f.name for f in dataclasses.fields(statement) if f.name not in (*BODY_FIELDS, "result", "count")]
    return {name: getattr(statement, name) for name in names}


def _variables(part: Any) -> Iterator[Var]:
    match part:
        case Var():
            yield part
        case View():
            yield from _variables(part.offset)
        case Region():
            yield from _variables((part.view, part.valid))
        case tuple():
            for item in part:
                yield from _variables(item)


def substituted(statement: Statement, known: dict[Var, Const]) -> Statement:
    """The statement, reading constants in place of these variables. Its bodies stay as they are."""

    def replaced(part: Any) -> Any:
        match part:
            case Var():
                return known.get(part, part)
            case View():
                return dataclasses.replace(part, offset=replaced(part.offset))
            case Region():
                return dataclasses.replace(part, view=replaced(part.view), valid=replaced(part.valid))
            case tuple():
                return tuple(map(replaced, part))
        return part

    return dataclasses.replace(
        statement, **{name: replaced(part) for name, part in _inputs(statement).items()}
    )


def views_read(statement: Statement) -> tuple[View, ...]:
    match statement:
        case Load() | Atomic() | Dump():
            return (statement.view,)
        case Transfer(direction="load"):
            return (statement.tensor,)
        case Transfer():
            return (statement.tile.view, *[statement.tensor] * (statement.direction == "atomic_store"))
        case TileApply():
            return tuple(operand.view for operand in statement.operands if isinstance(operand, Region))
    return ()


def views_written(statement: Statement) -> tuple[View, ...]:
    match statement:
        case Store() | Atomic() | Fill():
            return (statement.view,)
        case Transfer():
            return (statement.tile.view if statement.direction == "load" else statement.tensor,)
        case TileApply():
            return tuple(region.view for region in statement.outs + statement.scratch)
    return ()
