"""Finds the arrays that XLA's CPU back end should compute in their own shape.

A fused loop runs over the shape of its last operation. If that is a flat buffer, each broadcast inside costs
a division for every element, and nothing is vectorised.
"""

from __future__ import annotations

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.slices import StridedSlice


def shaped(body: nodes.Body) -> frozenset[Array]:
    found: set[Array] = set()
    for node in nodes.walk(body):
        if isinstance(node, nodes.PURE) and len(node.result.axes) > 1 and _minds_shape(node, found):
            found.add(node.result)
    return frozenset(found)


def _minds_shape(node: nodes.Node, found: set[Array]) -> bool:
    match node:
        case nodes.Read(place=StridedSlice() as window):
            return not window.is_straight
        case nodes.Read(place=nodes.Scattered(addresses)):
            return addresses in found
        case nodes.Compute() | nodes.Select():
            parts = (
                node.inputs
                if isinstance(node, nodes.Compute)
                else (node.condition, node.chosen, node.otherwise)
            )
            return any(part in found or part.axes not in ((), node.result.axes) for part in parts)
    return True
