"""Seeded random SIMT kernels, and their comparison on the two engines.

A kernel is a *walk*, which deals items to the threads, around one or two *actions* on an item. *Traits* vary
the launch and its data. All three are *features*, which can be asked for by name:

    python -m tests.simt.random_kernels 0 100
    python -m tests.simt.random_kernels 0 10 row_scatter large
"""
