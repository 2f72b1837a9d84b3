"""`pl.move` and `pl.insert`, whose memories choose the transfer. Those from L1 and into it are here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from npujax import targets
from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F16, F32, I32, I64, U64, DType
from npujax.pypto import layouts, storage, tile_moves, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.cube import from_acc
from npujax.pypto.objects import ZERO, TileValue, declared_type, integers
from npujax.pypto.operation import Operation, bounded, common_bound
from npujax.pypto.terms import Term
from npujax.targets import L0C, L1, UB, CoreKind, Pipe, Space

_PIPES_FROM_L1 = {
    targets.L0A: Pipe.MTE1,
    targets.L0B: Pipe.MTE1,
    targets.BIAS: Pipe.MTE1,
    targets.SCALE_LEFT: Pipe.MTE1,
    targets.SCALE_RIGHT: Pipe.MTE1,
    targets.SCALING: Pipe.FIX,
}
# The changes of type that a move makes: a memory, the source's type, and the target's.
_CONVERSIONS: set[tuple[Space, DType, DType]] = {
    (targets.BIAS, F16, F32),
    (targets.BIAS, BF16, F32),
    (targets.SCALING, U64, I64),
    (targets.SCALING, I64, U64),
}


def move(
    build: Builder,
    dst: Any,
    src: Any,
    offset: Any = None,
    *,
    acc_to_vec_mode: Any = None,
    relu_pre_mode: Any = None,
    scale: Any = None,
    phase: Any = None,
) -> None:
    """Copy one tile to another. An offset places the smaller tile inside the larger one."""
    options = from_acc.Options(relu_pre_mode, scale, phase)
    target = tiles.tile_of(build, dst)
    source = tiles.tile_of(build, src)
    if source.space is L0C:
        inserts = offset is not None and _is_smaller(source.view.shape, target.view.shape)
        from_acc.move(build, "move", target, source, offset, acc_to_vec_mode, options, inserts=inserts)
        return
    from_acc.refuse_options(build, "pl.move", source, options)
    if source.space is UB and target.space is UB:
        tile_moves.move(Operation(build, "move"), target, source, offset)
    elif {source.space, target.space} == {UB, L1}:
        _between_ub_and_l1(build, "move", target, source, offset)
    elif source.space is L1 and target.space in _PIPES_FROM_L1:
        _from_l1(build, target, source, offset)
    else:
        raise from_acc.no_path(build, "move", target, source)


def insert(
    build: Builder,
    dst: Any,
    src: Any,
    offset: Any,
    *,
    acc_to_vec_mode: Any = None,
    relu_pre_mode: Any = None,
    scale: Any = None,
    phase: Any = None,
) -> None:
    """Copy the valid region of `src` to an offset in `dst`."""
    options = from_acc.Options(relu_pre_mode, scale, phase)
    target = tiles.tile_of(build, dst)
    source = tiles.tile_of(build, src)
    if source.space is L0C:
        from_acc.move(build, "insert", target, source, offset, acc_to_vec_mode, options, inserts=True)
        return
    from_acc.refuse_options(build, "pl.insert", source, options)
    if source.space is UB and target.space is UB:
        tile_moves.move(Operation(build, "insert"), target, source, offset, inserts=True)
    elif source.space is UB and target.space is L1:
        _between_ub_and_l1(build, "insert", target, source, offset)
    else:
        raise from_acc.no_path(build, "insert", target, source)


def _is_smaller(shape: ir.Shape, other: ir.Shape) -> bool:
    return shape != other and all(size <= limit for size, limit in zip(shape, other, strict=True))


def _from_l1(build: Builder, dst: TileValue, src: TileValue, offset: Any) -> None:
    """Copy the logical matrix, whatever the layouts."""
    tiles.require_core(build, "pl.move", CoreKind.CUBE, "from L1")
    _check_types_from_l1(build, dst, src)
    first_check = len(build.statements)
    target = tiles.region(build, dst)
    starts = (ZERO, ZERO) if offset is None else integers(build, offset, 2, "offset")
    has_work = tiles.has_elements(build, target)
    tiles.require_window(build, src.name, tiles.shape_of(build, src), starts, target.valid)
    if target.strips and dst.compact != 1 and not dst.part:
        target = dataclasses.replace(target, valid=_whole_window(build, dst, src, starts, has_work))
    source = tiles.region(build, src)
    if offset is None:
        source = tiles.in_stored_elements(build, src, dataclasses.replace(source, valid=target.valid))
    else:
        source = tiles.stored_window(build, src, source, starts, target.valid)
    build.check_only_if(has_work, first_check)

    pipe = _PIPES_FROM_L1[dst.space]
    with (
        build.auto_locked(pipe, tiles.mutex_ids(build, dst, src)),
        build.instruction("pl.move", pipe, target.valid),
    ):
        if dst.is_packed and source.inner_axis != target.inner_axis:
            elements = _read_repacked(build, source, target)
        else:
            source = bounded(source, target.view.shape)
            elements = build.read(source)
        if elements.dtype != target.view.dtype:
            with build.where(build.inside(source)):
                elements = build.cast(elements, target.view.dtype)
        build.emit(ir.WriteRegion, tiles.in_stored_elements(build, dst, target), elements)


def _whole_window(
    build: Builder, dst: TileValue, src: TileValue, starts: tuple[ir.Value, ...], has_work: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Return the sizes that a move copies without `compact=1`: all of `dst`, as far as `src` reaches."""
    sizes = []
    for full, limit, start in zip(
        tiles.shape_of(build, dst), tiles.shape_of(build, src), starts, strict=True
    ):
        size = (Term(build, limit) - start).at_most(full)
        sizes.append(build.select(has_work, size.value, ZERO))
    return sizes[0], sizes[1]


def _check_types_from_l1(build: Builder, dst: TileValue, src: TileValue) -> None:
    if dst.space is targets.BIAS and dst.view.dtype not in (F32, I32):
        raise build.refuse("type", f"the Bias tile {dst.name} must be f32 or i32, not {declared_type(dst)}")
    if (dst.space, src.view.dtype, dst.view.dtype) not in _CONVERSIONS:
        _require_one_type(build, "move", dst, src)
    if dst.layout is not src.layout and {src.layout, dst.layout} & layouts.FOR_SCALES:
        message = f"pl.move cannot turn the {src.layout.name} tile {src.name} into {dst.layout.name}"
        hint = "in L1, the scales of the left operand need layout=pl.ZZ, and those of the right one pl.NN"
        raise build.refuse("layout", message, help=hint)


def _require_one_type(build: Builder, name: str, dst: TileValue, src: TileValue) -> None:
    if declared_type(dst) != declared_type(src):
        message = f"this pl.{name} does not convert {declared_type(src)} to {declared_type(dst)}"
        raise build.refuse("type", message, help=f"give {dst.name} the type of {src.name}")


def _read_repacked(build: Builder, source: ir.Region, target: ir.Region) -> ir.Value:
    """Read 4-bit elements, and return them paired along the target's inner axis."""
    shape = list(target.view.shape)
    shape[target.inner_axis] *= 2
    shape[source.inner_axis] //= 2
    codes = storage.unpack(build, build.read(bounded(source, shape)), source.inner_axis)
    return storage.pack(build, codes, target.inner_axis)


def _between_ub_and_l1(build: Builder, name: str, dst: TileValue, src: TileValue, offset: Any) -> None:
    """Copy strips as they lie, so that a ZN target gets the transpose of an NZ source."""
    tiles.require_core(build, f"pl.{name}", CoreKind.VECTOR, f"from {src.space.name} to {dst.space.name}")
    _require_one_type(build, name, dst, src)
    _require_same_order_of_bytes(build, name, dst, src)
    first_check = len(build.statements)
    source = tiles.region(build, src)
    target = tiles.region(build, dst)
    limits = tiles.shape_of(build, dst)
    if source.inner_axis != target.inner_axis:
        target = _transposed(target)
        limits = limits[::-1]
    starts = (ZERO, ZERO) if offset is None else integers(build, offset, 2, "offset")
    extracts = name == "move" and offset is not None and _is_smaller(target.view.shape, source.view.shape)
    if extracts:
        tiles.require_window(build, src.name, tiles.shape_of(build, src), starts, target.valid)
        source = tiles.stored_window(build, src, source, starts, target.valid)
        target = tiles.in_stored_elements(build, dst, target)
    else:
        tiles.require_window(build, dst.name, limits, starts, source.valid)
        target = tiles.stored_window(build, dst, target, starts, source.valid)
        source = tiles.in_stored_elements(build, src, source)
    build.check_only_if(tiles.has_elements(build, source), first_check)
    shape = common_bound(source, target)
    pipe = Pipe.MTE3 if dst.space is L1 else Pipe.V
    with (
        build.auto_locked(pipe, tiles.mutex_ids(build, dst, src)),
        build.instruction(f"pl.{name}", pipe, source.valid),
    ):
        build.emit(ir.WriteRegion, bounded(target, shape), build.read(bounded(source, shape)))


def _require_same_order_of_bytes(build: Builder, name: str, dst: TileValue, src: TileValue) -> None:
    """Refuse a copy that would scramble the matrix. One line, or one strip, is the same in every layout."""
    if {src.layout, dst.layout} & layouts.FOR_SCALES:
        message = f"pl.{name} between UB and a ZZ or NN tile is not supported"
        raise build.refuse("unsupported", message, help="store the MX scales in a tensor, and pl.load them")
    axis = layouts.inner_axis(dst.layout)
    is_one_line = dst.view.shape[1 - axis] == 1
    is_one_strip = max(src.view.strides) == max(dst.view.strides)
    is_alike = layouts.is_fractal(src.layout) == layouts.is_fractal(dst.layout)
    if not (is_alike or is_one_line or is_one_strip):
        tiles_named = f"{src.name} is {src.layout.name} and {dst.name} is {dst.layout.name}"
        message = f"pl.{name} copies bytes as they lie, but {tiles_named}, so the matrix would be scrambled"
        hint = (
            "pl.move it to a tile with layout=pl.NZ first or, if its bytes are NZ, pl.reinterpret it as one"
        )
        raise build.refuse("layout", message, help=hint)


def _transposed(region: ir.Region) -> ir.Region:
    """Return the same bytes as a region of the transposed matrix."""
    view = dataclasses.replace(region.view, shape=region.view.shape[::-1], strides=region.view.strides[::-1])
    strips = region.strips and dataclasses.replace(region.strips, axis=1 - region.strips.axis)
    return ir.Region(view, region.valid[::-1], region.name, None, strips)


HANDLERS: dict[str, Callable[..., Any]] = {"move": move, "insert": insert}
