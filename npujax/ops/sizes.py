"""Arithmetic on sizes."""

from typing import Any, TypeVar

Integers = TypeVar("Integers", bound=Any)  # an int, or an array of them

MX_RUN = 32  # the terms of an MX product that share a scale
MAX_BESSEL_ORDER = 2**14  # each order is one step of a loop


def ceil_div(dividend: Integers, divisor: Integers | int) -> Integers:
    return -(-dividend // divisor)


def round_up(size: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `size`."""
    return ceil_div(size, unit) * unit
