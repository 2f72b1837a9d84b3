"""`Op`, the row of the op table that defines one graph op: its syntax, checks, shapes and meaning.

To add an op, add a row to the module of its family. It also needs a lowering if it has no formula.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from npujax.graph.dims import Dim, Shape
from npujax.graph.formula import Expr
from npujax.graph.ir import Node, Value
from npujax.graph.mlir.forms import Draft, Form
from npujax.graph.ops.attributes import Attribute


class Role(Enum):
    """What fusion and scheduling need to know of an op."""

    ELEMENTWISE = auto()
    BROADCAST = auto()
    TRANSPOSE = auto()
    REDUCE = auto()
    LOAD = auto()
    STORE = auto()
    RESHAPE = auto()
    EMPTY = auto()
    CONSTANT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Indexing:
    """An op as a nest of `rank` loops: for each operand and result, the loop that runs along each axis."""

    rank: int
    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...], ...]
    reduced: tuple[int, ...] = ()


class Inference(Protocol):
    """The part of shape inference that an op's shape rule may call."""

    def shape(self, value: Value) -> Shape: ...

    def integer(self, value: Value, user: Node) -> Dim:
        """Return the value of an integer scalar, in terms of the function's arguments."""

    def inside(self, loop: Node) -> Inference:
        """Return the inference for the body of an `scf.for`."""

    def require_equal(self, a: Dim, b: Dim, node: Node, what: str) -> None: ...

    def require_at_most(self, a: Dim, b: Dim, node: Node, what: str) -> None: ...


@dataclass(frozen=True)
class Op:
    """One op. With `indexing` it is computed tile by tile, and otherwise on whole tensors."""

    name: str
    role: Role
    form: Form
    inputs: int | None = None  # how many, if that is fixed
    results: int | None = 1
    has_outs: bool = False  # one destination for each result
    has_body: bool = False
    attrs: Mapping[str, Attribute] = field(default_factory=dict)
    complete: Callable[[Node, Draft], Node] | None = None  # derives attributes from what was written
    check: Callable[[Node], None] | None = None
    indexing: Callable[[Node], Indexing | None] | None = None
    loops: Callable[[Node], Indexing | None] | None = None  # of a node that is not tiled, if it has any
    formula: Callable[[Node], Expr] | None = None
    shapes: Callable[[Node, Inference], Sequence[Shape]] | None = None  # for a node without loops
    integer: Callable[[Node, Inference], Dim] | None = None  # a scalar result, as a size
    reads: Callable[[Node], tuple[int, ...]] | None = None  # the operands whose elements matter, if not all
    inits: Callable[[Node], tuple[int, ...]] | None = None  # the start values, which may be left unfilled


def only_inputs(node: Node) -> tuple[int, ...]:
    return tuple(range(len(node.inputs)))


def destinations(node: Node) -> tuple[int, ...]:
    return tuple(range(len(node.inputs), len(node.operands)))
