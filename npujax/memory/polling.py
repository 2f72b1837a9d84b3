"""The order that a flag in a tensor gives: one core writes it, and another polls it until it changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.events import WRITES, Access, Site
from npujax.memory.lanes import core_of, is_thread
from npujax.memory.order import Order
from npujax.memory.release_acquire import SparseClock, joined
from npujax.memory.segments import Segments
from npujax.targets import Pipe


class Polling:
    """The flags of one tensor, which are the elements that scalar code polls."""

    def __init__(self, segments: Segments, accesses: Sequence[Access], order: Order) -> None:
        assert order.release_acquire
        self._order = order
        self._release_acquire = order.release_acquire
        polled = [segments.touched(access)[0] for access in accesses if access.site.polls]
        self._flags = np.unique(np.concatenate(polled))
        self._released: dict[int, SparseClock | None] = {}  # by segment: what the writes to the flag release

    def access(self, site: Site, segments: Array, lanes: Array) -> Array:
        """Let a write to a flag release its core's finished work, and a scalar read of the flag acquire that.

        `segments` and `lanes` are as `Segments.touched` returns them. Return for each entry whether it is a
        scalar read of a flag. The race detector skips those, even where the read is outside the polling loop.
        """
        is_flag: Array = np.isin(segments, self._flags) & ~is_thread(lanes)
        pairs = zip(segments[is_flag].tolist(), core_of(lanes[is_flag]).tolist(), strict=True)
        if site.kind in WRITES:
            for flag, core in pairs:
                self._released[flag] = joined(self._released.get(flag), self._clock(core, site.pipe))
        elif site.pipe is Pipe.S:
            for flag, core in pairs:
                for pipe in self._order.topology.kind_of(core).pipes:  # nothing is issued until the loop ends
                    self._release_acquire.acquire(core, pipe, self._released.get(flag))
            return is_flag
        return np.zeros_like(is_flag)

    def _clock(self, core: int, pipe: Pipe) -> SparseClock:
        """Return all that is over before the present work of a pipe."""
        acquired = self._release_acquire.pipe_clock(core, pipe)
        return SparseClock((acquired,) if acquired else (), self._order.progress(core, pipe))
