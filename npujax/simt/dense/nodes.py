"""What is left of a kernel once its positions are settled: operations on whole arrays, each defined once.

There are no branches. A `mask` says in which lanes a node counts; None stands for all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.known import Axes, Axis, Known, points
from npujax.simt.dense.windows import Window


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
    value: Known | ir.Const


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
    address: Known | None  # None if it depends on data
    place: Window | Scattered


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
class Borrowed(Node):
    """A warp function or a tile rule, which runs as it does in the grid."""

    statement: ir.Statement
    lanes: Axes
    inputs: dict[ir.Var | ir.Region, Array]
    valid: dict[ir.Var | ir.Region, Array | None]  # the mask of each tile among them
    mask: Array | None
    results: tuple[Array, ...]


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
    return list(dict.fromkeys(node.buffer for node in walk(body) if isinstance(node, Write | Update)))


def lanes_of(node: Node) -> int:
    if isinstance(node, Write | Update):
        return points(node.order)
    if isinstance(node, Repeat):
        return points(node.lanes)
    if isinstance(node, Steps):
        return max((points(carry.variable.axes) for carry in node.carries), default=1)
    arrays = getattr(node, "results", ()) or [getattr(node, "result", None)]
    return max((points(array.axes) for array in arrays if array), default=1)


def work(body: Body) -> int:
    """The lanes of its widest node, counting each step of the loops around it."""
    sizes = (node.axis.size * work(node.body) if isinstance(node, Steps) else lanes_of(node) for node in body)
    return max(sizes, default=1)
