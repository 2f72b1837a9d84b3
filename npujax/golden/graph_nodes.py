"""Says what a graph's node computes, and names it, for the labels, the bounds and the explanations."""

from npujax.autoschedule.nest import op_name
from npujax.golden import sensitivity
from npujax.graph import formula
from npujax.graph.formula import Apply, Cast, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import formula_of, is_unfilled, role
from npujax.graph.ops.row import Role

_MOVES = ("arith.constant", "hfusion.flip", "hfusion.gather", "hfusion.interleave", "hfusion.deinterleave")


def ops_of(node: Node) -> list[str]:
    """Return the names of the scalar ops that an elementwise node applies."""
    expr = formula_of(node)
    return [part.name for part in formula.walk(expr) if isinstance(part, Apply)] if expr else []


def described(node: Node) -> str:
    """Return the node as messages name it, such as `exp (%3) at line 7`."""
    name = op_name(node)
    short = name.partition(":")[2] if "elemwise" in name else node.op.partition(".")[2]
    return sensitivity.named(f"{short} ({node.results[0].name})", node.at)


def is_move(node: Node) -> bool:
    """Whether the node only places elements, as a slice, a gather or a constant does."""
    return node.op.startswith("tensor.") or node.op in _MOVES


def is_plain_cast(node: Node) -> bool:
    """Whether the node casts one operand, and does nothing else."""
    expr = formula_of(node) if role(node) is Role.ELEMENTWISE and not node.body else None
    return isinstance(expr, Cast) and isinstance(expr.args[0], Operand)


def is_float_sum(node: Node) -> bool:
    return tuple(node.attrs.get("combiners", ())) == ("arith.addf",)


def is_sum(node: Node) -> bool:
    """Whether the node is a reduce that adds floats or integers."""
    return node.attrs.get("combiners") in (("arith.addf",), ("arith.addi",))


def filled_values(graph: Graph) -> list[Value]:
    return [value for value in graph.values() if not is_unfilled(graph, value)]
