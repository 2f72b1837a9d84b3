"""Arithmetic on the axis groups of reshapes, which MLIR calls a reassociation.

A reshape links a *fine* shape to a *coarse* one, and has a group of fine axes for each coarse axis. The
groups ((0, 1), (2,)) link the fine shape (2, 3, 4) to the coarse shape (6, 4). A shape here holds static
sizes, with None for a dynamic one.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Extents: TypeAlias = tuple[int | None, ...]
Groups: TypeAlias = tuple[tuple[int, ...], ...]  # for each axis of the coarse shape, its fine axes


def of_lengths(lengths: Iterable[int]) -> Groups:
    """Return consecutive groups with these numbers of axes."""
    ends = [0, *itertools.accumulate(lengths)]
    return tuple(tuple(range(start, end)) for start, end in itertools.pairwise(ends))


def product(sizes: Iterable[int | None]) -> int | None:
    sizes = list(sizes)
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def parts(shape: Extents, groups: Groups) -> list[Extents]:
    """Return the fine sizes in each group, such as [(2, 3), (4,)]."""
    return [shape[group[0] : group[-1] + 1] for group in groups]


def coarse(shape: Extents, groups: Groups) -> Extents:
    return tuple(map(product, parts(shape, groups)))


def is_inferable(shape: Extents, groups: Groups) -> bool:
    """Whether the coarse sizes determine the fine ones."""
    return all(part.count(None) <= (0 if 0 in part else 1) for part in parts(shape, groups))


def around(axes: Sequence[int], rank: int) -> Groups:
    """Return one group for each of `axes`. Any other axis joins the group before it, or else the first.

    For example, `around([1, 3], 5)` is ((0, 1, 2), (3, 4)).
    """
    starts = [0, *axes[1:], rank] if axes else []
    return of_lengths(end - start for start, end in itertools.pairwise(starts))


def nested(outer: Groups, inner: Groups) -> Groups:
    """Compose two reshapes in one direction, where `outer` groups the groups of `inner`."""
    return of_lengths(sum(len(inner[axis]) for axis in group) for group in outer)


def between(wide: Groups, narrow: Groups) -> Groups | None:
    """Given two groupings of the same fine axes, return which groups of `narrow` make each group of `wide`.

    Return None if a group of `narrow` straddles two groups of `wide`.
    """
    ends = {group[-1]: number + 1 for number, group in enumerate(narrow)}
    if any(group[-1] not in ends for group in wide):
        return None
    return of_lengths(b - a for a, b in itertools.pairwise([0, *(ends[group[-1]] for group in wide)]))


@dataclass(frozen=True)
class Refinement:
    """A shape that two others both expand to, with the groups of each expansion."""

    shape: Extents
    first: Groups
    second: Groups


def common_refinement(first: Extents, second: Extents) -> Refinement | None:
    """Return a shape that both expand to, or None if splitting their axes from the left finds none.

    For example, (6, 4) and (2, 12) both expand to (2, 3, 4). Dynamic sizes pair up in order, and are never
    split.
    """
    if not first or not second:
        return None
    # Each of these has an entry for the first shape and one for the second.
    rests = [list(first), list(second)]  # what is left of each axis
    places = [0, 0]  # the axis that is being cut
    lengths = [[0] * len(first), [0] * len(second)]  # the number of factors of each axis
    factors: list[int | None] = []
    while places[0] < len(first) and places[1] < len(second):
        heads = [rest[place] for rest, place in zip(rests, places, strict=True)]
        factor = min(heads, key=lambda size: math.inf if size is None else size)
        for side, head in enumerate(heads):
            lengths[side][places[side]] += 1
            if head == factor:
                places[side] += 1
            elif head and factor and head % factor == 0:
                rests[side][places[side]] = head // factor
            elif factor != 1:
                return None
        factors.append(factor)
    for side in (0, 1):  # one shape may have axes left, which must be of size 1
        for place in range(places[side], len(rests[side])):
            if rests[side][place] != 1:
                return None
            factors.append(1)
            lengths[side][place] += 1
            lengths[1 - side][-1] += 1
    return Refinement(tuple(factors), of_lengths(lengths[0]), of_lengths(lengths[1]))
