"""Rewrites a guided kernel so that it logs its barriers, and its accesses to `Dependence.watched` buffers.

The search must know which event each write belongs to. So each value that depends on a counter has a shadow
variable, its *origin*: the row of the log that holds the atomic from which the value comes, or -1 for none.
In `out[atomic_add(n[0], 1)] = v`, the row of the write gets the row of the `atomic_add` as its origin.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from npujax.golden.atomics.dependence import Dependence, sources
from npujax.golden.atomics.guided import GuidedKernel
from npujax.golden.atomics.tables import bits_of, block_index, number, plus_product, thread_index, value_of
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.builder import TRUE, Builder
from npujax.ops.dtypes import I64, U32

_NO_ORIGIN = number(-1)
_WINDOW_THREADS = 256  # the threads that share the work of logging a transfer


class Kind(IntEnum):
    """What a row of the log records. The order matters: accesses come first, then ever wider barriers."""

    READ = 0
    WRITE = 1
    ATOMIC = 2
    WARP_SYNC = 3
    BLOCK_SYNC = 4
    GRID_ARRIVE = 5
    GRID_LEAVE = 6


@dataclasses.dataclass(frozen=True)
class Topic:
    """A statement that logs rows, and what they record. A row's *tag* is the number of its topic."""

    statement: ir.Statement
    kind: Kind
    view: ir.View | None = None


class _Address(NamedTuple):
    view: ir.View
    indices: tuple[ir.Value, ...]


class LoggedKernel(GuidedKernel):
    """A guided kernel with a log of `rows` rows. These further tables change how it runs:

    - "limit" is the number of rows at which the run is stopped.
    - "lenient", if set, turns off the checks that depend on old values, which a probe may violate.
    - "claiming" has a flag for each counter. If it is set, "owners N" has the value that wins each cell
      of counter N; see `claims`.
    """

    def __init__(self, dependence: Dependence, blocks: int, rows: int) -> None:
        super().__init__(dependence, blocks, rows)
        self.topics: list[Topic] = []
        self._origins: dict[tuple[Buffer, ir.Value], ir.Value] = {}
        # For each counter, the origin of the last condition that depended on it.
        self._branch_origins: dict[Buffer, ir.Var] = {}

    def begin(self, build: Builder) -> None:
        outer = self._branch_origins
        self._branch_origins = {c: build.copy(outer.get(c, _NO_ORIGIN)) for c in self.dependence.counters}

    def statement(self, build: Builder, statement: ir.Statement) -> None:
        match statement:
            case ir.Require() if self.dependence.of(statement.condition):
                lenient = build.load(self.tables.view("lenient", 1), number(0))
                condition = build.select(build.test("ne", lenient, 0), TRUE, statement.condition)
                build.add(dataclasses.replace(statement, condition=condition))
            case ir.Launch():
                outer = self._branch_origins
                self._log(build, Topic(statement, Kind.BLOCK_SYNC))
                super().statement(build, statement)
                self._log(build, Topic(statement, Kind.BLOCK_SYNC))
                self._branch_origins = outer
            case ir.Barrier():
                self._barrier(build, statement)
            case ir.Load() | ir.Store() | ir.Atomic():
                self._access(build, statement)
            case ir.Instruction():
                for part in statement.body:
                    if isinstance(part, ir.Transfer | ir.Fill):
                        self._window(build, part)
                super().statement(build, statement)
            case ir.If() | ir.For():
                self._branch(build, statement)
                super().statement(build, statement)
            case _:
                assert not statement.effects(), f"{type(statement).__name__} is not logged"
                super().statement(build, statement)
                self._pass_origins(build, statement)
        if isinstance(statement, ir.Vote | ir.WarpReduce):
            self._warp_sync(build, statement)

    def _log(self, build: Builder, topic: Topic, columns: dict[str, ir.Value] | None = None) -> ir.Value:
        """Add a row to the log, and return its number. Rows that do not fit are only counted."""
        row = build.define(ir.Atomic, I64, "add", self.tables.view("rows", 1), (number(0),), (number(1),))
        limit = build.load(self.tables.view("limit", 1), number(0))
        build.emit(ir.Require, build.test("lt", row, limit), "limit", "the log of atomics is too long")
        self.topics.append(topic)
        columns = {"tag": number(len(self.topics) - 1), "lane": self.lane, **(columns or {})}
        with build.when(build.test("lt", row, number(self.entries))):
            for name, value in columns.items():
                build.emit(ir.Store, self.tables.view(f"log {name}", self.entries), (row,), value)
        return row

    def _barrier(self, build: Builder, barrier: ir.Barrier) -> None:
        if isinstance(barrier, ir.GridBarrier):
            is_first = build.test("eq", thread_index(build), 0)
            for kind in (Kind.GRID_ARRIVE, Kind.GRID_LEAVE):
                build.emit(ir.GridBarrier)
                with build.when(is_first):
                    self._log(build, Topic(barrier, kind))
        elif self.in_launch:
            build.add(barrier)
            with build.when(build.test("eq", thread_index(build), 0)):
                self._log(build, Topic(barrier, Kind.BLOCK_SYNC))
        else:
            self._log(build, Topic(barrier, Kind.GRID_ARRIVE))
            build.add(barrier)
            self._log(build, Topic(barrier, Kind.GRID_LEAVE))

    def _warp_sync(self, build: Builder, statement: ir.Statement) -> None:
        """Log a warp function once for its warp, in the lowest active lane."""
        active = build.define(ir.Vote, U32, TRUE)
        lane = build.apply("and", thread_index(build), number(ir.WARP_SIZE - 1))
        below = build.apply("sub", build.apply("shl", number(1), lane), 1)
        with build.when(build.test("eq", build.apply("and", build.cast(active, I64), below), 0)):
            self._log(build, Topic(statement, Kind.WARP_SYNC))

    def _origin(self, build: Builder, counter: Buffer, values: list[ir.Var]) -> ir.Value:
        """Return the latest of the values' origins on this counter."""
        origins = [self._origins[counter, value] for value in values if (counter, value) in self._origins]
        latest = origins[0] if origins else _NO_ORIGIN
        for origin in origins[1:]:
            latest = build.apply("maximum", latest, origin)
        return latest

    def _set_origin(self, build: Builder, counter: Buffer, variable: ir.Var, origin: ir.Value) -> None:
        self._origins[counter, variable] = build.copy(origin)

    def _counters_of(self, variable: ir.Var) -> Iterator[Buffer]:
        influencing = sources(self.dependence.of(variable))
        return (counter for counter in self.dependence.counters if counter in influencing)

    def _pass_origins(self, build: Builder, statement: ir.Statement) -> None:
        """Give the statement's results the origin of its operands."""
        for result in statement.results():
            for counter in self._counters_of(result):
                origin = self._origin(build, counter, statement.uses())
                carried = self._origins.get((counter, result))
                if isinstance(statement, ir.Assign) and isinstance(carried, ir.Var):
                    build.emit(ir.Assign, carried, origin)
                elif isinstance(statement, ir.Shuffle):
                    shuffled = build.define(ir.Shuffle, I64, build.copy(origin), statement.source)
                    self._set_origin(build, counter, result, shuffled)
                else:
                    self._set_origin(build, counter, result, origin)

    def _branch(self, build: Builder, statement: ir.If | ir.For) -> None:
        """Remember the origin of a condition, for later writes that have no origin of their own."""
        deciders = statement.uses()
        for counter in self.dependence.counters:
            if counter in sources(self.dependence.of(*deciders)):
                origin = self._origin(build, counter, deciders)
                build.assign_if(build.test("ge", origin, 0), self._branch_origins[counter], origin)
        self._pass_origins(build, statement)

    def _cell(self, build: Builder, view: ir.View, index: tuple[ir.Value, ...]) -> ir.Value:
        """Return where an element lies in its buffer, in which the blocks' copies of UB follow each other."""
        buffer = self.dependence.buffer(view)
        cell: ir.Value = number((min(view.allocation.addresses) - buffer.start) // view.dtype.itemsize)
        if buffer.is_on_chip:
            cell = plus_product(build, cell, block_index(build), number(buffer.bytes // view.dtype.itemsize))
        for part, stride in zip((view.offset, *index), (1, *view.strides), strict=False):
            cell = plus_product(build, cell, part, number(stride))
        return cell

    def _shadow(self, counter: Buffer, view: ir.View) -> ir.View | None:
        """Return the table with the origin of each element of a buffer; None if no origin is read from it.

        The table holds each origin plus 1, so that the zeros with which it starts mean "no origin".
        """
        buffer = self.dependence.buffer(view)
        if buffer not in self.dependence.readers or counter not in sources(self.dependence.of_buffer(buffer)):
            return None
        size = buffer.bytes // view.dtype.itemsize * (self.blocks if buffer.is_on_chip else 1)
        names = (self.dependence.counters.index(counter), list(self.dependence.readers).index(buffer))
        return self.tables.view(f"shadow {names}", size)

    def _read(self, build: Builder, topic: Topic, cell: ir.Value) -> dict[Buffer, ir.Value]:
        """Log a read, and return the origins of what it finds."""
        assert topic.view is not None
        if self.dependence.buffer(topic.view) in self.dependence.watched:
            self._log(build, topic, {"cell": cell})
        origins: dict[Buffer, ir.Value] = {}
        for counter in self.dependence.counters:
            shadow = self._shadow(counter, topic.view)
            if shadow:
                origins[counter] = build.apply("sub", build.load(shadow, cell), 1)
        return origins

    def _write(
        self, build: Builder, topic: Topic, cell: ir.Value, value: ir.Value, read: dict[Buffer, ir.Value]
    ) -> None:
        """Log a write with its origins. For a transfer, `read` has the origins of the copied element."""
        assert topic.view is not None
        if self.dependence.buffer(topic.view) not in self.dependence.watched:
            return
        statement = topic.statement
        columns = {"cell": cell, "value": bits_of(build, value)}
        used = statement.uses()
        influencing = sources(self.dependence.of_guards(statement) | self.dependence.of(*used))
        for position, counter in enumerate(self.dependence.counters):
            origin = build.apply("maximum", self._origin(build, counter, used), read.get(counter, _NO_ORIGIN))
            if counter in influencing:
                origin = build.select(build.test("lt", origin, 0), self._branch_origins[counter], origin)
            columns[f"origin {position}"] = origin
            shadow = self._shadow(counter, topic.view)
            if shadow:
                build.emit(ir.Store, shadow, (cell,), build.apply("add", origin, 1))
        self._log(build, topic, columns)

    def _access(self, build: Builder, access: ir.Load | ir.Store | ir.Atomic) -> None:
        buffer = self.dependence.buffer(access.view)
        cell = self._cell(build, access.view, access.index)
        if isinstance(access, ir.Store):
            build.add(access)
            self._write(build, Topic(access, Kind.WRITE, access.view), cell, access.value, {})
        elif isinstance(access, ir.Load):
            build.add(access)
            stored = self._read(build, Topic(access, Kind.READ, access.view), cell)
            for counter in self._counters_of(access.result):
                by_address = self._origin(build, counter, access.uses())
                origin = build.apply("maximum", by_address, stored.get(counter, _NO_ORIGIN))
                self._set_origin(build, counter, access.result, origin)
        elif buffer in self.dependence.counters:
            self._counted(build, access, cell)
        else:
            build.add(access)
            if buffer in self.dependence.watched:
                columns = {"cell": cell, "value": bits_of(build, access.inputs[-1])}
                self._log(build, Topic(access, Kind.ATOMIC, access.view), columns)

    def _counted(self, build: Builder, atomic: ir.Atomic, cell: ir.Value) -> None:
        """Emit and log an atomic on a counter. Its row becomes the origin of its result."""
        operands = {"value": bits_of(build, atomic.inputs[-1]), "compare": bits_of(build, atomic.inputs[0])}
        if atomic.op == "cas":
            found, entry = self._claim(build, atomic, cell)
        else:
            found, entry = self.atomic(build, atomic, atomic.inputs)
        columns = {
            "cell": cell,
            "old": bits_of(build, atomic.result),
            "found": bits_of(build, found),
            "entry": entry,
        }
        row = self._log(build, Topic(atomic, Kind.ATOMIC, atomic.view), columns | operands)
        self._set_origin(build, self.dependence.buffer(atomic.view), atomic.result, row)

    def _claim(self, build: Builder, atomic: ir.Atomic, cell: ir.Value) -> tuple[ir.Var, ir.Var]:
        """Add a compare-and-swap that, when claiming, loses to the cell's known owner."""
        counter = self.dependence.buffer(atomic.view)
        if counter.is_on_chip:
            return self.atomic(build, atomic, atomic.inputs)
        position = self.dependence.counters.index(counter)
        compare, value = atomic.inputs
        owners = self.tables.view(f"owners {position}", counter.bytes // value.dtype.itemsize)
        owner = build.load(owners, cell)
        claiming = build.load(self.tables.view("claiming", len(self.dependence.counters)), number(position))
        loses = build.test("ne", claiming, 0)
        for operand in atomic.inputs:
            loses = build.apply("and", loses, build.test("ne", owner, bits_of(build, operand)))
        found, entry = self.atomic(build, atomic, (compare, build.select(loses, compare, value)))
        build.assign_if(loses, atomic.result, value_of(build, owner, value.dtype))
        return found, entry

    def _window(self, build: Builder, statement: ir.Transfer | ir.Fill) -> None:
        """Log each element of a transfer or a fill, as an access by the block's scalar code."""
        views = (*statement.views_read(), *statement.views_written())
        if self.dependence.watched.isdisjoint(map(self.dependence.buffer, views)):
            return
        if isinstance(statement, ir.Fill):
            size = build.cast(statement.size, I64)
        else:
            size = plus_product(build, number(0), *statement.tile.valid)
        inner = Builder(build.at)
        rounds = inner.apply("ceildiv", size, number(_WINDOW_THREADS))
        with inner.loop(rounds) as count:
            element = plus_product(inner, thread_index(inner), count, number(_WINDOW_THREADS))
            with inner.when(inner.test("lt", element, size)):
                self._element(inner, statement, element)
        build.emit(ir.Launch, tuple(inner.statements), "log", _WINDOW_THREADS)

    def _element(self, build: Builder, statement: ir.Transfer | ir.Fill, element: ir.Value) -> None:
        if isinstance(statement, ir.Fill):
            filled = build.apply("add", self._cell(build, statement.view, ()), element)
            self._write(build, Topic(statement, Kind.WRITE, statement.view), filled, statement.value, {})
            return
        columns = build.cast(statement.tile.valid[1], I64)
        row = build.apply("floordiv", element, columns)
        column = build.apply("sub", element, build.apply("mul", row, columns))
        offset = plus_product(build, number(0), row, statement.strides[0])
        offset = plus_product(build, offset, column, statement.strides[1])
        flat = dataclasses.replace(statement.tensor, shape=(1,), strides=(1,))
        in_tensor = _Address(flat, (offset,))
        in_tile = _Address(statement.tile.view, (row, column))
        is_load = statement.direction is ir.Direction.LOAD
        source = in_tensor if is_load else in_tile
        target = in_tile if is_load else in_tensor
        read_cell = self._cell(build, source.view, source.indices)
        read = self._read(build, Topic(statement, Kind.READ, source.view), read_cell)
        cell = self._cell(build, target.view, target.indices)
        if statement.direction is not ir.Direction.ATOMIC_STORE:
            value = build.load(source.view, *source.indices)
            self._write(build, Topic(statement, Kind.WRITE, target.view), cell, value, read)
        elif self.dependence.buffer(target.view) in self.dependence.watched:
            self._log(build, Topic(statement, Kind.ATOMIC, target.view), {"cell": cell})
