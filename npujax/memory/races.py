"""Finds two accesses to the same bytes, one of them a write, that nothing orders.

Each access is first compared with the shadow words of every site that it conflicts with (see `history.py`).
The entries that flags and barriers do not order after those words are *suspects*. Only for suspects is the
site's log searched, for an access that no release-acquire order covers either.

Throughout, `site` makes the present access, and `other` made the earlier one.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from npujax.memory.arrays import Array, ragged_indices
from npujax.memory.constants import Constants
from npujax.memory.events import WRITES, Access, Site
from npujax.memory.findings import Findings, Spellings
from npujax.memory.handshakes import End, Handshake, Handshakes
from npujax.memory.history import History, lane_in, shadow_word, tick_in
from npujax.memory.lanes import core_of, count_lanes, is_thread
from npujax.memory.order import Order
from npujax.memory.race_reports import Benign, Race, describe
from npujax.memory.release_acquire import SparseClock
from npujax.memory.segments import Segments
from npujax.targets import SCALING, Owner, Pipe

_NO_SUSPECTS = (np.zeros(0, np.intp), np.zeros(0, np.int32))


class _Entries(NamedTuple):
    """An access, or part of one, with an entry for each segment that a lane touches."""

    site: Site
    segments: Array
    lanes: Array
    values: Array | None

    @property
    def are_threads(self) -> bool:
        return bool(self.lanes.size) and is_thread(self.lanes.item(0))

    def select(self, positions: Array) -> _Entries:
        values = None if self.values is None else self.values[positions]
        return _Entries(self.site, self.segments[positions], self.lanes[positions], values)


def _conflict(a: Site, b: Site) -> bool:
    """Whether one of two sites writes, or just one is atomic."""
    return "write" in (a.kind, b.kind) or (a.kind == "atomic") != (b.kind == "atomic")


@functools.lru_cache(maxsize=4096)
def _is_in_order(a: Site, b: Site) -> bool:
    """Whether two sites share a pipe that takes its accesses to this memory in turn, on the only core there.

    A transfer from Acc may follow the move of its scales with no barrier.
    """
    space = a.memory.space
    return a.pipe is b.pipe and space.owner is Owner.CORE and (a.pipe.is_in_order or space is SCALING)


def _is_retested(a: Site, b: Site) -> bool:
    """Whether one site is an atomic, and the other a read that only decides whether to try an atomic."""
    return "atomic" in (a.kind, b.kind) and (a.guards_atomic or b.guards_atomic)


def _values_decide(a: Site, b: Site) -> bool:
    """Whether a race of two sites is harmless if all stores to the element have the same value."""
    if a.can_record_values:
        return b.can_record_values or b.guards_store
    return b.can_record_values and a.guards_store


class Races:
    """The race detector for one memory."""

    def __init__(
        self,
        segments: Segments,
        order: Order,
        constants: Constants | None,
        handshakes: Handshakes,
        findings: Findings,
        spellings: Spellings,
    ) -> None:
        """`constants` is None unless the writes were recorded with their values."""
        self._segments = segments
        self._order = order
        self._constants = constants
        self._handshakes = handshakes
        self._findings = findings
        self._spellings = spellings
        self._histories: dict[Site, History] = {}
        # The key in `findings` of each race so far, by its earlier site, its later site and why it is benign.
        self._reported: dict[tuple[Site, Site, Benign | None], Hashable] = {}
        # For each segment, the shadow word of the last atomic if its old value is used, and otherwise 0.
        self._last_atomics = np.zeros(segments.count, np.int64)
        topology = order.topology
        has_one_core_a_group = order.group_size == 1
        # If no two cores share a cell, each core's own clocks decide every race.
        self._is_private = has_one_core_a_group and (segments.memory.is_on_chip or topology.blocks == 1)
        # If true, a suspect of a race that is already reported counts as a repeat, without a search.
        self._is_shadow_exact = has_one_core_a_group and order.release_acquire is None

    @property
    def has_any(self) -> bool:
        return bool(self._reported)

    @property
    def needs_values(self) -> bool:
        """Whether the values of the stores decide between an error and a warning for some race."""
        return any(_values_decide(a, b) for a, b, _ in self._reported)

    def access(self, access: Access, segments: Array, lanes: Array) -> None:
        """Check an access against all earlier ones, and remember it.

        `segments` and `lanes` are as `Segments.touched` returns them.
        """
        site = access.site
        if self._constants and site.kind == "read":
            may_race = ~self._constants.is_read_back(segments, lanes, site.pipe, self._order)
            segments = segments[may_race]
            lanes = lanes[may_race]
            access = self._segments.access_to(site, segments, lanes)
        entries = _Entries(site, segments, lanes, access.values)
        if site not in self._histories:
            core_count = self._order.topology.core_count
            self._histories[site] = History(self._segments, core_count, access.values is not None)
        for other in self._histories:
            if other is not site and site.kind != "possible_read" and _conflict(site, other):
                suspects, _ = self._unordered(other, entries)
                self._check(other, entries, suspects)
        self._check_own_site(access, entries)

    def _check_own_site(self, access: Access, entries: _Entries) -> None:
        """Check an access against the earlier ones of its site and against itself, and remember it."""
        site, segments, lanes, _ = entries
        history = self._histories[site]
        tick = self._order.tick
        suspects, earlier_lanes = self._unordered(site, entries)
        if site.kind == "write":
            self._check(site, entries, suspects)
        words = shadow_word(tick, lanes)
        history.record(access, tick, segments, words)
        if site.kind == "atomic":
            self._last_atomics[segments] = words if site.observes else 0
        (overwritten,) = (history.shadow[segments] != words).nonzero()  # two lanes share a segment
        if overwritten.size and site.kind == "write":
            self._report_collision(entries, overwritten)
        if overwritten.size or suspects.size:
            shared = segments[np.concatenate([suspects, overwritten])]
            history.widen(shared, np.concatenate([earlier_lanes, lanes[overwritten]]), tick)

    def _report_collision(self, entries: _Entries, overwritten: Array) -> None:
        """Report the lanes of one access that write where another of its lanes does."""
        site, segments, lanes, values = entries
        example = overwritten[0]
        benign = None
        if values is not None:
            distinct, numbers = np.unique(segments, return_inverse=True)
            kept = np.empty(distinct.size, np.int64)
            kept[numbers] = values  # as in the shadow words, the last stays
            differing = overwritten[values[overwritten] != kept[numbers[overwritten]]]
            if differing.size:
                example = differing[0]
            else:
                benign = Benign.EQUAL_VALUES
        tick = self._order.tick
        last_lane = lane_in(self._histories[site].shadow[segments[example]])
        race = Race(site, site, lanes[example], last_lane, segments[[example]], tick, tick)
        self._report(race, benign, overwritten.size)

    def _is_ordered(self, other: Site, earlier: Array, ticks: Array, site: Site, later: Any) -> Array:
        """Whether each access at `other` is over before one at `site`, by the clocks or within a thread.

        `earlier` and `later` are lane ids, and `ticks` are those of the earlier accesses.
        """
        earlier_cores = core_of(earlier)
        later_cores = core_of(later)
        finished = (
            self._order.finished(earlier_cores, other_pipe, later_cores, pipe)
            for other_pipe in other.pipes
            for pipe in site.pipes
        )
        is_over: Array = ticks <= functools.reduce(np.maximum, finished)
        if other.is_used_before_overwrite:
            is_over |= earlier_cores == later_cores
        if site.pipe is Pipe.V:  # the pipe of SIMT code
            is_over |= (earlier == later) & is_thread(later)
        return is_over

    def _is_all_over(self, other: Site, site: Site) -> bool:
        """Whether the last ticks alone show that every access at `other` is over before one at `site`."""
        history = self._histories[other]
        if history.last_tick <= self._order.epoch:
            return True
        if not self._is_private:
            return False
        if other.is_used_before_overwrite:
            return True
        finished = np.maximum(self._order.entries(site.pipe, other.pipe)[:, 0], self._order.epoch)
        return bool((history.last_ticks <= finished).all())

    def _unordered(self, other: Site, entries: _Entries) -> tuple[Array, Array]:
        """Return the positions of the suspects in `entries`, and the lane id in each one's shadow word."""
        is_in_turn = _is_in_order(other, entries.site) and not entries.are_threads
        if is_in_turn or self._is_all_over(other, entries.site):
            return _NO_SUSPECTS
        words = self._histories[other].shadow[entries.segments]
        (positions,) = (tick_in(words) > self._order.epoch).nonzero()
        if not positions.size:
            return _NO_SUSPECTS
        words = words[positions]
        earlier = lane_in(words)
        may_race = ~self._is_ordered(other, earlier, tick_in(words), entries.site, entries.lanes[positions])
        return positions[may_race], earlier[may_race]

    def _follows_last_atomic(self, entries: _Entries) -> Array:
        """Return for each entry whether it comes after a use of the old value of the segment's last atomic.

        All earlier atomics on that segment are then over.
        """
        words = self._last_atomics[entries.segments]
        observers = lane_in(words)
        finished = self._order.finished(core_of(observers), Pipe.V, core_of(entries.lanes), entries.site.pipe)
        follows: Array = (observers == entries.lanes) | (tick_in(words) <= finished)
        return follows & (words > 0)

    def _check(self, other: Site, entries: _Entries, suspects: Array) -> None:
        """Report a race with `other` at one of the suspect positions: a harmful one, if there is any."""
        if suspects.size and other.kind == "atomic":
            suspects = suspects[~self._follows_last_atomic(entries.select(suspects))]
        if not suspects.size:
            return
        site = entries.site
        entries = entries.select(suspects)
        without_values = entries._replace(values=None)
        if not self._constants or not _values_decide(other, site):
            self._find(other, without_values, Benign.RETESTED if _is_retested(other, site) else None)
            return
        are_stores = other.can_record_values and site.can_record_values
        compared = entries if are_stores else without_values
        varying = compared.select(~self._constants.is_constant[entries.segments])
        if varying.segments.size and self._find(other, varying, None):
            return
        self._find(other, without_values, Benign.EQUAL_VALUES if are_stores else Benign.SET_ONCE)

    def _find(self, other: Site, entries: _Entries, benign: Benign | None) -> bool:
        """Report a race with `other`, and return whether there is one.

        If `entries` has values, two stores of the same value do not count as a race.
        """
        count = count_lanes(entries.lanes)
        key = self._reported.get((other, entries.site, benign))
        if key and self._is_shadow_exact:
            self._findings.repeat(key, count)
            return True
        for clock, members in self._groups(entries):
            race = self._search(other, clock, entries.select(members))
            if race:
                self._report(race, benign, count)
                return True
        return False

    def _groups(self, entries: _Entries) -> Iterator[tuple[SparseClock | None, Array]]:
        """Group the entries by core and by sparse clock. Yield each group's clock and positions."""
        release_acquire = self._order.release_acquire
        lanes, lane_numbers = np.unique(entries.lanes, return_inverse=True)
        numbers: dict[tuple[int, SparseClock | None], int] = {}
        lane_groups = []
        for lane in lanes.tolist():
            clock = release_acquire.lane_clock(lane, entries.site.pipe) if release_acquire else None
            lane_groups.append(numbers.setdefault((core_of(lane), clock), len(numbers)))
        groups = np.array(lane_groups)[lane_numbers]
        ends = np.cumsum(np.bincount(groups))
        members = np.split(np.argsort(groups, kind="stable"), ends[:-1])
        return zip((clock for _, clock in numbers), members, strict=True)

    def _search(self, other: Site, clock: SparseClock | None, entries: _Entries) -> Race | None:
        """Return a race of these entries, which share a core and a clock, with the log of `other`."""
        site, segments, lanes, values = entries.select(np.lexsort((entries.lanes, entries.segments)))
        distinct, firsts, counts = np.unique(segments, return_index=True, return_counts=True)
        log = self._histories[other].log(self._order.epoch)
        starts = np.searchsorted(log[0], distinct)  # the first row has the segments
        stops = np.searchsorted(log[0], distinct, "right")
        groups, steps = ragged_indices(stops - starts)
        logged_segments, earlier, ticks, *logged_values = log[:, starts[groups] + steps]

        # A lane cannot race with itself. If any lane at a segment differs from the earlier lane, then the
        # lowest or the highest does, so only those two are tried.
        lowest = lanes[firsts][groups]
        highest = lanes[firsts + counts - 1][groups]
        later = np.where(lowest == earlier, highest, lowest)
        is_race = (ticks > self._order.epoch) & ~self._is_ordered(other, earlier, ticks, site, later)
        if values is not None:
            least = np.minimum.reduceat(values, firsts)[groups]
            greatest = np.maximum.reduceat(values, firsts)[groups]
            is_race &= (logged_values[0] != least) | (logged_values[0] != greatest)
        if clock:
            is_race &= ticks > self._acquired_ticks(clock, earlier, other.pipe)
        if not is_race.any():
            return None

        chosen = np.flatnonzero(is_race)[later[is_race].argmin()]
        is_same = is_race & (earlier == earlier[chosen]) & (later == later[chosen]) & (ticks == ticks[chosen])
        shared = logged_segments[is_same]
        return Race(other, site, earlier[chosen], later[chosen], shared, ticks[chosen], self._order.tick)

    def _acquired_ticks(self, clock: SparseClock, lanes: Array, pipe: Pipe) -> Array:
        """Return the tick up to which a sparse clock covers the work of each lane on a pipe."""
        assert self._order.release_acquire
        finished = self._order.release_acquire.flatten(clock)
        distinct, numbers = np.unique(lanes, return_inverse=True)
        ticks = [
            max(finished.get(lane, 0), finished.get((core_of(lane), pipe), 0)) for lane in distinct.tolist()
        ]
        return np.array(ticks, np.int64)[numbers]

    def _as_meant(self, race: Race) -> tuple[Race, Handshake | None]:
        """Return a race with its accesses in the order that the kernel means, and any flag between them.

        Cores that nothing orders run in any order, so a read may be replayed before the write that it needs.
        """
        earlier_core, later_core = race.cores
        if earlier_core == later_core:
            return race, None
        for each in (race, race.reversed()):
            first = End(core_of(each.earlier_lane), each.earlier.pipe, each.earlier_tick)
            second = End(core_of(each.later_lane), each.later.pipe, each.later_tick)
            handshake = self._handshakes.between(first, second)
            if handshake:
                return each, handshake
        if not race.is_between_peers(self._order.topology):
            return race, None
        is_too_early = race.earlier.kind == "read" and not self._was_written(
            race.segments[0], race.earlier_tick
        )
        return race.reversed() if is_too_early else race, None

    def _was_written(self, segment: int, tick: int) -> bool:
        """Whether some site's last write to a segment came before a tick."""
        writes = [history for site, history in self._histories.items() if site.kind in WRITES]
        return any(0 < tick_in(history.shadow[segment]) < tick for history in writes)

    def _report(self, found: Race, benign: Benign | None, count: int) -> None:
        topology = self._order.topology
        race, handshake = self._as_meant(found)
        ends = [(x.at.file, x.at.line, x.issued_at.line, x.pipe) for x in (race.earlier, race.later)]
        # A missing flag has a direction, and a data race has none.
        key = ("missing-sync", *ends) if race.needs_flag(topology) else ("data-race", *sorted(ends))
        self._reported[found.earlier, found.later, benign] = key
        self._findings.add_lazily(
            key,
            count,
            lambda: describe(
                race, benign, self._segments, topology, self._spellings, handshake, self._handshakes.free_id()
            ),
            is_error=benign is None,
        )
