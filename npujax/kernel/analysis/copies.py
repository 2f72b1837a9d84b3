"""Follows values back through the statements that pass them on unchanged, to the arguments that hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.dependences import reached

Holder = ir.Value | ir.Allocation


def copies(statement: ir.Statement) -> Iterator[tuple[Holder, Holder]]:
    """Yield the source and the target, if the statement only moves or converts a value."""
    if isinstance(statement, ir.Let | ir.Assign | ir.Cast | ir.Bitcast | ir.Shuffle):
        yield statement.value, statement.result
    elif isinstance(statement, ir.Load | ir.ReadRegion):
        yield statement.views_read()[0].allocation, statement.result
    elif isinstance(statement, ir.Store | ir.WriteRegion):
        yield statement.value, statement.views_written()[0].allocation
    elif isinstance(statement, ir.Transfer):
        yield statement.views_read()[0].allocation, statement.views_written()[0].allocation
    elif isinstance(statement, ir.Call) and statement.op == "pack_rows":
        yield statement.inputs[0], statement.outputs[0]


def arguments_behind(analysis: Analysis, values: Iterable[ir.Value]) -> list[int]:
    """Return the numbers of the arguments of which these values may be copies."""
    sources: dict[Holder, list[Holder]] = defaultdict(list)
    for statement in analysis.statements:
        for source, target in copies(statement):
            sources[target].append(source)
    holders = reached(values, sources)
    return [number for number, each in enumerate(analysis.module.parameters) if each.holds in holders]


def calls_of(analysis: Analysis, op: str) -> list[ir.Call]:
    """Return the statements that apply one array op."""
    return [each for each in analysis.statements if isinstance(each, ir.Call) and each.op == op]


def scale_arguments(analysis: Analysis) -> list[int]:
    """Return the numbers of the arguments that become the `scale=` of a transfer from Acc."""
    factors = [call.inputs[0] for call in calls_of(analysis, "truncate_factor")]
    return arguments_behind(analysis, factors) if factors else []
