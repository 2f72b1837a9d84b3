"""Conditions that stay unbatched under a caller's `vmap`, so that branches and loops still skip work."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike


@custom_vmap
def in_any_member(flags: jax.Array) -> jax.Array:
    """Whether each flag is set, in this member of a vmapped batch or in any other.

    The answer is not batched, so a `cond` on it runs one branch, where `vmap` would run both.
    """
    return flags


@in_any_member.def_vmap
def _across_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_member(jnp.any(flags, 0) if batched[0] else flags), False


def anywhere(flags: ArrayLike) -> jax.Array:
    """Whether any flag is set, in any member of a vmapped batch."""
    return in_any_member(jnp.any(flags))
