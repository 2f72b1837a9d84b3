"""Finds the tensors that a dense program only overwrites, and those that it only adds to.

The first kind need not be copied in, and is searched for NaN once instead of at each store. The second kind
is searched for tiny floats once instead of at each atomic. These searches tell the fast path when it needs
the exact one, so a tensor that is wrongly listed here can give a wrong result. One that is left out only
costs time.
"""

from __future__ import annotations

from collections.abc import Callable

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import F32
from npujax.simt.dense import nodes
from npujax.simt.dense.indices import StaticIndex, points
from npujax.simt.dense.slices import provably_separates


def overwritten(body: nodes.Body, cells: Callable[[Buffer], int]) -> frozenset[Buffer]:
    """Return the tensors of which the body provably sets every cell, and reads none.

    Their old contents are replaced by zeros. `moves` also puts off their check for a computed NaN until the
    end of the run, which is exact only because nothing reads them. `cells` gives the size of a buffer.
    """
    excluded = nodes.accessed_on_grid(body)  # a launch on the grid has no nodes that tell what it does
    spans: dict[Buffer, list[range]] = {}
    for access in nodes.accesses(body):
        if not isinstance(access, nodes.Write):
            excluded.add(access.buffer)
        # A write inside a `Repeat` has no span, since its mask depends on data.
        elif access.span and access.address and _has_no_gaps(access.address):
            spans.setdefault(access.buffer, []).append(access.span)
    covered = {buffer for buffer in spans if _first_gap(spans[buffer]) >= cells(buffer)}
    return frozenset(buffer for buffer in covered - excluded if not buffer.is_on_chip)


def summed(body: nodes.Body) -> frozenset[Buffer]:
    """Return the float32 tensors that only change by atomic sums whose old values are unused.

    XLA's own sum is exact unless it meets a tiny, infinite or NaN float. The fast path looks for those in
    such a tensor once, at the start, instead of at each atomic. It still checks each atomic's terms.
    """
    added_to = set()
    excluded = nodes.accessed_on_grid(body)
    for access in nodes.accesses(body):
        if isinstance(access, nodes.Update) and access.op in ("add", "sub") and access.result is None:
            added_to.add(access.buffer)
        elif not isinstance(access, nodes.Read):
            excluded.add(access.buffer)
    return frozenset(buffer for buffer in added_to - excluded if buffer.cell == F32 and not buffer.is_on_chip)


def _has_no_gaps(address: StaticIndex) -> bool:
    """Whether each cell from the lowest address to the highest provably belongs to exactly one position."""
    is_one_to_one = all(provably_separates(address, axis) for axis in address.axes)
    return is_one_to_one and points(address.axes) == address.high - address.low + 1


def _first_gap(spans: list[range]) -> int:
    """Return the first cell that none of the spans holds."""
    gap = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start <= gap:
            gap = max(gap, span.stop)
    return gap
