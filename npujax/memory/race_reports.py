"""Puts a race into words."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, Severity, diagnostic
from npujax.memory.arrays import Array
from npujax.memory.cross_core import FlagMode
from npujax.memory.events import Site
from npujax.memory.findings import Spellings, line_of
from npujax.memory.handshakes import Handshake
from npujax.memory.lanes import Topology, core_of, is_thread, thread_of
from npujax.memory.segments import Segments

_VERBS = {"write": "writes", "atomic": "atomically updates", "possible_read": "uses"}


class Benign(Enum):
    """Why a race does no harm, which makes it a warning."""

    EQUAL_VALUES = "both store the same value here, so the order does not matter on these inputs"
    SET_ONCE = "the read only decides whether to store there, and all that do store the same value"
    RETESTED = "the read only leads to an atomic, so an old value does no harm if the atomic tests it again"


class Race(NamedTuple):
    """Two accesses that nothing orders, and the segments that both touch."""

    earlier: Site
    later: Site
    earlier_lane: int
    later_lane: int
    segments: Array
    earlier_tick: int
    later_tick: int

    @property
    def cores(self) -> tuple[int, int]:
        return core_of(self.earlier_lane), core_of(self.later_lane)

    def reversed(self) -> Race:
        sites = (self.later, self.earlier)
        lanes = (self.later_lane, self.earlier_lane)
        return Race(*sites, *lanes, self.segments, self.later_tick, self.earlier_tick)

    def is_between_peers(self, topology: Topology) -> bool:
        earlier_core, later_core = self.cores
        return earlier_core in topology.peers(later_core)

    def needs_flag(self, topology: Topology) -> bool:
        """Whether the cure is a flag or a pipe barrier: within a core, or between a core and its peer."""
        earlier_core, later_core = self.cores
        if earlier_core == later_core:
            return not (is_thread(self.earlier_lane) and is_thread(self.later_lane))
        return self.is_between_peers(topology)


def describe(
    race: Race,
    benign: Benign | None,
    segments: Segments,
    topology: Topology,
    spellings: Spellings,
    handshake: Handshake | None,
    free_id: int,
) -> Diagnostic:
    """Return the finding for a race, at the later of its accesses.

    `handshake` is a cross-core flag that is issued between the two, and `free_id` the id for a new one.
    """
    place, details = segments.describe(race.later, race.segments)
    details |= topology.details(race.later_lane)
    if race.needs_flag(topology):
        code = "missing-sync"
        message = _missing_sync(race, place, topology)
        hint = _flag_hint(race, spellings, free_id)
    else:
        code = "data-race"
        message = _data_race(race, place, topology)
        hint = _data_race_hint(race, topology, spellings)
    if handshake and handshake.has_a_pipe_right(race.earlier.pipe, race.later.pipe):
        hint = f"{_wrong_pipes(race, handshake, spellings)}; if it is for other data, {hint}"
    if benign:
        message += f"; {benign.value}"
    severity: Severity = "warning" if benign else "error"
    return diagnostic(code, message, race.later.at, severity=severity, help=hint, **details)


def verb(site: Site) -> str:
    return _VERBS.get(site.kind, "reads")


def actor(site: Site, lane: int, topology: Topology) -> str:
    """Return who makes an access, such as "thread 5 in block 3"."""
    name = f"thread {thread_of(lane)}" if is_thread(lane) else site.action
    return f"{name} in {topology.name(core_of(lane))}"


def _missing_sync(race: Race, place: str, topology: Topology) -> str:
    earlier = race.earlier
    later = race.later
    earlier_core, later_core = race.cores
    source = topology.on_core(earlier.pipe, earlier_core)
    target = topology.on_core(later.pipe, later_core)
    return (
        f"nothing orders {source} to {target}: "
        f"{later.action} on {later.pipe} {verb(later)} {place} at line {later.at.line}, which "
        f"{earlier.action} on {earlier.pipe} {verb(earlier)} at {line_of(earlier.at, later.at)}"
    )


def _wrong_pipes(race: Race, handshake: Handshake, spellings: Spellings) -> str:
    """Return how to change the pipes of a flag, so that it orders the accesses around it."""
    here = race.later.at
    set_line = line_of(handshake.set.at, here)
    wait_line = line_of(handshake.wait.at, here)
    ends = ((handshake.set, race.earlier, set_line), (handshake.wait, race.later, wait_line))
    changes = [
        f"{spellings.pipe_argument(site.pipe)} at {line}"
        for call, site, line in ends
        if call.pipes[0] is not site.pipe
    ]
    return (
        f"flag {handshake.flag} is on the wrong pipe: it is set on {handshake.set.pipes[0]} at {set_line} "
        f"and awaited on {handshake.wait.pipes[0]} at {wait_line}, so pass {' and '.join(changes)}"
    )


def _flag_hint(race: Race, spellings: Spellings, free_id: int) -> str:
    source = race.earlier.pipe
    target = race.later.pipe
    first = race.earlier.issued_at
    second = race.later.issued_at
    after = f"after {line_of(first, race.later.at)}"
    before = f"before {line_of(second, race.later.at)}"
    earlier_core, later_core = race.cores
    if earlier_core != later_core:
        set_call = spellings.set_cross_core + spellings.cross_core_arguments(source, free_id)
        wait_call = spellings.wait_cross_core + spellings.cross_core_arguments(target, free_id)
        return f"call {set_call} {after}, and {wait_call} {before}"
    if source is target:
        barrier = spellings.pipe_barrier(source)
        return f"call {barrier} between them: {source} may finish its transfers in any order"
    arguments = spellings.flag_arguments(source, target)
    hint = f"call {spellings.set_flag}{arguments} {after}, and {spellings.wait_flag}{arguments} {before}"
    if first.file == second.file and first.line > second.line:
        hint += "; in a loop, both can go at the end of its body"
    return hint


def _data_race(race: Race, place: str, topology: Topology) -> str:
    earlier = race.earlier
    later = race.later
    return (
        f"{actor(later, race.later_lane, topology)} {verb(later)} {place} at line {later.at.line}, and "
        f"{actor(earlier, race.earlier_lane, topology)} {verb(earlier)} it at "
        f"{line_of(earlier.at, later.at)}, in no set order"
    )


def _data_race_hint(race: Race, topology: Topology, spellings: Spellings) -> str:
    earlier_core, later_core = race.cores
    if earlier_core == later_core:
        return f"put {spellings.thread_barrier} between them, or make both atomic"
    if earlier_core in topology.block_cores(later_core):
        return (
            f"give each vector core its own part, or order the cores: by {spellings.set_cross_core} and "
            f"{spellings.wait_cross_core} with {spellings.flag_mode(FlagMode.INTER_SUBBLOCK)}"
        )
    barrier = spellings.device_barrier
    return f"make both atomic, or order the blocks: by {barrier}, or by a fence and a ticket"
