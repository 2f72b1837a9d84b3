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
from npujax.sweeps.edges import Edge, find_edges
from npujax.sweeps.space import Point, Space

MAX_ELEMENTS = 1 << 21  # enough to give each core of a 910B more than one tile

_ORDINARY = [
    STANDARD_RECIPES[name] for name in ("uniform", "normal", "small", "outliers", "uniform", "normal")
]
_WITH_SPECIALS = Recipe(including=(math.nan, math.inf, -math.inf))
_ALL_SPECIAL = [STANDARD_RECIPES[name] for name in ("nan", "inf", "-inf")]
_RECIPE_COUNT = len(_ORDINARY) + 2  # the other two are _WITH_SPECIALS and one of _ALL_SPECIAL
# To keep sweeps fast, most random shapes stay below _USUAL_ELEMENTS, or the limit / _USUAL_SHARE if larger.
_USUAL_ELEMENTS = 1 << 15
_USUAL_SHARE = 64
_ONE_LARGE_IN = 100  # one random shape in so many may be as large as the limit


@dataclass(frozen=True)
class Generated:
    cases: list[Case]
    missed: dict[str, str]  # the edges that no case covers, each with the reason


def generate(space: Space, count: int, seed: int, data: Mapping[int, Recipe], max_elements: int) -> Generated:
    """Return `count` cases, and the edges that they do not cover.

    The cases come in rounds. A round has one case for each edge and then some of random shapes, and each
    round moves on to the next recipe. `data` has the user's recipes by parameter number, which take
    precedence.
    """
    check_counts(space, space.patterns, [data.get(number) for number in range(len(space.parameters))])
    accepted = space.accepted((1,) * len(space.free))
    # If no sizes are accepted, the kernel itself is wrong. Then each case says how.
    fit = space.accepted if accepted else space.fitted
    least = accepted or _least(space)
    limit = max(max_elements, least[1])
    edges = find_edges(space)
    labels, reasons = _usable_edges(space, edges, limit, check_launch=accepted is not None)
    # Without padding, each new shape costs a compilation. Then a random shape is reused with every recipe.
    can_pad = space.batcher.can_pad
    points = list(labels)
    random_count = max(len(points), _RECIPE_COUNT) if can_pad else _RECIPE_COUNT
    round_length = len(points) + random_count
    cases = []
    for number in range(count):
        round_number, slot = divmod(number, round_length)
        if slot < len(points) and (round_number < _RECIPE_COUNT or not can_pad):
            point = points[slot]
            case_edges = tuple(labels[point])
            recipe = _recipe(round_number, number)
        else:
            shape_key = number if can_pad else (slot, round_number // _RECIPE_COUNT)
            point = _random_point(space, fit, random.Random(f"{seed} {shape_key}"), least, limit)
            case_edges = ()
            recipe = _recipe(round_number + slot, number)
        name = f"case_{number:05}"
        recipes = _recipes(space, recipe, data)
        cases.append(Case(name, case_seed(seed, name), space.sizes(point), recipes, edges=case_edges))
    covered = {label for case in cases[:round_length] for label in case.edges}
    missed = {
        edge.label: reasons.get(edge.point, f"needs {len(points)} cases")
        for edge in sorted(edges, key=lambda edge: -edge.elements)
        if edge.label not in covered
    }
    return Generated(cases, dict(reversed(missed.items())))


def _usable_edges(
    space: Space, edges: list[Edge], limit: int, check_launch: bool
) -> tuple[dict[Point, dict[str, None]], dict[Point, str]]:
    """Return the labels of each point that can be a case, and for each other point the reason why not."""
    labels: dict[Point, dict[str, None]] = {}
    reasons: dict[Point, str] = {}
    for edge in edges:
        if edge.elements > limit:
            reasons[edge.point] = f"needs {edge.elements:,} elements"
            continue
        refusal = space.refusal(edge.point) if check_launch else None
        if refusal:
            reasons[edge.point] = f"a launch refuses it: {refusal.message}"
        else:
            labels.setdefault(edge.point, {})[edge.label] = None
    return labels, reasons


def _least(space: Space) -> tuple[Point, int]:
    """Return the smallest point whose sizes fit together, and its number of elements."""
    ones = (1,) * len(space.free)
    try:
        return space.fitted(ones) or (ones, space.elements(ones))
    except Error as refusal:
        hint = "found no sizes that fit together; fix some with --shape, or give a table"
        raise Error(dataclasses.replace(refusal.diagnostics[0], help=hint)) from None


def _recipe(turn: int, number: int) -> Recipe:
    """Return the recipe at position `turn` of the cycle. The case's `number` picks NaN, inf or -inf."""
    recipes = [*_ORDINARY, _WITH_SPECIALS, _ALL_SPECIAL[number % len(_ALL_SPECIAL)]]
    return recipes[turn % _RECIPE_COUNT]


def _recipes(space: Space, recipe: Recipe, data: Mapping[int, Recipe]) -> tuple[Recipe | None, ...]:
    """Return each parameter's recipe: the user's, or else `recipe` for a float tensor that is only read."""
    recipes = []
    for number, each in enumerate(space.parameters):
        is_float_input = each.shape is not None and each.holds_floats and each.use == "read"
        recipes.append(data.get(number, recipe if is_float_input else None))
    return tuple(recipes)


def _random_point(
    space: Space,
    fit: Callable[[Point], tuple[Point, int] | None],
    rng: random.Random,
    least: tuple[Point, int],
    limit: int,
) -> Point:
    """Return a random point that `fit` accepts within `limit` elements, or `least` after twenty tries.

    It draws the logarithm of the product of the sizes, and splits that among them at random. It calls only
    `rng.random()`, the one method whose results Python promises to keep, so a seed gives the same cases in
    every version.
    """
    least_point, least_elements = least
    if not space.free:
        return least_point
    usual = min(max(_USUAL_ELEMENTS, limit // _USUAL_SHARE, 16 * least_elements), limit)
    is_large = rng.random() * _ONE_LARGE_IN < 1
    most = limit if is_large else usual
    bits = math.log2(max(most / max(least_elements, 1), 1))
    for _ in range(20):
        shares = [0.05 + rng.random() ** 2 for _ in space.free]
        total = bits * math.sqrt(rng.random())
        fitted = fit(tuple(_random_size(rng, total * share / sum(shares)) for share in shares))
        if fitted and fitted[1] <= limit:
            return fitted[0]
        bits *= 0.8
    return least_point


def _random_size(rng: random.Random, power: float) -> int:
    """Return about `2 ** power`. Some sizes are 2^k or 2^k - 1, as the mixed standard asks."""
    form = rng.random()
    if form < 0.1:
        return max(2 ** int(power) - 1, 1)
    if form < 0.2:
        return 2 ** int(power)
    return round(2**power)
