"""Keeps float64 gradients in float64 for a caller that has 64-bit types off.

Such a caller's `grad` transposes after our 64-bit scope has ended, and JAX then makes float32 zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree


def transposed_early(function: Callable[[Sequence[Any]], Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Call a function whose results are all float64, with a derivative that is transposed at once."""

    @jax.custom_jvp
    def call(given: list[Any]) -> list[Any]:
        return list(function(given))

    @call.defjvp
    def with_slopes(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (given,) = primals
        results = call(given)
        varied = {n: tangent for n, tangent in enumerate(tangents[0]) if tangent.dtype == jnp.float64}
        _, linear = jax.linearize(
            lambda floats: list(function([floats.get(n, x) for n, x in enumerate(given)])),
            {n: given[n] for n in varied},
        )
        # `custom_linear_solve` is told its transpose, but only for a square map: here, of both sides joined.
        both, unravel = ravel_pytree((varied, jax.tree.map(jnp.zeros_like, results)))

        def forward(joined: jax.Array) -> Any:
            return ravel_pytree((jax.tree.map(jnp.zeros_like, varied), linear(unravel(joined)[0])))[0]

        def backward(_: Any, joined: jax.Array) -> Any:
            return jax.linear_transpose(forward, joined)(joined)[0]

        solved = lax.custom_linear_solve(lambda x: x, both, lambda _, x: forward(x), backward)
        return results, unravel(solved)[1]

    return call(list(inputs))
