"""Finds two accesses to the same bytes, one of them a write, that nothing orders.

Each site keeps a *stamp* for every piece of memory: the tick of its last access, and who made it. Where
earlier accesses may still be under way, the stamp names their whole block, or several blocks. That says
exactly whether flags and barriers order a new access. Only if they do not is the site's history searched, for
an access that no ticket orders either.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.memory.cells import Pieces
from npujax.memory.events import (
    BLOCK_SHIFT,
    PIPES,
    Access,
    Array,
    Findings,
    Site,
    block_of,
    lane_details,
    line_of,
    spread,
    thread_of,
)
from npujax.memory.order import Order
from npujax.memory.tickets import Heard, pipe_key

_SEVERAL_BLOCKS = 2**31 - 1
_WHO = 2**32 - 1  # the low half of a stamp
_VERBS = {"write": "writes", "atomic": "atomically updates"}


class _History:
    def __init__(self, pieces: Pieces, blocks: int) -> None:
        self.stamps = np.zeros(pieces.count, np.int64)
        self.last_ticks = np.zeros(blocks, np.int64)
        self.recent: list[tuple[Access, int]] = []
        self._pieces = pieces
        self._table = np.zeros((3, 0), np.int64)

    def table(self, epoch: int) -> Array:
        """The pieces, lanes and ticks of the accesses since `epoch`, sorted by piece."""
        if self.recent:
            touched = [(*self._pieces.touched(access), tick) for access, tick in self.recent if tick > epoch]
            parts = [np.stack([pieces, who, np.full(who.size, tick)]) for pieces, who, tick in touched]
            table = np.concatenate([self._table, *parts], axis=1)
            table = table[:, table[2] > epoch]
            self._table, self.recent = table[:, np.argsort(table[0], kind="stable")], []
        return self._table


class _Race(NamedTuple):
    earlier: int  # who
    later: int
    pieces: Array


def _conflict(a: Site, b: Site) -> bool:
    return "write" in (a.kind, b.kind) or (a.kind == "atomic") != (b.kind == "atomic")


class Races:
    """Of one memory."""

    def __init__(self, pieces: Pieces, order: Order, findings: Findings) -> None:
        self._pieces, self._order, self._findings = pieces, order, findings
        self._histories: dict[Site, _History] = {}
        self._reported: dict[tuple[Site, Site], Hashable] = {}

    def access(self, access: Access, pieces: Array, who: Array) -> None:
        site, order = access.site, self._order
        if site not in self._histories:
            self._histories[site] = _History(self._pieces, len(order.known))
        for other in self._histories:
            if other is not site and site.kind != "borrow" and _conflict(site, other):
                self._check(other, site, pieces, who, self._unordered(other, site, pieces, who)[0])
        history = self._histories[site]
        places, earlier = self._unordered(site, site, pieces, who)
        if site.kind == "write":
            self._check(site, site, pieces, who, places)
        history.stamps[pieces] = stamps = who + np.int64(order.tick << 32)
        history.last_ticks[block_of(access.who)] = order.tick
        history.recent.append((access, order.tick))
        beaten = np.flatnonzero(history.stamps[pieces] != stamps)  # by another lane in this very statement
        if beaten.size and site.kind == "write":
            winner = history.stamps[pieces[beaten[0]]] & _WHO
            self._report(site, site, _Race(who[beaten[0]], winner, pieces[beaten[:1]]), beaten.size)
        if beaten.size or places.size:
            self._crowd(
                history, pieces[np.concatenate([places, beaten])], np.concatenate([earlier, who[beaten]])
            )

    def _crowd(self, history: _History, pieces: Array, others: Array) -> None:
        blocks, now = block_of(history.stamps[pieces] & _WHO), self._order.tick << 32
        history.stamps[pieces] = now + (blocks << BLOCK_SHIFT)
        history.stamps[pieces[block_of(others) != blocks]] = now + _SEVERAL_BLOCKS

    def _unordered(self, other: Site, site: Site, pieces: Array, who: Array) -> tuple[Array, Array]:
        """The places of this access that no flag or barrier puts after `other`, and who was there."""
        history, order = self._histories[other], self._order
        known = order.known[:, site.pipe, other.pipe]
        is_private = self._pieces.memory.space == "UB" or len(known) == 1
        if (history.last_ticks <= (np.maximum(known, order.epoch) if is_private else order.epoch)).all():
            return pieces[:0], who[:0]
        stamps = history.stamps[pieces]
        places = np.flatnonzero(stamps >= (order.epoch + 1) << 32)
        ticks, earlier, later = stamps[places] >> 32, stamps[places] & _WHO, who[places]
        is_over = (block_of(earlier) == block_of(later)) & (ticks <= known[block_of(later)])
        is_open = ~is_over & ((earlier != later) | (thread_of(later) < 0))
        return places[is_open], earlier[is_open]

    def _check(self, other: Site, site: Site, pieces: Array, who: Array, places: Array) -> None:
        if not places.size:
            return
        pieces, who = pieces[places], who[places]
        count = 1 + int(np.count_nonzero(who[1:] != who[:-1]))
        if (other, site) in self._reported and not self._order.tickets:
            self._findings.repeat(self._reported[other, site], count)
            return
        table = self._histories[other].table(self._order.epoch)
        for heard, members in self._groups(site, who):
            if race := self._search(other, site, table, heard, pieces[members], who[members]):
                self._report(other, site, race, count)
                return

    def _groups(self, site: Site, who: Array) -> Iterator[tuple[Heard | None, Array]]:
        """The places of lanes that are in one block and have heard the same, lowest first."""
        tickets = self._order.tickets
        lanes, inverse = np.unique(who, return_inverse=True)
        numbers: dict[tuple[int, Heard | None], int] = {}
        keys = [(block_of(lane), tickets.of(lane, site.pipe) if tickets else None) for lane in lanes.tolist()]
        groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys])[inverse]
        parts = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
        return zip((heard for _, heard in numbers), parts, strict=True)

    def _search(
        self, other: Site, site: Site, table: Array, heard: Heard | None, pieces: Array, who: Array
    ) -> _Race | None:
        order, block = self._order, block_of(int(who[0]))
        # Of the lanes at one piece, the lowest and the highest will do: one of them is not the earlier lane.
        by_piece = np.lexsort((who, pieces))
        distinct, first, counts = np.unique(pieces[by_piece], return_index=True, return_counts=True)
        lowest, highest = who[by_piece[first]], who[by_piece[first + counts - 1]]
        low, high = np.searchsorted(table[0], distinct), np.searchsorted(table[0], distinct, "right")
        owners, places = spread(high - low)
        found, earlier, ticks = table[:, low[owners] + places]
        later = np.where(lowest[owners] == earlier, highest[owners], lowest[owners])
        is_over = (block_of(earlier) == block) & (ticks <= order.known[block, site.pipe, other.pipe])
        is_open = ~is_over & (ticks > order.epoch) & ((earlier != later) | (thread_of(later) < 0))
        if heard and order.tickets:
            done = order.tickets.unfold(heard)
            lanes, inverse = np.unique(earlier, return_inverse=True)
            limits = [
                max(done.get(x, 0), done.get(pipe_key(block_of(x), other.pipe), 0)) for x in lanes.tolist()
            ]
            is_open &= ticks > np.array(limits, np.int64)[inverse]
        if not is_open.any():
            return None
        chosen = np.flatnonzero(is_open)[later[is_open].argmin()]
        is_same = is_open & (earlier == earlier[chosen]) & (later == later[chosen]) & (ticks == ticks[chosen])
        return _Race(earlier[chosen], later[chosen], found[is_same])

    def _report(self, other: Site, site: Site, race: _Race, count: int) -> None:
        in_one_block = block_of(race.earlier) == block_of(race.later)
        between_pipes = in_one_block and min(thread_of(race.earlier), thread_of(race.later)) < 0
        lines = [(each.at.file, each.at.line, each.issued_at.line, each.pipe) for each in (other, site)]
        key = self._reported[other, site] = (between_pipes, *(lines if between_pipes else sorted(lines)))
        place, details = self._pieces.spelled(site, race.pieces)
        describe = _missing_sync if between_pipes else _data_race
        self._findings.add(
            key, count, lambda: describe(other, site, race, place, details | lane_details(race.later))
        )


def _verb(site: Site) -> str:
    return _VERBS.get(site.kind, "uses" if site.kind == "borrow" else "reads")


def _missing_sync(other: Site, site: Site, race: _Race, place: str, details: dict[str, Any]) -> Diagnostic:
    source, target, there = PIPES[other.pipe], PIPES[site.pipe], line_of(other.at, site.at)
    message = (
        f"nothing orders {source} to {target}: {site.action} on {target} {_verb(site)} {place} at line "
        f"{site.at.line}, which {other.action} on {source} {_verb(other)} at {there}"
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
    return diagnostic("missing-sync", message, site.at, help=f"call {cure}", **details)


def _lane(site: Site, who: int) -> str:
    actor = f"thread {thread_of(who)}" if thread_of(who) >= 0 else site.action
    return f"{actor} in block {block_of(who)}"


def _data_race(other: Site, site: Site, race: _Race, place: str, details: dict[str, Any]) -> Diagnostic:
    message = (
        f"{_lane(site, race.later)} {_verb(site)} {place} at line {site.at.line}, and "
        f"{_lane(other, race.earlier)} {_verb(other)} it at {line_of(other.at, site.at)}, in no set order"
    )
    if block_of(race.earlier) == block_of(race.later):
        hint = "put pl.simt.syncthreads() between them, or make both atomic"
    else:
        hint = "make both atomic, or order the blocks: by pl.system.sync_all, or by a fence and a ticket"
    return diagnostic("data-race", message, site.at, help=hint, **details)
