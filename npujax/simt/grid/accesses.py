"""Loads, stores and atomics. The lanes' writes are gathered, and applied to memory in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.simt.common.memory import NOWHERE, Access, differs
from npujax.simt.common.updates import is_native_sum, updated
from npujax.simt.grid import host_memory, reporting, runs, tracing
from npujax.simt.grid.addressing import access_to, address, landing_order
from npujax.simt.grid.lane import Lane


def load(lane: Lane, statement: ir.Load) -> None:
    view = statement.view
    addresses = address(lane, view, statement.index)
    tracing.elements(lane, statement, view, "read", addresses, lane.mask_for(addresses.shape))
    length = runs.run_length(lane, statement, addresses)
    if length:
        lane.define(statement.result, runs.read(lane, statement, addresses, length))
    else:
        lane.define(statement.result, read(lane, access_to(lane, view, statement), addresses))


def store(lane: Lane, statement: ir.Store) -> None:
    view = statement.view
    active = lane.active_elements
    addresses = address(lane, view, statement.index)
    addresses = jnp.broadcast_to(addresses, np.broadcast_shapes(addresses.shape, active.shape))
    tracing.elements(lane, statement, view, "write", addresses, active)
    length = runs.run_length(lane, statement, addresses)
    if length:
        runs.write(lane, statement, addresses, length)
    else:
        write(lane, statement, view, active, addresses, lane.get(statement.value))


def atomic(lane: Lane, statement: ir.Atomic) -> None:
    view = statement.view
    addresses = address(lane, view, statement.index)
    tracing.elements(lane, statement, view, "atomic", addresses, lane.active)
    operands = [lane.get(value) for value in statement.inputs]
    is_used = statement.result in lane.run.analysis.used
    old = update(lane, statement, view, statement.op, lane.active, addresses, operands, is_used=is_used)
    if old is None:
        return
    order = landing_order(lane, statement)
    if not isinstance(order, slice):
        old = old[np.argsort(order).astype(np.int32)]
    lane.define(statement.result, lane.math.from_memory(lane.own(old), view.dtype))


def read(lane: Lane, access: Access, addresses: jax.Array) -> Encoded:
    buffer = access.buffer
    if not lane.run.needs(buffer):
        values = jnp.zeros(addresses.shape, access.numerics.encoded_type(access.dtype))
    elif buffer in lane.run.analysis.oversized:
        everyones = host_memory.read(lane, access, lane.across(addresses))
        values = lane.own(everyones.reshape(-1, *addresses.shape))
    else:
        values = lane.reads.after_read(buffer, access.read(lane.memory[buffer], addresses), lane.across)
    return lane.math.from_memory(values, access.dtype)


def write(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    active: jax.Array,
    addresses: jax.Array,
    value: Encoded,
) -> None:
    access = access_to(lane, view, statement)
    buffer = access.buffer
    order = landing_order(lane, statement, addresses.size * (lane.iterations or 1))
    bits = jnp.broadcast_to(lane.math.to_memory(value, active), addresses.shape)
    tracing.stored_values(lane, statement, view, addresses, active, order, bits)
    if not lane.run.needs(buffer):
        return
    values = lane.across(bits)[order]
    if buffer in lane.run.analysis.oversized:
        _write_on_host(lane, access, lane.across(jnp.where(active, addresses, -1))[order], values)
        return
    places = lane.reads.before_write(buffer, lane.across(jnp.where(active, addresses, NOWHERE))[order])
    reporting.flush_needs_exact(lane)
    _commit(lane, access, places, access.write(lane.memory[buffer], places, values))


def update(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    op: str,
    active: jax.Array,
    addresses: jax.Array,
    operands: Sequence[Encoded],
    *,
    is_used: bool,
) -> jax.Array | None:
    """Apply an atomic in all lanes. If the old values are used, return them in the order of landing."""
    access = access_to(lane, view, statement)
    buffer = access.buffer
    numerics = lane.run.numerics
    if not lane.run.needs(buffer):
        return jnp.zeros_like(lane.across(operands[0].array)) if is_used else None
    order = landing_order(lane, statement, addresses.size)
    values = [lane.across(lane.math.to_memory(operand, active))[order] for operand in operands]
    if buffer in lane.run.analysis.oversized:
        places = lane.across(jnp.where(active, addresses, -1))[order]
        old = _update_on_host(lane, access, op, places, values, is_used)
        return old if is_used else None
    addresses = jnp.where(active, addresses, NOWHERE)
    if is_native_sum(numerics, access, op, is_used):
        lane.math.require_ordinary(operands[0], active)
        lane.math.require_ordinary(read(lane, access, addresses), active)
    reporting.flush_needs_exact(lane)
    places = lane.reads.before_write(buffer, lane.across(addresses)[order])
    cells, old = updated(numerics, access, op, lane.memory[buffer], places, values, is_used)
    _commit(lane, access, places, cells)
    return old if is_used else None


def _commit(lane: Lane, access: Access, places: jax.Array, cells: jax.Array) -> None:
    """Replace a buffer that has been written at `places`."""
    if _is_awaited(lane, access):
        is_new = differs(access.read(lane.memory[access.buffer], places), access.read(cells, places))
        lane.update(changed_awaited=lane.status.changed_awaited | (is_new & (places != NOWHERE)).any())
    lane.memory[access.buffer] = cells


def _is_awaited(lane: Lane, access: Access) -> bool:
    """Whether a change of this buffer counts as the progress of a `while` loop."""
    return lane.in_while and access.buffer in lane.run.analysis.awaited


def _write_on_host(lane: Lane, access: Access, places: jax.Array, values: jax.Array) -> None:
    """Write the values of all lanes into an oversized buffer, leaving out negative places."""
    if _is_awaited(lane, access):
        is_new = differs(host_memory.read(lane, access, places), values) & (places >= 0)
        lane.update(changed_awaited=lane.status.changed_awaited | is_new.any())
    host_memory.write(lane, access, places, values)


def _update_on_host(
    lane: Lane, access: Access, op: str, places: jax.Array, values: list[jax.Array], is_used: bool
) -> jax.Array:
    """Fetch the elements into a small buffer, update that, and write them back. Return the old values."""
    ordered = jnp.sort(places)
    slots = jnp.searchsorted(ordered, places).astype(np.int32)
    cells = access.to_cells(host_memory.read(lane, access, ordered)).ravel()
    active_slots = jnp.where(places < 0, NOWHERE, slots)
    cells, old = updated(lane.run.numerics, access, op, cells, active_slots, values, is_used)
    _write_on_host(lane, access, places, access.read(cells, slots))
    return old
