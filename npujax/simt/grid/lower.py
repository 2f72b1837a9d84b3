"""Runs a program: each statement for one lane under its mask, and the two `vmap`s that make the grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis import Fault
from npujax.kernel.analysis.buffers import written_by
from npujax.ops.faults import NO_FAULT, Faults, Outcome
from npujax.simt.grid import arithmetic, atomics, loops, notes, printing, tile_rules, tiles, turns, warps
from npujax.simt.grid.buffers import initial_memory, output_cells, released
from npujax.simt.grid.fences import Reads
from npujax.simt.grid.lanes import BLOCK, THREAD, Lane, Run, initial_status


def run_grid(run: Run, arguments: Sequence[jax.Array], recording: Any = 0) -> Outcome:
    """Return the final value of each output or, if traced, `recording` and each probe's record."""
    analysis, program = run.analysis, run.analysis.module
    memory = initial_memory(run, arguments)
    values: dict[Any, jax.Array] = {
        parameter.holds: run.numerics.encode(argument, parameter.dtype)
        for parameter, argument in zip(program.parameters, arguments, strict=True)
        if isinstance(parameter.holds, ir.Var)
    }

    def block_program(block: jax.Array) -> Any:
        lane = Lane(
            run,
            block,
            None,
            1,
            jnp.bool_(True),
            values,
            memory,
            initial_status(analysis, recording),
            jnp.int32(0),
        )
        if run.takes_turns:
            lane.values |= _blank_state(run, program.body, ())
            loops.rounds(lane, program.body, execute)
        else:
            execute(lane, program.body)
        lane.settle()
        return output_cells(run, lane.memory), lane.status

    final, status = jax.vmap(block_program, out_axes=None, axis_name=BLOCK)(lax.iota(np.int32, run.blocks))
    if run.traces:
        return Outcome(
            (status.recording, *status.probes.values()),
            Faults(status.site, status.details, analysis.describe),
        )
    results = released(run, final)
    if run.is_fast:
        return Outcome(results, None, status.site != NO_FAULT)
    return Outcome(results, Faults(status.site, status.details, analysis.describe))


def _blank_state(run: Run, body: ir.Body, shape: tuple[int, ...]) -> dict[Any, jax.Array]:
    """Room for every variable, since a parked lane must keep them all."""
    state: dict[Any, jax.Array] = {}
    for statement in body:
        state |= {v: jnp.zeros(shape, run.numerics.encoded_type(v.dtype)) for v in statement.results()}
        inner_shape = (statement.threads,) if isinstance(statement, ir.Launch) else shape
        if isinstance(statement, ir.Launch):
            state[statement] = jnp.zeros(inner_shape, np.int32)
        for inner in statement.bodies():
            state |= _blank_state(run, inner, inner_shape)
    return state


def execute(lane: Lane, body: ir.Body) -> None:
    for statement in body:
        if isinstance(statement, ir.Apply | ir.Cast) and not lane.run.needs(statement.result):
            encoded_type = lane.run.numerics.encoded_type(statement.result.dtype)
            lane.define(statement.result, np.zeros((), encoded_type))  # type: ignore[arg-type]
        else:
            _HANDLERS[type(statement)](lane, statement)


def _launch(lane: Lane, launch: ir.Launch) -> None:
    run, starting = lane.run, lane.active
    notes.signal(lane, launch)
    buffers = written_by(launch.body, run.analysis.layout)
    kept = loops.state_of(launch.body) if run.takes_turns else []
    waiting = (
        jnp.where(turns.wake(lane, launch), jnp.abs(lane.values[launch]), 0) if run.takes_turns else None
    )
    lane.settle()

    def thread_program(thread: jax.Array, own: list[jax.Array], waiting: jax.Array | None) -> Any:
        inner = dataclasses.replace(
            lane,
            thread=thread,
            threads=launch.threads,
            active=starting,
            values=lane.values | dict(zip(kept, own, strict=True)),
            memory=dict(lane.memory),
            waiting=jnp.int32(0) if waiting is None else waiting,
            exits={},
            doubts=[],
            checks=[],
            notes=[],
            probes=[],
            reads=Reads(),
        )
        execute(inner, launch.body)
        inner.settle()
        return ([inner.values[key] for key in kept], inner.waiting), (
            [inner.memory[b] for b in buffers],
            inner.status,
        )

    grid = jax.vmap(thread_program, out_axes=(0, None), axis_name=THREAD)
    own = [lane.values[key] for key in kept]
    (own, waiting), (cells, lane.status) = grid(lax.iota(np.int32, launch.threads), own, waiting)
    lane.memory |= zip(buffers, cells, strict=True)
    if run.takes_turns:
        lane.values |= zip(kept, own, strict=True)
        lane.values[launch] = jnp.where(lane.active, waiting, lane.values[launch])
        turns.park(lane, launch, waiting.any())
    notes.signal(lane, launch)


def _if(lane: Lane, statement: ir.If) -> None:
    entered, condition = lane.active, lane.get(statement.condition)
    lane.active = entered & condition
    execute(lane, statement.then)
    after_then, lane.active = lane.active, entered & ~condition
    execute(lane, statement.otherwise)
    lane.active = entered if _all_come_out(lane, statement) else lane.active | after_then


def _scope(lane: Lane, statement: ir.Scope) -> None:
    entered = lane.active
    execute(lane, statement.body)
    lane.arrive(statement.label)
    if _all_come_out(lane, statement):
        lane.active = entered


def _all_come_out(lane: Lane, statement: ir.Statement) -> bool:
    """Then the mask from before will do, which is simpler and may be the same for all lanes."""
    return not lane.run.takes_turns and not ir.escapes((statement,))


def _position(lane: Lane, statement: ir.Position) -> None:
    position = {"thread": lane.thread, "block": lane.block, "block_count": lane.run.blocks}[statement.of]
    lane.define(statement.result, jnp.asarray(position).astype(statement.result.dtype.numpy))


def _require(lane: Lane, statement: ir.Require) -> None:
    if lane.run.can_fault:
        failing = lane.active & ~lane.get(statement.condition)
        lane.fault(statement, Fault.OWN, failing, *map(lane.get, statement.values))


def _load(lane: Lane, statement: ir.Load) -> None:
    access, address = lane.access(statement.view, statement), lane.address(statement.view, statement.index)
    notes.elements(lane, statement, statement.view, "read", address)
    lane.define(statement.result, lane.read(access, address))


def _store(lane: Lane, statement: ir.Store) -> None:
    address = lane.address(statement.view, statement.index)
    notes.elements(lane, statement, statement.view, "write", address)
    lane.write(statement, statement.view, lane.active, address, lane.for_memory(statement.value))


_HANDLERS: dict[type[ir.Statement], Callable[[Lane, Any], None]] = {
    ir.Let: lambda lane, statement: lane.define(statement.result, lane.get(statement.value)),
    ir.Assign: lambda lane, statement: lane.assign(statement.result, lane.get(statement.value)),
    ir.Apply: arithmetic.apply,
    ir.Cast: arithmetic.cast,
    ir.Bitcast: arithmetic.bitcast,
    ir.Position: _position,
    ir.Require: _require,
    ir.Probe: Lane.probe,
    ir.Load: _load,
    ir.Store: _store,
    ir.Atomic: atomics.atomic,
    ir.Vote: warps.vote,
    ir.Shuffle: warps.shuffle,
    ir.WarpReduce: warps.reduce,
    ir.Barrier: turns.barrier,
    ir.Sync: lambda lane, statement: notes.signal(lane, statement, *map(lane.get, statement.ids)),
    ir.Transfer: tiles.transfer,
    ir.Fill: tiles.fill,
    ir.TileApply: tile_rules.tile_apply,
    ir.Print: printing.print_values,
    ir.Dump: printing.dump,
    ir.If: _if,
    ir.Scope: _scope,
    ir.Exit: lambda lane, statement: lane.leave(statement.label, lane.active),
    ir.While: partial(loops.while_loop, execute=execute),
    ir.For: partial(loops.for_loop, execute=execute),
    ir.Launch: _launch,
}
