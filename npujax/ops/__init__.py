"""What each op means, for graphs, tiles and threads alike.

Start with `numerics`, which explains the four paths on which an op can be evaluated. Then:

- `op` is the row of an elementwise op. The rows are in `arithmetic`, `comparisons`, `integers` and `library`,
  and `elementwise` applies one on any path. `casts` converts between types.
- `arrays` is the row of an op on whole arrays, and `array_ops` is the table of those that kernels call.
  `reductions` has the vendor's orders of summation.
- `evaluate` is how other packages compute. It applies the `guard` that keeps the fast path exact.
- `floats` converts and rounds on bit patterns, and `intervals` is the arithmetic of the interval path.
- `series` has library functions that vectorise, and `subnormals` has the exact path's sums and comparisons.
- `xla`, `batching` and `transposing` work around JAX and XLA, and change no value.

Plain data such as `dtypes` and `modes` loads without JAX.
"""
