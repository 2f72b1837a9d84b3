"""Holds a kernel's plan against UB's capacity and alignment."""

import bisect
import functools
import math
from collections.abc import Iterator

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.buffers import tile_shape
from npujax.autoschedule.builtin import AnyPBRScheduler
from npujax.autoschedule.nest import Compute, walk
from npujax.autoschedule.plan import KernelPlanner, ScheduledKernel
from npujax.diagnostics import Diagnostic, Error, diagnostic
from npujax.graph import dims
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.memory.layout import Buffer
from npujax.ops.dtypes import BY_NAME
from npujax.targets import UB_ALIGNMENT


def memory_faults(plan: ScheduledKernel) -> list[Diagnostic]:
    if plan.planner.compiler_layout:
        return compiler_overflow(plan.planner)
    overflows = plan.layout.peak > plan.layout.capacity
    if _is_the_compilers(plan):  # its tiles follow its own rules of size and alignment
        return [_overflow(plan)] if overflows else []
    return ([_overflow(plan)] if overflows else list(_oversized(plan))[:1]) + list(_misaligned(plan))[:1]


def compiler_overflow(planner: KernelPlanner) -> list[Diagnostic]:
    layout, kernel = planner.compiler_layout, planner.kernel
    if layout is None or layout.peak <= layout.capacity:
        return []
    largest = sorted(layout.buffers, key=lambda buffer: -buffer.padded_bytes)
    lines = [
        f"the compiler's tiling of @{kernel.name} needs {layout.peak:,} of {layout.capacity:,} bytes of UB "
        "in a model of its memory planner, so the compiler would most likely reject it. Its buffers:",
        *(f"  {buffer.name}: {buffer.padded_bytes:,} bytes" for buffer in largest),
    ]
    count, tuning = planner.info.buffer_count, planner.options.max_buffer_count_tuning
    more = dims.ceil_div(count * layout.peak, layout.capacity) - count
    hint = f"shrink its tiles: try max_buffer_count_tuning={tuning + more}"
    if largest[0].padded_bytes > layout.capacity:
        hint = f"no loop cuts {largest[0].name}; the compiler takes the equal axes of a square tensor for one"
    return [
        diagnostic(
            "ub-overflow", "\n".join(lines), kernel.at, help=hint, byte_range=(layout.capacity, layout.peak)
        )
    ]


def _is_the_compilers(plan: ScheduledKernel) -> bool:
    planner = plan.planner
    if type(planner.scheduler) is not AnyPBRScheduler:
        return False
    own = planner.scheduler.tiling(plan.info) if planner.is_forced else planner.tiling
    return own.evaluated(plan.sizes).tile_sizes == plan.tiling.tile_sizes


def _overflow(plan: ScheduledKernel) -> Diagnostic:
    layout, kernel = plan.layout, plan.planner.kernel
    lines = [f"@{kernel.name} needs {layout.peak:,} of {layout.capacity:,} bytes of UB. Live at the peak:"]
    lines += [f"  {_described(buffer)}" for buffer in layout.busiest()]
    beyond = (layout.capacity, layout.peak)
    return diagnostic("ub-overflow", "\n".join(lines), kernel.at, help=_what_fits(plan), byte_range=beyond)


def _described(buffer: Buffer) -> str:
    shape = "x".join(map(str, (*buffer.shape, buffer.dtype)))
    padding = f" ({buffer.logical_bytes:,} before padding)" * (buffer.logical_bytes != buffer.padded_bytes)
    return f"{buffer.name}: {shape}, {buffer.padded_bytes:,} bytes{padding}"


def _what_fits(plan: ScheduledKernel) -> str:
    """Shrink the tile from the outermost axis inwards, as far as it has to."""
    tiles = list(plan.tiling.tile_sizes)

    def overflows(axis: int, size: int) -> bool:
        tried = plan.planner.with_tiles(plan.tiling, (*tiles[:axis], size, *tiles[axis + 1 :]))
        try:
            layout = plan.planner.at(plan.sizes, tried).layout
        except Error:
            return True
        return layout.peak > layout.capacity

    for axis, tile in enumerate(tiles):
        unit = plan.info.size_alignments.get(axis, 1)
        unit = math.lcm(unit, BLOCK_BITS // plan.info.smallest_bits) if axis == len(tiles) - 1 else unit
        sizes = range(unit, tile, unit)
        if fitting := bisect.bisect(sizes, False, key=functools.partial(overflows, axis)):
            tiles[axis] = sizes[fitting - 1]
            return f"split axis {axis}: the largest tile that fits is {'x'.join(map(str, tiles))}"
        tiles[axis] = min(tile, unit)
    largest = max(plan.layout.busiest(), key=lambda buffer: buffer.padded_bytes)
    axis = next((axis for axis, size in enumerate(largest.shape) if size > 1), 0)
    return f"split axis {axis} of {largest.name}, or keep fewer values live at once"


def _oversized(plan: ScheduledKernel) -> Iterator[Diagnostic]:
    size = plan.schedule.buffer_bytes
    for buffer in plan.layout.buffers if size else ():
        allowed = (size or 0) * max(BY_NAME[buffer.dtype].bits // plan.info.smallest_bits, 1)
        if buffer.logical_bytes > allowed and not buffer.name.endswith(".scratch"):
            message = f"set_buffer_size allows {allowed:,} bytes for {_described(buffer)}"
            yield diagnostic(
                "ub-overflow", message, plan.planner.kernel.at, byte_range=(allowed, buffer.logical_bytes)
            )


def _misaligned(plan: ScheduledKernel) -> Iterator[Diagnostic]:
    info = plan.info
    for statement in walk(plan.nest.body):
        if not isinstance(statement, Compute) or role(statement.node) not in (Role.LOAD, Role.STORE):
            continue
        (tile,) = statement.results
        value, shape = plan.schedule.origin(tile.value), tile_shape(tile, plan.sizes)
        for axis, place in enumerate(info.interchange(value)):
            unit, reason = info.size_alignments.get(-1 if place is None else place, 1), "its ops need"
            if place == info.rank - 1 and axis == len(shape) - 1 and shape[axis] % unit == 0:
                bits = max(value.type.dtype.bits, 8)
                unit, reason = BLOCK_BITS // bits, f"{UB_ALIGNMENT}-byte alignment needs"
            if shape[axis] % unit and shape[axis] < dims.evaluate(tile.shape[axis], plan.sizes):
                size = shape[axis] * value.type.dtype.itemsize  # in GM, where an i1 takes a byte
                message = (
                    f"tiles of {value} are {shape[axis]} elements ({size} bytes) long on axis {axis}, "
                    f"but {reason} a multiple of {unit} elements"
                )
                hint = f"use {max(dims.align_down(shape[axis], unit), unit)} on anchor axis {place}"
                yield diagnostic(
                    "misaligned", message, statement.node.at, help=hint, byte_range=(size, 2 * size)
                )
