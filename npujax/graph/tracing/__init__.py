"""Builds a graph from a `jax.numpy` function. Unlike the rest of `npujax.graph`, this loads JAX."""

from npujax.graph.tracing.specs import Spec, spec
from npujax.graph.tracing.trace import trace_module

__all__ = ["Spec", "spec", "trace_module"]
