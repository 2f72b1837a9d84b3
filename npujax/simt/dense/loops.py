"""Partially evaluates loops.

With static bounds and independent iterations, a loop becomes one more axis of the arrays. Any other loop with
static bounds is unrolled: wholly if it is short, and else within each of its `Steps`. A loop whose length
depends on data becomes a `Repeat`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.kernel.passes import exits
from npujax.ops.dtypes import BOOL, I64
from npujax.simt.dense import induction, layouts, nodes, unrolling
from npujax.simt.dense.conditions import NEVER, Array, Condition
from npujax.simt.dense.independence import are_independent, may_vectorise
from npujax.simt.dense.indices import Axis, StaticIndex, along, union, without_serial
from npujax.simt.dense.proofs import active_range
from npujax.simt.dense.state import INNER, OUTER, SERIAL, State, Unsuitable, symbolic_axis
from npujax.simt.dense.trips import Trips, static_trips
from npujax.simt.dense.values import Value, of_array

# Induction variables stay static only if the lanes' numbers of iterations differ by at most this.
MAX_RAGGED_TRIPS = 4
LONG_STEPS = 4096  # a loop with more steps is worth a test for whether any lane is in it


@dataclass(frozen=True)
class _StaticLoop:
    loop: ir.For
    trips: Trips
    carried: list[ir.Var]  # the variables that it carries, apart from the induction variables
    histories: induction.Histories
    going: ir.Var | None  # false in the lanes that have left it

    def induction_values(self, count: StaticIndex) -> dict[ir.Var, StaticIndex]:
        axis = induction.history_axis(self.trips.most)
        return {variable: history.substituted(axis, count) for variable, history in self.histories.items()}


def for_loop(state: State, loop: ir.For) -> None:
    if not ir.escapes(loop.body):
        _emit_loop(state, loop, None)
    elif not _emit_with_skips(state, loop):
        _emit_with_flags(state, loop)


def while_loop(state: State, loop: ir.While) -> None:
    first = len(state.body)
    _emit_with_flags(state, loop)
    if nodes.has_fallback(tuple(state.body[first:])):
        raise Unsuitable(loop.at, "a launch in this `while` loop needs the grid, which must count its steps")


def _emit_with_flags(state: State, loop: ir.For | ir.While) -> None:
    flagged = exits.with_flags(loop)
    state.evaluate(state, flagged.before)
    _emit_loop(state, dataclasses.replace(loop, body=flagged.body), flagged.going)
    state.evaluate(state, flagged.after)


def _emit_with_skips(state: State, loop: ir.For) -> bool:
    """Emit a loop whose `break` may as well be `continue`, as after `if i >= n`. Return whether it is one."""
    leading = exits.leading_exit(loop)
    if leading is None or not all(isinstance(state.get(each), StaticIndex) for each in loop.operands()):
        return False
    trips = static_trips(state, loop)
    if trips is None or not trips.most or (leading.label is not loop.label and trips.least < trips.most):
        return False
    counts = symbolic_axis(trips.most)
    scratch = state.scratch(loop)
    scratch.define(loop.result, trips.position(state, along(counts)))
    scratch.evaluate(scratch, leading.prelude)
    leaves = scratch.condition(leading.condition)
    stays_true = all(bound.strides.get(counts, 0) < 0 or counts not in bound.axes for bound in leaves.bounds)
    if leaves.flags or leaves.excluded or not stays_true:
        return False
    staying = active_range(counts, (state.mask & ~leaves).bounds)
    _emit_loop(state, leading.skipping, None, at_most=max(0, staying.stop) + 1)
    if leading.label is not loop.label:
        state.leave(leading.label, leaves.mapped(lambda bound: bound.at(counts, trips.most - 1), lambda x: x))
    return True


def _emit_loop(
    state: State, loop: ir.For | ir.While, going: ir.Var | None, at_most: int | None = None
) -> None:
    """Emit a loop that no jump leaves. Iterations past the first `at_most` are known to do nothing."""
    for buffer in written_by(loop.body, state.analysis.layout):
        state.registers.pop(buffer, None)  # a loop carries no register
    carried = state.carried_by(loop)
    if isinstance(loop, ir.While) and going and _emit_unrolled_while(state, loop, carried, going):
        return
    trips = static_trips(state, loop) if isinstance(loop, ir.For) else None
    if trips and at_most is not None:
        trips = dataclasses.replace(trips, least=min(trips.least, at_most), most=min(trips.most, at_most))
    if trips is None or (going and trips.most > state.config.max_trips):
        _emit_repeat(state, loop, carried, going)
        return
    assert isinstance(loop, ir.For)
    if trips.most > state.config.max_trips:
        raise Unsuitable(loop.at, f"this loop has {trips.most:,} iterations")
    state.most_trips[loop.label] = max(trips.most, state.most_trips.get(loop.label, 0))
    histories = {}
    if trips.most > 1 and trips.most - trips.least <= MAX_RAGGED_TRIPS and trips.run_time_stop is None:
        histories = induction.histories(state, loop, carried, trips.start, trips.step, trips.most)
    static = _StaticLoop(loop, trips, [each for each in carried if each not in histories], histories, going)
    if static.carried or trips.most <= 1 or not _emit_vectorised(state, static):
        for section in unrolling.sections(state, loop, trips, carries_values=bool(static.carried)):
            _emit_section(state, static, section)
    _assign_induction_variables(state, static)


def _assign_induction_variables(state: State, static: _StaticLoop) -> None:
    """Give each induction variable the value that it has after each lane's last iteration."""
    trips = static.trips
    for variable, value in static.induction_values(StaticIndex(trips.least)).items():
        final: Value = value
        for count in range(trips.least, trips.most):
            after = static.induction_values(StaticIndex(count + 1))[variable]
            final = state.select(trips.reaches(state, StaticIndex(count)), variable.dtype, after, final)
        state.assign(variable, final)


def _emit_vectorised(state: State, static: _StaticLoop) -> bool:
    """Emit all iterations at once if they are independent, and return whether they are."""
    trips = static.trips
    axis = _vector_axis(state, trips)
    body = _vectorised(state, static, axis)
    if body is None:
        return False
    # If only some lanes make the last iteration, and no merge has hidden that, it would mask all the others.
    is_ragged = 1 < trips.least == trips.most - 1 and not state.is_trial and _is_masked_along(body, axis)
    whole = _vectorised(state, static, axis._replace(size=trips.least)) if is_ragged else None
    if whole is None:
        state.body += body
    else:
        state.body += whole
        _emit_iteration(state, static, StaticIndex(trips.least))
    return True


def _vectorised(state: State, static: _StaticLoop, axis: Axis) -> nodes.Body | None:
    """Return the nodes that run the iterations along `axis` at once, or None if they may not."""
    entry = state.fork()
    entry.lanes = state.lanes.with_loop((axis,))
    try:
        found = layouts.evaluations(entry, lambda inner: _evaluate_iteration(inner, static, along(axis)))
    except Unsuitable:  # the new axis may be the cause
        return None
    bodies = [tuple(each.body) for each in reversed(found) if not nodes.has_fallback(tuple(each.body))]
    is_proved = any(are_independent(body, axis) for body in bodies)
    return next((body for body in bodies if is_proved or may_vectorise(body, axis)), None)


def _is_masked_along(body: nodes.Body, axis: Axis) -> bool:
    """Whether a store is masked along a loop's own axis, or along a moved copy of it."""
    writes = (node for node in body if isinstance(node, nodes.Write))
    return any(own.sources == axis.sources for write in writes for own in write.active.axes)


def _vector_axis(state: State, trips: Trips) -> Axis:
    """Return the axis for iterations that run at once.

    Arrays should be laid out like memory. So it comes after the threads if the loop variable changes less
    from one iteration to the next than from one lane to the next.
    """
    lane_strides = [term.pitch for term in trips.start.terms()]
    has_smallest_stride = trips.step < min(lane_strides) if lane_strides else trips.step == 1
    place = INNER if state.threads and has_smallest_stride else OUTER
    return Axis(place + state.depth, trips.most)


def _emit_section(state: State, static: _StaticLoop, section: unrolling.Section) -> None:
    """Emit some iterations one after another. A single step needs no loop."""
    first, steps, copies = section
    if steps <= 1:
        for number in range(steps * copies):
            _emit_iteration(state, static, StaticIndex(first + number))
        return
    serial = Axis(SERIAL + state.depth, steps, is_serial=True)
    arrays = _carried_arrays(state, static.carried)
    inner = state.fork()
    inner.lanes = state.lanes.with_loop((serial,))
    for variable, array in arrays.items():
        inner.define(variable, of_array(array))
    start = along(serial) * copies + first
    for number in range(copies):
        _emit_iteration(inner, static, start + number)
    going = None
    if static.going:
        going = inner.mask & inner.condition(static.going)
    elif steps > LONG_STEPS and inner.mask.flags:  # data may leave it no lane
        going = inner.mask
    if static.trips.run_time_stop is not None:
        going = inner.mask & static.trips.reaches(inner, start + copies)
    carries = _carries(state, inner, arrays)
    state.body.append(nodes.Steps(carries, tuple(inner.body), going, serial))
    _assign_carried(state, arrays)


def _emit_iteration(state: State, static: _StaticLoop, count: StaticIndex) -> None:
    inner = state.fork()
    _evaluate_iteration(inner, static, count)
    _take_iteration(state, inner, static.carried)


def _evaluate_iteration(inner: State, static: _StaticLoop, count: StaticIndex) -> None:
    """Follow the body in a forked state, for the lanes that make the iteration with this number."""
    inner.mask &= static.trips.reaches(inner, count)
    inner.define(static.loop.result, static.trips.position(inner, count))
    inner.define(static.loop.count, inner.lanes.index(count))
    for variable, value in static.induction_values(count).items():
        inner.define(variable, inner.lanes.index(value))
    _evaluate_body(inner, static.loop, static.carried)


def _evaluate_body(inner: State, loop: ir.For | ir.While, carried: list[ir.Var]) -> None:
    inner.depth += 1
    for variable in carried:
        inner.define(variable, inner.get(variable))  # `_take_iteration` sees to the other lanes
    with inner.masked(inner.mask):  # the lanes that `continue` are active again at the end
        inner.evaluate(inner, loop.body)


def _take_iteration(state: State, inner: State, carried: list[ir.Var]) -> None:
    """Add an evaluated iteration to `state`. A lane that does not make it keeps its values."""
    state.body += inner.body
    with state.masked(inner.mask):
        for variable in carried:
            state.assign(variable, inner.get(variable))


def _emit_unrolled_while(state: State, loop: ir.While, carried: list[ir.Var], going: ir.Var) -> bool:
    """Unroll a short loop that no data can end, such as `while half > 0`. Return whether it is one."""
    unrolled = state.fork()
    for trips in range(unrolling.most_copies(state, loop)):
        inner = unrolled.fork()
        _evaluate_body(inner, loop, carried)
        _take_iteration(unrolled, inner, carried)
        is_going = state.mask & unrolled.condition(going)
        if is_going is NEVER:
            state.most_trips[loop.label] = max(trips + 1, state.most_trips.get(loop.label, 0))
            _take_iteration(state, unrolled, carried)
            return True
        if any(isinstance(part, Array) for part in unrolled.condition(going).parts()):
            break
    return False


def _emit_repeat(state: State, loop: ir.For | ir.While, carried: list[ir.Var], going: ir.Var | None) -> None:
    bounds = tuple(map(state.operand, loop.operands()))
    count = Array(I64)
    own_axes = state.lanes.axes if going else union(state.mask.axes, *(bound.axes for bound in bounds))
    is_inside = Array(BOOL, without_serial(own_axes))
    arrays = _carried_arrays(state, carried)
    each = state.fork()
    for variable, array in arrays.items():
        each.define(variable, of_array(array))
    inner = each.fork()
    inner.mask &= Condition(flags=(is_inside,))
    if isinstance(loop, ir.For):
        start, _, step = map(state.get, loop.operands())
        inner.define(loop.count, count)
        inner.define(loop.result, inner.apply("add", I64, start, inner.apply("mul", I64, count, step)))
    _evaluate_body(inner, loop, carried)
    _take_iteration(each, inner, carried)
    is_going = inner.mask & each.condition(going) if going else None
    carries = _carries(state, each, arrays)
    state.body.append(
        nodes.Repeat(carries, tuple(each.body), is_going, loop.label, bounds, state.mask, count, is_inside)
    )
    _assign_carried(state, arrays)


def _carried_arrays(state: State, carried: list[ir.Var]) -> dict[ir.Var, Array]:
    return {each: Array(each.dtype, union(state.lanes.axes, state.axes_of(each.shape))) for each in carried}


def _carries(state: State, inner: State, arrays: dict[ir.Var, Array]) -> tuple[nodes.Carry, ...]:
    return tuple(
        nodes.Carry(array, state.operand(each), inner.operand(each)) for each, array in arrays.items()
    )


def _assign_carried(state: State, arrays: dict[ir.Var, Array]) -> None:
    for variable, array in arrays.items():
        state.assign(variable, of_array(array))
