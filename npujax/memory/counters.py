"""Applies cross-core sets and waits to the clocks, and reports counters that overflow or are shared."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.diagnostics import Location, Severity, diagnostic
from npujax.memory.cross_core import MAX_COUNT, FlagMode, reach
from npujax.memory.events import SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.lanes import Topology
from npujax.memory.order import Order, Snapshot
from npujax.targets import Pipe


class CounterKey(NamedTuple):
    """Names a counter: see `cross_core.py`."""

    sender: int
    receiver: int
    flag: int
    in_all_blocks: bool


@functools.lru_cache(maxsize=256)
def counters_of(topology: Topology, call: SyncCall) -> list[tuple[int, tuple[CounterKey, ...]]]:
    """Return each core that makes a cross-core call, with the counters that it adds to or needs."""
    is_set = call.kind is SyncKind.CROSS_CORE_SET
    callers = zip(call.cores.tolist(), call.ids[0].tolist(), strict=True)
    return [(core, _keys(topology, core, call.mode, given_id, is_set)) for core, given_id in callers]


def all_counters_of(topology: Topology, call: SyncCall) -> list[CounterKey]:
    """Return the counters that any core adds to, or needs, in a cross-core call."""
    return [key for _, keys in counters_of(topology, call) for key in keys]


@functools.lru_cache(maxsize=4096)
def _keys(
    topology: Topology, core: int, mode: FlagMode, given_id: int, is_set: bool
) -> tuple[CounterKey, ...]:
    per_block = len(topology.cores)
    flag, places, in_all_blocks = reach(topology.cores, core % per_block, mode, given_id)
    blocks = range(topology.blocks) if in_all_blocks else [topology.block_of(core)]
    partners = [block * per_block + place for block in blocks for place in places]
    if is_set:
        return tuple(CounterKey(core, partner, flag, in_all_blocks) for partner in partners)
    return tuple(CounterKey(partner, core, flag, in_all_blocks) for partner in partners)


class _Step(NamedTuple):
    """A set or a wait, and when it was replayed."""

    call: SyncCall
    tick: int


@dataclass
class _Counter:
    """The sets of one counter that no wait has taken yet, oldest first, and all its waits."""

    first_call: SyncCall
    sets: deque[tuple[_Step, Snapshot]] = field(default_factory=deque)
    waits: list[_Step] = field(default_factory=list)


class Counters:
    """The counters of all cores. Each wait must come after its sets: `stalls.py` sees to that."""

    def __init__(self, order: Order, findings: Findings, spellings: Spellings) -> None:
        self._order = order
        self._topology = order.topology
        self._findings = findings
        self._spellings = spellings
        self._counters: dict[CounterKey, _Counter] = {}
        self._barriers: dict[Location, SyncCall] = {}  # those that use flags of their own

    def set(self, call: SyncCall) -> None:
        order = self._order
        step = _Step(call, order.tick)
        snapshot = order.empty_snapshot()
        order.send_with_scalar_work(snapshot, call.cores, call.pipes[0])
        for key in all_counters_of(self._topology, call):
            counter = self._counter(key, call)
            counter.sets.append((step, snapshot))
            if self._may_overflow(key, counter):
                self._report_overflow(key, call, "warning")

    def wait(self, call: SyncCall) -> None:
        """Take the oldest set of each partner. This assumes that a core's sets of one flag land in order."""
        (pipe,) = call.pipes
        step = _Step(call, self._order.tick)
        received: dict[Snapshot, list[CounterKey]] = defaultdict(list)
        for key in all_counters_of(self._topology, call):
            received[self._take(key, step)].append(key)
        for snapshot, keys in received.items():
            senders = [key.sender for key in keys]
            receivers = [key.receiver for key in keys]
            self._order.receive_from(snapshot, senders, receivers, pipe)
        if pipe is Pipe.S:
            self._order.stall_issue(call.cores)

    def _take(self, key: CounterKey, wait: _Step) -> Snapshot:
        """Take the oldest set of a counter, and return what it has sent."""
        call = wait.call
        counter = self._counter(key, call)
        if len(counter.sets) > MAX_COUNT:
            excess, _ = counter.sets[MAX_COUNT]
            if self._precedes(excess, key.sender, key.receiver, call.pipes[0]):
                self._report_overflow(key, excess.call, "error", call)
        taken, snapshot = counter.sets.popleft()
        if taken.call.is_automatic != call.is_automatic:
            self._report_shared(key, taken.call, call)
        counter.waits.append(wait)
        return snapshot

    def barrier(self, call: SyncCall) -> None:
        """Report a set that a barrier would take for one of its own."""
        if not call.reserved_ids:
            return
        self._barriers[call.at] = call
        for key, counter in self._counters.items():
            if counter.sets and self._is_reserved(key, call):
                pending, _ = counter.sets[0]
                self._report_reserved(key, pending.call, call, "error")

    def finish(self, is_whole: bool) -> None:
        """Report what only the end of the run shows. Up to `MAX_COUNT` sets may be left over."""
        for key, counter in self._counters.items():
            if is_whole and len(counter.sets) > MAX_COUNT:
                excess, _ = counter.sets[MAX_COUNT]
                self._report_overflow(key, excess.call, "error")
            for barrier in self._barriers.values():
                if self._is_reserved(key, barrier):
                    self._report_reserved(key, counter.first_call, barrier, "warning")

    def _counter(self, key: CounterKey, call: SyncCall) -> _Counter:
        if key not in self._counters:
            self._counters[key] = _Counter(call)
        return self._counters[key]

    def _precedes(self, step: _Step, its_core: int, core: int, pipe: Pipe) -> bool:
        """Whether a set or a wait is over before the later work of a pipe."""
        return self._order.is_over(step.tick, its_core, step.call.pipes[0], core, pipe)

    def _may_overflow(self, key: CounterKey, counter: _Counter) -> bool:
        """Whether the latest set may land before the wait that makes room for it."""
        needed = len(counter.waits) + len(counter.sets) - MAX_COUNT
        if needed <= 0 or key.sender == key.receiver:
            return False
        if needed > len(counter.waits):
            return True
        latest, _ = counter.sets[-1]
        wait = counter.waits[needed - 1]
        pipes = (latest.call.pipes[0], Pipe.S)
        return not any(self._precedes(wait, key.receiver, key.sender, pipe) for pipe in pipes)

    def _is_reserved(self, key: CounterKey, barrier: SyncCall) -> bool:
        kinds = {self._topology.kind_of(key.sender), self._topology.kind_of(key.receiver)}
        return key.flag in barrier.reserved_ids and kinds <= set(barrier.among)

    def _report_overflow(
        self, key: CounterKey, call: SyncCall, severity: Severity, wait: SyncCall | None = None
    ) -> None:
        waits = self._counters[key].waits
        wait = wait or (waits[-1].call if waits else None)
        receiver = self._topology.name_for(key.receiver, key.sender)
        if wait:
            receiver += f" at {line_of(wait.at, call.at)}"
        flag = self._topology.on_core(f"cross-core flag {key.flag}", key.sender)
        how = "the sets get" if severity == "error" else "nothing keeps the sets from getting"
        message = (
            f"the counter of {flag} holds at most {MAX_COUNT}, and one more aborts the kernel, "
            f"but {how} {MAX_COUNT + 1} ahead of the waits of {receiver}"
        )
        hint = (
            f"call {self._spellings.wait_cross_core} once for each set, and let the setter wait "
            "for a flag back before it gets that far ahead"
        )
        self._report(("overflow", call.at), key, call, severity, message, hint)

    def _report_reserved(
        self, key: CounterKey, call: SyncCall, barrier: SyncCall, severity: Severity
    ) -> None:
        spell = self._spellings
        message = (
            f"{spell.device_barrier} at {line_of(barrier.at, call.at)} uses cross-core flag {key.flag} itself"
        )
        if severity == "error":
            message += ", and no wait has taken this set by then"
        hint = f"use an {spell.flag_id} outside {min(barrier.reserved_ids)}..{max(barrier.reserved_ids)}"
        self._report(("reserved", key.flag), key, call, severity, message, hint)

    def _report_shared(self, key: CounterKey, first: SyncCall, second: SyncCall) -> None:
        automatic, manual = (first, second) if first.is_automatic else (second, first)
        spell = self._spellings
        there = line_of(automatic.at, manual.at)
        message = f"{spell.pipeline} uses cross-core flag {key.flag} itself, for {there}"
        hint = f"use an {spell.flag_id} that is in no group's {spell.pipeline_ids}"
        self._report(("shared", manual.at), key, manual, "error", message, hint)

    def _report(
        self,
        identity: tuple[str, object],
        key: CounterKey,
        call: SyncCall,
        severity: Severity,
        message: str,
        hint: str,
    ) -> None:
        block = self._topology.block_of(key.sender)
        finding = diagnostic("flag-counter", message, call.at, severity=severity, help=hint, block=block)
        self._findings.add_once(identity, finding)
