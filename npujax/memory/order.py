"""Happens-before between pipes, kept as vector clocks.

Events are numbered by *ticks*, from 1. Pipes work through their instructions independently, so each pipe of
each core has a clock, with an entry for every pipe of every core in its *group*. If the clock of V has 7 for
MTE2, then all that MTE2 was given up to tick 7 is over before any later work of V starts. A group is a block,
or the whole launch if some cores of different blocks meet without the others.

An *epoch* is the time between two barriers of all cores. A parameter `cores` lists the numbers of cores, as
`lanes.py` defines them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.lanes import Topology
from npujax.memory.release_acquire import Progress, ReleaseAcquire, SparseClock, joined
from npujax.targets import CoreKind, Pipe


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a flag or mutex carries to the pipe that waits for it: the clock of the sender, on each core."""

    clocks: Array
    sparse_clocks: dict[int, SparseClock | None] = field(default_factory=dict)


class Order:
    """The clocks of all pipes, at one tick of a replay."""

    def __init__(
        self, topology: Topology, release_acquire: ReleaseAcquire | None, spans_blocks: bool
    ) -> None:
        """`release_acquire` is None for a kernel that orders nothing by fences or by polling."""
        self.topology = topology
        self.release_acquire = release_acquire
        self.tick = 0
        self.epoch = 0  # the tick of the last barrier of all cores: everything before it is over
        # The rules on atomics ask for the clock of V, so a vector core's pipes always have a place.
        pipes = dict.fromkeys(pipe for kind in (CoreKind.VECTOR, *topology.cores) for pipe in kind.pipes)
        self._pipes = {pipe: number for number, pipe in enumerate(pipes)}
        self.group_size = topology.core_count if spans_blocks else len(topology.cores)
        self._places = np.arange(topology.core_count) % self.group_size  # by core: its place in its group
        # Indexed by pipe and core, and then by the other core's place and the other pipe.
        self._clocks = np.zeros((len(pipes), topology.core_count, self.group_size, len(pipes)), np.int64)

    def entries(self, pipe: Pipe, other_pipe: Pipe) -> Array:
        """Return the entries for `other_pipe` in the clocks of `pipe`, by core and the other core's place."""
        return self._clocks[self._pipes[pipe], :, :, self._pipes[other_pipe]]

    def finished(self, other_cores: Any, other_pipe: Pipe, cores: Any, pipe: Pipe) -> Array:
        """Return the ticks up to which the work of the other pipe is over before later work of `pipe`.

        Clocks do not reach into other groups, so there the answer is 0.
        """
        entries = self.entries(pipe, other_pipe)
        size = self.group_size
        if size == 1:  # the same as below, without dividing arrays as large as a tensor
            return np.where(other_cores == cores, entries[:, 0][cores], 0)
        in_one_group = other_cores // size == cores // size
        return np.where(in_one_group, entries[cores, other_cores % size], 0)

    def is_over(self, tick: int, other_core: int, other_pipe: Pipe, core: int, pipe: Pipe) -> bool:
        """Whether what the other pipe was given at a tick is over before later work of `pipe`."""
        if tick <= self.epoch:
            return True
        group, place = divmod(other_core, self.group_size)
        return group == core // self.group_size and tick <= self.entries(pipe, other_pipe).item(core, place)

    def progress(self, core: int, pipe: Pipe) -> Progress:
        """Return the clock of one pipe, as the entries of a sparse clock."""
        clock = self._clocks[self._pipes[pipe], core].tolist()
        first = core - core % self.group_size
        return tuple(
            ((other_core, other_pipe), tick)
            for other_core, ticks in enumerate(clock, start=first)
            for other_pipe, tick in zip(self._pipes, ticks, strict=True)
        )

    def pipe_barrier(self, cores: Array, pipe: Pipe) -> None:
        """Put all earlier work of a pipe before its later work."""
        self.entries(pipe, pipe)[cores, self._places[cores]] = self.tick

    def core_barrier(self, cores: Array) -> None:
        """Put the earlier work of all pipes of each core, and all they waited for, before its later work."""
        if self.group_size > 1:
            self._clocks[:, cores] = self._clocks[:, cores].max(axis=0)
        self._clocks[:, cores, self._places[cores]] = self.tick
        if self.release_acquire:
            for core in cores.tolist():
                self.release_acquire.join_pipes(core, self.topology.kind_of(core).pipes)

    def device_barrier(self, cores: Array) -> None:
        """Put the earlier work of these cores before the later work of each. All cores start a new epoch."""
        if cores.size == self.topology.core_count:
            self.epoch = self.tick
            return
        self.core_barrier(cores)
        snapshot = self.empty_snapshot()
        self.send(snapshot, cores, Pipe.S)
        everyone = cores.tolist()
        for core in everyone:
            self.receive_from(snapshot, everyone, [core for _ in everyone], Pipe.S)
        self.core_barrier(cores)

    def stall_issue(self, cores: Array) -> None:
        """Put what pipe S has waited for before the later work of all pipes, since S issues that work."""
        snapshot = self.empty_snapshot()
        self.send(snapshot, cores, Pipe.S)
        for pipe in self._pipes:
            self.receive(snapshot, cores, pipe)

    def empty_snapshot(self) -> Snapshot:
        return Snapshot(np.zeros(self._clocks.shape[1:], np.int64))

    def send(self, snapshot: Snapshot, cores: Array, pipe: Pipe) -> None:
        """Store in the snapshot what is over once the pipe has done all its work so far."""
        number = self._pipes[pipe]
        snapshot.clocks[cores] = self._clocks[number].take(cores, axis=0)
        snapshot.clocks[cores, self._places[cores], number] = self.tick
        if self.release_acquire:
            for core in cores.tolist():
                snapshot.sparse_clocks[core] = self.release_acquire.pipe_clock(core, pipe)

    def send_with_scalar_work(self, snapshot: Snapshot, cores: Array, pipe: Pipe) -> None:
        """Store what `send` does for a pipe and for S together: S has issued the call that sends."""
        self.send(snapshot, cores, Pipe.S)
        scalar_clocks = snapshot.clocks[cores]
        scalar_sparse_clocks = dict(snapshot.sparse_clocks)
        self.send(snapshot, cores, pipe)
        snapshot.clocks[cores] = np.maximum(snapshot.clocks[cores], scalar_clocks)
        for core, clock in scalar_sparse_clocks.items():
            snapshot.sparse_clocks[core] = joined(snapshot.sparse_clocks[core], clock)

    def receive_from(self, snapshot: Snapshot, senders: list[int], receivers: list[int], pipe: Pipe) -> None:
        """Put what each sender stored before the later work of a pipe on its receiver, in the same group.

        The entries of one receiver must be adjacent.
        """
        firsts = [n for n, receiver in enumerate(receivers) if n == 0 or receiver != receivers[n - 1]]
        distinct = [receivers[n] for n in firsts]
        sent = np.maximum.reduceat(snapshot.clocks[senders], firsts)
        clocks = self._clocks[self._pipes[pipe]]
        clocks[distinct] = np.maximum(clocks[distinct], sent)
        if self.release_acquire:
            for sender, receiver in zip(senders, receivers, strict=True):
                self.release_acquire.acquire(receiver, pipe, snapshot.sparse_clocks.get(sender))

    def receive(self, snapshot: Snapshot, cores: Array, pipe: Pipe) -> None:
        """Put what each core stored before the later work of a pipe on the same core."""
        clocks = self._clocks[self._pipes[pipe]]
        clocks[cores] = np.maximum(clocks.take(cores, axis=0), snapshot.clocks.take(cores, axis=0))
        if self.release_acquire:
            for core in cores.tolist():
                self.release_acquire.acquire(core, pipe, snapshot.sparse_clocks.get(core))
