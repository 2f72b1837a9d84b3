"""Run-time arrays, and the booleans that say which lanes are active.

A condition keeps its static part apart from the part that depends on data, so that it can be reasoned about:

    i < n and x[i] > 0  is  Condition(bounds=(i - n + 1,), flags=(the array of x[i] > 0,))
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from npujax.ops.dtypes import DType
from npujax.simt.dense.indices import Axes, StaticIndex, mapped, union
from npujax.simt.dense.proofs import is_at_most_zero


@dataclass(frozen=True, eq=False)
class Array:
    """A run-time value. It is the same along the axes that it lacks, and computed once for them."""

    dtype: DType
    axes: Axes = ()


@dataclass(frozen=True)
class Condition:
    """True where each of `bounds` is at most 0, each of `flags` is set, and none of `excluded` holds."""

    bounds: tuple[StaticIndex, ...] = ()
    flags: tuple[Array, ...] = ()
    excluded: tuple[Condition, ...] = ()

    def parts(self) -> Iterator[StaticIndex | Array]:
        """Yield its bounds and flags, and those of the conditions that it excludes."""
        yield from self.bounds
        yield from self.flags
        for condition in self.excluded:
            yield from condition.parts()

    @functools.cached_property
    def axes(self) -> Axes:
        return union(*(part.axes for part in self.parts()))

    @property
    def is_always(self) -> bool:
        return not (self.bounds or self.flags or self.excluded)

    def as_index(self) -> StaticIndex | None:
        """Return 1 where it holds and 0 elsewhere, if that is a static index."""
        if self.flags or self.excluded:
            return None
        return mapped(
            lambda *bounds: functools.reduce(operator.and_, (b <= 0 for b in bounds), 1), *self.bounds
        )

    def mapped(
        self, bound: Callable[[StaticIndex], StaticIndex], flag: Callable[[Array], Array]
    ) -> Condition:
        """Return the condition with each bound and each flag replaced, and simplified."""
        result = ALWAYS & Condition(tuple(map(bound, self.bounds)), tuple(map(flag, self.flags)))
        for condition in self.excluded:
            result &= ~condition.mapped(bound, flag)
        return result

    def beyond(self, given: Condition) -> Condition:
        """Return the part of this condition that cannot be proved from `given`."""
        new_bounds = (bound for bound in self.bounds if bound not in given.bounds)
        new_excluded = (condition for condition in self.excluded if condition not in given.excluded)
        return Condition(
            tuple(bound for bound in new_bounds if not is_at_most_zero(bound, given.bounds)),
            tuple(flag for flag in self.flags if flag not in given.flags),
            tuple(condition for condition in new_excluded if not condition._breaks_bounds_of(given)),
        )

    def shared_with(self, other: Condition) -> Condition:
        """Return the part of `other` that follows from this condition."""
        unproved = other.beyond(self)
        return Condition(
            tuple(bound for bound in other.bounds if bound not in unproved.bounds),
            tuple(flag for flag in other.flags if flag not in unproved.flags),
            tuple(condition for condition in other.excluded if condition not in unproved.excluded),
        )

    def implies(self, other: Condition) -> bool:
        """Whether `other` provably holds wherever this condition does. False means only not proved."""
        return self is other or other.beyond(self).is_always

    def _breaks_bounds_of(self, other: Condition) -> bool:
        return any(is_at_most_zero(-bound + 1, other.bounds) for bound in self.bounds)

    def __and__(self, other: Condition) -> Condition:
        """Return the conjunction without redundant parts, or `NEVER` if it contradicts itself."""
        if self is NEVER or other is NEVER:
            return NEVER
        more = other.beyond(self)
        if more.is_always:
            return self
        both = Condition(self.bounds + more.bounds, self.flags + more.flags, self.excluded + more.excluded)
        if more._breaks_bounds_of(self) or any(map(both.implies, both.excluded)):
            return NEVER
        return both

    def __invert__(self) -> Condition:
        if self.is_always:
            return NEVER
        if self is NEVER:
            return ALWAYS
        if self == Condition(bounds=self.bounds[:1]):
            return Condition((-self.bounds[0] + 1,))
        if self == Condition(excluded=self.excluded[:1]):
            return self.excluded[0]
        holds = self.as_index()
        return Condition(excluded=(self,)) if holds is None else all_at_most_zero(holds)

    def __or__(self, other: Condition) -> Condition:
        """Return the disjunction, by De Morgan's law. What the two share stays outside it, and so static."""
        if self is NEVER:
            return other
        if other is NEVER:
            return self
        shared = self.shared_with(other)
        # `shared` holds wherever either does, so the two need only differ beyond it.
        neither = ~self.beyond(shared) & ~other.beyond(shared)
        return shared if (shared & neither) is NEVER else shared & ~neither


ALWAYS = Condition()
NEVER = Condition((StaticIndex(1),))


def all_at_most_zero(*bounds: StaticIndex) -> Condition:
    """Return the condition with these bounds, simplified as by `&`."""
    return ALWAYS & Condition(bounds)
