"""Chooses the loops of register code whose trips run at once, and how many at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Layout
from npujax.kernel.analysis.linear import LinearForms
from npujax.kernel.analysis.loops import static_trips
from npujax.kernel.analysis.ranges import Ranges
from npujax.kernel.builder import Builder
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.redundancy import one_round
from npujax.kernel.passes.scopes import without_plain_scopes
from npujax.kernel.trips import fission, widening
from npujax.kernel.trips.cursors import without_cursors
from npujax.kernel.trips.independence import Facts, accesses_in, are_independent, stride_of
from npujax.ops.dtypes import I64
from npujax.ops.sizes import ceil_div

MAX_ELEMENTS = 2**14  # of one array on one core: about a large tile
MAX_CHAINED = 128  # statements in all the copies of a chain, each of which must be compiled
MAX_COPIES = 16


def with_trips_at_once(module: ir.Module, layout: Layout, blocks: int) -> ir.Module:
    """Return a module with the same results on so many blocks. Its redundancy must have been removed."""
    if not _register_loops(module):
        return module
    module = _without_cursors(without_plain_scopes(module), blocks)
    rewriter = _Rewriter(module, Facts(layout, Ranges(module, blocks), LinearForms(module.body)))
    return fold_constants(_with_loops(module, rewriter.rewritten))


def _register_loops(module: ir.Module) -> list[ir.For]:
    calls = (x for x in ir.walk(module.body) if isinstance(x, ir.Instruction) and x.is_register_code)
    return [each for call in calls for each in ir.walk(call.body) if isinstance(each, ir.For)]


def _with_loops(module: ir.Module, change: Callable[[ir.For], ir.Body]) -> ir.Module:
    """Return the module with `change(loop)` in place of each loop of register code, inner ones first."""
    labels = {loop.label for loop in _register_loops(module)}

    def changed(statement: ir.Statement) -> ir.Body:
        return (
            change(statement) if isinstance(statement, ir.For) and statement.label in labels else (statement,)
        )

    return dataclasses.replace(module, body=ir.rewritten(module.body, changed))


def _without_cursors(module: ir.Module, blocks: int) -> ir.Module:
    """A cursor shows its step in an outer loop only once it has left the inner ones, and that is folded."""
    while True:
        forms = LinearForms(module.body)
        changed = _with_loops(module, functools.partial(without_cursors, forms=forms))
        if len(list(ir.walk(changed.body))) == len(list(ir.walk(module.body))):
            return module
        module = one_round(changed, blocks)


def _count_mentions(body: ir.Body) -> Counter[ir.Var]:
    return Counter(x for statement in ir.walk(body) for x in (*statement.results(), *statement.uses()))


class _Rewriter:
    def __init__(self, module: ir.Module, facts: Facts) -> None:
        self._facts = facts
        loops = _register_loops(module)
        self._nested = {
            each.label for loop in loops for each in ir.walk(loop.body) if isinstance(each, ir.For)
        }
        mentions = _count_mentions(module.body)
        self._closed = {loop.label for loop in loops if _is_closed(loop, mentions)}

    def rewritten(self, loop: ir.For) -> ir.Body:
        if loop.label not in self._closed or loop.result.dtype != I64:
            return (loop,)
        body = _as_branch(loop) if self._facts.ranges.most_trips(loop) <= 1 else self._widened(loop)
        self._facts.forms.learn(body)
        return body

    def _widened(self, loop: ir.For) -> ir.Body:
        parts = fission.split(loop.body)
        if parts is None or not isinstance(loop.step, ir.Const) or not widening.can_widen(loop, parts.alone):
            return (loop,)
        trips = min(self._useful_trips(loop), _affordable_trips(parts))
        if trips < 2 or not are_independent(loop, trips, self._facts):
            return (loop,)

        build = Builder(loop.at)
        widener = widening.Widener(build, loop, parts, trips)
        exact = static_trips(loop)
        may_end = exact is None or exact % trips > 0
        # An inner loop must not start where this one makes no trip, since nothing has checked its bounds.
        has_loops = any(isinstance(each, ir.For) for each in ir.walk(loop.body))
        if self._facts.ranges.most_trips(loop) <= trips and not (may_end and has_loops):
            widener.emit(loop.start, ir.Const(0, I64), may_end=may_end)
            return tuple(build.statements)
        widener.emit(loop.result, build.apply("mul", loop.count, trips), may_end=may_end)
        step = ir.Const(loop.step.value * trips, I64)
        return (dataclasses.replace(loop, body=tuple(build.statements), step=step),)

    def _useful_trips(self, loop: ir.For) -> int:
        """Return a bound on the trips or, if the tiles show that to be too loose, a guess."""
        most = self._facts.ranges.most_trips(loop)
        in_tile = []
        in_row = []
        for access in accesses_in(loop.body):
            address = self._facts.forms.of_address(access)
            stride = abs(stride_of(address, loop)) if address else 0
            if stride:
                width = access.view.allocation.shape[-1]
                in_tile.append(ceil_div(access.view.shape[0], stride))
                in_row.append(ceil_div(width, stride) if stride < width else in_tile[-1])
        if most <= min(in_tile, default=MAX_COPIES):
            return most
        return min(in_row if loop.label in self._nested else in_tile, default=MAX_COPIES)


def _is_closed(loop: ir.For, mentions: Counter[ir.Var]) -> bool:
    """Whether no jump cuts a loop short, it leaves its bounds alone, and only it names what it defines."""
    own = _count_mentions((loop,))
    keeps_bounds = set(ir.assigned_in(loop.body)).isdisjoint(loop.uses())
    is_private = all(own[variable] == mentions[variable] for variable in fission.defined_in((loop,)))
    return keeps_bounds and is_private and not ir.escapes(loop.body)


def _affordable_trips(parts: fission.Parts) -> int:
    variables = (variable for statement in ir.walk(parts.alone) for variable in statement.results())
    trips = MAX_ELEMENTS // max((math.prod(variable.shape) for variable in variables), default=1)
    chained = sum(not statement.bodies() for statement in ir.walk(parts.chain))
    return min(trips, MAX_COPIES, MAX_CHAINED // chained) if chained else trips


def _as_branch(loop: ir.For) -> ir.Body:
    """Return a loop of at most one trip as a branch, for which kernels use it."""
    build = Builder(loop.at)
    with build.when(build.test("lt", loop.start, loop.stop)):
        build.emit(ir.Let, loop.result, loop.start)
        build.emit(ir.Let, loop.count, ir.Const(0, I64))
        build.add(*loop.body)
    return tuple(build.statements)
