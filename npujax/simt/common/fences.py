"""Fences that stop XLA's CPU back end from fusing or reordering. None changes a value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.common.memory import MANY_LANES, is_cpu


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


def materialised(x: jax.Array, after: Sequence[jax.Array] = ()) -> jax.Array:
    """Return `x`, and stop XLA from fusing it into its users or computing it before the arrays in `after`.

    The CPU back end ignores barriers when it fuses, but it respects a branch or a loop. A branch copies its
    result, so a large array goes through a loop.
    """
    if not is_cpu():
        return x
    if x.size < MANY_LANES:
        return _through_branch(x, after)
    never = lax.optimization_barrier(False)
    return _through_loop(never & _flag_after(after) if after else never, x)


def _flag_after(arrays: Sequence[jax.Array]) -> jax.Array:
    """Return a flag that means nothing, but cannot be computed before these arrays."""
    flags = (part.ravel()[0] != 0 for part in arrays if part.size)
    return functools.reduce(operator.or_, flags, jnp.bool_(False))


def _through_branch(x: jax.Array, after: Sequence[jax.Array] = ()) -> jax.Array:
    def never_taken(x: jax.Array) -> jax.Array:
        return jnp.full_like(x, _flag_after(after))

    kept: jax.Array = lax.cond(lax.optimization_barrier(True), lambda x: x, never_taken, x)
    return kept


@jax.custom_jvp
def _through_loop(never: jax.Array, x: jax.Array) -> jax.Array:
    """Return `x` as the carry of a loop that makes no iteration."""
    return lax.while_loop(
        lambda state: state[0], lambda state: (jnp.zeros_like(state[0]), jnp.zeros_like(state[1])), (never, x)
    )[1]


@_through_loop.defjvp
def _through_loop_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A `while` cannot be transposed, so a tangent takes the branch."""
    _, tangent = tangents
    if tangent.dtype != jax.dtypes.float0:
        tangent = _through_branch(tangent)
    return _through_loop(*primals), tangent
