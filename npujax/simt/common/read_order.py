"""Orders the reads and writes of a buffer, so that XLA can update it in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.fences import materialised


class ReadOrder:
    """Makes each write in one step of a loop wait for the earlier reads of its buffer.

    Otherwise XLA cannot update the buffer in place, and copies it at every step.
    """

    def __init__(self, written: Iterable[Buffer] = ()) -> None:
        self._pending: dict[Buffer, list[jax.Array]] = {buffer: [] for buffer in written}

    def after_read(
        self, buffer: Buffer, values: jax.Array, gather: Callable[[jax.Array], jax.Array] = jnp.asarray
    ) -> jax.Array:
        """Remember a read, and return its values. `gather` makes them one array for all lanes."""
        if buffer not in self._pending:
            return values
        values = materialised(values)
        self._pending[buffer].append(gather(values))
        return values

    def after_loop(self, results: Sequence[jax.Array]) -> None:
        """Remember an inner loop, which may have read any of the buffers."""
        for reads in self._pending.values():
            reads += results

    def before_write(self, buffer: Buffer, operand: jax.Array) -> jax.Array:
        """Return an operand of a write, made to depend on the reads since the last write."""
        reads = self._pending.get(buffer)
        if not reads:
            return operand
        self._pending[buffer] = []
        return materialised(operand, after=reads)
