"""Gathers and scatters of whole rows of a flat buffer. A row that starts at `NOWHERE` is not written."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.fences import before_update
from npujax.simt.common.memory import NOWHERE, sort_addresses

_GATHER = lax.GatherDimensionNumbers((1,), (), (0,))
_SCATTER = lax.ScatterDimensionNumbers((1,), (), (0,))


def gathered(cells: jax.Array, starts: jax.Array, length: int) -> jax.Array:
    """Return a row for each start. One that would overhang the buffer is moved inside it."""
    return lax.gather(cells, starts[:, None], _GATHER, (length,), mode="clip")


def scattered(cells: jax.Array, starts: jax.Array, rows: jax.Array, *, is_unique: bool) -> jax.Array:
    """Return the cells with the rows written. Only a CPU lets the last of equal starts win."""
    if starts.size == 1:  # XLA writes it as a slice
        rows = before_update(rows)
    return lax.scatter(cells, starts[:, None], rows, _SCATTER, unique_indices=is_unique, mode="drop")


def added(cells: jax.Array, starts: jax.Array, rows: jax.Array) -> jax.Array:
    """Return the cells with the rows added by XLA's own arithmetic. Only a CPU adds them in order."""
    if starts.size == 1:  # XLA would make this a plain sum, and drop a constant `+ 0.0` from it
        starts = jnp.append(starts, NOWHERE)
        rows = jnp.concatenate([rows, rows])
    return lax.scatter_add(cells, starts[:, None], rows, _SCATTER, mode="drop")


def last_of_each(starts: jax.Array) -> jax.Array:
    """Return the starts with `NOWHERE` in place of each that comes again later."""
    ordered, lanes = sort_addresses(starts)
    is_last = jnp.append(ordered[:-1] != ordered[1:], True)
    return starts.at[lanes].set(jnp.where(is_last, ordered, NOWHERE), unique_indices=True)
