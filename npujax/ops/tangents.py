"""Refuses a derivative where none exists, in place of a silent zero."""

import functools
from typing import Any

import jax

from npujax.diagnostics import Location, error


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def without_derivative(reason: str, at: Location | None, values: jax.Array) -> jax.Array:
    """Return the values, or raise if they depend on what is being differentiated."""
    return values


@without_derivative.defjvp
def _refuse_derivative(reason: str, at: Location | None, primals: Any, tangents: Any) -> Any:
    raise error("unsupported", reason, at)
