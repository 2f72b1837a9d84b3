"""Finds the arguments of a graph that serve as indices, so that random inputs can be drawn in range."""

from collections.abc import Iterator, Mapping, Sequence

from npujax.golden.graph_nodes import is_move
from npujax.golden.inputs import Recipe
from npujax.graph import formula
from npujax.graph.bodies import split_captures
from npujax.graph.formula import Bitcast, Cast, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import formula_of
from npujax.runtime.graphs.sized import SizedGraph

_Outside = Mapping[Value, Value]  # for each argument of a body, the graph's value that it stands for


def index_recipes(sized: SizedGraph) -> dict[int, Recipe]:
    """Return a range for each integer argument that becomes an index through nothing but moves and casts."""
    graph = sized.fused.graph
    limits = _index_limits(graph, sized, {})
    return {
        number: Recipe(parameters=(0, max(limits[arg] - 1, 0)))
        for number, arg in enumerate(graph.args)
        if arg in limits
    }


def indexes_an_empty_axis(sized: SizedGraph) -> bool:
    """Whether the graph looks an element up where there is none, so that no index could be valid."""
    lookups = (pair for node in sized.fused.graph.nodes for pair in _indices_of(node, sized, {}))
    return any(size == 0 and 0 not in sized.shape(index) for index, size in lookups)


def _index_limits(graph: Graph, sized: SizedGraph, outside: _Outside) -> dict[Value, int]:
    """Return, for each value that becomes an index, the length of the shortest axis that it indexes."""
    limits: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        found = list(_indices_of(node, sized, outside))
        if node.results[0] in limits:
            found += [(value, limits[node.results[0]]) for value in _passed_on(node, graph)]
        for value, size in found:
            if not value.type.dtype.is_float:
                limits[value] = min(limits.get(value, size), size)
    return limits


def _passed_on(node: Node, graph: Graph) -> Sequence[Value]:
    """Return the inputs whose elements become the node's result unchanged, but for a cast."""
    if node.op == "tensor.concat":
        return node.inputs
    if is_move(node):
        return node.inputs[:1]
    expr = None if node.body else formula_of(node)
    if expr and all(isinstance(part, Operand | Cast | Bitcast) for part in formula.walk(expr)):
        return node.inputs[:1]
    return [node.inputs[2]] if _wraps_an_index(node, graph) else []


def _wraps_an_index(node: Node, graph: Graph) -> bool:
    """Whether this is `where(i < 0, i + n, i)`, with which JAX lets an index count from the end."""
    if node.op != "hfusion.select":
        return False
    _, shifted, index = node.inputs
    return any(shifted in user.results for user in graph.users.get(index, ()))


def _indices_of(node: Node, sized: SizedGraph, outside: _Outside) -> Iterator[tuple[Value, int]]:
    """Yield each input that the node uses as an index, with the length of the axis that it indexes."""

    def shape(value: Value) -> tuple[int, ...]:
        """Return the value's shape, or () if that is not known."""
        value = outside.get(value, value)
        static = tuple(size for size in value.type.shape if size is not None)
        if len(static) == value.type.rank:
            return static
        return sized.shape(value) if value in sized.fused.graph.users else ()

    if node.op == "hfusion.gather" and shape(node.inputs[0]):
        yield node.inputs[1], shape(node.inputs[0])[node.attrs["axis"]]
    elif node.op == "hfusion.histogram":
        yield node.inputs[0], node.attrs["num_bins"]
    elif node.op == "tensor.extract":
        yield from zip(node.inputs[1:], shape(node.inputs[0]), strict=False)
    elif node.op == "tensor.insert":
        yield from zip(node.inputs[2:], shape(node.inputs[1]), strict=False)
    elif node.body:
        own_inputs, captured_inputs = split_captures(node, node.inputs)
        own_args, captured_args = split_captures(node, node.body.args)
        input_of = dict(zip(captured_args, captured_inputs, strict=True))
        if node.op != "scf.for":
            input_of |= dict(zip(own_args, own_inputs, strict=False))
        outermost = {arg: outside.get(value, value) for arg, value in input_of.items()}
        within = _index_limits(node.body, sized, outermost)
        yield from ((input_of[arg], size) for arg, size in within.items() if arg in input_of)
