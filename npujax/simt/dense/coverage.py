"""Finds the buffers that a plan writes in one simple way only."""

from __future__ import annotations

from collections.abc import Callable

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import F32
from npujax.simt.dense import nodes
from npujax.simt.dense.indices import StaticIndex, points
from npujax.simt.dense.slices import separates


def overwritten(body: nodes.Body, cells: Callable[[Buffer], int]) -> frozenset[Buffer]:
    """The tensors of which it sets every cell and reads none. What they held need not be copied in."""
    touches = [node for node in nodes.walk(body) if isinstance(node, nodes.Touch)]
    read = {touch.buffer for touch in touches if not isinstance(touch, nodes.Write)} | nodes.touched_on_grid(
        body
    )
    spans: dict[Buffer, list[tuple[int, int]]] = {}
    for node in touches:
        # A write inside a `Repeat` has no span, since its mask depends on data.
        if isinstance(node, nodes.Write) and node.span and node.address and _has_no_gaps(node.address):
            spans.setdefault(node.buffer, []).append((node.span.start, node.span.stop))
    return frozenset(b for b in spans if not b.is_on_chip and b not in read and _reach(spans[b]) >= cells(b))


def summed(body: nodes.Body) -> frozenset[Buffer]:
    """The float32 tensors that only atomic sums change."""
    changes = [node for node in nodes.walk(body) if isinstance(node, nodes.Write | nodes.Update)]
    others = {
        n.buffer for n in changes if isinstance(n, nodes.Write) or n.op not in ("add", "sub") or n.result
    }
    others |= nodes.touched_on_grid(body)
    return frozenset(n.buffer for n in changes if n.buffer.cell == F32 and not n.buffer.is_on_chip) - others


def _has_no_gaps(address: StaticIndex) -> bool:
    is_one_to_one = all(separates(address, axis) for axis in address.axes)
    return is_one_to_one and points(address.axes) == address.high - address.low + 1


def _reach(spans: list[tuple[int, int]]) -> int:
    """The first cell that none of them holds."""
    reach = 0
    for start, end in sorted(spans):
        if start <= reach:
            reach = max(reach, end)
    return reach
