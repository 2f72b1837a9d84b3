"""The loop nest of a scheduled kernel: which tile of which value is computed in which loop.

`interpreter` builds it from a schedule. Lowering turns it into JAX code, `buffers` derives its memory from
it, and `npujax plan` prints it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from npujax.autoschedule.loops import Cut, Loop
from npujax.graph.dims import Shape
from npujax.graph.ir import Node, Value

# A part of a tensor. For each axis it has the cut whose current tile it covers, or None for the whole axis.
# With a cut `i` of the rows, (i, None) is the current block of rows, which is printed as x[i, :].
Window: TypeAlias = tuple[Cut | None, ...]


@dataclass(frozen=True, eq=False)
class Tile:
    """The part of a value that one statement computes, in UB or in GM."""

    value: Value
    window: Window
    shape: Shape  # the shape of the whole value
    in_ub: bool

    def __str__(self) -> str:
        return _indexed(self.value, self.window)


@dataclass(frozen=True)
class Part:
    """What a statement reads of a tile: all of it, or a window that cuts more of its axes."""

    tile: Tile
    window: Window

    def __str__(self) -> str:
        return _indexed(self.tile.value, self.window)


@dataclass(frozen=True, eq=False)
class Compute:
    """One op on one tile."""

    node: Node
    operands: Mapping[int, Part]  # by operand number; an operand whose elements are not read is left out
    results: tuple[Tile, ...]


@dataclass(frozen=True, eq=False)
class For:
    """A loop whose steps are independent. Each yields tiles that fill its part of the results."""

    loop: Loop
    body: tuple[Statement, ...]
    yields: tuple[Tile, ...]
    results: tuple[Tile, ...]


@dataclass(frozen=True, eq=False)
class Reduction:
    """A loop whose every step combines one tile of a reduce's inputs, elementwise, into accumulators."""

    loop: Loop
    body: tuple[Statement, ...]
    node: Node
    inputs: tuple[Part, ...]
    results: tuple[Tile, ...]  # the accumulators


@dataclass(frozen=True, eq=False)
class Fold:
    """Reduces the accumulators of a Reduction, and combines them with the inits."""

    reduction: Reduction
    operands: Mapping[int, Part]  # the inits that the program filled, by operand number
    results: tuple[Tile, ...]


Statement: TypeAlias = Compute | For | Reduction | Fold


@dataclass(frozen=True)
class Nest:
    args: tuple[Tile, ...]
    body: tuple[Statement, ...]
    results: tuple[Tile, ...]
    # For the result of each load and store, the kernel's value of which it is a copy.
    origins: Mapping[Value, Value] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(_lines(self.body))


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | Reduction):
            yield from walk(statement.body)


def op_name(node: Node) -> str:
    """Return the op with its function or combiner, as in `linalg.elemwise_binary:add`."""
    combiners = "+".join(name.partition(".")[2] for name in node.attrs.get("combiners", ()))
    detail = node.attrs.get("fun") or node.attrs.get("compare_fn") or combiners
    return f"{node.op}:{detail}" if detail else node.op


def _indexed(value: Value, window: Window) -> str:
    indices = ", ".join(cut.name if cut else ":" for cut in window)
    return f"{value}[{indices}]" if window else str(value)


def _lines(body: Sequence[Statement], indent: str = "") -> Iterator[str]:
    def listed(items: Iterable[object]) -> str:
        return ", ".join(map(str, items))

    for statement in body:
        if isinstance(statement, For | Reduction):
            yield f"{indent}{statement.loop}:"
            yield from _lines(statement.body, indent + "  ")
            if isinstance(statement, Reduction):
                names = listed(tile.value for tile in statement.results)
                yield f"{indent}  combine {listed(statement.inputs)} into {names}"
        elif statement.results[0].value.type.is_tensor:
            source = statement.reduction if isinstance(statement, Fold) else statement
            lanes = [tile.value for tile in source.results] if isinstance(statement, Fold) else []
            operands = listed((*lanes, *statement.operands.values()))
            yield f"{indent}{listed(statement.results)} = {op_name(source.node)}({operands})"
