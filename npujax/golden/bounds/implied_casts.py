"""Finds the narrowing casts that no author wrote.

`jnp.sum`, `mean`, `var` and `std` of a 16-bit array widen it, reduce, and cast back. That cast is the op's
own rounding, which a device with higher precision inside leaves out, as torch's softmax does.
"""

from npujax.golden.graph_nodes import is_float_sum, ops_of
from npujax.graph.formula import Cast, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import behind_reshapes, formula_of
from npujax.ops.dtypes import F32, DType
from npujax.ops.modes import Rounding


def implied_casts(graph: Graph) -> set[Node]:
    """Return the casts that end a statistic of a 16-bit array."""
    return {
        node
        for node in graph.nodes
        if cast_source(node) == F32
        and node.result.type.dtype.is_float
        and node.result.type.dtype.bits == 16
        and _is_statistic(graph, node.inputs[0], node.result.type.dtype)
    }


def cast_source(node: Node | None) -> DType | None:
    """Return the source type, if the node is a cast to nearest and nothing else."""
    match formula_of(node) if node and not node.body else None:
        case Cast(args=(Operand(number=0, dtype=source),), rounding=Rounding.RINT):
            return source
    return None


def _producer(graph: Graph, value: Value) -> Node | None:
    return graph.producers.get(behind_reshapes(graph, value))


def _is_statistic(graph: Graph, value: Value, narrow: DType) -> bool:
    """Whether the value is a sum, mean, variance or deviation of an array that was widened from `narrow`."""
    node = _producer(graph, value)
    for step in ("sqrt", "div"):  # `std` ends in a root, and `mean` and `var` in a division
        if node and ops_of(node) == [step] and all(not count.type.rank for count in node.inputs[1:]):
            node = _producer(graph, node.inputs[0])
    if node is None or not is_float_sum(node):
        return False
    terms = _producer(graph, node.inputs[0])
    if terms and ops_of(terms) == ["mul"] and len(set(terms.inputs)) == 1:
        deviations = _producer(graph, terms.inputs[0])
        if deviations is None or ops_of(deviations) != ["sub"]:
            return False
        terms = _producer(graph, deviations.inputs[0])
    return cast_source(terms) == narrow
