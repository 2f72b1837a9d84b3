"""The tracer for `jax.numpy` functions. It is the only part of `npujax.graph` that loads JAX."""

from npujax.graph.tracing.jax.trace import trace_module

__all__ = ["trace_module"]
