"""Indexing that trusts its caller to have checked the bounds."""

import jax


def take(array: jax.Array, places: jax.Array) -> jax.Array:
    """Return the elements at `places`. One outside belongs to an inactive lane, or to a recorded fault."""
    return array.at[places].get(mode="clip", wrap_negative_indices=False)
