"""Finds the tensors of which a dense program sets every cell, and those that it only adds to.

The first kind is searched for NaN once instead of at each store, and need not be copied in unless it is read.
The second kind is searched for tiny floats once instead of at each atomic. These searches tell the fast path
when it needs the exact one, so a tensor that is wrongly listed here can give a wrong result. One that is left
out only costs time.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BF16, F16, F32
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import is_one_to_one
from npujax.simt.dense.independence import never_meet
from npujax.simt.dense.indices import points
from npujax.simt.dense.patterns import span_of
from npujax.simt.dense.proofs import highest, lowest

_MAX_WRITES = 32  # to one tensor, that are compared in pairs


@dataclass(frozen=True)
class WritePatterns:
    set_once: frozenset[Buffer]  # each cell is stored by exactly one node, outside any loop
    # Of those, the float tensors in which each active lane has a cell of its own, so no NaN of any is lost.
    keep_nans: frozenset[Buffer]
    overwritten: frozenset[Buffer]  # each cell is stored, and none is read: the old contents do not matter
    summed: frozenset[Buffer]  # float32, and changed only by atomic sums whose old values are unused
    stored_often: frozenset[Buffer]  # by more than one node


def write_patterns(body: nodes.Body, cells: Callable[[Buffer], int]) -> WritePatterns:
    """Return the patterns of a body's tensors. `cells` gives the size of a buffer."""
    on_grid = nodes.accessed_on_grid(body)  # a launch on the grid has no nodes that tell what it does
    accesses = nodes.accesses(body)
    set_once = set()
    overwritten = set()
    summed = set()
    for buffer in nodes.written(body):
        if buffer.is_on_chip or buffer in on_grid:
            continue
        own = [access for access in accesses if access.buffer is buffer]
        changes = [access for access in own if not isinstance(access, nodes.Read)]
        writes = [access for access in changes if isinstance(access, nodes.Write)]
        if buffer.cell == F32 and all(map(_is_sum, changes)):
            summed.add(buffer)
        if writes == changes and all(write in body for write in writes) and _partition(writes, cells(buffer)):
            set_once.add(buffer)
        if writes == own and (buffer in set_once or _spans_cover(body, writes, cells(buffer))):
            overwritten.add(buffer)
    stores = Counter(access.buffer for access in accesses if not isinstance(access, nodes.Read))
    stored_often = frozenset(buffer for buffer, count in stores.items() if count > 1)
    lossy = {
        each.buffer for each in accesses if isinstance(each, nodes.Write) and not _has_own_cells(each, cells)
    }
    keep_nans = frozenset(buffer for buffer in set_once - lossy if buffer.cell in (F32, F16, BF16))
    return WritePatterns(
        frozenset(set_once), keep_nans, frozenset(overwritten), frozenset(summed), stored_often
    )


def _has_own_cells(write: nodes.Write, cells: Callable[[Buffer], int]) -> bool:
    """Whether each active lane provably stores to another cell, and inside the buffer."""
    address = write.address.static
    if address is None or not is_one_to_one(write.order, write.address, write.active):
        return False
    bounds = write.active.bounds
    return lowest(address, bounds) >= 0 and highest(address, bounds) < cells(write.buffer)


def _is_sum(access: nodes.MemoryAccess) -> bool:
    return isinstance(access, nodes.Update) and access.op in ("add", "sub") and access.result is None


def _partition(writes: list[nodes.Write], cells: int) -> bool:
    """Whether stores outside any loop provably share no cell, and have as many as the buffer."""
    if len(writes) > _MAX_WRITES or sum(_cells_set(write, cells) for write in writes) != cells:
        return False
    is_counted = all(_cells_set(write, cells) for write in writes)
    return is_counted and all(itertools.starmap(never_meet, itertools.combinations(writes, 2)))


def _cells_set(write: nodes.Write, cells: int) -> int:
    """Return how many cells a store sets, or 0 if that is not known."""
    span = _gapless_span(write, cells)
    if span:
        return len(span)
    address = write.address.static
    if address is None or not write.active.is_always or address.low < 0 or address.high >= cells:
        return 0
    return points(address.axes) if is_one_to_one(address.axes, write.address, write.active) else 0


def _gapless_span(write: nodes.Write, cells: int) -> range | None:
    """Return the cells that a store sets, if it provably sets all of a range."""
    address = write.address.static
    if address is None or points(address.axes) != address.high - address.low + 1:
        return None
    return span_of(write, cells) if is_one_to_one(address.axes, write.address, write.active) else None


def _spans_cover(body: nodes.Body, writes: list[nodes.Write], cells: int) -> bool:
    may_end_early = (loop for loop in nodes.walk(body) if isinstance(loop, nodes.Loop) and loop.going)
    unsure = {node for loop in may_end_early for node in nodes.walk(loop.body)}
    spans = filter(None, (_gapless_span(write, cells) for write in writes if write not in unsure))
    gap = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start <= gap:
            gap = max(gap, span.stop)
    return gap >= cells
