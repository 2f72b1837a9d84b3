"""Checks a scheduled kernel against the capacity and alignment of UB, and suggests tiles that would fit."""

import bisect
import functools
import math
from collections.abc import Iterator

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.buffers import tile_shape
from npujax.autoschedule.builtin import AnyPBRScheduler
from npujax.autoschedule.nest import Compute, walk
from npujax.autoschedule.scheduled import ScheduledKernel, SymbolicKernel
from npujax.diagnostics import Diagnostic, Error, diagnostic
from npujax.graph import dims
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.memory.layout import Buffer
from npujax.ops.dtypes import BY_NAME
from npujax.targets import UB_ALIGNMENT


def memory_faults(scheduled: ScheduledKernel) -> list[Diagnostic]:
    """Return the kernel's first fault of size and its first fault of alignment, if it has any."""
    if scheduled.symbolic.compiler_layout:
        return compiler_overflow(scheduled.symbolic)
    overflows = [_overflow(scheduled)] if scheduled.layout.peak > scheduled.layout.capacity else []
    if _has_the_compilers_tiles(scheduled):  # the checks below are for tiles that users choose
        return overflows
    too_large = overflows or list(_oversized(scheduled))
    return too_large[:1] + list(_misaligned(scheduled))[:1]


def compiler_overflow(symbolic: SymbolicKernel) -> list[Diagnostic]:
    """Return an error if the modelled allocation of the compiler does not fit in UB."""
    layout = symbolic.compiler_layout
    kernel = symbolic.kernel
    if layout is None or layout.peak <= layout.capacity:
        return []
    largest = sorted(layout.buffers, key=lambda buffer: -buffer.padded_bytes)
    lines = [
        f"the compiler's tiling of @{kernel.name} needs {layout.peak:,} of {layout.capacity:,} bytes of UB "
        "in a model of its memory planner, so the compiler would most likely reject it. Its buffers:",
        *(f"  {buffer.name}: {buffer.padded_bytes:,} bytes" for buffer in largest),
    ]
    count = symbolic.info.buffer_count
    tuning = symbolic.options.max_buffer_count_tuning
    more = dims.ceil_div(count * layout.peak, layout.capacity) - count
    hint = f"shrink its tiles: try max_buffer_count_tuning={tuning + more}"
    if largest[0].padded_bytes > layout.capacity:
        hint = f"no loop cuts {largest[0].name}; the compiler takes the equal axes of a square tensor for one"
    return [
        diagnostic(
            "ub-overflow", "\n".join(lines), kernel.at, help=hint, byte_range=(layout.capacity, layout.peak)
        )
    ]


def _has_the_compilers_tiles(scheduled: ScheduledKernel) -> bool:
    symbolic = scheduled.symbolic
    if type(symbolic.scheduler) is not AnyPBRScheduler:
        return False
    own = symbolic.scheduler.tiling(scheduled.info) if symbolic.is_forced else symbolic.tiling
    return own.evaluated(scheduled.sizes).tile_sizes == scheduled.tiling.tile_sizes


def _overflow(scheduled: ScheduledKernel) -> Diagnostic:
    layout = scheduled.layout
    kernel = scheduled.symbolic.kernel
    lines = [f"@{kernel.name} needs {layout.peak:,} of {layout.capacity:,} bytes of UB. Live at the peak:"]
    lines += [f"  {_described(buffer)}" for buffer in layout.busiest()]
    beyond = (layout.capacity, layout.peak)
    return diagnostic(
        "ub-overflow", "\n".join(lines), kernel.at, help=_what_fits(scheduled), byte_range=beyond
    )


def _described(buffer: Buffer) -> str:
    shape = "x".join(map(str, (*buffer.shape, buffer.dtype)))
    text = f"{buffer.name}: {shape}, {buffer.padded_bytes:,} bytes"
    if buffer.logical_bytes != buffer.padded_bytes:
        text += f" ({buffer.logical_bytes:,} before padding)"
    return text


def _what_fits(scheduled: ScheduledKernel) -> str:
    """Return advice on a tile that fits, if shrinking the axes from the outermost inwards finds one."""
    tiles = list(scheduled.tiling.tile_sizes)

    def overflows(axis: int, size: int) -> bool:
        tried = scheduled.symbolic.with_tiles(scheduled.tiling, (*tiles[:axis], size, *tiles[axis + 1 :]))
        try:
            layout = scheduled.symbolic.at(scheduled.sizes, tried).layout
        except Error:
            return True
        return layout.peak > layout.capacity

    for axis, tile in enumerate(tiles):
        unit = scheduled.info.size_alignments.get(axis, 1)
        unit = math.lcm(unit, BLOCK_BITS // scheduled.info.smallest_bits) if axis == len(tiles) - 1 else unit
        sizes = range(unit, tile, unit)
        fitting = bisect.bisect(sizes, False, key=functools.partial(overflows, axis))
        if fitting:
            tiles[axis] = sizes[fitting - 1]
            return f"split axis {axis}: the largest tile that fits is {'x'.join(map(str, tiles))}"
        tiles[axis] = min(tile, unit)
    largest = max(scheduled.layout.busiest(), key=lambda buffer: buffer.padded_bytes)
    axis = next((axis for axis, size in enumerate(largest.shape) if size > 1), 0)
    return f"split axis {axis} of {largest.name}, or keep fewer values live at once"


def _oversized(scheduled: ScheduledKernel) -> Iterator[Diagnostic]:
    """Yield an error for each buffer that is larger than `set_buffer_size` allows."""
    size = scheduled.schedule.buffer_bytes
    if not size:
        return
    for buffer in scheduled.layout.buffers:
        allowed = size * max(BY_NAME[buffer.dtype].bits // scheduled.info.smallest_bits, 1)
        if buffer.logical_bytes > allowed and not buffer.name.endswith(".scratch"):
            message = f"set_buffer_size allows {allowed:,} bytes for {_described(buffer)}"
            yield diagnostic(
                "ub-overflow",
                message,
                scheduled.symbolic.kernel.at,
                byte_range=(allowed, buffer.logical_bytes),
            )


def _misaligned(scheduled: ScheduledKernel) -> Iterator[Diagnostic]:
    """Yield an error for each load or store whose tiles cut an axis at an unaligned place."""
    info = scheduled.info
    for statement in walk(scheduled.nest.body):
        if not isinstance(statement, Compute) or role(statement.node) not in (Role.LOAD, Role.STORE):
            continue
        (tile,) = statement.results
        value = scheduled.schedule.origin(tile.value)
        shape = tile_shape(tile, scheduled.sizes)
        for axis, place in enumerate(info.interchange(value)):
            unit = info.size_alignments.get(-1 if place is None else place, 1)
            reason = "its ops need"
            if place == info.rank - 1 and axis == len(shape) - 1 and shape[axis] % unit == 0:
                bits = max(value.type.dtype.bits, 8)
                unit = BLOCK_BITS // bits
                reason = f"{UB_ALIGNMENT}-byte alignment needs"
            if shape[axis] % unit and shape[axis] < dims.evaluate(tile.shape[axis], scheduled.sizes):
                size = shape[axis] * value.type.dtype.itemsize  # in GM, where an i1 takes a byte
                message = (
                    f"tiles of {value} are {shape[axis]} elements ({size} bytes) long on axis {axis}, "
                    f"but {reason} a multiple of {unit} elements"
                )
                hint = f"use {max(dims.align_down(shape[axis], unit), unit)} on anchor axis {place}"
                yield diagnostic(
                    "misaligned", message, statement.node.at, help=hint, byte_range=(size, 2 * size)
                )
