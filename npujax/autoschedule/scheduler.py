"""`Scheduler`, the base class of all schedulers. Its methods are the steps of the compiler's AutoSchedule."""

from abc import ABC, abstractmethod

from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.schedule import Schedule
from npujax.autoschedule.tiling import Tiling
from npujax.graph.ir import Graph


class Scheduler(ABC):
    """Override `tiling` and `schedule`, and any other step that you need.

    The methods are listed in the order in which they are called. None may keep state between calls.
    """

    def recognises(self, graph: Graph) -> bool:
        """Whether to take this graph. The whole program is offered first, then each fused kernel."""
        return True

    def pre(self, schedule: Schedule) -> Schedule:
        """Apply the primitives that every tiling case shares."""
        return schedule.cache_read().cache_write()

    def analyse(self, info: KernelInfo) -> KernelInfo:
        """Verify the kernel, and raise to refuse it. `info.extended` adds fields for the later steps."""
        return info

    @abstractmethod
    def tiling(self, info: KernelInfo) -> Tiling:
        """Give the tiling in terms of `info.extents`, which are symbolic where shapes are dynamic."""

    @abstractmethod
    def schedule(self, info: KernelInfo, tiling: Tiling, schedule: Schedule) -> Schedule:
        """Apply the primitives for one case. `tiling.key` is an integer; its other fields may be symbols."""

    def post(self, info: KernelInfo, tiling: Tiling, schedule: Schedule) -> Schedule:
        return schedule.set_buffer_size(tiling.buffer_bytes) if tiling.buffer_bytes else schedule
