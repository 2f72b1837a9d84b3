"""What one op means, for graphs, tiles and threads alike. Only `dtypes` and `modes` load without JAX."""
