"""Decides how many tiles a loop takes in one step. That changes time and memory, and never a bit."""

import math
from collections.abc import Callable, Mapping

import jax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, For, Reduction, Tile, walk
from npujax.graph import dims
from npujax.graph.dims import Dim

# In the largest value of a step. Several steps cost another pass over each result, which tells on a GPU.
STEP_ELEMENTS, GPU_STEP_ELEMENTS = 1 << 26, 1 << 28
# JAX 0.10 does not vectorise a loop that adds several tiles a step, so only small tiles are taken together.
SUM_STEP_ELEMENTS = 1 << 8
# It does vectorise several steps in one pass, which halves the time of a long sum, but compiles more.
SUM_STEPS_A_PASS, LONG_SUM = 4, 1 << 20


def step_budget() -> int:
    return STEP_ELEMENTS if jax.default_backend() == "cpu" else GPU_STEP_ELEMENTS


def step_sizes(
    statement: For | Reduction,
    tiles: Mapping[Cut, int],
    outer: Mapping[Cut, int],
    size_of: Callable[[Dim], int],
    most_tiles: int | None,
    budget: int | None,
) -> dict[Cut, int]:
    """Elements a step for each of the loop's cuts, given those of the enclosing loops in `outer`.

    An axis takes several tiles only if the later ones are whole, so a step's tiles are consecutive.
    """
    inner = {each for each in walk(statement.body) if isinstance(each, Compute)}
    values = {(tile.window, tile.shape): tile for each in inner for tile in each.results}.values()
    steps = dict(tiles)

    def elements(tile: Tile) -> int:
        known, extents = {**outer, **steps}, map(size_of, tile.shape)
        return math.prod(
            min(known.get(cut, n), n) if cut else n for cut, n in zip(tile.window, extents, strict=True)
        )

    taken = 1
    for cut in reversed(statement.loop.cuts):
        count = wanted = max(dims.ceil_div(size_of(cut.extent), tiles[cut]), 1)
        if budget is not None:
            largest = max((elements(tile) for tile in values if cut in tile.window), default=0)
            count = min(count, max(budget // max(largest, 1), 1))
        if most_tiles is not None:
            count = min(count, most_tiles // taken)
        steps[cut], taken = count * tiles[cut], taken * count
        if count < wanted:
            break
    return steps
