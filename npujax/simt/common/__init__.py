"""What both engines share: the settings of a run, its memory, atomics and warp functions."""
