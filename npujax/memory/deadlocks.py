"""Explains the cross-core waits that never pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.memory.counters import CounterKey, all_counters_of, counters_of
from npujax.memory.cross_core import CROSS_CORE_IDS, FlagMode
from npujax.memory.events import SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.lanes import Topology
from npujax.memory.stalls import Issued, Stalls
from npujax.targets import CoreKind


class _Stuck(NamedTuple):
    """A wait of one core, and the counters that it finds at 0."""

    call: SyncCall
    core: int
    missing: list[CounterKey]


def deadlocks(stalls: Stalls, topology: Topology, spellings: Spellings) -> list[Diagnostic]:
    """Return the errors for the waits that are held when no core can go on.

    The run must have gone on past them to its end. A wait for a set that it does not have is a cause, and
    hides the waits that follow from it.
    """
    stuck = [
        _Stuck(call, core, [key for key in keys if not stalls.counts[key]])
        for call in stalls.waiting
        if call.kind is SyncKind.CROSS_CORE_WAIT
        for core, keys in counters_of(topology, call)
    ]
    if not stuck:
        return []
    explainer = _Explainer(stalls, topology, spellings)
    causes = [wait for wait in stuck if not wait.missing or explainer.never_set(wait)]
    findings = Findings()
    for wait in causes:
        findings.add(wait.call.at, 1, explainer.unanswered(wait))
    if not causes:
        for wait in stuck:
            other = explainer.waiting[wait.missing[0].sender]
            findings.add_once(frozenset((wait.call.at, other.at)), explainer.circular(wait))
    return findings.merged()


def _sets(events: list[Issued], topology: Topology) -> Iterator[tuple[CounterKey, SyncCall]]:
    for _, event in events:
        if isinstance(event, SyncCall) and event.kind is SyncKind.CROSS_CORE_SET:
            yield from ((key, event) for key in all_counters_of(topology, event))


class _Explainer:
    """Puts a stuck wait into words, from what its partners did and where they stand."""

    def __init__(self, stalls: Stalls, topology: Topology, spellings: Spellings) -> None:
        self._topology = topology
        self._spellings = spellings
        self._counts = stalls.counts
        passed = list(_sets(stalls.passed, topology))
        self._last_sets = dict(passed)
        self._set_counts = Counter(key for key, _ in passed)
        self._held_sets = dict(reversed(list(_sets(stalls.held, topology))))
        # By core: its first wait or barrier that cannot pass.
        self.waiting = {core: call for call in reversed(stalls.waiting) for core in call.cores.tolist()}

    def never_set(self, wait: _Stuck) -> list[CounterKey]:
        """Return the missing counters that their senders would not add to even if they went on."""
        return [key for key in wait.missing if key not in self._held_sets]

    def unanswered(self, wait: _Stuck) -> Diagnostic:
        """Return the error for a wait that a partner will never answer."""
        spell = self._spellings
        hint = f"call {spell.set_cross_core} with the same {spell.flag_id} and mode, once for each wait"
        if not wait.missing:
            hint = f"this mode needs both kinds of core; cores of one kind meet by {spell.device_barrier}"
            return self._finding(wait, "no core can set", hint)
        key = self.never_set(wait)[0]
        sender = self._topology.name_for(key.sender, wait.core)
        count = self._set_counts[key]
        if count:
            times = "once" if count == 1 else f"{count:,} times"
            there = line_of(self._last_sets[key].at, wait.call.at)
            why = f"{sender} sets only {times}, last at {there}; this is wait {count + 1:,}"
        else:
            why = f"{sender} never sets{self._near_miss(wait, key)}"
        is_cube = self._topology.kind_of(wait.core) is CoreKind.CUBE
        if is_cube and wait.call.mode is FlagMode.INTRA_BLOCK and len(self.never_set(wait)) == 1:
            hint = (
                f"the Cube core waits for both vector cores: let each call {spell.set_cross_core}, "
                f"even with no work to do, or wait for one with {spell.flag_mode(FlagMode.UNICAST_BLOCK)}"
            )
        return self._finding(wait, why, hint)

    def circular(self, wait: _Stuck) -> Diagnostic:
        """Return the error for a wait whose partner is waiting too."""
        key = wait.missing[0]
        other = self.waiting[key.sender]
        sender = self._topology.name_for(key.sender, wait.core)
        there = line_of(other.at, wait.call.at)
        spell = self._spellings
        late_set = f"{sender} sets at {line_of(self._held_sets[key].at, wait.call.at)}"
        if other.kind is SyncKind.SYNC_ALL:
            why = f"{late_set}, after {spell.device_barrier} at {there}"
            return self._finding(wait, why, f"call {spell.set_cross_core} before the barrier")
        why = f"{late_set}, after its own wait for flag {_flag(other, key.sender)} at {there}"
        hint = (
            f"one core must call {spell.set_cross_core} before it waits: a consumer gives one credit "
            "for each slot before its loop, and one more after each use"
        )
        return self._finding(wait, why, hint)

    def _near_miss(self, wait: _Stuck, missing: CounterKey) -> str:
        """Return a clause about a set that may have been meant for this wait, if there is one."""
        untaken = {key: call for key, call in self._last_sets.items() if self._counts[key]}
        for key, call in untaken.items():
            if key._replace(sender=missing.sender) == missing:
                sender = self._topology.name_for(key.sender, wait.core)
                return f"; {sender} sets it at {line_of(call.at, wait.call.at)}"
        for key, call in untaken.items():
            if key.sender == missing.sender and (key.receiver == wait.core or key.flag == missing.flag):
                there = line_of(call.at, wait.call.at)
                return f"; nothing takes its set of flag {key.flag} ({call.mode.name}) at {there}"
        return ""

    def _finding(self, wait: _Stuck, why: str, hint: str) -> Diagnostic:
        waiter = self._topology.on_core(wait.call.pipes[0], wait.core)
        message = f"deadlock: {waiter} waits for cross-core flag {_flag(wait.call, wait.core)}, which {why}"
        block = self._topology.block_of(wait.core)
        return diagnostic("unpaired-sync", message, wait.call.at, help=hint, block=block)


def _flag(call: SyncCall, core: int) -> int:
    """Return the flag that one core names in a call."""
    return int(call.ids[0][call.cores == core][0]) % CROSS_CORE_IDS
