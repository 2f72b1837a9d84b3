"""The nodes of a dense program: what remains of a kernel once its static indices have been evaluated.

Each node is an operation on whole arrays, and each array is defined once. There are no branches: `active`
says in which lanes a node counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.declined import Declined
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, points, union, without_serial

_COMMUTATIVE = frozenset({"add", "sub", "max", "min", "and", "or", "xor"})  # on integers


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
class Holds(Node):
    """Makes a boolean array of a condition."""

    result: Array
    condition: Condition


@dataclass(frozen=True, eq=False)
class Compute(Node):
    """Applies an elementwise op or a conversion."""

    result: Array
    statement: ir.Apply | ir.Cast | ir.Bitcast  # only names the op; `inputs` replace its operands
    inputs: tuple[Array, ...]
    active: Condition


@dataclass(frozen=True, eq=False)
class Select(Node):
    """Takes each element from `chosen` where `condition` holds, and else from `otherwise`."""

    result: Array
    condition: Condition
    chosen: Array
    otherwise: Array


@dataclass(frozen=True, eq=False)
class Stack(Node):
    """Has one of `values` at each index of an axis."""

    result: Array
    axis: Axis
    values: tuple[Array, ...]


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
    starts: dict[float, int]  # by the place of an axis, how many are first cut off at its start


@dataclass(frozen=True, eq=False)
class Assert(Node):
    """Flags a fault if `condition` is false in an active lane."""

    condition: Condition
    active: Condition
    is_assumption: bool = False  # if it fails there may be no fault, and the grid must give the results


@dataclass(frozen=True, eq=False)
class MemoryAccess(Node):
    """A read, write or atomic update of one buffer."""

    statement: ir.Statement
    address: Address
    active: Condition
    order: Axes  # the lanes act in row-major order over these, so the last one wins a shared cell

    @property
    def buffer(self) -> Buffer:
        return self.address.buffer


@dataclass(frozen=True, eq=False)
class Read(MemoryAccess):
    """Loads a cell for each lane. An inactive lane may get any value."""

    result: Array
    is_of_old_memory: bool = False  # it reads the buffer as it was before the last `Retried`


@dataclass(frozen=True, eq=False)
class Write(MemoryAccess):
    """Stores the value of each active lane."""

    value: Array

    @property
    def axes(self) -> Axes:
        """The axes along which lanes differ. Along the others they write the same thing, so one will do."""
        return without_serial(union(self.address.axes, self.value.axes, self.active.axes))


@dataclass(frozen=True, eq=False)
class Update(MemoryAccess):
    """Applies an atomic op for each active lane."""

    op: str
    inputs: tuple[Array, ...]
    result: Array | None  # the old values, if they are used

    @property
    def axes(self) -> Axes:
        return union(self.order)

    @property
    def commutes(self) -> bool:
        """Whether the order of its lanes cannot be seen."""
        return self.op in _COMMUTATIVE and self.result is None and not self.buffer.cell.is_float


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An array op, whose rule runs once for each of `lanes`."""

    statement: ir.Call
    lanes: Axes
    inputs: tuple[Array | int, ...]  # an integer is a static size
    active: Condition
    results: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class InWarp(Node):
    """A vote, a shuffle or a warp reduction."""

    result: Array  # it lacks `threads` if they are one warp, and all get the same
    statement: ir.WarpFunction
    threads: Axis  # each 32 positions are a warp
    inputs: tuple[Array, ...]
    active: Condition


@dataclass(frozen=True, eq=False)
class OnGrid(Node):
    """A launch that is left to the grid engine. No `MemoryAccess` describes what it reads and writes."""

    launch: ir.Launch
    declined: Declined
    blocks: Axis
    inputs: dict[ir.Var, Array]
    active: Condition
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
    going: Condition | None  # if given, the loop ends early after an iteration in which no lane meets it


@dataclass(frozen=True, eq=False)
class Steps(Loop):
    """Runs its body for each index of a serial axis."""

    axis: Axis


class Stragglers(NamedTuple):
    """The rest of a `Repeat`, for when few lanes are left in it. See `compaction`."""

    axes: Axes  # along these, lanes make different numbers of iterations
    axis: Axis  # over the lanes that are left
    inputs: tuple[tuple[Array, Array], ...]  # each array over `axes` that it reads, and its part over `axis`
    loop: Repeat


@dataclass(frozen=True, eq=False)
class Repeat(Loop):
    """A loop whose length depends on data. It runs until the last lane is done."""

    label: ir.Label
    bounds: tuple[Array, ...]  # start, stop and step; a `while` loop has none
    active: Condition
    count: Array  # the number of finished iterations
    is_inside: Array  # whether a lane is active, and within its bounds. Lanes diverge only along its axes.
    stragglers: Stragglers | None = None  # set by `compaction`; `walk` does not look inside


@dataclass(frozen=True, eq=False)
class Retried(Node):
    """On the exact path, runs `body` on the fast path, and the exact `in_chunks` where that does not do.

    `schedule` makes these last of all, and only outside loops. `walk` and `written` do not look inside.
    """

    body: Body
    axis: Axis
    width: int
    in_chunks: Body  # `Steps` of `width` indices along `axis`, and then the nodes for the rest


PURE = (
    Constant,
    Holds,
    Compute,
    Select,
    Stack,
    Pick,
    Resize,
    Read,
    InWarp,
)  # these do nothing but define `result`
EFFECTS = (Assert, Write, Update, OnGrid, Repeat)  # these do nothing outside their `active` lanes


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
            case _ if not isinstance(node, (*PURE, Assert, Call, Loop)):
                raise TypeError(f"the effects of a {type(node).__name__} are not declared")
    return list(dict.fromkeys(buffers))


def effect_bounds(body: Body) -> list[tuple[StaticIndex, ...]]:
    """Return for each node with an effect the bounds of its active lanes."""
    return [node.active.bounds for node in walk(body) if isinstance(node, EFFECTS)]


def has_fallback(body: Body) -> bool:
    return any(isinstance(node, OnGrid) for node in walk(body))


def accessed_on_grid(body: Body) -> set[Buffer]:
    """Return the buffers that the launches left to the grid read or write."""
    return {buffer for node in walk(body) if isinstance(node, OnGrid) for buffer in node.accessed}


def defined_by(node: Node) -> tuple[Array, ...]:
    """Return the arrays that a node defines, but not those of its body."""
    if isinstance(node, PURE):
        return (node.result,)
    match node:
        case Update():
            return (node.result,) if node.result else ()
        case Call():
            return node.results
        case Repeat():
            return (node.count, node.is_inside, *(carry.variable for carry in node.carries))
        case Steps():
            return tuple(carry.variable for carry in node.carries)
        case Assert() | Write() | OnGrid():
            return ()
    raise TypeError(f"the results of a {type(node).__name__} are not declared")


def axes_of(node: Node) -> Axes:
    """Return the axes of the largest array that a node makes or stores."""
    if isinstance(node, Write | Update):
        return node.axes
    if isinstance(node, Assert):
        return without_serial(node.condition.axes)
    return max((array.axes for array in defined_by(node)), key=points, default=())


def lanes_of(body: Body) -> int:
    """Return the most elements that one node makes at a time."""
    return max((points(axes_of(node)) for node in walk(body)), default=1)


def work(body: Body) -> int:
    """Return the most elements that one node makes, over all steps of the loops around it."""
    sizes = (
        each.axis.size * work(each.body) if isinstance(each, Steps) else lanes_of((each,)) for each in body
    )
    return max(sizes, default=1)
