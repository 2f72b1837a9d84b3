"""Applies each sync call to the clocks, and reports flags and mutexes whose calls do not pair up."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np

from npujax.diagnostics import Location, diagnostic
from npujax.memory.arrays import Array
from npujax.memory.counters import Counters
from npujax.memory.events import PIPE_BARRIERS, SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.order import Order
from npujax.targets import Pipe

_PIPES = tuple(Pipe)  # a NumPy array holds a pipe as its position in this tuple
_NEVER_AWAITED = "is set, and nothing waits for it"


class _Channel:
    """The state of one flag or mutex, in arrays indexed by core. It is *taken* while it is set or locked."""

    def __init__(self, name: str, order: Order) -> None:
        cores = order.topology.core_count
        self.name = name
        self.is_taken = np.zeros(cores, bool)
        self.taken_at = np.full(cores, None, object)  # the location of the last call that took it
        self.is_automatic = np.zeros(cores, bool)  # whether its last lock was Auto Mutex's
        self.holder = np.full(cores, -1)  # the pipe that last locked it, or -1 if none has
        self.snapshot = order.empty_snapshot()


class Syncs:
    """The flags and mutexes of all cores."""

    def __init__(
        self, order: Order, auto_ids: Mapping[int, Sequence[int]], findings: Findings, spellings: Spellings
    ) -> None:
        """`auto_ids` maps the id of a tile with automatic mutexes (see `ir.Sync`) to those mutexes."""
        self._order = order
        self._topology = order.topology
        self._auto_ids = auto_ids
        self._findings = findings
        self._spellings = spellings
        self._flags: dict[tuple[Pipe, Pipe, int], _Channel] = {}
        self._mutexes: dict[int, _Channel] = {}
        self._named_mutexes = functools.cache(self._find_mutexes)
        self._counters = Counters(order, findings, spellings)

    def call(self, call: SyncCall) -> None:
        order = self._order
        cores = call.cores
        match call.kind:
            case SyncKind.SYNC_SRC:
                for flag, callers in self._named_flags(call):
                    self._set_flag(call, flag, callers)
            case SyncKind.SYNC_DST:
                for flag, callers in self._named_flags(call):
                    self._wait_for_flag(call, flag, callers)
            case SyncKind.CROSS_CORE_SET:
                self._counters.set(call)
            case SyncKind.CROSS_CORE_WAIT:
                self._counters.wait(call)
            case SyncKind.MUTEX_LOCK | SyncKind.AUTO_LOCK:
                for mutex, callers in self._named_mutexes(call):
                    self._lock(call, mutex, callers)
            case SyncKind.MUTEX_UNLOCK | SyncKind.AUTO_UNLOCK:
                for mutex, callers in self._named_mutexes(call):
                    self._unlock(call, mutex, callers)
            case (
                SyncKind.BAR_MTE1 | SyncKind.BAR_MTE2 | SyncKind.BAR_MTE3 | SyncKind.BAR_M | SyncKind.BAR_FIX
            ):
                order.pipe_barrier(cores, PIPE_BARRIERS[call.kind])
            case SyncKind.BAR_ALL:
                order.core_barrier(cores)
            case SyncKind.SYNC_ALL:
                order.device_barrier(cores)
                self._counters.barrier(call)
            case SyncKind.LAUNCH | SyncKind.SYNCTHREADS:
                self._thread_barrier(cores)
            case SyncKind.GRID_SYNC:
                order.epoch = order.tick
            case SyncKind.GROUP_SYNC:
                assert order.release_acquire
                order.release_acquire.group_barriers(call.lanes, call.ids[0], order.tick)
            case SyncKind.THREADFENCE | SyncKind.THREADFENCE_BLOCK:
                self._fence(call, cores)
            case SyncKind.DCCI:
                pass  # it orders nothing, and only `Caches` needs it
            case SyncKind.STAGE_START | SyncKind.STAGE_END:
                pass  # see `stages.py`
            case SyncKind.STORE_TO_LOAD | SyncKind.STORE_TO_STORE:
                pass  # see `register_order.py`
            case _:
                assert_never(call.kind)

    def finish(self, is_whole: bool) -> None:
        """Report what is still set or locked, if the calls so far are all that the kernel makes."""
        self._counters.finish(is_whole)
        if not is_whole:
            return
        for flag in self._flags.values():
            self._report_if_taken(flag, _NEVER_AWAITED, self._spellings.wait_flag)
        for mutex in self._mutexes.values():
            self._report_if_taken(mutex, "is locked, and never unlocked", self._spellings.unlock)

    def _thread_barrier(self, cores: Array) -> None:
        is_present = np.zeros(self._topology.core_count, bool)  # `cores` may have an entry for each thread
        is_present[cores] = True
        distinct = np.flatnonzero(is_present)
        self._order.pipe_barrier(distinct, Pipe.V)
        if self._order.release_acquire:
            for core in distinct.tolist():
                self._order.release_acquire.join_threads(core)

    def _fence(self, call: SyncCall, cores: Array) -> None:
        order = self._order
        if order.release_acquire:
            progress = {core: order.progress(core, Pipe.V) for core in np.unique(cores).tolist()}
            order.release_acquire.fence(call.lanes, call.kind is SyncKind.THREADFENCE, order.tick, progress)

    def _named_flags(self, call: SyncCall) -> list[tuple[_Channel, Array]]:
        """Return each flag that the call names, with the cores that name it."""
        source, target = call.pipes
        named = []
        for flag_id, is_named in call.lanes_by_id.items():
            key = (source, target, flag_id)
            if key not in self._flags:
                self._flags[key] = _Channel(f"flag {flag_id} from {source} to {target}", self._order)
            named.append((self._flags[key], call.cores[is_named]))
        return named

    def _set_flag(self, call: SyncCall, flag: _Channel, cores: Array) -> None:
        source, _ = call.pipes
        set_twice = cores[flag.is_taken[cores]]
        if set_twice.size:
            core = set_twice[0]
            message = (
                f"{self._topology.on_core(flag.name, core)} is set again, but nothing has waited for it "
                f"since {line_of(flag.taken_at[core], call.at)}; a flag is one bit, so one of the two is lost"
            )
            spell = self._spellings
            hint = f"wait for it with {spell.wait_flag} first, or use another {spell.flag_id}"
            self._report(call.at, set_twice, message, hint)
        self._order.send(flag.snapshot, cores, source)
        flag.is_taken[cores] = True
        flag.taken_at[cores] = call.at

    def _wait_for_flag(self, call: SyncCall, flag: _Channel, cores: Array) -> None:
        _, target = call.pipes
        is_set = flag.is_taken[cores]
        stuck = cores[~is_set]
        if stuck.size:
            waiter = self._topology.on_core(target, stuck[0])
            message = f"deadlock: {waiter} waits for {flag.name}, which is not set"
            spell = self._spellings
            hint = (
                f"a {spell.set_flag} with the same pipes and {spell.flag_id} must come first, "
                "once for each wait"
            )
            self._report(call.at, stuck, message, hint)
        served = cores[is_set]
        self._order.receive(flag.snapshot, served, target)
        flag.is_taken[cores] = False

    def _find_mutexes(self, call: SyncCall) -> list[tuple[_Channel, Array]]:
        """Return each mutex that the call names, with the cores that name it. A negative id names none."""
        is_named: dict[int, Array] = {}
        for given, lanes in call.lanes_by_id.items():
            if given >= 0:
                for mutex_id in self._auto_ids.get(given, (given,)):
                    is_named[mutex_id] = is_named.get(mutex_id, False) | lanes
        for mutex_id in is_named:
            if mutex_id not in self._mutexes:
                self._mutexes[mutex_id] = _Channel(f"mutex {mutex_id}", self._order)
        return [(self._mutexes[mutex_id], call.cores[lanes]) for mutex_id, lanes in is_named.items()]

    def _lock(self, call: SyncCall, mutex: _Channel, cores: Array) -> None:
        (pipe,) = call.pipes
        is_held = mutex.is_taken[cores]
        stuck = cores[is_held]
        if stuck.size:
            core = stuck[0]
            waiter = self._topology.on_core(pipe, core)
            holder = _PIPES[mutex.holder[core]]
            if call.kind is SyncKind.AUTO_LOCK:
                waiter = f"{self._spellings.auto_mutex} on {waiter}"
            message = (
                f"deadlock: {waiter} waits for {mutex.name}, "
                f"which {holder} has held since {line_of(mutex.taken_at[core], call.at)}"
            )
            hint = f"release it with {self._spellings.unlock} first; one id cannot nest"
            self._report(call.at, stuck, message, hint)
        # A mutex does not order two holds of one pipe.
        handed_over = cores[mutex.holder[cores] != _PIPES.index(pipe)]
        self._order.receive(mutex.snapshot, handed_over, pipe)
        takers = cores[~is_held]
        mutex.is_taken[takers] = True
        mutex.taken_at[takers] = call.at
        mutex.is_automatic[takers] = call.kind is SyncKind.AUTO_LOCK
        mutex.holder[takers] = _PIPES.index(pipe)

    def _unlock(self, call: SyncCall, mutex: _Channel, cores: Array) -> None:
        (pipe,) = call.pipes
        if call.kind is SyncKind.AUTO_UNLOCK:
            # If its lock was a deadlock, the mutex still belongs to the first holder.
            cores = cores[mutex.is_automatic[cores]]
        else:
            strangers = cores[~mutex.is_taken[cores] | (mutex.holder[cores] != _PIPES.index(pipe))]
            if strangers.size:
                unlocker = self._topology.on_core(pipe, strangers[0])
                message = f"{unlocker} unlocks {mutex.name}, which it does not hold"
                spell = self._spellings
                hint = f"a {spell.lock} with the same pipe and {spell.mutex_id} must come first"
                self._report(call.at, strangers, message, hint)
        self._order.send(mutex.snapshot, cores, pipe)
        mutex.is_taken[cores] = False

    def _report_if_taken(self, channel: _Channel, fault: str, missing_call: str) -> None:
        for at in dict.fromkeys(channel.taken_at[channel.is_taken]):
            cores = np.flatnonzero(channel.is_taken & (channel.taken_at == at))
            message = f"{self._topology.on_core(channel.name, cores[0])} {fault}"
            self._report(at, cores, message, _add_matching(missing_call))

    def _report(self, at: Location, cores: Array, message: str, hint: str) -> None:
        """Report a fault of some cores. The message is about the first."""
        block = int(self._topology.block_of(cores[0]))
        finding = diagnostic("unpaired-sync", message, at, help=hint, block=block)
        self._findings.add((at.file, at.line, hint), len(cores), finding)


def _add_matching(call: str) -> str:
    return f"add the matching {call}; otherwise the next kernel on this core finds it so"
