"""Decides how far a loop is unrolled. Copies of a body fuse into one pass, but each costs time to compile."""

from __future__ import annotations

import math
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.kernel.analysis.loops import static_trips
from npujax.simt.dense.state import State
from npujax.simt.dense.trips import Trips

# A body's *weight* is the number of its loads, stores and float operations.
MAX_WEIGHT = 160  # of all the copies of a loop that is unrolled wholly
STEP_WEIGHT = 48  # of the copies in one step of any other
MAX_STEP_COPIES = 8
MAX_DIFFERENTIATED_COPIES = 12  # in a gradient, each copy of a load has a cotangent as large as its tensor


class Section(NamedTuple):
    """The iterations from number `first`, as so many steps with so many copies of the body in each."""

    first: int
    steps: int
    copies: int


def sections(state: State, loop: ir.For, trips: Trips, *, carries_values: bool) -> list[Section]:
    """Return the sections that make up all iterations of a loop, in order. Some may be empty."""
    may_unroll = trips.most <= MAX_DIFFERENTIATED_COPIES or not state.config.for_derivatives
    if may_unroll and trips.most <= most_copies(state, loop):
        return [Section(0, 1, trips.most)]
    copies = 1
    if may_unroll and carries_values:
        while 2 * copies <= min(MAX_STEP_COPIES, STEP_WEIGHT / _weight(state, loop.body)):
            copies *= 2
    # The whole steps that every lane makes come first, since they need no mask.
    unmasked = Section(0, trips.least // copies if trips.most - trips.least <= copies else 0, copies)
    first = unmasked.steps * copies
    steps, rest = divmod(trips.most - first, copies)
    return [unmasked, Section(first, steps, copies), Section(trips.most - rest, 1, rest)]


def most_copies(state: State, loop: ir.For | ir.While) -> int:
    """Return the most iterations with which a loop is unrolled wholly."""
    return int(MAX_WEIGHT / _weight(state, loop.body))


def _weight(state: State, body: ir.Body) -> float:
    """Return what a copy of a body costs to compile, or infinity if it is better not unrolled."""
    layout = state.analysis.layout
    read = {layout[view.allocation] for statement in ir.walk(body) for view in statement.views_read()}
    if any(buffer in read and not buffer.is_on_chip for buffer in written_by(body, layout)):
        return math.inf  # XLA might copy the tensor for each store
    return 1 + sum(map(_own_weight, body))


def _own_weight(statement: ir.Statement) -> float:
    inner = sum(_own_weight(each) for body in statement.bodies() for each in body)
    if isinstance(statement, ir.For):
        return (static_trips(statement) or math.inf) * max(1, inner)
    if isinstance(statement, ir.While | ir.Launch | ir.Instruction):
        return math.inf
    is_work = statement.effects() or any(result.dtype.is_float for result in statement.results())
    return inner + 1 if is_work else inner
