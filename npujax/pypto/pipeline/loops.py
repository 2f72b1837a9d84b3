"""Finds the loops of stages in the programs of the cores, and refuses those that cannot be a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, Location, error, warning
from npujax.kernel import ir
from npujax.pypto.pipeline.marks import PipelineConfig, StageLabel
from npujax.targets import CoreKind

_ALTERNATE = "give each stage a section of its own, with Cube and vector sections in turn"


class _Around(NamedTuple):
    """A statement around a stage, and the number of its body that holds the stage."""

    statement: ir.Statement
    arm: int


@dataclass(frozen=True, eq=False)
class Stage:
    """One call of a stage function."""

    scope: ir.Scope
    label: StageLabel
    core: CoreKind
    around: tuple[_Around, ...]  # outermost first

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def at(self) -> Location:
        return self.scope.at

    @property
    def loops(self) -> list[ir.Statement]:
        """The loops around it, outermost first. The last is the loop of stages."""
        return [each.statement for each in self.around if isinstance(each.statement, ir.For | ir.While)]


@dataclass(frozen=True)
class StageLoop:
    """A loop of stages, as both kinds of core have it."""

    stages: tuple[Stage, ...]  # in the order of the source, so their kinds of core alternate
    preload: int
    levels: int  # the pipeline stays full through so many loops: this one, and those nearest around it

    @property
    def at(self) -> Location:
        return self.stages[0].loops[-1].at

    def stages_on(self, core: CoreKind) -> list[Stage]:
        return [stage for stage in self.stages if stage.core is core]

    def lag(self, stage: Stage) -> int:
        """Return how many iterations the stage runs behind the first one on its core."""
        return self.stages_on(stage.core).index(stage) * self.preload

    def nest(self, core: CoreKind) -> ir.Statement:
        """Return the outermost of the loops through which the pipeline stays full."""
        return self.stages_on(core)[0].loops[-self.levels]


def find_loops(programs: Mapping[CoreKind, ir.Body], config: PipelineConfig, at: Location) -> list[StageLoop]:
    """Return the loops of stages, in the order in which they run. `at` is where the kernel is defined."""
    on_vector = _stages_by_loop(programs.get(CoreKind.VECTOR, ()), CoreKind.VECTOR)
    on_cube = _stages_by_loop(programs.get(CoreKind.CUBE, ()), CoreKind.CUBE)
    halves = itertools.zip_longest(on_vector, on_cube, fillvalue=())
    joined = [_in_source_order([*vector, *cube]) for vector, cube in halves]
    preloads = config.preload if isinstance(config.preload, Sequence) else [config.preload for _ in joined]
    if len(preloads) != len(joined):
        message = f"preload has {len(preloads)} entries, but the number of loops of stages is {len(joined)}"
        raise error("pipeline", message, at, help="give one entry for each loop, or one number for all")
    loops = [
        StageLoop(stages, count, _levels(stages)) for stages, count in zip(joined, preloads, strict=True)
    ]
    for loop in loops:
        _check_guards(loop)
        for core in CoreKind:
            _check_rest_of_loop(loop, core)
    for earlier, later in itertools.pairwise(loops):
        core = earlier.stages[0].core
        if earlier.stages[0].loops[0] is later.stages_on(core)[0].loops[0]:
            message = f"this loop of stages shares an outer loop with the one at line {earlier.at.line}"
            raise error("pipeline", message, later.at, help="give each an outer loop of its own")
    return loops


def newer_rules(loop: StageLoop) -> Iterator[Diagnostic]:
    """Yield a warning for each thing in the loop whose meaning is clear, but that newer releases refuse."""
    for number, stage in enumerate(loop.stages):
        if stage.label.takes_struct_array:
            message = f"newer PyPTO releases pass no struct array to a stage, such as {stage.name}"
            yield warning("pipeline", message, stage.at, help="pass one of its structs")
        if any(stage.name == earlier.name for earlier in loop.stages[:number]):
            message = f"newer PyPTO releases call each stage once, but {stage.name} is called again"
            yield warning("pipeline", message, stage.at, help="wrap it in a second stage function")


def _stages(body: ir.Body, core: CoreKind, around: tuple[_Around, ...] = ()) -> Iterator[Stage]:
    for statement in body:
        if isinstance(statement, ir.Scope) and isinstance(statement.label, StageLabel):
            yield Stage(statement, statement.label, core, around)
            continue
        for arm, inner in enumerate(statement.bodies()):
            yield from _stages(inner, core, (*around, _Around(statement, arm)))


def _stages_by_loop(program: ir.Body, core: CoreKind) -> list[list[Stage]]:
    loops: dict[ir.Statement, list[Stage]] = {}
    for stage in _stages(program, core):
        _check_stage(stage)
        loops.setdefault(stage.loops[-1], []).append(stage)
    return list(loops.values())


def _check_stage(stage: Stage) -> None:
    name = f"the stage {stage.name}"
    if stage.label.section is None:
        raise error("pipeline", f"{name} is called outside any section", stage.at, help=_ALTERNATE)
    if not stage.loops or not isinstance(stage.loops[-1], ir.For):
        hint = "call it in a `for` loop over pl.range, or remove its @pl.pipeline.stage"
        raise error("pipeline", f"the nearest loop around {name} must be a pl.range", stage.at, help=hint)
    if stage.label.has_result:
        raise error("pipeline", f"{name} returns a value", stage.at, help="pass results on in tiles")
    for inner in _stages(stage.scope.body, stage.core):
        hint = f"remove the @pl.pipeline.stage of {inner.name}"
        raise error("pipeline", f"{name} calls another stage, {inner.name}", inner.at, help=hint)
    for statement in ir.walk(stage.scope.body):
        if isinstance(statement, ir.Launch):
            hint = "remove pipeline=, and write the cross-core flags by hand"
            raise error("pipeline", f"{name} launches SIMT code", statement.at, help=hint)


def _in_source_order(found: list[Stage]) -> tuple[Stage, ...]:
    """Return the stages of one loop in order, or refuse them if their kinds of core do not alternate."""
    stages = sorted(found, key=lambda stage: stage.at.line)
    first = stages[0]
    for earlier, later in itertools.pairwise(stages):
        if earlier.loops[-1].at != later.loops[-1].at:
            message = f"the stages {earlier.name} and {later.name} are in different loops"
            raise error("pipeline", message, later.at, help="each loop needs Cube and vector stages")
        if earlier.core is later.core:
            message = f"the stages {earlier.name} and {later.name} both run in a {later.core.value} section"
            raise error("pipeline", message, later.at, help=_ALTERNATE)
    if len(stages) == 1:
        raise error("pipeline", f"{first.name} is the only stage of its loop", first.at, help=_ALTERNATE)
    return tuple(stages)


def _guards(stage: Stage) -> list[tuple[Location, int]]:
    """Return the run-time branches between a stage and its loop, each with the arm that holds the stage."""
    inside = itertools.takewhile(lambda each: each.statement is not stage.loops[-1], reversed(stage.around))
    return [(statement.at, arm) for statement, arm in inside if isinstance(statement, ir.If)]


def _check_guards(loop: StageLoop) -> None:
    """Refuse a run-time branch around a stage, unless it skips the whole iteration."""
    for stage, other in itertools.permutations(loop.stages, 2):
        for at, arm in _guards(stage):
            if (at, arm) not in _guards(other):
                message = f"only a constant condition may guard a stage, but this one guards {stage.name}"
                raise error("pipeline", message, at, help="move the `if` into the stage")


def _check_rest_of_loop(loop: StageLoop, core: CoreKind) -> None:
    """Refuse the statements outside stages that would have no clear place in the shifted order."""
    stages = loop.stages_on(core)
    in_stages = {statement for stage in stages for statement in ir.walk(stage.scope.body)}
    statements = ir.walk((stages[0].loops[-1],))
    for statement in itertools.dropwhile(lambda each: each is not stages[0].scope, statements):
        if isinstance(statement, ir.Instruction | ir.Launch) and statement not in in_stages:
            message = f"{statement.name} comes after the stage {stages[0].name}, but belongs to no stage"
            raise error("pipeline", message, statement.at, help="move it into a stage")
    nest = (loop.nest(core),)
    for statement in ir.walk(nest):
        if isinstance(statement, ir.Exit) and statement.label in ir.escapes(nest):
            message = "a `return` in a loop of stages would skip the stages that are still behind"
            raise error("pipeline", message, statement.at, help="use `break`")


def _levels(stages: tuple[Stage, ...]) -> int:
    """Return the number of loops through which the pipeline stays full.

    Other work in an outer loop may need the results of the last stages, so these catch up before it.
    """
    return min(_levels_on_core(stage) for stage in stages)


def _levels_on_core(stage: Stage) -> int:
    """Count the `for` loops around a stage, from the inside, that do no work beside the loop of stages."""
    inside = set(ir.walk((stage.loops[-1],)))
    levels = 0
    for loop in reversed(stage.loops):
        rest = (statement for statement in ir.walk((loop,)) if statement not in inside)
        if not isinstance(loop, ir.For) or any(map(_is_work, rest)):
            break
        levels += 1
    return levels


def _is_work(statement: ir.Statement) -> bool:
    """Whether it does more than compute scalars, and read them from tensors."""
    if isinstance(statement, ir.Load):
        return statement.view.allocation.is_on_chip
    return isinstance(statement, ir.Sync | ir.Barrier) or bool(statement.effects())
