"""Remembers the accesses of one site, for the race detector.

A site has a *shadow word* for each segment of its memory. It packs the tick of the site's last access there,
and the id of the lane that made it. If earlier accesses may still be under way, the word names their whole
core, or several cores. So a shadow word can prove that there is no race, and for most accesses it does. Where
it cannot, the detector searches the site's log, which lists the accesses one by one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.events import Access
from npujax.memory.lanes import core_of, outer_lane
from npujax.memory.segments import Segments

_TICK_SHIFT = 32
_LANE_MASK = (1 << _TICK_SHIFT) - 1
_SEVERAL_CORES = 2**31 - 1  # the id of no lane, on a core that no clock covers
_SEGMENT, _LANE, _TICK, _VALUE = range(4)  # the rows of a log


def shadow_word(tick: int, lanes: Any) -> Any:
    return lanes + np.int64(tick << _TICK_SHIFT)


def tick_in(words: Any) -> Any:
    return words >> _TICK_SHIFT


def lane_in(words: Any) -> Any:
    return words & _LANE_MASK


class History:
    """The shadow words and the log of one site."""

    def __init__(self, segments: Segments, core_count: int, has_values: bool) -> None:
        self.shadow = np.zeros(segments.count, np.int64)
        self.last_ticks = np.zeros(core_count, np.int64)  # by core: the tick of its last access
        self.last_tick = 0
        self._segments = segments
        self._has_values = has_values
        self._log = np.zeros((4 if has_values else 3, 0), np.int64)
        # The accesses that are not in the log yet, with their ticks. Most runs never need the log.
        self._unlogged: list[tuple[Access, int]] = []

    def record(self, access: Access, tick: int, segments: Array, words: Array) -> None:
        """Add an access, given its segments and their new shadow words."""
        self.shadow[segments] = words
        self.last_ticks[core_of(access.lanes)] = tick
        self.last_tick = tick
        self._unlogged.append((access, tick))

    def widen(self, segments: Array, other_lanes: Array, tick: int) -> None:
        """Make the shadow word of each segment stand for one more lane, whose access may not be over.

        `other_lanes` has the id of that lane for each entry of `segments`.
        """
        cores = core_of(lane_in(self.shadow[segments]))
        # The core's own lane id equals that of no thread, so every thread will see a possible race.
        self.shadow[segments] = shadow_word(tick, outer_lane(cores))
        self.shadow[segments[core_of(other_lanes) != cores]] = shadow_word(tick, _SEVERAL_CORES)

    def log(self, epoch: int) -> Array:
        """Return rows with the segments, lane ids, ticks and any values of the accesses, sorted by segment.

        Accesses up to `epoch` may be left out.
        """
        if self._unlogged:
            additions = [self._rows(access, tick) for access, tick in self._unlogged if tick > epoch]
            log = np.concatenate([self._log, *additions], axis=1)
            log = log[:, log[_TICK] > epoch]
            if self._has_values:
                self._log = _latest_stores(log)
            else:
                log, is_last = _sorted(log)
                self._log = log[:, is_last]  # whatever races with a lane's access races with its last too
            self._unlogged = []
        return self._log

    def _rows(self, access: Access, tick: int) -> Array:
        segments, lanes = self._segments.touched(access)
        rows = [segments, lanes, np.full(lanes.size, tick)]
        if access.values is not None:
            rows.append(access.values)
        return np.stack(rows)


def _sorted(log: Array) -> tuple[Array, Array]:
    """Return a log sorted by segment and lane, and whether each access is the last of its lane there."""
    log = log[:, np.lexsort((-log[_TICK], log[_LANE], log[_SEGMENT]))]
    return log, _starts_group(log[_SEGMENT]) | _starts_group(log[_LANE])


def _latest_stores(log: Array) -> Array:
    """Sort a log of stores by segment, and drop the stores that cannot decide a race.

    For each lane and segment, two stores stay: the last, and the last that has a different value. Whatever
    races with an earlier store races with one of these too. Without this, a loop of stores would search an
    ever longer log in each iteration.
    """
    log, is_last = _sorted(log)
    groups = np.cumsum(is_last) - 1
    last_values = log[_VALUE][is_last]
    differing = np.flatnonzero(log[_VALUE] != last_values[groups])
    is_kept = is_last.copy()
    is_kept[differing[_starts_group(groups[differing])]] = True
    return log[:, is_kept]


def _starts_group(numbers: Array) -> Array:
    """Return for each number whether it differs from the one before. The numbers must not be negative."""
    is_new: Array = np.diff(numbers, prepend=-1) != 0
    return is_new
