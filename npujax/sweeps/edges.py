"""Finds *edges*: the sizes at which a kernel's behaviour changes, such as where a second tile begins.

Random shapes rarely hit these sizes, and tiling bugs gather there. The search varies one free size at a time,
along a *line* on which the other sizes are small and fixed. So it can miss an edge that needs two large
sizes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.diagnostics import Error
from npujax.graph import dims
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.ops.sizes import ceil_div
from npujax.runtime.graphs.sized import SizedGraph
from npujax.sweeps.batcher import Sizes
from npujax.sweeps.space import Point, Space
from npujax.targets import UB_ALIGNMENT

_LARGEST = 2**31 - 1
_OTHERS = (1, 3)  # the values of the other sizes while one varies

_Line = Callable[[int], Point]  # the point at which one free size has this value


@dataclass(frozen=True)
class Edge:
    label: str
    point: Point
    elements: int  # the size of the largest tensor at this point


def find_edges(space: Space) -> list[Edge]:
    """Return the edges found, however large, with tiling keys first. Several may share a label."""
    if not space.free:
        return []
    edges: dict[Edge, None] = {}
    for label, point in (*space.batcher.edges(space), *_generic_edges(space)):
        fitted = space.fitted(point)
        if fitted:
            edges[Edge(label, *fitted)] = None
    return sorted(edges, key=lambda edge: "tiling key" not in edge.label)


def _lines(space: Space) -> Iterator[tuple[str, _Line]]:
    """Yield the name of each free size, and a line along it for each value of the other sizes."""

    def point(axis: int, others: int, size: int) -> Point:
        return tuple(size if n == axis else others for n in range(len(space.free)))

    values_of_others = _OTHERS if len(space.free) > 1 else _OTHERS[:1]
    for axis, name in enumerate(space.free):
        for others in values_of_others:
            yield str(name), functools.partial(point, axis, others)


def _generic_edges(space: Space) -> Iterator[tuple[str, Point]]:
    """Yield the edges that need no tiling: the least sizes, and aligned and unaligned rows."""

    def is_accepted(point: Point) -> bool:
        fitted = space.fitted(point)
        return fitted is not None and fitted[0] == point

    def rows_are_aligned(point: Point) -> bool:
        pairs = zip(space.parameters, space.sizes(point), strict=True)
        rows = (shape[-1] * each.dtype.itemsize for each, shape in pairs if each.shape and shape)
        return all(size % UB_ALIGNMENT == 0 for size in rows)

    least = (0, 1) if space.batcher.allows_empty_tensors else (1,)
    for name, along in dict(_lines(space)).items():
        yield from ((f"{name} is {size}", along(size)) for size in least if is_accepted(along(size)))
        for point in filter(is_accepted, map(along, (37, 63, 64, 65, 129))):
            yield f"{'aligned' if rows_are_aligned(point) else 'unaligned'} rows", point
    ones = (1,) * len(space.free)
    if len(space.free) > 1 and is_accepted(ones):
        yield "every size is 1", ones


def _extents_and_tiles(kernel: ScheduledKernel) -> list[tuple[int, int]]:
    """Return the extent and the tile size of each anchor axis."""
    extents = [dims.evaluate(size, kernel.sizes) for size in kernel.info.extents]
    return list(zip(extents, kernel.tiling.tile_sizes, strict=False))


def _traits(kernel: ScheduledKernel) -> dict[str, str]:
    """Return, in words, the state of each *trait*: a property that changes in steps as sizes grow."""
    info = kernel.info
    counts = [ceil_div(extent, tile) for extent, tile in _extents_and_tiles(kernel)]
    parallel = math.prod(
        n for axis, n in enumerate(counts) if info.atomic_store or axis not in info.reduce_axes
    )
    if parallel < info.block_dim:
        cores = "fewer tiles than cores"
    elif parallel == info.block_dim:
        cores = "as many tiles as cores"
    else:
        cores = "more tiles than cores"
    traits = {"key": f"tiling key {kernel.tiling.key}", "cores": cores}
    for axis, count in enumerate(counts):
        tiles = "several tiles" if count > 1 else "one tile"
        traits[f"axis {axis}"] = f"{tiles} on axis {axis}"
    return traits


def tiling_edges(
    space: Space, sized: Callable[[Sizes], SizedGraph], *, has_several_kernels: bool
) -> Iterator[tuple[str, Point]]:
    """Yield the edges of a graph: where a trait changes, and where the last tile is ragged."""

    @functools.cache
    def scheduled(point: Point) -> list[ScheduledKernel]:
        fitted = space.fitted(point)
        try:
            return list(sized(space.sizes(fitted[0])).scheduled.values()) if fitted else []
        except Error:  # a scheduler refuses these sizes
            return []

    def prefix(kernel: ScheduledKernel) -> str:
        return f"{kernel.symbolic.kernel.name}: " if has_several_kernels else ""

    @functools.cache
    def traits(point: Point) -> dict[tuple[str, str], str]:
        return {
            (prefix(kernel), name): state
            for kernel in scheduled(point)
            for name, state in _traits(kernel).items()
        }

    def changes(name: str, along: _Line, low: int, high: int) -> Iterator[tuple[str, Point]]:
        """Yield the sizes on both sides of the changes of a trait between `low` and `high`.

        This bisects, so it misses a trait that changes and changes back within the range.
        """
        for trait, state in traits(along(low)).items():
            label_prefix, _ = trait
            size = low
            while traits(along(high)).get(trait, state) != state:
                rest = range(size, high + 1)
                size += bisect.bisect(rest, False, key=lambda n: traits(along(n)).get(trait) != state)
                after = traits(along(size)).get(trait, state)
                yield f"{label_prefix}largest {name} with {state}", along(size - 1)
                yield f"{label_prefix}least {name} with {after}", along(size)
                if after == state:
                    break
                state = after

    def last_tiles(point: Point) -> Iterator[tuple[str, Point]]:
        for kernel in scheduled(point):
            for axis, (extent, tile) in enumerate(_extents_and_tiles(kernel)):
                tails = {tile - 1: "one element short", 0: "that is whole", 1: "of one element"}
                if extent > tile > 1 and extent % tile in tails:
                    yield f"{prefix(kernel)}a last tile {tails[extent % tile]} on axis {axis}", point

    for name, along in _lines(space):
        sizes = _powers_of_two(space, along)
        if not sizes:
            continue
        for low, high in itertools.pairwise(sizes):
            yield from changes(name, along, low, high)
        tiles = {tile for kernel in scheduled(along(sizes[-1])) for tile in kernel.tiling.tile_sizes}
        for tile in sorted(tiles):
            if tile > 1:
                for size in (2 * tile + 1, 2 * tile, 2 * tile - 1):
                    yield from last_tiles(along(size))
        least = along(sizes[0])
        for (label_prefix, trait), state in traits(least).items():
            if trait in ("key", "cores"):
                yield label_prefix + state, least


def _powers_of_two(space: Space, along: _Line) -> list[int]:
    """Return the powers of two that are valid sizes on this line, and give at most `_LARGEST` elements."""
    sizes = []
    for power in range(31):
        fitted = space.fitted(along(2**power))
        if fitted and fitted[1] <= _LARGEST:
            sizes.append(2**power)
    return sizes


def launch_edges(
    space: Space, analysis_at: Callable[[Sizes], Analysis], blocks: int
) -> Iterator[tuple[str, Point]]:
    """Yield the edges of a PyPTO kernel: the sizes around a warp, a block, the grid and each tile."""
    usual = (64,) * len(space.free)
    accepted = space.accepted(usual) or space.accepted((1,) * len(usual))
    try:
        analysis = analysis_at(space.sizes(accepted[0] if accepted else usual))
    except Error:  # each case will report it
        return
    widths: dict[int, str] = {}
    for launch in analysis.statements:
        if isinstance(launch, ir.Launch):
            widths |= {ir.WARP_SIZE: "a warp", launch.threads * blocks: "the grid", launch.threads: "a block"}
    for tile in analysis.module.tiles:
        for size in tile.shape:
            widths.setdefault(size, f"a tile of {size}")
    first_lines = dict(reversed(list(_lines(space))))  # reversed, to keep the lines whose other sizes are 1
    for name, along in first_lines.items():
        for width, what in widths.items():
            if width > 2:
                yield f"{name} is one short of {what}", along(width - 1)
                yield f"{name} fills {what}", along(width)
                yield f"{name} is one more than {what}", along(width + 1)
