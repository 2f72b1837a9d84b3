"""Runs a module: each statement for one lane under its mask, and the two `vmap`s that make the grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.ops.arrays import Encoded
from npujax.ops.faults import Faults, Outcome
from npujax.simt.common.buffers import Memory, decoded_outputs, initial_memory, output_cells, scalar_arguments
from npujax.simt.common.run import Run
from npujax.simt.grid import (
    accesses,
    compute,
    cores,
    flags,
    loops,
    printing,
    register_tracing,
    reporting,
    scheduling,
    skipping,
    tiles,
    tracing,
    warps,
)
from npujax.simt.grid.addressing import size
from npujax.simt.grid.lane import THREAD, Lane, Status
from npujax.simt.grid.lean import lean
from npujax.simt.grid.repetition import variables_set_by
from npujax.targets import CoreKind


def run_grid(run: Run, arguments: Sequence[jax.Array], recording: Any = 0) -> Outcome:
    """Return the final value of each output or, if traced, `recording` and each probe's record."""
    describe = run.analysis.describe
    run = lean(run)
    scalars = scalar_arguments(run, arguments)
    memory = initial_memory(run, arguments)
    memory, status = cores.run_cores(run, scalars, memory, Status.initial(run, recording), execute)
    cells = output_cells(run, memory)
    faults = Faults(status.site, status.details, describe)
    if run.traces:
        return Outcome((status.recording, *status.probes.values()), faults)
    if run.is_fast:
        return Outcome(decoded_outputs(run, cells), None, faults.failed)
    return Outcome(decoded_outputs(run, cells), faults)


def run_launch(
    run: Run,
    launch: ir.Launch,
    active: jax.Array,
    values: dict[ir.Var, Encoded],
    memory: Memory,
    steps: jax.Array,
) -> tuple[Memory, Status]:
    """Run one launch for the dense engine, and return the buffers that it writes and its status.

    `active` and `values` have an element for each core. Earlier launches have spent `steps` of `max_steps`.
    """

    def step(lane: Lane, is_active: jax.Array, own_values: list[Encoded]) -> None:
        lane.active = is_active
        lane.values |= zip(values, own_values, strict=True)
        _launch(lane, launch)

    status = Status.initial(run)._replace(steps=steps)
    own = (active, list(values.values()))
    memory, status, _ = cores.on_cores(run, CoreKind.VECTOR, memory, status, step, *own)
    return {buffer: memory[buffer] for buffer in written_by(launch.body, run.analysis.layout)}, status


def execute(lane: Lane, body: ir.Body) -> None:
    if not lane.may_suspend or lane.thread is not None:
        _execute_each(lane, body)
        return
    for is_segment, part in lane.run.analysis.suspension.parts(body):
        if is_segment:
            lane.may_suspend = False
            skipping.unless_idle(lane, part, _execute_each)
            lane.may_suspend = True
        else:
            _execute_each(lane, part)


def _execute_each(lane: Lane, body: ir.Body) -> None:
    for statement in body:
        if register_tracing.is_skipped(lane, statement):
            continue
        if isinstance(statement, _SKIPPABLE) and not any(map(lane.run.needs, statement.results())):
            compute.skip(lane, statement)
        else:
            HANDLERS[type(statement)](lane, statement)
        if lane.run.traces:
            register_tracing.observe(lane, statement)


def _launch(lane: Lane, launch: ir.Launch) -> None:
    run = lane.run
    is_starting = lane.active
    tracing.signal(lane, launch)
    buffers = written_by(launch.body, run.analysis.layout)
    # Threads that may be suspended keep their variables in the core's lane, with an element for each.
    kept = variables_set_by(launch.body) if lane.may_suspend else []
    waiting = None
    if lane.may_suspend:
        waiting = jnp.where(scheduling.resume(lane, launch), jnp.abs(lane.threads_waiting[launch]), 0)
    reporting.flush(lane)

    def thread_program(thread: jax.Array, own: list[Encoded], own_waiting: jax.Array | None) -> Any:
        inner = lane.nested(thread=thread, threads=launch.threads, active=is_starting)
        inner.waiting = jnp.int32(0) if own_waiting is None else own_waiting
        inner.values.update(zip(kept, own, strict=True))
        execute(inner, launch.body)
        reporting.flush(inner)
        private = ([inner.values[variable] for variable in kept], inner.waiting)
        shared = ([inner.memory[buffer] for buffer in buffers], inner.status)
        return private, shared

    on_all_threads = jax.vmap(thread_program, out_axes=(0, None), axis_name=THREAD)
    own_values = [lane.values[variable] for variable in kept]
    private, shared = on_all_threads(lax.iota(np.int32, launch.threads), own_values, waiting)
    cells, lane.status = shared
    lane.memory |= zip(buffers, cells, strict=True)
    if lane.may_suspend:
        own_values, waiting = private
        lane.values |= zip(kept, own_values, strict=True)
        lane.threads_waiting[launch] = jnp.where(lane.active, waiting, lane.threads_waiting[launch])
        scheduling.suspend(lane, launch, waiting.any())
    tracing.signal(lane, launch)


def _instruction(lane: Lane, instruction: ir.Instruction) -> None:
    entered = lane.active
    outer_variables = set(lane.values)
    if lane.run.traces:  # the checker must not hear of an instruction that is not issued
        for count in instruction.extent:
            lane.active &= size(lane, count) > 0
    if lane.run.traces and instruction.is_register_code:
        register_tracing.trace_call(lane, instruction, execute)
    else:
        execute(lane, instruction.body)
    lane.active = entered
    for variable in variables_set_by(instruction.body):
        if variable not in outer_variables:
            lane.values.pop(variable, None)


def _where(lane: Lane, statement: ir.Where) -> None:
    outer = lane.elements
    mask = lane.integer(statement.mask)
    lane.elements = mask if outer is None else outer & mask
    execute(lane, statement.body)
    lane.elements = outer


def _if(lane: Lane, statement: ir.If) -> None:
    entered = lane.active
    condition = lane.integer(statement.condition)
    lane.active = entered & condition
    _arm(lane, statement.then)
    after_then = lane.active
    lane.active = entered & ~condition
    _arm(lane, statement.otherwise)
    lane.active = entered if _all_come_out(lane, statement) else lane.active | after_then


def _arm(lane: Lane, body: ir.Body) -> None:
    if lane.may_suspend:
        execute(lane, body)
    else:
        skipping.unless_idle(lane, body, execute)


def _scope(lane: Lane, statement: ir.Scope) -> None:
    entered = lane.active
    execute(lane, statement.body)
    lane.arrive(statement.label)
    if _all_come_out(lane, statement):
        lane.active = entered


def _all_come_out(lane: Lane, statement: ir.Statement) -> bool:
    """Whether the mask after a statement is the one before it, which is simpler and often uniform."""
    return not lane.may_suspend and not ir.escapes((statement,))


def _exit(lane: Lane, statement: ir.Exit) -> None:
    lane.leave(statement.label, lane.active)


_SKIPPABLE = (ir.Apply, ir.Cast, ir.Bitcast, ir.Select, ir.Iota, ir.CreateMask, ir.Call)
HANDLERS: dict[type[ir.Statement], Callable[[Lane, Any], None]] = {
    ir.Let: compute.let,
    ir.Assign: compute.assign,
    ir.Apply: compute.apply,
    ir.Cast: compute.cast,
    ir.Bitcast: compute.bitcast,
    ir.Select: compute.select,
    ir.Call: compute.call,
    ir.Unstack: compute.unstack,
    ir.Iota: compute.iota,
    ir.CreateMask: compute.create_mask,
    ir.Position: compute.position,
    ir.Require: reporting.require,
    ir.Probe: reporting.probe,
    ir.Load: accesses.load,
    ir.Store: accesses.store,
    ir.Atomic: accesses.atomic,
    ir.ReadRegion: tiles.read_region,
    ir.WriteRegion: tiles.write_region,
    ir.Invalidate: tiles.invalidate,
    ir.Transfer: tiles.transfer,
    ir.Fill: tiles.fill,
    ir.Vote: warps.vote,
    ir.Shuffle: warps.shuffle,
    ir.WarpReduce: warps.reduce,
    ir.Barrier: flags.barrier,
    ir.GridBarrier: scheduling.grid_barrier,
    ir.Sync: flags.sync,
    ir.Print: printing.print_values,
    ir.Dump: printing.dump,
    ir.If: _if,
    ir.Where: _where,
    ir.Scope: _scope,
    ir.Exit: _exit,
    ir.While: partial(loops.while_loop, execute=execute),
    ir.For: partial(loops.for_loop, execute=execute),
    ir.Instruction: _instruction,
    ir.Launch: _launch,
}
