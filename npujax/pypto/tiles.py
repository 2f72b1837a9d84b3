"""Tiles and tile groups in the outer kernel: making them, their valid shapes, and other views of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes

from npujax.kernel import ir
from npujax.kernel.ir import MUTEX_IDS
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import (
    ZERO,
    Part,
    Slot,
    TileGroup,
    TileValue,
    assign_chosen,
    integers,
    pick,
    spelled,
    stored_type,
)
from npujax.pypto.terms import Term, dot, values
from npujax.pypto.types import FP4, MemorySpace, TensorLayout, TilePad, TileType, is_integer
from npujax.targets import UB, UB_ALIGNMENT

_FP4_SIXES = 0x77
_FP4_MINUS_SIXES = 0xFF


def _plain(build: Builder, value: Any, role: str) -> Any:
    """Turn constants back into the Python values that they were written as."""
    if isinstance(value, tuple):
        return [_plain(build, item, role) for item in value]
    return scalars.constant(build, value, role) if isinstance(value, ir.Value) else value


def tile_type(build: Builder, *arguments: Any, **keywords: Any) -> TileType:
    role = "each number in a TileType"
    try:
        return TileType(
            *_plain(build, arguments, role), **{k: _plain(build, v, role) for k, v in keywords.items()}
        )
    except TypeError as problem:
        raise build.refuse("type", str(problem).replace(".__init__", "")) from None


def _pair(build: Builder, given: Any, role: str) -> tuple[int, int]:
    if not isinstance(given, list | tuple) or len(given) != 2 or not all(map(is_integer, given)):
        raise build.refuse("shape", f"{role} must be two integers, not {given!r}")
    return int(given[0]), int(given[1])


def _arrangement(build: Builder, kind: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shape and strides of the stored elements."""
    if not isinstance(kind, TileType):
        raise build.refuse("type", f"expected a pl.TileType, not {scalars.kind_of(kind)}")
    if kind.target_memory is not MemorySpace.Vec or kind.layout not in (
        None,
        TensorLayout.ND,
        TensorLayout.DN,
    ):
        asked = kind.layout if kind.target_memory is MemorySpace.Vec else kind.target_memory
        message = f"{asked} is for the Cube core; only ND and DN tiles in pl.MemorySpace.Vec are supported"
        raise build.refuse("unsupported", message)
    rows, columns = _pair(build, kind.shape, "a tile's shape")
    if min(rows, columns) < 1:
        raise build.refuse("shape", f"a tile's shape must be positive, not {[rows, columns]}")
    by_columns = kind.layout is TensorLayout.DN or (kind.layout is None and columns == 1)
    if kind.dtype == FP4:
        if by_columns or columns % 2:
            raise build.refuse("shape", "an FP4 tile must be ND, with an even number of columns")
        columns //= 2
    line, length = ("column", rows) if by_columns else ("row", columns)
    if (size := length * stored_type(build, kind.dtype).itemsize) % UB_ALIGNMENT:
        message = f"a {line} of tile {build.target_name} has {size} bytes, not a multiple of {UB_ALIGNMENT}"
        raise build.refuse("misaligned", message, help="pad the shape, and narrow it with pl.set_validshape")
    return (rows, columns), (1, rows) if by_columns else (columns, 1)


def _tile_bytes(build: Builder, kind: Any) -> int:
    return math.prod(_arrangement(build, kind)[0]) * stored_type(build, kind.dtype).itemsize


def _allocate(
    build: Builder, kind: TileType, addresses: list[int], size: int, mutex_ids: list[tuple[int, ...]]
) -> TileValue:
    name = build.target_name
    for address in addresses:
        span = (address, address + size)
        if address < 0:
            raise build.refuse("out-of-bounds", f"tile {name} starts at byte {address}", byte_range=span)
        if excess := address % UB_ALIGNMENT:
            message = f"tile {name} starts at byte {address}, which is not a multiple of {UB_ALIGNMENT}"
            hint = f"move it to {address - excess} or {address - excess + UB_ALIGNMENT}"
            raise build.refuse("misaligned", message, help=hint, byte_range=span)
    shape, dtype = _arrangement(build, kind)[0], stored_type(build, kind.dtype)
    allocation = ir.Allocation(name, UB, dtype, size, build.at, shape, tuple(addresses))
    build.tiles.append(allocation)
    return _typed(build, kind, [(allocation, *slot) for slot in zip(addresses, mutex_ids, strict=True)], ZERO)


def _typed(
    build: Builder, kind: TileType, places: list[tuple[ir.Allocation, int, tuple[int, ...]]], choice: ir.Value
) -> TileValue:
    name, full = build.target_name, _pair(build, kind.shape, "a tile's shape")
    declared = _pair(build, kind.valid_shape or (-1, -1), "valid_shape")
    rows, columns = (ir.Const(size if n == -1 else n, I64) for n, size in zip(declared, full, strict=True))
    _require_valid(build, name, tuple(ir.Const(size, I64) for size in full), (rows, columns))
    slots = tuple(
        Slot(allocation, address, (build.state(rows), build.state(columns)), ids)
        for allocation, address, ids in places
    )
    view = ir.View(slots[0].allocation, stored_type(build, kind.dtype), *_arrangement(build, kind), ZERO)
    tile = TileValue(name, view, (), ZERO, _pad_of(build, kind), kind.dtype == FP4)
    return chosen(build, among(tile, slots), choice)


def _pad_of(build: Builder, kind: TileType) -> TilePad | None:
    pad = kind.pad
    if isinstance(pad, int) and is_integer(pad) and 0 <= pad < len(TilePad):
        pad = list(TilePad)[pad]
    if not isinstance(pad, TilePad | None):
        raise build.refuse("type", f"pad must be a member of pl.TilePad, or its number 0 to 3, not {pad!r}")
    return None if pad is TilePad.null else pad


def padding(tile: TileValue) -> ir.Const | None:
    """The element that the tile's `pad` stands for, if it has one."""
    dtype = tile.view.dtype
    if tile.pad is None:
        return None
    if tile.pad is TilePad.zero:
        return ir.Const(0, dtype)
    is_max = tile.pad is TilePad.max
    if tile.is_packed:
        return ir.Const(_FP4_SIXES if is_max else _FP4_MINUS_SIXES, dtype)
    if not dtype.is_float:
        return ir.Const(dtype.limits[is_max], dtype)
    largest = math.inf if dtype.has_infinity else float(ml_dtypes.finfo(dtype.numpy).max)
    return ir.Const(largest if is_max else -largest, dtype)


def among(tile: TileValue, slots: tuple[Slot, ...]) -> TileValue:
    """A tile of the same type that may be any of these slots. `chosen` says which."""
    allocation = slots[0].allocation
    if any(
        slot.allocation is not allocation for slot in slots
    ):  # one that spans them puts them in one buffer
        size = math.prod(tile.view.shape) * tile.view.dtype.itemsize
        addresses = tuple(slot.address for slot in slots)
        allocation = ir.Allocation(
            tile.name, UB, tile.view.dtype, size, allocation.at, tile.view.shape, addresses
        )
    return dataclasses.replace(tile, view=dataclasses.replace(tile.view, allocation=allocation), slots=slots)


def chosen(build: Builder, tile: TileValue, choice: ir.Value) -> TileValue:
    lowest, itemsize = min(tile.view.allocation.addresses), tile.view.dtype.itemsize
    offset = pick(build, choice, [ir.Const((slot.address - lowest) // itemsize, I64) for slot in tile.slots])
    return dataclasses.replace(tile, view=dataclasses.replace(tile.view, offset=offset), choice=choice)


def make_tile(build: Builder, type: Any, addr: Any, size: Any = None) -> TileValue:
    needed = _tile_bytes(build, type)
    reserved = needed if size is None else scalars.constant(build, size, "size")
    if reserved < needed:
        raise build.refuse("out-of-bounds", f"size is {reserved}, but the tile needs {needed} bytes")
    return _allocate(build, type, [scalars.constant(build, addr, "addr")], reserved, [()])


def make_tile_group(
    build: Builder,
    *,
    type: Any,
    addrs: Any,
    mutex_ids: Any = None,
    depth: Any = None,
    fwd_ids: Any = None,
    bwd_ids: Any = None,
) -> TileGroup:
    """The last two parameters matter only to Cube pipelines."""
    size = _tile_bytes(build, type)
    if mutex_ids == ():
        mutex_ids = None
    listed = isinstance(mutex_ids, tuple)
    if not listed and (mutex_ids not in (None, "auto") or depth is None):
        raise build.refuse("type", 'give mutex_ids as a list, or give depth with mutex_ids="auto" or none')
    count = len(mutex_ids) if depth is None else scalars.constant(build, depth, "depth")
    if count < 1 or any(isinstance(part, tuple) and len(part) != count for part in (mutex_ids, addrs)):
        raise build.refuse("shape", "depth, mutex_ids and addrs must agree on a positive number of slots")
    build.count(count)
    if isinstance(addrs, tuple):
        addresses = [scalars.constant(build, address, "each address") for address in addrs]
    else:
        addresses = [scalars.constant(build, addrs, "addrs") + slot * size for slot in range(count)]
    if listed:
        ids = [_mutex_ids(build, entry) for entry in mutex_ids]
        if len(set(map(len, ids))) > 1:
            raise build.refuse("shape", "every slot must have the same number of mutex ids")
    else:
        ids = [(_automatic_id(build, start, start + size),) if mutex_ids else () for start in addresses]
    return TileGroup(_allocate(build, type, addresses, size, ids), build.state(ir.Const(count - 1, I64)))


def _mutex_ids(build: Builder, entry: Any) -> tuple[int, ...]:
    ids = tuple(
        scalars.constant(build, n, "a mutex id") for n in (entry if isinstance(entry, tuple) else (entry,))
    )
    if not all(0 <= n < MUTEX_IDS for n in ids):
        raise build.refuse("out-of-bounds", f"mutex ids lie in 0..{MUTEX_IDS - 1}, but got {list(ids)}")
    if len(set(ids)) < len(ids):
        raise build.refuse("type", f"the mutex ids of one slot must differ, but are {list(ids)}")
    return ids


def _automatic_id(build: Builder, start: int, end: int) -> int:
    for low, high in build.auto_ranges:
        if low < start < high < end or start < low < end < high:
            message = f'with mutex_ids="auto", bytes {start} to {end} cannot overlap {low} to {high} in part'
            raise build.refuse("type", message, help="list the ids, and share one between the two tiles")
    if (start, end) not in build.auto_ranges:
        build.auto_ranges.append((start, end))
    return MUTEX_IDS + build.auto_ranges.index((start, end))


def group_slot(build: Builder, group: TileGroup, number: Any) -> TileValue:
    depth = len(group.tiles.slots)
    choice = build.convert(scalars.integer(build, number, "a slot number"), I64)
    message = f"{group.tiles.name}[{{}}] is outside its {depth} slots"
    build.require(build.within(choice, 0, depth - 1), "out-of-bounds", message, (choice,), index_rank=1)
    return chosen(build, group.tiles, choice)


def _at_cursor(shift: int, moves: bool, group: TileGroup, build: Builder) -> TileValue:
    depth = len(group.tiles.slots)
    number = build.apply("mod", build.apply("add", group.cursor, shift), depth) if depth > 1 else ZERO
    if moves:
        build.emit(ir.Assign, group.cursor, number)
    return chosen(build, group.tiles, number)


GROUP_METHODS = {
    "next": partial(_at_cursor, 1, True),
    "current": partial(_at_cursor, 0, False),
    "previous": partial(_at_cursor, -1, False),
}


def tile_of(build: Builder, given: Any) -> TileValue:
    if not isinstance(given, TileValue):
        hint = "take one with .next(), .current() or an index" if isinstance(given, TileGroup) else None
        raise build.refuse("type", f"expected a tile, not {scalars.kind_of(given)}", help=hint)
    return given


def region(build: Builder, given: Any) -> ir.Region:
    """A tile with its valid shape as of now."""
    tile = tile_of(build, given)
    rows, columns = (
        build.copy(
            tile.part.valid[axis]
            if tile.part
            else pick(build, tile.choice, [s.valid[axis] for s in tile.slots])
        )
        for axis in (0, 1)
    )
    return ir.Region(tile.view, (rows, columns), tile.name, None if tile.part else tile.view.shape)


def mutex_ids(build: Builder, *given: Any) -> tuple[ir.Value, ...]:
    """Those of every tile among `given`."""
    return tuple(
        pick(build, tile.choice, [ir.Const(n, I64) for n in options])
        for tile in given
        if isinstance(tile, TileValue)
        for options in itertools.zip_longest(*(slot.mutex_ids for slot in tile.slots), fillvalue=-1)
    )


def first_byte(build: Builder, view: ir.View) -> Term:
    return Term(build, view.offset) * view.dtype.itemsize + min(view.allocation.addresses)


def _require_valid(
    build: Builder, name: str, sizes: tuple[ir.Value, ...], valid: tuple[ir.Value, ...]
) -> None:
    pairs = [(Term(build, size), full) for size, full in zip(valid, sizes, strict=True)]
    conditions = [c for size, full in pairs for c in values(size >= 0, size <= full)]
    shape, unknown = spelled(sizes)
    message = f"the valid shape [{{}}, {{}}] of {name} must lie between [0, 0] and {shape}"
    hint = "where nothing is left, skip the work or set a size of 0, as pl.max(left, 0) does"
    build.require(conditions, "out-of-bounds", message, valid + unknown, hint)


def has_elements(build: Builder, *regions: ir.Region) -> ir.Value:
    """The condition that none of these valid shapes is empty."""
    conditions = (Term(build, size) > 0 for region in regions for size in region.valid)
    return functools.reduce(operator.and_, conditions).value


def shape_of(build: Builder, sizes: tuple[ir.Value, ...], is_packed: bool) -> tuple[ir.Value, ...]:
    """Sizes in elements, as the kernel counts them."""
    return (*sizes[:-1], (Term(build, sizes[-1]) * 2).value) if is_packed else sizes


def set_validshape(build: Builder, tile: Any, shape: Any) -> None:
    target = tile.tiles if isinstance(tile, TileGroup) else tile_of(build, tile)
    valid = integers(build, shape, 2, "the valid shape")
    _require_valid(build, target.name, shape_of(build, target.sizes, target.is_packed), valid)
    for axis, size in enumerate(valid):
        variables = [owner.valid[axis] for owner in ((target.part,) if target.part else target.slots)]
        if isinstance(tile, TileGroup) or target.part:
            build.statements += [ir.Assign(build.at, variable, size) for variable in variables]
        else:
            assign_chosen(build, target.choice, variables, size)


def sub_view(build: Builder, tile: TileValue, slices: tuple[Any, ...]) -> TileValue:
    if len(slices) != 2 or not all(isinstance(each, slice) for each in slices) or tile.is_packed:
        raise build.refuse("shape", "a sub-view takes a slice of each of two axes, of a tile that is not FP4")
    starts, sizes, valid = [], [], []
    for each, full, live in zip(slices, tile.sizes, region(build, tile).valid, strict=True):
        if each.step is not None and scalars.constant(build, each.step, "the step of a slice") != 1:
            raise build.refuse("type", "the step of a slice must be 1")
        start, stop = (
            Term(build, default if bound is None else scalars.integer(build, bound, "a bound of a slice"))
            for bound, default in ((each.start, ZERO), (each.stop, full))
        )
        message = f"the slice {{}}:{{}} of {tile.name} is empty, negative or beyond the {{}} of its axis"
        size = stop - start
        least = 1 if isinstance(size.value, ir.Const) else 0  # only the run may find that nothing is left
        inside = values(start >= 0, start <= stop - least, stop <= full)
        build.require(inside, "out-of-bounds", message, (start.value, stop.value, full))
        starts.append(start)
        sizes.append(size.value)
        valid.append(build.state((stop.at_most(live) - start).at_least(0).value))
    shape = tuple(
        int(size.value) if isinstance(size, ir.Const) else most
        for size, most in zip(sizes, tile.view.shape, strict=True)
    )
    offset = (dot(build, starts, tile.view.strides) + tile.view.offset).value
    view = dataclasses.replace(tile.view, shape=shape, offset=offset)
    return dataclasses.replace(tile, view=view, part=Part(tuple(sizes), (valid[0], valid[1])))


def reinterpret(
    build: Builder, tile: Any, *, dtype: Any = None, shape: Any = None, layout: Any = None
) -> TileValue | TileGroup:
    source = tile.tiles if isinstance(tile, TileGroup) else tile_of(build, tile)
    if source.part:
        raise build.refuse("unsupported", "reinterpret the whole tile, and then take the sub-view")
    if dtype is not None and shape is None:
        raise build.refuse("type", "pl.reinterpret with dtype= needs shape= too")
    sizes = _plain(
        build, shape_of(build, source.sizes, source.is_packed) if shape is None else shape, "a size"
    )
    if layout is None and 1 not in _pair(build, sizes, "shape") and source.view.strides[1] != 1:
        layout = TensorLayout.DN
    dtype = dtype or (FP4 if source.is_packed else source.view.dtype)
    kind = TileType(sizes, dtype, layout=layout, pad=source.pad)
    needed, room = _tile_bytes(build, kind), math.prod(source.view.shape) * source.view.dtype.itemsize
    if needed > room:
        raise build.refuse("out-of-bounds", f"this needs {needed} bytes, but {source.name} has {room}")
    result = _typed(
        build, kind, [(s.allocation, s.address, s.mutex_ids) for s in source.slots], source.choice
    )
    return TileGroup(result, tile.cursor) if isinstance(tile, TileGroup) else result


HANDLERS: dict[str, Callable[..., Any]] = {
    f.__name__: f for f in (make_tile, make_tile_group, set_validshape, reinterpret)
}
