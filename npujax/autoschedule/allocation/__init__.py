"""A model of the compiler's memory planner, which rejects some of its own scheduler's tilings."""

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
    key: int
    placements: tuple[Placement, ...]

    @property
    def required_bytes(self) -> int:
        return max((placement.offset + placement.size for placement in self.placements), default=0)


def ub_allocations(info: KernelInfo, tiling: Tiling, options: Options) -> list[UbAllocation]:
    """A plan for each variant that the compiler builds: one for each key that `tiling` allows."""
    elements = 8 * (tiling.buffer_bytes or buffer_bytes(info)) // info.smallest_bits
    capacity, plans = options.chip.ub_bytes, []
    for key in [tiling.key] if isinstance(tiling.key, int) else range(info.rank):
        tasks = find_tasks(info, tiling.tile_sizes, key)
        program = instructions(tasks, info.counted, elements, options.multi_buffer)
        plans.append(UbAllocation(key, tuple(place(program, capacity))))
    return plans
