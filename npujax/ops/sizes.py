"""Arithmetic on sizes."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `size`."""
    return ceil_div(size, unit) * unit
