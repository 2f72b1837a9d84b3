"""Keeps branches and loops real under a caller's `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


@custom_vmap
def anywhere(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, in this member of a vmapped batch or in any other.

    The answer is not batched, so a `cond` on it runs one branch, where `vmap` would run both.
    """
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flags), False
