"""Runs a logged kernel, and holds what it logged."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.golden.atomics.dependence import Dependence
from npujax.golden.atomics.guided import Guide, GuidedKernel, lanes_per_block
from npujax.golden.atomics.logged import Kind, LoggedKernel, Topic
from npujax.golden.atomics.results import Replay
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis import tile_ops
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.loops import static_trips
from npujax.ops.faults import Outcome
from npujax.ops.numerics import Path
from npujax.ops.sizes import round_up
from npujax.runtime.kernels.function import KernelOptions, run_settings
from npujax.runtime.quick_compilation import QuicklyCompiled
from npujax.simt.grid.lower import run_grid

MAX_ROWS = 2**24  # each takes about 80 bytes
_FIRST_ROWS = 2**22  # the most that a log gets before a run has shown that it needs more
_LEAST_ROWS = 2**13  # a few rows too many cost less than a second compilation
# Up to this many rows, and elements in a tensor, compiling takes far longer than all the runs.
_SMALL = 2**14
_LOG = "order log "  # the start of the name of each column
_UNKNOWN_TRIPS = 8  # the trip count that is assumed for a loop, to estimate the size of the log
_GROWTH = 64  # a guided run may log about this many times as many rows as the unguided run


class TooLongError(Exception):
    """The log would have too many rows."""


@dataclass(frozen=True, eq=False)
class Trace:
    """The rows of a log, in the order in which the emulator ran them."""

    dependence: Dependence
    topics: Sequence[Topic]
    columns: dict[str, Array]
    outputs: tuple[Array, ...]
    guide: Guide
    guided_by: Array  # for the row of each event, the position in `guide` of its old value; -1 if unguided
    has_fault: bool

    def __len__(self) -> int:
        return self.tag.size

    @property
    def tag(self) -> Array:
        """The position of each row's topic."""
        return self.columns["tag"]

    @property
    def lane(self) -> Array:
        return self.columns["lane"]

    @property
    def cell(self) -> Array:
        return self.columns["cell"]

    @functools.cached_property
    def kind(self) -> Array:
        return self.by_topic([topic.kind for topic in self.topics])

    @functools.cached_property
    def width(self) -> int:
        return lanes_per_block(self.dependence.analysis)

    def by_topic(self, values: Sequence[Any]) -> Array:
        """Return, for each row, the value that is listed for its topic."""
        return np.asarray(values)[self.tag]

    def rows_on(self, buffer: Buffer) -> Array:
        buffers = [topic.view and self.dependence.buffer(topic.view) for topic in self.topics]
        return np.flatnonzero(self.by_topic([each is buffer for each in buffers]))

    def atomics_on(self, counter: Buffer) -> Array:
        rows = self.rows_on(counter)
        return rows[self.kind[rows] == Kind.ATOMIC]

    def origins(self, counter: Buffer) -> Array:
        """Return, for each row that is a write, the row of its atomic on `counter`; otherwise -1."""
        column = self.columns.get(f"origin {self.dependence.counters.index(counter)}", -1)
        return np.where(self.kind == Kind.WRITE, column, -1)

    def guide_for(self, rows: Array, old: Array, final: Array) -> Guide:
        """Return a guide for the events in these rows. `old` and `final` are bits, parallel to `rows`."""
        numbers = self.dependence.analysis.numbers
        sites = np.array([numbers[topic.statement] for topic in self.topics])
        return Guide(sites[self.tag[rows]], self.lane[rows], old, final)


class Tracer:
    """Runs one launch as often as needed. It compiles again only if the log has to grow."""

    def __init__(self, dependence: Dependence, options: KernelOptions, arrays: Sequence[Any]) -> None:
        self.dependence = dependence
        self.arrays = arrays
        self._options = dataclasses.replace(options, order_seed=None)
        expected = options.blocks * _rows_of(dependence, dependence.analysis.module.body)
        self._rows = _rounded_up(min(max(expected, _LEAST_ROWS), _FIRST_ROWS))
        self._limit = MAX_ROWS

    def run(self, guide: Guide, settings: dict[str, Array] | None = None) -> Trace:
        """Run with a guide, and with the other tables that `LoggedKernel` describes."""
        self._rows = max(self._rows, _rounded_up(guide.old.size))
        while True:
            is_small = max(self._rows, *map(np.size, self.arrays)) <= _SMALL
            kernel, names, compiled = _compiled(self.dependence, self._options, self._rows, is_small)
            tables, order = kernel.contents(guide)
            tables |= {"limit": np.array([self._limit]), **(settings or {})}
            with jax.enable_x64(True), jax.debug_nans(False), jax.core.eval_context():
                outcome = compiled([*self.arrays, *kernel.tables.filled(tables)])
            results = dict(zip(names, map(np.asarray, outcome.results), strict=True))
            count = int(results["order rows"][0])
            if count > self._limit:
                raise TooLongError
            if count <= self._rows:
                break
            self._rows = min(_rounded_up(count + count // 4), MAX_ROWS)
        # Wrong old values can keep a loop from ending, so later runs may not be far longer than this one.
        if not guide.old.size and not settings:
            self._limit = min(MAX_ROWS, _GROWTH * count + 2**16)
        columns = {name.removeprefix(_LOG): x[:count] for name, x in results.items() if name.startswith(_LOG)}
        outputs = tuple(results[output.name] for output in self.dependence.analysis.outputs)
        guided_by = np.append(order, -1)[columns["entry"]]
        has_fault = outcome.faults is not None and bool(outcome.faults.diagnostics)
        return Trace(self.dependence, kernel.topics, columns, outputs, guide, guided_by, has_fault)

    def replay(self, trace: Trace) -> Replay:
        """Return the same run without its log."""
        if not trace.guide.old.size:
            return Replay(self.dependence.analysis, tuple(self.arrays), trace.outputs)
        kernel = GuidedKernel(self.dependence, self._options.blocks, trace.guide.old.size)
        analysis = kernel.build()
        tables = kernel.tables.filled(kernel.contents(trace.guide)[0])
        return Replay(analysis, (*self.arrays, *tables), trace.outputs)


@functools.lru_cache(maxsize=32)
def _compiled(
    dependence: Dependence, options: KernelOptions, rows: int, is_small: bool
) -> tuple[LoggedKernel, list[str], Callable[[Sequence[Any]], Outcome]]:
    kernel = LoggedKernel(dependence, options.blocks, rows)
    run = run_settings(kernel.build(), options)
    exact = dataclasses.replace(run.numerics, path=Path.EXACT, always_exact=True)

    def computation(arrays: Sequence[Any]) -> Outcome:
        # The log starts as zeros, which need not be copied in.
        pairs = zip(arrays, run.analysis.module.parameters, strict=True)
        arrays = [jnp.zeros(p.shape, p.dtype.numpy) if p.name.startswith(_LOG) else x for x, p in pairs]
        return run_grid(dataclasses.replace(run, numerics=exact), arrays)

    compiled = QuicklyCompiled(computation) if is_small else jax.jit(computation)
    return kernel, [output.name for output in run.analysis.outputs], compiled


def _rounded_up(count: int) -> int:
    """Return a size rounded up to three significant bits, so that similar runs share a compilation."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return round_up(count, unit)


def _rows_of(dependence: Dependence, body: ir.Body) -> int:
    """Return an estimate of how many rows one lane logs in `body`."""
    total = 0
    for statement in body:
        views = (*tile_ops.views_read(statement), *tile_ops.views_written(statement))
        is_logged = not dependence.watched.isdisjoint(map(dependence.buffer, views))
        inner = sum(_rows_of(dependence, part) for part in statement.bodies())
        match statement:
            case ir.Instruction() if tile_ops.is_tile_op(statement):
                total += int(is_logged)
            case ir.Instruction():
                total += inner
            case ir.Launch():
                total += 2 + statement.threads * inner
            case ir.For():
                total += inner * (static_trips(statement) or _UNKNOWN_TRIPS)
            case ir.While():
                total += inner * _UNKNOWN_TRIPS
            case ir.Transfer() if is_logged:
                total += 2 * statement.tile.view.shape[0] * statement.tile.view.shape[1]
            case ir.Fill() if is_logged:
                total += statement.view.shape[0]
            case _:
                total += inner + int(is_logged or isinstance(statement, ir.Barrier))
    return total
