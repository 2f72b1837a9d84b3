"""What a plan says of each fused kernel of a graph."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.autoschedule.nest import Compute, Fold, For, op_name, walk
from npujax.autoschedule.scheduled import ScheduledKernel, SymbolicKernel
from npujax.autoschedule.tiling import Tiling
from npujax.graph import dims
from npujax.graph.ir import Node
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.memory.layout import Layout
from npujax.runtime.graphs.fused import FusedKernel
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.plan import PlanEntry

_UNCOUNTED = ("tensor.empty", "tensor.dim", "arith.constant")
_CUBE_NOTE = "a cube kernel: it runs whole, and its tiling and memory are not modelled"
_NO_SIZES_NOTE = "the tiling depends on sizes: give the arguments' shapes to evaluate it"


@dataclass(frozen=True)
class SchedulerReport:
    """What the scheduler found in a kernel. The fields are keys of the JSON."""

    scheduler: str
    anchor: list[int | str]  # the extent of each axis, or its symbol
    reduce_axes: list[int]
    buffer_count: int
    stride_alignments: dict[str, int]  # by axis
    size_alignments: dict[str, int]
    atomic_store: str | None
    expressions: list[str]  # of a tiling that depends on sizes


@dataclass(frozen=True)
class ReductionReport:
    value: str
    line: int | None
    tiles: dict[str, int]  # by axis; none unless it is split
    cores: int


@dataclass(frozen=True)
class CoresReport:
    """How a loop is spread: tile t of the grid, counted row by row, runs on core t mod `cores`."""

    loop: str
    outputs: list[str]
    grid: list[int]
    cores: int


@dataclass(frozen=True)
class ScheduleReport:
    """A kernel's schedule at known sizes."""

    tiling: Tiling
    reductions: tuple[ReductionReport, ...]
    cores: tuple[CoresReport, ...]
    steps: tuple[str, ...]
    loops: tuple[str, ...]


@dataclass(frozen=True)
class FusedEntry(PlanEntry):
    found: SchedulerReport | None = None  # None for a cube kernel
    schedule: ScheduleReport | None = None  # None also while the sizes are open

    @property
    def note(self) -> str:
        if self.found is None:
            return _CUBE_NOTE
        return _NO_SIZES_NOTE if self.schedule is None else ""

    @property
    def tiling(self) -> Mapping[str, Any] | None:
        if self.schedule and self.schedule.tiling.tile_sizes:
            return self.schedule.tiling.to_dict()
        return None

    def to_dict(self) -> dict[str, Any]:
        schedule = self.schedule
        entry = {
            "name": self.name,
            "kind": self.kind,
            "ops": dict(self.ops),
            "tiling": self.tiling,
            "ub": self.ub.to_dict(),
            "reductions": [dataclasses.asdict(each) for each in schedule.reductions] if schedule else [],
        }
        if self.found:
            entry |= dataclasses.asdict(self.found)
        if schedule is None:
            return entry | {"note": self.note}
        return entry | {
            "split_reduction": any(reduction.tiles for reduction in schedule.reductions),
            "cores": [dataclasses.asdict(each) for each in schedule.cores],
            "schedule": list(schedule.steps),
            "loops": list(schedule.loops),
        }

    def sections(self) -> dict[str, Sequence[str]]:
        sections: dict[str, Sequence[str]] = {"note": [self.note], "ops": [self.ops_text()]}
        found = self.found
        if found:
            strides = [f"stride of axis {axis} to {unit}" for axis, unit in found.stride_alignments.items()]
            sizes = [f"size of axis {axis} to {unit}" for axis, unit in found.size_alignments.items()]
            tiling = ", ".join(f"{name} {value}" for name, value in (self.tiling or {}).items())
            sections["anchor"] = ["x".join(map(str, found.anchor))]
            sections["buffers"] = [str(found.buffer_count or "")]
            sections["aligned"] = [", ".join(strides + sizes)]
            sections["tiling"] = [tiling, *found.expressions]
        if self.schedule:
            sections["schedule"] = self.schedule.steps
            sections["loops"] = self.schedule.loops
        return sections


def entry_of(kernel: FusedKernel, sized: SizedGraph) -> FusedEntry:
    graph = kernel.graph
    ops = Counter(op_name(node) for node in graph.nodes if node.op not in _UNCOUNTED)
    no_buffers = Layout(sized.fused.options.chip.ub_bytes, (), ())
    if kernel.symbolic is None:
        return FusedEntry(graph.name, graph.kind, ops, no_buffers)
    scheduled = sized.scheduled.get(kernel)
    found = _scheduler_report(kernel.symbolic, scheduled)
    if scheduled is None:
        return FusedEntry(graph.name, graph.kind, ops, no_buffers, found)
    schedule = ScheduleReport(
        scheduled.tiling,
        tuple(_reductions(scheduled)),
        tuple(_cores(scheduled)),
        tuple(scheduled.schedule.steps),
        tuple(str(scheduled.nest).splitlines()),
    )
    return FusedEntry(graph.name, graph.kind, ops, scheduled.layout, found, schedule)


def _scheduler_report(symbolic: SymbolicKernel, scheduled: ScheduledKernel | None) -> SchedulerReport:
    info = symbolic.info
    anchor: list[int | str]
    if scheduled:
        anchor = [dims.evaluate(size, scheduled.sizes) for size in info.extents]
    else:
        anchor = [size if isinstance(size, int) else str(size) for size in info.extents]
    return SchedulerReport(
        scheduler=type(symbolic.scheduler).__name__,
        anchor=anchor,
        reduce_axes=list(info.reduce_axes),
        buffer_count=info.buffer_count,
        stride_alignments={str(axis): unit for axis, unit in info.stride_alignments.items()},
        size_alignments={str(axis): unit for axis, unit in info.size_alignments.items()},
        atomic_store=info.atomic_store,
        expressions=[] if symbolic.tiling.is_static else symbolic.tiling.expressions(),
    )


def _reductions(kernel: ScheduledKernel) -> Iterator[ReductionReport]:
    seen: set[Node] = set()
    for statement in walk(kernel.nest.body):
        if isinstance(statement, For | Fold):
            continue
        node = statement.node
        if role(node) is not Role.REDUCE or node in seen:
            continue
        seen.add(node)
        line = node.at.line if node.at else None
        if isinstance(statement, Compute):
            yield ReductionReport(node.results[0].name, line, tiles={}, cores=1)
            continue
        loop = statement.loop
        window = statement.results[0].window
        tiles = {str(window.index(cut)): dims.evaluate(cut.tile, kernel.sizes) for cut in loop.cuts}
        yield ReductionReport(node.results[0].name, line, tiles, dims.evaluate(loop.cores, kernel.sizes))


def _cores(kernel: ScheduledKernel) -> Iterator[CoresReport]:
    """Yield the outermost loops, and any other that is spread over cores."""
    for statement in walk(kernel.nest.body):
        if isinstance(statement, For) and (statement in kernel.nest.body or statement.loop.cores != 1):
            loop = statement.loop
            yield CoresReport(
                loop=loop.name,
                outputs=[kernel.schedule.origin(tile.value).name for tile in statement.results],
                grid=[dims.evaluate(dims.ceil_div(cut.extent, cut.tile), kernel.sizes) for cut in loop.cuts],
                cores=dims.evaluate(loop.cores, kernel.sizes),
            )
