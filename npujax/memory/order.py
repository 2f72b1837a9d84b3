"""Happens-before between the pipes of a block, kept as vector clocks.

Events are numbered by *ticks*, from 1. Pipes work through their instructions independently, so each pipe of
each core has a clock, with an entry for every pipe of every core in the block. If the clock of V has 7 for
MTE2, then all that MTE2 was given up to tick 7 is over before any later work of V starts.

An *epoch* is the time between two barriers of all cores. A parameter `cores` lists the numbers of cores, as
`lanes.py` defines them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.lanes import Topology
from npujax.memory.release_acquire import Progress, ReleaseAcquire, SparseClock
from npujax.targets import CoreKind, Pipe


@dataclass(frozen=True)
class Snapshot:
    """What a flag or mutex carries to the pipe that waits for it: the clock of the sender, on each core."""

    clocks: Array
    sparse_clocks: dict[int, SparseClock | None] = field(default_factory=dict)


class Order:
    """The clocks of all pipes, at one tick of a replay."""

    def __init__(self, topology: Topology, release_acquire: ReleaseAcquire | None) -> None:
        """`release_acquire` is None for a kernel that orders nothing by fences or by polling."""
        self.topology = topology
        self.release_acquire = release_acquire
        self.tick = 0
        self.epoch = 0  # the tick of the last barrier of all cores: everything before it is over
        # The rules on atomics ask for the clock of V, so a vector core's pipes always have a place.
        pipes = dict.fromkeys(pipe for kind in (CoreKind.VECTOR, *topology.cores) for pipe in kind.pipes)
        self._pipes = {pipe: number for number, pipe in enumerate(pipes)}
        per_block = len(topology.cores)
        self._places = np.arange(topology.core_count) % per_block  # by core: its place within its block
        # Indexed by pipe and core, and then by the other core's place and the other pipe.
        self._clocks = np.zeros((len(pipes), topology.core_count, per_block, len(pipes)), np.int64)
        self._barriers_passed = np.zeros(topology.core_count, np.int64)

    def entries(self, pipe: Pipe, other_pipe: Pipe) -> Array:
        """Return the entries for `other_pipe` in the clocks of `pipe`, by core and the other core's place."""
        return self._clocks[self._pipes[pipe], :, :, self._pipes[other_pipe]]

    def finished(self, other_cores: Array, other_pipe: Pipe, cores: Any, pipe: Pipe) -> Array:
        """Return the ticks up to which the work of the other pipe is over before later work of `pipe`.

        Clocks do not reach into other blocks, so there the answer is 0.
        """
        entries = self.entries(pipe, other_pipe)
        per_block = len(self.topology.cores)
        if per_block == 1:  # the same as below, without dividing arrays as large as a tensor
            return np.where(other_cores == cores, entries[:, 0][cores], 0)
        in_one_block = other_cores // per_block == cores // per_block
        return np.where(in_one_block, entries[cores, other_cores % per_block], 0)

    def progress(self, core: int, pipe: Pipe) -> Progress:
        """Return the clock of one pipe, as the entries of a sparse clock."""
        clock = self._clocks[self._pipes[pipe], core].tolist()
        return tuple(
            ((other_core, other_pipe), tick)
            for other_core, ticks in zip(self.topology.block_cores(core), clock, strict=True)
            for other_pipe, tick in zip(self._pipes, ticks, strict=True)
        )

    def pipe_barrier(self, cores: Array, pipe: Pipe) -> None:
        """Put all earlier work of a pipe before its later work."""
        self.entries(pipe, pipe)[cores, self._places[cores]] = self.tick

    def core_barrier(self, cores: Array) -> None:
        """Put the earlier work of all pipes of each core, and all they waited for, before its later work."""
        if len(self.topology.cores) > 1:
            self._clocks[:, cores] = self._clocks[:, cores].max(axis=0)
        self._clocks[:, cores, self._places[cores]] = self.tick
        if self.release_acquire:
            for core in cores.tolist():
                self.release_acquire.join_pipes(core, self.topology.kind_of(core).pipes)

    def device_barrier(self, cores: Array) -> None:
        """Start a new epoch, unless these cores are passing a barrier that others have passed already."""
        most = self._barriers_passed.max()
        self._barriers_passed[cores] += 1
        if self._barriers_passed.max() > most:
            self.epoch = self.tick

    def empty_snapshot(self) -> Snapshot:
        return Snapshot(np.zeros_like(self._clocks[0]))

    def send(self, snapshot: Snapshot, cores: Array, pipe: Pipe) -> None:
        """Store in the snapshot what is over once the pipe has done all its work so far."""
        number = self._pipes[pipe]
        snapshot.clocks[cores] = self._clocks[number].take(cores, axis=0)
        snapshot.clocks[cores, self._places[cores], number] = self.tick
        if self.release_acquire:
            for core in cores.tolist():
                snapshot.sparse_clocks[core] = self.release_acquire.pipe_clock(core, pipe)

    def receive(self, snapshot: Snapshot, senders: Array, cores: Array, pipe: Pipe) -> None:
        """Put what each sender stored before the later work of the pipe, on a core of the same block."""
        clocks = self._clocks[self._pipes[pipe]]
        clocks[cores] = np.maximum(clocks.take(cores, axis=0), snapshot.clocks.take(senders, axis=0))
        if self.release_acquire:
            for sender, core in zip(senders.tolist(), cores.tolist(), strict=True):
                self.release_acquire.acquire(core, pipe, snapshot.sparse_clocks.get(sender))
