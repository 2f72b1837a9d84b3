"""Works out which iterations of a `for` loop each lane makes, where that is known before the run."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64
from npujax.ops.sizes import ceil_div
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition, all_at_most_zero
from npujax.simt.dense.indices import StaticIndex, along, points
from npujax.simt.dense.proofs import active_range, highest, lowest
from npujax.simt.dense.state import State, Unsuitable, symbolic_axis

_MAX_LANES_PER_CELL = (
    4  # a loop may run to the end of a tensor if it has at most this many lanes for each cell
)


@dataclass(frozen=True)
class Trips:
    """Static bounds of a loop. Every lane makes `least` iterations, and none more than `most`.

    If there is a `run_time_stop`, a lane also stops there, and so may make fewer.
    """

    start: StaticIndex
    stop: StaticIndex
    step: int
    least: int
    most: int
    run_time_stop: Array | None = None

    def position(self, state: State, count: StaticIndex) -> StaticIndex:
        return state.lanes.index(self.start + count * self.step)

    def reaches(self, state: State, count: StaticIndex) -> Condition:
        """Return the condition for a lane to make the iteration with this number."""
        static = all_at_most_zero(state.lanes.bound(self.start + count * self.step - self.stop + 1))
        if self.run_time_stop is None:
            return static
        return static & _is_less(state, self.position(state, count), self.run_time_stop)


def static_trips(state: State, loop: ir.For) -> Trips | None:
    """Return the static bounds of a loop, or None if its length must be left to run time.

    If the stop is not static, this may emit a check that the loop ends within those bounds.
    """
    match tuple(map(state.get, (loop.start, loop.stop, loop.step))):
        case (StaticIndex() as start, stop, StaticIndex(base=step, is_constant=True)):
            if step < 1:
                raise Unsuitable(loop.at, "the step of this loop is not positive")
            if isinstance(stop, StaticIndex):
                return _trips(state, start, stop, step)
            assert isinstance(stop, Array)
            return _up_to_a_fault(state, loop, start, stop, step)
    return None


def _trips(
    state: State, start: StaticIndex, stop: StaticIndex, step: int, limit: Array | None = None
) -> Trips:
    most = max(0, ceil_div(highest(stop - start, state.mask.bounds), step))
    least = min(most, max(0, ceil_div(lowest(stop - start, state.mask.bounds), step)))
    return Trips(start, stop, step, least, most, limit)


def _up_to_a_fault(state: State, loop: ir.For, start: StaticIndex, stop: Array, step: int) -> Trips | None:
    """Bound a loop whose stop is not static by where its body must fault, as at the end of a tensor.

    Emit a check for the lanes that would get there.
    """
    largest = max(map(state.cells, state.analysis.layout.values()), default=0)
    positions = symbolic_axis(max(largest, start.high) + step + 1)
    scratch = state.scratch(loop)
    scratch.lanes = state.lanes.with_loop((positions,))
    scratch.depth += 1
    scratch.mask &= Condition(flags=(Array(BOOL),))  # stands for the test of the stop
    is_inside = scratch.mask
    scratch.define(loop.result, along(positions))
    scratch.evaluate(scratch, loop.body)
    checks = (
        node
        for node in scratch.body
        if isinstance(node, nodes.Assert) and node.active == is_inside and not node.is_assumption
    )
    rising = [
        bound for check in checks for bound in check.condition.bounds if bound.strides.get(positions, 0) > 0
    ]
    end = active_range(positions, rising).stop
    trips = _trips(state, start, StaticIndex(end), step, stop)
    is_worth_it = 0 < trips.most * points(state.lanes.axes) <= _MAX_LANES_PER_CELL * largest
    if not 0 <= end <= largest or not is_worth_it:
        return None
    # A lane that would go on past the end is left out, so its fault is checked here.
    distance = state.apply("maxnum", I64, StaticIndex(end) - start, StaticIndex(0))
    count = state.apply("ceildiv", I64, state.array(distance, I64), StaticIndex(step))
    first_past = state.apply("add", I64, start, state.apply("mul", I64, count, StaticIndex(step)))
    state.body.append(nodes.Assert(~_is_less(state, state.array(first_past, I64), stop), state.mask))
    return trips


def _is_less(state: State, position: StaticIndex | Array, stop: Array) -> Condition:
    holds = state.apply("lt", stop.dtype, position, stop, result=BOOL)
    assert isinstance(holds, Condition)
    return holds
