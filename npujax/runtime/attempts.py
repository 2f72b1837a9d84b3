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
    return all(device.platform == "gpu" for x in computed[:1] for device in x.devices())


class Attempts:
    """Each form is traced and compiled when it is first needed. Call this with 64-bit types enabled.

    An outcome is exact. Its `doubt` is false if float32 instructions sufficed, and None if none were tried.
    """

    def __init__(
        self,
        computation: Callable[..., Outcome],
        numerics: Numerics,
        *,
        may_repeat: bool,
        faultless: Faults | None = None,
    ) -> None:
        """`computation` takes a `Numerics`, then the arguments. Unless it `may_repeat`, it is careful.

        `faultless` stands in where a form gives no faults: it has none, or turns them into doubts.
        """

        def compiled(**form: Any) -> Callable[..., Outcome]:
            # Wider vectors (xla_cpu_prefer_vector_width) would be faster, but XLA then miscompiles atan.
            chosen = dataclasses.replace(numerics, **form)
            jitted = jax.jit(lambda *arguments: computation(chosen, *arguments))

            def call(*arguments: Any) -> Outcome:
                with jax.debug_nans(False):  # the fast path marks tiny values with NaN
                    results, faults, doubt = jitted(*arguments)
                return Outcome(results, faults or faultless, doubt)

            return call

        may_repeat = may_repeat and numerics.has_fast_path
        self._careful = compiled(path=Path.EXACT, always_exact=not may_repeat)
        self._first = compiled(path=Path.FAST) if may_repeat else self._careful
        self._native = compiled(path=Path.EXACT, native=True) if may_repeat and _has_native_gpu() else None

    def now(self, *arguments: Any) -> Outcome:
        if self._native:
            outcome = self._native(*arguments)
            if _ran_on_gpu(outcome):
                return outcome._replace(doubt=np.False_)
            self._native = None  # the caller keeps its arrays on the CPU
        results, faults, doubt = self._first(*arguments)
        if doubt is not None and (doubt := np.bool_(np.count_nonzero(np.asarray(doubt)))):
            results, faults, _ = self._careful(*arguments)
        return Outcome(results, faults, doubt)

    def traced(self, *arguments: Any) -> Outcome:
        if not (native := self._native):
            return self._on_any_device(*arguments)
        # Where a caller's `jit` will run is not known yet.
        return lax.platform_dependent(
            cuda=lambda: native(*arguments)._replace(doubt=np.False_),
            default=lambda: _with_doubt(self._on_any_device(*arguments)),
        )

    def _on_any_device(self, *arguments: Any) -> Outcome:
        first = self._first(*arguments)
        if first.doubt is None:
            return first
        return lax.cond(
            anywhere(first.doubt),
            lambda: self._careful(*arguments)._replace(doubt=first.doubt),
            lambda: first,
        )


def _with_doubt(outcome: Outcome) -> Outcome:
    return outcome._replace(doubt=np.True_) if outcome.doubt is None else outcome
