"""Finds the tensors that a dense program writes in one simple way only, which saves passes over them."""

from __future__ import annotations

from collections.abc import Callable

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import F32
from npujax.simt.dense import nodes
from npujax.simt.dense.indices import StaticIndex, points
from npujax.simt.dense.slices import separates


def overwritten(body: nodes.Body, cells: Callable[[Buffer], int]) -> frozenset[Buffer]:
    """Return the tensors of which the body sets every cell and reads none. They need not be copied in."""
    read = nodes.accessed_on_grid(body)
    spans: dict[Buffer, list[range]] = {}
    for access in nodes.accesses(body):
        if not isinstance(access, nodes.Write):
            read.add(access.buffer)
        # A write inside a `Repeat` has no span, since its mask depends on data.
        elif access.span and access.address and _has_no_gaps(access.address):
            spans.setdefault(access.buffer, []).append(access.span)
    covered = {buffer for buffer in spans if _first_gap(spans[buffer]) >= cells(buffer)}
    return frozenset(buffer for buffer in covered - read if not buffer.is_on_chip)


def summed(body: nodes.Body) -> frozenset[Buffer]:
    """Return the float32 tensors that only change by atomic sums whose old values are unused."""
    added_to = set()
    others = nodes.accessed_on_grid(body)
    for access in nodes.accesses(body):
        if isinstance(access, nodes.Update) and access.op in ("add", "sub") and access.result is None:
            added_to.add(access.buffer)
        elif not isinstance(access, nodes.Read):
            others.add(access.buffer)
    return frozenset(buffer for buffer in added_to - others if buffer.cell == F32 and not buffer.is_on_chip)


def _has_no_gaps(address: StaticIndex) -> bool:
    """Whether each cell from the lowest address to the highest belongs to exactly one position."""
    is_one_to_one = all(separates(address, axis) for axis in address.axes)
    return is_one_to_one and points(address.axes) == address.high - address.low + 1


def _first_gap(spans: list[range]) -> int:
    """Return the first cell that none of the spans holds."""
    gap = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start <= gap:
            gap = max(gap, span.stop)
    return gap
