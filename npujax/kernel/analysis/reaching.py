"""Reaching definitions for tiles: which statements wrote the elements that a later one reads.

Kernels reuse their tiles, so what a tile holds at one line says little about what it holds at another.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer, Layout
from npujax.memory.events import SyncKind

Writers = Mapping[ir.Statement, tuple[ir.Statement, ...]]

_ELEMENTWISE = ir.ReadRegion | ir.CreateMask | ir.Where | ir.WriteRegion | ir.Invalidate


def last_writers(analysis: Analysis) -> Writers:
    """Return, for each statement that reads a tile in an instruction, the last writer on each path to it.

    A reader is left out unless each of these writers provably wrote all that it reads, in the same loop
    iteration.
    """
    found: dict[ir.Statement, tuple[ir.Statement, ...]] = {}

    def visit(body: ir.Body, state: _State) -> _State:
        for statement in body:
            if isinstance(statement, ir.If):
                state.join(statement, *(visit(arm, state.copy()) for arm in statement.bodies()))
                continue
            if isinstance(statement, ir.For | ir.While):  # a later iteration sees what the body itself wrote
                state.forget(statement)
            for inner in statement.bodies():
                if isinstance(statement, ir.Instruction):  # it reads before it writes
                    found.update((reader, state.writers_for(reader)) for reader in ir.walk(inner))
                else:
                    visit(inner, state.copy())
            state.advance(statement)
        return state

    visit(analysis.module.body, _State(analysis.layout, has_partners=len(analysis.module.cores) > 1))
    return {reader: writers for reader, writers in found.items() if writers}


def _waits_for_other_cores(statement: ir.Statement) -> bool:
    is_flag = isinstance(statement, ir.Sync) and statement.kind is SyncKind.CROSS_CORE_WAIT
    return is_flag or isinstance(statement, ir.Barrier)


def _is_followed(instruction: ir.Instruction) -> bool:
    """Whether an instruction is a copy, elementwise op or reduction. No other tile op counts as a writer."""
    calls = {part.op for part in instruction.body if isinstance(part, ir.Call)}
    is_elementwise = all(isinstance(part, _ELEMENTWISE) for part in instruction.body)
    return is_elementwise or calls in ({"reduce"}, {"reinterpret"})


@dataclass(frozen=True, eq=False)
class _Expression:
    """The value number of an op on other numbers. A constant is its own number."""

    op: str
    operands: tuple[Hashable, ...]


class _Elements(NamedTuple):
    """A region, with the value numbers that its scalars had when it was accessed."""

    view: ir.View
    offset: Hashable
    valid: tuple[Hashable, ...]
    pitch: tuple[Hashable, ...] = ()  # that of a fractal layout

    def covers(self, other: _Elements) -> bool:
        """Whether each of the other's elements is surely one of these."""
        view = self.view
        if other.view.allocation is not view.allocation or other.view.dtype != view.dtype:
            return False
        if other.view.core != view.core:
            return False
        distance = _distance(self.offset, other.offset)
        if distance is None or distance < 0:
            return False
        if self.pitch or other.pitch:
            is_alike = distance == 0 and self.pitch == other.pitch and view.strides == other.view.strides
            return is_alike and all(map(_ends_by, (0, 0), other.valid, self.valid))
        if other.view.strides != view.strides or min(view.strides) != 1:
            is_whole = self.valid == view.shape and math.prod(view.shape) == _span(view)
            return is_whole and distance + _span(other.view) <= _span(view)
        line, within = divmod(distance, max(view.strides))
        starts = (line, within) if view.strides[1] == 1 else (within, line)
        return all(map(_ends_by, starts, other.valid, self.valid))


def _span(view: ir.View) -> int:
    """Return the number of elements from the first of a view to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))


def _distance(start: Hashable, end: Hashable) -> int | None:
    """Return `end - start`, if that is a known constant."""
    if start == end:
        return 0
    if isinstance(start, int) and isinstance(end, int):
        return end - start
    match end:
        case _Expression("add", (int(constant), other)) if other == start:
            return constant
    return None


def _ends_by(start: int, size: Hashable, limit: Hashable) -> bool:
    """Whether a range is provably empty or has `start + size <= limit`. It sees through min and max."""
    match size:
        case _ if size == limit:
            return start <= 0
        case int() if isinstance(limit, int):
            return start + size <= limit
        case _Expression("minnum", operands):
            return any(_ends_by(start, operand, limit) for operand in operands)
        case _Expression("maxnum", (operand, 0)):
            return _ends_by(start, operand, limit)
        case _Expression("sub", (operand, int(constant))) if constant >= 0:
            return _ends_by(start - constant, operand, limit)
    return False


@dataclass
class _State:
    """What holds at one point of a kernel. Scalars with one value number are equal."""

    layout: Layout
    has_partners: bool  # whether other cores of the block may write this core's tiles
    numbers: dict[ir.Var, Hashable] = field(default_factory=dict)
    # For each buffer, the last writer on each path to this point, with the elements that it wrote.
    writes: dict[Buffer, dict[ir.Statement, _Elements]] = field(default_factory=dict)
    expressions: dict[Hashable, _Expression] = field(default_factory=dict)

    def copy(self) -> _State:
        return _State(self.layout, self.has_partners, dict(self.numbers), dict(self.writes), self.expressions)

    def writers_for(self, reader: ir.Statement) -> tuple[ir.Statement, ...]:
        if isinstance(reader, ir.ReadRegion):
            read = self._elements(reader.region)
        elif isinstance(reader, ir.Transfer) and reader.direction is not ir.Direction.LOAD:
            read = self._elements(reader.tile)
        elif isinstance(reader, ir.Load):  # a gather may read any element
            read = _Elements(reader.view, self.number(reader.view.offset), reader.view.shape)
        else:
            return ()
        writes = self.writes.get(self.layout[read.view.allocation], {})
        return tuple(writes) if all(written.covers(read) for written in writes.values()) else ()

    def forget(self, statement: ir.Statement) -> None:
        for inner in ir.walk((statement,)):
            for variable in inner.results():
                self.numbers[variable] = object()
            for view in inner.views_written():
                self.writes.pop(self.layout[view.allocation], None)
            if self.has_partners and _waits_for_other_cores(inner):
                self.writes.clear()

    def advance(self, statement: ir.Statement) -> None:
        """Move on to the point after a statement."""
        number = self._result_number(statement)
        self.forget(statement)
        if number is not None:
            self.numbers[statement.results()[0]] = number
        if not isinstance(statement, ir.Instruction):
            return
        for part in statement.body:  # a write under a mask lies deeper, and leaves old elements
            if isinstance(part, ir.WriteRegion) and _is_followed(statement):
                self._write(part, part.region)
            elif isinstance(part, ir.Transfer) and part.direction is ir.Direction.LOAD:
                self._write(part, part.tile)

    def join(self, branch: ir.If, then: _State, otherwise: _State) -> None:
        """Move on to the point after a branch, from the states at the ends of its arms."""
        self.forget(branch)
        for variable in ir.assigned_in((branch,)):
            if then.number(variable) == otherwise.number(variable):
                self.numbers[variable] = then.number(variable)
        for buffer in then.writes.keys() & otherwise.writes.keys():
            self.writes[buffer] = then.writes[buffer] | otherwise.writes[buffer]

    def _write(self, writer: ir.Statement, region: ir.Region) -> None:
        self.writes[self.layout[region.view.allocation]] = {writer: self._elements(region)}

    def _elements(self, region: ir.Region) -> _Elements:
        offset, rows, columns, *pitch = map(self.number, region.operands())
        return _Elements(region.view, offset, (rows, columns), tuple(pitch))

    def number(self, value: ir.Value) -> Hashable:
        return value.value if isinstance(value, ir.Const) else self.numbers.get(value, value)

    def _result_number(self, statement: ir.Statement) -> Hashable | None:
        if isinstance(statement, ir.Let | ir.Assign):
            return self.number(statement.value)
        if not isinstance(statement, ir.Apply):
            return None
        operands = tuple(map(self.number, statement.inputs))
        if statement.op == "minnum" and operands[0] == operands[1]:
            return operands[0]
        key = (statement.op, statement.result.dtype, operands)
        return self.expressions.setdefault(key, _Expression(statement.op, operands))
