"""A model of how the compiler allocates UB, which ends in its pass PlanMemory (`hivm-plan-memory`).

That pass runs long after tiling and finds more buffers than the scheduler counted, so the compiler rejects
some of its own tilings. The model predicts this in three steps: `tasks` finds the tiles that each loop
computes, `instructions` gives them buffers, and `placement` gives the buffers addresses.
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.autoschedule.allocation.instructions import instructions
from npujax.autoschedule.allocation.placement import Placement, place
from npujax.autoschedule.allocation.tasks import find_tasks
from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.tiling import Tiling, buffer_bytes
from npujax.options import Options


@dataclass(frozen=True)
class UbAllocation:
    """The places of all buffers in the variant of a kernel that has this tiling key."""

    key: int
    placements: tuple[Placement, ...]

    @property
    def required_bytes(self) -> int:
        return max((placement.offset + placement.size for placement in self.placements), default=0)


def ub_allocations(info: KernelInfo, tiling: Tiling, options: Options) -> list[UbAllocation]:
    """Return an allocation for each variant that the compiler builds: one for each possible key."""
    elements = 8 * (tiling.buffer_bytes or buffer_bytes(info)) // info.smallest_bits
    capacity = options.chip.ub_bytes
    allocations = []
    keys = [tiling.key] if isinstance(tiling.key, int) else range(info.rank)
    for key in keys:
        tasks = find_tasks(info, tiling.tile_sizes, key)
        program = instructions(tasks, info.counted, elements, options.multi_buffer)
        allocations.append(UbAllocation(key, tuple(place(program, capacity))))
    return allocations
