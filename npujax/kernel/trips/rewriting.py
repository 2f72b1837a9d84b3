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
from npujax.kernel.passes.redundancy import simplify_once
from npujax.kernel.passes.scopes import without_plain_scopes
from npujax.kernel.trips import fission, widening
from npujax.kernel.trips.cursors import cursors_of, without_cursors
from npujax.kernel.trips.independence import Facts, accesses_in, are_independent, stride_of
from npujax.kernel.trips.variables import count_mentions, defined_in
from npujax.ops.dtypes import I64
from npujax.ops.sizes import ceil_div

MAX_ELEMENTS = 2**14  # of one array on one core: about a large tile
MAX_CHAINED = 128  # statements in all the copies of a chain, each of which must be compiled
MAX_COPIES = 16  # of a chain
GUESSED_TRIPS = 16  # of a loop whose length nothing shows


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
        if isinstance(statement, ir.For) and statement.label in labels:
            return change(statement)
        return (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, changed))


def _without_cursors(module: ir.Module, blocks: int) -> ir.Module:
    """Remove the cursors from the inside out. One shows its step in a loop once it has left those in it."""
    while True:
        forms = LinearForms(module.body)
        if not any(cursors_of(loop, forms) for loop in _register_loops(module)):
            return module
        module = _with_loops(module, functools.partial(without_cursors, forms=forms))
        module = simplify_once(module, blocks)


class _Rewriter:
    """Rewrites the loops of one module. It knows them by their labels, since their bodies change."""

    def __init__(self, module: ir.Module, facts: Facts) -> None:
        self._facts = facts
        loops = _register_loops(module)
        self._nested = {
            each.label for loop in loops for each in ir.walk(loop.body) if isinstance(each, ir.For)
        }
        mentions = count_mentions(module.body)
        self._closed = {loop.label for loop in loops if _is_closed(loop, mentions)}

    def rewritten(self, loop: ir.For) -> ir.Body:
        if loop.label not in self._closed or loop.result.dtype != I64:
            return (loop,)
        body = _as_branch(loop) if self._facts.ranges.most_trips(loop) <= 1 else self._widened(loop)
        self._facts.forms.learn(body)
        return body

    def _widened(self, loop: ir.For) -> ir.Body:
        """Return a loop with several trips in each step, or its body if one step is enough."""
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
        is_one_step = self._facts.ranges.most_trips(loop) <= trips
        if is_one_step and not (may_end and has_loops):
            widener.emit(loop.start, ir.Const(0, I64), may_end=may_end)
            return tuple(build.statements)
        widener.emit(loop.result, build.apply("mul", loop.count, trips), may_end=may_end)
        step = ir.Const(loop.step.value * trips, I64)
        return (dataclasses.replace(loop, body=tuple(build.statements), step=step),)

    def _useful_trips(self, loop: ir.For) -> int:
        """Return a bound on the trips or, if so many would leave a tile, a guess.

        The guess is that an inner loop goes along one row of a tile, and an outermost one through all of it.
        """
        most = self._facts.ranges.most_trips(loop)
        in_tile = []  # for each access that moves, the trips that take it through its tile
        in_row = []
        for access in accesses_in(loop.body):
            address = self._facts.forms.of_address(access)
            stride = abs(stride_of(address, loop)) if address else 0
            if stride:
                width = access.view.allocation.shape[-1]
                in_tile.append(ceil_div(access.view.shape[0], stride))
                in_row.append(ceil_div(width, stride) if stride < width else in_tile[-1])
        if most <= min(in_tile, default=GUESSED_TRIPS):
            return most
        return min(in_row if loop.label in self._nested else in_tile, default=GUESSED_TRIPS)


def _is_closed(loop: ir.For, mentions: Counter[ir.Var]) -> bool:
    """Whether no jump cuts a loop short, it leaves its bounds alone, and only it names what it defines."""
    own = count_mentions((loop,))
    keeps_bounds = set(ir.assigned_in(loop.body)).isdisjoint(loop.uses())
    is_private = all(own[variable] == mentions[variable] for variable in defined_in((loop,)))
    return keeps_bounds and is_private and not ir.escapes(loop.body)


def _affordable_trips(parts: fission.Parts) -> int:
    """Return how many trips may run at once before arrays get too large, or the chains too long."""
    variables = (variable for statement in ir.walk(parts.alone) for variable in statement.results())
    trips = MAX_ELEMENTS // max((math.prod(variable.shape) for variable in variables), default=1)
    chained = sum(not statement.bodies() for statement in ir.walk(parts.chain))
    return min(trips, MAX_COPIES, MAX_CHAINED // chained) if chained else trips


def _as_branch(loop: ir.For) -> ir.Body:
    """Return a loop of at most one trip as a branch. Kernels write such loops in place of `if`."""
    build = Builder(loop.at)
    with build.when(build.test("lt", loop.start, loop.stop)):
        build.emit(ir.Let, loop.result, loop.start)
        build.emit(ir.Let, loop.count, ir.Const(0, I64))
        build.add(*loop.body)
    return tuple(build.statements)
