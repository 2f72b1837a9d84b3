"""Finds which tile and core write each element of a graph's outputs, so that a mismatch can be placed."""

from npujax.autoschedule.nest import Compute, For
from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.golden.case import TileMap
from npujax.graph import dims
from npujax.graph.ops import behind_reshapes, role
from npujax.graph.ops.row import Role
from npujax.runtime.graphs.sized import SizedGraph


def tile_maps(sized: SizedGraph) -> list[TileMap | None]:
    """Return each output's tiles, or None for an output whose elements have no single tile each."""
    graph = sized.fused.graph
    maps = {
        value: _tile_map(scheduled, number)
        for scheduled in sized.scheduled.values()
        for number, value in enumerate(scheduled.symbolic.kernel.results)
    }
    return [maps.get(value) or maps.get(behind_reshapes(graph, value)) for value in graph.results]


def _tile_map(scheduled: ScheduledKernel, number: int) -> TileMap | None:
    makers = {tile: statement for statement in scheduled.nest.body for tile in statement.results}
    tile = scheduled.nest.results[number]
    maker = makers.get(tile)
    while isinstance(maker, Compute) and role(maker.node) is Role.RESHAPE:
        tile = maker.operands[0].tile
        maker = makers.get(tile)
    if not isinstance(maker, For):
        return None
    window = maker.yields[maker.results.index(tile)].window
    axes = []
    sizes = []
    for cut in maker.loop.cuts:
        size = dims.evaluate(cut.tile, scheduled.sizes)
        if cut in window:
            axes.append(window.index(cut))
            sizes.append(size)
        elif dims.evaluate(cut.extent, scheduled.sizes) > size:  # several tiles add into each element
            return None
    shape = tuple(dims.evaluate(extent, scheduled.sizes) for extent in tile.shape)
    return TileMap(shape, tuple(axes), tuple(sizes), dims.evaluate(maker.loop.cores, scheduled.sizes))
