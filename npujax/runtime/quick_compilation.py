"""Compiles a function whose compilation takes far longer than its runs."""

import threading
from collections.abc import Callable
from typing import Any

import jax

# Together these take about a third of the usual time on a CPU.
_LEAST_EFFORT: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


class QuicklyCompiled:
    """Like `jax.jit(function)`, with as little optimisation as XLA allows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._jitted = jax.jit(function)
        self._by_types: dict[tuple[Any, ...], jax.stages.Compiled] = {}
        self._lock = threading.Lock()  # threads that ask together get one compilation

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled_for(*arguments)(*arguments)

    def compiled_for(self, *arguments: Any) -> jax.stages.Compiled:
        """Return the executable for such arguments, without running it."""
        types = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments))
        with self._lock:
            if types not in self._by_types:
                self._by_types[types] = _compile(self._jitted.lower(*arguments))
        return self._by_types[types]


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    try:
        return lowered.compile(_LEAST_EFFORT)
    except jax.errors.JaxRuntimeError as problem:
        if "No such compile option" not in str(problem):  # XLA retires its options in time
            raise
        return lowered.compile()
