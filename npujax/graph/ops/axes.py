"""Defines the ops that add, permute or remove axes: broadcast, transpose and the reduces."""

from typing import Any

from npujax.diagnostics import error
from npujax.graph import formula
from npujax.graph.bodies import split_captures
from npujax.graph.formula import Expr
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.mlir import forms
from npujax.graph.ops import attributes, checks
from npujax.graph.ops.arith import BINARY, COMBINERS
from npujax.graph.ops.regions import check_scalar_body, mapped_operands
from npujax.graph.ops.row import Indexing, Op, Role, destinations

__all__ = ["COMBINERS", "OPS"]


def _other_axes(node: Node, rank: int) -> tuple[int, ...]:
    chosen = node.attrs["dimensions"]
    if len(set(chosen)) != len(chosen) or not all(0 <= axis < rank for axis in chosen):
        raise error(
            "shape", f"dimensions = {list(chosen)} are not distinct axes of a rank-{rank} tensor", node.at
        )
    return tuple(axis for axis in range(rank) if axis not in chosen)


def _broadcast_indexing(node: Node) -> Indexing:
    loops = tuple(range(node.result.type.rank))
    return Indexing(len(loops), (_other_axes(node, len(loops)), loops), (loops,))


def _transpose_indexing(node: Node) -> Indexing:
    permutation = node.attrs["permutation"]
    loops = tuple(range(node.result.type.rank))
    if tuple(sorted(permutation)) != loops:
        raise error("shape", f"{list(permutation)} is no permutation of {len(loops)} axes", node.at)
    return Indexing(len(loops), (tuple(permutation.index(axis) for axis in loops), loops), (loops,))


def _reduce_loops(node: Node) -> Indexing:
    count = len(node.results)
    loops = tuple(range(node.inputs[0].type.rank))
    kept = _other_axes(node, len(loops))
    reduced = tuple(sorted(node.attrs["dimensions"]))
    own, captured = split_captures(node, node.inputs)
    operands = (loops,) * len(own) + ((),) * len(captured) + (kept,) * count
    return Indexing(len(loops), operands, (kept,) * count, reduced)


def _moved(node: Node) -> Expr:
    return formula.operands_of(node)[0]


def _complete_reduce(node: Node, draft: forms.Draft) -> Node:
    """Replace a region that applies one op to each result by the attribute `combiners`.

    Only such a reduce can be tiled. Any other region stays as the body, and `combiners` is empty.
    """
    if not node.outs or len(split_captures(node, node.inputs)[0]) != len(node.outs):
        raise error("syntax", "linalg.reduce needs as many inputs as destinations", node.at)
    if node.body:
        _check_region(node)
        combiners = () if "captures" in node.attrs else _plain_combiners(node.body)
        return node.replace(
            attrs={**node.attrs, "combiners": combiners}, body=None if combiners else node.body
        )
    written = [
        forms.OLD_NAMES.get(name, name) for name in draft.attrs if name.startswith(("arith.", "math."))
    ]
    if len(written) != 1 or len(node.results) != 1:
        raise error("syntax", "linalg.reduce needs a region, or one op such as { arith.addf }", node.at)
    if written[0] in COMBINERS:
        return node.replace(attrs={**node.attrs, "combiners": tuple(written)})
    if written[0] not in BINARY:
        hint = f"the combining ops are {', '.join(COMBINERS)}"
        raise error("unsupported", f"a linalg.reduce that combines with {written[0]}", node.at, help=hint)
    element, total, result = (Value(name, node.result.type.element) for name in ("%in", "%init", "%next"))
    step = Node(written[0], (total, element), (), (result,), at=node.at)
    BINARY[step.op](step, step.op, formula.operands_of(step))
    body = Graph(node.op, (element, total), (step,), (result,), at=node.at)
    return node.replace(attrs={**node.attrs, "combiners": ()}, body=body)


def _plain_combiners(body: Graph) -> tuple[str, ...]:
    """Return for each result the op that combines element and init; () if the body does more."""
    steps = [body.producers.get(value) for value in body.results]
    for number, step in enumerate(steps):
        if not step or step.op not in COMBINERS or set(step.inputs) != set(body.args[number :: len(steps)]):
            return ()
    return tuple(step.op for step in steps if step)


def _check_region(node: Node) -> None:
    check_scalar_body(node, [value.type.element for value in mapped_operands(node)], node.inputs[0].type.rank)
    if any(value.type.rank for value in split_captures(node, node.inputs)[1]):
        raise error("unsupported", "a linalg.reduce whose region reads a tensor from outside", node.at)


def _check_reduce(node: Node) -> None:
    if node.body:
        return _check_region(node)
    operands = formula.operands_of(node)
    for number, name in enumerate(node.attrs["combiners"]):
        COMBINERS[name](node, name, operands[number :: len(node.results)])


def _check_with_index(node: Node) -> None:
    checks.count(node, 1, 2)
    checks.one_element_type(node, (node.inputs[0], node.results[0]))
    checks.integers(node, (*node.inputs[1:], node.results[1]))
    if node.attrs["reduce_kind"].endswith("ui"):
        checks.integers(node, node.inputs)
    if len(node.attrs["dimensions"]) != 1:
        raise error("unsupported", f"{node.op} along {len(node.attrs['dimensions'])} axes", node.at)


def _row(name: str, role: Role, attribute: str, **fields: Any) -> Op:
    attrs = {attribute: attributes.integers()}
    return Op(name, role, forms.structured, has_outs=True, attrs=attrs, **fields)


OPS = (
    _row(
        "linalg.broadcast",
        Role.BROADCAST,
        "dimensions",
        inputs=1,
        indexing=_broadcast_indexing,
        formula=_moved,
    ),
    _row(
        "linalg.transpose",
        Role.TRANSPOSE,
        "permutation",
        inputs=1,
        indexing=_transpose_indexing,
        formula=_moved,
    ),
    _row(
        "linalg.reduce",
        Role.REDUCE,
        "dimensions",
        results=None,
        has_body=True,
        complete=_complete_reduce,
        check=_check_reduce,
        indexing=lambda node: None if node.body else _reduce_loops(node),
        loops=_reduce_loops,
        inits=destinations,
    ),
    Op(
        "hfusion.reduce_with_index",
        Role.REDUCE,
        forms.structured,
        results=2,
        has_outs=True,
        attrs={
            "reduce_kind": attributes.enum(
                "hfusion.reduce_with_index_kind", ("min", "max", "minui", "maxui")
            ),
            "tie_break_left": attributes.boolean(True),
            "unsigned_src": attributes.boolean(False),
            "dimensions": attributes.integers(),
        },
        check=_check_with_index,
        loops=_reduce_loops,
        inits=destinations,
    ),
)
