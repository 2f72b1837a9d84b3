"""Chooses the form in which a computation runs: the cheapest that gives the exact bits where it runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from npujax.ops.batching import anywhere
from npujax.ops.faults import Faults, Outcome
from npujax.ops.numerics import Numerics, Path


@functools.cache
def _has_native_gpu() -> bool:
    """Whether JAX runs on a GPU that keeps subnormals, as it does unless an XLA flag says otherwise."""
    if jax.default_backend() != "gpu":
        return False
    with jax.core.eval_context():
        least = jax.device_put(np.uint32(1).view(np.float32), jax.devices()[0])
        return bool(np.asarray(least + least).view(np.uint32) == 2)


def _ran_on_gpu(outcome: Outcome) -> bool:
    computed = [x for x in jax.tree.leaves(outcome) if isinstance(x, jax.Array)]
    return not computed or all(device.platform == "gpu" for device in computed[0].devices())


class Attempts:
    """Runs a computation on the fast path, and again on the exact path if that is needed.

    A GPU that keeps subnormals needs neither: there it runs once in the *native* form, in plain float32.
    Each form is traced and compiled when it is first needed. Call this with 64-bit types enabled.

    Every outcome is exact. Its `needs_exact` is false if float32 instructions sufficed, and None if the
    computation did not say.
    """

    def __init__(
        self,
        computation: Callable[..., Outcome],
        numerics: Numerics,
        *,
        may_repeat: bool,
        faultless: Faults | None = None,
    ) -> None:
        """`computation` takes a `Numerics`, then the arguments. Unless it `may_repeat`, it only runs exactly.

        `faultless` stands in for the faults of a form that returns none, as a fast one may: it then sets
        `needs_exact` when it meets a fault.
        """

        def compiled(**changes: Any) -> Callable[..., Outcome]:
            # Wider vectors (xla_cpu_prefer_vector_width) would be faster, but XLA then miscompiles atan.
            form = dataclasses.replace(numerics, **changes)
            jitted = jax.jit(lambda *arguments: computation(form, *arguments))

            def call(*arguments: Any) -> Outcome:
                with jax.debug_nans(False):  # the fast path marks tiny values with NaN
                    results, faults, needs_exact = jitted(*arguments)
                return Outcome(results, faults or faultless, needs_exact)

            return call

        may_repeat = may_repeat and numerics.has_fast_path
        self._exact = compiled(path=Path.EXACT, always_exact=not may_repeat)
        self._first = compiled(path=Path.FAST) if may_repeat else self._exact
        self._native = compiled(path=Path.EXACT, native=True) if may_repeat and _has_native_gpu() else None

    def now(self, *arguments: Any) -> Outcome:
        """Run on concrete arrays, and decide in Python whether to run again."""
        if self._native:
            outcome = self._native(*arguments)
            if _ran_on_gpu(outcome):
                return outcome._replace(needs_exact=np.False_)
            self._native = None  # the caller keeps its arrays on the CPU
        results, faults, needs_exact = self._first(*arguments)
        if needs_exact is not None:
            needs_exact = np.bool_(np.count_nonzero(np.asarray(needs_exact)))
        if needs_exact:
            results, faults, _ = self._exact(*arguments)
        return Outcome(results, faults, needs_exact)

    def traced(self, *arguments: Any) -> Outcome:
        """Run inside a caller's trace, where a `cond` decides whether to run again."""
        native = self._native
        if native is None:
            return self._on_any_device(*arguments)

        def off_the_gpu() -> Outcome:
            outcome = self._on_any_device(*arguments)
            if outcome.needs_exact is None:  # both branches must return the same structure
                return outcome._replace(needs_exact=np.True_)
            return outcome

        # Where a caller's `jit` will run is not known yet.
        return lax.platform_dependent(
            cuda=lambda: native(*arguments)._replace(needs_exact=np.False_), default=off_the_gpu
        )

    def _on_any_device(self, *arguments: Any) -> Outcome:
        first = self._first(*arguments)
        if first.needs_exact is None:
            return first
        return lax.cond(
            anywhere(first.needs_exact),
            lambda: self._exact(*arguments)._replace(needs_exact=first.needs_exact),
            lambda: first,
        )
