"""Happens-before on each core: flags, pipe barriers, mutexes and thread barriers, and their misuse.

Events are numbered by *ticks*. Pipes work through their instructions on their own, so each has a clock: for
every pipe of its core, the tick up to which that pipe's work is over before any later work of its own starts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from npujax.diagnostics import Location, diagnostic
from npujax.memory.events import BLOCK_SHIFT, MTE2, MTE3, PIPES, Array, Call, Findings, V, block_of, line_of
from npujax.memory.tickets import Heard, Tickets

_FREE = -1


class _Channel:
    """One flag or mutex, on every core."""

    def __init__(self, name: str, blocks: int) -> None:
        self.name = name
        self.taken_at = np.full(blocks, None, object)  # the call that has set or locked it
        self.pipe = np.full(blocks, _FREE)  # of that call or, once it is free, of the last one
        self.is_taken = np.zeros(blocks, bool)
        self.clock = np.zeros((blocks, len(PIPES)), np.int64)
        self.heard: dict[int, Heard | None] = {}


class Order:
    def __init__(
        self, blocks: int, auto_ids: dict[int, Sequence[int]], tickets: Tickets | None, findings: Findings
    ) -> None:
        """`auto_ids` gives the mutexes that each automatic id stands for."""
        self.known = np.zeros((blocks, len(PIPES), len(PIPES)), np.int64)  # block, pipe, other pipe
        self.epoch = 0  # the tick of the last `sync_all`: all before it is over, on every core
        self.tick = 0
        self.tickets, self._auto_ids, self._findings = tickets, auto_ids, findings
        self._flags: dict[tuple[int, ...], _Channel] = {}
        self._mutexes: dict[int, _Channel] = {}
        self._barriers_passed = np.zeros(blocks, np.int64)

    def take_turn(self, blocks: Array, pipe: int) -> None:
        """All earlier work on this pipe is over."""
        self.known[blocks, pipe, pipe] = self.tick

    def call(self, call: Call) -> None:
        blocks = block_of(call.who)
        match call.name:
            case "sync_src" | "sync_dst":
                for number in np.unique(call.ids[0]).tolist():
                    self._flag(call, number, blocks[call.ids[0] == number])
            case "mutex_lock" | "mutex_unlock" | "auto_lock" | "auto_unlock":
                for number, takers in self._by_mutex(call).items():
                    self._mutex(call, number, blocks[takers])
            case "bar_mte2" | "bar_mte3":
                self.take_turn(blocks, MTE2 if call.name == "bar_mte2" else MTE3)
            case "bar_all":
                self.known[blocks] = self.tick
                self._tell_all_pipes(blocks)
            case "sync_all":
                most = self._barriers_passed.max()
                self._barriers_passed[blocks] += 1
                self.epoch = self.tick if self._barriers_passed.max() > most else self.epoch
            case "launch" | "syncthreads":
                self.take_turn(blocks, V)
                for block in np.unique(blocks).tolist() if self.tickets else ():
                    self.tickets.share(block)  # type: ignore[union-attr]
            case "threadfence" | "threadfence_block" if self.tickets:
                self.tickets.fence(call.who, call.name == "threadfence", self.tick, self.known[:, V])

    def _tell_all_pipes(self, blocks: Array) -> None:
        if tickets := self.tickets:
            for block in blocks.tolist():
                for news in [tickets.of(block << BLOCK_SHIFT, pipe) for pipe in range(len(PIPES))]:
                    for pipe in range(len(PIPES)):
                        tickets.tell(block, pipe, news)

    def _send(self, channel: _Channel, blocks: Array, pipe: int) -> None:
        channel.clock[blocks] = self.known[blocks, pipe]
        channel.clock[blocks, pipe] = self.tick
        if self.tickets:
            channel.heard |= {b: self.tickets.of(b << BLOCK_SHIFT, pipe) for b in blocks.tolist()}

    def _receive(self, channel: _Channel, blocks: Array, pipe: int) -> None:
        self.known[blocks, pipe] = np.maximum(self.known[blocks, pipe], channel.clock[blocks])
        if self.tickets:
            for block in blocks.tolist():
                self.tickets.tell(block, pipe, channel.heard.get(block))

    def _flag(self, call: Call, number: int, blocks: Array) -> None:
        source, target = call.pipes
        if (flag := self._flags.get((source, target, number))) is None:
            name = f"flag {number} from {PIPES[source]} to {PIPES[target]}"
            flag = self._flags[source, target, number] = _Channel(name, len(self.known))
        is_set = flag.is_taken[blocks]
        if call.name == "sync_src":
            self._unpaired(
                call.at,
                blocks[is_set],
                lambda b: (
                    f"{flag.name} is set again, but nothing has waited for it since "
                    f"{line_of(flag.taken_at[b], call.at)}; a flag is one bit, so one of the two is lost"
                ),
                "wait for it with pl.system.sync_dst first, or use another event_id",
            )
            self._send(flag, blocks, source)
            flag.taken_at[blocks] = call.at
        else:
            self._unpaired(
                call.at,
                blocks[~is_set],
                lambda b: f"deadlock: {PIPES[target]} waits for {flag.name}, which is not set",
                "a pl.system.sync_src with the same pipes and event_id must come first, once for each wait",
            )
            self._receive(flag, blocks[is_set], target)
        flag.is_taken[blocks] = call.name == "sync_src"

    def _by_mutex(self, call: Call) -> dict[int, Array]:
        """For each mutex, which lanes name it. Naming it twice counts once."""
        found: dict[int, Array] = {}
        for ids in call.ids:
            for given in np.unique(ids[ids >= 0]).tolist():
                for number in self._auto_ids.get(given, (given,)):
                    found[number] = found.get(number, False) | (ids == given)
        return found

    def _mutex(self, call: Call, number: int, blocks: Array) -> None:
        if (mutex := self._mutexes.get(number)) is None:
            mutex = self._mutexes[number] = _Channel(f"mutex {number}", len(self.known))
        (pipe,), is_held, is_automatic = call.pipes, mutex.is_taken[blocks], call.name.startswith("auto")
        if call.name.endswith("_lock"):
            self._unpaired(
                call.at,
                blocks[is_held],
                lambda b: (
                    f"deadlock: {'Auto Mutex on ' * is_automatic}{PIPES[pipe]} waits for {mutex.name}, "
                    f"which {PIPES[mutex.pipe[b]]} has held since {line_of(mutex.taken_at[b], call.at)}"
                ),
                "release it with pl.system.mutex_unlock first; one id cannot nest",
            )
            self._receive(mutex, blocks[mutex.pipe[blocks] != pipe], pipe)
            blocks = blocks[~is_held]
            mutex.is_taken[blocks], mutex.pipe[blocks], mutex.taken_at[blocks] = True, pipe, call.at
            return
        if is_automatic:  # after a deadlock, the hold is still its first owner's
            blocks = blocks[mutex.taken_at[blocks] == call.at]
        else:
            self._unpaired(
                call.at,
                blocks[~is_held | (mutex.pipe[blocks] != pipe)],
                lambda b: f"{PIPES[pipe]} unlocks {mutex.name}, which it does not hold",
                "a pl.system.mutex_lock with the same pipe and mutex_id must come first",
            )
        self._send(mutex, blocks, pipe)
        mutex.is_taken[blocks] = False

    def finish(self) -> None:
        """Report what is still set or held as the kernel ends."""
        ends = (
            (self._flags, "is set, and nothing waits for it", "pl.system.sync_dst"),
            (self._mutexes, "is locked, and never unlocked", "pl.system.mutex_unlock"),
        )
        for channels, what, cure in ends:
            for channel in channels.values():
                for at in dict.fromkeys(channel.taken_at[channel.is_taken]):
                    blocks = np.flatnonzero(channel.is_taken & (channel.taken_at == at))
                    hint = f"add the matching {cure}; otherwise the next kernel on this core finds it so"
                    self._unpaired(at, blocks, f"{channel.name} {what}", hint)

    def _unpaired(self, at: Location, blocks: Array, what: str | Callable[[int], str], hint: str) -> None:
        if blocks.size:
            block = int(blocks[0])
            message = what if isinstance(what, str) else what(block)
            found = diagnostic("unpaired-sync", message, at, help=hint, block=block)
            self._findings.add((at.file, at.line, hint), blocks.size, lambda: found)
