"""What both engines share: the settings of a run, its memory, atomics and warp functions.

A *lane* here is one entry of an array of addresses or values, except in `warps`.
"""
