"""Generates cases: the edges of the tiling and random shapes, crossed with the standard's distributions.

A case depends on its number and not on how many there are, so a longer sweep continues a shorter one.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from npujax.diagnostics import Error
from npujax.golden.inputs import STANDARD_RECIPES, Recipe
from npujax.sweeps.cases import Case, case_seed, check_counts
from npujax.sweeps.edges import find_edges
from npujax.sweeps.space import Point, Space
from npujax.sweeps.subjects import GraphSubject

MAX_ELEMENTS = 1 << 21  # enough to give each core of a 910B more than one tile

_ORDINARY = [
    STANDARD_RECIPES[name] for name in ("uniform", "normal", "small", "outliers", "uniform", "normal")
]
_SPRINKLED = Recipe(including=(math.nan, math.inf, -math.inf))
_FILLED = [STANDARD_RECIPES[name] for name in ("nan", "inf", "-inf")]
_KINDS = len(_ORDINARY) + 2
_USUAL_ELEMENTS, _USUAL_SHARE = 1 << 15, 64  # most random shapes stay below this, or this part of the limit
_ONE_LARGE_IN = 100


@dataclass(frozen=True)
class Generated:
    cases: list[Case]
    missed: dict[str, str]  # the edges that no case covers, each with the reason


def generate(space: Space, count: int, seed: int, data: Mapping[int, Recipe], max_elements: int) -> Generated:
    check_counts(space, space.patterns, [data.get(number) for number in range(len(space.parameters))])
    accepted = space.accepted((1,) * len(space.free))
    # If no sizes are accepted, the kernel itself is wrong. Then each case says how.
    fit = space.accepted if accepted else space.fitted
    least = accepted or _least(space)
    limit = max(max_elements, least[1])
    edges = find_edges(space)
    labels: dict[Point, dict[str, None]] = {}
    reasons: dict[Point, str] = {}
    for edge in edges:
        if edge.elements > limit:
            reasons[edge.point] = f"needs {edge.elements:,} elements"
        elif accepted and (refusal := space.refusal(edge.point)):
            reasons[edge.point] = f"a launch refuses it: {refusal.message}"
        else:
            labels.setdefault(edge.point, {})[edge.label] = None
    # Where each shape costs a compilation, a random shape too meets every distribution.
    is_cheap = isinstance(space.subject, GraphSubject) and space.subject.buckets.can_pad
    points, cases = list(labels), []
    length = len(points) + max(len(points) if is_cheap else 0, _KINDS)
    for number in range(count):
        turn, slot = divmod(number, length)
        if slot < len(points) and (turn < _KINDS or not is_cheap):
            point, kind, own = points[slot], turn, tuple(labels[points[slot]])
        else:
            rng = random.Random(f"{seed} {number if is_cheap else (slot, turn // _KINDS)}")
            point, kind, own = _random_point(space, fit, rng, least, limit), turn + slot, ()
        name, recipe = f"case_{number:05}", _recipe(kind % _KINDS, number)
        recipes = tuple(
            data.get(
                n, recipe if each.shape is not None and each.dtype.is_float and each.use == "read" else None
            )
            for n, each in enumerate(space.parameters)
        )
        cases.append(Case(name, case_seed(seed, name), space.sizes(point), recipes, edges=own))
    covered = {label for case in cases[:length] for label in case.edges}
    missed = {
        edge.label: reasons.get(edge.point, f"needs {len(points)} cases")
        for edge in sorted(edges, key=lambda edge: -edge.elements)
        if edge.label not in covered
    }
    return Generated(cases, dict(reversed(missed.items())))


def _least(space: Space) -> tuple[Point, int]:
    ones = (1,) * len(space.free)
    try:
        return space.fitted(ones) or (ones, space.elements(ones))
    except Error as refusal:
        hint = "found no sizes that fit together; fix some with --shape, or give a table"
        raise Error(dataclasses.replace(refusal.diagnostics[0], help=hint)) from None


def _recipe(kind: int, number: int) -> Recipe:
    return [*_ORDINARY, _SPRINKLED, _FILLED[number % len(_FILLED)]][kind]


def _random_point(
    space: Space,
    fit: Callable[[Point], tuple[Point, int] | None],
    rng: random.Random,
    least: tuple[Point, int],
    limit: int,
) -> Point:
    """Share a log-uniform total among the sizes. Only `random()` is promised to stay the same in Python."""
    usual = min(max(_USUAL_ELEMENTS, limit // _USUAL_SHARE, 16 * least[1]), limit)
    bits = math.log2(max((limit if rng.random() * _ONE_LARGE_IN < 1 else usual) / max(least[1], 1), 1))
    for _ in range(20 if space.free else 0):
        shares, total = [0.05 + rng.random() ** 2 for _ in space.free], bits * math.sqrt(rng.random())
        powers = (total * share / sum(shares) for share in shares)
        # The mixed standard asks for sizes 2^k and 2^k - 1.
        point = tuple(
            max(2 ** int(power) - (form < 0.1), 1) if (form := rng.random()) < 0.2 else round(2**power)
            for power in powers
        )
        if (fitted := fit(point)) and fitted[1] <= limit:
            return fitted[0]
        bits *= 0.8
    return least[0]
