"""Refuses a derivative where none exists, in place of a silent zero."""

from typing import Any

import jax

from npujax.diagnostics import Error


def without_derivative(values: jax.Array, refusal: Error) -> jax.Array:
    """Return the values, or raise `refusal` if they depend on what is being differentiated."""

    @jax.custom_jvp
    def unchanged(values: jax.Array) -> jax.Array:
        return values

    @unchanged.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise refusal

    return unchanged(values)
