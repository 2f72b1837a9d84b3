"""The tile operations that rearrange elements in a fixed pattern: copies, padding and transposes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.pypto import tiles
from npujax.pypto.objects import ONE, TileValue, declared_type, integers, member
from npujax.pypto.operation import ALL, FP8, TO_32_BITS, Operation, bounded, common_bound
from npujax.pypto.terms import Term, values
from npujax.pypto.types import FillPadMode
from npujax.targets import L1

# For each `pattern_mode` of `gathermask`: the first column that it keeps, and the step to the next.
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}


def move(call: Operation, dst: TileValue, src: TileValue, offset: Any, *, inserts: bool = False) -> None:
    """Copy within UB. An offset is in the larger tile, or in `dst` if the call `inserts`."""
    build = call.build
    target = call.tile(dst, packed=True)
    source = call.tile(src, declared_type(dst), packed=True)
    makes_fractals = bool(target.strips) and not source.strips
    if not makes_fractals or dst.is_packed:
        call.require_one_layout(target, source)
    if offset is None:
        if makes_fractals:  # the target may have a spare row, to spread its strips over the banks
            target = call.clipped(target, *source.valid)
        source = tiles.in_stored_elements(build, src, call.valid_part(source, *target.valid))
        target = tiles.in_stored_elements(build, dst, target)
    elif common_bound(source, target) == target.view.shape and not inserts:
        source = _window(call, src, source, offset, target.valid)
        target = tiles.in_stored_elements(build, dst, target)
    else:
        target = _window(call, dst, target, offset, source.valid)
        source = tiles.in_stored_elements(build, src, source)
    shape = common_bound(target, source)
    with call.instruction(in_place=True, makes_fractals=makes_fractals):
        call.write(bounded(target, shape), call.read(bounded(source, shape)))


def _window(
    call: Operation, tile: TileValue, region: ir.Region, offset: Any, sizes: tuple[ir.Value, ir.Value]
) -> ir.Region:
    """Return the part of these sizes that starts at `offset`."""
    build = call.build
    starts = integers(build, offset, 2, "offset")
    tiles.require_window(build, tile.name, tiles.shape_of(build, tile), starts, sizes)
    return tiles.stored_window(build, tile, region, starts, sizes)


def _fillpad(call: Operation, out: Any, src: Any, *, mode: Any = FillPadMode.NORMAL) -> None:
    build = call.build
    target = call.tile(out, *TO_32_BITS, *FP8)
    expands = member(build, mode, FillPadMode, "mode") is FillPadMode.EXPAND
    source = call.tile(src, target.view.dtype) if expands else call.like(src, target)
    padding = tiles.padding(out)
    if padding is None:
        message = f"pl.fillpad needs pad=pl.TilePad.zero, max or min in the type of {out.name}"
        raise build.refuse("type", message)
    call.physical_part(target, *src.sizes)
    if mode is FillPadMode.INPLACE:
        first, second = (tiles.first_byte(build, region.view) for region in (target, source))
        message = "FillPadMode.INPLACE needs one address, not bytes {} and {}"
        build.require(values(first.equals(second)), "operand-overlap", message, (first.value, second.value))
    # In L1 the two tiles have one valid shape, and may be one tile, so all the other rows are filled too.
    is_in_l1 = out.space is L1
    rows = Term(build, out.sizes[0] if is_in_l1 else target.valid[0]).at_least(source.valid[0])
    filled = dataclasses.replace(target, valid=(rows.value, out.sizes[1]))
    with call.instruction(in_place=is_in_l1 or mode is FillPadMode.INPLACE, over=[target]):
        padded = call.read_padded(bounded(source, target.view.shape), padding.value)
        call.write(filled, padded, is_padding=True)


def _transpose(call: Operation, out: Any, src: Any) -> None:
    target = call.tile(out, *TO_32_BITS)
    source = call.tile(src, target.view.dtype)
    if target.whole and source.whole and target.whole != source.whole[::-1]:
        shapes = f"{list(source.whole[::-1])}, not {list(target.whole)}"
        raise call.build.refuse("shape", f"the transpose of {src.name} has the shape {shapes}")
    source = bounded(call.valid_part(source, *target.valid[::-1]), target.view.shape[::-1])
    with call.instruction():
        call.write_call(target, "transpose", call.read(source))


def _gathermask(call: Operation, out: Any, src: Any, *, pattern_mode: Any) -> None:
    """Elements of 64 bits keep their rows. The rows of narrower ones are written end to end."""
    source = call.tile(src, *ALL, *FP8)
    bits = source.view.dtype.bits
    target = call.tile(out, *(dtype for dtype in (*ALL, *FP8) if dtype.bits == bits))
    first, step = _PATTERNS[call.choice(pattern_mode, "pattern_mode", tuple(_PATTERNS))]
    kept = _every_nth_column(call, source, first, step)
    if bits == 64:
        kept = bounded(call.clipped(kept, *target.valid), target.view.shape)
        with call.instruction():
            call.write(dataclasses.replace(target, valid=kept.valid), _read_as(call, kept, target))
        return
    run = _run_in(call, target, out.sizes, kept)
    with call.instruction(over=[kept, target]):
        elements = _read_as(call, kept, target)
        call.write_call(run, "pack_rows", elements, kept.valid[1], length=run.view.shape[1])


def _read_as(call: Operation, source: ir.Region, model: ir.Region) -> ir.Value:
    """Return the bits of a tile's elements in the model's type."""
    dtype = model.view.dtype
    if source.view.dtype == dtype:
        return call.read(source)
    elements = call.read_padded(source)
    return call.build.call("reinterpret", [elements], ir.Var(dtype, elements.shape), dtype=dtype)


def _every_nth_column(call: Operation, source: ir.Region, first: int, step: int) -> ir.Region:
    view = source.view
    rounding = step - 1 - first
    shape = (view.shape[0], max((view.shape[1] + rounding) // step, 1))
    strides = (view.strides[0], view.strides[1] * step)
    offset = Term(call.build, view.offset) + first * view.strides[1]
    columns = (Term(call.build, source.valid[1]) + rounding) // step
    view = ir.View(view.allocation, view.dtype, shape, strides, offset.value)
    return ir.Region(view, (source.valid[0], columns.value), source.name, None)


def _run_in(call: Operation, target: ir.Region, sizes: tuple[ir.Value, ...], kept: ir.Region) -> ir.Region:
    """Return one row for all of `kept`, from the start of a tile of these sizes, whatever its pitch."""
    build = call.build
    view = target.view
    count = Term(build, kept.valid[0]) * kept.valid[1]
    length = Term(build, sizes[target.inner_axis])
    lines = Term(build, sizes[1 - target.inner_axis])
    # A sub-view that is narrower than its tile is unbroken only within its first row.
    further_lines = (lines - 1) * (length // view.strides[1 - target.inner_axis])
    capacity = length * (further_lines + 1)
    message = f"pl.{call.name} writes {{}} elements as one run, but {target.name} has room for {{}}"
    hint = "narrow the valid shape of the source, or give the result a larger tile"
    build.require(values(count <= capacity), "out-of-bounds", message, (count.value, capacity.value), hint)
    total = math.prod(view.shape)
    run = dataclasses.replace(view, shape=(1, min(total, math.prod(kept.view.shape))), strides=(total, 1))
    return ir.Region(run, (ONE, count.value), target.name, (1, total) if target.whole else None)


OPERATIONS: dict[str, Callable[..., None]] = {
    "fillpad": _fillpad,
    "transpose": _transpose,
    "gathermask": _gathermask,
}
