"""Finds which statement of a PyPTO Pro kernel wrote the tile that a later one reads.

Kernels reuse their tiles, so what a tile holds at one line says little about what it holds at another.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer

Writers = Mapping[tuple[ir.Statement, ir.View], ir.Statement]


def last_writers(analysis: Analysis) -> Writers:
    """Return, by reader and view, the statement that wrote all that is read. Unclear cases are left out."""
    found: dict[tuple[ir.Statement, ir.View], ir.Statement] = {}

    def visit(body: ir.Body, known: _Known) -> None:
        for statement in body:
            if isinstance(statement, ir.For | ir.While):  # a later turn sees what the body itself wrote
                known.forget(statement, analysis)
            for inner in statement.bodies():
                visit(inner, known.copy())
            for region in _regions_read(statement):
                extent, writer = known.writers.get(analysis.layout[region.view.allocation], (None, None))
                if writer and extent == known.extent(region):
                    found[statement, region.view] = writer
            known.learn(statement, analysis)

    visit(analysis.module.body, _Known())
    return found


@dataclass
class _Known:
    """What holds at one point of a kernel. Scalars with one token are equal, as in value numbering."""

    tokens: dict[ir.Var, Hashable] = field(default_factory=dict)
    writers: dict[Buffer, tuple[Hashable, ir.Statement]] = field(default_factory=dict)  # and their extents
    formulas: dict[Hashable, Hashable] = field(default_factory=dict)  # the token of each op on tokens

    def copy(self) -> _Known:
        return _Known(dict(self.tokens), dict(self.writers), self.formulas)

    def token(self, value: ir.Value) -> Hashable:
        return value.value if isinstance(value, ir.Const) else self.tokens.setdefault(value, object())

    def extent(self, region: ir.Region) -> Hashable:
        """Return a key that two regions share only if they are the same elements."""
        unplaced = dataclasses.replace(region.view, offset=ir.Const(0, region.view.offset.dtype))
        return unplaced, *map(self.token, (region.view.offset, *region.valid))

    def forget(self, statement: ir.Statement, analysis: Analysis) -> None:
        for inner in ir.walk((statement,)):
            for variable in inner.results():
                self.tokens.pop(variable, None)
            for view in inner.views_written():
                self.writers.pop(analysis.layout[view.allocation], None)

    def learn(self, statement: ir.Statement, analysis: Analysis) -> None:
        token = self._result_token(statement)
        self.forget(statement, analysis)
        if token is not None:
            self.tokens[statement.results()[0]] = token
        for region in _regions_filled(statement):
            self.writers[analysis.layout[region.view.allocation]] = (self.extent(region), statement)

    def _result_token(self, statement: ir.Statement) -> Hashable | None:
        if isinstance(statement, ir.Let | ir.Assign):
            return self.token(statement.value)
        if not isinstance(statement, ir.Apply):
            return None
        operands = tuple(map(self.token, statement.inputs))
        if statement.op == "minnum" and operands[0] == operands[1]:
            return operands[0]
        return self.formulas.setdefault((statement.op, statement.result.dtype, operands), object())


def _regions_read(statement: ir.Statement) -> list[ir.Region]:
    if isinstance(statement, ir.TileApply):
        return [operand for operand in statement.inputs if isinstance(operand, ir.Region)]
    if isinstance(statement, ir.Transfer) and statement.direction != "load":
        return [statement.tile]
    return []


def _regions_filled(statement: ir.Statement) -> tuple[ir.Region, ...]:
    """Return the regions in which the statement leaves no earlier value."""
    if isinstance(statement, ir.TileApply) and statement.rule in ("map", "reduce", "copy"):
        return statement.outs
    if isinstance(statement, ir.Transfer) and statement.direction == "load":
        return (statement.tile,)
    return ()
