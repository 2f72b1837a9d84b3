"""Run-time arrays, and the booleans that say which lanes are active.

A condition keeps its static part apart from the part that depends on data, so that it can be reasoned about:

    i < n and x[i] > 0  is  Condition(bounds=(i - n + 1,), flags=(the array of x[i] > 0,))
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.ops.dtypes import DType
from npujax.simt.dense.indices import Axes, StaticIndex, is_at_most_zero, union


@dataclass(frozen=True, eq=False)
class Array:
    """A run-time value. It is the same along the axes that it lacks, and computed once for them."""

    dtype: DType
    axes: Axes = ()


@dataclass(frozen=True, eq=False)
class Condition:
    """True where each of `bounds` is at most 0, and each of `flags` is set."""

    bounds: tuple[StaticIndex, ...] = ()
    flags: tuple[Array, ...] = ()

    @property
    def axes(self) -> Axes:
        return union(*(bound.axes for bound in self.bounds), *(flag.axes for flag in self.flags))

    @property
    def is_always(self) -> bool:
        return not self.bounds and not self.flags

    def beyond(self, given: Condition) -> Condition:
        """Return the part of this condition that cannot be proved from `given`."""
        new_bounds = (bound for bound in self.bounds if bound not in given.bounds)
        bounds = tuple(bound for bound in new_bounds if not is_at_most_zero(bound, given.bounds))
        return Condition(bounds, tuple(flag for flag in self.flags if flag not in given.flags))

    def shared_with(self, other: Condition) -> Condition:
        """Return the part of `other` that follows from this condition."""
        unproved = other.beyond(self)
        bounds = tuple(bound for bound in other.bounds if bound not in unproved.bounds)
        return Condition(bounds, tuple(flag for flag in other.flags if flag in self.flags))

    def implies(self, other: Condition) -> bool:
        """Whether `other` provably holds wherever this condition does. False means only not proved."""
        return self is other or other.beyond(self).is_always

    def __and__(self, other: Condition) -> Condition:
        """Return the conjunction without redundant parts, or `NEVER` if its bounds contradict each other."""
        if NEVER in (self, other):
            return NEVER
        more = other.beyond(self)
        if any(is_at_most_zero(-bound + 1, self.bounds) for bound in more.bounds):
            return NEVER
        return self if more.is_always else Condition(self.bounds + more.bounds, self.flags + more.flags)


ALWAYS = Condition()
NEVER = Condition((StaticIndex(1),))


def all_at_most_zero(*bounds: StaticIndex) -> Condition:
    """Return the condition with these bounds, simplified as by `&`."""
    return ALWAYS & Condition(bounds)
