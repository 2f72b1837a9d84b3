"""Turns a kernel's computation into a JAX function that is exact, differentiable and never silent."""

import dataclasses
import itertools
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
from npujax.runtime.attempts import Attempts
from npujax.runtime.host import staged

Arrays = tuple[jax.Array, ...]
Computation = Callable[[Numerics, Sequence[jax.Array]], Outcome]
Smoothed = tuple[Arrays, Faults | None]

_WORTH_TWO_FORMS = 1 << 18  # elements: below this, a caller's `jit` compiles only the careful derivative


class Executable:
    """Runs a computation in the cheapest exact form, and takes its derivatives from the tangent path.

    The computation is always traced with 64-bit types enabled.
    """

    def __init__(
        self,
        computation: Computation,
        numerics: Numerics,
        *,
        try_fast: bool = True,
        smooth: Computation | None = None,
        native_slopes: bool = True,
        faultless: Faults | None = None,
    ) -> None:
        """`smooth` is differentiated in place of `computation`, if it is given. `Attempts` has the rest.

        Deny `native_slopes` if a float may be dropped together with its doubt. Flushed to zero, it could
        have an infinite slope, which turns the zero cotangent into NaN.
        """

        def smooth_form(native: bool) -> Callable[..., Smoothed]:
            form = dataclasses.replace(numerics, path=Path.TANGENT, native=native)
            return jax.jit(lambda *arrays: (smooth or computation)(form, arrays)[:2])

        self._attempts = Attempts(
            lambda numerics, *arrays: computation(numerics, arrays),
            numerics,
            may_repeat=try_fast,
            faultless=faultless,
        )
        self._smooth = smooth_form(False)
        self._native_smooth = smooth_form(True) if native_slopes and not smooth else None
        self._differentiable = jax.custom_jvp(self._exact)
        self._differentiable.defjvp(self._with_tangents, symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Outcome:
        if jax.debug_nans.value:
            return self._minding_nans(arrays)
        if not _any_traced(arrays):
            return self._eagerly(arrays)
        with jax.enable_x64(True):
            return self._differentiable(*arrays)

    def _minding_nans(self, arrays: Sequence[Any]) -> Outcome:
        """Let `jax_debug_nans` see the results alone: the guards and unset UB make NaNs that mean nothing."""
        with jax.debug_nans(False):
            outcome = self(*arrays)
        with jax.enable_x64(True):
            for result in outcome.results:
                if jnp.issubdtype(result.dtype, jnp.floating):
                    lax.abs(lax.stop_gradient(result))  # JAX raises here if it holds a NaN
        return outcome

    def _eagerly(self, arrays: Sequence[Any]) -> Outcome:
        """Runs at once, even inside a caller's trace."""
        on_host = any(map(isinstance, arrays, itertools.repeat(np.ndarray)))
        if on_host and jax.default_backend() == "cpu":
            arrays = list(map(staged, arrays))
        with jax.enable_x64(True), jax.core.eval_context():
            outcome = self._attempts.now(*arrays)
        if on_host:
            for result in outcome.results:  # JAX reads NumPy's memory in place, and the caller may refill it
                result.block_until_ready()
        return outcome

    def _exact(self, *arrays: Any) -> Outcome:
        if not _any_traced(arrays):
            return self._eagerly(arrays)
        with jax.enable_x64(True):
            return self._attempts.traced(*arrays)

    def _smoothly(self, doubt: Any, arrays: Sequence[Any]) -> Smoothed:
        """A run that left no doubt met no subnormal, so float32 instructions give its values again."""
        if doubt is None or self._native_smooth is None:
            return self._smooth(*arrays)
        if not _any_traced([doubt]):
            return (self._smooth if doubt else self._native_smooth)(*arrays)
        if sum(array.size for array in arrays) < _WORTH_TWO_FORMS:
            return self._smooth(*arrays)
        # Without the checkpoints, each branch would store zeros for all that the other one keeps.
        forms = (jax.checkpoint(form, prevent_cse=False) for form in (self._smooth, self._native_smooth))
        return lax.cond(anywhere(doubt), *forms, *arrays)

    def _with_tangents(self, arrays: Arrays, tangents: Arrays) -> tuple[Outcome, Outcome]:
        varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def smooth(*chosen: jax.Array) -> Smoothed:
            replaced = dict(zip(varied, chosen, strict=True))
            return self._smoothly(outcome.doubt, [replaced.get(i, array) for i, array in enumerate(arrays)])

        with jax.enable_x64(True):
            outcome = self._differentiable(*arrays)
            primals = [jnp.asarray(arrays[i]) for i in varied]
            _, slopes, faults = jax.jvp(smooth, primals, [tangents[i] for i in varied], has_aux=True)
            if outcome.faults is not None and faults is not None:  # the tangent path has limits of its own
                outcome = outcome._replace(faults=first_of(outcome.faults, faults))
        no_slopes = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0), outcome[1:])
        return outcome, Outcome(slopes, *no_slopes)


def _any_traced(arrays: Sequence[Any]) -> bool:
    return any(map(isinstance, arrays, itertools.repeat(jax.core.Tracer)))
