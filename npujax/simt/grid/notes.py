"""What a traced run tells the checker: each access and each sync call, with the lanes that make it.

Notes gather in the lane, and go to the host together where a loop or a launch begins or ends.
"""

from __future__ import annotations

from typing import Any

import jax

from npujax.kernel import ir
from npujax.memory.events import Kind
from npujax.simt.grid.lanes import Lane
from npujax.simt.recording import Box, Elements, Signal, is_store


def _matters(lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind) -> bool:
    """Whether the checker needs this access. `Lane.write` notes a store with its values.

    Reading a tensor that nothing writes is always safe, unless it is a view whose gaps the kernel may miss.
    """
    run, buffer = lane.run, lane.run.analysis.layout[view.allocation]
    if not run.traces or (buffer in run.valued and is_store(statement, view, kind)):
        return False
    return buffer.per_block or buffer in run.analysis.written or view.allocation.has_gaps


def elements(
    lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind, address: jax.Array, where: Any = True
) -> None:
    if _matters(lane, statement, view, kind):
        threads = 0 if lane.thread is None else lane.threads
        order = slice(None) if kind == "read" else lane.order(statement, address.size)
        lane.note(Elements(statement, view, kind, threads, order), lane.active & where, address)


def box(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    kind: Kind,
    sizes: Any,
    strides: Any,
    where: Any = True,
    skipped: Any = 0,
) -> None:
    """Rows and columns that start `skipped` elements after the view's offset."""
    if _matters(lane, statement, view, kind):
        start = lane.address(view, ()) + skipped
        lane.note(Box(statement, view, kind), lane.active & where, start, *sizes, *strides)


def region(lane: Lane, statement: ir.Statement, tile: ir.Region, kind: Kind) -> None:
    if lane.run.traces:
        box(lane, statement, tile.view, kind, map(lane.get, tile.valid), tile.view.strides)


def result(lane: Lane, statement: ir.Statement, tile: ir.Region, rest: Kind) -> None:
    """A write of the valid region, which leaves the `rest` of the tile undefined."""
    if lane.run.traces and tile.whole:
        rows, columns = (lane.get(size) < full for size, full in zip(tile.valid, tile.whole, strict=True))
        box(lane, statement, tile.view, rest, tile.whole, tile.view.strides, rows | columns)
    region(lane, statement, tile, "write")


def signal(lane: Lane, statement: ir.Statement, *numbers: Any) -> None:
    if lane.run.traces:
        lane.note(Signal(statement, 0 if lane.thread is None else lane.threads), lane.active, 0, *numbers)
