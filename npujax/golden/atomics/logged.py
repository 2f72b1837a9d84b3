"""Rewrites a guided kernel so that it logs its barriers, and its accesses to the watched buffers.

Beside each value that depends on a counter travels its *origin*: the row of the log that holds the atomic
from which it comes, or -1.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from enum import IntEnum

from npujax.golden.atomics.dependence import Dependence, sources
from npujax.golden.atomics.guided import GuidedKernel
from npujax.golden.atomics.tables import Code, number
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BOOL, I64, U32

_NO_ORIGIN = number(-1)
_WINDOW_THREADS = 256  # these share the work of logging a transfer


class Kind(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2
    WARP_SYNC = 3
    BLOCK_SYNC = 4
    GRID_ARRIVE = 5
    GRID_LEAVE = 6


@dataclasses.dataclass(frozen=True)
class Topic:
    """What the rows with one tag are about."""

    statement: ir.Statement
    kind: Kind
    view: ir.View | None = None


class LoggedKernel(GuidedKernel):
    """Tables steer it too.

    "limit" is the number of rows at which it stops. With "lenient" set, it ignores the checks that depend on
    old values. For each counter that has "claiming" set, "owners" has the value that will hold each cell.
    """

    def __init__(self, dependence: Dependence, blocks: int, rows: int) -> None:
        super().__init__(dependence, blocks, rows)
        self.topics: list[Topic] = []
        self._origins: dict[tuple[Buffer, ir.Value], ir.Value] = {}
        self._branch_origins: dict[Buffer, ir.Var] = {}  # of the last condition that depended on each counter

    def begin(self, code: Code) -> None:
        outer = self._branch_origins
        self._branch_origins = {c: code.copy(outer.get(c, _NO_ORIGIN)) for c in self.dependence.counters}

    def statement(self, code: Code, statement: ir.Statement) -> None:
        match statement:
            case ir.Require() if self.dependence.of(statement.condition):
                code.add(
                    dataclasses.replace(statement, condition=self._or_lenient(code, statement.condition))
                )
            case ir.Launch():
                outer = self._branch_origins
                self._log(code, Topic(statement, Kind.BLOCK_SYNC))
                super().statement(code, statement)
                self._log(code, Topic(statement, Kind.BLOCK_SYNC))
                self._branch_origins = outer
            case ir.Barrier():
                self._barrier(code, statement)
            case ir.Load() | ir.Store() | ir.Atomic():
                self._access(code, statement)
            case ir.Transfer() | ir.Fill():
                self._window(code, statement)
                code.add(statement)
            case ir.If() | ir.For():
                self._branch(code, statement)
                super().statement(code, statement)
            case _:
                super().statement(code, statement)
                self._compute(code, statement)
        if isinstance(statement, ir.Vote | ir.WarpReduce):
            self._warp_sync(code, statement)

    def _or_lenient(self, code: Code, condition: ir.Value) -> ir.Value:
        lenient = code.load(self.tables.view("lenient", 1), [number(0)])
        result = code.copy(condition)
        code.assign_if(code.test("ne", lenient, number(0)), result, ir.Const(True, BOOL))
        return result

    def _log(self, code: Code, topic: Topic, columns: dict[str, ir.Value] | None = None) -> ir.Value:
        """Add a row to the log, and return its number. Rows that do not fit are only counted."""
        row = ir.Var(I64)
        code.add(ir.Atomic(code.at, row, "add", self.tables.view("rows", 1), (number(0),), (number(1),)))
        limit = code.load(self.tables.view("limit", 1), [number(0)])
        code.add(ir.Require(code.at, code.test("lt", row, limit), "limit", "the log of atomics is too long"))
        self.topics.append(topic)
        columns = {"tag": number(len(self.topics) - 1), "lane": self.lane, **(columns or {})}
        with code.when(code.test("lt", row, number(self.entries))):
            for name, value in columns.items():
                code.store(self.tables.view(f"log {name}", self.entries), row, value)
        return row

    def _barrier(self, code: Code, barrier: ir.Barrier) -> None:
        if self.in_launch:
            code.add(barrier)
            with code.when(code.test("eq", code.position("thread"), number(0))):
                self._log(code, Topic(barrier, Kind.BLOCK_SYNC))
        else:
            self._log(code, Topic(barrier, Kind.GRID_ARRIVE))
            code.add(barrier)
            self._log(code, Topic(barrier, Kind.GRID_LEAVE))

    def _warp_sync(self, code: Code, statement: ir.Statement) -> None:
        """The lowest active lane logs it for its warp."""
        active = ir.Var(U32)
        code.add(ir.Vote(code.at, active, ir.Const(True, BOOL)))
        lane = code.apply("and", code.position("thread"), number(ir.WARP_SIZE - 1))
        below = code.apply("sub", code.apply("shl", number(1), lane), number(1))
        with code.when(code.test("eq", code.apply("and", code.cast(active, I64), below), number(0))):
            self._log(code, Topic(statement, Kind.WARP_SYNC))

    def _origin(self, code: Code, counter: Buffer, values: list[ir.Var]) -> ir.Value:
        """Return the latest of the origins of some values."""
        origins = [self._origins[counter, value] for value in values if (counter, value) in self._origins]
        latest = origins[0] if origins else _NO_ORIGIN
        for origin in origins[1:]:
            latest = code.apply("maximum", latest, origin)
        return latest

    def _set_origin(self, code: Code, counter: Buffer, variable: ir.Var, origin: ir.Value) -> None:
        self._origins[counter, variable] = code.copy(origin)

    def _counters_of(self, variable: ir.Var) -> Iterator[Buffer]:
        influencing = sources(self.dependence.of(variable))
        return (counter for counter in self.dependence.counters if counter in influencing)

    def _compute(self, code: Code, statement: ir.Statement) -> None:
        for result in statement.results():
            for counter in self._counters_of(result):
                origin = self._origin(code, counter, statement.uses())
                held = self._origins.get((counter, result))
                if isinstance(statement, ir.Assign) and isinstance(held, ir.Var):
                    code.add(ir.Assign(code.at, held, origin))
                elif isinstance(statement, ir.Shuffle):
                    shuffled = ir.Var(I64)
                    code.add(ir.Shuffle(code.at, shuffled, code.copy(origin), statement.source))
                    self._set_origin(code, counter, result, shuffled)
                else:
                    self._set_origin(code, counter, result, origin)

    def _branch(self, code: Code, statement: ir.If | ir.For) -> None:
        deciders = statement.uses()
        for counter in self.dependence.counters:
            if counter in sources(self.dependence.of(*deciders)):
                origin = self._origin(code, counter, deciders)
                code.assign_if(code.test("ge", origin, number(0)), self._branch_origins[counter], origin)
        self._compute(code, statement)

    def _cell(self, code: Code, view: ir.View, index: tuple[ir.Value, ...]) -> ir.Value:
        """Return where an element lies in its buffer, in which the blocks' copies of UB follow each other."""
        buffer = self.dependence.buffer(view)
        cell: ir.Value = number((min(view.allocation.addresses) - buffer.start) // view.dtype.itemsize)
        if buffer.per_block:
            cell = code.plus_product(
                cell, code.position("block"), number(buffer.bytes // view.dtype.itemsize)
            )
        for part, stride in zip((view.offset, *index), (1, *view.strides), strict=False):
            cell = code.plus_product(cell, part, number(stride))
        return cell

    def _shadow(self, counter: Buffer, view: ir.View) -> ir.View | None:
        """Return the table that holds one more than the origin of each element, if any is read back."""
        buffer = self.dependence.buffer(view)
        if buffer not in self.dependence.readers or counter not in sources(self.dependence.of_buffer(buffer)):
            return None
        size = buffer.bytes // view.dtype.itemsize * (self.blocks if buffer.per_block else 1)
        names = (self.dependence.counters.index(counter), list(self.dependence.readers).index(buffer))
        return self.tables.view(f"shadow {names}", size)

    def _read(self, code: Code, topic: Topic, cell: ir.Value) -> dict[Buffer, ir.Value]:
        """Log a read, and return the origins of what it finds."""
        assert topic.view is not None
        if self.dependence.buffer(topic.view) in self.dependence.watched:
            self._log(code, topic, {"cell": cell})
        origins: dict[Buffer, ir.Value] = {}
        for counter in self.dependence.counters:
            shadow = self._shadow(counter, topic.view)
            if shadow:
                origins[counter] = code.apply("sub", code.load(shadow, [cell]), number(1))
        return origins

    def _write(
        self, code: Code, topic: Topic, cell: ir.Value, value: ir.Value, read: dict[Buffer, ir.Value]
    ) -> None:
        assert topic.view is not None
        if self.dependence.buffer(topic.view) not in self.dependence.watched:
            return
        statement = topic.statement
        columns = {"cell": cell, "value": code.bits_of(value)}
        used = statement.uses()
        is_branched = sources(self.dependence.of_guards(statement) | self.dependence.of(*used))
        for position, counter in enumerate(self.dependence.counters):
            origin = code.apply("maximum", self._origin(code, counter, used), read.get(counter, _NO_ORIGIN))
            if counter in is_branched:
                origin = code.copy(origin)
                code.assign_if(code.test("lt", origin, number(0)), origin, self._branch_origins[counter])
            columns[f"origin {position}"] = origin
            shadow = self._shadow(counter, topic.view)
            if shadow:
                code.store(shadow, cell, code.apply("add", origin, number(1)))
        self._log(code, topic, columns)

    def _access(self, code: Code, access: ir.Load | ir.Store | ir.Atomic) -> None:
        buffer = self.dependence.buffer(access.view)
        cell = self._cell(code, access.view, access.index)
        if isinstance(access, ir.Store):
            code.add(access)
            self._write(code, Topic(access, Kind.WRITE, access.view), cell, access.value, {})
        elif isinstance(access, ir.Load):
            code.add(access)
            held = self._read(code, Topic(access, Kind.READ, access.view), cell)
            for counter in self._counters_of(access.result):
                by_address = self._origin(code, counter, access.uses())
                origin = code.apply("maximum", by_address, held.get(counter, _NO_ORIGIN))
                self._set_origin(code, counter, access.result, origin)
        elif buffer in self.dependence.counters:
            self._counted(code, access, cell)
        else:
            code.add(access)
            if buffer in self.dependence.watched:
                columns = {"cell": cell, "value": code.bits_of(access.inputs[-1])}
                self._log(code, Topic(access, Kind.ATOMIC, access.view), columns)

    def _counted(self, code: Code, atomic: ir.Atomic, cell: ir.Value) -> None:
        operands = {"value": code.bits_of(atomic.inputs[-1]), "compare": code.bits_of(atomic.inputs[0])}
        if atomic.op == "cas":
            found, entry = self._claim(code, atomic, cell)
        else:
            found, entry = self.atomic(code, atomic, atomic.inputs)
        columns = {
            "cell": cell,
            "old": code.bits_of(atomic.result),
            "found": code.bits_of(found),
            "entry": entry,
        }
        row = self._log(code, Topic(atomic, Kind.ATOMIC, atomic.view), columns | operands)
        self._set_origin(code, self.dependence.buffer(atomic.view), atomic.result, row)

    def _claim(self, code: Code, atomic: ir.Atomic, cell: ir.Value) -> tuple[ir.Var, ir.Var]:
        """Add a compare-and-swap that, when claiming, loses to the cell's known owner."""
        counter = self.dependence.buffer(atomic.view)
        if counter.per_block:
            return self.atomic(code, atomic, atomic.inputs)
        position = self.dependence.counters.index(counter)
        compare, value = atomic.inputs
        owners = self.tables.view(f"owners {position}", counter.bytes // value.dtype.itemsize)
        owner = code.load(owners, [cell])
        claiming = code.load(self.tables.view("claiming", len(self.dependence.counters)), [number(position)])
        loses = code.test("ne", claiming, number(0))
        for operand in atomic.inputs:
            loses = code.apply("and", loses, code.test("ne", owner, code.bits_of(operand)))
        offered = code.copy(value)
        code.assign_if(loses, offered, compare)
        found, entry = self.atomic(code, atomic, (compare, offered))
        code.assign_if(loses, atomic.result, code.value_of(owner, value.dtype))
        return found, entry

    def _window(self, code: Code, statement: ir.Transfer | ir.Fill) -> None:
        """Log each element of a transfer or a fill, as an access by the block's scalar code."""
        views = (*statement.views_read(), *statement.views_written())
        if self.dependence.watched.isdisjoint(map(self.dependence.buffer, views)):
            return
        if isinstance(statement, ir.Fill):
            size = code.cast(statement.size, I64)
        else:
            size = code.plus_product(number(0), *statement.tile.valid)
        inner = Code(code.at)
        rounds = inner.apply("ceildiv", size, number(_WINDOW_THREADS))
        with inner.loop(rounds) as count:
            element = inner.plus_product(inner.position("thread"), count, number(_WINDOW_THREADS))
            with inner.when(inner.test("lt", element, size)):
                self._element(inner, statement, element)
        code.add(ir.Launch(code.at, tuple(inner.statements), "log", _WINDOW_THREADS))

    def _element(self, code: Code, statement: ir.Transfer | ir.Fill, element: ir.Value) -> None:
        if isinstance(statement, ir.Fill):
            filled = code.apply("add", self._cell(code, statement.view, ()), element)
            self._write(code, Topic(statement, Kind.WRITE, statement.view), filled, statement.value, {})
            return
        columns = code.cast(statement.tile.valid[1], I64)
        row = code.apply("floordiv", element, columns)
        column = code.apply("sub", element, code.apply("mul", row, columns))
        offset = code.plus_product(number(0), row, statement.strides[0])
        offset = code.plus_product(offset, column, statement.strides[1])
        flat = dataclasses.replace(statement.tensor, shape=(1,), strides=(1,))
        ends: list[tuple[ir.View, tuple[ir.Value, ...]]] = [
            (statement.tile.view, (row, column)),
            (flat, (offset,)),
        ]
        source, target = ends[::-1] if statement.direction == "load" else ends
        read = self._read(code, Topic(statement, Kind.READ, source[0]), self._cell(code, *source))
        cell = self._cell(code, *target)
        if statement.direction != "atomic_store":
            self._write(code, Topic(statement, Kind.WRITE, target[0]), cell, code.load(*source), read)
        elif self.dependence.buffer(target[0]) in self.dependence.watched:
            self._log(code, Topic(statement, Kind.ATOMIC, target[0]), {"cell": cell})
