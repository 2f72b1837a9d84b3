"""Plans `for` loops: all iterations at once, a cache's worth at a time, or one by one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.ops.dtypes import BOOL
from npujax.simt.dense import grouping, induction, nodes
from npujax.simt.dense.conditions import ALWAYS, Array, Condition
from npujax.simt.dense.independence import is_independent
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, highest, points, union
from npujax.simt.dense.nodes import Scattered
from npujax.simt.dense.state import INNER, OUTER, SERIAL, State, Unsuitable
from npujax.simt.dense.values import Value, of_array

MAX_TRIPS = 2**20  # of a loop whose positions are tabled
MAX_RAGGED_TRIPS = 4  # that some lanes make and others do not, if their carried integers are to stay known
SMALL = 2**22  # lanes that one step may always have; beyond that, as many as the largest tensor has elements


@dataclass(frozen=True)
class _Counted:
    """A loop whose bounds are known. Every lane makes `least` iterations, and none more than `most`."""

    loop: ir.For
    start: StaticIndex
    stop: StaticIndex
    step: int
    least: int
    most: int
    carried: list[ir.Var]  # but for those with a history
    histories: dict[ir.Var, induction.History]

    def reaches(self, count: StaticIndex) -> Condition:
        return ALWAYS & Condition((self.start + count * self.step - self.stop + 1,))


def for_loop(state: State, loop: ir.For) -> None:
    if ir.escapes(loop.body):
        raise Unsuitable(loop.at, "a `break` or `return` leaves this loop early")
    carried = [variable for variable in ir.assigned_in(loop.body) if variable in state.variables]
    for buffer in written_by(loop.body, state.analysis.layout):
        state.registers.pop(buffer, None)
    start, stop, step = map(state.get, (loop.start, loop.stop, loop.step))
    if (
        not (
            isinstance(start, StaticIndex) and isinstance(stop, StaticIndex) and isinstance(step, StaticIndex)
        )
        or step.terms
    ):
        _until_done(state, loop, carried)
        return
    if step.base < 1:
        raise Unsuitable(loop.at, "the step of this loop is not positive")
    most = max(0, -(-highest(stop - start, state.mask.bounds) // step.base))
    least = min(most, max(0, -(highest(start - stop, state.mask.bounds) // step.base)))
    if most > min(MAX_TRIPS, state.config.max_trips):
        raise Unsuitable(loop.at, f"this loop has {most:,} iterations")
    histories = {}
    if most > 1 and most - least <= MAX_RAGGED_TRIPS:
        histories = induction.histories(state, loop, carried, start, step.base, most)
    carried = [variable for variable in carried if variable not in histories]
    counted = _Counted(loop, start, stop, step.base, least, most, carried, histories)
    _iterations(state, counted)
    for variable, history in histories.items():
        final: Value = history[least]
        for count in range(least, most):
            final = state.select(
                counted.reaches(StaticIndex(count)), variable.dtype, history[count + 1], final
            )
        state.assign(variable, final)


def _iterations(state: State, counted: _Counted) -> None:
    width = 1
    if not counted.carried and counted.most > 1:
        axis = _wide_axis(state, counted, counted.most)
        at_once = _iteration(state, counted, 0, (axis,), {})
        if is_independent(tuple(at_once.body), axis):
            width = _width(state, tuple(at_once.body), axis)
        if width == counted.most:
            state.body += at_once.body
            return
    # The iterations that every lane makes come first, since they need no mask and no padding.
    even = counted.least // width * width if counted.most - counted.least <= width else 0
    for first, end in ((0, even), (even, counted.most)):
        if end > first:
            steps = -(-(end - first) // width)
            _segment(state, counted, first, steps, -(-(end - first) // steps))


def _wide_axis(state: State, counted: _Counted, size: int) -> Axis:
    """Arrays follow memory: the axis goes after the lanes if it takes smaller steps than they do."""
    strides = [abs(table[table != 0]).min() for table in counted.start.terms.values()]
    is_inner = len(state.grid) > 1 and (min(strides) > counted.step if strides else counted.step == 1)
    return Axis((INNER if is_inner else OUTER) + state.depth, size)


def _width(state: State, body: nodes.Body, axis: Axis) -> int:
    """How many iterations to run at once."""
    everything = list(nodes.walk(body))
    widest = max(map(nodes.lanes_of, everything), default=1)
    room = max([SMALL, *(state.cells(buffer) for buffer in state.analysis.layout.values())]) * 2
    if state.config.step and axis.place < INNER and any(map(_keeps_temporaries, everything)):
        room = state.config.step
    width = axis.size if widest <= room else max(1, room * axis.size // widest)
    return min(width, grouping.fitting_width(body, axis.size)) if state.config.step else width


def _keeps_temporaries(node: nodes.Node) -> bool:
    """All other nodes fuse into one pass over memory, which smaller steps would only slow down."""
    is_scatter = isinstance(node, nodes.Write | nodes.Update) and isinstance(node.place, Scattered)
    return is_scatter or isinstance(node, nodes.Steps | nodes.Call | nodes.InWarp)


def _segment(state: State, counted: _Counted, first: int, steps: int, width: int) -> None:
    """The iterations from `first`, in `steps` of `width` each."""
    wide = (_wide_axis(state, counted, width),) if width > 1 else ()
    serial = (Axis(SERIAL + state.depth, steps, is_serial=True),) if steps > 1 else ()
    variables = _carried_arrays(state, counted.carried)
    values = {v: of_array(array) if serial else state.get(v) for v, array in variables.items()}
    inner = _iteration(state, counted, first, (*serial, *wide), values)
    if wide and not is_independent(tuple(inner.body), *wide):
        # The inner loops came out otherwise than they did for all iterations at once.
        raise Unsuitable(
            counted.loop.at, "the iterations of this loop cannot be proved independent in groups"
        )
    if not serial:
        state.body += inner.body
        entered, state.mask = state.mask, inner.mask
        for variable in counted.carried:
            state.assign(variable, inner.get(variable))
        state.mask = entered
        return
    carries = _carries(state, inner, variables)
    state.body.append(nodes.Steps(carries, tuple(inner.body), *serial))
    for variable, array in variables.items():
        state.assign(variable, of_array(array))


def _iteration(state: State, counted: _Counted, first: int, axes: Axes, values: dict[ir.Var, Value]) -> State:
    count = StaticIndex(0)
    for axis in axes:
        count = count * axis.size + along(axis)
    inner = _entered(state, counted.reaches(count + first), any(axis.is_serial for axis in axes))
    inner.loops += axes
    inner.define(counted.loop.result, counted.start + (count + first) * counted.step)
    for variable, history in counted.histories.items():
        own = [history[min(first + number, counted.most)] for number in range(points(axes))]
        inner.define(variable, induction.stacked(own, axes))
    for variable, value in values.items():
        inner.define(variable, value)
    _plan_body(inner, counted.loop)
    return inner


def _entered(state: State, condition: Condition, is_repeated: bool) -> State:
    inner = state.fork()
    inner.mask &= condition
    return dataclasses.replace(inner, depth=state.depth + 1, is_repeated=state.is_repeated or is_repeated)


def _plan_body(inner: State, loop: ir.For) -> None:
    entered = inner.mask
    inner.evaluate(inner, loop.body)
    inner.mask = entered


def _carried_arrays(state: State, carried: list[ir.Var]) -> dict[ir.Var, Array]:
    return {each: Array(each.dtype, union(state.lanes, state.axes_of(each.shape))) for each in carried}


def _carries(state: State, inner: State, variables: dict[ir.Var, Array]) -> tuple[nodes.Carry, ...]:
    carries = []
    for variable, array in variables.items():
        new = inner.select(inner.mask.beyond(state.mask), array.dtype, inner.get(variable), of_array(array))
        carries.append(nodes.Carry(array, state.operand(variable), inner.array(new, array.dtype)))
    return tuple(carries)


def _until_done(state: State, loop: ir.For, carried: list[ir.Var]) -> None:
    bounds = tuple(map(state.operand, (loop.start, loop.stop, loop.step)))
    position, is_inside = Array(loop.result.dtype, state.lanes), Array(BOOL, state.lanes)
    variables = _carried_arrays(state, carried)
    inner = _entered(state, Condition(flags=(is_inside,)), is_repeated=True)
    for variable, array in {loop.result: position, **variables}.items():
        inner.define(variable, of_array(array))
    _plan_body(inner, loop)
    carries, mask = _carries(state, inner, variables), state.flag(state.mask)
    state.body.append(
        nodes.Repeat(carries, tuple(inner.body), state.lanes, bounds, mask, position, is_inside)
    )
    for variable, array in variables.items():
        state.assign(variable, of_array(array))
