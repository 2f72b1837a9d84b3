"""Rewrites a kernel as if a compiler had dropped some of its narrowing casts."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection

from npujax.golden.explain.kernel_edits import cast
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.analysis.reaching import last_writers
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import F32

_APART = 1 << 24  # the bytes between the added float32 tiles; far more than UB has, so that none overlap
_KEEP_ROUNDING = ir.Store | ir.WriteRegion | ir.Transfer | ir.Select | ir.Call


def droppable_casts(analysis: Analysis) -> list[ir.Cast]:
    """Return the casts that narrow a float32, and with whose result something computes."""
    reads = _reads_back(analysis)
    users = (each for each in analysis.statements if not isinstance(each, _KEEP_ROUNDING))
    used = {variable for user in users for variable in user.uses()}
    return [
        each
        for each in analysis.statements
        if isinstance(each, ir.Cast) and _narrows(each) and used & {each.result, *reads[each.result]}
    ]


def _narrows(statement: ir.Cast) -> bool:
    target = statement.result.dtype
    return statement.value.dtype == F32 and target.is_float and target.bits < 32


def _reads_back(analysis: Analysis) -> dict[ir.Value, list[ir.Value]]:
    """Return, for each value that is written to a tile, the variables into which it is read again."""
    reads: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for reader, (writer, *others) in last_writers(analysis).items():
        if isinstance(reader, ir.ReadRegion) and isinstance(writer, ir.WriteRegion) and not others:
            reads[writer.value].append(reader.result)
    return reads


class Dropping:
    """A rewrite that uses the unrounded values of these casts.

    Each cast's result, and each copy of it, gets a float32 *twin* that skips the rounding. Arithmetic and
    further casts read the twin, while stores still write the rounded value.
    """

    def __init__(self, analysis: Analysis, casts: Collection[ir.Cast]) -> None:
        self._results: set[ir.Value] = {each.result for each in casts}
        copies: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        reads = _reads_back(analysis)
        for result in self._results:
            copies[result] += reads[result]
        for statement in analysis.statements:
            if isinstance(statement, ir.Let | ir.Assign):
                copies[statement.value].append(statement.result)
        self._twins = {value: ir.Var(F32, value.shape) for value in reached(self._results, copies)}
        self._tiles: dict[ir.Allocation, ir.Allocation] = {}

    def __call__(self, statement: ir.Statement, build: Builder) -> None:
        if isinstance(statement, ir.Cast) and statement.value in self._twins:
            self._add_cast_of_twin(statement, build)
        elif isinstance(statement, ir.Apply) and self._computes_with_twin(statement):
            wide = build.apply(statement.op, *(self._wide(each, build) for each in statement.inputs))
            build.emit(ir.Let, statement.result, cast(build, wide, statement.result.dtype))
        else:
            build.add(statement)
        if isinstance(statement, ir.WriteRegion) and statement.value in self._results:
            build.emit(ir.WriteRegion, self._twin_tile(statement.region), self._twins[statement.value])
        for result in statement.results():
            if result in self._twins:
                kind = ir.Assign if isinstance(statement, ir.Assign) else ir.Let
                build.emit(kind, self._twins[result], self._unrounded(statement, result, build))

    def _add_cast_of_twin(self, statement: ir.Cast, build: Builder) -> None:
        twin = self._twins[statement.value]
        if statement.result.dtype == F32:
            build.emit(ir.Let, statement.result, twin)
        else:
            build.add(dataclasses.replace(statement, value=twin))

    def _computes_with_twin(self, statement: ir.Apply) -> bool:
        return statement.result.dtype.is_float and any(each in self._twins for each in statement.inputs)

    def _unrounded(self, statement: ir.Statement, result: ir.Var, build: Builder) -> ir.Value:
        if isinstance(statement, ir.Cast) and result in self._results:
            return statement.value
        if isinstance(statement, ir.Let | ir.Assign):
            return self._wide(statement.value, build)
        if isinstance(statement, ir.ReadRegion):
            return build.read(self._twin_tile(statement.region))
        return cast(build, result, F32)

    def _wide(self, value: ir.Value, build: Builder) -> ir.Value:
        return self._twins.get(value) or cast(build, value, F32)

    def _twin_tile(self, region: ir.Region) -> ir.Region:
        """Return the same region of an added float32 tile, which is laid out like the region's own."""
        own = region.view.allocation
        if own not in self._tiles:
            start = _APART * (len(self._tiles) + 1)
            factor = F32.itemsize // region.view.dtype.itemsize
            addresses = tuple(start + factor * (address - min(own.addresses)) for address in own.addresses)
            self._tiles[own] = dataclasses.replace(
                own, dtype=F32, slot_bytes=factor * own.slot_bytes, addresses=addresses
            )
        view = dataclasses.replace(region.view, allocation=self._tiles[own], dtype=F32)
        return dataclasses.replace(region, view=view)
