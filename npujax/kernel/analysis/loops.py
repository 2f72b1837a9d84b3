"""How often a `for` loop runs, and which loops the grid engine may vectorise.

The common case is a thread that copies a row. If that loop runs one iteration at a time, the accesses of
neighbouring threads lie a whole row apart, which is slow.
"""

from __future__ import annotations

from collections import Counter

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Layout
from npujax.ops.sizes import ceil_div

ITERATIONS_PER_STEP = 256  # one `for` loop may make this many times `max_steps` iterations
INNER_ITERATIONS_PER_STEP = 16  # inside a `while` loop, `for` loops spend `max_steps` too

# Statements that involve no other thread or iteration, apart from what they do to memory.
_LOCAL = ir.Pure | ir.Require | ir.Load | ir.Store | ir.If | ir.Scope | ir.Exit


def static_trips(loop: ir.For) -> int | None:
    """Return the number of iterations, if the bounds are constants."""
    bounds = [int(bound.value) for bound in loop.operands() if isinstance(bound, ir.Const)]
    if len(bounds) < 3:
        return None
    start, stop, step = bounds
    return max(0, ceil_div(stop - start, step))


def independent_loops(module: ir.Module, layout: Layout) -> frozenset[ir.For]:
    """Return the loops in SIMT code whose iterations provably cannot affect each other."""
    launches = (statement for statement in ir.walk(module.body) if isinstance(statement, ir.Launch))
    loops = (inner for launch in launches for inner in ir.walk(launch.body) if isinstance(inner, ir.For))
    definitions = _count_definitions(module.body)
    return frozenset(loop for loop in loops if _is_independent(loop, layout, definitions))


def _count_definitions(body: ir.Body) -> Counter[ir.Var]:
    return Counter(variable for statement in ir.walk(body) for variable in statement.results())


def _is_independent(loop: ir.For, layout: Layout, definitions: Counter[ir.Var]) -> bool:
    statements = list(ir.walk(loop.body))
    if not static_trips(loop) or ir.escapes(loop.body):
        return False
    if not all(isinstance(statement, _LOCAL) for statement in statements):
        return False
    if any(count < definitions[variable] for variable, count in _count_definitions(loop.body).items()):
        return False  # it carries a variable
    stores = [statement for statement in statements if isinstance(statement, ir.Store)]
    written = {layout[store.view.allocation] for store in stores}
    read = {layout[view.allocation] for statement in statements for view in statement.views_read()}
    if len(written) < len(stores) or not written.isdisjoint(read):
        return False
    # If the counter is one of a store's indices, different iterations write different elements in any thread.
    return all(loop.result in store.index for store in stores)
