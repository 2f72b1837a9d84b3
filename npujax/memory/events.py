"""What a kernel did in one run, as the checker takes it: accesses and sync calls, in the order of issue.

A *lane* is a thread, or a core outside SIMT code; `lanes.py` defines lane ids. One event holds the work of
one statement in all the lanes that ran it. The loops of a kernel repeat few distinct events. So a list may
hold one object many times, and what depends on the event alone is worked out once.

A *cell* is the unit in which a memory is addressed. It is one element or, where the kernel sees the same
bytes as several types, an element of the narrowest type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Literal, TypeVar

import numpy as np

from npujax.diagnostics import Location
from npujax.memory.arrays import Array
from npujax.memory.cross_core import FlagMode
from npujax.memory.lanes import core_of
from npujax.memory.matrices import Matrices
from npujax.targets import L1, SCALING, CoreKind, Owner, Pipe, Space

Kind = Literal[
    "read",
    # The read of a debug dump. It can race, but it may read undefined bytes.
    "debug_read",
    # The chip stages a fill somewhere in UB, so a fill counts as a possible read of every tile. It races with
    # a later write to the tile, but not with an earlier one, and it may read undefined bytes.
    "possible_read",
    "write",
    "atomic",
    # Makes bytes undefined, as an operation does with the rest of a tile around its valid region.
    "invalidate",
    # What a narrower load does to the rest of its tile: see `Site.survives_narrower_load`.
    "invalidate_data",
]
WRITES: tuple[Kind, ...] = ("write", "atomic")
INVALIDATIONS: tuple[Kind, ...] = ("invalidate", "invalidate_data")


class SyncKind(StrEnum):
    """The calls that order work. Their values are the names that a plan shows."""

    SYNC_SRC = auto()  # sets a flag between two pipes of a core
    SYNC_DST = auto()  # waits for it
    CROSS_CORE_SET = auto()  # see `cross_core.py`
    CROSS_CORE_WAIT = auto()
    MUTEX_LOCK = auto()
    MUTEX_UNLOCK = auto()
    AUTO_LOCK = auto()  # the compiler puts these two around an operation
    AUTO_UNLOCK = auto()
    BAR_ALL = auto()  # a barrier for all pipes of a core
    BAR_MTE1 = auto()
    BAR_MTE2 = auto()
    BAR_MTE3 = auto()
    BAR_M = auto()
    BAR_FIX = auto()
    SYNC_ALL = auto()  # a barrier for the cores of all blocks
    LAUNCH = auto()  # the start or the end of SIMT code
    SYNCTHREADS = auto()
    GRID_SYNC = auto()  # a barrier for the threads of all blocks
    GROUP_SYNC = auto()  # a barrier for some lanes of a warp; its id is the mask of those lanes
    THREADFENCE = auto()
    THREADFENCE_BLOCK = auto()
    DCCI = auto()  # writes the data cache back
    STORE_TO_LOAD = auto()  # in register code, a barrier between earlier stores and later loads
    STORE_TO_STORE = auto()
    # These two mark a stage of a pipeline, and order nothing. The ids of the start are the stage's iteration,
    # and how many iterations it runs behind the first stage of its core.
    STAGE_START = auto()
    STAGE_END = auto()


# The pipe whose earlier work each of these barriers puts before its later work.
PIPE_BARRIERS = {
    SyncKind.BAR_MTE1: Pipe.MTE1,
    SyncKind.BAR_MTE2: Pipe.MTE2,
    SyncKind.BAR_MTE3: Pipe.MTE3,
    SyncKind.BAR_M: Pipe.M,
    SyncKind.BAR_FIX: Pipe.FIX,
}


def queues_of(kind: SyncKind, pipes: tuple[Pipe, ...]) -> tuple[Pipe, ...]:
    """Return the pipes in whose queues a sync call stands, given the pipes that it names."""
    match kind:
        case SyncKind.SYNC_SRC:
            return pipes[:1]
        case SyncKind.SYNC_DST:
            return pipes[1:]
        case SyncKind.BAR_ALL | SyncKind.SYNC_ALL:
            return tuple(Pipe)
        case SyncKind.DCCI:
            return (Pipe.S,)
        case SyncKind.STAGE_START | SyncKind.STAGE_END:
            return ()
        case _ if kind in PIPE_BARRIERS:
            return (PIPE_BARRIERS[kind],)
        case _:
            return pipes or (Pipe.V,)  # the calls of SIMT and register code name no pipe


class Phase(Enum):
    """How an instruction uses the *unit flags* that L0C has for its bytes, which are 0 at the launch.

    Pipe M waits for them to be 0, and pipe FIX for them to be 1.
    """

    PARTIAL = auto()  # it only waits
    FINAL = auto()  # it waits, and then turns them over


@dataclass(frozen=True, eq=False)
class Memory:
    """An address space of the checker: one tensor, or one range of addresses in an on-chip memory such as UB.

    Each core or block has its own copy of an on-chip range. The copies are numbered end to end, so with 100
    cells in each, cell 205 is cell 5 of the third copy.
    """

    space: Space
    cells: int  # the number of cells in all copies together
    cell_bytes: int
    copies: int = 1
    start: int = 0  # the byte at which an on-chip range starts in its space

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
    issued_at: Location  # the line of the outer kernel that issues it, which for SIMT code is the launch
    action: str  # what messages call the statement
    kind: Kind
    pipe: Pipe
    memory: Memory
    # Takes a byte address. Returns the name of the tensor or tile there, and the index of the element.
    locate: Callable[[int], tuple[str, tuple[int, ...]]]
    # A load that fills only part of a tile leaves the rest undefined, except for the bytes that such a site
    # wrote. They may be meant as padding: `expands`, `fillpad` and every store of single elements count.
    survives_narrower_load: bool = False
    observes: bool = False  # it is an atomic whose old value is used
    can_record_values: bool = False  # it is a write whose values a run can record; not every write is
    # It is a scalar read whose value the core uses before it issues any write to this memory. So the read is
    # over by then, and needs no flag.
    is_used_before_overwrite: bool = False
    guards_atomic: bool = False  # it is a read that decides whether to try an atomic on this memory
    guards_store: bool = False  # it is a read that decides whether to store to the same element
    polls: bool = False  # it is a read with which scalar code waits for another core
    phase: Phase | None = None  # that of its instruction, if the memory is L0C
    carries: bool = False  # its instruction only passes undefined elements on: see `carrying.py`
    is_register_code: bool = False  # then it stands for all the loads, or all the stores, of a tile in a call
    instruction: object = None  # the same object for all the sites of one instruction

    @functools.cached_property
    def pipes(self) -> tuple[Pipe, ...]:
        """The pipes whose flags order it. The move from L1 to Scaling is documented for two."""
        space = self.memory.space
        is_move_to_scaling = (space, self.kind) in ((L1, "read"), (SCALING, "write"))
        return (Pipe.FIX, Pipe.MTE1) if self.pipe is Pipe.FIX and is_move_to_scaling else (self.pipe,)


@dataclass(frozen=True, eq=False)
class Access:
    """The ranges of cells that one execution of a site touches.

    Each array has an entry for each range, and a lane may have many ranges. Those of an atomic are listed in
    the order in which the updates take effect.
    """

    site: Site
    lanes: Array  # the id of the lane that touches the range
    starts: Array  # the first cell of the range
    stops: Array | None = None  # the cell after its last; None if each range is one cell
    values: Array | None = None  # the bits stored, if they were recorded; each range is then one cell
    matrices: Matrices | None = None  # what the ranges are, if the site carries, or has a fractal tile
    line_at: Callable[[int], Location] | None = None  # for register code, the line that touches a byte

    def range_stops(self) -> Array:
        """Return the cell after the last of each range."""
        return self.starts + 1 if self.stops is None else self.stops


@dataclass(frozen=True, eq=False)
class SyncCall:
    """One execution of a statement that orders work."""

    at: Location
    kind: SyncKind
    lanes: Array  # the ids of the lanes that make the call
    pipes: tuple[Pipe, ...] = ()
    # One array for each id that the call takes, indexed like `lanes`. An id names a flag or a mutex or, for a
    # `DCCI` of one cache line, is the number of that line in `memory`.
    ids: tuple[Array, ...] = ()
    memory: Memory | None = None  # the tensor, if this is a `DCCI` of one cache line
    mode: FlagMode = FlagMode.INTRA_BLOCK  # of a cross-core flag
    among: tuple[CoreKind, ...] = tuple(CoreKind)  # the kinds of core that meet at a `SYNC_ALL`
    reserved_ids: tuple[int, ...] = ()  # the cross-core flags that a `SYNC_ALL` uses itself
    is_automatic: bool = False  # it is a cross-core call that the compiler has put in

    @functools.cached_property
    def cores(self) -> Array:
        """The core of each lane, in the type that NumPy indexes with."""
        cores: Array = core_of(self.lanes).astype(np.intp)
        return cores

    @functools.cached_property
    def lanes_by_id(self) -> dict[int, Array]:
        """For each id that the call names, a mask over `lanes` of those that name it."""
        masks: dict[int, Array] = {}
        for ids in self.ids:
            for given in sorted(set(ids.tolist())):
                masks[given] = masks.get(given, False) | (ids == given)
        return masks

    @property
    def waits_for_all_blocks(self) -> bool:
        is_wait = self.kind is SyncKind.CROSS_CORE_WAIT
        is_barrier = self.kind in (SyncKind.SYNC_ALL, SyncKind.GRID_SYNC)
        return is_barrier or (is_wait and self.mode is FlagMode.INTER_BLOCK)


Event = Access | SyncCall
_Event = TypeVar("_Event", bound=Event)


def of_lanes(event: _Event, is_chosen: Array) -> _Event:
    """Return the part of an event that some lanes make, given a flag for each entry of its `lanes`."""
    if is_chosen.all():
        return event
    if isinstance(event, SyncCall):
        return replace(event, lanes=event.lanes[is_chosen], ids=tuple(ids[is_chosen] for ids in event.ids))
    lanes = event.lanes[is_chosen]
    return replace(
        event,
        lanes=lanes,
        starts=event.starts[is_chosen],
        stops=None if event.stops is None else event.stops[is_chosen],
        values=None if event.values is None else event.values[is_chosen],
        matrices=event.matrices.of_lanes(lanes) if event.matrices else None,
    )
