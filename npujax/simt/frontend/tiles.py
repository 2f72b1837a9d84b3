"""Tiles, tile groups and tensor views in the outer kernel: making them, moving data, and tile operations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.ops.dtypes import BOOL, I8, I64, U8
from npujax.simt import ir
from npujax.simt.frontend import scalars
from npujax.simt.frontend.builder import Builder
from npujax.simt.frontend.objects import ZERO, Pointer, Slot, TensorValue, TileGroup, TileValue, element_type
from npujax.simt.types import MemorySpace, TensorLayout, TileType, is_integer
from npujax.targets import UB_ALIGNMENT

MUTEX_IDS = 32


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


def _tile_shape(build: Builder, kind: Any) -> tuple[int, int]:
    if not isinstance(kind, TileType):
        raise build.refuse("type", f"expected a pl.TileType, not {scalars.kind_of(kind)}")
    if kind.target_memory is not MemorySpace.Vec or kind.layout not in (None, TensorLayout.ND):
        raise build.refuse("unsupported", "only ND tiles in pl.MemorySpace.Vec are supported")
    shape = _pair(build, kind.shape, "a tile's shape")
    if min(shape) < 1:
        raise build.refuse("shape", f"a tile's shape must be positive, not {list(shape)}")
    # A column is laid out along its length.
    row_bytes = (shape[0] if shape[1] == 1 else shape[1]) * element_type(build, kind.dtype).itemsize
    if row_bytes % UB_ALIGNMENT:
        message = f"a row of tile {build.target_name} has {row_bytes} bytes, not a multiple of {UB_ALIGNMENT}"
        raise build.refuse("misaligned", message, help="pad the shape, and narrow it with pl.set_validshape")
    return shape


def _tile_bytes(build: Builder, kind: Any) -> int:
    return math.prod(_tile_shape(build, kind)) * kind.dtype.itemsize


def _allocate(
    build: Builder, kind: TileType, addresses: list[int], size: int, mutex_ids: list[tuple[int, ...]]
) -> tuple[ir.View, tuple[Slot, ...]]:
    name, shape = build.target_name, _tile_shape(build, kind)
    for address in addresses:
        span = (address, address + size)
        if address < 0:
            raise build.refuse("out-of-bounds", f"tile {name} starts at byte {address}", byte_range=span)
        if excess := address % UB_ALIGNMENT:
            message = f"tile {name} starts at byte {address}, which is not a multiple of {UB_ALIGNMENT}"
            hint = f"move it to {address - excess} or {address - excess + UB_ALIGNMENT}"
            raise build.refuse("misaligned", message, help=hint, byte_range=span)
    declared = _pair(build, kind.valid_shape or (-1, -1), "valid_shape")
    rows, columns = (ir.Const(full if n == -1 else n, I64) for n, full in zip(declared, shape, strict=True))
    _require_valid(build, name, shape, (rows, columns))
    allocation = ir.Allocation(name, "UB", kind.dtype, size, build.at, shape, tuple(addresses))
    build.tiles.append(allocation)
    slots = tuple(
        Slot((address - min(addresses)) // kind.dtype.itemsize, (build.copy(rows), build.copy(columns)), ids)
        for address, ids in zip(addresses, mutex_ids, strict=True)
    )
    return ir.View(allocation, kind.dtype, shape, ir.row_major(shape), ZERO), slots


def make_tile(build: Builder, type: Any, addr: Any, size: Any = None) -> TileValue:
    needed = _tile_bytes(build, type)
    reserved = needed if size is None else scalars.constant(build, size, "size")
    if reserved < needed:
        raise build.refuse("out-of-bounds", f"size is {reserved}, but the tile needs {needed} bytes")
    view, slots = _allocate(build, type, [scalars.constant(build, addr, "addr")], reserved, [()])
    return TileValue(build.target_name, view, slots, ZERO)


def make_tile_group(
    build: Builder, *, type: Any, addrs: Any, mutex_ids: Any = None, depth: Any = None
) -> TileGroup:
    size = _tile_bytes(build, type)
    listed = isinstance(mutex_ids, tuple)
    if not listed and (mutex_ids not in (None, "auto") or depth is None):
        raise build.refuse("type", 'give mutex_ids as a list, or give depth with mutex_ids="auto" or none')
    count = len(mutex_ids) if depth is None else scalars.constant(build, depth, "depth")
    if count < 1 or any(isinstance(part, tuple) and len(part) != count for part in (mutex_ids, addrs)):
        raise build.refuse("shape", "depth, mutex_ids and addrs must agree on a positive number of slots")
    if isinstance(addrs, tuple):
        addresses = [scalars.constant(build, address, "each address") for address in addrs]
    else:
        addresses = [scalars.constant(build, addrs, "addrs") + slot * size for slot in range(count)]
    if listed:
        ids = [_mutex_ids(build, entry) for entry in mutex_ids]
        if len(set(map(len, ids))) > 1:
            raise build.refuse("shape", "every slot must have the same number of mutex ids")
    else:  # automatic ids go by address, and are kept clear of those that an author can write
        ids = [(MUTEX_IDS + address,) if mutex_ids else () for address in addresses]
    view, slots = _allocate(build, type, addresses, size, ids)
    return TileGroup(build.target_name, view, slots, build.copy(ir.Const(count - 1, I64)))


def _mutex_ids(build: Builder, entry: Any) -> tuple[int, ...]:
    ids = tuple(
        scalars.constant(build, n, "a mutex id") for n in (entry if isinstance(entry, tuple) else (entry,))
    )
    if not all(0 <= n < MUTEX_IDS for n in ids):
        raise build.refuse("out-of-bounds", f"mutex ids lie in 0..{MUTEX_IDS - 1}, but got {list(ids)}")
    return ids


def pick(build: Builder, choice: ir.Value, options: list[ir.Value]) -> ir.Value:
    """The option numbered `choice`, which is known to be in range."""
    if isinstance(choice, ir.Const):
        return options[int(choice.value)]
    result = options[0]
    for number, option in enumerate(options[1:], start=1):
        result = build.select(build.test("eq", choice, number), option, result)
    return result


def group_slot(build: Builder, group: TileGroup, number: Any) -> TileValue:
    depth = len(group.slots)
    choice = build.convert(scalars.integer(build, number, "a slot number"), I64)
    message = f"{group.name}[{{}}] is outside its {depth} slots"
    build.require(build.within(choice, 0, depth - 1), "out-of-bounds", message, (choice,), index_rank=1)
    offset = pick(build, choice, [ir.Const(slot.offset, I64) for slot in group.slots])
    return TileValue(group.name, dataclasses.replace(group.view, offset=offset), group.slots, choice)


def _at_cursor(shift: int, moves: bool, group: TileGroup, build: Builder) -> TileValue:
    number = build.apply("mod", build.apply("add", group.cursor, shift), len(group.slots))
    if moves:
        build.emit(ir.Assign, group.cursor, number)
    return group_slot(build, group, number)


GROUP_METHODS = {
    "next": partial(_at_cursor, 1, True),
    "current": partial(_at_cursor, 0, False),
    "previous": partial(_at_cursor, -1, False),
}


def region(build: Builder, tile: Any) -> ir.Region:
    """A tile with its valid shape as of now."""
    if not isinstance(tile, TileValue):
        raise build.refuse("type", f"expected a tile, not {scalars.kind_of(tile)}")
    rows, columns = (
        build.copy(pick(build, tile.choice, [s.valid[axis] for s in tile.slots])) for axis in (0, 1)
    )
    by_slot = zip(*(slot.mutex_ids for slot in tile.slots), strict=True)
    ids = tuple(pick(build, tile.choice, [ir.Const(n, I64) for n in options]) for options in by_slot)
    return ir.Region(tile.view, (rows, columns), ids)


def _require_valid(build: Builder, name: str, shape: tuple[int, ...], valid: tuple[ir.Value, ...]) -> None:
    conditions = [c for size, full in zip(valid, shape, strict=True) for c in build.within(size, 1, full)]
    message = f"the valid shape [{{}}, {{}}] of {name} must lie between [1, 1] and {list(shape)}"
    build.require(conditions, "out-of-bounds", message, valid, "skip the work where nothing is left")


def _integers(build: Builder, given: Any, count: int, role: str) -> tuple[ir.Value, ...]:
    if not isinstance(given, tuple) or len(given) != count:
        raise build.refuse("shape", f"{role} must be a list of {count} integers")
    return tuple(build.convert(scalars.integer(build, part, f"each of {role}"), I64) for part in given)


def set_validshape(build: Builder, tile: Any, shape: Any) -> None:
    if not isinstance(tile, TileValue | TileGroup):
        raise build.refuse("type", f"expected a tile or a tile group, not {scalars.kind_of(tile)}")
    valid = _integers(build, shape, 2, "the valid shape")
    _require_valid(build, tile.name, tile.view.shape, valid)
    for number, slot in enumerate(tile.slots):
        updates = tuple(ir.Assign(build.at, old, new) for old, new in zip(slot.valid, valid, strict=True))
        if isinstance(tile, TileGroup):
            build.statements += updates
        else:
            build.emit(ir.If, scalars.binary(build, "eq", tile.choice, ir.Const(number, I64)), updates)


def _transfer(
    build: Builder, direction: str, tile: Any, tensor: Any, offsets: Any, extras: dict[str, Any]
) -> None:
    if extras := {name: value for name, value in extras.items() if value is not None}:
        raise build.refuse("unsupported", f"pl.{direction} with {next(iter(extras))}= is not supported")
    window = region(build, tile)
    if not isinstance(tensor, TensorValue):
        raise build.refuse("type", f"expected a tensor, not {scalars.kind_of(tensor)}")
    shape = tensor.view.shape
    if tensor.view.dtype.itemsize != tile.view.dtype.itemsize:
        message = f"pl.{direction} does not convert between {tensor.view.dtype} and {tile.view.dtype}"
        raise build.refuse("type", message)
    starts = _integers(build, offsets, len(shape), "the offsets")
    sizes = ((ir.Const(1, I64),) * len(shape) + window.valid)[-len(shape) :]
    conditions: list[ir.Value] = [build.test("eq", window.valid[0], 1)] if len(shape) == 1 else []
    for start, size, full in zip(starts, sizes, shape, strict=True):
        room = scalars.binary(build, "sub", ir.Const(full, I64), size)
        conditions += [scalars.binary(build, "ge", start, ZERO), scalars.binary(build, "le", start, room)]
    where = f"{tensor.name}[{', '.join(['{}'] * len(shape))}]"
    message = f"the {direction} at {where} of {{}} x {{}} elements leaves its shape {list(shape)}"
    hint = "nothing is clipped: narrow the last tile with pl.set_validshape"
    build.require(conditions, "out-of-bounds", message, starts + window.valid, hint, len(shape))
    build.emit(
        ir.Transfer, direction, window, dataclasses.replace(tensor.view, dtype=tile.view.dtype), starts
    )


def load(build: Builder, tile: Any, tensor: Any, offsets: Any, **extras: Any) -> None:
    _transfer(build, "load", tile, tensor, offsets, extras)


def store(build: Builder, tensor: Any, tile: Any, offsets: Any, **extras: Any) -> None:
    _transfer(build, "store", tile, tensor, offsets, extras)


def _elementwise(op: str, build: Builder, out: Any, lhs: Any, rhs: Any) -> None:
    target = region(build, out)
    dtype = target.view.dtype
    if dtype == BOOL or (op == "mul" and dtype in (I8, U8)):
        raise build.refuse("type", f"this operation does not take {dtype.numpy.name} tiles")
    operands: list[ir.Region | ir.Value] = []
    for tile in (lhs,) if isinstance(rhs, ir.Value) else (lhs, rhs):
        source = region(build, tile)
        if (source.view.dtype, source.view.shape) != (dtype, target.view.shape):
            raise build.refuse("type", f"{tile.name} and {out.name} must have the same dtype and shape")
        covered: list[ir.Value] = [
            build.test("ge", a, b) for a, b in zip(source.valid, target.valid, strict=True)
        ]
        message = f"{tile.name} is valid in [{{}}, {{}}], which is less than the [{{}}, {{}}] of {out.name}"
        build.require(covered, "out-of-bounds", message, source.valid + target.valid, "set both valid shapes")
        operands.append(source)
    if isinstance(rhs, ir.Value):
        operands.append(build.convert(rhs, dtype))
    build.emit(ir.TileApply, op, target, tuple(operands))


def _with_scalar(op: str, build: Builder, out: Any, src: Any, scalar: Any) -> None:
    _elementwise(op, build, out, src, scalars.scalar(build, scalar, "the last operand"))


def make_tensor(build: Builder, ptr: Any, shape: Any, stride: Any = None, dtype: Any = None) -> TensorValue:
    if not isinstance(ptr, Pointer | TensorValue):
        raise build.refuse("type", f"expected a pointer or a tensor, not {scalars.kind_of(ptr)}")
    source = ptr if isinstance(ptr, Pointer) else ptr.view
    element = source.dtype if dtype is None else element_type(build, dtype)
    if not isinstance(shape, tuple) or not shape:
        raise build.refuse("shape", "the shape must be a list of integers")
    sizes = _static(build, _integers(build, shape, len(shape), "the shape"))
    strides = (
        ir.row_major(sizes)
        if stride is None
        else _static(build, _integers(build, stride, len(sizes), "stride"))
    )
    if min(sizes) < 1 or min(strides) < 0:
        raise build.refuse("shape", "sizes must be positive, and strides not negative")
    view = ir.View(source.allocation, element, sizes, strides, ZERO)
    check_inside(build, view)
    return TensorValue(build.target_name, view)


def _static(build: Builder, values: tuple[ir.Value, ...]) -> tuple[int, ...]:
    if not all(isinstance(value, ir.Const) for value in values):
        raise build.refuse("unsupported", "pl.make_tensor with a run-time shape or stride is not supported")
    return tuple(scalars.constant(build, value, "a size") for value in values)


def check_inside(build: Builder, view: ir.View) -> None:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    end, source = (last + 1) * view.dtype.itemsize, view.allocation
    if end > source.slot_bytes:
        message = (
            f"a view of shape {list(view.shape)} needs {end} bytes, but {source.name} has {source.slot_bytes}"
        )
        raise build.refuse("out-of-bounds", message, byte_range=(source.slot_bytes, end))


HANDLERS: dict[str, Callable[..., Any]] = {
    "make_tile": make_tile,
    "make_tile_group": make_tile_group,
    "make_tensor": make_tensor,
    "set_validshape": set_validshape,
    "load": load,
    "store": store,
    **{op: partial(_elementwise, op) for op in ("add", "sub", "mul")},
    **{f"{op}s": partial(_with_scalar, op) for op in ("add", "sub", "mul")},
}
