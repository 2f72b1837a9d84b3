"""Rewrites a kernel so that the atomics on its counters take their old values from tables.

That lets the emulator run in its own order, and yet compute what another order of the atomics would give. The
tables are filled from a *guide*. Each lane reads its own entries one after another, through one cursor for
each atomic statement. A lane that has used up its entries gets what the real atomic gives.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from npujax.golden.atomics.dependence import Dependence
from npujax.golden.atomics.tables import Tables, block_index, number, plus_product, thread_index, value_of
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.builder import Builder


@dataclass(frozen=True, eq=False)
class Guide:
    """Old values to impose on events, as parallel arrays. Each lane's entries are in program order."""

    site: Array  # the number of the atomic statement, from `Analysis.numbers`
    lane: Array
    old: Array  # the bits of the old value
    final: Array  # the bits that the cell holds after the event's whole chain

    @classmethod
    def empty(cls) -> Guide:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, nothing)

    def followed_by(self, other: Guide) -> Guide:
        names = [field.name for field in dataclasses.fields(self)]
        return Guide(*(np.concatenate([getattr(self, name), getattr(other, name)]) for name in names))


def lanes_per_block(analysis: Analysis) -> int:
    """Return one more than the most threads of a launch: the last lane stands for the scalar code."""
    return 1 + max(each.threads for each in analysis.statements if isinstance(each, ir.Launch))


class GuidedKernel:
    """The rewrite, for a guide of at most `entries` entries. `build` gives the new kernel."""

    def __init__(self, dependence: Dependence, blocks: int, entries: int) -> None:
        self.dependence = dependence
        self.blocks = blocks
        self.entries = entries
        self.width = lanes_per_block(dependence.analysis)
        self.tables = Tables(dependence.analysis.module.at)
        self._guided = [atomic for counter in dependence.counters for atomic in dependence.atomics[counter]]
        self._cursors: dict[ir.Statement, tuple[ir.Var, ir.Var]] = {}
        self.lane: ir.Value = number(0)
        self.in_launch = False

    def build(self) -> Analysis:
        module = self.dependence.analysis.module
        build = Builder(module.at)
        self.lane = plus_product(build, number(self.width - 1), block_index(build), number(self.width))
        self.begin(build)
        body = (*build.statements, *self.body(module.body))
        parameters = (*module.parameters, *self.tables.parameters.values())
        return analyse(dataclasses.replace(module, body=body, parameters=parameters))

    def contents(self, guide: Guide) -> tuple[dict[str, Array], Array]:
        """Return the tables that hold a guide, and for each entry of the tables its position in the guide."""
        lanes = self.blocks * self.width
        order = np.lexsort((guide.lane, guide.site))
        tables = {"old": guide.old[order], "final": guide.final[order]}
        keys = (guide.site * lanes + guide.lane)[order]
        for atomic in self._guided:
            site = self.dependence.analysis.numbers[atomic]
            bounds = np.searchsorted(keys, site * lanes + np.arange(lanes + 1))
            tables[f"cursor {site}"] = bounds[:-1]
            tables[f"end {site}"] = bounds[1:]
        return tables, order

    def begin(self, build: Builder) -> None:
        """Emit statements at the start of each block and of each thread. This is a hook for subclasses."""

    def body(self, body: ir.Body) -> ir.Body:
        statements: list[ir.Statement] = []
        for statement in body:
            build = Builder(statement.at)
            self.statement(build, statement)
            statements += build.statements
        return tuple(statements)

    def statement(self, build: Builder, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Launch):
            self._launch(build, statement)
        elif isinstance(statement, ir.Atomic) and statement in self._cursors:
            self.atomic(build, statement, statement.inputs)
        elif isinstance(statement, ir.Instruction):  # its body is not scalar code, so it is not rewritten
            if not any(isinstance(part, ir.Dump) for part in statement.body):
                build.add(statement)
        elif not isinstance(statement, ir.Print):
            build.add(statement.map_bodies(self.body))

    def atomic(
        self, build: Builder, atomic: ir.Atomic, operands: tuple[ir.Value, ...]
    ) -> tuple[ir.Var, ir.Var]:
        """Emit the atomic with these operands, and then replace its result by the guide's old value.

        Return two variables: the value that the real atomic found, and the entry of the tables that was used,
        which is -1 if the lane had none left.
        """
        dtype = atomic.result.dtype
        cursor, end = self._cursors[atomic]
        found = ir.Var(dtype)
        build.add(dataclasses.replace(atomic, result=found, inputs=operands))
        build.emit(ir.Let, atomic.result, found)
        entry = build.copy(number(-1))
        with build.when(build.test("lt", cursor, end)):
            old = build.load(self.tables.view("old", self.entries), cursor)
            build.emit(ir.Assign, atomic.result, value_of(build, old, dtype))
            # Here the cell's final value depends on the order too, so it is imposed as well.
            if dtype.is_float or not self.dependence.commutes(self.dependence.buffer(atomic.view)):
                final = build.load(self.tables.view("final", self.entries), cursor)
                build.emit(ir.Store, atomic.view, atomic.index, value_of(build, final, dtype))
            build.emit(ir.Assign, entry, cursor)
            build.emit(ir.Assign, cursor, build.apply("add", cursor, 1))
        return found, entry

    def _launch(self, build: Builder, launch: ir.Launch) -> None:
        block_lane = self.lane
        inner = Builder(launch.at)
        self.lane = plus_product(inner, thread_index(inner), block_index(inner), number(self.width))
        self.in_launch = True
        self.begin(inner)
        atomics = [statement for statement in ir.walk(launch.body) if statement in self._guided]
        for atomic in atomics:
            cursor = inner.copy(inner.load(self._lane_table("cursor", atomic), self.lane))
            self._cursors[atomic] = cursor, inner.load(self._lane_table("end", atomic), self.lane)
        inner.add(*self.body(launch.body))
        for atomic in atomics:  # a loop may start the launch again
            cursor, _ = self._cursors[atomic]
            inner.emit(ir.Store, self._lane_table("cursor", atomic), (self.lane,), cursor)
        build.add(dataclasses.replace(launch, body=tuple(inner.statements)))
        self.lane = block_lane
        self.in_launch = False

    def _lane_table(self, name: str, atomic: ir.Statement) -> ir.View:
        site = self.dependence.analysis.numbers[atomic]
        return self.tables.view(f"{name} {site}", self.blocks * self.width)
