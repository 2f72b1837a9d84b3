"""The loop nest that runs: which tile of which value is computed where."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from npujax.autoschedule.loops import Cut, Loop
from npujax.graph.dims import Shape
from npujax.graph.ir import Node, Value

Window: TypeAlias = tuple[Cut | None, ...]  # for each axis, the cut whose current tile it covers; None is all


@dataclass(frozen=True, eq=False)
class Tile:
    value: Value
    window: Window
    shape: Shape  # of the whole value
    in_ub: bool

    def __str__(self) -> str:
        return _indexed(self.value, self.window)


@dataclass(frozen=True)
class Part:
    """A window of a tile: the same as the tile's own, or cut further."""

    tile: Tile
    window: Window

    def __str__(self) -> str:
        return _indexed(self.tile.value, self.window)


@dataclass(frozen=True, eq=False)
class Compute:
    node: Node
    operands: Mapping[int, Part]  # those that it reads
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
    """A reduce that takes its inputs one tile a step into `accumulators`, and then folds those."""

    loop: Loop
    body: tuple[Statement, ...]
    node: Node
    operands: Mapping[int, Part]  # inputs from inside the loop, inits from outside
    accumulators: tuple[Tile, ...]
    results: tuple[Tile, ...]


Statement: TypeAlias = Compute | For | Reduction


@dataclass(frozen=True)
class Nest:
    args: tuple[Tile, ...]
    body: tuple[Statement, ...]
    results: tuple[Tile, ...]
    origins: Mapping[Value, Value] = field(default_factory=dict)  # of the values that loads and stores make

    def __str__(self) -> str:
        return "\n".join(_lines(self.body))


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if not isinstance(statement, Compute):
            yield from walk(statement.body)


def op_name(node: Node) -> str:
    """The op with its function or combiner, as in `linalg.elemwise_binary:add`."""
    combiners = "+".join(name.partition(".")[2] for name in node.attrs.get("combiners", ()))
    detail = node.attrs.get("fun") or node.attrs.get("compare_fn") or combiners
    return f"{node.op}:{detail}" if detail else node.op


def _indexed(value: Value, window: Window) -> str:
    return f"{value}[{', '.join(cut.name if cut else ':' for cut in window)}]" if window else str(value)


def _lines(body: Sequence[Statement], indent: str = "") -> Iterator[str]:
    def listed(items: Iterable[object]) -> str:
        return ", ".join(map(str, items))

    for statement in body:
        if isinstance(statement, Compute):
            if statement.results[0].value.type.is_tensor:
                call = f"{op_name(statement.node)}({listed(statement.operands.values())})"
                yield f"{indent}{listed(statement.results)} = {call}"
            continue
        yield f"{indent}{statement.loop}:"
        yield from _lines(statement.body, indent + "  ")
        if isinstance(statement, Reduction):
            inputs = tuple(statement.operands[number] for number in range(len(statement.results)))
            yield f"{indent}  accumulate {listed(inputs)} lane by lane"
            yield f"{indent}{listed(statement.results)} = {op_name(statement.node)}(the lanes)"
