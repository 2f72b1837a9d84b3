"""Atomics: all lanes' updates to a cell apply one after another, in a fixed order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import elementwise
from npujax.ops.dtypes import F32
from npujax.simt import ir
from npujax.simt.grid import notes
from npujax.simt.grid.lanes import Lane
from npujax.simt.grid.memory import NOWHERE, Access, differs, scatters_in_order, sort_addresses, take

_ROWS = {"max": "maxnum", "min": "minnum"}  # the others have their row's name
_UPDATES: dict[str, Callable[..., jax.Array]] = {
    "exch": lambda old, value: value,
    "cas": lambda old, compare, value: jnp.where(differs(old, compare), old, value),
    "inc": lambda old, limit: jnp.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: jnp.where((old == 0) | (old > limit), limit, old - 1),
}
_SCATTERS = {"add": "add", "sub": "subtract", "max": "max", "min": "min"}


def atomic(lane: Lane, statement: ir.Atomic) -> None:
    address = jnp.where(lane.active, lane.address(statement.view, statement.index), NOWHERE)
    notes.elements(lane, statement, statement.view, "atomic", address)
    operands = [lane.for_memory(operand) for operand in statement.operands]
    is_used = statement.result in lane.run.facts.used
    old = _update(lane, statement, statement.view, statement.op, address, operands, is_used)
    if old is not None:
        order = lane.order(statement)
        lane.define(
            statement.result,
            lane.own(old if isinstance(order, slice) else old[np.argsort(order).astype(np.int32)]),
        )


def add_tile(lane: Lane, statement: ir.Transfer, addresses: jax.Array, values: jax.Array) -> None:
    _update(lane, statement, statement.tensor, "add", addresses, [values], is_used=False)


def _update(
    lane: Lane,
    statement: ir.Statement,
    view: ir.View,
    op: str,
    address: jax.Array,
    own: list[jax.Array],
    is_used: bool,
) -> jax.Array | None:
    """Give the old values in the order in which the updates land, unless none is needed."""
    access, order = lane.access(view, statement), lane.order(statement, address.size)
    addresses, operands = lane.across(address)[order], [lane.across(operand)[order] for operand in own]
    cells, old = lane.memory[access.buffer], None
    is_one_scatter = not is_used and _can_scatter(lane, op, access)
    if is_one_scatter and access.dtype.is_float:  # sums of numbers that are not tiny cannot underflow
        for summand in (own[0], take(cells, address)):
            lane.doubt(lane.run.numerics.admit(summand, F32), F32, address != NOWHERE)
    lane.settle_doubts()
    if is_one_scatter:
        cells = getattr(cells.at[addresses], _SCATTERS[op])(
            *operands, mode="drop", wrap_negative_indices=False
        )
    else:
        cells, old = _one_by_one(access, op, cells, addresses, operands)
    lane.commit(access, addresses, cells)
    return old if is_used else None


def _can_scatter(lane: Lane, op: str, access: Access) -> bool:
    if access.dtype != access.buffer.cell:
        return False
    if not access.dtype.is_float:
        return op in _SCATTERS
    return op in ("add", "sub") and access.dtype == F32 and lane.run.is_fast and scatters_in_order()


def _one_by_one(
    access: Access, op: str, cells: jax.Array, addresses: jax.Array, operands: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Return the new cells and each lane's old value. Sorting brings the updates of a cell together."""
    ordered, lanes = sort_addresses(addresses)
    is_first = jnp.append(True, ordered[1:] != ordered[:-1])

    def step(previous: jax.Array, given: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        starts_cell, initial, *values = given
        old = jnp.where(starts_cell, initial, previous)
        if op in _UPDATES:
            new = _UPDATES[op](old, *values)
        else:
            new = elementwise.apply(access.numerics, _ROWS.get(op, op), access.dtype, old, *values)
        return new, (old, new)

    initial = access.read(cells, ordered)
    rows = (is_first, initial, *(take(operand, lanes) for operand in operands))
    _, (old, new) = lax.scan(step, jnp.zeros((), initial.dtype), rows)
    return access.write_last(cells, ordered, new), jnp.zeros_like(old).at[lanes].set(old, unique_indices=True)
