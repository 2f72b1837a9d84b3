"""Compiles a function whose compilation takes far longer than its runs."""

from collections.abc import Callable
from typing import Any

import jax

# Together these take about a third of the usual time on a CPU.
_LEAST_EFFORT = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def quickly_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `jax.jit(function)`, with as little optimisation as XLA allows."""
    quick = jax.jit(function, compiler_options=_LEAST_EFFORT)
    usual = jax.jit(function)

    def call(*arguments: Any) -> Any:
        try:
            return quick(*arguments)
        except jax.errors.JaxRuntimeError as problem:
            if "No such compile option" not in str(problem):  # XLA retires its options in time
                raise
            return usual(*arguments)

    return call
