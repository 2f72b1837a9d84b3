"""Finds the arrays that XLA's CPU back end should materialise in their own shape before they are stored.

A fused loop runs over the shape of its last operation. If that is a flat buffer, each broadcast inside costs
a division for every element, and nothing is vectorised.
"""

from __future__ import annotations

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.slices import StridedSlice


def shaped(body: nodes.Body) -> frozenset[Array]:
    """Return the arrays of several axes that would be slow to compute in one flat loop."""
    found: set[Array] = set()
    for node in nodes.walk(body):
        if isinstance(node, nodes.PURE) and len(node.result.axes) > 1 and _needs_coordinates(node, found):
            found.add(node.result)
    return frozenset(found)


def _needs_coordinates(node: nodes.Node, found: set[Array]) -> bool:
    """Whether computing an element of the result needs its index along each axis, not just a flat index."""

    def any_broadcast_or_found(operands: tuple[Array, ...], result: Array) -> bool:
        return any(operand in found or operand.axes not in ((), result.axes) for operand in operands)

    match node:
        case nodes.Read(pattern=StridedSlice() as strided):
            return not strided.is_contiguous
        case nodes.Read(pattern=nodes.Scattered(addresses)):
            return addresses in found
        case nodes.Compute():
            return any_broadcast_or_found(node.inputs, node.result)
        case nodes.Select():
            return any_broadcast_or_found((node.condition, node.chosen, node.otherwise), node.result)
        case nodes.Constant() | nodes.Pick() | nodes.Resize():
            return True
    raise TypeError(f"a {type(node).__name__} is not a pure node")
