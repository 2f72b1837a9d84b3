"""What a traced run tells the checker: each access and each sync call, with the lanes that make it.

Notes gather in the lane, and go to the host together where a loop or a launch begins or ends.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.memory.events import Kind
from npujax.simt import ir
from npujax.simt.grid.lanes import Lane
from npujax.simt.recording import Box, Elements, Signal, Topic


def _note(lane: Lane, topic: Topic, active: jax.Array, first: Any, *others: Any) -> None:
    """The first number is negative in the lanes that take no part."""
    numbers = [jnp.where(active, first, -1), *others]
    parts = [lane.across(jnp.asarray(number).astype(np.int32)) for number in numbers]
    lane.notes.append((topic, len(lane.checks), parts))


def _matters(lane: Lane, view: ir.View) -> bool:
    """Reading a tensor that nothing writes is always safe."""
    buffer = lane.run.facts.layout[view.allocation]
    return lane.run.traces and (buffer.per_block or buffer in lane.run.facts.written)


def elements(
    lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind, address: jax.Array, where: Any = True
) -> None:
    if _matters(lane, view):
        threads = 0 if lane.thread is None else lane.threads
        order = slice(None) if kind == "read" else lane.order(statement, address.size)
        _note(lane, Elements(statement, view, kind, threads, order), lane.active & where, address)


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
    if _matters(lane, view):
        start = lane.address(view, ()) + skipped
        _note(lane, Box(statement, view, kind), lane.active & where, start, *sizes, *strides)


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
        _note(lane, Signal(statement, 0 if lane.thread is None else lane.threads), lane.active, 0, *numbers)
