"""Finds the cross-core flag that was meant to order two accesses that race.

A *handshake* is a set and the wait that takes it. *Positions* are those in the run's own list of events,
which has each core's events in the order of issue.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from npujax.memory.counters import CounterKey, all_counters_of
from npujax.memory.cross_core import CROSS_CORE_IDS
from npujax.memory.events import SyncCall, SyncKind
from npujax.memory.lanes import Topology
from npujax.memory.stalls import Issued
from npujax.targets import Pipe

_NEARBY = 32  # how many handshakes after an access are considered


class Handshake(NamedTuple):
    set_position: int
    wait_position: int
    flag: int
    set: SyncCall
    wait: SyncCall

    def has_a_pipe_right(self, source: Pipe, target: Pipe) -> bool:
        """Whether it could be meant to order these pipes. With both wrong, it is likely for other data."""
        return self.set.pipes[0] is source or self.wait.pipes[0] is target


class End(NamedTuple):
    """Where and when an access was made."""

    core: int
    pipe: Pipe
    tick: int


class Handshakes:
    """The handshakes of one replay. They are listed only once a race asks for them."""

    def __init__(self, passed: Sequence[Issued], topology: Topology) -> None:
        self._passed = passed
        self._topology = topology

    def between(self, first: End, second: End) -> Handshake | None:
        """Return a handshake that is issued after one access and before another, on whichever pipes.

        One that has either pipe right is preferred.
        """
        listed = self._by_cores.get((first.core, second.core), [])
        start = bisect.bisect(listed, self._position(first), key=lambda each: each.set_position)
        nearby = listed[start : start + _NEARBY]
        found = [each for each in nearby if each.wait_position < self._position(second)]
        half_right = [each for each in found if each.has_a_pipe_right(first.pipe, second.pipe)]
        return next(iter(half_right or found), None)

    def free_id(self) -> int:
        """Return the lowest flag that no handshake uses, or 0."""
        used = {each.flag for listed in self._by_cores.values() for each in listed}
        return min(set(range(CROSS_CORE_IDS)) - used, default=0)

    def _position(self, end: End) -> int:
        return self._passed[end.tick - 1].position

    @functools.cached_property
    def _by_cores(self) -> dict[tuple[int, int], list[Handshake]]:
        """The handshakes by sender and receiver, in the order of their sets."""
        untaken: dict[CounterKey, deque[tuple[int, SyncCall]]] = defaultdict(deque)
        found = defaultdict(list)
        for position, call in self._passed:
            if not isinstance(call, SyncCall):
                continue
            if call.kind is SyncKind.CROSS_CORE_SET:
                for key in all_counters_of(self._topology, call):
                    untaken[key].append((position, call))
            elif call.kind is SyncKind.CROSS_CORE_WAIT:
                for key in all_counters_of(self._topology, call):
                    set_position, set_call = untaken[key].popleft()
                    handshake = Handshake(set_position, position, key.flag, set_call, call)
                    found[key.sender, key.receiver].append(handshake)
        return {cores: sorted(listed, key=lambda each: each.set_position) for cores, listed in found.items()}
