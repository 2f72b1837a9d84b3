"""The dense engine, which runs a large launch as operations on whole arrays.

It works in three stages, and only the last imports JAX:

1. `partial_evaluator` follows the IR once for all lanes. It computes every integer that depends only on a
   lane's position (`indices`), so that most accesses become strided slices (`slices`) with no bounds check.
   What depends on data remains as a dense program (`nodes`).
2. `interchange` and `liveness` simplify that program, and `coverage` and `shaping` analyse it.
3. `lower` turns it into JAX.
"""
