"""Decides for which values of its integer arguments a kernel is compiled.

A program that knows its counts and strides is the quickest, but each costs a compilation. So only the first
few sets of values get one, and those that come again and again. Any other launch leaves the arguments that
have varied to run time, in a program that it shares.
"""

from __future__ import annotations

from collections import Counter

AT_ONCE = 4  # so many sets of values get a program at their first launch
FREQUENT = 16  # any other gets one at this launch
MOST_PROGRAMS = 64
_MOST_COUNTED = 4096  # sets of values

Values = tuple[int | None, ...]  # None stands for an argument that is left to run time


class Specialiser:
    def __init__(self) -> None:
        self._own: list[Values] = []  # the sets of values that have a program of their own
        self._varied: set[int] = set()
        self._launches: Counter[Values] = Counter()

    def constants_for(self, values: Values) -> Values:
        """Count a launch with these values, and return those that its program is to know."""
        if values in self._own:
            return values
        first = self._own[0] if self._own else values
        self._varied.update(number for number, value in enumerate(values) if value != first[number])
        if len(self._launches) >= _MOST_COUNTED:
            self._launches.clear()
        self._launches[values] += 1
        is_frequent = self._launches[values] >= FREQUENT and len(self._own) < MOST_PROGRAMS
        if len(self._own) < AT_ONCE or is_frequent:
            self._own.append(values)
            return values
        return tuple(None if number in self._varied else value for number, value in enumerate(values))
