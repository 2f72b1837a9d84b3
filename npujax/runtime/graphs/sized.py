"""A program's plan at given sizes, and what is wrong with it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npujax.autoschedule.limits import memory_faults
from npujax.autoschedule.nest import Compute, Fold, For, Reduction, op_name, walk
from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.diagnostics import Diagnostic, diagnostic
from npujax.graph import dims
from npujax.graph.dims import Sizes
from npujax.graph.ir import Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.runtime.graphs.fused import FusedGraph, FusedKernel

_UNCOUNTED = ("tensor.empty", "tensor.dim", "arith.constant")
_MOST_ELEMENTS = 2**31 - 1  # addresses are 32-bit


@dataclass(frozen=True, eq=False)
class SizedGraph:
    fused: FusedGraph
    sizes: Sizes | None  # None if the sizes are dynamic and none were given

    @cached_property
    def scheduled(self) -> Mapping[FusedKernel, ScheduledKernel]:
        if self.sizes is None:
            return {}
        return {kernel: kernel.planner.at(self.sizes) for kernel in self.fused.kernels if kernel.planner}

    @cached_property
    def faults(self) -> list[Diagnostic]:
        """The errors that keep the program from running."""
        if self.sizes is None:
            return []
        return [
            *(fault for plan in self.scheduled.values() for fault in memory_faults(plan)),
            *self._limits(),
        ]

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(dims.evaluate(size, self.sizes or {}) for size in self.fused.shapes.shape(value))

    def _limits(self) -> Iterator[Diagnostic]:
        graph, options = self.fused.graph, self.fused.options
        in_loops = {
            node for plan in self.scheduled.values() for node in plan.symbolic.kernel.nodes if is_tiled(node)
        }
        whole = {*graph.args, *graph.results}
        whole.update(v for plan in self.scheduled.values() for v in plan.symbolic.kernel.results)
        for node in graph.nodes:
            if node not in in_loops and role(node) not in (Role.EMPTY, Role.RESHAPE):
                whole.update(node.results)

        def size(value: Value) -> int:
            is_widened = options.mode == "float64" and value.type.dtype.is_float
            return math.prod(self.shape(value)) * (8 if is_widened else value.type.dtype.itemsize)

        if (total := sum(map(size, whole))) > options.max_bytes:
            message = (
                f"the tensors of @{graph.name} take {total:,} bytes, and the limit is {options.max_bytes:,}"
            )
            yield diagnostic("limit", message, graph.at, help="raise it with max_bytes or --max-bytes")
        elif large := [value for value in graph.values() if math.prod(self.shape(value)) > _MOST_ELEMENTS]:
            message = (
                f"{large[0]} has {math.prod(self.shape(large[0])):,} elements; the most is {_MOST_ELEMENTS:,}"
            )
            yield diagnostic("limit", message, graph.at, help="this limit cannot be raised; run it in parts")

    def to_dict(self) -> dict[str, Any]:
        options = self.fused.options
        return {
            "entry": self.fused.graph.name,
            "target": options.chip.name,
            "mode": options.mode,
            "kernels": [self._kernel_dict(kernel) for kernel in self.fused.kernels],
        }

    def _kernel_dict(self, kernel: FusedKernel) -> dict[str, Any]:
        graph, planner = kernel.graph, kernel.planner
        capacity = self.fused.options.chip.ub_bytes
        facts: dict[str, Any] = {
            "name": graph.name,
            "kind": graph.kind,
            "ops": dict(Counter(op_name(node) for node in graph.nodes if node.op not in _UNCOUNTED)),
            "tiling": None,
            "ub": {"capacity": capacity, "peak": 0, "buffers": []},
            "reductions": [],
        }
        if planner is None:
            return facts | {
                "note": "a cube kernel: it runs whole, and its tiling and memory are not modelled"
            }
        info = planner.info
        facts |= {
            "scheduler": type(planner.scheduler).__name__,
            "anchor": [size if isinstance(size, int) else str(size) for size in info.extents],
            "reduce_axes": list(info.reduce_axes),
            "buffer_count": info.buffer_count,
            "stride_alignments": {str(axis): unit for axis, unit in info.stride_alignments.items()},
            "size_alignments": {str(axis): unit for axis, unit in info.size_alignments.items()},
            "atomic_store": info.atomic_store,
            "expressions": [] if planner.tiling.is_static else planner.tiling.expressions(),
        }
        if kernel not in self.scheduled:
            return facts | {"note": "the tiling depends on sizes: give the arguments' shapes to evaluate it"}
        plan = self.scheduled[kernel]
        reductions = list(_reductions(plan))
        return facts | {
            "anchor": [dims.evaluate(size, plan.sizes) for size in info.extents],
            "tiling": plan.tiling.to_dict() if plan.tiling.tile_sizes else None,
            "ub": plan.layout.to_dict(),
            "reductions": reductions,
            "split_reduction": any(reduction["tiles"] for reduction in reductions),
            "cores": [
                _cores(plan, each)
                for each in walk(plan.nest.body)
                if isinstance(each, For) and (each in plan.nest.body or each.loop.cores != 1)
            ],
            "schedule": list(plan.schedule.steps),
            "loops": str(plan.nest).splitlines(),
        }


def _reductions(plan: ScheduledKernel) -> Iterator[dict[str, Any]]:
    seen: set[Node] = set()
    for statement in walk(plan.nest.body):
        if (
            isinstance(statement, For | Fold)
            or role(statement.node) is not Role.REDUCE
            or statement.node in seen
        ):
            continue
        seen.add(node := statement.node)
        tiles, cores = {}, 1
        if not isinstance(statement, Compute):
            tiles, cores = _cut_axes(plan, statement), dims.evaluate(statement.loop.cores, plan.sizes)
        yield {
            "value": node.results[0].name,
            "line": node.at and node.at.line,
            "tiles": tiles,
            "cores": cores,
        }


def _cut_axes(plan: ScheduledKernel, reduction: Reduction) -> dict[str, int]:
    window = reduction.results[0].window
    return {str(window.index(cut)): dims.evaluate(cut.tile, plan.sizes) for cut in reduction.loop.cuts}


def _cores(plan: ScheduledKernel, statement: For) -> dict[str, Any]:
    """Tile t of the grid, counted row by row, runs on core t mod `cores`."""
    loop = statement.loop
    return {
        "loop": loop.name,
        "outputs": [plan.schedule.origin(tile.value).name for tile in statement.results],
        "grid": [dims.evaluate(dims.ceil_div(cut.extent, cut.tile), plan.sizes) for cut in loop.cuts],
        "cores": dims.evaluate(loop.cores, plan.sizes),
    }
