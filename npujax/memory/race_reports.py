"""Puts a race into words."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, Severity, diagnostic
from npujax.memory.cells import Pieces
from npujax.memory.events import PIPES, Array, Site, block_of, lane_details, line_of, thread_of

_VERBS = {"write": "writes", "atomic": "atomically updates", "borrow": "uses"}


class Excuse(Enum):
    """Why a race does no harm, which makes it a warning."""

    EQUAL_VALUES = "both store the same value here, so the order does not matter on these inputs"
    SET_ONCE = "the read only decides whether to store there, and all that do store the same value"
    RETESTED = "the read only leads to an atomic, so an old value does no harm if the atomic tests it again"


class Race(NamedTuple):
    first: Site
    second: Site
    earlier: int  # who
    later: int
    pieces: Array

    @property
    def is_between_pipes(self) -> bool:
        in_one_block = block_of(self.earlier) == block_of(self.later)
        return bool(in_one_block and min(thread_of(self.earlier), thread_of(self.later)) < 0)


def describe(race: Race, pieces: Pieces, excuse: Excuse | None) -> Diagnostic:
    place, details = pieces.spelled(race.second, race.pieces)
    details |= lane_details(race.later)
    message, hint = _missing_sync(race, place) if race.is_between_pipes else _data_race(race, place)
    if excuse:
        message += f"; {excuse.value}"
    code = "missing-sync" if race.is_between_pipes else "data-race"
    severity: Severity = "warning" if excuse else "error"
    return diagnostic(code, message, race.second.at, severity=severity, help=hint, **details)


def verb(site: Site) -> str:
    return _VERBS.get(site.kind, "reads")


def actor(site: Site, who: int) -> str:
    name = f"thread {thread_of(who)}" if thread_of(who) >= 0 else site.action
    return f"{name} in block {block_of(who)}"


def _missing_sync(race: Race, place: str) -> tuple[str, str]:
    other, site = race.first, race.second
    source, target = PIPES[other.pipe], PIPES[site.pipe]
    message = (
        f"nothing orders {source} to {target}: {site.action} on {target} {verb(site)} {place} at line "
        f"{site.at.line}, which {other.action} on {source} {verb(other)} at {line_of(other.at, site.at)}"
    )
    flag = f"(set_pipe=pl.PipeType.{source}, wait_pipe=pl.PipeType.{target}, event_id=0)"
    first, second = other.issued_at, site.issued_at
    cure = (
        f"pl.system.sync_src{flag} after {line_of(first, site.at)}, "
        f"and pl.system.sync_dst{flag} before {line_of(second, site.at)}"
    )
    if source == target:
        cure = (
            f"pl.system.bar_{source.lower()}() between them: {source} may finish its transfers in any order"
        )
    elif first.file == second.file and first.line > second.line:
        cure += "; in a loop, both can go at the end of its body"
    return message, f"call {cure}"


def _data_race(race: Race, place: str) -> tuple[str, str]:
    other, site = race.first, race.second
    message = (
        f"{actor(site, race.later)} {verb(site)} {place} at line {site.at.line}, and "
        f"{actor(other, race.earlier)} {verb(other)} it at {line_of(other.at, site.at)}, in no set order"
    )
    if block_of(race.earlier) == block_of(race.later):
        return message, "put pl.simt.syncthreads() between them, or make both atomic"
    return message, "make both atomic, or order the blocks: by pl.system.sync_all, or by a fence and a ticket"
