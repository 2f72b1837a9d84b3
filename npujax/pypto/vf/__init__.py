"""Register functions: the body of a `@pl.vector_function` that has no mode, and its `vf` operations."""
