"""Rewrites the loops of register code so that many trips run at once, as one more axis of every array.

    for row in range(8):                      rows: [8, 1] = iota
        x: [64] = load t[row * 64 + iota]     x: [8, 64] = load t[rows * 64 + iota]
        y: [64] = exp x                       y: [8, 64] = exp x
        total <- add total, y                 y0, ... y7 = unstack y
                                              total <- add total, y0
                                              ...

Every element still meets the same operations in the same order, so no bit changes. Of several faults in one
loop, another may come first. `rewriting` takes each loop, the innermost first, through these steps:

- `cursors` computes each moving pointer from the number of the trip.
- `fission` sets apart the statements that need what the trip before has left.
- `independence` proves that no trip touches what another stores.
- `widening` gives the other statements their new axis.
"""
