"""Runs nodes on whole tensors: scalars, and the ops that are not computed tile by tile."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from npujax.graph.ir import Node
from npujax.graph.moves import only_moves
from npujax.graph.ops import indexing, read_operands
from npujax.lowering import pointwise
from npujax.lowering.frame import Frame
from npujax.lowering.whole import loops, products, regions, scalars, sequences, slices, special, tensor
from npujax.lowering.whole.rule import Arrays, Rule, all_lanes, is_unfilled
from npujax.ops.arrays import Encoded, RuleKind


def evaluate_node(frame: Frame, node: Node, operands: Sequence[Encoded]) -> list[Encoded]:
    """Return the results of a node, given all its operands."""
    rule = RULES[node.op] if indexing(node) is None else _AS_ONE_TILE
    kind = rule.kind
    if only_moves(node):
        kind = RuleKind.MOVES
        operands = operands[:1]  # the other operands only give sizes
    elif kind is RuleKind.EXACT:
        operands = [_without_prefill(frame, node, number, x) for number, x in enumerate(operands)]
    return frame.call(node, lambda frame, arrays: rule.compute(frame, node, arrays), kind, operands)


def run_node(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    """Do as `evaluate_node` does, on the plain arrays that a rule has."""
    encoded = [Encoded(x, value.type.dtype) for x, value in zip(operands, node.operands, strict=True)]
    return [frame.math.read(result) for result in evaluate_node(frame, node, encoded)]


def _without_prefill(frame: Frame, node: Node, number: int, operand: Encoded) -> Encoded:
    """Return the operand, or zeros if the op does not read it or nothing has filled it.

    An unfilled tensor holds NaN. On the fast path, that would needlessly cause a second, exact run.
    """
    if number in read_operands(node) and not is_unfilled(node, number):
        return operand
    return frame.math.from_memory(jnp.zeros_like(operand.array), operand.dtype)


def _as_one_tile(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    shape = frame.shape(node.results[0])
    return pointwise.compute(frame, node, dict(enumerate(operands)), shape, all_lanes(shape))


_AS_ONE_TILE = Rule(_as_one_tile, RuleKind.COMPOSED)
_FAMILIES = (tensor, slices, scalars, sequences, special, products, regions)

RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
RULES["scf.for"] = Rule(functools.partial(loops.run_loop, run_node), RuleKind.COMPOSED)
