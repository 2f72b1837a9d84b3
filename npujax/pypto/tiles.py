"""Uses of a tile in the outer kernel: choosing a slot of a group, valid shapes, sub-views and padding."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import layouts, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import (
    ZERO,
    Part,
    Slot,
    TensorValue,
    TileGroup,
    TileValue,
    assign_chosen,
    integers,
    pick,
    spelled,
)
from npujax.pypto.terms import Term, dot, values
from npujax.pypto.types import FP8E8M0, HF8, INT4, UINT4, TilePad
from npujax.targets import L1, CoreKind, Space

# The bytes of the least and the greatest elements of a storage type, if it is not a 4-bit float.
_EXTREME_BYTES = {INT4: (0x88, 0x77), UINT4: (0x00, 0xFF), HF8: (0xEF, 0x6F), FP8E8M0: (0x00, 0xFE)}
_EXTREME_FP4_BYTES = (0xFF, 0x77)


def padding(tile: TileValue) -> ir.Const | None:
    """Return the element that the tile's `pad` stands for, or None if it has no `pad`."""
    dtype = tile.view.dtype
    if tile.pad is None:
        return None
    if tile.pad is TilePad.zero:
        return ir.Const(0, dtype)
    is_max = tile.pad is TilePad.max
    if not dtype.is_float:
        least, greatest = (
            _EXTREME_BYTES.get(tile.storage, _EXTREME_FP4_BYTES) if tile.storage else dtype.limits
        )
        return ir.Const(greatest if is_max else least, dtype)
    largest = math.inf if dtype.has_infinity else float(ml_dtypes.finfo(dtype.numpy).max)
    return ir.Const(largest if is_max else -largest, dtype)


def with_slots(tile: TileValue, slots: tuple[Slot, ...]) -> TileValue:
    """Return a tile of the same type that may be any of these slots. `with_choice` then picks one."""
    allocation = slots[0].allocation
    if any(slot.allocation is not allocation for slot in slots):
        # A view has one allocation. One that overlaps them all makes them share a buffer.
        size = math.prod(tile.view.shape) * tile.view.dtype.itemsize
        addresses = tuple(slot.address for slot in slots)
        allocation = ir.Allocation(
            tile.name, tile.space, tile.view.dtype, size, allocation.at, tile.view.shape, addresses
        )
    return dataclasses.replace(tile, view=dataclasses.replace(tile.view, allocation=allocation), slots=slots)


def with_choice(build: Builder, tile: TileValue, choice: ir.Value) -> TileValue:
    """Return the tile as its slot with the index `choice`."""
    lowest = min(tile.view.allocation.addresses)
    offsets = scalars.constants((slot.address - lowest) // tile.view.dtype.itemsize for slot in tile.slots)
    offset = pick(build, choice, list(offsets))
    return dataclasses.replace(tile, view=dataclasses.replace(tile.view, offset=offset), choice=choice)


def group_slot(build: Builder, group: TileGroup, number: Any) -> TileValue:
    """Return `group[number]`."""
    depth = len(group.tiles.slots)
    choice = build.convert(scalars.integer(build, number, "a slot number"), I64)
    message = f"{group.tiles.name}[{{}}] is outside its {depth} slots"
    build.require(build.within(choice, 0, depth - 1), "out-of-bounds", message, (choice,), index_rank=1)
    return with_choice(build, group.tiles, choice)


def _at_cursor(shift: int, moves: bool, group: TileGroup, build: Builder) -> TileValue:
    """Return the slot that is `shift` places from the group's cursor. If it `moves`, the cursor follows."""
    depth = len(group.tiles.slots)
    number: ir.Value = ZERO
    if depth > 1:
        number = build.apply("mod", build.apply("add", group.cursor, shift), depth)
    if moves:
        build.emit(ir.Assign, group.cursor, number)
    return with_choice(build, group.tiles, number)


GROUP_METHODS = {
    "next": partial(_at_cursor, 1, True),
    "current": partial(_at_cursor, 0, False),
    "previous": partial(_at_cursor, -1, False),
}


def require_core(build: Builder, name: str, core: CoreKind, what: str = "") -> None:
    """Refuse a call, such as `pl.move`, unless this kind of core runs it. `what` tells its forms apart."""
    if build.core is not core:
        message = (
            f"{name} {what}".rstrip() + f" needs a {core.value} core, but a {build.core.value} core runs it"
        )
        hint = f"put it under `with pl.section_{core.name.lower()}():`"
        raise build.refuse("syntax", message, help=hint)


def tile_in(build: Builder, given: Any, role: str, *spaces: Space) -> TileValue:
    """Return a tile, or refuse it if it is in none of these memories. A `role` is what messages call it."""
    tile = tile_of(build, given)
    if tile.space not in spaces:
        wanted = " or ".join(layouts.MEMORY_SPACES[space].name for space in spaces)
        actual = layouts.MEMORY_SPACES[tile.space].name
        raise build.refuse(
            "type", f"{role} must be in pl.MemorySpace.{wanted}, but {tile.name} is in {actual}"
        )
    return tile


def tile_of(build: Builder, given: Any) -> TileValue:
    if not isinstance(given, TileValue):
        hint = "take one with .next(), .current() or an index" if isinstance(given, TileGroup) else None
        raise build.refuse("type", f"expected a tile, not {scalars.kind_of(given)}", help=hint)
    return given


def region(
    build: Builder, given: Any, *, compactly: bool = False, valid: Sequence[ir.Value] = ()
) -> ir.Region:
    """Return a tile with a copy of the valid shape that it has now, unless a `valid` one is given.

    A fractal tile has its own pitch or, `compactly`, the one with which the matmul family sees every tile.
    """
    tile = tile_of(build, given)
    rows, columns = valid or [build.copy(_valid_size(build, tile, axis)) for axis in (0, 1)]
    whole = None if tile.part else tile.view.shape
    return ir.Region(
        tile.view, (rows, columns), tile.name, whole, _strips(build, tile, (rows, columns), compactly)
    )


def stored_region(
    build: Builder, given: Any, *, compactly: bool = False, valid: Sequence[ir.Value] = ()
) -> ir.Region:
    """Return what `region` does, with a valid shape that counts stored elements, which are pairs for FP4."""
    return in_stored_elements(build, given, region(build, given, compactly=compactly, valid=valid))


def in_stored_elements(build: Builder, tile: TileValue, part: ir.Region) -> ir.Region:
    """Return a region of this tile with a valid shape that counts bytes, if its type has 4 bits."""
    if not tile.is_packed:
        return part
    valid = list(part.valid)
    valid[part.inner_axis] = ((Term(build, valid[part.inner_axis]) + 1) // 2).value
    return dataclasses.replace(part, valid=(valid[0], valid[1]))


def _strips(
    build: Builder, tile: TileValue, valid: tuple[ir.Value, ...], compactly: bool
) -> ir.Strips | None:
    """Return how a tile with this valid shape is cut into strips, or None if it is not."""
    if not layouts.is_fractal(tile.layout):
        return None
    axis = layouts.inner_axis(tile.layout)
    lines = 1 - axis
    pitch = Term(build, tile.part.pitch if tile.part and tile.part.pitch else tile.view.shape[lines])
    is_compact = tile.compact == 1 and tile.space is not L1 and not tile.part
    if compactly or is_compact:
        pitch = Term(build, valid[lines]).rounded_up(layouts.fractal_lines(tile.layout)).at_most(pitch)
    return ir.Strips(axis, tile.view.strides[lines], pitch.value)


def window(
    build: Builder, whole: ir.Region, starts: Sequence[Term | ir.Value], valid: Sequence[ir.Value]
) -> ir.Region:
    """Return the part of a region that begins at `starts`. That of a fractal one must begin on a strip."""
    strides: list[ir.Value | int] = list(whole.view.strides)
    strips = whole.strips
    if strips:
        strides[strips.axis] = strips.pitch
        _require_on_fractal(build, whole.name, strips.axis, starts[strips.axis], strips.width)
    offset = dot(build, starts, strides) + whole.view.offset
    view = dataclasses.replace(whole.view, offset=offset.value)
    return ir.Region(view, (valid[0], valid[1]), whole.name, None, strips)


def _require_on_fractal(build: Builder, name: str, axis: int, start: Term | ir.Value, size: int) -> None:
    """Require a part of a tile to start where a fractal does, given the fractal's size along that axis."""
    first = Term(build, start)
    line = "column" if axis else "row"
    message = f"a part of {name} starts at {line} {{}}, inside a fractal of {size} {line}s"
    hint = f"start it at a multiple of {size}"
    build.require(values((first % size).equals(0)), "misaligned", message, (first.value,), hint)


def stored_window(
    build: Builder, tile: TileValue, whole: ir.Region, starts: Sequence[ir.Value], valid: Sequence[ir.Value]
) -> ir.Region:
    """Return what `window` does, given starts and sizes that count elements even if those have 4 bits."""
    places = [Term(build, start) for start in starts]
    if tile.is_packed:
        first = places[whole.inner_axis]
        message = f"a part of {tile.name} starts at element {{}}, in the middle of a byte"
        build.require(values((first % 2).equals(0)), "misaligned", message, (first.value,))
        places[whole.inner_axis] = first // 2
    return in_stored_elements(build, tile, window(build, whole, places, valid))


def require_window(
    build: Builder,
    name: str,
    shape: Sequence[ir.Value],
    starts: Sequence[ir.Value],
    sizes: Sequence[ir.Value],
) -> None:
    """Fault unless a part of these sizes, from `starts` on, lies in a tile of this shape."""
    fits: list[ir.Value] = []
    for start, size, full in zip(starts, sizes, shape, strict=True):
        fits += values(Term(build, start) >= 0, Term(build, full) - size >= start)
    message = f"the window at {name}[{{}}, {{}}] of {{}} x {{}} elements leaves its shape [{{}}, {{}}]"
    build.require(fits, "out-of-bounds", message, (*starts, *sizes, *shape), index_rank=2)


def _valid_size(build: Builder, tile: TileValue, axis: int) -> ir.Value:
    if tile.part:
        return tile.part.valid[axis]
    return pick(build, tile.choice, [slot.valid[axis] for slot in tile.slots])


def mutex_ids(build: Builder, *given: Any) -> tuple[ir.Value, ...]:
    """Return the mutex ids of every tile among `given`. A slot with fewer ids gives -1 for the rest."""
    return tuple(
        pick(build, tile.choice, [ir.Const(n, I64) for n in options])
        for tile in given
        if isinstance(tile, TileValue)
        for options in itertools.zip_longest(*(slot.mutex_ids for slot in tile.slots), fillvalue=-1)
    )


def first_byte(build: Builder, view: ir.View) -> Term:
    """Return the address at which a view of a tile starts."""
    return Term(build, view.offset) * view.dtype.itemsize + min(view.allocation.addresses)


def require_valid(
    build: Builder, name: str, sizes: tuple[ir.Value, ...], valid: tuple[ir.Value, ...]
) -> None:
    """Fault unless `valid` is a valid shape for a tile of these sizes."""
    conditions: list[ir.Value] = []
    for size, full in zip(valid, sizes, strict=True):
        conditions += values(Term(build, size) >= 0, Term(build, size) <= full)
    shape, unknown = spelled(sizes)
    message = f"the valid shape [{{}}, {{}}] of {name} must lie between [0, 0] and {shape}"
    hint = "where nothing is left, skip the work or set a size of 0, as pl.max(left, 0) does"
    build.require(conditions, "out-of-bounds", message, valid + unknown, hint)


def has_elements(build: Builder, *regions: ir.Region) -> ir.Value:
    """Return the condition that none of these regions is empty."""
    conditions = (Term(build, size) > 0 for region in regions for size in region.valid)
    return functools.reduce(operator.and_, conditions).value


def shape_of(build: Builder, memory: TensorValue | TileValue) -> tuple[ir.Value, ...]:
    """Return the sizes in elements, as the kernel counts them. Those of a 4-bit type are kept in bytes."""
    sizes = list(memory.sizes)
    if memory.is_packed:
        axis = layouts.inner_axis(memory.layout) if isinstance(memory, TileValue) else -1
        sizes[axis] = (Term(build, sizes[axis]) * 2).value
    return tuple(sizes)


def set_validshape(build: Builder, tile: Any, shape: Any) -> None:
    target = tile.tiles if isinstance(tile, TileGroup) else tile_of(build, tile)
    valid = integers(build, shape, 2, "the valid shape")
    require_valid(build, target.name, shape_of(build, target), valid)
    for axis, size in enumerate(valid):
        if target.part:
            build.add(ir.Assign(build.at, target.part.valid[axis], size))
        elif isinstance(tile, TileGroup):
            build.add(*(ir.Assign(build.at, slot.valid[axis], size) for slot in target.slots))
        else:
            assign_chosen(build, target.choice, [slot.valid[axis] for slot in target.slots], size)


def sub_view(build: Builder, tile: TileValue, slices: tuple[Any, ...]) -> TileValue:
    """Return `tile[a:b, c:d]`. Its valid shape is the part of it that is valid in the tile now."""
    if len(slices) != 2 or not all(isinstance(each, slice) for each in slices):
        raise build.refuse("shape", "a sub-view takes a slice of each of two axes")
    whole = region(build, tile)
    starts = []
    sizes = []
    valid = []
    for each, full, valid_end in zip(slices, shape_of(build, tile), whole.valid, strict=True):
        start, stop, size = _read_slice(build, tile, each, full)
        starts.append(start.value)
        sizes.append(size.value)
        valid.append(build.persistent_copy((stop.at_most(valid_end) - start).at_least(0).value))
    if tile.space is L1 and whole.strips:
        lines = 1 - whole.strips.axis
        _require_on_fractal(build, tile.name, lines, starts[lines], layouts.fractal_lines(tile.layout))
    part = stored_window(build, tile, whole, starts, sizes)
    bounds = tuple(
        int(size.value) if isinstance(size, ir.Const) else most
        for size, most in zip(part.valid, tile.view.shape, strict=True)
    )
    view = dataclasses.replace(part.view, shape=bounds)
    pitch = whole.strips.pitch if whole.strips else None
    return dataclasses.replace(tile, view=view, part=Part(part.valid, (valid[0], valid[1]), pitch))


def _read_slice(build: Builder, tile: TileValue, given: slice, full: ir.Value) -> tuple[Term, Term, Term]:
    """Return the start, the stop and the size of a slice, and require it to lie in an axis of size `full`."""
    if given.step is not None and scalars.constant(build, given.step, "the step of a slice") != 1:
        raise build.refuse("type", "the step of a slice must be 1")
    start = _slice_bound(build, given.start, default=ZERO)
    stop = _slice_bound(build, given.stop, default=full)
    size = stop - start
    least = 1 if isinstance(size.value, ir.Const) else 0  # only a run-time slice may be empty
    inside = values(start >= 0, start <= stop - least, stop <= full)
    message = f"the slice {{}}:{{}} of {tile.name} is empty, negative or beyond the {{}} of its axis"
    build.require(inside, "out-of-bounds", message, (start.value, stop.value, full))
    return start, stop, size


def _slice_bound(build: Builder, bound: Any, default: ir.Value) -> Term:
    return Term(build, default if bound is None else scalars.integer(build, bound, "a bound of a slice"))


HANDLERS: dict[str, Callable[..., Any]] = {"set_validshape": set_validshape}
