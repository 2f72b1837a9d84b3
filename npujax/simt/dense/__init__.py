"""The dense engine, which runs a large launch as operations on whole arrays.

It works in four stages, and only the last imports JAX:

1. `partial_evaluator` follows the IR once for all lanes, over the axes that `layouts` chooses. It computes
   every integer that depends only on a lane's position (`indices`), so that most accesses become strided
   slices (`slices`) with no bounds check. What depends on data remains as a dense program (`nodes`).
2. `program` runs the passes that simplify it.
3. `schedule` fits it to a CPU's cache.
4. `lower` turns it into JAX.

Throughout this package, a *lane* is one position of an array: a block or a thread, together with an iteration
of each vectorised loop around it and, in a tile operation, with a row and a column. A *cell* is an element of
a buffer's flat array. A *serial* axis counts the steps of a loop that runs one step at a time, so no array
has it. A *segment* is a run of nodes from which no array but a scalar passes to later ones.
"""
