"""An upper bound of what a run spends of `max_steps`.

The grid engine counts the iterations of `while` loops with all lanes in step. This engine runs them in
another order, so it only knows each loop's most iterations. If the bound from those is too high, the grid
decides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis.loops import INNER_ITERATIONS_PER_STEP


def most_steps(
    body: ir.Body, whiles: frozenset[ir.Label], trips: Mapping[ir.Label, Any], in_while: bool = False
) -> Any:
    """Return the bound. `whiles` are the loops that the kernel spells with `while`."""
    total = 0.0
    for statement in body:
        if not isinstance(statement, ir.For | ir.While):
            total += sum(most_steps(inner, whiles, trips, in_while) for inner in statement.bodies())
            continue
        is_while = statement.label in whiles
        each = most_steps(statement.body, whiles, trips, in_while or is_while)
        if is_while:
            each += 1
        elif in_while:
            each += 1 / INNER_ITERATIONS_PER_STEP
        total += trips.get(statement.label, 0) * each
    return total
