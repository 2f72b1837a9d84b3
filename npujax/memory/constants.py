"""Finds the segments of a memory to which every write of a run stores the same value.

A race of such writes is only a warning, and a lane that reads the value back after storing it is in no race.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from npujax.memory.arrays import Array, look_up
from npujax.memory.events import WRITES, Access
from npujax.memory.lanes import core_of, is_thread
from npujax.memory.order import Order
from npujax.memory.segments import Segments
from npujax.targets import Pipe


class _FirstWrites:
    """The first write of each writer to each constant segment. A writer is a lane id or a core."""

    def __init__(self, segments: Array, writers: Array, ticks: Array) -> None:
        self._keys, firsts = np.unique(_keys(segments, writers), return_index=True)
        self._ticks = ticks[firsts]

    def is_done(self, segments: Array, writers: Array, ticks: Any) -> Array:
        """Return whether each writer has written its segment by a tick."""
        if not self._keys.size:
            return np.zeros(segments.size, bool)
        is_found, positions = look_up(self._keys, _keys(segments, writers))
        is_done: Array = is_found & (self._ticks[positions] <= ticks)
        return is_done


def _keys(segments: Array, writers: Array) -> Array:
    return (segments.astype(np.int64) << 32) + writers


class Constants:
    """The constant segments of one memory whose writes were recorded with their values."""

    def __init__(self, segments: Segments, accesses: Mapping[int, Access]) -> None:
        """`accesses` are keyed by their ticks."""
        self._segments = segments
        self._writes = {tick: access for tick, access in accesses.items() if access.values is not None}
        self.is_constant = np.zeros(segments.count, bool)
        last_values = np.zeros(segments.count, np.int64)
        for access in self._writes.values():
            assert access.values is not None
            written, _ = segments.touched(access)
            last_values[written] = access.values
            self.is_constant[written] = True
        for access in accesses.values():
            if access.site.kind in WRITES:
                written, _ = segments.touched(access)
                if access.values is not None:
                    written = written[access.values != last_values[written]]
                self.is_constant[written] = False

    def is_read_back(self, segments: Array, lanes: Array, pipe: Pipe, order: Order) -> Array:
        """Return for each entry of a read whether it is sure to see its segment's constant value.

        That holds once the reading thread has stored the value itself, or a store of its block has finished.
        `segments` and `lanes` are as `Segments.touched` returns them.
        """
        is_sure = np.zeros(segments.size, bool)
        if is_thread(lanes).any():
            is_sure |= self._by_lane.is_done(segments, lanes, order.tick - 1)
        cores = core_of(lanes)
        per_block = len(order.topology.cores)
        for place in range(per_block):
            writers = order.topology.block_of(cores) * per_block + place
            for write_pipe, first_writes in self._by_pipe_and_core.items():
                finished = np.maximum(order.finished(writers, write_pipe, cores, pipe), order.epoch)
                is_sure |= first_writes.is_done(segments, writers, finished)
        return is_sure

    # These two are as large as the record, and only a memory that is read too needs them.

    @functools.cached_property
    def _by_lane(self) -> _FirstWrites:
        return _FirstWrites(*self._entries(self._writes))

    @functools.cached_property
    def _by_pipe_and_core(self) -> dict[Pipe, _FirstWrites]:
        found = {}
        for pipe in {access.site.pipe for access in self._writes.values()}:
            writes = {tick: access for tick, access in self._writes.items() if access.site.pipe is pipe}
            segments, lanes, ticks = self._entries(writes)
            found[pipe] = _FirstWrites(segments, core_of(lanes), ticks)
        return found

    def _entries(self, writes: Mapping[int, Access]) -> tuple[Array, Array, Array]:
        """Return the segment, the lane id and the tick of each write to a constant segment."""
        segments = np.concatenate([self._segments.touched(access)[0] for access in writes.values()])
        lanes = np.concatenate([access.lanes for access in writes.values()])
        ticks = np.repeat(list(writes), [access.lanes.size for access in writes.values()])
        is_kept = self.is_constant[segments]
        return segments[is_kept], lanes[is_kept], ticks[is_kept]
