"""What a run for the checker must compute. It skips everything else."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.dependences import Holder, reached, split_operands
from npujax.kernel.footprints.slicing import slice_of

Needed = Holder | ir.Statement


def needed_by_trace(analysis: Analysis, valued: Iterable[Buffer], can_fault: bool) -> frozenset[Needed]:
    """Return the variables, the buffers and the statements of register code that a traced run needs.

    They are those that may change a branch, an address or a fault, or the values stored in the buffers
    `valued`. The host works out the accesses of register code, so its branches and addresses count only on
    the way to a result or a check.
    """
    inputs: dict[Needed, list[Needed]] = defaultdict(list)
    roots: list[Needed] = list(valued)
    for statement in analysis.statements:
        if isinstance(statement, ir.Require) and not can_fault:
            continue
        read = [analysis.layout[view.allocation] for view in statement.views_read()]
        written = [analysis.layout[view.allocation] for view in statement.views_written()]
        results: list[Holder] = [*statement.results(), *written]
        call = analysis.register_calls.get(statement)
        if call is None:
            data, deciding = split_operands(statement)
            for holder in results:
                inputs[holder] += (*data, *read)
            roots += deciding
            if isinstance(statement, ir.Instruction) and statement.is_register_code:
                roots += (*slice_of(statement).inputs, *slice_of(statement).observed)
            continue
        inputs[statement] += (*statement.operands(), *read)
        for holder in results:
            inputs[holder].append(statement)
        for inner in itertools.chain(*statement.bodies()):
            inputs[inner].append(statement)
        if isinstance(statement, ir.Require | ir.Probe | ir.Exit):
            roots.append(statement)
    return frozenset(reached(roots, inputs))
