"""Atomics: all lanes' updates to a cell apply one after another, in a fixed order."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.ops.dtypes import F32
from npujax.simt.grid import host_memory, notes
from npujax.simt.grid.lanes import Lane
from npujax.simt.grid.memory import NOWHERE, Access
from npujax.simt.grid.updates import is_native_sum, updated


def atomic(lane: Lane, statement: ir.Atomic) -> None:
    view = statement.view
    address = lane.address(view, statement.index)
    notes.elements(lane, statement, view, "atomic", address)
    operands = [lane.for_memory(operand) for operand in statement.inputs]
    is_used = statement.result in lane.run.analysis.used
    old = _update(lane, statement, view, statement.op, lane.active, address, operands, is_used)
    if old is not None:
        order = lane.order(statement)
        lane.define(
            statement.result,
            lane.own(old if isinstance(order, slice) else old[np.argsort(order).astype(np.int32)]),
        )


def add_tile(
    lane: Lane, statement: ir.Transfer, where: jax.Array, window: jax.Array, values: jax.Array
) -> None:
    _update(lane, statement, statement.tensor, "add", where, window, [values], is_used=False)


def _update(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    op: str,
    where: jax.Array,
    address: jax.Array,
    own: list[jax.Array],
    is_used: bool,
) -> jax.Array | None:
    """Give the old values in the order in which the updates land, unless none is needed."""
    access, order = lane.access(view, statement), lane.order(statement, address.size)
    if not lane.run.needs(access.buffer):
        return jnp.zeros_like(lane.across(own[0])) if is_used else None
    if access.buffer in lane.run.analysis.oversized:
        addresses = lane.across(jnp.where(where, address, -1))[order]
        return _update_on_host(lane, access, op, addresses, [lane.across(x)[order] for x in own], is_used)
    address = jnp.where(where, address, NOWHERE)
    addresses, operands = lane.across(address)[order], [lane.across(operand)[order] for operand in own]
    cells, numerics = lane.memory[access.buffer], lane.run.numerics
    is_native = is_native_sum(numerics, access, op, is_used)
    for summand in (own[0], lane.read(access, address)) if is_native else ():
        lane.doubt(numerics.admit(summand, F32), F32, address != NOWHERE)
    lane.settle_doubts()
    addresses = lane.reads.after(access.buffer, addresses)
    cells, old = updated(numerics, access, op, cells, addresses, operands, is_used)
    lane.commit(access, addresses, cells)
    if is_native:  # opposite infinities give a NaN of the back end's choice
        lane.doubt(lane.read(access, address), F32, address != NOWHERE)
    return old if is_used else None


def _update_on_host(
    lane: Lane, access: Access, op: str, addresses: jax.Array, operands: list[jax.Array], is_used: bool
) -> jax.Array | None:
    """Fetch the elements into a small buffer, update that, and write them back."""
    ordered = jnp.sort(addresses)
    places = jnp.searchsorted(ordered, addresses).astype(np.int32)
    cells = access.to_cells(host_memory.read(lane, access, ordered)).ravel()
    active_places = jnp.where(addresses < 0, NOWHERE, places)
    cells, old = updated(lane.run.numerics, access, op, cells, active_places, operands, is_used)
    lane.write_on_host(access, addresses, access.read(cells, places))
    return old if is_used else None
