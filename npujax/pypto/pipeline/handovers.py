"""Finds, for each shared tile group, the stage that fills it, the one that empties it, and their pipes."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npujax.diagnostics import Diagnostic, error, warning
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import overlap
from npujax.memory.cross_core import FlagMode
from npujax.memory.events import SyncKind
from npujax.pypto.pipeline.loops import Stage, StageLoop
from npujax.pypto.pipeline.marks import SharedGroup
from npujax.targets import CoreKind, Pipe


@dataclass(frozen=True)
class Use:
    """What one stage does to a shared group. It waits on its first pipe, and sets on its last."""

    stage: Stage
    first_pipe: Pipe
    last_pipe: Pipe
    reads: bool
    writes: bool
    is_direct: bool  # it names the group, and not only another tile at the same addresses


@dataclass(frozen=True)
class Handover:
    """A shared group that one stage writes and the next reads."""

    group: SharedGroup
    writer: Use
    reader: Use
    backward_ids: tuple[int, ...]  # those of the group, or of an earlier one that has the same slots

    @property
    def tile(self) -> ir.Allocation:
        return self.group.allocation

    @property
    def depth(self) -> int:
        return len(self.tile.addresses)

    @property
    def credits(self) -> tuple[int, ...]:
        """The flag that the reader sets at the start for each free slot."""
        if self.backward_ids != self.group.backward_ids:  # the earlier group gives them
            return ()
        return tuple(itertools.islice(itertools.cycle(self.backward_ids), self.depth))


def find_handovers(loop: StageLoop, groups: Sequence[SharedGroup]) -> list[Handover]:
    """Return the handovers between the stages of a loop, or refuse its groups."""
    by_buffer: dict[object, list[SharedGroup]] = defaultdict(list)
    for group in groups:
        by_buffer[_identity(group)].append(group)
    handovers: list[Handover] = []
    for declarations in by_buffer.values():
        group = declarations[-1]
        own = {each.allocation for each in declarations}
        foreign = {each.allocation for each in groups} - own
        by_stage = (_use(stage, group.allocation, own, foreign) for stage in loop.stages)
        uses = [use for use in by_stage if use]
        joins_cores = len({use.stage.core for use in uses}) > 1
        if joins_cores and any(use.is_direct for use in uses):
            _check_made_outside(loop, declarations)
            handovers.append(_handover(loop, group, uses))
    for handover in handovers:
        _check_group(loop, handover)
    _check_ids(loop, handovers)
    return [_sharing_credits(handover, handovers[:number]) for number, handover in enumerate(handovers)]


def shallow_groups(loop: StageLoop, handovers: Sequence[Handover]) -> Iterator[Diagnostic]:
    """Yield a warning for each group of one slot that works, but that newer releases refuse."""
    for handover in handovers:
        is_from_odd_stage = loop.stages.index(handover.writer.stage) % 2 == 0
        if loop.preload and is_from_odd_stage and handover.depth < 2:
            message = f"newer PyPTO releases need 2 slots in {handover.tile.name}, which has 1"
            yield warning("pipeline", message, handover.tile.at, help="add a slot, so that the cores overlap")


def _identity(group: SharedGroup) -> object:
    """Return what is equal in the declarations of one buffer, of which each kind of core may have its own."""
    return group.allocation.space, group.allocation.addresses, group.forward_ids, group.backward_ids


def _effects(body: ir.Body, pipe: Pipe = Pipe.S) -> Iterator[tuple[Pipe, ir.Effect]]:
    """Yield each access to memory in a body, with the pipe that makes it."""
    for statement in body:
        for effect in statement.effects():
            yield pipe, effect
        for inner in statement.bodies():
            yield from _effects(inner, statement.pipe if isinstance(statement, ir.Instruction) else pipe)


def _use(
    stage: Stage, tile: ir.Allocation, own: set[ir.Allocation], foreign: set[ir.Allocation]
) -> Use | None:
    """Return what a stage does to a tile's bytes, other than through the `foreign` shared groups."""
    touches = [
        (pipe, effect)
        for pipe, effect in _effects(stage.scope.body)
        if overlap(effect.view.allocation, tile) and effect.view.allocation not in foreign
    ]
    if not touches:
        return None
    pipes, effects = zip(*touches, strict=True)
    kinds = {effect.kind for effect in effects}
    return Use(
        stage,
        pipes[0],
        pipes[-1],
        reads=ir.EffectKind.READ in kinds,
        writes=ir.EffectKind.WRITE in kinds,
        is_direct=any(effect.view.allocation in own for effect in effects),
    )


def _handover(loop: StageLoop, group: SharedGroup, uses: list[Use]) -> Handover:
    """Return the writer and the reader among the uses, or refuse the group if there is no such pair."""
    direct = [use for use in uses if use.is_direct]
    for writer, reader in itertools.pairwise(uses):
        are_neighbours = (writer.stage, reader.stage) in itertools.pairwise(loop.stages)
        if are_neighbours and writer.writes and reader.reads and set(direct) <= {writer, reader}:
            return Handover(group, writer, reader, group.backward_ids)
    tile = group.allocation
    roles = ", ".join(f"{use.stage.name} {'writes' if use.writes else 'reads'} it" for use in uses)
    message = f"the shared group {tile.name} must be written by one stage and read by the next, but {roles}"
    raise error("pipeline", message, tile.at, help="give each pair of stages a group of its own")


def _check_made_outside(loop: StageLoop, declarations: Sequence[SharedGroup]) -> None:
    """Refuse a group that is made in the loops. Making it sets its cursor, at the line that makes it."""
    nests = tuple(loop.nest(core) for core in CoreKind)
    for group, statement in itertools.product(declarations, ir.walk(nests)):
        tile = group.allocation
        if group.cursor in statement.results() and statement.at == tile.at:
            message = f"the shared group {tile.name} is made inside a loop"
            raise error("pipeline", message, tile.at, help="make it before the loops")


def _check_group(loop: StageLoop, handover: Handover) -> None:
    tile = handover.tile
    for role, ids in (("fwd_ids", handover.group.forward_ids), ("bwd_ids", handover.group.backward_ids)):
        if len(ids) not in (0, 1, handover.depth):
            message = f"{role} of {tile.name} has {len(ids)} ids, but its depth is {handover.depth}"
            raise error("pipeline", message, tile.at, help="give one id for each slot, or one for all")
        if not all(0 <= flag < ir.CROSS_CORE_IDS for flag in ids):
            message = f"{role} of {tile.name} must lie in 0..{ir.CROSS_CORE_IDS - 1}, but are {list(ids)}"
            raise error("out-of-bounds", message, tile.at)
    writer = handover.writer.stage
    reader = handover.reader.stage
    lead = loop.lag(reader) - loop.lag(writer)
    if handover.depth < lead:
        message = f"{writer.name} fills {tile.name} {lead} iterations ahead of {reader.name}"
        hint = f"give it at least {lead} slots, or lower preload"
        raise error("pipeline", f"{message}, but its depth is {handover.depth}", tile.at, help=hint)


def _check_ids(loop: StageLoop, handovers: Sequence[Handover]) -> None:
    """Refuse a flag that one kind of core would set for two purposes."""
    owners: dict[tuple[CoreKind, int], ir.Allocation] = {}
    for handover in handovers:
        tile = handover.tile
        forward = [(handover.writer.stage.core, flag) for flag in handover.group.forward_ids]
        backward = [(handover.reader.stage.core, flag) for flag in handover.group.backward_ids]
        for core, flag in (*forward, *backward):
            owner = owners.setdefault((core, flag), tile)
            if owner is not tile:
                message = f"a {core.value} core would set flag {flag} for both {owner.name} and {tile.name}"
                raise error("pipeline", message, tile.at, help="give each group ids of its own")
    for core in CoreKind:
        for statement in ir.walk((loop.nest(core),)):
            by_hand = _flag_to_other_kind(statement)
            if by_hand is not None and (core, by_hand) in owners:
                name = owners[core, by_hand].name
                message = f"flag {by_hand} is set by hand, but the pipeline sets it for {name}"
                raise error("pipeline", message, statement.at, help="remove this call, or use another id")


def _flag_to_other_kind(statement: ir.Statement) -> int | None:
    """Return the id of the flag that it sets for the other kind of core, if it does and that is constant."""
    match statement:
        case ir.Sync(kind=SyncKind.CROSS_CORE_SET, mode=FlagMode.INTRA_BLOCK, ids=(ir.Const(flag),)):
            return int(flag)
    return None


def _sharing_credits(handover: Handover, earlier: Sequence[Handover]) -> Handover:
    """Return the handover with the credits of an earlier one at its addresses, if there is such.

    Both cores take the two groups in the same order, so one credit for each slot serves both.
    """
    tile = handover.tile
    sharers = [other for other in earlier if overlap(other.tile, tile)]
    if not sharers:
        return handover
    other = sharers[0]
    both = f"{other.tile.name} and {tile.name}"
    if len(sharers) > 1:
        message = f"at most two shared groups may overlap, but so do {sharers[1].tile.name}, {both}"
        raise error("pipeline", message, tile.at, help="move one of them")
    if other.group.mutex_ids != handover.group.mutex_ids:
        message = f"the shared groups {both} overlap, so they need the same depth and mutex_ids"
        raise error("pipeline", message, tile.at)
    lengths = {len(other.backward_ids), len(handover.backward_ids)}
    if other.tile.addresses != tile.addresses or lengths != {handover.depth}:
        hint = "give them the same addresses, and each a backward id for every slot"
        raise error("unsupported", f"the shared groups {both} cannot overlap in this way", tile.at, help=hint)
    return dataclasses.replace(handover, backward_ids=other.backward_ids)
