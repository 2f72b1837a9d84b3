"""What is left of a kernel once its positions are settled: operations on whole arrays, each defined once.

There are no branches. A `mask` says in which lanes a node counts; None stands for all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.declined import Declined
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, points
from npujax.simt.dense.slices import StridedSlice


@dataclass(frozen=True, eq=False)
class Scattered:
    """Addresses that form no window."""

    addresses: Array
    run: Axis | None = None  # an axis that `addresses` lacks, along which the cells follow each other


@dataclass(frozen=True, eq=False)
class Node:
    pass


Body = tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Constant(Node):
    result: Array
    value: StaticIndex | ir.Const


@dataclass(frozen=True, eq=False)
class Compute(Node):
    result: Array
    statement: ir.Apply | ir.Cast | ir.Bitcast  # only for what it does; `operands` stand for its own
    inputs: tuple[Array, ...]
    mask: Array | None


@dataclass(frozen=True, eq=False)
class Select(Node):
    result: Array
    condition: Array
    chosen: Array
    otherwise: Array


@dataclass(frozen=True, eq=False)
class Pick(Node):
    result: Array
    value: Array
    axis: Axis
    index: int


@dataclass(frozen=True, eq=False)
class Resize(Node):
    """A tile cut to other sizes, or padded with zeros."""

    result: Array
    value: Array


@dataclass(frozen=True, eq=False)
class Check(Node):
    condition: Array
    mask: Array | None


@dataclass(frozen=True, eq=False)
class Touch(Node):
    """An access to memory."""

    statement: ir.Statement
    buffer: Buffer
    address: StaticIndex | None  # None if it depends on data
    place: StridedSlice | Scattered


@dataclass(frozen=True, eq=False)
class Read(Touch):
    result: Array


@dataclass(frozen=True, eq=False)
class Write(Touch):
    value: Array
    mask: Array | None
    order: Axes  # in which the lanes' values land
    active: Condition  # what `mask` is made from
    span: range | None  # if set, a lane of the window is active just when its address is among these


@dataclass(frozen=True, eq=False)
class Update(Touch):
    op: str
    inputs: tuple[Array, ...]
    mask: Array | None
    order: Axes
    result: Array | None  # the old values, if they are used


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An array op, whose rule runs once for each of `lanes`."""

    statement: ir.Call
    lanes: Axes
    inputs: tuple[Array | int, ...]  # an integer is a static size
    mask: Array | None
    results: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class InWarp(Node):
    """A vote, a shuffle or a warp reduction."""

    statement: ir.WarpFunction
    lanes: Axes  # with `threads` among them
    threads: Axis
    inputs: tuple[Array, ...]
    mask: Array | None
    result: Array


@dataclass(frozen=True, eq=False)
class OnGrid(Node):
    """A launch that is left to the grid engine."""

    launch: ir.Launch
    declined: Declined
    blocks: Axis
    inputs: dict[ir.Var, Array]
    mask: Array | None
    touched: tuple[Buffer, ...]
    written: tuple[Buffer, ...]


class Carry(NamedTuple):
    variable: Array  # as an iteration starts, and after the loop
    initial: Array
    next: Array


@dataclass(frozen=True, eq=False)
class Loop(Node):
    carries: tuple[Carry, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class Steps(Loop):
    """Runs its body for each index of a serial axis."""

    axis: Axis


@dataclass(frozen=True, eq=False)
class Repeat(Loop):
    """A `for` loop whose bounds depend on data. It runs until the last lane is done."""

    lanes: Axes
    bounds: tuple[Array, ...]  # start, stop and step
    mask: Array | None
    position: Array
    is_inside: Array


PURE = (Constant, Compute, Select, Pick, Resize, Read)


def walk(body: Body) -> Iterator[Node]:
    for node in body:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def written(body: Body) -> list[Buffer]:
    buffers: list[Buffer] = []
    for node in walk(body):
        if isinstance(node, Write | Update):
            buffers.append(node.buffer)
        elif isinstance(node, OnGrid):
            buffers += node.written
    return list(dict.fromkeys(buffers))


def touched_on_grid(body: Body) -> set[Buffer]:
    """Return the buffers with accesses that no `Touch` describes."""
    return {buffer for node in walk(body) if isinstance(node, OnGrid) for buffer in node.touched}


def lanes_of(node: Node) -> int:
    """Return the number of elements in the largest array that a node makes."""
    if isinstance(node, (*PURE, InWarp)):
        return points(node.result.axes)
    match node:
        case Write() | Update():
            return points(node.order)
        case Repeat():
            return points(node.lanes)
        case Steps():
            return max((points(carry.variable.axes) for carry in node.carries), default=1)
        case Call():
            return max(points(result.axes) for result in node.results)
        case Check() | OnGrid():
            return 1
    raise TypeError(f"no size for a {type(node).__name__}")


def work(body: Body) -> int:
    """The lanes of its widest node, counting each step of the loops around it."""
    sizes = (node.axis.size * work(node.body) if isinstance(node, Steps) else lanes_of(node) for node in body)
    return max(sizes, default=1)
