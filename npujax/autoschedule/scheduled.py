"""Takes one kernel through a scheduler's steps.

`SymbolicKernel` does the work that is the same for all sizes of the arguments, once. Its method `at` then
gives a `ScheduledKernel` for concrete sizes, which is what gets lowered, checked and reported.
"""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from npujax.autoschedule.buffers import buffers_of
from npujax.autoschedule.builtin import AnyPBRScheduler
from npujax.autoschedule.info import KernelInfo, collect_info
from npujax.autoschedule.interpreter import interpret
from npujax.autoschedule.nest import For, Nest, Reduction, Statement
from npujax.autoschedule.schedule import Schedule
from npujax.autoschedule.scheduler import Scheduler
from npujax.autoschedule.tiling import Tiling, forced_tiling
from npujax.diagnostics import Error, error
from npujax.graph import dims
from npujax.graph.dims import Dim, Sizes
from npujax.graph.ir import Graph
from npujax.graph.passes import without_repeats
from npujax.graph.shapes import Shapes
from npujax.memory.layout import Buffer, Layout, lay_out
from npujax.options import Options

Returned = TypeVar("Returned")


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    """A kernel with its tiling and its loop nest, at concrete sizes."""

    symbolic: SymbolicKernel
    tiling: Tiling  # evaluated, so every field is an integer
    schedule: Schedule
    nest: Nest
    sizes: Sizes  # the values of the program's size symbols and of the tiling's symbols

    @property
    def info(self) -> KernelInfo:
        return self.symbolic.info

    @cached_property
    def layout(self) -> Layout:
        options = self.symbolic.options
        if self.symbolic.compiler_layout:
            return self.symbolic.compiler_layout
        buffers = buffers_of(self.nest, self.info, self.sizes, multi_buffer=options.multi_buffer)
        return lay_out(buffers, options.chip.ub_bytes)


class SymbolicKernel:
    """A kernel with its analysis, its symbolic tiling, and a cached schedule for each tiling key."""

    def __init__(self, kernel: Graph, shapes: Shapes, options: Options, scheduler: Scheduler | None) -> None:
        self.kernel = kernel
        self.options = options
        self.scheduler = scheduler or AnyPBRScheduler()
        self._start = run_step(self.scheduler.pre, Schedule, Schedule(without_repeats(kernel), shapes))
        info = collect_info(self._start.kernel, self._start.shapes, options)
        copies = (*self._start.loads.values(), *self._start.stores.values())
        placed = {node.result: info.interchange(self._start.origin(node.result)) for node in copies}
        info = dataclasses.replace(info, positions={**info.positions, **placed})
        self.info = run_step(self.scheduler.analyse, KernelInfo, info)
        own = run_step(self.scheduler.tiling, Tiling, self.info)
        self.is_forced = options.tile_sizes is not None and len(options.tile_sizes) == len(own.tile_sizes)
        self.tiling = self.with_tiles(own, options.tile_sizes or ()) if self.is_forced else own
        self._cases: dict[int, tuple[Schedule, Nest]] = {}

    @cached_property
    def compiler_layout(self) -> Layout | None:
        """The modelled UB allocation of the compiler; None unless it would build this very kernel."""
        options = self.options
        if (
            options.mode != "compiled"
            or self.is_forced
            or options.scheduler is self.scheduler
            or not self.info.rank
        ):
            return None
        from npujax.autoschedule.allocation import ub_allocations

        worst = max(ub_allocations(self.info, self.tiling, options), key=lambda one: one.required_bytes)
        buffers = []
        for place in worst.placements:
            name, *later = (buffer.name for buffer in place.buffers)
            buffers.append(
                Buffer(name, "u8", (place.size,), place.size, place.size, 0, 0, reused_by=tuple(later))
            )
        offsets = (place.offset for place in worst.placements)
        return Layout(options.chip.ub_bytes, tuple(buffers), tuple(offsets))

    def with_tiles(self, tiling: Tiling, tile_sizes: tuple[int, ...]) -> Tiling:
        if isinstance(self.scheduler, AnyPBRScheduler):
            return forced_tiling(self.info, tile_sizes)
        return dataclasses.replace(tiling, tile_sizes=tile_sizes, buffer_bytes=None)

    def at(self, sizes: Sizes, other: Tiling | None = None) -> ScheduledKernel:
        """Schedule the kernel at these sizes, with its own tiling or with `other`."""
        symbolic = other or self.tiling
        cases = {} if other else self._cases  # the cache holds only the kernel's own tiling
        tiling = symbolic.evaluated(sizes)
        if min((*tiling.tile_sizes, tiling.parallel_cores, tiling.reduce_cores)) < 1:
            message = f"tiling: tile sizes and core counts must be positive, but are {tiling.to_dict()}"
            raise error("schedule", message, self.kernel.at)
        parameters, values = _parameters(symbolic, tiling)
        if tiling.key not in cases:
            schedule = run_step(self.scheduler.schedule, Schedule, self.info, parameters, self._start)
            schedule = run_step(self.scheduler.post, Schedule, self.info, parameters, schedule)
            cases[tiling.key] = schedule, interpret(schedule)
        scheduled = ScheduledKernel(self, tiling, *cases[tiling.key], {**sizes, **values})
        self._check_loops(scheduled.nest.body, scheduled.sizes, 1)
        return scheduled

    def _check_loops(self, body: Sequence[Statement], sizes: Sizes, outer_cores: int) -> None:
        """Check tile sizes and core counts, which the primitives saw only as symbols."""
        for statement in body:
            if not isinstance(statement, For | Reduction):
                continue
            loop = statement.loop
            at = self.kernel.at
            for cut in loop.cuts:
                tile = dims.evaluate(cut.tile, sizes)
                if tile < 1:
                    primitive = "tile_reduction" if loop.kind == "reduction" else f"tile_using_{loop.kind}"
                    raise error("schedule", f"{primitive}: the tile size of {cut.name} is {tile} here", at)
            cores = outer_cores * dims.evaluate(loop.cores, sizes)
            if not 1 <= cores <= self.info.block_dim:
                message = f"bind_to_cores: {loop.name} takes {cores} of the {self.info.block_dim} cores"
                raise error("schedule", message, at)
            self._check_loops(statement.body, sizes, cores)


def _parameters(symbolic: Tiling, tiling: Tiling) -> tuple[Tiling, dict[Dim, int]]:
    """Return the tiling for one key, with a fresh symbol in each field that varies, and the symbols' values.

    The schedule is built from these symbols, so one schedule serves all sizes that have this key.
    """
    values: dict[Dim, int] = {}

    def parameter(name: str, expression: Dim, value: int) -> Dim:
        if isinstance(expression, int):
            return value
        symbol = dims.symbol(f"${name}")
        values[symbol] = value
        return symbol

    pairs = enumerate(zip(symbolic.tile_sizes, tiling.tile_sizes, strict=True))
    case = Tiling(
        tuple(parameter(f"tile{axis}", *pair) for axis, pair in pairs),
        tiling.key,
        parameter("parallel_cores", symbolic.parallel_cores, tiling.parallel_cores),
        parameter("reduce_cores", symbolic.reduce_cores, tiling.reduce_cores),
        tiling.buffer_bytes,
    )
    return case, values


def run_step(step: Callable[..., Any], expected: type[Returned], *arguments: Any) -> Returned:
    """Call a method of a scheduler, and report an exception or a wrong return type as the user's error."""
    try:
        value = step(*arguments)
    except Error:
        raise
    except Exception as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        own = frames[min(1, len(frames) - 1)]
        message = f"the scheduler's {step.__name__}() raised {type(problem).__name__}: {problem}"
        raise error("schedule", message, file=own.filename, line=own.lineno) from problem
    if not isinstance(value, expected):
        message = f"the scheduler's {step.__name__}() must return a {expected.__name__}, not {value!r}"
        raise error("schedule", message)
    return value
