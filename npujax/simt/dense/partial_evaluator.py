"""Turns the IR into a dense program. It follows each statement once, for all lanes, and imports no JAX.

Control flow becomes masks: both arms of a branch are followed, each with the lanes that take it. Whatever is
static is computed here, and the rest is emitted as nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer, written_by
from npujax.ops.dtypes import BOOL
from npujax.simt.declined import Declined
from npujax.simt.dense import accesses, loops, nodes, tiles
from npujax.simt.dense.conditions import NEVER, Array
from npujax.simt.dense.indices import LARGEST, Axis, StaticIndex, along, union
from npujax.simt.dense.interchange import interchanged
from npujax.simt.dense.liveness import without_unused
from npujax.simt.dense.shaping import shaped
from npujax.simt.dense.state import (
    BLOCK,
    THREAD,
    Binding,
    LaunchConfig,
    NeedsMemory,
    State,
    Unsuitable,
    is_element,
)
from npujax.simt.dense.values import of_array
from npujax.simt.dense.write_patterns import overwritten, summed

MAX_STATEMENTS = 200_000  # the most statements to follow over all attempts, which takes a second or two

_REASONS: dict[type[ir.Statement], str] = {
    ir.While: "it has a `while` loop",
    ir.Print: "it prints",
    ir.Dump: "it prints",
}


@dataclass(frozen=True, eq=False)
class DenseProgram:
    body: nodes.Body
    scalars: dict[ir.Var, Array]  # the arguments that are not taken as constants
    overwritten: frozenset[Buffer]  # wholly written and never read: see `write_patterns`
    summed: frozenset[Buffer]  # changed only by atomic sums: see `write_patterns`
    shaped: frozenset[Array]  # these are materialised before they are stored

    @property
    def fallbacks(self) -> dict[ir.Launch, Declined]:
        """The launches that are left to the grid, and why."""
        return {
            node.launch: node.declined for node in nodes.walk(self.body) if isinstance(node, nodes.OnGrid)
        }


def partially_evaluate(analysis: Analysis, config: LaunchConfig) -> DenseProgram | Declined:
    """Return the dense program of a kernel, or the reason why it has none."""
    if len(analysis.module.cores) > 1:
        return Declined("each block has several cores")
    if analysis.may_wait:
        waiting = [loop for loop, watch in analysis.watches.items() if watch.buffers]
        first, *_ = waiting or analysis.block_barriers
        return Declined("lanes may have to wait for each other here", first.at)
    budget = iter(range(MAX_STATEMENTS))
    # A tile whose single elements are accessed cannot be a register (see `tiles`). Any other tile starts as
    # one, and moves to memory for the next attempt if a read cannot be served from a register.
    elements = (each for each in analysis.statements if isinstance(each, ir.Load | ir.Store | ir.Atomic))
    in_memory = frozenset(analysis.layout[statement.view.allocation] for statement in elements)
    while True:
        try:
            program = _attempt(analysis, config, in_memory, budget)
        except NeedsMemory as need:
            in_memory |= {need.buffer}
        except Unsuitable as refusal:
            return refusal.declined
        else:
            return _all_on_grid(program, config) or program


def _all_on_grid(program: DenseProgram, config: LaunchConfig) -> Declined | None:
    """Return why a launch is left to the grid, if nothing but scalar code would remain for this engine."""
    if any(nodes.lanes_of(access) > config.blocks for access in nodes.accesses(program.body)):
        return None
    return next(iter(program.fallbacks.values()), None)


def _attempt(
    analysis: Analysis, config: LaunchConfig, in_memory: frozenset[Buffer], budget: Iterator[int]
) -> DenseProgram:
    module = analysis.module
    grid = (Axis(BLOCK, config.blocks),)
    state = State(
        module.at,
        analysis=analysis,
        config=config,
        evaluate=_follow,
        budget=budget,
        in_memory=in_memory,
        grid=grid,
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
    body = without_unused(interchanged(state), set())
    return DenseProgram(body, scalars, overwritten(body, state.cells), summed(body), shaped(body))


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


def _iota(state: State, statement: ir.Iota) -> None:
    state.define(statement.result, along(state.axes_of(statement.result.shape)[statement.axis]))


def _position(state: State, statement: ir.Position) -> None:
    positions = {
        ir.Coordinate.THREAD: along(state.grid[-1]),
        ir.Coordinate.CORE: StaticIndex(0),
        ir.Coordinate.BLOCK: along(state.block),
        ir.Coordinate.BLOCK_COUNT: StaticIndex(state.block.size),
    }
    state.define(statement.result, positions[statement.of])


def _require(state: State, statement: ir.Require) -> None:
    unproved = state.condition(statement.condition).beyond(state.mask)
    if unproved.bounds and not state.mask.flags:
        # It most likely faults, and the grid stops there at once.
        raise Unsuitable(statement.at, f"the check for {statement.code} cannot be proved to pass")
    if not unproved.is_always:
        state.body.append(nodes.Assert(state.array(unproved, BOOL), state.mask_array(state.mask)))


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
    inputs = tuple(map(state.operand, statement.operands()))
    threads = state.grid[-1]
    lanes = tuple(sorted({*state.lanes, threads}))
    result = Array(statement.result.dtype, state.lanes)
    state.body.append(nodes.InWarp(statement, lanes, threads, inputs, state.mask_array(state.mask), result))
    state.define(statement.result, of_array(result))


def _barrier(state: State, statement: ir.Barrier) -> None:
    """Emit nothing, since lanes advance together. But all that meet at the barrier must share one mask."""
    if state.grid[-1] in state.mask.axes:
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
        state.mask = entered & state.negated(condition)
        _follow(state, statement.otherwise)
    state.mask = state.either(after_then, state.mask) if may_leave else entered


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
    state.mask = state.either(state.mask, arriving) if ir.escapes((statement,)) else entered


def _exit(state: State, statement: ir.Exit) -> None:
    state.exits[statement.label] = state.either(state.exits.get(statement.label, NEVER), state.mask)
    state.mask = NEVER


def _launch(state: State, launch: ir.Launch) -> None:
    inner = state.fork()
    inner.grid += (Axis(THREAD, launch.threads),)
    try:
        _follow(inner, launch.body)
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
    mask = state.mask_array(state.mask)
    state.body.append(nodes.OnGrid(launch, declined, state.block, inputs, mask, accessed, written))


_HANDLERS: dict[type[ir.Statement], Callable[[State, Any], None]] = {
    ir.Let: _let,
    ir.Assign: _assign,
    ir.Apply: _apply,
    ir.Cast: _convert,
    ir.Bitcast: _convert,
    ir.Select: _select,
    ir.Call: tiles.call,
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
    ir.Instruction: tiles.instruction,
    ir.Launch: _launch,
}
