"""The calls that make tiles: `TileType`, `make_tile`, `make_tile_group` and `reinterpret`."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.ir import MUTEX_IDS
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.layouts import MEMORY_SPACES, geometry, integer_pair, is_fractal
from npujax.pypto.objects import ZERO, Slot, TileGroup, TileValue
from npujax.pypto.pipeline.marks import SharedGroup
from npujax.pypto.tiles import require_valid, shape_of, tile_of, with_choice, with_slots
from npujax.pypto.types import TilePad, TileType, is_integer, storage_of
from npujax.targets import Space

_Place = tuple[ir.Allocation, int, tuple[int, ...]]  # a slot's allocation, address and mutex ids


def _python_value(build: Builder, value: Any, role: str) -> Any:
    """Turn constants back into the Python values that they were written as."""
    if isinstance(value, tuple):
        return [_python_value(build, item, role) for item in value]
    return scalars.constant(build, value, role) if isinstance(value, ir.Value) else value


def tile_type(build: Builder, *arguments: Any, **keywords: Any) -> TileType:
    role = "each number in a TileType"
    fields = {name: _python_value(build, value, role) for name, value in keywords.items()}
    return TileType(*_python_value(build, arguments, role), **fields)


# Calls are checked against the class's own parameters, and the reference page shows them.
_BUILD = inspect.Parameter("build", inspect.Parameter.POSITIONAL_ONLY)
vars(tile_type)["__signature__"] = inspect.Signature(
    [_BUILD, *inspect.signature(TileType).parameters.values()]
)


def _allocate(
    build: Builder, kind: TileType, addresses: list[int], size: int, mutex_ids: list[tuple[int, ...]]
) -> TileValue:
    """Reserve `size` bytes at each address, and return a tile that has these slots."""
    name = build.target_name
    stored = geometry(build, kind)
    alignment = max(stored.space.alignment, stored.dtype.itemsize)
    for address in addresses:
        span = (address, address + size)
        if address < 0:
            raise build.refuse("out-of-bounds", f"tile {name} starts at byte {address}", byte_range=span)
        excess = address % alignment
        if excess:
            message = f"tile {name} starts at byte {address}, which is not a multiple of {alignment}"
            hint = f"move it to {address - excess} or {address - excess + alignment}"
            raise build.refuse("misaligned", message, help=hint, byte_range=span)
    allocation = ir.Allocation(
        name, stored.space, stored.dtype, size, build.at, stored.shape, tuple(addresses)
    )
    allocation = build.declare(allocation)
    places = [(allocation, address, ids) for address, ids in zip(addresses, mutex_ids, strict=True)]
    return _tile_at(build, kind, places, ZERO)


def _tile_at(build: Builder, kind: TileType, places: list[_Place], choice: ir.Value) -> TileValue:
    """Return a tile of this type that has a new slot at each place, and is the slot `choice`."""
    name = build.target_name
    full = integer_pair(build, kind.shape, "a tile's shape")
    declared = integer_pair(build, kind.valid_shape or (-1, -1), "valid_shape")  # -1 means the whole axis
    rows, columns = (ir.Const(size if n == -1 else n, I64) for n, size in zip(declared, full, strict=True))
    require_valid(build, name, scalars.constants(full), (rows, columns))
    slots = tuple(
        Slot(allocation, address, (build.persistent_copy(rows), build.persistent_copy(columns)), ids)
        for allocation, address, ids in places
    )
    stored = geometry(build, kind)
    view = ir.View(slots[0].allocation, stored.dtype, stored.shape, stored.strides, ZERO)
    tile = TileValue(name, view, (), ZERO, _pad_of(build, kind), storage=storage_of(kind.dtype))
    tile = dataclasses.replace(tile, layout=stored.layout, compact=kind.compact or 0)
    return with_choice(build, with_slots(tile, slots), choice)


def _pad_of(build: Builder, kind: TileType) -> TilePad | None:
    pad = kind.pad
    if isinstance(pad, int) and is_integer(pad) and 0 <= pad < len(TilePad):
        pad = list(TilePad)[pad]
    if not isinstance(pad, TilePad | None):
        raise build.refuse("type", f"pad must be a member of pl.TilePad, or its number 0 to 3, not {pad!r}")
    return None if pad is TilePad.null else pad


def make_tile(build: Builder, type: Any, addr: Any, size: Any = None) -> TileValue:
    needed = geometry(build, type).bytes
    reserved = needed if size is None else scalars.constant(build, size, "size")
    if reserved < needed:
        build.warn("shape", f"size is {reserved}, but the tile needs {needed} bytes, and takes them all")
        reserved = needed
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
    """Make tiles that are used in turn. `fwd_ids` and `bwd_ids` matter only with `pipeline=`."""
    stored = geometry(build, type)
    size = stored.bytes
    if mutex_ids == ():
        mutex_ids = None
    has_listed_ids = isinstance(mutex_ids, tuple)
    if not has_listed_ids and (mutex_ids not in (None, "auto") or depth is None):
        raise build.refuse("type", 'give mutex_ids as a list, or give depth with mutex_ids="auto" or none')
    count = len(mutex_ids) if depth is None else scalars.constant(build, depth, "depth")
    if count < 1 or any(isinstance(part, tuple) and len(part) != count for part in (mutex_ids, addrs)):
        raise build.refuse("shape", "depth, mutex_ids and addrs must agree on a positive number of slots")
    build.count(count)
    if isinstance(addrs, tuple):
        addresses = [scalars.constant(build, address, "each address") for address in addrs]
    else:
        addresses = [scalars.constant(build, addrs, "addrs") + slot * size for slot in range(count)]
    if has_listed_ids:
        ids = [_listed_ids(build, entry) for entry in mutex_ids]
        if len(set(map(len, ids))) > 1:
            raise build.refuse("shape", "every slot must have the same number of mutex ids")
    elif mutex_ids == "auto":
        ids = [(_automatic_id(build, stored.space, start, start + size),) for start in addresses]
    else:
        ids = [() for _ in addresses]
    tiles = _allocate(build, type, addresses, size, ids)
    cursor = build.persistent_copy(ir.Const(count - 1, I64))  # so that the first `.next()` gives slot 0
    forward = _flag_ids(build, fwd_ids, "fwd_ids")
    backward = _flag_ids(build, bwd_ids, "bwd_ids")
    if forward or backward:
        build.shared_groups.append(SharedGroup(tiles.view.allocation, cursor, tuple(ids), forward, backward))
    return TileGroup(tiles, cursor)


def _flag_ids(build: Builder, given: Any, role: str) -> tuple[int, ...]:
    listed = () if given is None else scalars.as_tuple(given)
    return tuple(scalars.constant(build, each, f"each of {role}") for each in listed)


def _listed_ids(build: Builder, entry: Any) -> tuple[int, ...]:
    """Return the mutex ids of one slot, from its entry in `mutex_ids`."""
    ids = tuple(scalars.constant(build, each, "a mutex id") for each in scalars.as_tuple(entry))
    if not all(0 <= n < MUTEX_IDS for n in ids):
        raise build.refuse("out-of-bounds", f"mutex ids lie in 0..{MUTEX_IDS - 1}, but got {list(ids)}")
    if len(set(ids)) < len(ids):
        raise build.refuse("type", f"the mutex ids of one slot must differ, but are {list(ids)}")
    return ids


def _automatic_id(build: Builder, space: Space, start: int, end: int) -> int:
    """Return the mutex id that `mutex_ids="auto"` gives to these bytes. It lies above those of users."""
    for other, low, high in build.auto_ranges:
        if other is space and (low < start < high < end or start < low < end < high):
            message = f'with mutex_ids="auto", bytes {start} to {end} cannot overlap {low} to {high} in part'
            raise build.refuse("type", message, help="list the ids, and share one between the two tiles")
    if (space, start, end) not in build.auto_ranges:
        build.auto_ranges.append((space, start, end))
    return MUTEX_IDS + build.auto_ranges.index((space, start, end))


def reinterpret(
    build: Builder, tile: Any, *, dtype: Any = None, shape: Any = None, layout: Any = None
) -> TileValue | TileGroup:
    """Return the same bytes as a tile or group of another type, with a valid shape of its own."""
    source = tile.tiles if isinstance(tile, TileGroup) else tile_of(build, tile)
    if source.part:
        raise build.refuse("unsupported", "reinterpret the whole tile, and then take the sub-view")
    if dtype is not None and shape is None:
        raise build.refuse("type", "pl.reinterpret with dtype= needs shape= too")
    if shape is None:
        shape = shape_of(build, source)
    sizes = _python_value(build, shape, "a size")
    is_vector = 1 in integer_pair(build, sizes, "shape")
    if layout is None and (is_fractal(source.layout) or not is_vector):
        layout = source.layout
    dtype = dtype or source.storage or source.view.dtype
    kind = TileType(sizes, dtype, MEMORY_SPACES[source.space], None, layout, None, source.pad, source.compact)
    needed = geometry(build, kind).bytes
    available = math.prod(source.view.shape) * source.view.dtype.itemsize
    if needed > available:
        raise build.refuse("out-of-bounds", f"this needs {needed} bytes, but {source.name} has {available}")
    places = [(slot.allocation, slot.address, slot.mutex_ids) for slot in source.slots]
    result = _tile_at(build, kind, places, source.choice)
    return TileGroup(result, tile.cursor) if isinstance(tile, TileGroup) else result


HANDLERS: dict[str, Callable[..., Any]] = {
    "TileType": tile_type,
    "make_tile": make_tile,
    "make_tile_group": make_tile_group,
    "reinterpret": reinterpret,
}
