"""Tiles a kernel and gives it loops, in the manner of the compiler's AutoSchedule framework.

These names are public: a user writes a `Scheduler` and passes it as `scheduler=` (docs/schedulers.md).
Inside, `scheduled` takes a kernel through the steps: analysis (`info`), tiling (`tiling`), schedule
primitives (`schedule`), the loop nest (`interpreter`), and its memory (`buffers`, `allocation`, `limits`).
"""

from npujax.autoschedule.builtin import AnyPBRScheduler, PureElemwiseScheduler
from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.schedule import Schedule
from npujax.autoschedule.scheduler import Scheduler
from npujax.autoschedule.tiling import Definitions, Tiling, buffer_bytes, compiler_tiling
from npujax.graph.dims import (
    align_down,
    align_up,
    at_most,
    ceil_div,
    equal,
    floor_div,
    maximum,
    minimum,
    select,
)
from npujax.graph.ir import Graph, Node, Value

__all__ = [
    "AnyPBRScheduler",
    "Definitions",
    "Graph",
    "KernelInfo",
    "Node",
    "PureElemwiseScheduler",
    "Schedule",
    "Scheduler",
    "Tiling",
    "Value",
    "align_down",
    "align_up",
    "at_most",
    "buffer_bytes",
    "ceil_div",
    "compiler_tiling",
    "equal",
    "floor_div",
    "maximum",
    "minimum",
    "select",
]
