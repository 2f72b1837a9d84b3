"""Reaching definitions for tiles: which statement wrote the tile that a later one reads.

Kernels reuse their tiles, so what a tile holds at one line says little about what it holds at another.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, tile_ops
from npujax.kernel.analysis.buffers import Buffer, Layout

Writers = Mapping[tuple[ir.Statement, ir.View], ir.Statement]

_OF_ELEMENTWISE_OP = ir.ReadRegion | ir.CreateMask | ir.Where | ir.WriteRegion | ir.Invalidate


def last_writers(analysis: Analysis) -> Writers:
    """Return, by reader and view, the statement that wrote all that is read. Unclear cases are left out."""
    found: dict[tuple[ir.Statement, ir.View], ir.Statement] = {}

    def visit(body: ir.Body, state: _State) -> None:
        for statement in body:
            if isinstance(statement, ir.For | ir.While):  # a later iteration sees what the body itself wrote
                state.forget(statement)
            if isinstance(statement, ir.Instruction):  # it reads before it writes
                for reader in ir.walk(statement.body):
                    for view in reader.views_read():
                        writer = state.writer_for(reader, view)
                        if writer:
                            found[reader, view] = writer
            else:
                for inner in statement.bodies():
                    visit(inner, state.copy())
            state.advance(statement)

    visit(analysis.module.body, _State(analysis.layout))
    return found


class _Elements(NamedTuple):
    """A region, with value numbers for its scalars. Two are equal only if they are the same elements."""

    view: ir.View  # with no offset
    offset: Hashable
    valid: tuple[Hashable, ...]

    def flat(self) -> _Elements:
        """Return a whole tile as one row."""
        if self.valid != self.view.shape:
            return self
        size = math.prod(self.view.shape)
        row = dataclasses.replace(self.view, shape=(1, size), strides=(size, 1))
        return _Elements(row, self.offset, row.shape)


@dataclass
class _State:
    """What holds at one point of a kernel. Scalars with one value number are equal."""

    layout: Layout
    numbers: dict[ir.Var, Hashable] = field(default_factory=dict)
    writes: dict[Buffer, tuple[_Elements, ir.Statement]] = field(default_factory=dict)
    expressions: dict[Hashable, Hashable] = field(default_factory=dict)  # the number of each op on numbers

    def copy(self) -> _State:
        return _State(self.layout, dict(self.numbers), dict(self.writes), self.expressions)

    def writer_for(self, reader: ir.Statement, view: ir.View) -> ir.Statement | None:
        if self.layout[view.allocation] not in self.writes:
            return None
        written, writer = self.writes[self.layout[view.allocation]]
        if isinstance(reader, ir.ReadRegion):
            is_same = written == self._elements(reader.region)
        elif isinstance(reader, ir.Transfer):
            is_same = written == self._elements(reader.tile)
        else:  # such as a gather, which may read any element
            is_same = written.flat() == self._part_of(view, view.shape).flat()
        return writer if is_same else None

    def forget(self, statement: ir.Statement) -> None:
        for inner in ir.walk((statement,)):
            for variable in inner.results():
                self.numbers.pop(variable, None)
            for view in inner.views_written():
                self.writes.pop(self.layout[view.allocation], None)

    def advance(self, statement: ir.Statement) -> None:
        """Move on to the point after a statement."""
        number = self._result_number(statement)
        self.forget(statement)
        if number is not None:
            self.numbers[statement.results()[0]] = number
        for writer, region in _overwritten(statement).items():
            self.writes[self.layout[region.view.allocation]] = (self._elements(region), writer)

    def _elements(self, region: ir.Region) -> _Elements:
        return self._part_of(region.view, tuple(map(self._number, region.valid)))

    def _part_of(self, view: ir.View, valid: tuple[Hashable, ...]) -> _Elements:
        unplaced = dataclasses.replace(view, offset=ir.Const(0, view.offset.dtype))
        return _Elements(unplaced, self._number(view.offset), valid)

    def _number(self, value: ir.Value) -> Hashable:
        return value.value if isinstance(value, ir.Const) else self.numbers.setdefault(value, object())

    def _result_number(self, statement: ir.Statement) -> Hashable | None:
        if isinstance(statement, ir.Let | ir.Assign):
            return self._number(statement.value)
        if not isinstance(statement, ir.Apply):
            return None
        operands = tuple(map(self._number, statement.inputs))
        if statement.op == "minnum" and operands[0] == operands[1]:
            return operands[0]
        return self.expressions.setdefault((statement.op, statement.result.dtype, operands), object())


def _overwritten(statement: ir.Statement) -> dict[ir.Statement, ir.Region]:
    """Return, by writer, the regions that a load, a copy, an elementwise op or a reduction fills."""
    found: dict[ir.Statement, ir.Region] = {}
    if not isinstance(statement, ir.Instruction):
        return found
    calls = {part.op for part in tile_ops.parts(statement) if isinstance(part, ir.Call)}
    is_elementwise = all(isinstance(part, _OF_ELEMENTWISE_OP) for part in statement.body)
    for part in statement.body:
        if isinstance(part, ir.Transfer) and part.direction is ir.Direction.LOAD:
            found[part] = part.tile
        elif isinstance(part, ir.WriteRegion) and (is_elementwise or calls in ({"reduce"}, {"reinterpret"})):
            found[part] = part.region
    return found
