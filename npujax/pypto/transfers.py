"""Data movement in the outer kernel: loads, stores, single elements and `init_output`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.ops.dtypes import BOOL, I64, U64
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


def _axes(build: Builder, rank: int, order: Any, direction: str) -> tuple[int | None, int]:
    """The axes of the tensor along which the tile's rows and columns run."""
    if order is None:
        return rank - 2 if rank > 1 else None, rank - 1
    rows, columns = (scalars.constant(build, axis, "order") for axis in integers(build, order, 2, "order"))
    if rows == columns or not (0 <= rows < rank and 0 <= columns < rank):
        raise build.refuse("shape", f"order must name two of the tensor's {rank} axes, not {[rows, columns]}")
    if rows > columns and direction != "load":
        raise build.refuse("shape", "the order of a store must be ascending")
    return rows, columns


def _transfer(
    build: Builder, direction: str, tile: Any, tensor: Any, offsets: Any, order: Any, by_tiles: bool
) -> None:
    window, rank = tiles.region(build, tile), len(tensor_of(build, tensor).sizes)
    verb, dtype = direction.removeprefix("atomic_"), tile.view.dtype
    is_alike = tensor.view.dtype.itemsize == dtype.itemsize and tile.is_packed >= tensor.is_packed
    if not is_alike or (direction == "atomic_store" and tensor.view.dtype != dtype):
        raise build.refuse("type", f"pl.{verb} does not convert between {tensor.view.dtype} and {dtype}")
    require_not_dense(build, tensor, tensor.pitches)
    axes = _axes(build, rank, order, direction)
    if axes[0] is not None and axes[0] > axes[1] and window.inner_axis == 1:
        message = f"a load with the descending order {list(axes)} needs a DN tile, but {tile.name} is ND"
        hint = "give its type layout=pl.DN, or load it as it lies and call pl.transpose"
        raise build.refuse("shape", message, help=hint)
    starts = [Term(build, start) for start in integers(build, offsets, rank, "the offsets")]
    first_statement = len(build.statements)
    if tile.is_packed:
        window = _in_pairs(build, window, starts, halves_offset=tensor.is_packed and not by_tiles)
    for axis, physical in zip(axes, tile.sizes, strict=True):
        if by_tiles and axis is not None:
            starts[axis] *= physical
    # `set_stride` spaces the window's rows and columns. Offsets go on counting in the declared strides.
    offset = dot(build, starts, tensor.strides) + tensor.view.offset
    # As a variable, since a constant outside the tensor would be refused even where nothing is valid.
    view = dataclasses.replace(tensor.view, dtype=dtype, offset=build.copy(offset.value))
    strides = tuple(ZERO if axis is None else build.copy(tensor.pitches[axis]) for axis in axes)
    has_work = tiles.has_elements(build, window)
    is_restrided = _has_new_strides(build, tensor)
    # With new strides the window leaves the tensor's axes, so only its first element must lie on them.
    sizes = [build.select(is_restrided, ONE, size) for size in window.valid]
    _require_within_shape(build, verb, tensor, starts, window, axes, sizes)
    if tile.part:
        first = tiles.first_byte(build, tile.view)
        message = f"the {verb} starts at byte {{}} in {tile.name}, which is no multiple of {UB_ALIGNMENT}"
        build.require(values((first % UB_ALIGNMENT).equals(0)), "misaligned", message, (first.value,))
    build.check_only_if(has_work, first_statement)
    may_overhang = overhang(tensor.argument) > 0
    with build.into([]) as check:
        what = f"the {verb}" if may_overhang else f"with its new strides, the {verb}"
        require_inside(build, view, window.valid, strides, what)
    may_leave = TRUE if may_overhang else is_restrided
    build.emit(ir.If, may_leave, (ir.If(build.at, has_work, tuple(check)),))
    tail = (_in_whole_blocks(build, window), tiles.padding(tile)) if verb == "load" else ()
    pipe = Pipe.MTE2 if verb == "load" else Pipe.MTE3
    with (
        build.auto_locked(pipe, tiles.mutex_ids(build, tile)),
        build.instruction(f"pl.{verb}", pipe, window.valid),
    ):
        build.emit(ir.Transfer, ir.Direction(direction), window, view, strides, *tail)


def _require_within_shape(
    build: Builder,
    verb: str,
    tensor: TensorValue,
    starts: list[Term],
    window: ir.Region,
    axes: tuple[int | None, int],
    sizes: Sequence[ir.Value],
) -> None:
    """So many rows and columns from `starts` lie inside the tensor on each of its axes."""
    rank = len(starts)
    conditions: list[ir.Value] = []
    extents: list[ir.Value] = [ONE] * rank
    for axis, size, valid in zip(axes, sizes, window.valid, strict=True):
        if axis is None:
            conditions += values(Term(build, valid) <= 1)
        else:
            extents[axis] = size
    for start, extent, full in zip(starts, extents, tensor.sizes, strict=True):
        # As a variable, so that the fault waits until the valid shape is known.
        first = Term(build, build.copy(start.value))
        conditions += values(first >= 0, first <= Term(build, full) - extent)
    shape, unknown = spelled(tensor.sizes)
    where = f"{tensor.name}[{', '.join(['{}'] * rank)}]"
    message = f"the {verb} at {where} of {{}} x {{}} elements leaves its shape {shape}"
    hint = "nothing is clipped: narrow the last tile with pl.set_validshape"
    build.require(
        conditions, "out-of-bounds", message, (*values(*starts), *window.valid, *unknown), hint, rank
    )


def _in_whole_blocks(build: Builder, window: ir.Region) -> ir.Region:
    """The window, with each physical row extended to the end of its last 32-byte block."""
    axis = window.inner_axis
    each = UB_ALIGNMENT // window.view.dtype.itemsize
    valid = list(window.valid)
    valid[axis] = ((Term(build, valid[axis]) + (each - 1)) // each * each).value
    shape = list(window.view.shape)
    shape[axis] += -shape[axis] % each
    return bounded(dataclasses.replace(window, valid=(valid[0], valid[1])), shape)


def _in_pairs(build: Builder, window: ir.Region, starts: list[Term], halves_offset: bool) -> ir.Region:
    """Count a transfer of FP4 elements in bytes."""
    if halves_offset:
        message = "an FP4 transfer must start at an even column, not {}"
        build.require(values((starts[-1] % 2).equals(0)), "misaligned", message, (starts[-1].value,))
        starts[-1] //= 2
    return dataclasses.replace(
        window, valid=(window.valid[0], ((Term(build, window.valid[1]) + 1) // 2).value)
    )


def _has_new_strides(build: Builder, tensor: TensorValue) -> ir.Value:
    """Whether `set_stride` has changed them. In a kernel without that call, this folds away."""
    is_changed = Term(build, 0).equals(1)
    for pitch, stride in zip(tensor.pitches, tensor.strides, strict=True):
        is_changed |= (Term(build, pitch) < stride) | (Term(build, pitch) > stride)
    return is_changed.value


def _check_hint(build: Builder, hint: Any, kind: Any) -> None:
    """A hint for the L2 cache changes no value."""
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
    _transfer(build, "load", tile, tensor, offsets, order, by_tiles)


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
    adds = member(build, atomic, AtomicType, "atomic") is AtomicType.AtomicAdd
    if adds:
        check_has_scalars(build, tiles.tile_of(build, tile))
        if tile.view.dtype == BOOL:
            raise build.refuse("type", "an atomic store does not take bool tiles")
    _transfer(build, "atomic_store" if adds else "store", tile, tensor, offsets, order, by_tiles)


def read_element(build: Builder, memory: TensorValue | TileValue, index: Any) -> ir.Value:
    place = index_into(build, memory, index)
    with build.auto_locked(Pipe.S, () if build.threads else tiles.mutex_ids(build, memory)):
        element = build.define(ir.Load, memory.view.dtype, memory.view, place)
    widens = build.threads is None and element.dtype.kind in ("int", "uint") and element.dtype != U64
    return build.convert(element, I64) if widens else element


def write_element(build: Builder, memory: TensorValue | TileValue, index: Any, value: Any) -> None:
    check_has_scalars(build, memory)
    element = build.convert(scalars.scalar(build, value, "the stored value"), memory.view.dtype)
    place = index_into(build, memory, index)
    with build.auto_locked(Pipe.S, () if build.threads else tiles.mutex_ids(build, memory)):
        build.emit(ir.Store, memory.view, place, element)


def _element_count(build: Builder, memory: TensorValue | TileValue) -> Term:
    count = Term(build, 1)
    for size in memory.sizes:
        count *= size
    return count


def _unravelled(build: Builder, memory: Any, offset: Any) -> tuple[ir.Value, ...]:
    if not isinstance(memory, TensorValue | TileValue):
        raise build.refuse("type", f"expected a tensor or a tile, not {scalars.kind_of(memory)}")
    rest, count = Term(build, scalars.integer(build, offset, "the offset")), _element_count(build, memory)
    message = f"offset {{}} is outside the {{}} elements of {memory.name}"
    build.require(
        values(rest >= 0, rest < count), "out-of-bounds", message, (rest.value, count.value), None, 1
    )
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
    room = _element_count(build, tensor)
    message = f"{{}} elements from offset {{}} are not within the {{}} of {tensor.name}"
    inside = values(start >= 0, count >= 0, count <= room - start)
    build.require(inside, "out-of-bounds", message, (count.value, start.value, room.value))
    first = start + tensor.view.offset
    require_inside(
        build, dataclasses.replace(tensor.view, offset=first.value), (count.value,), (ONE,), "a range"
    )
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
    **{f.__name__: f for f in (getval, setval, init_output)},
}
