"""The `linalg` ops that add, permute or remove axes."""

from typing import Any

from npujax.diagnostics import error
from npujax.graph import formula
from npujax.graph.formula import Expr, Function
from npujax.graph.ir import Graph, Node
from npujax.graph.mlir import forms
from npujax.graph.ops import attributes
from npujax.graph.ops.arith import BINARY
from npujax.graph.ops.row import Indexing, Op, Role

_COMBINING = ("add", "mul", "maximum", "minimum", "maxnum", "minnum", "and", "or", "xor")
COMBINERS: dict[str, Function] = {
    name: function for name, function in BINARY.items() if function.name in _COMBINING
}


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
    permutation, loops = node.attrs["permutation"], tuple(range(node.result.type.rank))
    if tuple(sorted(permutation)) != loops:
        raise error("shape", f"{list(permutation)} is no permutation of {len(loops)} axes", node.at)
    return Indexing(len(loops), (tuple(permutation.index(axis) for axis in loops), loops), (loops,))


def _reduce_indexing(node: Node) -> Indexing:
    count, loops = len(node.results), tuple(range(node.inputs[0].type.rank))
    kept = _other_axes(node, len(loops))
    reduced = tuple(sorted(node.attrs["dimensions"]))
    return Indexing(len(loops), (loops,) * count + (kept,) * count, (kept,) * count, reduced)


def _moved(node: Node) -> Expr:
    return formula.operands_of(node)[0]


def _complete_reduce(node: Node, draft: forms.Draft) -> Node:
    """Replace the short form or the region by the name of one combining op for each result."""
    if not node.inputs or len(node.inputs) != len(node.outs):
        raise error("syntax", "linalg.reduce needs as many inputs as destinations", node.at)
    if node.body:
        combiners = _region_combiners(node, node.body)
    else:
        written = tuple(name for name in draft.attrs if name.startswith(("arith.", "math.")))
        combiners = tuple(forms.OLD_NAMES.get(name, name) for name in written)
    if len(combiners) != len(node.results):
        raise error("syntax", "linalg.reduce needs a region, or one op such as { arith.addf }", node.at)
    for name in combiners:
        if name not in COMBINERS:
            hint = f"the combining ops are {', '.join(COMBINERS)}"
            raise error("unsupported", f"a linalg.reduce that combines with {name}", node.at, help=hint)
    return node.replace(attrs={**node.attrs, "combiners": combiners}, body=None)


def _region_combiners(node: Node, body: Graph) -> tuple[str, ...]:
    if [arg.type for arg in body.args] != [value.type.element for value in node.operands]:
        raise error("type", "the region's arguments must be the elements of the operands", node.at)
    steps = [body.producers.get(value) for value in body.results]
    for number, step in enumerate(steps):
        if step is None or set(step.inputs) != set(body.args[number :: len(steps)]):
            message = "a linalg.reduce whose region is more than one combining op for each result"
            raise error("unsupported", message, node.at)
    return tuple(step.op for step in steps if step)


def _check_reduce(node: Node) -> None:
    operands = formula.operands_of(node)
    for number, name in enumerate(node.attrs["combiners"]):
        COMBINERS[name](node, name, operands[number :: len(node.results)])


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
        indexing=_reduce_indexing,
    ),
)
