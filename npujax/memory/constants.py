"""Finds the segments of a memory to which every write of a run stores the same value.

A race of such writes is only a warning, and a lane that reads the value back after storing it is in no race.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from npujax.memory.arrays import Array, look_up
from npujax.memory.events import WRITES, Access
from npujax.memory.lanes import core_of, is_thread
from npujax.memory.order import Order
from npujax.memory.segments import Segments
from npujax.targets import Pipe


class _FirstWrites:
    """Finds a writer's first write to a segment, in a list of writes. A writer is a lane id or a core."""

    def __init__(self, segments: Array, writers: Array) -> None:
        self._keys, self._firsts = np.unique(_keys(segments, writers), return_index=True)

    def find(self, segments: Array, writers: Array) -> tuple[Array, Array]:
        """Return whether each writer writes its segment, and the number of its first write if so."""
        is_found, positions = look_up(self._keys, _keys(segments, writers))
        return is_found, self._firsts[positions]


def _keys(segments: Array, writers: Array) -> Array:
    return (segments.astype(np.int64) << 32) + writers


class Constants:
    """The constant segments of one memory whose writes were recorded with their values."""

    def __init__(self, segments: Segments, accesses: Mapping[int, Access]) -> None:
        """`accesses` are keyed by their ticks."""
        writes = {tick: access for tick, access in accesses.items() if access.values is not None}
        written = np.concatenate([segments.touched(access)[0] for access in writes.values()])
        values = np.concatenate([access.values for access in writes.values() if access.values is not None])
        some_value = np.zeros(segments.count, np.int64)
        some_value[written] = values
        self.is_constant = np.zeros(segments.count, bool)
        self.is_constant[written] = True
        self.is_constant[written[values != some_value[written]]] = False
        for access in accesses.values():
            if access.values is None and access.site.kind in WRITES:
                self.is_constant[segments.touched(access)[0]] = False

        # From here on, only the writes to constant segments count.
        is_kept = self.is_constant[written]
        sizes = [access.lanes.size for access in writes.values()]
        lanes = np.concatenate([access.lanes for access in writes.values()])[is_kept]
        self._pipes = list(dict.fromkeys(access.site.pipe for access in writes.values()))
        pipe_numbers = [self._pipes.index(access.site.pipe) for access in writes.values()]
        self._pipe_numbers = np.repeat(pipe_numbers, sizes)[is_kept]
        self._ticks = np.repeat(list(writes), sizes)[is_kept]
        self._by_lane = _FirstWrites(written[is_kept], lanes)
        self._by_core = _FirstWrites(written[is_kept], core_of(lanes))

    def is_read_back(self, segments: Array, lanes: Array, pipe: Pipe, order: Order) -> Array:
        """Return for each entry of a read whether it is sure to see its segment's constant value.

        That holds once the reading thread has stored the value itself, or a store of its block has finished.
        `segments` and `lanes` are as `Segments.touched` returns them.
        """
        if not self._ticks.size:
            return np.zeros(segments.size, bool)
        has_own_write, own_write = self._by_lane.find(segments, lanes)
        is_sure: Array = has_own_write & is_thread(lanes) & (self._ticks[own_write] < order.tick)
        cores = core_of(lanes)
        per_block = len(order.topology.cores)
        for place in range(per_block):
            writers = order.topology.block_of(cores) * per_block + place
            has_write, write = self._by_core.find(segments, writers)
            for number, write_pipe in enumerate(self._pipes):
                finished = np.maximum(order.finished(writers, write_pipe, cores, pipe), order.epoch)
                is_on_pipe = self._pipe_numbers[write] == number
                is_sure |= has_write & is_on_pipe & (self._ticks[write] <= finished)
        return is_sure
