"""The statements that change no variable and no memory: checks, printing and synchronisation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Self

from npujax.diagnostics import Diagnostic, Subcode
from npujax.kernel.ir.statement import Effect, Leaf
from npujax.kernel.ir.values import Allocation, Value, ValueMap, Var
from npujax.memory.cross_core import FlagMode
from npujax.memory.events import SyncKind
from npujax.targets import CoreKind, Pipe

MUTEX_IDS = 32


@dataclass(frozen=True, eq=False)
class _Signal(Leaf):
    def results(self) -> tuple[Var, ...]:
        return ()

    def effects(self) -> tuple[Effect, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Require(_Signal):
    """Faults where `condition` is false. Of an array, the first such element gives the values."""

    condition: Value
    code: str
    message: str  # a format string over `values`
    values: tuple[Value, ...] = ()
    help: str | None = None
    index_rank: int = 0  # how many of the leading values are an index
    subcode: Subcode | None = None

    def operands(self) -> tuple[Value, ...]:
        return (self.condition, *self.values)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, condition=change(self.condition), values=tuple(map(change, self.values)))


@dataclass(frozen=True, eq=False)
class Probe(_Signal):
    """Reports the lanes that get here, and the run goes on. Only a kernel under check has these.

    Under a `Where`, a lane counts if one of its elements does, and the first of those gives the values.
    """

    values: tuple[Value, ...]
    describe: Callable[..., Diagnostic]  # takes the values of the first such lane

    def operands(self) -> tuple[Value, ...]:
        return self.values

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, values=tuple(map(change, self.values)))


@dataclass(frozen=True, eq=False)
class Print(_Signal):
    """Prints scalars, once for each block."""

    format: str  # for Python's % operator
    values: tuple[Value, ...]
    is_assertion: bool = False

    def operands(self) -> tuple[Value, ...]:
        return self.values

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, values=tuple(map(change, self.values)))


@dataclass(frozen=True, eq=False)
class Barrier(_Signal):
    """Waits for all threads of the block or, outside a launch, for the cores of all blocks."""

    among: tuple[CoreKind, ...] = tuple(CoreKind)  # the kinds of core that meet; no other kind comes here
    reserved_ids: tuple[int, ...] = ()  # the cross-core flags that it uses itself

    def operands(self) -> tuple[Value, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class GridBarrier(Barrier):
    """Waits for all threads of all blocks. Only a launch from the host has one."""


class WaitPart(Flag):
    """What a cross-core wait does in an engine. `kernel/passes/waits.py` may put the two parts apart."""

    ISSUE = auto()  # the checker hears of it
    STALL = auto()  # the core stops until the flag is set


@dataclass(frozen=True, eq=False)
class Sync(_Signal):
    """A fence, flag, pipe barrier or mutex call. Running in program order satisfies all within one core.

    Auto Mutex puts an `AUTO_LOCK` and an `AUTO_UNLOCK` around an operation. Their ids may repeat, and a
    negative one stands for no mutex. The *automatic id* `MUTEX_IDS + n` stands for the tile with
    `mutex_ids="auto"` whose bytes are `Module.auto_ranges[n]`.
    """

    kind: SyncKind
    pipes: tuple[Pipe, ...] = ()
    ids: tuple[Value, ...] = ()
    # Set for a `DCCI` of one cache line. The id is then the number of that line in this tensor.
    tensor: Allocation | None = None
    mode: FlagMode = FlagMode.INTRA_BLOCK  # of a cross-core flag
    is_automatic: bool = False  # it is a cross-core call that `pipeline=` has put in
    part: WaitPart = WaitPart.ISSUE | WaitPart.STALL

    @property
    def stalls(self) -> bool:
        return self.kind is SyncKind.CROSS_CORE_WAIT and WaitPart.STALL in self.part

    def operands(self) -> tuple[Value, ...]:
        return self.ids

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, ids=tuple(map(change, self.ids)))
