"""The dense engine, which runs a large launch as operations on whole arrays.

It works in three stages, and only the last imports JAX:

1. `partial_evaluator` follows the IR once for all lanes. It computes every integer that depends only on a
   lane's position (`indices`), so that most accesses become strided slices (`slices`) with no bounds check.
   What depends on data remains as a dense program (`nodes`).
2. `interchange` and `liveness` simplify that program, and `write_patterns` and `shaping` analyse it.
3. `lower` turns it into JAX.

Throughout this package, a *lane* is one position of an array: a block or a thread, together with an iteration
of each vectorised loop around it and, in a tile operation, with a row and a column. A *cell* is an element of
a buffer's flat array. A *serial* axis counts the steps of a loop that runs one step at a time, so no array
has it.
"""
