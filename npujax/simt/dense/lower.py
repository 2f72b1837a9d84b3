"""Runs a plan. It only notes that something is amiss, and leaves it to the grid to say what and where."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis import UNLOCATED
from npujax.ops import casts, xla
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import F32
from npujax.ops.faults import NO_FAULT, Faults, Outcome
from npujax.ops.numerics import Path
from npujax.simt.dense import borrowing, grouping, moves, nodes
from npujax.simt.dense.frame import Frame, any_among
from npujax.simt.dense.known import Known
from npujax.simt.dense.planner import Plan
from npujax.simt.grid.arithmetic import compute
from npujax.simt.grid.buffers import initial_memory, output_cells, released
from npujax.simt.grid.fences import Reads
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.loops import ITERATIONS_PER_STEP, at_most, iteration_count
from npujax.simt.grid.lower import run_grid
from npujax.simt.grid.memory import any_of, scatters_in_order

KEPT = 2**22  # lanes over all steps of a loop, beyond which its gradient computes them again
KEPT_PASSES = 4  # likewise, in passes over the tensors that it reads
BETWEEN_CHECKS = 256  # iterations of a data-dependent loop, after which it stops if there is an alarm


def run_plan(run: Run, plan: Plan, arguments: Sequence[jax.Array]) -> Outcome:
    analysis = run.analysis
    arrays = {
        plan.scalars[parameter.holds]: run.stored.encode(argument, parameter.dtype)
        for parameter, argument in zip(analysis.module.parameters, arguments, strict=True)
        if parameter.holds in plan.scalars
    }
    memory = initial_memory(run, arguments)
    memory |= {buffer: jnp.zeros_like(memory[buffer]) for buffer in plan.overwritten}
    frame = Frame(run, plan, memory, arrays)
    for buffer in (buffer for buffer in memory if buffer in plan.summed):
        frame.doubt(run.numerics.admit(memory[buffer], F32), F32, jnp.bool_(True))
    _execute(frame, plan.body)
    results = released(run, output_cells(run, frame.memory))
    if run.is_fast:
        writes = (node for node in nodes.walk(plan.body) if isinstance(node, nodes.Write))
        computed = {node.buffer for node in writes if node.value.dtype.is_float and not node.value.is_stored}
        for output, result in zip(analysis.outputs, results, strict=True):
            if analysis.layout[output.holds] in computed & plan.overwritten:  # type: ignore[index]
                frame.alarms.append(xla.has_nan(result))
    is_alarmed = frame.is_alarmed()
    if run.is_fast:
        return Outcome(results, None, is_alarmed)
    kinds = {type(node) for node in nodes.walk(plan.body)}
    # The tangent path runs beside an exact one, and has no faults of its own but a loop that is too long.
    if nodes.Repeat not in kinds and (run.numerics.path is Path.TANGENT or not kinds & _MAY_FAULT):
        return Outcome(results, None)  # so that an eager caller need not wait for a GPU

    def locate() -> Faults:
        faults = run_grid(run, [lax.stop_gradient(argument) for argument in arguments]).faults
        assert faults is not None
        site = jnp.where(is_alarmed & ~faults.failed, np.int32(UNLOCATED), faults.site)
        return Faults(jnp.where(is_alarmed, site, NO_FAULT), faults.details, analysis.describe)

    return Outcome(results, lax.cond(anywhere(is_alarmed), locate, lambda: run.faultless))


def _execute(frame: Frame, body: nodes.Body) -> None:
    for node in body:
        _HANDLERS[type(node)](frame, node)


def _constant(frame: Frame, node: nodes.Constant) -> None:
    value, dtype = node.value, node.result.dtype
    if isinstance(value, Known):
        frame.define(node.result, frame.known(value).astype(dtype.numpy))
    elif dtype.is_float:
        frame.define(node.result, frame.run.stored.constant(value.value, dtype))
    else:
        frame.define(node.result, jnp.asarray(np.asarray(value.value, dtype.numpy)))


def _compute(frame: Frame, node: nodes.Compute) -> None:
    statement, first, target = node.statement, node.inputs[0], node.result.dtype
    axes = node.result.axes
    where, numerics = frame.counts(node.mask, axes), frame.run.numerics
    if isinstance(statement, ir.Apply):
        result = compute(frame, statement.op, first.dtype, where, *(frame.get(x, axes) for x in node.inputs))
    elif isinstance(statement, ir.Cast):
        value = frame.get(first, axes)
        if not target.is_float:
            frame.doubt(value, first.dtype, where)
        result = casts.cast(numerics, value, first.dtype, target, statement.rounding, statement.overflow)
    else:
        value = frame.stored(first, axes)
        if not first.is_stored:
            frame.doubt(value, first.dtype, where)
        result = casts.bitcast(numerics, value, first.dtype, target, statement.at)
        result = numerics.admit(result, target) if first.dtype == target else result
    frame.define(node.result, result)


def _select(frame: Frame, node: nodes.Select) -> None:
    get = frame.stored if node.result.is_stored else frame.get
    condition, chosen, otherwise = (
        get(x, node.result.axes) for x in (node.condition, node.chosen, node.otherwise)
    )
    frame.define(node.result, jnp.where(condition, chosen, otherwise))


def _pick(frame: Frame, node: nodes.Pick) -> None:
    held, number = frame.stored(node.value, node.value.axes), node.value.axes.index(node.axis)
    frame.define(node.result, lax.index_in_dim(held, node.index, number, keepdims=False))


def _resize(frame: Frame, node: nodes.Resize) -> None:
    places = sorted({axis.place for axis in node.value.axes + node.result.axes})
    before, after = ({axis.place: axis.size for axis in x.axes} for x in (node.value, node.result))
    held = frame.arrays[node.value].reshape([before.get(place, 1) for place in places])
    held = moves.resized(held, [after.get(place, 1) for place in places])
    frame.define(node.result, held.reshape(frame.shape(node.result.axes)))


def _check(frame: Frame, node: nodes.Check) -> None:
    axes = node.condition.axes
    frame.alarms.append(frame.counts(node.mask, axes) & ~frame.get(node.condition, axes))


def _carried(frame: Frame, carries: Sequence[nodes.Carry], field: str) -> list[jax.Array]:
    return [frame.full(frame.get(getattr(c, field), c.variable.axes), c.variable.axes) for c in carries]


def _entered(
    frame: Frame, loop: nodes.Loop, values: Sequence[jax.Array], cells: Sequence[jax.Array]
) -> Frame:
    inner = frame.nested()
    inner.reads = Reads(nodes.written(loop.body))
    inner.arrays |= zip((carry.variable for carry in loop.carries), values, strict=True)
    inner.memory |= zip(nodes.written(loop.body), cells, strict=True)
    return inner


def _leave(frame: Frame, loop: nodes.Loop, values: Any, cells: Any, alarms: jax.Array) -> None:
    frame.arrays |= zip((carry.variable for carry in loop.carries), values, strict=True)
    frame.memory |= zip(nodes.written(loop.body), cells, strict=True)
    frame.alarms.append(alarms)
    frame.reads.note_loop(values)


def _steps(frame: Frame, loop: nodes.Steps) -> None:
    buffers = nodes.written(loop.body)

    def step(state: Any, _: None) -> tuple[Any, None]:
        index, values, cells, is_alarmed = state
        inner = _entered(frame, loop, values, cells)
        inner.indices = frame.indices | {loop.axis: index}
        _execute(inner, loop.body)
        values, cells = _carried(inner, loop.carries, "next"), [inner.memory[b] for b in buffers]
        return (index + 1, values, cells, is_alarmed | inner.is_alarmed()), None

    start = (_carried(frame, loop.carries, "initial"), [frame.memory[b] for b in buffers], jnp.bool_(False))
    state, left = (jnp.int32(0), *start), loop.axis.size
    side = math.isqrt(left)
    if frame.run.numerics.path is Path.TANGENT and _is_worth_recomputing(frame, loop, side):
        stretch = jax.checkpoint(lambda state, _: lax.scan(step, state, length=side), prevent_cse=False)
        state, left = lax.scan(stretch, state, length=left // side)[0], left % side
    _leave(frame, loop, *(lax.scan(step, state, length=left)[0] if left else state)[1:])


def _is_worth_recomputing(frame: Frame, loop: nodes.Steps, stretches: int) -> bool:
    """A gradient keeps the temporaries of every step, or else the written tensors once for each stretch.

    Each stretch also makes a cotangent for all that is read, which is slow for a loop that streams it.
    """
    read = {node.buffer for node in nodes.walk(loop.body) if isinstance(node, nodes.Read)}
    streamed, written = (sum(frame.memory[b].size for b in part) for part in (read, nodes.written(loop.body)))
    return nodes.work((loop,)) > max(KEPT, KEPT_PASSES * streamed, stretches * written)


def _repeat(frame: Frame, loop: nodes.Repeat) -> None:
    is_alarmed = frame.is_alarmed()  # then the bounds may be anything
    may_split = scatters_in_order() and not frame.pieces and frame.run.numerics.path is not Path.TANGENT
    sizes = grouping.group_shape(loop) if may_split else frame.shape(loop.lanes)
    counts = [whole // size for whole, size in zip(frame.shape(loop.lanes), sizes, strict=True)]
    if math.prod(counts) == 1:
        _leave(frame, loop, *_until_done(frame, loop, is_alarmed))
        return

    def one_group(is_alarmed: jax.Array, number: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        group, starts = frame.nested(), jnp.unravel_index(number, counts)
        group.pieces = {
            axis: (start * size, size)
            for axis, start, size in zip(loop.lanes, starts, sizes, strict=True)
            if size < axis.size
        }
        values, _, is_alarmed = _until_done(group, loop, is_alarmed)
        return is_alarmed, values

    is_alarmed, values = lax.scan(one_group, is_alarmed, lax.iota(np.int32, math.prod(counts)))
    _leave(frame, loop, [value.reshape(frame.shape(loop.lanes)) for value in values], [], is_alarmed)


def _until_done(frame: Frame, loop: nodes.Repeat, is_alarmed: jax.Array) -> tuple[Any, Any, jax.Array]:
    run, lanes, buffers = frame.run, loop.lanes, nodes.written(loop.body)
    start, stop, step = (frame.get(bound, lanes) for bound in loop.bounds)
    own = jnp.where(
        frame.mask(loop.mask, lanes), iteration_count(*jnp.broadcast_arrays(start, stop, step)), 0
    )
    limit = ITERATIONS_PER_STEP * run.max_steps
    most, shape = own.max(), frame.shape(lanes)
    is_alarmed |= most > limit
    own = own.astype(np.int32) if limit < 2**31 else own

    def iteration(state: Any) -> Any:
        count, values, cells, alarms = state
        inner = _entered(frame, loop, values, cells)
        inner.define(loop.position, start + count * step)
        inner.define(loop.is_inside, count.astype(own.dtype) < own)
        _execute(inner, loop.body)
        # Alarms stay in their lanes for now, since a reduction would cost more than the iteration.
        flags = [x.reshape(shape) if x.size == alarms.size else any_of(x.ravel()) for x in inner.alarms]
        cells = [inner.memory[buffer] for buffer in buffers]
        return count + 1, _carried(inner, loop.carries, "next"), cells, any_among([alarms, *flags])

    def is_going(state: Any) -> jax.Array:
        return anywhere((state[0] < most) & ~is_alarmed & ~any_of(state[3].ravel()))

    def stretch(state: Any) -> Any:
        end = jnp.minimum(state[0] + BETWEEN_CHECKS, most)
        return lax.while_loop(lambda state: anywhere(state[0] < end), iteration, state)

    values, cells = _carried(frame, loop.carries, "initial"), [frame.memory[buffer] for buffer in buffers]
    state = (jnp.int64(0), values, cells, jnp.zeros(shape, bool))
    if run.numerics.path is Path.TANGENT:
        side = math.isqrt(run.max_gradient_steps - 1) + 1
        state = at_most(side, is_going, at_most(side, is_going, iteration))(state)
        is_alarmed |= most > side * side
    else:
        state = lax.while_loop(is_going, stretch, state)
    return state[1], state[2], is_alarmed | any_of(state[3].ravel())


_MAY_FAULT = frozenset({nodes.Check, nodes.Borrowed})
_HANDLERS: dict[type[nodes.Node], Callable[[Frame, Any], None]] = {
    nodes.Constant: _constant,
    nodes.Compute: _compute,
    nodes.Select: _select,
    nodes.Pick: _pick,
    nodes.Resize: _resize,
    nodes.Check: _check,
    nodes.Read: moves.read,
    nodes.Write: moves.write,
    nodes.Update: moves.update,
    nodes.Borrowed: borrowing.borrowed,
    nodes.Steps: _steps,
    nodes.Repeat: _repeat,
}
