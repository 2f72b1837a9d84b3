"""Emits the `Load` and `Store` statements of register functions, with the tests of where they fall."""

from __future__ import annotations

import contextlib
import functools
from contextlib import AbstractContextManager

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, I64
from npujax.ops.sizes import ceil_div, round_up
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.terms import Term, values
from npujax.pypto.vf import rows
from npujax.pypto.vf.calls import MemoryCall
from npujax.pypto.vf.pointers import TilePointer
from npujax.pypto.vf.reach import Reach
from npujax.pypto.vf.rows import Row
from npujax.targets import KERNEL_TARGET

SET = (TRUE, 0)  # the place of a flag that is known to be true
NOT_IN_A_TRANSFORM = (
    "that is legal, but under a JAX transform npujax cannot read the kernel again to allow for it: "
    "call it once with such arguments outside the transform, or make the tile larger"
)


def require_aligned(call: MemoryCall, pointer: TilePointer, alignment: int) -> None:
    """Fault unless the pointer's address is a multiple of so many bytes. That of every tile is."""
    step = alignment // pointer.itemsize
    if step <= 1:
        return
    position = Term(call.build, pointer.position)
    where = f"element {{}} of {pointer.name}"
    message = f"vf.{call.name} starts at {where}, whose address is no multiple of {alignment} bytes"
    hint = f"use a multiple of {step} elements, or vf.load and vf.store, which take any address"
    call.code.require(values((position % step).equals(0)), "misaligned", message, (position.value,), hint)


def load_range(call: MemoryCall, pointer: TilePointer, size: int) -> Row:
    """Return the `size` bytes from the pointer on."""
    build = call.build
    count = ceil_div(size, pointer.itemsize)
    fits = _fitting(build, pointer, pointer.position, count)
    is_certain = all(condition == TRUE for condition in fits)
    if is_certain or (build.reach is Reach.TILE and FALSE not in fits):
        _assume_load_inside(call, pointer, fits, pointer.position)
        index = pointer.position if count == 1 else _consecutive(build, pointer, count)
        loaded = _load(call, pointer, index)
    else:
        loaded = _load_in_part(call, pointer, _consecutive(build, pointer, count), TRUE)
    return rows.row_of(loaded)[:size]


def load_blocks(call: MemoryCall, pointer: TilePointer, distances: ir.Value, active: ir.Value) -> ir.Value:
    """Return the elements at these distances from the pointer. Like a range, they may go unused."""
    build = call.build
    index = _index(build, pointer, distances)
    if build.reach is not Reach.TILE:
        return _zeroed(build, _load_in_part(call, pointer, index, active), active)
    with only(build, active):
        _assume_load_inside(call, pointer, _fitting(build, pointer, index), index)
        loaded = _load(call, pointer, index)
    return _zeroed(build, loaded, active)


def gather(call: MemoryCall, pointer: TilePointer, distances: ir.Value, active: ir.Value) -> ir.Value:
    """Return the elements at these distances from the pointer, and zero in the lanes that are not active."""
    build = call.build
    index = _index(build, pointer, distances)
    with only(build, active):
        _require_reached(call, pointer, index)
        loaded = _load(call, pointer, index)
    return _zeroed(build, loaded, active)


def store_range(call: MemoryCall, pointer: TilePointer, data: Row, flags: Row, source: object) -> None:
    """Store from the pointer on each byte of `data` whose flag is set. `source` is the register."""
    build = call.build
    if not any(flags):
        return
    width = _widest_unit(flags, pointer.itemsize)
    pointer = pointer.narrowed(build, width)
    size = round_up(max(number for number, flag in enumerate(flags) if flag) + 1, width)
    active = active_lanes(build, flags[:size:width])
    value = rows.read(build, data[:size], pointer.view.dtype)
    index = _consecutive(build, pointer, size // width)
    fits = _fitting(build, pointer, pointer.position, size // width)
    is_inside = build.reach is not Reach.UB and all(condition == TRUE for condition in fits)
    with only(build, active):
        if not is_inside:
            _require_reached(call, pointer, index)
        build.emit(ir.Store, pointer.view, (index,), value, call.name_of(source))


def scatter(
    call: MemoryCall, pointer: TilePointer, distances: ir.Value, data: Row, active: ir.Value, source: object
) -> None:
    """Store the elements of `data` at these distances from the pointer. `source` is the register."""
    build = call.build
    value = rows.read(build, data, pointer.view.dtype)
    index = _index(build, pointer, distances)
    with only(build, active):
        _require_reached(call, pointer, index)
        build.emit(ir.Store, pointer.view, (index,), value, call.name_of(source))


def active_lanes(build: Builder, flags: Row) -> ir.Value:
    """Return the flags as an array, or TRUE if all are known to be set."""
    return TRUE if all(flag == SET for flag in flags) else rows.read(build, flags, BOOL)


def any_in_each(build: Builder, flags: Row, count: int) -> Row:
    """Return a flag for each group of `count`, which is set if one of the group is."""
    if all(SET in group or not any(group) for group in rows.split(flags, count)):
        return tuple(SET if SET in group else None for group in rows.split(flags, count))
    columns = (flags[number::count] for number in range(count))
    arrays = [rows.read(build, column, BOOL) for column in columns if any(column)]
    return rows.row_of(functools.reduce(functools.partial(build.apply, "or"), arrays))


def _widest_unit(flags: Row, limit: int) -> int:
    """Return the widest elements, up to `limit` bytes, of which no store would write only a part."""
    width = limit
    while len(flags) % width or any(len(set(lane)) > 1 for lane in rows.split(flags, width)):
        width //= 2
    return width


def only(build: Builder, active: ir.Value) -> AbstractContextManager[None]:
    """Put what the block emits under a mask, unless that is TRUE."""
    return contextlib.nullcontext() if active == TRUE else build.where(active)


def _zeroed(build: Builder, loaded: ir.Var, active: ir.Value) -> ir.Value:
    return loaded if active == TRUE else build.select(active, loaded, ir.Const(0, loaded.dtype))


def _index(build: Builder, pointer: TilePointer, distances: ir.Value) -> ir.Value:
    is_at_start = pointer.position == ZERO
    return distances if is_at_start else build.apply("add", pointer.position, distances)


def _consecutive(build: Builder, pointer: TilePointer, count: int) -> ir.Value:
    return _index(build, pointer, build.iota(I64, (count,), axis=0))


def _load(call: MemoryCall, pointer: TilePointer, index: ir.Value) -> ir.Var:
    view = pointer.view
    return call.build.define(ir.Load, view.dtype, view, (index,), call.target, shape=index.shape)


def _load_in_part(call: MemoryCall, pointer: TilePointer, index: ir.Value, active: ir.Value) -> ir.Var:
    """Load the lanes that the pointer's buffer holds, and note that nothing may use the others."""
    build = call.build
    inside = build.apply("and", *_fitting(build, pointer, index))
    outside = build.apply("not", inside)
    with build.where(inside if active == TRUE else build.apply("and", inside, active)):
        loaded = _load(call, pointer, index)
    call.code.outside[loaded] = outside
    return loaded


def _fitting(build: Builder, pointer: TilePointer, index: ir.Value, count: int = 1) -> list[ir.Value]:
    """Return the conditions for `count` elements from each index on to lie in the pointer's buffer."""
    if build.reach is not Reach.UB:
        return build.within(index, 0, pointer.view.shape[0] - count)
    element = build.apply("add", index, pointer.view.offset)
    return build.within(element, 0, KERNEL_TARGET.ub_bytes // pointer.itemsize - count)


def _assume_load_inside(call: MemoryCall, pointer: TilePointer, fits: list[ir.Value], at: ir.Value) -> None:
    message = f"vf.{call.name} at element {{}} of {pointer.name} reads past the tile"
    call.code.require(fits, "unsupported", message, (at,), NOT_IN_A_TRANSFORM, "load-leaves-tile")


def _require_reached(call: MemoryCall, pointer: TilePointer, index: ir.Value) -> None:
    """Test that the active lanes of a store or gather lie in the pointer's buffer."""
    build = call.build
    size = pointer.view.shape[0]
    reaches = f"vf.{call.name} reaches element {{}} of {pointer.name}"
    outside_tile = f"{reaches}, which has {size} elements"
    fits = _fitting(build, pointer, index)
    if build.reach is not Reach.UB:
        call.code.require(fits, "unsupported", outside_tile, (index,), NOT_IN_A_TRANSFORM, "use-leaves-tile")
        return
    hint = "mask the lanes off with vf.update_mask, or look at the offset"
    call.code.require(fits, "out-of-bounds", f"{reaches}, which lies outside UB", (index,), hint)
    is_outside = build.apply("not", build.apply("and", *build.within(index, 0, size - 1)))
    hint = "unless other bytes of UB are meant, mask the lanes off or make the tile larger"
    build.probe(is_outside, "outside-tile", outside_tile, (index,), hint)
