"""Partially evaluates `for` loops, and vectorises those that it can.

With static bounds, the iterations become one more axis of the arrays. If they are independent, they run all
at once, or in steps of a width that keeps the temporaries small. Otherwise each step is one iteration.
A loop whose bounds depend on data becomes a `Repeat`.
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.ops.dtypes import BOOL
from npujax.ops.sizes import ceil_div
from npujax.simt.dense import grouping, induction, nodes
from npujax.simt.dense.conditions import Array, Condition, all_at_most_zero
from npujax.simt.dense.independence import is_independent
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, highest, points, union
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.state import INNER, OUTER, SERIAL, State, Unsuitable
from npujax.simt.dense.values import Value, of_array

MAX_TRIPS = 2**20  # limits a loop with static bounds, since each iteration has an entry in a table
# Induction variables stay static only if the lanes' numbers of iterations differ by at most this.
MAX_RAGGED_TRIPS = 4
SMALL = 2**22  # a step may have twice this many lanes, or twice as many as the largest buffer has cells


@dataclass(frozen=True)
class _StaticLoop:
    """A loop with static bounds. Every lane makes `least` iterations, and none more than `most`."""

    loop: ir.For
    start: StaticIndex
    stop: StaticIndex
    step: int
    least: int
    most: int
    carried: list[ir.Var]  # the variables that it carries, apart from the induction variables
    histories: dict[ir.Var, induction.History]  # the values that each induction variable goes through

    def reaches(self, count: StaticIndex) -> Condition:
        """Return the condition for a lane to make the iteration with this number."""
        return all_at_most_zero(self.start + count * self.step - self.stop + 1)


def for_loop(state: State, loop: ir.For) -> None:
    if ir.escapes(loop.body):
        raise Unsuitable(loop.at, "a `break` or `return` leaves this loop early")
    carried = [variable for variable in ir.assigned_in(loop.body) if variable in state.variables]
    for buffer in written_by(loop.body, state.analysis.layout):
        state.registers.pop(buffer, None)  # a loop carries no register
    match tuple(map(state.get, (loop.start, loop.stop, loop.step))):
        case (StaticIndex() as start, StaticIndex() as stop, StaticIndex() as step) if step.is_constant:
            static = _static_loop(state, loop, carried, start, stop, step.base)
            _emit_iterations(state, static)
            _assign_induction_variables(state, static)
        case _:
            _emit_repeat(state, loop, carried)


def _static_loop(
    state: State, loop: ir.For, carried: list[ir.Var], start: StaticIndex, stop: StaticIndex, step: int
) -> _StaticLoop:
    if step < 1:
        raise Unsuitable(loop.at, "the step of this loop is not positive")
    longest = highest(stop - start, state.mask.bounds)
    shortest = -highest(start - stop, state.mask.bounds)
    most = max(0, ceil_div(longest, step))
    least = min(most, max(0, ceil_div(shortest, step)))
    if most > min(MAX_TRIPS, state.config.max_trips):
        raise Unsuitable(loop.at, f"this loop has {most:,} iterations")
    histories = {}
    if most > 1 and most - least <= MAX_RAGGED_TRIPS:
        histories = induction.histories(state, loop, carried, start, step, most)
    others = [variable for variable in carried if variable not in histories]
    return _StaticLoop(loop, start, stop, step, least, most, others, histories)


def _assign_induction_variables(state: State, static: _StaticLoop) -> None:
    """Give each induction variable the value that it has after each lane's last iteration."""
    for variable, history in static.histories.items():
        final: Value = history[static.least]
        for count in range(static.least, static.most):
            is_reached = static.reaches(StaticIndex(count))
            final = state.select(is_reached, variable.dtype, history[count + 1], final)
        state.assign(variable, final)


def _emit_iterations(state: State, static: _StaticLoop) -> None:
    width = 1
    if not static.carried and static.most > 1:
        axis = _vector_axis(state, static, static.most)
        at_once = tuple(_evaluate_iterations(state, static, 0, (axis,), {}).body)
        if is_independent(at_once, axis):
            width = _vector_width(state, at_once, axis)
        if width == static.most:
            state.body += at_once
            return
    # The whole steps that every lane makes come first, since they need no mask and no padding.
    unmasked = 0
    if static.most - static.least <= width:
        unmasked = static.least // width * width
    for first, end in ((0, unmasked), (unmasked, static.most)):
        trips = end - first
        if trips > 0:
            steps = ceil_div(trips, width)
            _emit_steps(state, static, first, steps, width=ceil_div(trips, steps))


def _vector_axis(state: State, static: _StaticLoop, size: int) -> Axis:
    """Return the axis for iterations that run at once.

    Arrays should be laid out like memory. So it comes after the threads if the loop variable changes less
    from one iteration to the next than from one lane to the next.
    """
    lane_strides = [abs(table[table != 0]).min() for table in static.start.tables.values()]
    has_smallest_stride = static.step < min(lane_strides) if lane_strides else static.step == 1
    has_threads = len(state.grid) > 1
    place = INNER if has_threads and has_smallest_stride else OUTER
    return Axis(place + state.depth, size)


def _vector_width(state: State, body: nodes.Body, axis: Axis) -> int:
    """Return how many iterations to run at once, given the body that runs them all along `axis`."""
    all_nodes = list(nodes.walk(body))
    cached_lanes = state.config.step
    if cached_lanes and axis.place < INNER and any(map(_keeps_temporaries, all_nodes)):
        max_lanes = cached_lanes
    else:
        max_lanes = 2 * max([SMALL, *map(state.cells, state.analysis.layout.values())])
    lanes = max(map(nodes.lanes_of, all_nodes), default=1)
    width = axis.size if lanes <= max_lanes else max(1, max_lanes * axis.size // lanes)
    return min(width, grouping.fitting_width(body, axis.size)) if cached_lanes else width


def _keeps_temporaries(node: nodes.Node) -> bool:
    """Whether XLA materialises a node's operands. The others fuse into one pass, which steps would slow."""
    is_scatter = isinstance(node, nodes.Write | nodes.Update) and isinstance(node.pattern, Scattered)
    return is_scatter or isinstance(node, nodes.Steps | nodes.Call | nodes.InWarp)


def _emit_steps(state: State, static: _StaticLoop, first: int, steps: int, width: int) -> None:
    """Emit the iterations from number `first`, in `steps` of `width` each. A single step needs no loop."""
    vector = (_vector_axis(state, static, width),) if width > 1 else ()
    serial = (Axis(SERIAL + state.depth, steps, is_serial=True),) if steps > 1 else ()
    arrays = _carried_arrays(state, static.carried)
    values = {each: of_array(array) if serial else state.get(each) for each, array in arrays.items()}
    inner = _evaluate_iterations(state, static, first, (*serial, *vector), values)
    if vector and not is_independent(tuple(inner.body), *vector):
        # The test passed for all iterations at once, but at this width the inner loops are split differently.
        raise Unsuitable(static.loop.at, "the iterations of this loop cannot be proved independent in groups")
    if serial:
        carries = _carries(state, inner, arrays)
        state.body.append(nodes.Steps(carries, tuple(inner.body), *serial))
        _assign_carried(state, arrays)
        return
    state.body += inner.body
    with state.masked(inner.mask):
        for variable in static.carried:
            state.assign(variable, inner.get(variable))


def _evaluate_iterations(
    state: State, static: _StaticLoop, first: int, axes: Axes, carried: dict[ir.Var, Value]
) -> State:
    """Return the state after the body, for the iterations from `first` in row-major order over `axes`."""
    count = StaticIndex(0)
    for axis in axes:
        count = count * axis.size + along(axis)
    count += first
    inner = _enter(state, static.reaches(count), is_repeated=any(axis.is_serial for axis in axes))
    inner.loops += axes
    inner.define(static.loop.result, static.start + count * static.step)
    for variable, history in static.histories.items():
        values = [history[min(first + number, static.most)] for number in range(points(axes))]
        inner.define(variable, induction.stacked(values, axes))
    for variable, value in carried.items():
        inner.define(variable, value)
    _evaluate_body(inner, static.loop)
    return inner


def _emit_repeat(state: State, loop: ir.For, carried: list[ir.Var]) -> None:
    bounds = tuple(map(state.operand, (loop.start, loop.stop, loop.step)))
    position = Array(loop.result.dtype, state.lanes)
    is_inside = Array(BOOL, state.lanes)
    arrays = _carried_arrays(state, carried)
    inner = _enter(state, Condition(flags=(is_inside,)), is_repeated=True)
    for variable, array in {loop.result: position, **arrays}.items():
        inner.define(variable, of_array(array))
    _evaluate_body(inner, loop)
    carries = _carries(state, inner, arrays)
    mask = state.mask_array(state.mask)
    state.body.append(
        nodes.Repeat(carries, tuple(inner.body), state.lanes, bounds, mask, position, is_inside)
    )
    _assign_carried(state, arrays)


def _enter(state: State, condition: Condition, is_repeated: bool) -> State:
    """Return the state for a loop's body, which the lanes that meet `condition` run."""
    inner = state.fork()
    inner.mask &= condition
    inner.depth += 1
    inner.is_repeated |= is_repeated
    return inner


def _evaluate_body(inner: State, loop: ir.For) -> None:
    with inner.masked(inner.mask):  # the lanes that `continue` are active again at the end
        inner.evaluate(inner, loop.body)


def _carried_arrays(state: State, carried: list[ir.Var]) -> dict[ir.Var, Array]:
    return {each: Array(each.dtype, union(state.lanes, state.axes_of(each.shape))) for each in carried}


def _carries(state: State, inner: State, arrays: dict[ir.Var, Array]) -> tuple[nodes.Carry, ...]:
    """Return the carries of a loop. A lane that does not make an iteration keeps its values."""
    carries = []
    for variable, array in arrays.items():
        makes_iteration = inner.mask.beyond(state.mask)
        new = inner.select(makes_iteration, array.dtype, inner.get(variable), of_array(array))
        carries.append(nodes.Carry(array, state.operand(variable), inner.array(new, array.dtype)))
    return tuple(carries)


def _assign_carried(state: State, arrays: dict[ir.Var, Array]) -> None:
    for variable, array in arrays.items():
        state.assign(variable, of_array(array))
