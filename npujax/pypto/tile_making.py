"""The calls that make tiles: `TileType`, `make_tile`, `make_tile_group` and `reinterpret`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.ir import MUTEX_IDS
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, Slot, TileGroup, TileValue, stored_type
from npujax.pypto.tiles import require_valid, shape_of, tile_of, with_choice, with_slots
from npujax.pypto.types import MemorySpace, TensorLayout, TilePad, TileType, is_integer, is_packed, storage_of
from npujax.targets import UB, UB_ALIGNMENT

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


def _pair(build: Builder, given: Any, role: str) -> tuple[int, int]:
    if not isinstance(given, list | tuple) or len(given) != 2 or not all(map(is_integer, given)):
        raise build.refuse("shape", f"{role} must be two integers, not {given!r}")
    return int(given[0]), int(given[1])


def _shape_and_strides(build: Builder, kind: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """Check a `TileType`, and return the shape and strides of its stored elements."""
    if not isinstance(kind, TileType):
        raise build.refuse("type", f"expected a pl.TileType, not {scalars.kind_of(kind)}")
    is_in_ub = kind.target_memory is MemorySpace.Vec
    if not is_in_ub or kind.layout not in (None, TensorLayout.ND, TensorLayout.DN):
        asked = kind.layout if is_in_ub else kind.target_memory
        message = f"{asked} is for the Cube core; only ND and DN tiles in pl.MemorySpace.Vec are supported"
        raise build.refuse("unsupported", message)
    rows, columns = _pair(build, kind.shape, "a tile's shape")
    if min(rows, columns) < 1:
        raise build.refuse("shape", f"a tile's shape must be positive, not {[rows, columns]}")
    by_columns = kind.layout is TensorLayout.DN or (kind.layout is None and columns == 1)
    if is_packed(kind.dtype):
        if by_columns or columns % 2:
            raise build.refuse("shape", "a tile of a 4-bit type must be ND, with an even number of columns")
        columns //= 2
    line = "column" if by_columns else "row"
    length = rows if by_columns else columns
    size = length * stored_type(build, kind.dtype).itemsize
    if size % UB_ALIGNMENT:
        message = f"a {line} of tile {build.target_name} has {size} bytes, not a multiple of {UB_ALIGNMENT}"
        raise build.refuse("misaligned", message, help="pad the shape, and narrow it with pl.set_validshape")
    strides = (1, rows) if by_columns else (columns, 1)
    return (rows, columns), strides


def _tile_bytes(build: Builder, kind: Any) -> int:
    shape, _ = _shape_and_strides(build, kind)
    return math.prod(shape) * stored_type(build, kind.dtype).itemsize


def _allocate(
    build: Builder, kind: TileType, addresses: list[int], size: int, mutex_ids: list[tuple[int, ...]]
) -> TileValue:
    """Reserve `size` bytes of UB at each address, and return a tile that has these slots."""
    name = build.target_name
    for address in addresses:
        span = (address, address + size)
        if address < 0:
            raise build.refuse("out-of-bounds", f"tile {name} starts at byte {address}", byte_range=span)
        excess = address % UB_ALIGNMENT
        if excess:
            message = f"tile {name} starts at byte {address}, which is not a multiple of {UB_ALIGNMENT}"
            hint = f"move it to {address - excess} or {address - excess + UB_ALIGNMENT}"
            raise build.refuse("misaligned", message, help=hint, byte_range=span)
    shape, _ = _shape_and_strides(build, kind)
    allocation = ir.Allocation(
        name, UB, stored_type(build, kind.dtype), size, build.at, shape, tuple(addresses)
    )
    allocation = build.declare(allocation)
    places = [(allocation, address, ids) for address, ids in zip(addresses, mutex_ids, strict=True)]
    return _tile_at(build, kind, places, ZERO)


def _tile_at(build: Builder, kind: TileType, places: list[_Place], choice: ir.Value) -> TileValue:
    """Return a tile of this type that has a new slot at each place, and is the slot `choice`."""
    name = build.target_name
    full = _pair(build, kind.shape, "a tile's shape")
    declared = _pair(build, kind.valid_shape or (-1, -1), "valid_shape")  # -1 means the whole axis
    rows, columns = (ir.Const(size if n == -1 else n, I64) for n, size in zip(declared, full, strict=True))
    require_valid(build, name, scalars.constants(full), (rows, columns))
    slots = tuple(
        Slot(allocation, address, (build.persistent_copy(rows), build.persistent_copy(columns)), ids)
        for allocation, address, ids in places
    )
    shape, strides = _shape_and_strides(build, kind)
    view = ir.View(slots[0].allocation, stored_type(build, kind.dtype), shape, strides, ZERO)
    tile = TileValue(name, view, (), ZERO, _pad_of(build, kind), storage=storage_of(kind.dtype))
    return with_choice(build, with_slots(tile, slots), choice)


def _pad_of(build: Builder, kind: TileType) -> TilePad | None:
    pad = kind.pad
    if isinstance(pad, int) and is_integer(pad) and 0 <= pad < len(TilePad):
        pad = list(TilePad)[pad]
    if not isinstance(pad, TilePad | None):
        raise build.refuse("type", f"pad must be a member of pl.TilePad, or its number 0 to 3, not {pad!r}")
    return None if pad is TilePad.null else pad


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
    """Make tiles that are used in turn. `fwd_ids` and `bwd_ids` are for the Cube, and are ignored."""
    size = _tile_bytes(build, type)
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
        ids = [(_automatic_id(build, start, start + size),) for start in addresses]
    else:
        ids = [() for _ in addresses]
    tiles = _allocate(build, type, addresses, size, ids)
    cursor = build.persistent_copy(ir.Const(count - 1, I64))  # so that the first `.next()` gives slot 0
    return TileGroup(tiles, cursor)


def _listed_ids(build: Builder, entry: Any) -> tuple[int, ...]:
    """Return the mutex ids of one slot, from its entry in `mutex_ids`."""
    ids = tuple(scalars.constant(build, each, "a mutex id") for each in scalars.as_tuple(entry))
    if not all(0 <= n < MUTEX_IDS for n in ids):
        raise build.refuse("out-of-bounds", f"mutex ids lie in 0..{MUTEX_IDS - 1}, but got {list(ids)}")
    if len(set(ids)) < len(ids):
        raise build.refuse("type", f"the mutex ids of one slot must differ, but are {list(ids)}")
    return ids


def _automatic_id(build: Builder, start: int, end: int) -> int:
    """Return the mutex id that `mutex_ids="auto"` gives to these bytes. It lies above those of users."""
    for low, high in build.auto_ranges:
        if low < start < high < end or start < low < end < high:
            message = f'with mutex_ids="auto", bytes {start} to {end} cannot overlap {low} to {high} in part'
            raise build.refuse("type", message, help="list the ids, and share one between the two tiles")
    if (start, end) not in build.auto_ranges:
        build.auto_ranges.append((start, end))
    return MUTEX_IDS + build.auto_ranges.index((start, end))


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
        shape = shape_of(build, source.sizes, source.is_packed)
    sizes = _python_value(build, shape, "a size")
    if layout is None and 1 not in _pair(build, sizes, "shape") and source.view.strides[1] != 1:
        layout = TensorLayout.DN
    dtype = dtype or source.storage or source.view.dtype
    kind = TileType(sizes, dtype, layout=layout, pad=source.pad)
    needed = _tile_bytes(build, kind)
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
