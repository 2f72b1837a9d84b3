"""`pl.jit(pipeline=...)`: turns a serial loop of stages into one in which the two kinds of core overlap.

Reading a kernel only leaves the marks of `marks.py`. The rest is a pass on the programs of the cores:
`loops.py` finds the stages, `handovers.py` the buffers that pass between them, and `schedule.py` adds the
flags and delays the later stages.
"""
