"""The dense engine, which runs a large launch as operations on whole arrays.

`partial_evaluator` works out, before the run, every index that depends only on a lane's position. Accesses at
such indices become slices and need no bounds check. `lower` turns the remaining `nodes` into JAX.
"""
