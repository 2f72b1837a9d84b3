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
    """What becomes of a value beyond the target's range. With WRAP or SATURATE, floats follow IEEE 754."""

    WRAP = "wrap"
    SATURATE = "saturate"
    FINITE = "finite"  # between floats: too large gives the largest number, and NaN gives zero
