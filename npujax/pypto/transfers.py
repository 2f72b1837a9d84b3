"""Data movement in the outer kernel: loads, stores, single elements and `init_output`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.ops.dtypes import BOOL, I64, U64
from npujax.ops.sizes import round_up
from npujax.pypto import scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import (
    ONE,
    ZERO,
    TensorValue,
    TileValue,
    check_has_scalars,
    index_into,
    integers,
    member,
    spelled,
)
from npujax.pypto.operation import bounded
from npujax.pypto.strided import overhang, require_not_dense
from npujax.pypto.tensors import require_inside, tensor_of
from npujax.pypto.terms import Term, dot, values
from npujax.pypto.types import AtomicType, TLoadL2Hint, TStoreL2Hint
from npujax.targets import UB_ALIGNMENT, Pipe

_FILL_STEP = 4096  # elements that `init_output` sets at a time

TileAxes = tuple[int | None, int]  # the tensor's axes for a tile's rows and columns; a vector has no rows


def _verb(direction: ir.Direction) -> str:
    return "load" if direction is ir.Direction.LOAD else "store"


def _transfer(
    build: Builder, direction: ir.Direction, tile: Any, tensor: Any, offsets: Any, order: Any, by_tiles: bool
) -> None:
    """Emit a load or a store, after the checks of its operands and its bounds."""
    region = tiles.region(build, tile)
    rank = len(tensor_of(build, tensor).sizes)
    verb = _verb(direction)
    _check_types(build, direction, tile, tensor)
    require_not_dense(build, tensor, tensor.pitches)
    axes = _tile_axes(build, direction, region, rank, order)
    starts = [Term(build, start) for start in integers(build, offsets, rank, "the offsets")]
    first_check = len(build.statements)
    if tile.is_packed:
        if tensor.is_packed and not tensor.counts_bytes and not by_tiles:
            starts[-1] = _column_in_bytes(build, starts[-1])
        region = _region_in_bytes(build, region)
    for axis, tile_size in zip(axes, tile.sizes, strict=True):
        if by_tiles and axis is not None:
            starts[axis] *= tile_size
    # `set_stride` spaces the window's rows and columns. Offsets go on counting in the declared strides.
    offset = dot(build, starts, tensor.strides) + tensor.view.offset
    # As a variable, since a constant outside the tensor would be refused even where nothing is valid.
    view = dataclasses.replace(tensor.view, dtype=tile.view.dtype, offset=build.copy(offset.value))
    strides = tuple(ZERO if axis is None else build.copy(tensor.pitches[axis]) for axis in axes)
    has_work = tiles.has_elements(build, region)
    is_restrided = _has_new_strides(build, tensor)
    # With new strides the window leaves the tensor's axes, so only its first element must lie on them.
    sizes = [build.select(is_restrided, ONE, size) for size in region.valid]
    _require_within_shape(build, verb, tensor, starts, region, axes, sizes)
    if tile.part:
        _require_aligned(build, verb, tile)
    build.check_only_if(has_work, first_check)

    # A window that is within the shape can still leave the storage, with new strides or an overhang.
    may_overhang = overhang(tensor.argument) > 0
    with build.into([]) as check:
        what = f"the {verb}" if may_overhang else f"with its new strides, the {verb}"
        require_inside(build, view, region.valid, strides, what)
    may_leave = TRUE if may_overhang else is_restrided
    build.emit(ir.If, may_leave, (ir.If(build.at, has_work, tuple(check)),))

    is_load = direction is ir.Direction.LOAD
    filled = _in_whole_blocks(build, region) if is_load else None
    padding = tiles.padding(tile) if is_load else None
    pipe = Pipe.MTE2 if is_load else Pipe.MTE3
    with (
        build.auto_locked(pipe, tiles.mutex_ids(build, tile)),
        build.instruction(f"pl.{verb}", pipe, region.valid),
    ):
        build.emit(ir.Transfer, direction, region, view, strides, filled, padding)


def _check_types(build: Builder, direction: ir.Direction, tile: TileValue, tensor: TensorValue) -> None:
    """Refuse types of different widths. A plain transfer may reinterpret bits, but an atomic one may not."""
    is_allowed = tensor.view.dtype.itemsize == tile.view.dtype.itemsize
    if tensor.is_packed and not tile.is_packed:
        is_allowed = False
    if direction is ir.Direction.ATOMIC_STORE and tensor.view.dtype != tile.view.dtype:
        is_allowed = False
    if not is_allowed:
        message = f"pl.{_verb(direction)} does not convert between {tensor.view.dtype} and {tile.view.dtype}"
        raise build.refuse("type", message)


def _tile_axes(build: Builder, direction: ir.Direction, region: ir.Region, rank: int, order: Any) -> TileAxes:
    """Return the axes of the tensor along which the tile's rows and columns run."""
    if order is None:
        return (rank - 2, rank - 1) if rank > 1 else (None, rank - 1)
    rows, columns = (scalars.constant(build, axis, "order") for axis in integers(build, order, 2, "order"))
    if rows == columns or not (0 <= rows < rank and 0 <= columns < rank):
        raise build.refuse("shape", f"order must name two of the tensor's {rank} axes, not {[rows, columns]}")
    if rows > columns and direction is not ir.Direction.LOAD:
        raise build.refuse("shape", "the order of a store must be ascending")
    if rows > columns and region.inner_axis == 1:
        message = (
            f"a load with the descending order {[rows, columns]} needs a DN tile, but {region.name} is ND"
        )
        hint = "give its type layout=pl.DN, or load it as it lies and call pl.transpose"
        raise build.refuse("shape", message, help=hint)
    return rows, columns


def _require_aligned(build: Builder, verb: str, tile: TileValue) -> None:
    first = tiles.first_byte(build, tile.view)
    message = f"the {verb} starts at byte {{}} in {tile.name}, which is no multiple of {UB_ALIGNMENT}"
    build.require(values((first % UB_ALIGNMENT).equals(0)), "misaligned", message, (first.value,))


def _require_within_shape(
    build: Builder,
    verb: str,
    tensor: TensorValue,
    starts: list[Term],
    region: ir.Region,
    axes: TileAxes,
    sizes: Sequence[ir.Value],
) -> None:
    """Require `sizes` rows and columns from `starts` to lie inside the tensor on each of its axes."""
    rank = len(starts)
    conditions: list[ir.Value] = []
    extents: list[ir.Value] = [ONE] * rank
    for axis, size, valid in zip(axes, sizes, region.valid, strict=True):
        if axis is None:
            conditions += values(Term(build, valid) <= 1)
        else:
            extents[axis] = size
    for start, extent, full in zip(starts, extents, tensor.sizes, strict=True):
        # As a variable, so that the fault waits until the valid shape is known.
        first = Term(build, build.copy(start.value))
        conditions += values(first >= 0, first <= Term(build, full) - extent)
    shape, dynamic_sizes = spelled(tensor.sizes)
    where = f"{tensor.name}[{', '.join(['{}'] * rank)}]"
    message = f"the {verb} at {where} of {{}} x {{}} elements leaves its shape {shape}"
    hint = "nothing is clipped: narrow the last tile with pl.set_validshape"
    shown = (*values(*starts), *region.valid, *dynamic_sizes)
    build.require(conditions, "out-of-bounds", message, shown, hint, index_rank=rank)


def _in_whole_blocks(build: Builder, region: ir.Region) -> ir.Region:
    """Return the region with each physical row extended to the end of its last 32-byte block."""
    axis = region.inner_axis
    per_block = UB_ALIGNMENT // region.view.dtype.itemsize
    blocks = (Term(build, region.valid[axis]) + (per_block - 1)) // per_block
    valid = list(region.valid)
    valid[axis] = (blocks * per_block).value
    shape = list(region.view.shape)
    shape[axis] = round_up(shape[axis], per_block)
    return bounded(dataclasses.replace(region, valid=(valid[0], valid[1])), shape)


def _column_in_bytes(build: Builder, column: Term) -> Term:
    """Return the byte at which a column of FP4 elements starts. Two of them share a byte."""
    message = "an FP4 transfer must start at an even column, not {}"
    build.require(values((column % 2).equals(0)), "misaligned", message, (column.value,))
    return column // 2


def _region_in_bytes(build: Builder, region: ir.Region) -> ir.Region:
    """Return a region of FP4 elements with its valid columns counted in bytes."""
    rows, columns = region.valid
    row_bytes = (Term(build, columns) + 1) // 2
    return dataclasses.replace(region, valid=(rows, row_bytes.value))


def _has_new_strides(build: Builder, tensor: TensorValue) -> ir.Value:
    """Return whether `set_stride` has changed the strides. In a kernel without that call, this folds away."""
    is_changed = Term(build, 0).equals(1)  # false
    for pitch, stride in zip(tensor.pitches, tensor.strides, strict=True):
        is_changed |= (Term(build, pitch) < stride) | (Term(build, pitch) > stride)
    return is_changed.value


def _check_hint(build: Builder, hint: Any, kind: Any) -> None:
    """Check the type of a hint for the L2 cache, which changes no value."""
    if hint is not None:
        member(build, hint, kind, "l2_cache_mode")


def _load(
    by_tiles: bool,
    build: Builder,
    tile: Any,
    tensor: Any,
    offsets: Any,
    *,
    order: Any = None,
    l2_cache_mode: Any = None,
) -> None:
    _check_hint(build, l2_cache_mode, TLoadL2Hint)
    _transfer(build, ir.Direction.LOAD, tile, tensor, offsets, order, by_tiles)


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
    for name, value in {"relu_pre_mode": relu_pre_mode, "scale": scale, "phase": phase}.items():
        if value is not None:
            raise build.refuse(
                "unsupported", f"pl.store with {name}= is for the Cube core, and not supported"
            )
    direction = ir.Direction.STORE
    if member(build, atomic, AtomicType, "atomic") is AtomicType.AtomicAdd:
        direction = ir.Direction.ATOMIC_STORE
        check_has_scalars(build, tiles.tile_of(build, tile))
        if tile.view.dtype == BOOL:
            raise build.refuse("type", "an atomic store does not take bool tiles")
    _transfer(build, direction, tile, tensor, offsets, order, by_tiles)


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
