"""How far outside their tiles the loads and stores of a kernel's register functions are taken to reach.

A tile has a typed buffer of its own, which derivatives, intervals and float64 mode need. But an access may
leave its tile, and must then find the bytes of UB. So a kernel is first read with the narrowest reach, and
tests that assumption as it runs. If the test fails, the runtime reads the kernel again with a wider one.
"""

from enum import IntEnum

from npujax.diagnostics import Subcode


class Reach(IntEnum):
    TILE = 0  # every access stays inside its tile
    UNUSED_LANES = 1  # a load may leave it, but those lanes reach no store
    UB = 2  # all tiles share one buffer with the rest of UB


# The reach that the fault of a failed assumption asks for.
NEEDED: dict[Subcode | None, Reach] = {"load-leaves-tile": Reach.UNUSED_LANES, "use-leaves-tile": Reach.UB}
