"""What both engines need for a loop whose length depends on data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Step = Callable[[Any], Any]


def iteration_count(start: jax.Array, stop: jax.Array, step: jax.Array) -> jax.Array:
    """Return `len(range(start, stop, step))`. A loop cannot compare with `stop`, as positions may wrap."""
    after_first = lax.div((stop - start - 1).astype(np.uint64), step.astype(np.uint64))
    return jnp.where(start < stop, jnp.minimum(after_first, 2**62).astype(np.int64) + 1, 0)


def differentiable_while(
    is_going: Callable[[Any], jax.Array], step: Step, state: Any, most: int
) -> tuple[Any, int]:
    """Run a `while` loop that JAX can transpose. Return its state, and its limit: `most`, or a little more.

    It is two nested scans, so a gradient stores only the square root of the steps.
    """
    side = math.isqrt(most - 1) + 1

    def repeated(inner: Step) -> Step:
        @jax.checkpoint
        def guarded(carry: Any, _: None) -> tuple[Any, None]:
            return lax.cond(is_going(carry), inner, lambda unchanged: unchanged, carry), None

        return lambda carry: lax.scan(guarded, carry, length=side)[0]

    return repeated(repeated(step))(state), side * side
