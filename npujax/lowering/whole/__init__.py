"""Runs nodes on whole tensors: scalars, and the ops that are not computed tile by tile."""

from npujax.graph.ir import Node
from npujax.graph.ops import indexing
from npujax.lowering import pointwise
from npujax.lowering.frame import Frame
from npujax.lowering.whole import loops, products, regions, scalars, sequences, slices, special, tensor
from npujax.lowering.whole.rule import Arrays, Rule, all_lanes

_FAMILIES = (tensor, slices, scalars, sequences, special, products, regions)

RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}


def run_node(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    """Return the held results of a node, given all its held operands."""
    if node.op == "scf.for":
        return loops.run_loop(run_node, frame, node, operands)
    if indexing(node) is None:
        return RULES[node.op](frame, node, operands)
    shape = frame.shape(node.results[0])
    return pointwise.compute(frame, node, dict(enumerate(operands)), shape, all_lanes(shape))
