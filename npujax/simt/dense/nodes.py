"""The nodes of a dense program: what remains of a kernel once its static indices have been evaluated.

Each node is an operation on whole arrays, and each array is defined once. There are no branches. A `mask`
says in which lanes a node counts, and None stands for all lanes.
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
    """Addresses that form no strided slice, and so need a gather or a scatter."""

    addresses: Array
    contiguous: Axis | None = None  # an axis that `addresses` lacks, along which the cells follow each other


@dataclass(frozen=True, eq=False)
class Node:
    """One operation of a dense program."""


Body = tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """Makes an array of a static index or a scalar constant."""

    result: Array
    value: StaticIndex | ir.Const


@dataclass(frozen=True, eq=False)
class Compute(Node):
    """Applies an elementwise op or a conversion."""

    result: Array
    statement: ir.Apply | ir.Cast | ir.Bitcast  # only names the op; `inputs` replace its operands
    inputs: tuple[Array, ...]
    mask: Array | None


@dataclass(frozen=True, eq=False)
class Select(Node):
    """Takes each element from `chosen` where `condition` holds, and else from `otherwise`."""

    result: Array
    condition: Array
    chosen: Array
    otherwise: Array


@dataclass(frozen=True, eq=False)
class Pick(Node):
    """Takes `value` at one index of an axis."""

    result: Array
    value: Array
    axis: Axis
    index: int


@dataclass(frozen=True, eq=False)
class Resize(Node):
    """Cuts a tile's rows and columns to the sizes of `result`, or pads them with zeros."""

    result: Array
    value: Array


@dataclass(frozen=True, eq=False)
class Assert(Node):
    """Flags a fault if `condition` is false in an active lane."""

    condition: Array
    mask: Array | None


@dataclass(frozen=True, eq=False)
class MemoryAccess(Node):
    """A read, write or atomic update of one buffer."""

    statement: ir.Statement
    buffer: Buffer
    address: StaticIndex | None  # None if it depends on data
    pattern: StridedSlice | Scattered


@dataclass(frozen=True, eq=False)
class Read(MemoryAccess):
    """Loads a cell for each lane. An inactive lane may get any value."""

    result: Array


@dataclass(frozen=True, eq=False)
class Write(MemoryAccess):
    """Stores the value of each active lane."""

    value: Array
    mask: Array | None
    order: Axes  # the lanes store in row-major order over these, so the last one wins a shared cell
    active: Condition  # what `mask` is computed from
    span: range | None  # if set, a lane is active exactly when its address is in this range


@dataclass(frozen=True, eq=False)
class Update(MemoryAccess):
    """Applies an atomic op for each active lane, in row-major order over `order`."""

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
    """A launch that is left to the grid engine. No `MemoryAccess` describes what it reads and writes."""

    launch: ir.Launch
    declined: Declined
    blocks: Axis
    inputs: dict[ir.Var, Array]
    mask: Array | None
    accessed: tuple[Buffer, ...]
    written: tuple[Buffer, ...]


class Carry(NamedTuple):
    """A value that a loop passes from each iteration to the next."""

    variable: Array  # as an iteration starts, and after the loop
    initial: Array
    next: Array


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """A loop that remains at run time."""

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
    position: Array  # the loop variable
    is_inside: Array  # whether a lane makes the current iteration


PURE = (Constant, Compute, Select, Pick, Resize, Read)  # these do nothing but define `result`


def walk(body: Body) -> Iterator[Node]:
    """Yield every node, nested ones too, in order."""
    for node in body:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def accesses(body: Body) -> list[MemoryAccess]:
    return [node for node in walk(body) if isinstance(node, MemoryAccess)]


def written(body: Body) -> list[Buffer]:
    """Return each buffer that the body may change, once."""
    buffers: list[Buffer] = []
    for node in walk(body):
        match node:
            case Write() | Update():
                buffers.append(node.buffer)
            case OnGrid():
                buffers += node.written
            case _ if not isinstance(node, (*PURE, Assert, Call, InWarp, Loop)):
                raise TypeError(f"the effects of a {type(node).__name__} are not declared")
    return list(dict.fromkeys(buffers))


def accessed_on_grid(body: Body) -> set[Buffer]:
    """Return the buffers that the launches left to the grid read or write."""
    return {buffer for node in walk(body) if isinstance(node, OnGrid) for buffer in node.accessed}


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
        case Assert() | OnGrid():
            return 1
    raise TypeError(f"no size for a {type(node).__name__}")


def work(body: Body) -> int:
    """Return the most elements that one node makes, over all steps of the loops around it."""
    sizes = (node.axis.size * work(node.body) if isinstance(node, Steps) else lanes_of(node) for node in body)
    return max(sizes, default=1)
