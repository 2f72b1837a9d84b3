"""Turns a kernel's computation into a JAX function that is exact, differentiable and never silent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from npujax.ops.faults import Faults, Outcome, first_of
from npujax.ops.numerics import Numerics, Path
from npujax.runtime.attempts import Attempts

Arrays = tuple[jax.Array, ...]
Computation = Callable[[Numerics, Sequence[jax.Array]], Outcome]


class Executable:
    """Runs a computation on the FAST path, and on the CAREFUL one only when that leaves doubt.

    Derivatives come from the SMOOTH path. The computation is always traced with 64-bit types enabled.
    """

    def __init__(
        self,
        computation: Computation,
        numerics: Numerics,
        *,
        try_fast: bool = True,
        smooth: Computation | None = None,
    ) -> None:
        """`smooth` is differentiated in place of `computation`, if it is given."""
        self._attempts = Attempts(
            lambda numerics, *arrays: computation(numerics, arrays), numerics, may_repeat=try_fast
        )
        self._smooth = jax.jit(lambda *arrays: (smooth or computation)(numerics.on(Path.SMOOTH), arrays))
        self._differentiable = jax.custom_jvp(self._exact)
        self._differentiable.defjvp(self._with_tangents, symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Outcome:
        if _any_traced(arrays):
            with jax.enable_x64(True):
                return self._differentiable(*arrays)
        return self._eagerly(arrays)

    def _eagerly(self, arrays: Sequence[Any]) -> Outcome:
        """Runs at once, even inside a caller's trace. The careful path is compiled only on need."""
        with jax.enable_x64(True), jax.core.eval_context():
            results, faults, doubt = self._attempts.now(*arrays)
        if doubt is None and not all(isinstance(array, jax.Array) for array in arrays):
            jax.block_until_ready(results)  # JAX reads NumPy's memory in place, and the caller may refill it
        return Outcome(results, faults)

    def _exact(self, *arrays: Any) -> Outcome:
        if not _any_traced(arrays):
            return self._eagerly(arrays)
        with jax.enable_x64(True):
            return self._attempts.traced(*arrays)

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


def _any_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)
