"""How a conversion treats a value that its target cannot hold."""

from enum import StrEnum


class Rounding(StrEnum):
    RINT = "rint"  # nearest, ties to even
    ROUND = "round"  # nearest, ties away from zero
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ODD = "odd"  # an inexact result gets its last bit set


class Overflow(StrEnum):
    """For integer targets. A float target overflows as IEEE 754 says for the rounding."""

    WRAP = "wrap"
    SATURATE = "saturate"
