"""The table of all graph ops, and the queries that passes make of a node.

Each op is one `Op` row (see `row`) in the module of its family. Parsing, printing, verification, shape
inference and scheduling all read that row.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from npujax.diagnostics import error
from npujax.graph import formula
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.mlir import forms
from npujax.graph.ops import (
    arith,
    attributes,
    axes,
    elementwise,
    named,
    products,
    regions,
    sequences,
    slices,
    tensor,
)
from npujax.graph.ops.row import Indexing, Op, Role

Answer = TypeVar("Answer")

# Both are gone from a graph before its shapes are inferred.
_CALL = Op("func.call", Role.OTHER, forms.call, results=None, attrs={"callee": attributes.string()})
_MARK = Op(
    "annotation.mark",
    Role.OTHER,
    forms.no_result,
    results=0,
    attrs={"overflow_mode": attributes.string(None), "soft_simd_mode": attributes.boolean(False)},
)

_FAMILIES = (elementwise, named, axes, arith, tensor, slices, sequences, products, regions)

OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
OPS |= {op.name: op for op in (_CALL, _MARK)}


def _cached_on_node(question: Callable[[Node], Answer]) -> Callable[[Node], Answer]:
    """Cache a query's answer on the node, which never changes and is asked many times."""
    key = f"_{question.__name__}"

    @functools.wraps(question)
    def answer(node: Node) -> Answer:
        if key not in node.__dict__:
            node.__dict__[key] = question(node)
        return node.__dict__[key]

    return answer


def role(node: Node | None) -> Role | None:
    return OPS[node.op].role if node else None


@_cached_on_node
def indexing(node: Node) -> Indexing | None:
    """Return the loops of a node that can be computed tile by tile; None for any other."""
    rule = OPS[node.op].indexing
    return rule(node) if rule else None


def loops(node: Node) -> Indexing | None:
    """Return the loops of any node that has them, such as a matmul that runs on whole tensors."""
    rule = OPS[node.op].loops
    return rule(node) if rule else indexing(node)


def is_tiled(node: Node | None) -> bool:
    """Whether the node works on tiles in UB, as opposed to scalars or to whole tensors in GM."""
    return node is not None and indexing(node) is not None and node.results[0].type.is_tensor


@_cached_on_node
def read_operands(node: Node) -> tuple[int, ...]:
    """Return the numbers of the operands whose elements the node reads, not just their shapes."""
    op = OPS[node.op]
    if op.reads:
        return op.reads(node)
    if op.formula:
        return tuple(
            sorted({x.number for x in formula.walk(op.formula(node)) if isinstance(x, formula.Operand)})
        )
    if op.role in (Role.EMPTY, Role.RESHAPE) or node.op == "tensor.dim":
        return (0,) if op.role is Role.RESHAPE else ()
    return tuple(range(len(node.operands)))


def formula_of(node: Node) -> formula.Expr | None:
    """Return the node's formula; None if it has none, or if its body reduces, indexes or is too long."""
    rule = OPS[node.op].formula
    return rule(node) if rule and not (node.body and indexing(node) is None) else None


def is_view(node: Node) -> bool:
    """Whether the result is the memory of the first input, or a part of it."""
    return role(node) is Role.RESHAPE or node.op in ("tensor.cast", "tensor.extract_slice")


def accumulates(node: Node) -> bool:
    """Whether the op is a matmul, a convolution or a scan, whose order of summation the device chooses."""
    return node.op in products.MATMULS or node.op in products.CONVOLUTIONS or node.op in sequences.SCANS


def behind_reshapes(graph: Graph, value: Value) -> Value:
    """Return the value of which `value` is a reshape, through any number of them."""
    while role(graph.producers.get(value)) is Role.RESHAPE:
        value = graph.producers[value].inputs[0]
    return value


def is_unfilled(graph: Graph, value: Value) -> bool:
    return role(graph.producers.get(behind_reshapes(graph, value))) is Role.EMPTY


def verify(node: Node) -> None:
    """Check counts, element types and ranks. Sizes are left to shape inference."""
    op = OPS[node.op]
    if op.results not in (None, len(node.results)):
        raise error("syntax", f"{op.name} has {op.results} results, not {len(node.results)}", node.at)
    if op.inputs not in (None, len(node.inputs)) or (op.role is Role.RESHAPE and not node.inputs):
        raise error("syntax", f"{op.name} takes {op.inputs or 1} inputs, not {len(node.inputs)}", node.at)
    if op.has_outs and len(node.outs) != len(node.results):
        raise error("syntax", f"{op.name} needs one destination for each result", node.at)
    for out, result in zip(node.outs, node.results, strict=False):
        if out.type != result.type or not out.type.is_tensor:
            code = "shape" if out.type.dtype == result.type.dtype else "type"
            raise error(
                code, f"the result is {result.type}, but must be a tensor like {out}: {out.type}", node.at
            )
    if op.check:
        op.check(node)
    maps = loops(node)
    if maps:
        for value, along in zip(node.operands, maps.operands, strict=True):
            if value.type.rank != len(along):
                raise error(
                    "shape", f"{op.name} needs rank {len(along)} here, but {value} is {value.type}", node.at
                )
    if op.formula and not node.body:
        computed = op.formula(node).dtype
        if computed != node.result.type.dtype:
            message = f"{op.name} gives {computed} here, but its result is {node.result.type}"
            raise error("type", message, node.at)
