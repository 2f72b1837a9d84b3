"""Fences that stop XLA's CPU back end from fusing or reordering. None changes a value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LARGE = 8192  # elements


def materialised(x: jax.Array, after: Sequence[jax.Array] = ()) -> jax.Array:
    """Return `x`, and stop XLA from fusing it into its users or computing it before the arrays in `after`.

    The CPU back end ignores barriers when it fuses, but it respects a branch or a loop. A branch copies its
    result, so a large array goes through a loop.
    """
    if jax.default_backend() != "cpu":
        return x
    if x.size < _LARGE:
        return _through_branch(x, after)
    never = lax.optimization_barrier(False)
    return _through_loop(never & _flag_after(after) if after else never, x)


def before_update(part: jax.Array) -> jax.Array:
    """Return a part that is about to be written into a larger array as one slice.

    XLA fuses the part's computation into that write, which it makes in place. It overlooks a read of the same
    array under another shape, and such a read would then see elements that have just been overwritten.
    """
    return materialised(part) if part.size > 1 else part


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
