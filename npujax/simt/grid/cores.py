"""Runs the cores of a launch: each kind under its own `vmap`, and in rounds if cores may be suspended."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import written_by
from npujax.kernel.analysis.faults import Fault
from npujax.kernel.passes.linking import program_of
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.evaluate import Evaluator
from npujax.ops.faults import NO_FAULT
from npujax.ops.numerics import Path
from npujax.simt.common.buffers import Memory
from npujax.simt.common.loops import differentiable_while
from npujax.simt.common.run import Run
from npujax.simt.grid import reporting
from npujax.simt.grid.lane import CORE, Execute, Lane, Status
from npujax.simt.grid.repetition import read_order
from npujax.targets import CoreKind

Values = dict[ir.Var, Encoded]


class _Suspended(NamedTuple):
    """What the cores of one kind keep from round to round. Each array has an entry for each of them."""

    waiting: jax.Array
    values: list[Encoded]
    threads_waiting: list[jax.Array]


class _Round(NamedTuple):
    is_first: jax.Array
    suspended: list[_Suspended]  # by kind
    written: list[jax.Array]
    status: Status


def on_cores(
    run: Run, kind: CoreKind, memory: Memory, status: Status, step: Callable[..., Any], *own: Any
) -> tuple[Memory, Status, Any]:
    """Call `step(lane, *own)` for all cores of a kind. `own` and the result have an entry for each core."""
    numbers = run.cores_of(kind)

    def core_program(core: jax.Array, *arguments: Any) -> Any:
        evaluator = Evaluator(run.numerics)
        lane = Lane(run, evaluator, kind, core, jnp.bool_(True), {}, dict(memory), status, jnp.int32(0))
        result = step(lane, *arguments)
        reporting.flush(lane)
        return result, (list(lane.memory.values()), lane.status)

    cores = lax.iota(np.int32, run.cores) if len(numbers) == run.cores else jnp.asarray(numbers)
    result, (cells, status) = jax.vmap(core_program, out_axes=(0, None), axis_name=CORE)(cores, *own)
    return dict(zip(memory, cells, strict=True)), status, result


def run_cores(
    run: Run, scalars: Values, memory: Memory, status: Status, execute: Execute
) -> tuple[Memory, Status]:
    """Run every core to its end, or until a fault."""
    module = run.analysis.module
    programs = {kind: program_of(module.body, kind) for kind in module.cores}
    if run.may_suspend:
        return _in_rounds(run, programs, scalars, memory, status, execute)

    def whole(program: ir.Body, lane: Lane) -> None:
        lane.values |= scalars
        execute(lane, program)

    for kind, program in programs.items():
        memory, status, _ = on_cores(run, kind, memory, status, partial(whole, program))
    return memory, status


def _in_rounds(
    run: Run,
    programs: dict[CoreKind, ir.Body],
    scalars: Values,
    memory: Memory,
    status: Status,
    execute: Execute,
) -> tuple[Memory, Status]:
    """Run the kinds of core in turn, again and again, until no core is suspended."""
    body = run.analysis.module.body
    buffers = written_by(body, run.analysis.layout)

    def one_turn(program: ir.Body, is_first: jax.Array, lane: Lane, before: _Suspended) -> _Suspended:
        variables = _kept_variables(run, program)
        launches = _suspending_launches(run, program)
        lane.may_suspend = True
        lane.active = is_first
        lane.waiting = before.waiting
        lane.values |= scalars | dict(zip(variables, before.values, strict=True))
        lane.threads_waiting = dict(zip(launches, before.threads_waiting, strict=True))
        lane.reads = read_order(lane, buffers)
        execute(lane, program)
        values = [lane.math.for_arithmetic(lane.values[variable]) for variable in variables]
        return _Suspended(jnp.abs(lane.waiting), values, [lane.threads_waiting[each] for each in launches])

    def one_round(state: _Round) -> _Round:
        own_memory = memory | dict(zip(buffers, state.written, strict=True))
        status = state.status
        suspended = []
        for (kind, program), before in zip(programs.items(), state.suspended, strict=True):
            turn = partial(one_turn, program, state.is_first)
            own_memory, status, after = on_cores(run, kind, own_memory, status, turn, before)
            suspended.append(after)
        idle_rounds = jnp.where(status.advanced, np.int32(0), status.idle_rounds + 1)
        status = status._replace(idle_rounds=idle_rounds, advanced=jnp.bool_(False))
        return _Round(jnp.bool_(False), suspended, [own_memory[buffer] for buffer in buffers], status)

    def is_going(state: _Round) -> jax.Array:
        return anywhere((state.is_first | _anyone_waits(state)) & (state.status.site == NO_FAULT))

    unstarted = [_unstarted(run, kind, program) for kind, program in programs.items()]
    start = _Round(jnp.bool_(True), unstarted, [memory[buffer] for buffer in buffers], status)
    if run.numerics.path is Path.TANGENT:
        end, limit = differentiable_while(is_going, one_round, start, run.max_gradient_steps)

        def report_unfinished(lane: Lane) -> None:
            reporting.fault(lane, body[-1], Fault.TOO_MANY_GRADIENT_STEPS, _anyone_waits(end), limit)

        _, status, _ = on_cores(run, next(iter(programs)), {}, end.status, report_unfinished)
    else:
        end = lax.while_loop(is_going, one_round, start)
        status = end.status
    return memory | dict(zip(buffers, end.written, strict=True)), _with_stall(status)


def _anyone_waits(state: _Round) -> jax.Array:
    return jnp.concatenate([each.waiting for each in state.suspended]).any()


def _with_stall(status: Status) -> Status:
    """Make the first wait that a traced run has let pass its fault. Any later one may stem from that."""
    if status.stall is None:
        return status
    has_stalled = status.stall[0] != NO_FAULT
    site = jnp.where(has_stalled, status.stall[0], status.site)
    return status._replace(site=site, details=jnp.where(has_stalled, status.stall[1:], status.details))


def _kept_variables(run: Run, program: ir.Body) -> dict[ir.Var, ir.Shape]:
    """Return the variables that a core keeps, with their shapes. In a launch, the threads are an axis."""
    kept = run.analysis.suspension.kept
    shapes = {
        each: each.shape for statement in ir.walk(program) for each in statement.results() if each in kept
    }
    for launch in _suspending_launches(run, program):
        results = (each for statement in ir.walk(launch.body) for each in statement.results())
        shapes |= {each: (launch.threads, *each.shape) for each in results}
    return shapes


def _suspending_launches(run: Run, program: ir.Body) -> list[ir.Launch]:
    suspending = run.analysis.suspension.statements
    return [each for each in ir.walk(program) if isinstance(each, ir.Launch) and each in suspending]


def _unstarted(run: Run, kind: CoreKind, program: ir.Body) -> _Suspended:
    count = len(run.cores_of(kind))
    values = [
        Encoded(jnp.zeros((count, *shape), run.numerics.encoded_type(variable.dtype)), variable.dtype)
        for variable, shape in _kept_variables(run, program).items()
    ]
    threads = [jnp.zeros((count, launch.threads), np.int32) for launch in _suspending_launches(run, program)]
    return _Suspended(jnp.zeros(count, np.int32), values, threads)
