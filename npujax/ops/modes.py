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
    """Under the first two, a float target overflows as IEEE 754 says for the rounding."""

    WRAP = "wrap"
    SATURATE = "saturate"
    FINITE = "finite"  # between floats: too large gives the largest number, and NaN gives zero
