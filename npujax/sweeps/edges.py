"""Solves a kernel's tiling for the sizes at which its behaviour changes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.diagnostics import Error
from npujax.graph import dims
from npujax.kernel import ir
from npujax.sweeps.space import Point, Space
from npujax.sweeps.subjects import GraphSubject, KernelSubject
from npujax.targets import UB_ALIGNMENT

_LARGEST = 2**31 - 1
_OTHERS = (1, 3)  # what the other sizes are held at while one varies
_WARP = 32


@dataclass(frozen=True)
class Edge:
    label: str
    point: Point
    elements: int


def find_edges(space: Space) -> list[Edge]:
    """Those of any size, the tiling keys' first. One label may have several points."""
    if not space.free:
        return []
    subject = space.subject
    own = _of_tilings(space, subject) if isinstance(subject, GraphSubject) else _of_launches(space, subject)
    found = ((label, space.fitted(point)) for label, point in (*own, *_of_any_kernel(space)))
    edges = dict.fromkeys(Edge(label, *fitted) for label, fitted in found if fitted)
    return sorted(edges, key=lambda edge: "tiling key" not in edge.label)


def _lines(space: Space) -> Iterator[tuple[str, functools.partial[Point]]]:
    """For each free size, the points along it."""

    def point(axis: int, others: int, size: int) -> Point:
        return tuple(size if n == axis else others for n in range(len(space.free)))

    for (axis, name), others in itertools.product(
        enumerate(space.free), _OTHERS[: 1 + (len(space.free) > 1)]
    ):
        yield str(name), functools.partial(point, axis, others)


def _of_any_kernel(space: Space) -> Iterator[tuple[str, Point]]:
    def is_accepted(point: Point) -> bool:
        return (space.fitted(point) or (None,))[0] == point

    def rows_are_aligned(point: Point) -> bool:
        pairs = zip(space.parameters, space.sizes(point), strict=True)
        rows = (shape[-1] * each.dtype.itemsize for each, shape in pairs if each.shape and shape)
        return all(size % UB_ALIGNMENT == 0 for size in rows)

    least = (0, 1) if isinstance(space.subject, GraphSubject) else (1,)  # PyPTO refuses empty tensors
    for name, along in dict(_lines(space)).items():
        yield from ((f"{name} is {size}", along(size)) for size in least if is_accepted(along(size)))
        for point in filter(is_accepted, map(along, (37, 63, 64, 65, 129))):
            yield f"{'aligned' if rows_are_aligned(point) else 'unaligned'} rows", point
    if len(space.free) > 1 and is_accepted(ones := (1,) * len(space.free)):
        yield "every size is 1", ones


def _tile_counts(plan: ScheduledKernel) -> dict[int, tuple[int, int]]:
    """The extent and the tile of each anchor axis."""
    extents = [dims.evaluate(size, plan.sizes) for size in plan.info.extents]
    return dict(enumerate(zip(extents, plan.tiling.tile_sizes, strict=False)))


def _traits(plan: ScheduledKernel) -> dict[str, str]:
    """What changes in steps as sizes grow: for each trait, its state in words."""
    axes, cores = _tile_counts(plan), plan.info.block_dim
    counts = {axis: dims.ceil_div(extent, tile) for axis, (extent, tile) in axes.items()}
    spread = math.prod(
        n for axis, n in counts.items() if plan.info.atomic_store or axis not in plan.info.reduce_axes
    )
    relation = (
        "fewer tiles than" if spread < cores else "as many tiles as" if spread == cores else "more tiles than"
    )
    return {
        "key": f"tiling key {plan.tiling.key}",
        "cores": f"{relation} cores",
        **{f"axis {a}": f"{'several tiles' if n > 1 else 'one tile'} on axis {a}" for a, n in counts.items()},
    }


def _of_tilings(space: Space, subject: GraphSubject) -> Iterator[tuple[str, Point]]:
    @functools.cache
    def plans(point: Point) -> list[ScheduledKernel]:
        fitted = space.fitted(point)
        try:
            return list(subject.plan(space.sizes(fitted[0])).scheduled.values()) if fitted else []
        except Error:  # a scheduler refuses these sizes
            return []

    def prefix(plan: ScheduledKernel) -> str:
        return f"{plan.symbolic.kernel.name}: " if len(subject.program._planner.kernels) > 1 else ""

    @functools.cache
    def traits(point: Point) -> dict[tuple[str, str], str]:
        return {(prefix(plan), name): state for plan in plans(point) for name, state in _traits(plan).items()}

    for name, along in _lines(space):
        grid = [1 << power for power in range(31)]
        grid = [size for size in grid if (fitted := space.fitted(along(size))) and fitted[1] <= _LARGEST]
        for low, high in itertools.pairwise(grid):
            for trait, state in traits(along(low)).items():
                last = low
                while traits(along(high)).get(trait, state) != state:
                    rest = range(last, high + 1)
                    last += bisect.bisect(rest, False, key=lambda n: traits(along(n)).get(trait) != state)
                    after = traits(along(last)).get(trait, state)
                    yield f"{trait[0]}largest {name} with {state}", along(last - 1)
                    yield f"{trait[0]}least {name} with {after}", along(last)
                    if after == state:
                        break
                    state = after
        tiles = {tile for size in grid[-1:] for plan in plans(along(size)) for tile in plan.tiling.tile_sizes}
        for size in (2 * tile + step for tile in sorted(tiles) if tile > 1 for step in (1, 0, -1)):
            for plan in plans(along(size)):
                for axis, (extent, tile) in _tile_counts(plan).items():
                    tails = {tile - 1: "one element short", 0: "that is whole", 1: "of one element"}
                    if extent > tile > 1 and extent % tile in tails:
                        yield f"{prefix(plan)}a last tile {tails[extent % tile]} on axis {axis}", along(size)
        if grid:
            for trait, state in traits(along(grid[0])).items():
                yield from [(trait[0] + state, along(grid[0]))] if trait[1] in ("key", "cores") else []


def _of_launches(space: Space, subject: KernelSubject) -> Iterator[tuple[str, Point]]:
    usual = (64,) * len(space.free)
    accepted = space.accepted(usual) or space.accepted((1,) * len(usual))
    try:
        facts = subject.facts(space.sizes(accepted[0] if accepted else usual))
    except Error:  # each case will report it
        return
    blocks, widths = subject.program.options.blocks, dict[int, str]()
    for launch in facts.statements:
        if isinstance(launch, ir.Launch):
            widths |= {_WARP: "a warp", launch.threads * blocks: "the grid", launch.threads: "a block"}
    for tile in facts.module.tiles:
        for size in tile.shape:
            widths.setdefault(size, f"a tile of {size}")
    for name, along in dict(reversed(list(_lines(space)))).items():
        for width, what in widths.items():
            for step, words in ((-1, "is one short of"), (0, "fills"), (1, "is one more than")):
                yield from [(f"{name} {words} {what}", along(width + step))] if width > 2 else []
