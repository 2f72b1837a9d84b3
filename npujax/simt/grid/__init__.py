"""The grid engine, which runs any kernel. It traces the program of one lane, and `vmap` makes the grid.

Branches become masks. Only this engine locates a fault, prints, and records a trace for the checker.

Throughout this package, a *lane* is a core in the outer kernel, and a thread in a launch.
"""
