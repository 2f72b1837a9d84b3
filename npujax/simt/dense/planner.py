"""The pass from the IR to nodes: it follows each statement once, for all lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BOOL
from npujax.simt.dense import accesses, loops, nodes, tiles
from npujax.simt.dense.conditions import NEVER, Array
from npujax.simt.dense.coverage import overwritten, summed
from npujax.simt.dense.known import LARGEST, Axis, Known, along
from npujax.simt.dense.liveness import without_unused
from npujax.simt.dense.shaping import shaped
from npujax.simt.dense.state import BLOCK, THREAD, NeedsMemory, Setting, State, Unsuitable
from npujax.simt.dense.straightening import straightened
from npujax.simt.dense.values import of_array

MAX_STATEMENTS = 100_000  # that are followed, over all tries; a second or two


@dataclass(frozen=True, eq=False)
class Plan:
    body: nodes.Body
    scalars: dict[ir.Var, Array]  # the arguments that are not taken as constants
    overwritten: frozenset[Buffer]  # a NaN in these is looked for once, at the end
    summed: frozenset[Buffer]  # a tiny float in these is looked for once, at the start
    shaped: frozenset[Array]


def plan(analysis: Analysis, setting: Setting) -> Plan | None:
    """None for a kernel that waits, prints, leaves a loop early, aliases types, or surely faults."""
    if analysis.takes_turns or not all(type(statement) in _HANDLERS for statement in analysis.statements):
        return None
    fuel = iter(range(MAX_STATEMENTS))
    elements = (s for s in analysis.statements if isinstance(s, ir.Load | ir.Store | ir.Atomic))
    in_memory = frozenset(analysis.layout[statement.view.allocation] for statement in elements)
    while True:
        try:
            return _attempt(analysis, setting, in_memory, fuel)
        except NeedsMemory as need:
            in_memory |= {need.buffer}
        except Unsuitable:
            return None


def steering_scalars(analysis: Analysis) -> list[ir.Var]:
    """The integer arguments that an address, a branch, a check or a loop's bounds depend on."""
    sources: dict[ir.Var, list[ir.Var]] = {}
    pending: list[ir.Var] = []
    for statement in analysis.statements:
        if isinstance(statement, ir.Let | ir.Assign | ir.Apply | ir.Cast):
            is_exact = not statement.result.dtype.is_float
            sources.setdefault(statement.result, []).extend(statement.uses() if is_exact else ())
        elif isinstance(statement, ir.Store | ir.Atomic):
            pending += [x for x in (statement.view.offset, *statement.index) if isinstance(x, ir.Var)]
        else:
            pending += statement.uses()
    steering: set[ir.Var] = set()
    while pending:
        steering.add(variable := pending.pop())
        pending += sources.pop(variable, ())
    scalars = (parameter.holds for parameter in analysis.module.parameters)
    return [x for x in scalars if isinstance(x, ir.Var) and x in steering and x.dtype.kind in ("int", "uint")]


def _attempt(analysis: Analysis, setting: Setting, in_memory: frozenset[Buffer], fuel: Any) -> Plan:
    program, grid = analysis.module, (Axis(BLOCK, setting.blocks),)
    state = State(
        program.at,
        analysis=analysis,
        setting=setting,
        plan=_follow,
        fuel=fuel,
        in_memory=in_memory,
        grid=grid,
    )
    constants = {variable: number for variable, number in setting.scalars if abs(number) < LARGEST}
    variables = [parameter.holds for parameter in program.parameters if isinstance(parameter.holds, ir.Var)]
    scalars = {v: Array(v.dtype, is_stored=True) for v in variables if v not in constants}
    for variable in variables:
        state.define(
            variable, of_array(scalars[variable]) if variable in scalars else Known(constants[variable])
        )
    _follow(state, program.body)
    body = without_unused(straightened(state), set())
    return Plan(body, scalars, overwritten(body, state.cells), summed(body), shaped(body))


def _follow(state: State, body: ir.Body) -> None:
    for statement in body:
        if state.mask is NEVER:
            return
        if next(state.fuel, None) is None:
            raise Unsuitable
        state.at = statement.at
        _HANDLERS[type(statement)](state, statement)


def _apply(state: State, statement: ir.Apply) -> None:
    operands, dtype = map(state.get, statement.inputs), statement.inputs[0].dtype
    state.define(statement.result, state.apply(statement.op, dtype, *operands, result=statement.result.dtype))


def _convert(state: State, statement: ir.Cast | ir.Bitcast) -> None:
    state.define(statement.result, state.convert(statement, state.get(statement.value)))


def _position(state: State, statement: ir.Position) -> None:
    axis = state.grid[-1] if statement.of == "thread" else state.block
    state.define(statement.result, Known(axis.size) if statement.of == "block_count" else along(axis))


def _require(state: State, statement: ir.Require) -> None:
    unproved = state.condition(statement.condition).beyond(state.mask)
    if unproved.bounds and not state.mask.flags:
        raise Unsuitable  # it most likely faults, and the grid stops there at once
    if not unproved.is_always:
        state.body.append(nodes.Check(state.array(unproved, BOOL), state.flag(state.mask)))


def _load(state: State, statement: ir.Load) -> None:
    state.define(
        statement.result, of_array(accesses.read(state, statement, accesses.element(state, statement)))
    )


def _store(state: State, statement: ir.Store) -> None:
    accesses.write(state, statement, accesses.element(state, statement), state.operand(statement.value))


def _atomic(state: State, statement: ir.Atomic) -> None:
    address, operands = accesses.element(state, statement), tuple(map(state.operand, statement.inputs))
    is_used = statement.result in state.analysis.used
    if old := accesses.update(state, statement, address, statement.op, operands, is_used=is_used):
        state.define(statement.result, of_array(old))


def _in_warp(state: State, statement: ir.Vote | ir.Shuffle | ir.WarpReduce) -> None:
    (result,) = tiles.borrow(state, statement, {}, [(statement.result.dtype, ())])
    state.define(statement.result, of_array(result))


def _barrier(state: State, statement: ir.Barrier) -> None:
    """Lanes advance together, so it is enough that all who meet there share one mask."""
    if state.grid[-1] in state.mask.axes:
        raise Unsuitable


def _if(state: State, statement: ir.If) -> None:
    entered, condition, after = state.mask, state.condition(statement.condition), []
    may_leave = bool(ir.escapes((statement,)))
    state.mask = entered & condition
    _follow(state, statement.then)
    after.append(state.mask)
    if statement.otherwise or may_leave:
        state.mask = entered & state.negated(condition)
        _follow(state, statement.otherwise)
    state.mask = state.either(after[0], state.mask) if may_leave else entered


def _scope(state: State, statement: ir.Scope) -> None:
    entered = state.mask
    _follow(state, statement.body)
    arriving = state.exits.pop(statement.label, NEVER)
    state.mask = state.either(state.mask, arriving) if ir.escapes((statement,)) else entered


def _exit(state: State, statement: ir.Exit) -> None:
    state.exits[statement.label] = state.either(state.exits.get(statement.label, NEVER), state.mask)
    state.mask = NEVER


def _launch(state: State, launch: ir.Launch) -> None:
    inner = state.fork()
    inner.grid += (Axis(THREAD, launch.threads),)
    _follow(inner, launch.body)
    state.body += inner.body


_HANDLERS: dict[type[ir.Statement], Callable[[State, Any], None]] = {
    ir.Let: lambda state, statement: state.define(statement.result, state.get(statement.value)),
    ir.Assign: lambda state, statement: state.assign(statement.result, state.get(statement.value)),
    ir.Apply: _apply,
    ir.Cast: _convert,
    ir.Bitcast: _convert,
    ir.Position: _position,
    ir.Require: _require,
    ir.Load: _load,
    ir.Store: _store,
    ir.Atomic: _atomic,
    ir.Vote: _in_warp,
    ir.Shuffle: _in_warp,
    ir.WarpReduce: _in_warp,
    ir.Barrier: _barrier,
    ir.Sync: lambda state, statement: None,
    ir.Transfer: tiles.transfer,
    ir.Fill: tiles.fill,
    ir.TileApply: tiles.tile_apply,
    ir.If: _if,
    ir.Scope: _scope,
    ir.Exit: _exit,
    ir.For: loops.for_loop,
    ir.Launch: _launch,
}
