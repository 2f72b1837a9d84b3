"""Turns a kernel's computation into a JAX function that is exact, differentiable and never silent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from npujax.ops.batching import anywhere
from npujax.ops.faults import Faults, Outcome, first_of
from npujax.ops.numerics import Numerics, Path

Arrays = tuple[jax.Array, ...]
Computation = Callable[[Numerics, Sequence[jax.Array]], Outcome]


class Executable:
    """Runs a computation on the FAST path, and on the CAREFUL one only when that leaves doubt.

    Derivatives come from the SMOOTH path. The computation is always traced with 64-bit types enabled.
    """

    def __init__(self, computation: Computation, numerics: Numerics, *, try_fast: bool = True) -> None:
        def on(path: Path) -> Callable[..., Outcome]:
            return lambda *arrays: computation(numerics.on(path), arrays)

        try_fast = try_fast and not numerics.float64 and not numerics.chip.saturates
        self._fast = jax.jit(on(Path.FAST)) if try_fast else None
        self._careful = jax.jit(on(Path.CAREFUL))
        self._smooth = jax.jit(on(Path.SMOOTH))
        self._differentiable = jax.custom_jvp(self._exact)
        self._differentiable.defjvp(self._with_tangents, symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Outcome:
        with jax.enable_x64(True):
            traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
            return self._differentiable(*arrays) if traced else self._exact(*arrays)

    def _exact(self, *arrays: Any) -> Outcome:
        with jax.enable_x64(True):
            if self._fast is None:
                return self._careful(*arrays)
            fast = self._fast(*arrays)
            settled = fast._replace(doubt=None)
            if fast.doubt is None:
                return settled
            if isinstance(fast.doubt, jax.core.Tracer):
                return lax.cond(anywhere(fast.doubt), lambda: self._careful(*arrays), lambda: settled)
            return self._careful(*arrays) if fast.doubt else settled  # compiled only if it is needed

    def _with_tangents(self, arrays: Arrays, tangents: Arrays) -> tuple[Outcome, Outcome]:
        varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def smooth(*chosen: jax.Array) -> tuple[Arrays, Faults | None]:
            replaced = dict(zip(varied, chosen, strict=True))
            return self._smooth(*(replaced.get(i, array) for i, array in enumerate(arrays)))[:2]

        with jax.enable_x64(True):
            outcome = self._differentiable(*arrays)
            primals = [jnp.asarray(arrays[i]) for i in varied]
            _, slopes, faults = jax.jvp(smooth, primals, [tangents[i] for i in varied], has_aux=True)
            if outcome.faults is not None and faults is not None:  # the SMOOTH path has limits of its own
                outcome = outcome._replace(faults=first_of(outcome.faults, faults))
        no_slopes = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0), outcome.faults)
        return outcome, Outcome(slopes, no_slopes)
