"""Tensor programs as immutable graphs of HFusion ops, the MLIR dialect that the vendor's compiler takes in.

`ir` defines the graph, `ops` its operations and `shapes` its shape inference. `mlir` reads and prints graphs,
and `tracing` builds them from Python functions. Only `tracing.jax` loads JAX.
"""
