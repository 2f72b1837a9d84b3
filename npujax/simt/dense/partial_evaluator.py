"""Turns the IR into a dense program. It follows each statement once, for all lanes, and imports no JAX.

Control flow becomes masks: both arms of a branch are followed, each with the lanes that take it. Whatever is
static is computed here, and the rest is emitted as nodes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer, written_by
from npujax.kernel.passes.counted_loops import ASSUMPTION
from npujax.simt.declined import Declined
from npujax.simt.dense import accesses, layouts, loops, nodes, tiles
from npujax.simt.dense.conditions import NEVER, Array, Condition
from npujax.simt.dense.indices import LARGEST, Axis, StaticIndex, along, union, without_serial
from npujax.simt.dense.lanes import Lanes
from npujax.simt.dense.proofs import active_range
from npujax.simt.dense.state import (
    BLOCK,
    OUTER,
    SERIAL,
    THREAD,
    Binding,
    LaunchConfig,
    NeedsMemory,
    State,
    Unsuitable,
    is_element,
)
from npujax.simt.dense.values import Division, of_array

MAX_STATEMENTS = 400_000  # the most statements to follow over all attempts, which takes some seconds
_LONG_LOOP = 2**16  # steps

_REASONS: dict[type[ir.Statement], str] = {ir.Print: "it prints", ir.Dump: "it prints"}


class Evaluated(NamedTuple):
    body: nodes.Body
    scalars: dict[ir.Var, Array]  # the arguments that are not taken as constants
    most_trips: dict[ir.Label, int]  # of each loop with static bounds


def partially_evaluate(analysis: Analysis, config: LaunchConfig) -> Evaluated | Declined:
    """Return the nodes of a kernel, or the reason why it has none."""
    budget = iter(range(MAX_STATEMENTS))
    # A tile whose single elements are accessed cannot be a register (see `tiles`). Any other tile starts as
    # one, and moves to memory for the next attempt if a read cannot be served from a register.
    elements = (each for each in analysis.statements if isinstance(each, ir.Load | ir.Store | ir.Atomic))
    in_memory = frozenset(analysis.layout[statement.view.allocation] for statement in elements)
    while True:
        try:
            return _attempt(analysis, config, in_memory, budget)
        except NeedsMemory as need:
            in_memory |= {need.buffer}
        except Unsuitable as refusal:
            return refusal.declined


def _attempt(
    analysis: Analysis, config: LaunchConfig, in_memory: frozenset[Buffer], budget: Iterator[int]
) -> Evaluated:
    module = analysis.module
    state = State(
        module.at,
        Lanes(grid=(Axis(BLOCK, config.blocks),)),
        analysis=analysis,
        config=config,
        evaluate=_follow,
        budget=budget,
        in_memory=in_memory,
        most_trips={},
    )
    constants = {variable: number for variable, number in config.constants if abs(number) < LARGEST}
    scalars = {}
    for variable in (parameter.holds for parameter in module.parameters):
        if not isinstance(variable, ir.Var):
            continue
        if variable in constants:
            state.define(variable, StaticIndex(constants[variable]))
        else:
            scalars[variable] = Array(variable.dtype)
            state.define(variable, of_array(scalars[variable]))
    _follow(state, module.body)
    return Evaluated(tuple(state.body), scalars, state.most_trips)


def _follow(state: State, body: ir.Body) -> None:
    for statement in body:
        if state.mask is NEVER:
            return
        kind = type(statement)
        if next(state.budget, None) is None:
            raise Unsuitable(statement.at, "the kernel is too long to evaluate before the run")
        if kind not in _HANDLERS:
            raise Unsuitable(statement.at, _REASONS.get(kind, f"only the grid runs a {kind.__name__}"))
        state.at = statement.at
        _HANDLERS[kind](state, statement)


def _let(state: State, statement: ir.Let) -> None:
    state.define(statement.result, state.get(statement.value))


def _assign(state: State, statement: ir.Assign) -> None:
    state.assign(statement.result, state.get(statement.value))


def _apply(state: State, statement: ir.Apply) -> None:
    operands = map(state.get, statement.inputs)
    dtype = statement.inputs[0].dtype
    state.define(statement.result, state.apply(statement.op, dtype, *operands, result=statement.result.dtype))


def _convert(state: State, statement: ir.Cast | ir.Bitcast) -> None:
    state.define(statement.result, state.convert(statement, state.get(statement.value)))


def _select(state: State, statement: ir.Select) -> None:
    condition = state.condition(statement.condition)
    chosen = state.get(statement.chosen)
    otherwise = state.get(statement.otherwise)
    state.define(statement.result, state.select(condition, statement.result.dtype, chosen, otherwise))


def _unstack(state: State, statement: ir.Unstack) -> None:
    value = state.get(statement.value)
    axis = state.axes_of(statement.value.shape)[statement.axis]
    for index, variable in enumerate(statement.outputs):
        state.define(variable, accesses.value_at(state, value, axis, index))


def _iota(state: State, statement: ir.Iota) -> None:
    state.define(statement.result, along(state.axes_of(statement.result.shape)[statement.axis]))


def _position(state: State, statement: ir.Position) -> None:
    positions = {
        ir.Coordinate.THREAD: along(state.threads or state.block),
        ir.Coordinate.SUBBLOCK: StaticIndex(0),
        ir.Coordinate.BLOCK: along(state.block),
        ir.Coordinate.BLOCK_COUNT: StaticIndex(state.block.size),
    }
    state.define(statement.result, state.lanes.index(positions[statement.of]))


def _require(state: State, statement: ir.Require) -> None:
    unproved = state.condition(statement.condition).beyond(state.mask)
    if unproved.is_always:
        return
    is_assumption = statement.code == ASSUMPTION
    if is_assumption and not any(isinstance(part, Array) for part in unproved.parts()):
        raise Unsuitable(statement.at, "this `while` loop cannot be proved to count")
    if _mostly_fails(unproved, state.mask):  # the grid stops at the fault, where this engine would go on
        raise Unsuitable(statement.at, f"the check for {statement.code} fails in most lanes")
    flags = tuple(end for flag in unproved.flags for end in _at_the_ends(state, flag))
    state.body.append(nodes.Assert(dataclasses.replace(unproved, flags=flags), state.mask, is_assumption))


def _at_the_ends(state: State, flag: Array) -> list[Array]:
    """Return the parts of a flag that decide it: a whole row is in bounds if both its ends are."""
    axes = [axis for axis in state.monotone_flags.get(flag, ()) if axis not in state.mask.axes]
    if not axes:
        return [flag]
    axis = max(axes, key=lambda axis: axis.size)
    return [accesses.picked(state, flag, axis, index) for index in (0, axis.size - 1)]


def _mostly_fails(check: Condition, mask: Condition) -> bool:
    """Whether a check fails along most of an axis. If data decide who gets to it, only a long loop counts."""
    axes = check.axes
    if mask.flags or mask.excluded:
        axes = tuple(axis for axis in axes if SERIAL <= axis.place < OUTER and axis.size > _LONG_LOOP)
    return any(
        2 * len(active_range(axis, check.bounds)) < len(active_range(axis, mask.bounds)) for axis in axes
    )


def _load(state: State, statement: ir.Load) -> None:
    loaded = accesses.read(state, statement, accesses.element(state, statement))
    state.define(statement.result, of_array(loaded))


def _store(state: State, statement: ir.Store) -> None:
    address = accesses.element(state, statement)
    value = state.operand(statement.value)
    axes = union(address.axes, value.axes, state.mask.axes)
    accesses.write(state, statement, address, value, tuple(axis for axis in axes if is_element(axis)))


def _atomic(state: State, statement: ir.Atomic) -> None:
    address = accesses.element(state, statement)
    operands = tuple(map(state.operand, statement.inputs))
    is_used = statement.result in state.analysis.used
    old = accesses.update(state, statement, address, statement.op, operands, is_used=is_used)
    if old:
        state.define(statement.result, of_array(old))


def _in_warp(state: State, statement: ir.WarpFunction) -> None:
    threads = state.lanes.warp
    if threads is None:
        raise Unsuitable(statement.at, "no axis runs over the threads of a warp")
    if threads.size % ir.WARP_SIZE == 0:  # with an axis for one warp, its result is computed once
        state.divisions.append(Division(along(threads), ir.WARP_SIZE))
    inputs = tuple(map(state.operand, statement.operands()))
    axes = without_serial(union((threads,), state.mask.axes, *(each.axes for each in inputs)))
    if threads.size <= ir.WARP_SIZE and not isinstance(statement, ir.Shuffle):
        axes = tuple(axis for axis in axes if axis != threads)
    result = Array(statement.result.dtype, axes)
    state.body.append(nodes.InWarp(result, statement, threads, inputs, state.mask))
    state.define(statement.result, of_array(result))


def _barrier(state: State, statement: ir.Barrier) -> None:
    """Emit nothing, since lanes advance together. But all that meet at the barrier must share one mask."""
    meeting = THREAD if state.threads else BLOCK
    if any(meeting in axis.sources for axis in state.mask.axes):
        raise Unsuitable(statement.at, "some lanes may not reach this barrier")


def _nothing(state: State, statement: ir.Sync | ir.Invalidate) -> None:
    """Emit nothing, since only the checker needs these statements."""


def _if(state: State, statement: ir.If) -> None:
    entered = state.mask
    condition = state.condition(statement.condition)
    may_leave = bool(ir.escapes((statement,)))
    state.mask = entered & condition
    _follow(state, statement.then)
    after_then = state.mask
    if statement.otherwise or may_leave:
        state.mask = entered & ~condition
        _follow(state, statement.otherwise)
    state.mask = after_then | state.mask if may_leave else entered


def _where(state: State, statement: ir.Where) -> None:
    mask = state.mask & state.condition(statement.mask)
    if mask is NEVER:  # the body is skipped, but what follows may still select among its results
        for inner in ir.walk(statement.body):
            for variable in inner.results():
                zero = state.constant(ir.Const(0, variable.dtype))
                state.variables.setdefault(variable, Binding(zero, state.mask))
    with state.masked(mask):
        _follow(state, statement.body)


def _scope(state: State, statement: ir.Scope) -> None:
    entered = state.mask
    _follow(state, statement.body)
    arriving = state.exits.pop(statement.label, NEVER)
    state.mask = state.mask | arriving if ir.escapes((statement,)) else entered


def _exit(state: State, statement: ir.Exit) -> None:
    state.leave(statement.label)


def _launch(state: State, launch: ir.Launch) -> None:
    entry = state.fork()
    entry.threads = Axis(THREAD, launch.threads)
    entry.lanes = state.lanes.with_threads(entry.threads)
    try:
        *_, inner = layouts.evaluations(entry, lambda inner: _follow(inner, launch.body))
    except Unsuitable as refusal:
        _leave_to_grid(state, launch, refusal.declined)
    else:
        state.body += inner.body


def _leave_to_grid(state: State, launch: ir.Launch, declined: Declined) -> None:
    layout = state.analysis.layout
    statements = list(ir.walk(launch.body))
    used = dict.fromkeys(variable for statement in statements for variable in statement.uses())
    inputs = {variable: state.operand(variable) for variable in used if variable in state.variables}
    accessed = tuple(layout[view.allocation] for statement in statements for _, view in statement.effects())
    written = tuple(written_by(launch.body, layout))
    state.body.append(nodes.OnGrid(launch, declined, state.block, inputs, state.mask, accessed, written))


_HANDLERS: dict[type[ir.Statement], Callable[[State, Any], None]] = {
    ir.Let: _let,
    ir.Assign: _assign,
    ir.Apply: _apply,
    ir.Cast: _convert,
    ir.Bitcast: _convert,
    ir.Select: _select,
    ir.Call: tiles.call,
    ir.Unstack: _unstack,
    ir.Iota: _iota,
    ir.CreateMask: tiles.create_mask,
    ir.Position: _position,
    ir.Require: _require,
    ir.Load: _load,
    ir.Store: _store,
    ir.Atomic: _atomic,
    ir.ReadRegion: tiles.read_region,
    ir.WriteRegion: tiles.write_region,
    ir.Invalidate: _nothing,
    ir.Transfer: tiles.transfer,
    ir.Fill: tiles.fill,
    ir.Vote: _in_warp,
    ir.Shuffle: _in_warp,
    ir.WarpReduce: _in_warp,
    ir.Barrier: _barrier,
    ir.Sync: _nothing,
    ir.If: _if,
    ir.Where: _where,
    ir.Scope: _scope,
    ir.Exit: _exit,
    ir.For: loops.for_loop,
    ir.While: loops.while_loop,
    ir.Instruction: tiles.instruction,
    ir.Launch: _launch,
}
