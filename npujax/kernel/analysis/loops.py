"""Finds the `for` loops whose iterations cannot affect each other, so that all of them may run in one step.

A thread that copies a row is the common case. Run an iteration at a time, neighbouring accesses lie a row
apart.
"""

from __future__ import annotations

from collections import Counter

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Layout

# Statements that involve no other thread or iteration, apart from what they do to memory.
_SOLITARY = (
    *(ir.Let, ir.Assign, ir.Apply, ir.Cast, ir.Bitcast, ir.Position, ir.Require),
    *(ir.Load, ir.Store, ir.If, ir.Scope, ir.Exit),
)


def static_trips(loop: ir.For) -> int | None:
    bounds = [int(bound.value) for bound in (loop.start, loop.stop, loop.step) if isinstance(bound, ir.Const)]
    return max(0, -((bounds[0] - bounds[1]) // bounds[2])) if len(bounds) == 3 else None


def independent_loops(program: ir.Module, layout: Layout) -> frozenset[ir.For]:
    launches = (statement for statement in ir.walk(program.body) if isinstance(statement, ir.Launch))
    loops = (inner for launch in launches for inner in ir.walk(launch.body) if isinstance(inner, ir.For))
    definitions = Counter(variable for statement in ir.walk(program.body) for variable in statement.results())
    return frozenset(loop for loop in loops if _is_independent(loop, layout, definitions))


def _is_independent(loop: ir.For, layout: Layout, definitions: Counter[ir.Var]) -> bool:
    statements = list(ir.walk(loop.body))
    if (
        not static_trips(loop)
        or not all(isinstance(s, _SOLITARY) for s in statements)
        or ir.escapes(loop.body)
    ):
        return False
    inside = Counter(variable for statement in statements for variable in statement.results())
    if any(count < definitions[variable] for variable, count in inside.items()):
        return False  # it carries a variable
    stores = [statement for statement in statements if isinstance(statement, ir.Store)]
    written = {layout[store.view.allocation] for store in stores}
    read = {layout[view.allocation] for statement in statements for view in statement.views_read()}
    # With the counter as one of its indices, a store meets no other iteration's, whichever thread makes that.
    return (
        len(written) == len(stores)
        and written.isdisjoint(read)
        and all(loop.result in store.index for store in stores)
    )
