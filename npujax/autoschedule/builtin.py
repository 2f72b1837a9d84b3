"""The two built-in schedulers. They use only the public interface, so they also serve as examples.

`AnyPBRScheduler` is the default, and builds the loops that the compiler's pass `hfusion-auto-schedule` does.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from npujax.autoschedule.flatten import is_flattenable
from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.schedule import Schedule
from npujax.autoschedule.scheduler import Scheduler
from npujax.autoschedule.tiling import Tiling, buffer_bytes, compiler_tiling
from npujax.graph.ir import Graph, Node

_PURE_ELEMWISE_KEY = 100


class AnyPBRScheduler(Scheduler):
    """The compiler's scheduler for every mix of pointwise ops, broadcasts and reduces."""

    def tiling(self, info: KernelInfo) -> Tiling:
        return compiler_tiling(info)

    def schedule(self, info: KernelInfo, tiling: Tiling, schedule: Schedule) -> Schedule:
        """Spread the parallel axes over the cores, and give each split reduce a loop inside."""
        names = (f"i{number}" for number in itertools.count())
        cores = tiling.parallel_cores if info.atomic_store else info.block_dim
        split = {axis for node in info.reduces for axis in _split_axes(info, tiling, node).values()}
        reduced = {
            info.interchange(n.inputs[0])[axis] for n in info.reduces for axis in n.attrs["dimensions"]
        }
        parallel = [axis for axis in range(info.rank) if axis not in reduced]
        schedule, outer = _tile_outputs(info, tiling, schedule, [None, *parallel], names)
        for loop in outer:
            schedule = schedule.bind_to_cores(loop, cores)
        # Outputs that span a split axis come from a second loop, which loads and computes afresh.
        schedule, inner = _tile_outputs(info, tiling, schedule, sorted(split), names)
        for node in info.reduces:
            axes = _split_axes(info, tiling, node)
            if axes:
                loops = [next(names) for _ in axes]
                schedule = schedule.tile_reduction(node, {a: tiling.tile_sizes[axes[a]] for a in axes}, loops)
                if info.atomic_store:
                    schedule = schedule.bind_to_cores(loops[0], tiling.reduce_cores)
                inner.append(loops[0])
        for loop in (*outer, *inner):
            schedule = schedule.fuse_into_containing(loop)
        return schedule


def _split_axes(info: KernelInfo, tiling: Tiling, reduce: Node) -> dict[int, int]:
    """Return {axis: anchor axis} for the reduced axes that get a loop.

    The tiling key is the anchor axis that is cut. Later axes fit in a tile whole, and so need no loop.
    """
    places = {axis: info.interchange(reduce.inputs[0])[axis] for axis in sorted(reduce.attrs["dimensions"])}
    return {axis: place for axis, place in places.items() if place is not None and place <= tiling.key}


def _tile_outputs(
    info: KernelInfo,
    tiling: Tiling,
    schedule: Schedule,
    anchor_axes: Sequence[int | None],
    names: Iterator[str],
) -> tuple[Schedule, list[str]]:
    """Tile the stores along these anchor axes. Return the schedule and its new outer loops.

    Stores with the same ranges share a loop. An anchor axis of None stands for an axis that the kernel has as
    written, but that the compiler folds away.
    """
    if not anchor_axes:
        return schedule, []
    groups: dict[Any, list[list[str]]] = {}
    for store, stage in schedule.stages().items():
        places = info.interchange(schedule.origin(store.result))
        axes = [axis for wanted in anchor_axes for axis, place in enumerate(places) if place == wanted]
        chosen = {axis: places[axis] for axis in axes}
        tiles = {axis: 1 if place is None else tiling.tile_sizes[place] for axis, place in chosen.items()}
        if tiles:
            ranges = [(places[axis], schedule.shape(store)[axis]) for axis in tiles]
            loops = [next(names) for _ in tiles]
            groups.setdefault((stage, *schedule.loops_of(store), *ranges), []).append(loops)
            schedule = schedule.tile_using_for(store, tiles, loops)
    for nests in groups.values():
        if len(nests) > 1:
            for level in zip(*nests, strict=True):
                schedule = schedule.fuse_loops(*level)
        if len(nests[0]) > 1:
            schedule = schedule.coalesce_loops(*nests[0])
    return schedule, [nests[0][0] for nests in groups.values()]


class PureElemwiseScheduler(Scheduler):
    """Tiles an elementwise kernel along one flattened axis. The compiler itself never picks it."""

    def recognises(self, graph: Graph) -> bool:
        return is_flattenable(graph)

    def pre(self, schedule: Schedule) -> Schedule:
        return super().pre(schedule.flatten())

    def tiling(self, info: KernelInfo) -> Tiling:
        tile = max(8 * buffer_bytes(info) // info.smallest_bits, 1)
        return Tiling([tile], _PURE_ELEMWISE_KEY, info.block_dim, buffer_bytes=buffer_bytes(info))

    def schedule(self, info: KernelInfo, tiling: Tiling, schedule: Schedule) -> Schedule:
        groups: dict[Any, list[str]] = {}
        for number, (store, stage) in enumerate(schedule.stages().items()):
            if store.result.type.rank:
                groups.setdefault((stage, schedule.shape(store)), []).append(f"i{number}")
                schedule = schedule.tile_using_forall(store, {0: tiling.tile_sizes[0]}, [f"i{number}"])
        for loop, *others in groups.values():
            schedule = schedule.fuse_loops(loop, *others) if others else schedule
            schedule = schedule.fuse_into_containing(loop).bind_to_cores(loop, tiling.parallel_cores)
        return schedule
