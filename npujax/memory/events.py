"""What a kernel did in one run, as the checker takes it: accesses and sync calls, in the order of issue.

One event holds the work of one statement in all the lanes that ran it. `lanes.py` defines lane ids.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

import numpy as np

from npujax.diagnostics import Location
from npujax.memory.lanes import Array
from npujax.targets import Owner, Pipe, Space

Kind = Literal[
    "read",
    "peek",  # a read that does not mind undefined bytes
    "borrow",  # may have read, which only later writes must respect
    "write",
    "atomic",
    "invalidate",  # makes bytes undefined
    "invalidate_data",  # the same, but bytes that were written as padding stay defined
]
WRITES: tuple[Kind, ...] = ("write", "atomic")
INVALIDATIONS: tuple[Kind, ...] = ("invalidate", "invalidate_data")


class SyncKind(StrEnum):
    """The calls that order work. Their values are the names that a plan shows."""

    SYNC_SRC = auto()  # sets a flag between two pipes of a core
    SYNC_DST = auto()  # waits for it
    CROSS_CORE_SET = auto()  # adds 1 to a counter of each core of the other kind in the block
    CROSS_CORE_WAIT = auto()  # waits for a set from each core of the other kind, and takes it
    MUTEX_LOCK = auto()
    MUTEX_UNLOCK = auto()
    AUTO_LOCK = auto()  # the compiler puts these two around an operation
    AUTO_UNLOCK = auto()
    BAR_ALL = auto()  # a barrier for all pipes of a core
    BAR_MTE2 = auto()
    BAR_MTE3 = auto()
    SYNC_ALL = auto()  # a barrier for all cores of all blocks
    LAUNCH = auto()  # the start or the end of SIMT code
    SYNCTHREADS = auto()
    THREADFENCE = auto()
    THREADFENCE_BLOCK = auto()
    DCCI = auto()  # writes the data cache back


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor, or all the copies of a stretch of on-chip memory in a row. Addresses count its cells."""

    space: Space
    cells: int
    cell_bytes: int
    copies: int = 1
    start: int = 0  # the address of the stretch in its space, in bytes

    @property
    def is_on_chip(self) -> bool:
        return self.space.owner is not Owner.DEVICE

    @property
    def cells_per_copy(self) -> int:
        return self.cells // self.copies

    def byte(self, cell: int) -> int:
        """Return the address of a cell as the kernel sees it: within the tensor, or within the space."""
        within_copy = cell % self.cells_per_copy if self.is_on_chip else cell
        return self.start + within_copy * self.cell_bytes


@dataclass(frozen=True, eq=False)
class Site:
    """One operand of one statement."""

    at: Location
    issued_at: Location  # in the outer kernel, where a sync call can go
    action: str  # what messages call the statement
    kind: Kind
    pipe: Pipe
    memory: Memory
    locate: Callable[[int], tuple[str, tuple[int, ...]]]  # the tensor or tile, and the index, at a byte
    pads: bool = False  # what it writes may be meant to lie around a narrower load
    observes: bool = False  # an atomic whose old value is used
    stores: bool = False  # a write whose values a run can record
    is_awaited: bool = False  # a read that is over before its core issues any write to this memory
    guards_atomic: bool = False  # a read that decides whether to try an atomic on this memory
    guards_store: bool = False  # a read that decides whether to store to its very element
    polls: bool = False  # a read with which scalar code waits for another core


@dataclass(frozen=True)
class Access:
    """The runs of cells that one execution of a site touches. Atomics are in the order in which they land."""

    site: Site
    lanes: Array  # the lane id for each run
    starts: Array
    stops: Array | None = None  # None: each run is one cell
    values: Array | None = None  # the bits that it stores in each cell, if they were recorded

    def run_stops(self) -> Array:
        """Return the cell after the last of each run."""
        return self.starts + 1 if self.stops is None else self.stops


@dataclass(frozen=True)
class SyncCall:
    """One execution of a statement that orders work."""

    at: Location
    kind: SyncKind
    lanes: Array
    pipes: tuple[Pipe, ...] = ()
    ids: tuple[Array, ...] = ()  # each has an id for every lane
    memory: Memory | None = None  # for a `DCCI` of one line


Event = Access | SyncCall


def expand(counts: Array) -> tuple[Array, Array]:
    """Return the pairs `(i, j)` with `j < counts[i]`, as an array of each `i` and an array of each `j`."""
    groups = np.repeat(np.arange(counts.size), counts)
    firsts = np.cumsum(counts) - counts
    return groups, np.arange(groups.size) - np.repeat(firsts, counts)
