"""Data movement in the outer kernel: loads, stores, single elements and `init_output`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64, U64
from npujax.ops.sizes import round_up
from npujax.pypto import scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.cube import from_acc, merged_loads
from npujax.pypto.objects import (
    ONE,
    ZERO,
    TensorValue,
    TileValue,
    check_has_scalars,
    index_into,
    integers,
    member,
)
from npujax.pypto.operation import bounded
from npujax.pypto.strided import require_not_dense
from npujax.pypto.tensors import require_inside, tensor_of
from npujax.pypto.terms import Term, values
from npujax.pypto.types import AtomicType, TLoadL2Hint, TStoreL2Hint
from npujax.pypto.windows import Request, window_of
from npujax.targets import L0C, L1, UB, UB_ALIGNMENT, CoreKind, Pipe

_FILL_STEP = 4096  # elements that `init_output` sets at a time


def _request(
    build: Builder, verb: str, tile: Any, tensor: Any, offsets: Any, order: Any, by_tiles: bool
) -> Request:
    """Return the operands of a load or a store, after checking the tile's memory and the core."""
    cube_space = L1 if verb == "load" else L0C
    checked = tiles.tile_in(build, tile, f"the tile of pl.{verb}", UB, cube_space)
    core = CoreKind.VECTOR if checked.space is UB else CoreKind.CUBE
    tiles.require_core(build, f"pl.{verb}", core, f"of a tile in {checked.space.name}")
    return Request(verb, checked, tensor_of(build, tensor), offsets, order, by_tiles)


def _copy(build: Builder, direction: ir.Direction, request: Request) -> None:
    """Emit a transfer that converts nothing."""
    tile = request.tile
    region, view, strides, strips = window_of(build, request)
    is_load = direction is ir.Direction.LOAD
    fills_blocks = is_load and tile.space is UB and not region.strips
    filled = _in_whole_blocks(build, region) if fills_blocks else None
    padding = tiles.padding(tile) if fills_blocks else None
    pipe = Pipe.MTE2 if is_load else Pipe.MTE3
    with (
        build.auto_locked(pipe, tiles.mutex_ids(build, tile)),
        build.instruction(f"pl.{request.verb}", pipe, region.valid),
    ):
        build.emit(ir.Transfer, direction, region, view, strides, filled, padding, strips)


def _check_types(build: Builder, direction: ir.Direction, request: Request) -> None:
    """Refuse types of different widths. A plain transfer may reinterpret bits, but an atomic one may not."""
    tile = request.tile
    tensor = request.tensor
    is_allowed = tensor.view.dtype.itemsize == tile.view.dtype.itemsize
    if tensor.is_packed and not tile.is_packed:
        is_allowed = False
    if direction is ir.Direction.ATOMIC_STORE and tensor.view.dtype != tile.view.dtype:
        is_allowed = False
    if not is_allowed:
        message = f"pl.{request.verb} does not convert between {tensor.view.dtype} and {tile.view.dtype}"
        raise build.refuse("type", message)


def _in_whole_blocks(build: Builder, region: ir.Region) -> ir.Region:
    """Return the region with each physical row extended to the end of its last 32-byte block."""
    axis = region.inner_axis
    per_block = UB_ALIGNMENT // region.view.dtype.itemsize
    valid = list(region.valid)
    valid[axis] = Term(build, valid[axis]).rounded_up(per_block).value
    shape = list(region.view.shape)
    shape[axis] = round_up(shape[axis], per_block)
    return bounded(dataclasses.replace(region, valid=(valid[0], valid[1])), shape)


def _check_hint(build: Builder, hint: Any, kind: Any) -> None:
    """Check the type of a hint for the L2 cache, which changes no value."""
    if hint is not None:
        member(build, hint, kind, "l2_cache_mode")


def _load(
    by_tiles: bool,
    build: Builder,
    tile: Any,
    tensor: Any,
    offsets: Any = None,
    *,
    order: Any = None,
    l2_cache_mode: Any = None,
) -> None:
    _check_hint(build, l2_cache_mode, TLoadL2Hint)
    request = _request(build, "load", tile, tensor, offsets, order, by_tiles)
    _check_types(build, ir.Direction.LOAD, request)
    if merged_loads.is_merged(request):
        merged_loads.load(build, request)
    else:
        _copy(build, ir.Direction.LOAD, request)


def _store(
    by_tiles: bool,
    build: Builder,
    tensor: Any,
    tile: Any,
    offsets: Any,
    *,
    order: Any = None,
    atomic: Any = AtomicType.AtomicNone,
    relu_pre_mode: Any = None,
    scale: Any = None,
    phase: Any = None,
    l2_cache_mode: Any = None,
) -> None:
    _check_hint(build, l2_cache_mode, TStoreL2Hint)
    request = _request(build, "store", tile, tensor, offsets, order, by_tiles)
    options = from_acc.Options(relu_pre_mode, scale, phase)
    direction = ir.Direction.STORE
    if member(build, atomic, AtomicType, "atomic") is AtomicType.AtomicAdd:
        direction = ir.Direction.ATOMIC_STORE
        check_has_scalars(build, tensor if tile.space is L0C else tile)
        if tile.view.dtype == BOOL:
            raise build.refuse("type", "an atomic store does not take bool tiles")
    if tile.space is L0C:
        from_acc.store(build, direction, tensor, tile, window_of(build, request), options)
        return
    from_acc.refuse_options(build, "pl.store", tile, options)
    _check_types(build, direction, request)
    _copy(build, direction, request)


def read_element(build: Builder, memory: TensorValue | TileValue, index: Any) -> ir.Value:
    """Return `memory[index]`. Outside a SIMT function, an integer is widened to 64 bits."""
    coordinates = index_into(build, memory, index)
    with _scalar_lock(build, memory):
        element = build.define(ir.Load, memory.view.dtype, memory.view, coordinates)
    widens = build.threads is None and element.dtype.kind in ("int", "uint") and element.dtype != U64
    return build.convert(element, I64) if widens else element


def write_element(build: Builder, memory: TensorValue | TileValue, index: Any, value: Any) -> None:
    check_has_scalars(build, memory)
    element = build.convert(scalars.scalar(build, value, "the stored value"), memory.view.dtype)
    coordinates = index_into(build, memory, index)
    with _scalar_lock(build, memory):
        build.emit(ir.Store, memory.view, coordinates, element)


def _scalar_lock(build: Builder, memory: TensorValue | TileValue) -> AbstractContextManager[None]:
    """Hold a tile's Auto Mutex on the scalar pipe. Threads take none, since their launch holds it."""
    return build.auto_locked(Pipe.S, () if build.threads else tiles.mutex_ids(build, memory))


def _element_count(build: Builder, memory: TensorValue | TileValue) -> Term:
    count = Term(build, 1)
    for size in memory.sizes:
        count *= size
    return count


def _unravelled(build: Builder, memory: Any, offset: Any) -> tuple[ir.Value, ...]:
    """Return the index of the element at a flat offset, which counts down the columns of a DN tile."""
    if not isinstance(memory, TensorValue | TileValue):
        raise build.refuse("type", f"expected a tensor or a tile, not {scalars.kind_of(memory)}")
    rest = Term(build, scalars.integer(build, offset, "the offset"))
    count = _element_count(build, memory)
    message = f"offset {{}} is outside the {{}} elements of {memory.name}"
    inside = values(rest >= 0, rest < count)
    build.require(inside, "out-of-bounds", message, (rest.value, count.value), index_rank=1)
    by_columns = isinstance(memory, TileValue) and memory.view.strides[1] != 1
    index = []
    for size in memory.sizes if by_columns else reversed(memory.sizes):
        index.append((rest % size).value)
        rest //= size
    return tuple(index if by_columns else reversed(index))


def getval(build: Builder, container: Any, offset: Any) -> ir.Value:
    return read_element(build, container, _unravelled(build, container, offset))


def setval(build: Builder, container: Any, offset: Any, value: Any) -> None:
    write_element(build, container, _unravelled(build, container, offset), value)


def init_output(build: Builder, tensor: Any, *, offset: Any = ZERO, size: Any, value: Any = ZERO) -> None:
    tiles.require_core(build, "pl.init_output", CoreKind.VECTOR)
    check_has_scalars(build, tensor_of(build, tensor))
    require_not_dense(build, tensor, tensor.strides)
    start, count = (Term(build, n) for n in integers(build, (offset, size), 2, "offset and size"))
    total = _element_count(build, tensor)
    message = f"{{}} elements from offset {{}} are not within the {{}} of {tensor.name}"
    inside = values(start >= 0, count >= 0, count <= total - start)
    build.require(inside, "out-of-bounds", message, (count.value, start.value, total.value))
    first = start + tensor.view.offset
    whole_range = dataclasses.replace(tensor.view, offset=first.value)
    require_inside(build, whole_range, (count.value,), (ONE,), "a range")
    element = build.convert(scalars.scalar(build, value, "value"), tensor.view.dtype)
    with build.loop(count.value, _FILL_STEP) as done:
        view = dataclasses.replace(
            tensor.view, shape=(_FILL_STEP,), strides=(1,), offset=(first + done).value
        )
        step_size = (count - done).at_most(_FILL_STEP)
        with build.instruction("pl.init_output", Pipe.MTE3):
            build.emit(ir.Fill, view, step_size.value, element)


HANDLERS: dict[str, Callable[..., Any]] = {
    "load": partial(_load, False),
    "load_tile": partial(_load, True),
    "store": partial(_store, False),
    "store_tile": partial(_store, True),
    "getval": getval,
    "setval": setval,
    "init_output": init_output,
}
