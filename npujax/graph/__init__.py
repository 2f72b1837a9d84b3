"""The immutable HFusion graph: its ops, its shapes, and its MLIR text. Nothing here loads JAX."""
