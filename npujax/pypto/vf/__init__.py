"""Register functions: the body of a `@pl.vector_function` that has no mode, and its `vf` operations.

`reader.py` walks a body, with `loops.py` and `merging.py` where its paths meet. `namespace.py` hands each
operation to a handler in the file of its family. A register or mask is a row of bytes (`rows.py`), so a
handler that only moves lanes emits nothing. Loads and stores go through `memory.py`, and `reach.py` says what
happens when they leave a tile.
"""
