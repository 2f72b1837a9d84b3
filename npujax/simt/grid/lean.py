"""Gives the grid fewer statements to trace and compile, and keeps the numbers of those that remain."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.passes.redundancy import remove_redundancy


@dataclass(frozen=True, eq=False)
class _Lean(Analysis):
    """A module without its redundancy. It numbers faults, probes and seeded orders as `source` does."""

    source: Analysis

    @functools.cached_property
    def numbers(self) -> dict[ir.Statement, int]:
        return self._as_in_source(self.source.numbers)

    @functools.cached_property
    def issue_numbers(self) -> dict[ir.Statement, int]:
        return self._as_in_source(self.source.issue_numbers)

    @functools.cached_property
    def probes(self) -> dict[int, ir.Probe]:
        return self.source.probes

    @functools.cached_property
    def detail_count(self) -> int:
        return self.source.detail_count

    def _as_in_source(self, numbers: dict[ir.Statement, int]) -> dict[ir.Statement, int]:
        by_origin = {statement.origin: number for statement, number in numbers.items()}
        return {each: by_origin[each.origin] for each in self.statements if each.origin in by_origin}


@functools.lru_cache(maxsize=256)
def lean(analysis: Analysis) -> Analysis:
    """Return the analysis without redundant scalar work, or unchanged if a result could depend on that."""
    # The variables of a loop decide when a waiting lane gives way.
    if analysis.watches:
        return analysis
    # A statement gets its number back by its origin, so no two may have the same.
    if len(analysis.by_origin) < len(analysis.statements):
        return analysis
    reduced = analysis.of_rewritten(remove_redundancy(analysis.module))
    # A run on intervals counts the float ops that it traces, even those that no lane reaches.
    removed = (each for each in analysis.statements if each.origin not in reduced.by_origin)
    if reduced.watches or not all(map(_is_scalar_work, removed)):
        return analysis
    fields = {field.name: getattr(reduced, field.name) for field in dataclasses.fields(reduced)}
    return _Lean(**fields, source=analysis)


def _is_scalar_work(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Pure):
        return not any(value.dtype.is_float for value in (statement.result, *statement.operands()))
    return isinstance(statement, ir.If | ir.Require | ir.Probe)
