"""Adds a pipeline's flags to the programs of the cores, and makes each later stage of a core run behind.

Each stage is emitted once. The loops run a second time, with all but the stages left out, so that the later
stages can catch up. On the Cube core, with four stages and a preload of 2:

    for i in range(n):              for is_draining in (False, True):
        x = ...                         for i in range(2 if is_draining else n):
        first(x)                            if not is_draining: x = ...; first(x)
        third(x)                            if an iteration began 2 trips ago: third(x as it was then)
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from npujax.diagnostics import Diagnostic, Location
from npujax.kernel import ir
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import BOOL, I64
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, ZERO, pick
from npujax.pypto.pipeline.handovers import Handover, find_handovers, shallow_groups
from npujax.pypto.pipeline.loops import Stage, StageLoop, find_loops, newer_rules
from npujax.pypto.pipeline.marks import PipelineConfig, SharedGroup
from npujax.pypto.scalars import constants
from npujax.pypto.terms import Term
from npujax.targets import CoreKind, Pipe

Programs = dict[CoreKind, ir.Body]


def pipelined(
    programs: Mapping[CoreKind, ir.Body], groups: Sequence[SharedGroup], config: PipelineConfig, at: Location
) -> tuple[Programs, list[Diagnostic]]:
    """Return the programs with each loop of stages as a pipeline, and any warnings."""
    loops = find_loops(programs, config, at)
    handovers = [find_handovers(loop, groups) for loop in loops]
    warnings: list[Diagnostic] = []
    for loop, its_handovers in zip(loops, handovers, strict=True):
        warnings += (*newer_rules(loop), *shallow_groups(loop, its_handovers))
    result = {}
    for core, program in programs.items():
        begun = ir.Var(I64, name="iterations")
        for loop, its_handovers in zip(loops, handovers, strict=True):
            if loop is not loops[-1]:
                program = _with_barrier_after(program, loop.stages_on(core)[0].loops[0])
            program = _replaced(program, {loop.nest(core): _Nest(loop, core, its_handovers, begun).shifted()})
        result[core] = (ir.Let(at, begun, ZERO), *program)
    return result, warnings


def _replaced(body: ir.Body, replacements: Mapping[ir.Statement, ir.Body]) -> ir.Body:
    """Return the body with something else in place of these statements, or of the copies made of them."""
    by_origin = {statement.origin: new for statement, new in replacements.items()}
    return ir.rewritten(body, lambda statement: by_origin.get(statement.origin, (statement,)))


def _with_barrier_after(program: ir.Body, loop: ir.Statement) -> ir.Body:
    return _replaced(program, {loop: (loop, ir.Barrier(loop.at))})


def _results(statements: Iterable[ir.Statement]) -> set[ir.Var]:
    return {variable for statement in statements for variable in statement.results()}


def _renamed(body: ir.Body, names: Mapping[ir.Value, ir.Var]) -> ir.Body:
    """Return the body with other variables in place of these, which it may read and assign."""

    def rename(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Assign) and statement.result in names:
            statement = dataclasses.replace(statement, result=names[statement.result])
        return (statement.map_operands(lambda value: names.get(value, value)),)

    return ir.rewritten(body, rename)


class _Nest:
    """Rewrites one core's loop of stages, with the outer loops through which the pipeline stays full."""

    def __init__(self, loop: StageLoop, core: CoreKind, handovers: Sequence[Handover], begun: ir.Var) -> None:
        self._loop = loop
        self._nest = loop.nest(core)
        self._stages = loop.stages_on(core)
        self._handovers = handovers
        self._begun = begun  # counts the core's iterations, through all its loops of stages
        self._is_running = ir.Var(BOOL, name="is_running")  # false while the pipeline drains
        self._build = Builder(loop.at)
        self._queues: list[ir.Statement] = []  # defines the variables that `_delayed` keeps values in

    def shifted(self) -> ir.Body:
        """Return what takes the place of the nest."""
        build = self._build
        stages: dict[ir.Statement, ir.Body] = {stage.scope: self._stage(stage) for stage in self._stages}
        for handover in self._handovers:
            if handover.reader.stage in self._stages:
                self._credits(SyncKind.CROSS_CORE_SET, handover.reader.last_pipe, handover)
        build.add(*self._queues)
        if self._loop.lag(self._stages[-1]):
            with build.loop(ir.Const(2, I64)) as round_number:
                build.emit(ir.Let, self._is_running, build.test("eq", round_number, 0))
                self._draining((self._nest,))
        else:
            build.emit(ir.Let, self._is_running, ir.Const(True, BOOL))
            build.add(self._nest)
        for handover in self._handovers:  # a later loop may use the same flags, so no credit is left over
            if handover.writer.stage in self._stages:
                self._credits(SyncKind.CROSS_CORE_WAIT, handover.writer.first_pipe, handover)
        return _replaced(tuple(build.statements), stages)

    def _credits(self, kind: SyncKind, pipe: Pipe, handover: Handover) -> None:
        for flag in constants(handover.credits):
            self._build.add(ir.Sync(handover.tile.at, kind, (pipe,), (flag,), is_automatic=True))

    def _holds_stage(self, statement: ir.Statement) -> bool:
        scopes = [stage.scope for stage in self._stages]
        return any(inner in scopes for inner in ir.walk((statement,)))

    def _draining(self, body: ir.Body) -> None:
        """Emit the body so that, while the pipeline drains, it goes straight to the stages."""
        build = self._build
        for holds_stage, statements in itertools.groupby(body, self._holds_stage):
            if not holds_stage:
                build.emit(ir.If, self._is_running, tuple(statements))
                continue
            for statement in statements:
                is_stage = any(statement is stage.scope for stage in self._stages)
                build.add(statement if is_stage else self._entered(statement).map_bodies(self._drained))

    def _drained(self, body: ir.Body) -> ir.Body:
        with self._build.into([]) as statements:
            self._draining(body)
        return tuple(statements)

    def _entered(self, statement: ir.Statement) -> ir.Statement:
        """Return a loop or branch around the stages, with operands that lead a draining core into it."""
        build = self._build
        if isinstance(statement, ir.If):
            holds_stage = ir.Const(any(map(self._holds_stage, statement.then)), BOOL)
            condition = build.select(self._is_running, statement.condition, holds_stage)
            return dataclasses.replace(statement, condition=condition)
        if isinstance(statement, ir.For):
            last = self._stages[-1]
            trips = self._loop.lag(last) if statement is last.loops[-1] else 1
            return dataclasses.replace(
                statement,
                start=build.select(self._is_running, statement.start, ZERO),
                stop=build.select(self._is_running, statement.stop, ir.Const(trips, I64)),
                step=build.select(self._is_running, statement.step, ONE),
            )
        return statement

    def _stage(self, stage: Stage) -> ir.Body:
        """Return the stage between its flags, for the iteration that it has reached."""
        build = self._build
        lag = self._loop.lag(stage)
        with build.located(stage.at), build.into([]) as statements:
            if stage is self._stages[0]:
                build.assign_if(self._is_running, self._begun, build.apply("add", self._begun, 1))
            is_due = self._delayed(self._is_running, lag)
            iteration = self._delayed(build.apply("sub", self._begun, 1), lag)
            own_values: dict[ir.Value, ir.Var] = {
                variable: self._delayed(variable, trips) for variable, trips in self._delays(stage).items()
            }
            with build.when(is_due):
                self._flags(SyncKind.CROSS_CORE_WAIT, stage, iteration)
                build.emit(ir.Sync, SyncKind.STAGE_START, (), (iteration, ir.Const(lag, I64)))
                build.add(*_renamed(stage.scope.body, own_values))
                build.emit(ir.Sync, SyncKind.STAGE_END)
                self._flags(SyncKind.CROSS_CORE_SET, stage, iteration)
        return tuple(statements)

    def _delays(self, stage: Stage) -> dict[ir.Var, int]:
        """Return, for each variable that changes ahead of the stage, by how many iterations it does.

        One that the stage itself changes, such as the cursor of a group that two stages take slots from, goes
        through the stages in the order in which they run. It is not delayed unless the loop sets it too.
        """
        lag = self._loop.lag
        in_stages = {statement for each in self._stages for statement in ir.walk(each.scope.body)}
        delays: dict[ir.Var, int] = {}
        for writer in self._stages:
            delays |= dict.fromkeys(_results(ir.walk(writer.scope.body)), lag(stage) - lag(writer))
        in_loops = (statement for statement in ir.walk((self._nest,)) if statement not in in_stages)
        delays |= dict.fromkeys(_results(in_loops), lag(stage))
        used = (variable for statement in ir.walk(stage.scope.body) for variable in statement.uses())
        return {variable: delays[variable] for variable in used if delays.get(variable, 0) > 0}

    def _delayed(self, variable: ir.Var, trips: int) -> ir.Var:
        """Emit the value that a variable had here so many trips ago. Before the first, that is zero."""
        build = self._build
        for _ in range(trips):
            kept = ir.Var(variable.dtype)
            self._queues.append(ir.Let(build.at, kept, build.convert(ZERO, variable.dtype)))
            older = build.copy(kept)
            build.emit(ir.Assign, kept, variable)
            variable = older
        return variable

    def _flags(self, kind: SyncKind, stage: Stage, iteration: ir.Value) -> None:
        """Emit the stage's waits, or its sets."""
        build = self._build
        is_wait = kind is SyncKind.CROSS_CORE_WAIT
        for handover in self._handovers:
            full = handover.group.forward_ids
            free = handover.backward_ids
            for use, awaited, given in ((handover.reader, full, free), (handover.writer, free, full)):
                ids = awaited if is_wait else given
                if use.stage is stage and ids:
                    turn = Term(build, iteration) % len(ids)
                    flag = pick(build, turn.value, list(constants(ids)))
                    pipe = use.first_pipe if is_wait else use.last_pipe
                    build.add(ir.Sync(build.at, kind, (pipe,), (flag,), is_automatic=True))
