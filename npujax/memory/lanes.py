"""Numbers the cores and threads of a launch, and names them in findings.

The cores of all blocks are numbered in one row: core `k` of a block is `block * len(cores) + k`. A *lane* is
a thread, or a core outside SIMT code. Its *lane id* has the number of the core in its high bits, and the
thread in its low bits. No lane id is 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.memory.arrays import Array
from npujax.targets import ONE_VECTOR_CORE, CoreKind, Owner, Space

_CORE_SHIFT = 12
_THREAD_MASK = (1 << _CORE_SHIFT) - 1
_OUTER = 1  # the low bits outside SIMT code
_FIRST_THREAD = 2  # the low bits of thread 0


def outer_lane(core: Any) -> Any:
    """Return the lane id of a core outside SIMT code."""
    return (core << _CORE_SHIFT) + _OUTER


def thread_lane(core: Any, thread: Any) -> Any:
    """Return the lane id of a thread."""
    return (core << _CORE_SHIFT) + _FIRST_THREAD + thread


def core_of(lane: Any) -> Any:
    return lane >> _CORE_SHIFT


def thread_of(lane: Any) -> Any:
    """Return the number of the thread, or a negative number outside SIMT code."""
    return (lane & _THREAD_MASK) - _FIRST_THREAD


def is_thread(lane: Any) -> Any:
    return (lane & _THREAD_MASK) >= _FIRST_THREAD


def count_lanes(lanes: Array) -> int:
    """Return the number of distinct lane ids. `lanes` must not be empty, and equal ids must be adjacent."""
    return 1 + int(np.count_nonzero(lanes[1:] != lanes[:-1]))


@dataclass(frozen=True)
class Topology:
    """The blocks of a launch, and the kinds of the cores in each."""

    blocks: int
    cores: tuple[CoreKind, ...] = ONE_VECTOR_CORE

    @property
    def core_count(self) -> int:
        return self.blocks * len(self.cores)

    def copies(self, space: Space) -> int:
        """Return how many copies of a memory the launch has."""
        return {Owner.DEVICE: 1, Owner.BLOCK: self.blocks, Owner.CORE: self.core_count}[space.owner]

    def block_of(self, core: Any) -> Any:
        return core // len(self.cores)

    def kind_of(self, core: int) -> CoreKind:
        return self.cores[core % len(self.cores)]

    def cores_of(self, kind: CoreKind) -> Array:
        """Return the numbers of the cores of one kind, in all blocks."""
        return np.flatnonzero(np.tile([each is kind for each in self.cores], self.blocks)).astype(np.int32)

    def block_cores(self, core: int) -> range:
        """Return the cores of this core's block."""
        first = self.block_of(core) * len(self.cores)
        return range(first, first + len(self.cores))

    def peers(self, core: int) -> list[int]:
        """Return the cores of the other kind in this core's block, which its cross-core flags reach."""
        return [other for other in self.block_cores(core) if self.kind_of(other) is not self.kind_of(core)]

    def name_in_block(self, core: int) -> str:
        """Return "the Cube core" or "vector core 1"."""
        kind = self.kind_of(core)
        alike = [other for other in self.block_cores(core) if self.kind_of(other) is kind]
        return f"the {kind.value} core" if len(alike) == 1 else f"{kind.value} core {alike.index(core)}"

    def name(self, core: int) -> str:
        """Return "block 3" or, if a block has several cores, "vector core 1 of block 3"."""
        block = f"block {self.block_of(core)}"
        return block if len(self.cores) == 1 else f"{self.name_in_block(core)} of {block}"

    def name_for(self, core: int, other: int) -> str:
        """Return the name of a core in a message about another. It has the block only if that differs."""
        is_near = len(self.cores) > 1 and self.block_of(core) == self.block_of(other)
        return self.name_in_block(core) if is_near else self.name(core)

    def on_core(self, thing: str, core: int) -> str:
        """Return the name of a pipe, flag or action, with that of its core if a block has several."""
        return thing if len(self.cores) == 1 else f"{thing} on {self.name_in_block(core)}"

    def details(self, lane: int) -> dict[str, Any]:
        """Return the fields of a diagnostic that say which lane met it."""
        thread = int(thread_of(lane)) if is_thread(lane) else None
        return {"block": int(self.block_of(core_of(lane))), "thread": thread}
