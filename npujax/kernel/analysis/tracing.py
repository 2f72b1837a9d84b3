"""What a run for the checker must compute. It skips everything else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.dependences import Holder, reached, split_operands
from npujax.kernel.footprints.slicing import slice_of

Needed = Holder | ir.Instruction


def needed_by_trace(analysis: Analysis, valued: Iterable[Buffer], can_fault: bool) -> frozenset[Needed]:
    """Return the variables and buffers that a traced run needs, and the calls of register code that it runs.

    They are those that may change a branch, an address or a fault, or the values stored in the buffers
    `valued`. The host works out the accesses of register code, so such a call runs only for its results and
    its checks.
    """
    inputs: dict[Needed, list[Needed]] = defaultdict(list)
    roots: list[Needed] = list(valued)
    for call in dict.fromkeys(analysis.register_calls.values()):
        roots += (*slice_of(call).inputs, *slice_of(call).observed)
    for statement in analysis.statements:
        if isinstance(statement, ir.Require) and not can_fault:
            continue
        read = [analysis.layout[view.allocation] for view in statement.views_read()]
        written = [analysis.layout[view.allocation] for view in statement.views_written()]
        data, deciding = split_operands(statement)
        around = [analysis.register_calls[statement]] if statement in analysis.register_calls else []
        results: list[Holder] = [*statement.results(), *written]
        for holder in results:
            inputs[holder] += (*data, *read, *around)
        if around and isinstance(statement, ir.Where) and _only_computes(statement):
            for inner in ir.walk(statement.body):
                for result in inner.results():
                    inputs[result].append(statement.mask)
        elif around and not isinstance(statement, ir.Require | ir.Probe):
            inputs[around[0]] += deciding
        else:
            roots += (*deciding, *around)
    return frozenset(reached(roots, inputs))


def _only_computes(masked: ir.Where) -> bool:
    return all(isinstance(inner, ir.Pure | ir.Call | ir.Where) for inner in ir.walk(masked.body))
