"""A fused graph at given sizes: its scheduled kernels, the errors in them, and its lowered form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from npujax.autoschedule.limits import memory_faults
from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.diagnostics import Diagnostic, diagnostic
from npujax.graph import dims
from npujax.graph.bodies import nodes_within
from npujax.graph.dims import Sizes
from npujax.graph.ir import Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.runtime.graphs.fused import FusedGraph, FusedKernel

if TYPE_CHECKING:
    from npujax.lowering.program import Lowered

_MOST_ELEMENTS = 2**31 - 1  # addresses are 32-bit


@dataclass(frozen=True, eq=False)
class SizedGraph:
    fused: FusedGraph
    sizes: Sizes | None  # None if the sizes are dynamic and none were given

    @cached_property
    def scheduled(self) -> Mapping[FusedKernel, ScheduledKernel]:
        if self.sizes is None:
            return {}
        return {kernel: kernel.symbolic.at(self.sizes) for kernel in self.fused.kernels if kernel.symbolic}

    @property
    def tiling_keys(self) -> tuple[int, ...]:
        return tuple(kernel.tiling.key for kernel in self.scheduled.values())

    @cached_property
    def faults(self) -> list[Diagnostic]:
        """The errors that keep the program from running."""
        if self.sizes is None:
            return []
        overflows = [fault for kernel in self.scheduled.values() for fault in memory_faults(kernel)]
        return [*overflows, *self._exceeded_limits()]

    @cached_property
    def lowered(self) -> Lowered:
        from npujax.lowering.frame import Sites
        from npujax.lowering.program import Lowered

        fused = self.fused
        steps = [step if isinstance(step, Node) else self.scheduled[step] for step in fused.in_order()]
        scheduled = (node for kernel in self.scheduled.values() for node in kernel.schedule.kernel.nodes)
        sites = Sites(tuple(dict.fromkeys((*nodes_within(fused.graph), *scheduled))))
        return Lowered(fused.graph, fused.shapes, steps, self.sizes or {}, fused.options, sites)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(dims.evaluate(size, self.sizes or {}) for size in self.fused.shapes.shape(value))

    def _exceeded_limits(self) -> Iterator[Diagnostic]:
        graph = self.fused.graph
        limit = self.fused.options.max_bytes
        total = sum(map(self._bytes, self._whole_tensors()))
        if total > limit:
            message = f"the tensors of @{graph.name} take {total:,} bytes, and the limit is {limit:,}"
            yield diagnostic("limit", message, graph.at, help="raise it with max_bytes or --max-bytes")
            return
        for value in graph.values():
            elements = math.prod(self.shape(value))
            if elements > _MOST_ELEMENTS:
                message = f"{value} has {elements:,} elements; the most is {_MOST_ELEMENTS:,}"
                hint = "this limit cannot be raised; run it in parts"
                yield diagnostic("limit", message, graph.at, help=hint)
                return

    def _whole_tensors(self) -> set[Value]:
        """Return the values that a run holds whole, and not a tile at a time."""
        graph = self.fused.graph
        kernels = [scheduled.symbolic.kernel for scheduled in self.scheduled.values()]
        in_loops = {node for kernel in kernels for node in kernel.nodes if is_tiled(node)}
        whole = {*graph.args, *graph.results}
        whole.update(value for kernel in kernels for value in kernel.results)
        for node in graph.nodes:
            if node not in in_loops and role(node) not in (Role.EMPTY, Role.RESHAPE):
                whole.update(node.results)
        return whole

    def _bytes(self, value: Value) -> int:
        is_widened = self.fused.options.mode == "float64" and value.type.dtype.is_float
        itemsize = 8 if is_widened else value.type.dtype.itemsize
        return math.prod(self.shape(value)) * itemsize
