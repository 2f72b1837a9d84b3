"""Works out, without running a kernel, what can depend on the order in which its atomics land.

A *counter* is a buffer on which that order matters: an old value is used, or the updates do not commute. This
is a taint analysis. An *influence* is a counter and the role that it plays in a value. For example:

    slot = atomic_add(n[0], 1)  # slot has {(n, LINEAR)}
    if slot < capacity:         # the condition has {(n, OTHER)}
        out[slot] = v           # out has {(n, PLACE), (n, GUARD)}

No influences means the same in every order. The proofs of `NoOrder` rely on that, so none may be missed.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, tile_ops
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.controls import Controls, with_clauses
from npujax.ops.dtypes import I32, I64, U32, U64


class Role(Enum):
    """How something depends on the order at a counter."""

    LINEAR = auto()  # it is `a * old + b` for one old value, where a and b do not depend on that order
    OTHER = auto()  # it is computed from old values in any other way
    PLACE = auto()  # it was stored at an address that depends on old values
    GUARD = auto()  # it was set in a branch or a loop that depends on old values
    FINAL = auto()  # it is the counter itself, after updates that do not commute


Influences = frozenset[tuple[Buffer, Role]]

_NONE: Influences = frozenset()
_LINEAR_OPS = ("add", "sub", "neg", "mul", "shl")
_WIDE = (I32, U32, I64, U64)


def order_dependent(analysis: Analysis) -> list[bool]:
    """Return, for each of `analysis.outputs`, whether its contents can depend on the order of atomics."""
    dependence = dependence_of(analysis)
    return [bool(dependence.of_buffer(buffer)) for buffer in output_buffers(analysis)]


def output_buffers(analysis: Analysis) -> list[Buffer]:
    return [
        analysis.layout[output.holds]
        for output in analysis.outputs
        if isinstance(output.holds, ir.Allocation)
    ]


@functools.lru_cache(maxsize=64)
def dependence_of(analysis: Analysis) -> Dependence:
    return Dependence(analysis)


def roles(influences: Influences, counter: Buffer) -> set[Role]:
    return {role for source, role in influences if source is counter}


def sources(influences: Influences) -> set[Buffer]:
    """Return the counters that the influences come from."""
    return {source for source, _ in influences}


def _as_role(influences: Influences, role: Role) -> Influences:
    return frozenset((source, role) for source, _ in influences)


def _nonlinear(influences: Influences) -> Influences:
    return frozenset((source, Role.OTHER if role is Role.LINEAR else role) for source, role in influences)


class Dependence:
    """The influences on each variable and buffer. They may be too many, but never too few."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.steps = list(tile_ops.steps(analysis.module.body))
        self.atomics: dict[Buffer, list[ir.Atomic]] = defaultdict(list)
        self.writers: dict[Buffer, list[ir.Statement]] = defaultdict(list)
        self.readers: dict[Buffer, list[ir.Statement]] = defaultdict(list)  # atomics are not listed here
        # Each statement has one *clause* for each branch, loop or jump that can skip it. A clause is the
        # tuple of variables that decide that branch, loop or jump.
        self.clauses = dict(with_clauses(analysis.module.body))
        self._influences: dict[ir.Var | Buffer, Influences] = {}
        self._collect_accesses()
        unordered = [buffer for buffer in self.atomics if not self.commutes(buffer)]
        self._influences |= {buffer: frozenset({(buffer, Role.FINAL)}) for buffer in unordered}
        counters = [
            buffer
            for buffer, atomics in self.atomics.items()
            if buffer in unordered or any(atomic.result in analysis.used for atomic in atomics)
        ]
        # Counters in GM come first: a block's base ticket must be known before its threads' tickets from a
        # counter in UB can be.
        self.counters = sorted(counters, key=lambda buffer: buffer.is_on_chip)
        if counters:
            self._spread()

    def buffer(self, view: ir.View) -> Buffer:
        return self.analysis.layout[view.allocation]

    def of(self, *values: ir.Value) -> Influences:
        """Return the influences on these values. They are empty, and so false, if the order affects none."""
        return _NONE.union(*(self._influences.get(v, _NONE) for v in values if isinstance(v, ir.Var)))

    def of_buffer(self, buffer: Buffer) -> Influences:
        return self._influences.get(buffer, _NONE)

    def of_address(self, access: ir.Load | ir.Store | ir.Atomic) -> Influences:
        return self._of_sum((access.view.offset, *access.index))

    def of_guards(self, statement: ir.Statement) -> Influences:
        """Return the influences on whether, and how often, a lane runs the statement."""
        return _as_role(self.of(*itertools.chain(*self.clauses[statement])), Role.GUARD)

    def has_fixed_updates(self, counter: Buffer) -> bool:
        """Whether every order has the same atomics on the counter, with the same operands."""
        return not any(self.of(*each.uses()) or self.of_guards(each) for each in self.atomics[counter])

    def is_steady(self, counter: Buffer) -> bool:
        """Whether every order has the same atomics on the counter, and the same other writes to it."""
        return self.of_buffer(counter) <= {(counter, Role.FINAL)}

    def is_copy(self, value: ir.Value) -> bool:
        """Whether a value is a constant or an element of an input, so that no rounding can change it."""
        if isinstance(value, ir.Const):
            return True
        for definition in self.analysis.statements:
            if value not in definition.results():
                continue
            is_input = isinstance(definition, ir.Load) and self.buffer(definition.view) not in self.writers
            if not is_input and not (isinstance(definition, ir.Let) and self.is_copy(definition.value)):
                return False
        return True

    def of_write(self, statement: ir.Statement) -> tuple[Influences, Influences]:
        """Return the influences on the address, and on the value, of a plain write."""
        if isinstance(statement, ir.Store):
            return self.of_address(statement), self.of(statement.value)
        return _nonlinear(self.of(*tile_ops.uses(statement))), self._of_reads(statement)

    def commutes(self, buffer: Buffer) -> bool:
        """Whether the atomics on a buffer leave the same contents in any order, apart from rounding."""
        pairs = itertools.combinations_with_replacement(self.atomics[buffer], 2)
        return all(_commute(first, second) for first, second in pairs)

    @functools.cached_property
    def watched(self) -> frozenset[Buffer]:
        """The buffers whose accesses are logged.

        Those are the counters, the buffers in which the order may change what is written or read, and the
        buffers that lanes poll.
        """
        found = {buffer for buffer in self.writers if self.of_buffer(buffer)}
        for buffer, readers in self.readers.items():
            if buffer in self.writers and any(
                self.of(*tile_ops.uses(reader)) or self.of_guards(reader) or self._of_waiting(buffer)
                for reader in readers
            ):
                found.add(buffer)
        for watch in self.analysis.watches.values():
            if watch.polls:
                found |= watch.buffers
        return frozenset((*found, *self.counters))

    def _collect_accesses(self) -> None:
        for statement in self.steps:
            for view in tile_ops.views_written(statement):
                self.writers[self.buffer(view)].append(statement)
            if isinstance(statement, ir.Atomic):
                self.atomics[self.buffer(statement.view)].append(statement)
            elif not isinstance(statement, ir.Dump):
                for view in tile_ops.views_read(statement):
                    self.readers[self.buffer(view)].append(statement)

    def _spread(self) -> None:
        """Propagate the influences through all statements, to a fixed point."""
        before = None
        while before != self._influences:
            before = dict(self._influences)
            for statement in self.steps:
                self._follow(statement)

    def _add(self, targets: Iterable[ir.Var | Buffer], influences: Influences) -> None:
        for target in targets:
            self._influences[target] = self._influences.get(target, _NONE) | influences

    def _follow(self, statement: ir.Statement) -> None:
        results = statement.results()
        written = [self.buffer(view) for view in tile_ops.views_written(statement)]
        used = self.of(*tile_ops.uses(statement))
        read = self._of_reads(statement)
        guards = self.of_guards(statement)
        match statement:
            case ir.Let():
                self._add(results, used)
            case ir.Assign():
                deciders = itertools.chain(*self.clauses_since_definition(statement))
                self._add(results, used | _as_role(self.of(*deciders), Role.GUARD))
            case ir.Cast() if statement.value.dtype in _WIDE and statement.result.dtype in _WIDE:
                self._add(results, used)
            case ir.Apply() if self._is_linear(statement):
                self._add(results, self._of_sum(statement.inputs))
            case ir.Shuffle():
                self._add(results, self.of(statement.value) | _nonlinear(self.of(statement.source)))
            case ir.Vote() | ir.WarpReduce():
                self._add(results, _nonlinear(used) | guards)
            case ir.Load():
                self._add(results, read | self._of_race(statement) | _nonlinear(used))
            case ir.Store():
                place = _as_role(self.of_address(statement), Role.PLACE)
                self._add(written, self.of(statement.value) | place | guards)
            case ir.Atomic():
                self._add(written, _nonlinear(used) | guards)
                if written[0] in self.counters:
                    self._add(results, frozenset({(written[0], Role.LINEAR)}))
            case ir.Transfer(direction=ir.Direction.LOAD | ir.Direction.STORE):
                self._add(written, read | _as_role(used, Role.PLACE) | guards)
            case _:  # to miss no influence, let all outputs depend in any way on all inputs
                self._add(results, _nonlinear(used | read))
                self._add(written, _nonlinear(used | read) | guards)

    def _is_linear(self, statement: ir.Apply) -> bool:
        shifts_by_order = statement.op == "shl" and self.of(statement.inputs[1])
        return statement.op in _LINEAR_OPS and not shifts_by_order

    def _of_sum(self, terms: Iterable[ir.Value]) -> Influences:
        """Return the influences on a sum. Two old values of one counter make it linear in neither."""
        total = _NONE
        for term in map(self.of, terms):
            total |= term | {(source, Role.OTHER) for source in sources(total) & sources(term)}
        return total

    def _of_reads(self, step: ir.Statement) -> Influences:
        total = _NONE
        for view in tile_ops.views_read(step):
            buffer = self.buffer(view)
            influences = self.of_buffer(buffer) | self._of_waiting(buffer)
            total |= influences if view.dtype == buffer.cell else _nonlinear(influences)
        return total

    def _of_race(self, load: ir.Load) -> Influences:
        """Return the influence on a plain read of a counter, if no barrier separates it from an atomic."""
        buffer = self.buffer(load.view)
        if buffer not in self.counters:
            return _NONE
        for atomic in self.atomics[buffer]:
            first, last = sorted(self.analysis.numbers[each] for each in (load, atomic))
            between = self.analysis.statements[first:last]
            launches = (each for each in self.analysis.statements if isinstance(each, ir.Launch))
            is_together = any({load, atomic} <= set(ir.walk(launch.body)) for launch in launches)
            if is_together and not any(isinstance(each, ir.Barrier) for each in between):
                return frozenset({(buffer, Role.OTHER)})
        return _NONE

    def _of_waiting(self, buffer: Buffer) -> Influences:
        """Return the influences on a read that may follow a polling loop.

        What a thread reads under a lock, say, depends on which threads held the lock before it.
        """
        if buffer not in self.writers:
            return _NONE
        polling = (loop for loop, watch in self.analysis.watches.items() if watch.polls)
        return _as_role(_NONE.union(*(self.of_guards(loop.body[0]) for loop in polling)), Role.OTHER)

    def clauses_since_definition(self, assign: ir.Assign) -> list[Controls]:
        """Return the clauses that can skip an assignment, but not the definition of its variable."""
        around = self.clauses[self.definitions[assign.result]]
        return [clause for clause in self.clauses[assign] if clause not in around]

    @functools.cached_property
    def definitions(self) -> dict[ir.Var, ir.Statement]:
        return {v: statement for statement in reversed(self.analysis.statements) for v in statement.results()}


def _commute(first: ir.Atomic, second: ir.Atomic) -> bool:
    """Whether two atomics on one buffer leave the same value in either order, apart from rounding."""
    if first.view.dtype != second.view.dtype:
        return False
    if {first.op, second.op} <= {"add", "sub"}:
        return True
    if first.op == second.op:
        are_constant = all(isinstance(operand, ir.Const) for operand in first.inputs)
        if first.op in ("max", "min", "and", "or", "xor") or (are_constant and first.inputs == second.inputs):
            return True
    indices = zip(first.index, second.index, strict=False)
    differ = any(
        isinstance(a, ir.Const) and isinstance(b, ir.Const) and a.value != b.value for a, b in indices
    )
    is_plain_view = first.view.strides == ir.row_major(first.view.shape)
    return differ and first.view == second.view and is_plain_view and isinstance(first.view.offset, ir.Const)
