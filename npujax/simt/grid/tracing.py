"""Makes the trace records of a checked run: each access and each sync call, with the lanes that make it.

`reporting.flush` sends them to the host, where `simt.recording` turns them into the checker's events.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.memory.events import Kind
from npujax.ops import floats
from npujax.simt.grid.addressing import address, landing_order
from npujax.simt.grid.lane import Lane
from npujax.simt.recording import Box, Elements, Integers, RecordKind, Signal, TraceRecord, can_record_values
from npujax.targets import UB


def elements(
    lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind, addresses: jax.Array, active: jax.Array
) -> None:
    """Record an access with an address for each element."""
    if _matters(lane, statement, view, kind):
        order = slice(None) if kind == "read" else landing_order(lane, statement, addresses.size)
        _record(lane, Elements(statement, view, kind, _threads(lane), order), active, addresses)


def stored_values(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    addresses: jax.Array,
    active: jax.Array,
    order: Any,
    values: jax.Array,
) -> None:
    """Record a store together with its bits, if this run was asked for them."""
    if _wants_values(lane, statement, view, "write"):
        bits = floats.to_bits(values) if jnp.issubdtype(values.dtype, jnp.floating) else values
        _record(
            lane, Elements(statement, view, "write", _threads(lane), order, True), active, addresses, bits
        )


def box(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    kind: Kind,
    sizes: Iterable[Any],
    strides: Iterable[Any],
    where: Any = True,
    skipped: Any = 0,
    strips: ir.Strips | None = None,
) -> None:
    """Record an access to rows and columns that start `skipped` elements after the view's offset."""
    if _matters(lane, statement, view, kind):
        start = address(lane, view) + skipped
        pitch = [lane.integer(strips.pitch)] if strips else []
        record = Box(statement, view, kind, strips)
        _record(lane, record, lane.active & where, start, *sizes, *strides, *pitch)


def region(lane: Lane, statement: ir.Statement, tile: ir.Region, kind: Kind) -> None:
    """Record an access to a tile's valid region."""
    box(
        lane, statement, tile.view, kind, map(lane.integer, tile.valid), tile.view.strides, strips=tile.strips
    )


def result(lane: Lane, statement: ir.Statement, tile: ir.Region, rest: Kind) -> None:
    """Record a write of a tile's valid region. `rest` says what a vector core does to the others."""
    is_in_own_ub = tile.view.allocation.space is UB and tile.view.core is None
    if lane.run.traces and tile.whole and is_in_own_ub and not tile.strips:
        rows, columns = map(lane.integer, tile.valid)
        is_partial = (rows < tile.whole[0]) | (columns < tile.whole[1])
        box(lane, statement, tile.view, rest, tile.whole, tile.view.strides, is_partial)
    region(lane, statement, tile, "write")


def signal(lane: Lane, statement: ir.Statement, *ids: ir.Value) -> None:
    """Record that the active lanes have come to a statement."""
    if lane.run.traces:
        _record(lane, Signal(statement, _threads(lane)), lane.active, 0, *map(lane.integer, ids))


def integers(lane: Lane, statement: ir.Statement, values: Sequence[jax.Array]) -> None:
    """Record the inputs of a call of register code, or the value of a variable that its slice observes."""
    numbers = jnp.concatenate([value.astype(np.int64).ravel() for value in values] or [np.zeros(1, np.int64)])
    low = numbers.astype(np.int32)
    high = (numbers >> 32).astype(np.int32)
    _record(lane, Integers(statement), lane.active, jnp.zeros_like(low), low, high)


def _threads(lane: Lane) -> int:
    return 0 if lane.thread is None else lane.threads


def _wants_values(lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind) -> bool:
    return lane.run.analysis.layout[view.allocation] in lane.run.valued and can_record_values(
        statement, view, kind
    )


def _matters(lane: Lane, statement: ir.Statement, view: ir.View, kind: Kind) -> bool:
    """Whether the checker needs this access, and `stored_values` does not record it.

    A read of a tensor that nothing writes cannot race. It is recorded only if the tensor is a view with gaps,
    to find a kernel that walks it as if it were dense.
    """
    if not lane.run.traces:
        return False
    if _wants_values(lane, statement, view, kind):
        return isinstance(statement, ir.WriteRegion)  # its values do not show its layout
    analysis = lane.run.analysis
    buffer = analysis.layout[view.allocation]
    return buffer.is_on_chip or buffer in analysis.written or view.allocation.has_gaps


def _record(lane: Lane, kind: RecordKind, active: jax.Array, first: Any, *others: Any) -> None:
    """Keep a record of some numbers. The first is negative in the lanes that take no part."""
    if kind.statement in lane.run.analysis.register_calls and not isinstance(kind, Integers):
        return  # the host works out what register code does
    numbers = [jnp.where(active, first, -1), *others]
    rows = jnp.stack(numbers, dtype=lane.run.record_type)
    flat = lane.across(rows)
    shape = (flat.size // rows.size, len(numbers), rows.size // len(numbers))
    lane.pending.records.append((TraceRecord(kind, len(lane.pending.checks), shape, lane.kind), flat))
