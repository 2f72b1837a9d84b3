"""Plans, checks and runs programs.

`runnable` is the interface, and `graphs` and `kernels` implement it. The other files serve both.
"""
