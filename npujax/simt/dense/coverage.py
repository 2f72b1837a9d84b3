"""Finds the tensors that a plan overwrites without reading them. What they held need not be copied in."""

from __future__ import annotations

from collections.abc import Callable

from npujax.simt.dense import nodes
from npujax.simt.dense.known import Known, points
from npujax.simt.dense.windows import separates
from npujax.simt.layout import Buffer


def overwritten(body: nodes.Body, cells: Callable[[Buffer], int]) -> frozenset[Buffer]:
    touches = [node for node in nodes.walk(body) if isinstance(node, nodes.Touch)]
    read = {touch.buffer for touch in touches if not isinstance(touch, nodes.Write)}
    spans: dict[Buffer, list[tuple[int, int]]] = {}
    for node in touches:
        # A write inside a `Repeat` never fills, since its mask depends on data.
        if isinstance(node, nodes.Write) and node.fills and node.address and _has_no_gaps(node.address):
            spans.setdefault(node.buffer, []).append((node.address.low, node.address.high + 1))
    return frozenset(b for b in spans if not b.per_block and b not in read and _reach(spans[b]) >= cells(b))


def _has_no_gaps(address: Known) -> bool:
    is_one_to_one = all(separates(address, axis) for axis in address.axes)
    return is_one_to_one and points(address.axes) == address.high - address.low + 1


def _reach(spans: list[tuple[int, int]]) -> int:
    """The first cell that none of them holds."""
    reach = 0
    for start, end in sorted(spans):
        if start <= reach:
            reach = max(reach, end)
    return reach
