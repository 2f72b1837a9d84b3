"""Turns the computation of a graph or a kernel into a JAX function that is exact and differentiable."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from npujax.ops import floats
from npujax.ops.batching import anywhere
from npujax.ops.faults import Faults, Outcome, first_of
from npujax.ops.numerics import Numerics, Path
from npujax.runtime.attempts import Attempts
from npujax.runtime.shifted import call_unshifted, shifted

Arrays = tuple[jax.Array, ...]
Computation = Callable[[Numerics, Sequence[jax.Array]], Outcome]
TangentOutcome = tuple[Arrays, Faults | None]  # of a run on the tangent path

# Below this many elements, a caller's `jit` does not compile the derivative a second time in native form.
_WORTH_TWO_FORMS = 1 << 18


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
        differentiated: Computation | None = None,
        native_slopes: bool = True,
        faultless: Faults | None = None,
    ) -> None:
        """Derivatives come from `differentiated`, if it is given. `Attempts` explains `faultless`.

        `native_slopes` allows derivatives in plain float32 after a run that did not need the exact path. Deny
        it if the computation may drop a float, and with it the guard's NaN. Flushed to zero, that float could
        have an infinite slope, which would turn its zero cotangent into NaN.
        """

        def tangent_form(*, native: bool) -> Callable[..., TangentOutcome]:
            form = dataclasses.replace(numerics, path=Path.TANGENT, native=native)
            return jax.jit(lambda *arrays: (differentiated or computation)(form, arrays)[:2])

        self._attempts = Attempts(
            lambda numerics, *arrays: call_unshifted(functools.partial(computation, numerics), arrays),
            numerics,
            may_repeat=try_fast,
            faultless=faultless,
        )
        self._tangent = tangent_form(native=False)
        self._native_tangent = tangent_form(native=True) if native_slopes and not differentiated else None
        self._differentiable = jax.custom_jvp(self._values)
        self._differentiable.defjvp(self._with_tangents, symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Outcome:
        if jax.debug_nans.value:
            return self._under_debug_nans(arrays)
        if not _any_traced(arrays):
            return self._eagerly(arrays)
        with jax.enable_x64(True):
            return self._differentiable(*map(_safe_in_a_trace, arrays))

    def _under_debug_nans(self, arrays: Sequence[Any]) -> Outcome:
        """Let `jax_debug_nans` see the results alone: the guards and unset UB make NaNs that mean nothing."""
        with jax.debug_nans(False):
            outcome = self(*arrays)
        with jax.enable_x64(True):
            for result in outcome.results:
                if jnp.issubdtype(result.dtype, jnp.floating):
                    lax.abs(lax.stop_gradient(result))  # JAX raises here if it holds a NaN
        return outcome

    def _eagerly(self, arrays: Sequence[Any]) -> Outcome:
        """Run at once, even inside a caller's trace."""
        on_host = any(map(isinstance, arrays, itertools.repeat(np.ndarray)))
        if on_host and jax.default_backend() == "cpu":
            arrays = list(map(shifted, arrays))
        with jax.enable_x64(True), jax.core.eval_context():
            outcome = self._attempts.now(*arrays)
        if on_host:
            for result in outcome.results:  # JAX reads NumPy's memory in place, and the caller may refill it
                result.block_until_ready()
        return outcome

    def _values(self, *arrays: Any) -> Outcome:
        if not _any_traced(arrays):
            return self._eagerly(arrays)
        with jax.enable_x64(True):
            return self._attempts.traced(*arrays)

    def _on_tangent_path(self, needs_exact: Any, arrays: Sequence[Any]) -> TangentOutcome:
        """Run on the tangent path, in plain float32 if the first run met no subnormal."""
        if needs_exact is None or self._native_tangent is None:
            return self._tangent(*arrays)
        if not _any_traced([needs_exact]):
            return self._tangent(*arrays) if needs_exact else self._native_tangent(*arrays)
        if sum(array.size for array in arrays) < _WORTH_TWO_FORMS:
            return self._tangent(*arrays)
        # Without the checkpoints, each branch would store zeros for all that the other one keeps.
        forms = (jax.checkpoint(form, prevent_cse=False) for form in (self._tangent, self._native_tangent))
        return lax.cond(anywhere(needs_exact), *forms, *arrays)

    def _with_tangents(self, arrays: Arrays, tangents: Arrays) -> tuple[Outcome, Outcome]:
        """Return the outcome and its tangent. This is the JVP rule."""
        varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def of_varied(*chosen: jax.Array) -> TangentOutcome:
            replaced = dict(zip(varied, chosen, strict=True))
            arguments = [replaced.get(i, array) for i, array in enumerate(arrays)]
            return self._on_tangent_path(outcome.needs_exact, arguments)

        with jax.enable_x64(True):
            outcome = self._differentiable(*arrays)
            primals = [jnp.asarray(arrays[i]) for i in varied]
            _, slopes, faults = jax.jvp(of_varied, primals, [tangents[i] for i in varied], has_aux=True)
            if outcome.faults is not None and faults is not None:  # the tangent path has limits of its own
                outcome = outcome._replace(faults=first_of(outcome.faults, faults))
        not_floats = (outcome.faults, outcome.needs_exact)
        no_slopes = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0), not_floats)
        return outcome, Outcome(slopes, *no_slopes)


def _safe_in_a_trace(array: Any) -> Any:
    """Return an argument in a form that keeps its bits if a caller's `jit` makes a constant of it."""
    if isinstance(array, jax.core.Tracer) or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if not isinstance(jnp.zeros(()), jax.core.Tracer):  # `grad` and `vmap` alone make no constants
        return array
    safe = floats.literal(np.asarray(array))
    return safe if isinstance(safe, jax.core.Tracer) else array


def _any_traced(arrays: Sequence[Any]) -> bool:
    return any(map(isinstance, arrays, itertools.repeat(jax.core.Tracer)))
