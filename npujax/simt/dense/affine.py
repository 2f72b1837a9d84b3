"""Remembers which run-time integers are affine in others, so that a flat index keeps its structure.

With a row number from data, `table[row * 128 + column]` is then the same access as `table[row, column]`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from npujax.ops.dtypes import DType
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.indices import LARGEST, Axes, StaticIndex, union, without_serial

MAX_TERMS = 4


@dataclass(frozen=True)
class Affine:
    """`static_part`, plus each array of `terms` times its factor. It lies from `low` to `high`."""

    static_part: StaticIndex
    terms: tuple[tuple[Array, int], ...]
    low: int
    high: int
    may_wrap: bool = False  # then the integer that it describes only has the same low 32 bits
    # No wrap came after a static part that varies was added, so it is still linear along that part's axes.
    is_steady: bool = True

    @staticmethod
    def of(value: StaticIndex | Array) -> Affine:
        if isinstance(value, StaticIndex):
            return Affine(value, (), value.low, value.high)
        return Affine(StaticIndex(0), ((value, 1),), *value.dtype.limits)

    @property
    def is_constant(self) -> bool:
        return not self.terms and self.static_part.is_constant and not self.may_wrap

    @property
    def largest_number(self) -> int:
        return max([self.static_part.magnitude, *(abs(factor) for _, factor in self.terms)])

    @property
    def monotone_axes(self) -> Axes:
        """The axes along which it surely changes by the same amount at each index."""
        varying = union(*(array.axes for array, _ in self.terms))
        own = (axis for axis in self.static_part.strides if axis not in varying)
        return without_serial(own) if self.is_steady else ()

    def plus(self, other: Affine) -> Affine:
        return Affine(
            self.static_part + other.static_part,
            self.terms + other.terms,
            self.low + other.low,
            self.high + other.high,
            self.may_wrap or other.may_wrap,
            self.is_steady and other.is_steady,
        )

    def times(self, factor: int) -> Affine | None:
        """Return the product, or None if its numbers would be too large."""
        if factor == 0 or self.largest_number * abs(factor) >= LARGEST:
            return None
        terms = tuple((array, own * factor) for array, own in self.terms)
        low, high = sorted((self.low * factor, self.high * factor))
        return replace(self, static_part=self.static_part * factor, terms=terms, low=low, high=high)

    def held_in(self, dtype: DType) -> Affine | None:
        """Return it as a type holds it, or None if that may lose some of the low 32 bits."""
        low, high = dtype.limits
        if low <= self.low and self.high <= high:
            return self
        if dtype.bits < 32:
            return None
        is_steady = self.is_steady and self.static_part.is_constant
        return replace(self, low=low, high=high, may_wrap=True, is_steady=is_steady)


def applied(op: str, operands: list[Affine]) -> Affine | None:
    """Return the result of an integer op before it wraps around, if that is affine."""
    if sum(len(operand.terms) for operand in operands) > MAX_TERMS:
        return None
    match op, operands:
        case "add", (a, b) if a.static_part.magnitude + b.static_part.magnitude < LARGEST:
            return a.plus(b)
        case "sub", (a, b):
            negated = b.times(-1)
            return negated and applied("add", [a, negated])
        case "mul", (a, b) if b.is_constant:
            return a.times(b.static_part.base)
        case "mul", (a, b) if a.is_constant:
            return b.times(a.static_part.base)
    return None
