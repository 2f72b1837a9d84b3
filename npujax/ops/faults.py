"""Run-time faults as values, so that they pass through loops, `jit` and `vmap`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.diagnostics import Diagnostic, Error
from npujax.ops.batching import anywhere

Describe = Callable[[int, Sequence[int]], Diagnostic]

NO_FAULT = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Faults:
    """The first fault of a run or, out of `vmap`, of each run of a batch."""

    site: jax.Array  # int32: which check failed, or NO_FAULT
    details: jax.Array  # int32[n]: the numbers that `describe` needs
    describe: Describe = dataclasses.field(metadata={"static": True})  # hashable; equal for equal kernels

    @property
    def failed(self) -> jax.Array:
        """True for each run that faulted; its results are meaningless."""
        return self.site != NO_FAULT

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """One diagnostic for each run that faulted, in batch order. Not for use inside a transform."""
        sites = np.asarray(self.site)
        details = np.asarray(self.details)
        runs = [run for run in np.ndindex(sites.shape) if sites[run] != NO_FAULT]
        return [self.describe(int(sites[run]), details[run].tolist()) for run in runs]


class Outcome(NamedTuple):
    """What one run of a graph or a kernel gives."""

    results: tuple[jax.Array, ...]
    faults: Faults | None  # None for a program that cannot fault
    needs_exact: ArrayLike | None = None  # whether a fast run must be repeated; None if it cannot need that


def first_of(earlier: Faults, later: Faults) -> Faults:
    """Return the earlier fault if there is one, and otherwise the later."""
    return jax.tree.map(lambda a, b: jnp.where(earlier.failed, a, b), earlier, later)


def raise_faults(faults: Faults) -> None:
    """Raise `Error` now or, under a transform, JAX's runtime error when the computation runs."""
    if not isinstance(faults.site, jax.core.Tracer):
        _raise_first(faults)
        return

    def report() -> None:
        # Unlike a pure callback, this one runs even when no result is used.
        jax.debug.callback(_raise_first, faults)

    lax.cond(anywhere(faults.failed), report, lambda: None)


def _raise_first(faults: Any) -> None:
    found = faults.diagnostics
    if found:
        raise Error(found[0])
