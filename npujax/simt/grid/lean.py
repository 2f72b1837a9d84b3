"""Gives the grid fewer statements to trace and compile, and keeps the numbers of those that remain."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.passes.redundancy import remove_redundancy, without_checker_statements
from npujax.kernel.trips.rewriting import with_trips_at_once
from npujax.ops.numerics import Path
from npujax.simt.common.run import Run


@dataclass(frozen=True, eq=False)
class _Lean(Analysis):
    """A module without its redundancy. It numbers faults, probes and seeded orders as `source` does.

    The statements that the passes have added get no number. None of them faults, stores or waits.
    """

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


def lean(run: Run) -> Run:
    """Return the run without redundant scalar work, or unchanged if a result could depend on that."""
    counts_floats = run.numerics.path is Path.INTERVAL
    return dataclasses.replace(run, analysis=_lean(run.analysis, run.blocks, run.traces, counts_floats))


@functools.lru_cache(maxsize=256)
def _lean(analysis: Analysis, blocks: int, traces: bool, counts_floats: bool) -> Analysis:
    # The variables of a loop decide when a waiting lane gives way.
    if analysis.awaited:
        return analysis
    # A statement gets its number back by its origin, so no two may have the same.
    if len(analysis.by_origin) < len(analysis.statements):
        return analysis
    module = analysis.module if traces else without_checker_statements(analysis.module)
    reduced = analysis.of_rewritten(remove_redundancy(module, blocks))
    # A sample run on intervals seeds each float op's error with the number of those traced before it.
    removed = (each for each in analysis.statements if each.origin not in reduced.by_origin)
    if reduced.awaited or (counts_floats and any(map(_computes_floats, removed))):
        return analysis
    if not traces:
        reduced = analysis.of_rewritten(with_trips_at_once(reduced.module, analysis.layout, blocks))
    fields = {field.name: getattr(reduced, field.name) for field in dataclasses.fields(reduced)}
    return _Lean(**fields, source=analysis)


def _computes_floats(statement: ir.Statement) -> bool:
    accessed = (view for _, view in statement.effects() if not isinstance(statement, ir.Invalidate))
    return any(each.dtype.is_float for each in (*statement.results(), *statement.operands(), *accessed))
