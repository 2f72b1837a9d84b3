"""Orders a loop's reads before its writes on the CPU back end. Nothing here changes a value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.grid.memory import scatters_in_order


class Reads:
    """Unless each read of a buffer ends before the next write starts, XLA copies the buffer at each step."""

    def __init__(self, written: Iterable[Buffer] = ()) -> None:
        """For one step of the loop that has `written` them."""
        self._pending: dict[Buffer, list[jax.Array]] = {buffer: [] for buffer in written}

    def taken(
        self, buffer: Buffer, held: jax.Array, shared: Callable[[jax.Array], jax.Array] = jnp.asarray
    ) -> jax.Array:
        """Note a read. `shared` makes it one array for all lanes."""
        if buffer in self._pending:
            self._pending[buffer].append(shared(held := fenced(held)))
        return held

    def note_loop(self, results: Sequence[jax.Array]) -> None:
        """An inner loop may have read any of the buffers."""
        for reads in self._pending.values():
            reads += results

    def after(self, buffer: Buffer, held: jax.Array) -> jax.Array:
        """A part of a write, which then has to wait for all that was `taken` from the buffer."""
        if not (reads := self._pending.get(buffer)):
            return held
        self._pending[buffer] = []
        return fenced(held, reads)


def fenced(x: jax.Array, earlier: Sequence[jax.Array] = ()) -> jax.Array:
    """Keeps what makes `x` from fusing with what uses it. The CPU back end heeds branches, not barriers."""
    if not scatters_in_order():
        return x

    def never(x: jax.Array) -> jax.Array:
        flags = (part.ravel()[0] != 0 for part in earlier if part.size)
        return jnp.full_like(x, functools.reduce(operator.or_, flags, jnp.bool_(False)))

    kept: jax.Array = lax.cond(lax.optimization_barrier(True), lambda x: x, never, x)
    return kept
