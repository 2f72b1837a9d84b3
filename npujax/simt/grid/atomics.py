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
    access, order = lane.access(statement.view, statement), lane.order(statement)
    address = jnp.where(lane.active, lane.address(statement.view, statement.index), NOWHERE)
    addresses = lane.across(address)[order]
    operands = [lane.across(lane.for_memory(operand))[order] for operand in statement.operands]
    cells = lane.memory[access.buffer]
    if _is_one_scatter(lane, statement, access):
        if access.dtype.is_float:  # sums of numbers that are not tiny cannot underflow
            for summand in (
                lane.get(statement.operands[0]),
                lane.run.numerics.admit(take(cells, address), F32),
            ):
                lane.doubt(summand, F32)
        lane.settle_doubts()
        scatter = getattr(cells.at[addresses], _SCATTERS[statement.op])
        lane.commit(access, addresses, scatter(*operands, mode="drop", wrap_negative_indices=False))
        return
    lane.settle_doubts()
    cells, old = _one_by_one(access, statement.op, cells, addresses, operands)
    lane.commit(access, addresses, cells)
    lane.define(
        statement.result,
        lane.own(old if isinstance(order, slice) else old[np.argsort(order).astype(np.int32)]),
    )


def _is_one_scatter(lane: Lane, statement: ir.Atomic, access: Access) -> bool:
    if statement.result in lane.run.facts.used or access.dtype != access.buffer.cell:
        return False
    if not access.dtype.is_float:
        return statement.op in _SCATTERS
    return statement.op in ("add", "sub") and access.dtype == F32 and lane.run.is_fast and scatters_in_order()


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
