"""What a kernel did in one run, as the checker takes it: accesses and sync calls, in the order of issue.

One event holds a statement's work in all lanes. A lane is named by a single number, its *who*: the block in
the high bits, and in the low ones the thread, or `CORE` outside SIMT code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal

import numpy as np

from npujax.diagnostics import Diagnostic, Location

Array = np.ndarray[Any, Any]

PIPES = ("S", "MTE2", "V", "MTE3")
S, MTE2, V, MTE3 = range(len(PIPES))

BLOCK_SHIFT = 12
CORE, FIRST_THREAD = 1, 8  # the other low numbers are for those who need a name for several lanes, or a pipe

# "peek" reads without minding unset bytes, and "borrow" may have read, which only later writes must respect.
# "spoil" makes bytes undefined; "outdate" does so unless they were laid as padding.
Kind = Literal["read", "peek", "borrow", "write", "atomic", "spoil", "outdate"]


class SyncKind(StrEnum):
    """The calls that order work. Their values are the names that a plan shows."""

    SYNC_SRC = auto()  # sets a flag between two pipes
    SYNC_DST = auto()  # waits for it
    MUTEX_LOCK = auto()
    MUTEX_UNLOCK = auto()
    AUTO_LOCK = auto()
    AUTO_UNLOCK = auto()
    BAR_ALL = auto()
    BAR_MTE2 = auto()
    BAR_MTE3 = auto()
    THREADFENCE = auto()
    THREADFENCE_BLOCK = auto()
    DCCI = auto()  # writes the data cache back


def block_of(who: Any) -> Any:
    return who >> BLOCK_SHIFT


def thread_of(who: Any) -> Any:
    """Negative outside SIMT code."""
    return (who & (1 << BLOCK_SHIFT) - 1) - FIRST_THREAD


def lane_details(who: int) -> dict[str, Any]:
    return {"block": int(block_of(who)), "thread": int(thread_of(who)) if thread_of(who) >= 0 else None}


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor or, block after block, a stretch of UB. Addresses count its cells."""

    space: Literal["GM", "UB"]
    cells: int
    cell_bytes: int
    start: int = 0  # in UB, the first byte of the stretch
    block_cells: int = 0

    def byte(self, cell: int) -> int:
        return self.start + (cell % self.block_cells if self.block_cells else cell) * self.cell_bytes


@dataclass(frozen=True, eq=False)
class Site:
    """One operand of one statement."""

    at: Location
    issued_at: Location  # in the outer kernel, where a sync call can go
    action: str  # such as "pl.load"
    kind: Kind
    pipe: int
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
    site: Site
    who: Array  # for each run of cells; atomics are listed in the order in which they land
    starts: Array
    stops: Array | None = None  # None: each run is one cell
    values: Array | None = None  # the bits that it stores in each cell, if they were recorded


@dataclass(frozen=True)
class Call:
    at: Location
    name: str
    who: Array
    pipes: tuple[int, ...] = ()
    ids: tuple[Array, ...] = ()  # each has an id for every lane
    memory: Memory | None = None  # for a "dcci" of one line


Event = Access | Call


def spread(counts: Array) -> tuple[Array, Array]:
    """Number `counts[i]` things for each i: give each one's i, and its place among them."""
    owners = np.repeat(np.arange(counts.size), counts)
    return owners, np.arange(owners.size) - np.repeat(np.cumsum(counts) - counts, counts)


def line_of(other: Location, here: Location) -> str:
    return f"line {other.line}" if other.file == here.file else f"{other.file}:{other.line}"


class Findings:
    """Keeps the first of each finding, and counts its repeats. An error takes the place of a warning."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Diagnostic] = {}
        self._counts: dict[Hashable, int] = {}

    def add(
        self, key: Hashable, count: int, describe: Callable[[], Diagnostic], is_error: bool = False
    ) -> None:
        if key not in self._first or (is_error and self._first[key].severity == "warning"):
            self._first[key] = describe()
        self.repeat(key, count)

    def repeat(self, key: Hashable, count: int) -> None:
        self._counts[key] = self._counts.get(key, 0) + count

    def merged(self) -> list[Diagnostic]:
        return [repeated(first, self._counts[key]) for key, first in self._first.items()]


def repeated(finding: Diagnostic, count: int) -> Diagnostic:
    if count == 1:
        return finding
    return dataclasses.replace(finding, message=f"{finding.message} ({count:,} times)", count=count)
