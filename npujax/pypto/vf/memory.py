"""Emits the `Load` and `Store` statements of register functions, with the tests of where they fall."""

from __future__ import annotations

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import I64
from npujax.ops.sizes import ceil_div, round_up
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.terms import Term, values
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.calls import Call
from npujax.pypto.vf.pointers import TilePointer
from npujax.pypto.vf.reach import Reach
from npujax.pypto.vf.registers import BLOCK_BYTES, Mask
from npujax.pypto.vf.rows import Row
from npujax.targets import KERNEL_TARGET

NOT_IN_A_TRANSFORM = (
    "that is legal, but under a JAX transform npujax cannot read the kernel again to allow for it: "
    "call it once with such arguments outside the transform, or make the tile larger"
)


def require_aligned(call: Call, pointer: TilePointer, alignment: int) -> None:
    """Fault unless the pointer's address is a multiple of so many bytes. That of every tile is."""
    step = alignment // pointer.itemsize
    if step <= 1:
        return
    position = Term(call.build, pointer.position)
    where = f"element {{}} of {pointer.name}"
    message = f"vf.{call.name} starts at {where}, whose address is no multiple of {alignment} bytes"
    hint = f"use a multiple of {step} elements, or vf.load and vf.store, which take any address"
    call.outermost.require(
        values((position % step).equals(0)), "misaligned", message, (position.value,), hint
    )


def warn_unless_aligned(call: Call, base: TilePointer) -> None:
    """Have a check report a base of a gather or scatter that the vendor's pages do not allow.

    It is no error, since each lane has an address of its own, for which an element's alignment is enough.
    """
    step = BLOCK_BYTES // base.itemsize
    position = Term(call.build, base.position)
    where = f"element {{}} of {base.name}"
    message = f"the base of vf.{call.name} is {where}, whose address is no multiple of {BLOCK_BYTES} bytes"
    hint = "add that offset to the indices instead"
    call.build.probe((position % step > 0).value, "misaligned", message, (position.value,), hint)


def active_blocks(build: Builder, mask: Mask, pointer: TilePointer) -> ir.Value:
    """Return a flag for each element of an access by blocks. A block takes part if any of its bits is set."""
    takes_part = rows.any_in_each(build, mask.row, BLOCK_BYTES)
    return rows.read_flags(build, rows.repeated(takes_part, 1, BLOCK_BYTES // pointer.itemsize))


def load_range(call: Call, pointer: TilePointer, size: int) -> Row:
    """Return the `size` bytes from the pointer on."""
    build = call.build
    count = ceil_div(size, pointer.itemsize)
    fits = _fitting(build, pointer, pointer.position, count)
    is_inside = all(condition == TRUE for condition in fits)
    is_assumed_inside = build.reach is Reach.TILE and FALSE not in fits
    if is_inside or is_assumed_inside:
        _assume_load_inside(call, pointer, fits, pointer.position)
        index = pointer.position if count == 1 else _consecutive(build, pointer, count)
        loaded = _load(call, pointer, index)
    else:
        loaded = _load_in_part(call, pointer, _consecutive(build, pointer, count), TRUE)
    return rows.row_of(loaded)[:size]


def load_blocks(call: Call, pointer: TilePointer, distances: ir.Value, active: ir.Value) -> ir.Value:
    """Return the elements at these distances from the pointer. Like a range, they may go unused."""
    build = call.build
    index = _index(build, pointer, distances)
    if build.reach is not Reach.TILE:
        return masking.filled(build, active, _load_in_part(call, pointer, index, active))
    with masking.only_in(build, active):
        _assume_load_inside(call, pointer, _fitting(build, pointer, index), index)
        loaded = _load(call, pointer, index)
    return masking.filled(build, active, loaded)


def gather(call: Call, pointer: TilePointer, distances: ir.Value, active: ir.Value) -> ir.Value:
    """Return the elements at these distances from the pointer, and zero in the lanes that are not active."""
    build = call.build
    index = _index(build, pointer, distances)
    with masking.only_in(build, active):
        _require_reached(call, pointer, index)
        loaded = _load(call, pointer, index)
    return masking.filled(build, active, loaded)


def store_range(call: Call, pointer: TilePointer, data: Row, flags: Row, source: object) -> None:
    """Store from the pointer on each byte of `data` whose flag is set. `source` is the register."""
    build = call.build
    if not any(flags):
        return
    width = _widest_unit(flags, pointer.itemsize)
    pointer = pointer.narrowed(build, width)
    last_byte = max(number for number, flag in enumerate(flags) if flag)
    size = round_up(last_byte + 1, width)
    active = rows.read_flags(build, flags[:size:width])
    value = rows.read(build, data[:size], pointer.view.dtype)
    index = _consecutive(build, pointer, size // width)
    fits = _fitting(build, pointer, pointer.position, size // width)
    is_inside = build.reach is not Reach.UB and all(condition == TRUE for condition in fits)
    with masking.only_in(build, active):
        if not is_inside:
            _require_reached(call, pointer, index)
        build.emit(ir.Store, pointer.view, (index,), value, call.name_of(source))


def scatter(
    call: Call, pointer: TilePointer, distances: ir.Value, data: Row, active: ir.Value, source: object
) -> None:
    """Store the elements of `data` at these distances from the pointer. `source` is the register."""
    build = call.build
    value = rows.read(build, data, pointer.view.dtype)
    index = _index(build, pointer, distances)
    with masking.only_in(build, active):
        _require_reached(call, pointer, index)
        build.emit(ir.Store, pointer.view, (index,), value, call.name_of(source))


def _widest_unit(flags: Row, limit: int) -> int:
    """Return the widest elements, up to `limit` bytes, of which no store would write only a part."""
    width = limit
    while len(flags) % width or any(len(set(lane)) > 1 for lane in rows.split(flags, width)):
        width //= 2
    return width


def _index(build: Builder, pointer: TilePointer, distances: ir.Value) -> ir.Value:
    is_at_start = pointer.position == ZERO
    return distances if is_at_start else build.apply("add", pointer.position, distances)


def _consecutive(build: Builder, pointer: TilePointer, count: int) -> ir.Value:
    return _index(build, pointer, build.iota(I64, (count,), axis=0))


def _load(call: Call, pointer: TilePointer, index: ir.Value) -> ir.Var:
    view = pointer.view
    return call.build.define(ir.Load, view.dtype, view, (index,), call.target, shape=index.shape)


def _load_in_part(call: Call, pointer: TilePointer, index: ir.Value, active: ir.Value) -> ir.Var:
    """Load the lanes that the pointer's buffer holds, and note that nothing may use the others."""
    build = call.build
    inside = build.apply("and", *_fitting(build, pointer, index))
    outside = build.apply("not", inside)
    with build.where(inside if active == TRUE else build.apply("and", inside, active)):
        loaded = _load(call, pointer, index)
    call.outermost.outside_lanes[loaded] = outside
    return loaded


def _fitting(build: Builder, pointer: TilePointer, index: ir.Value, count: int = 1) -> list[ir.Value]:
    """Return the conditions for `count` elements from each index on to lie in the pointer's buffer."""
    if build.reach is not Reach.UB:
        return build.within(index, 0, pointer.view.shape[0] - count)
    element = build.apply("add", index, pointer.view.offset)
    return build.within(element, 0, KERNEL_TARGET.ub_bytes // pointer.itemsize - count)


def _assume_load_inside(call: Call, pointer: TilePointer, fits: list[ir.Value], at: ir.Value) -> None:
    message = f"vf.{call.name} at element {{}} of {pointer.name} reads past the tile"
    call.outermost.require(fits, "unsupported", message, (at,), NOT_IN_A_TRANSFORM, "load-leaves-tile")


def _require_reached(call: Call, pointer: TilePointer, index: ir.Value) -> None:
    """Test that the active lanes of a store or gather lie in the pointer's buffer."""
    build = call.build
    size = pointer.view.shape[0]
    reaches = f"vf.{call.name} reaches element {{}} of {pointer.name}"
    outside_tile = f"{reaches}, which has {size} elements"
    fits = _fitting(build, pointer, index)
    if build.reach is not Reach.UB:
        call.outermost.require(
            fits, "unsupported", outside_tile, (index,), NOT_IN_A_TRANSFORM, "use-leaves-tile"
        )
        return
    hint = "mask the lanes off with vf.update_mask, or look at the offset"
    call.outermost.require(fits, "out-of-bounds", f"{reaches}, which lies outside UB", (index,), hint)
    is_outside = build.apply("not", build.apply("and", *build.within(index, 0, size - 1)))
    hint = "unless other bytes of UB are meant, mask the lanes off or make the tile larger"
    build.probe(is_outside, "outside-tile", outside_tile, (index,), hint)
