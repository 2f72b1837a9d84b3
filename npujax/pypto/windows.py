"""Works out the window of a tensor that a load or a store covers, and checks its bounds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.pypto import layouts, scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, ZERO, TensorValue, TileValue, integers, spelled
from npujax.pypto.strided import overhang, require_not_dense
from npujax.pypto.tensors import require_inside
from npujax.pypto.terms import Term, dot, values
from npujax.targets import L0C, L1, UB

TileAxes = tuple[int | None, int]  # the tensor's axes for a tile's rows and columns; a vector has no rows


class Request(NamedTuple):
    """The operands of `pl.load`, `pl.store` and their forms that count in tiles."""

    verb: str  # "load" or "store"
    tile: TileValue
    tensor: TensorValue
    offsets: Any
    order: Any
    by_tiles: bool


class Window(NamedTuple):
    """A tile's region, and where its elements lie in a tensor."""

    region: ir.Region
    view: ir.View
    strides: tuple[ir.Value, ir.Value]
    strips: ir.Strips | None = None


def window_of(build: Builder, request: Request) -> Window:
    """Return the window of a transfer, after the checks of its layouts and its bounds."""
    tile = request.tile
    region = tiles.stored_region(build, tile)
    require_not_dense(build, request.tensor, request.tensor.pitches)
    axes = _tile_axes(build, request)
    _check_layouts(build, request, axes)
    first_check = len(build.statements)
    starts = _stored_starts(build, request, axes)
    if tile.part and tile.space is UB:
        _require_aligned(build, request.verb, tile)
    has_work = tiles.has_elements(build, region)
    if request.tensor.is_nz:
        window = _nz_window(build, request, region, starts, axes)
        build.check_only_if(has_work, first_check)
        return window
    is_restrided = _has_new_strides(build, request.tensor)
    window = _nd_window(build, request, region, starts, axes, is_restrided)
    build.check_only_if(has_work, first_check)
    _require_within_storage(build, request, window, has_work, is_restrided)
    return window


def _stored_starts(build: Builder, request: Request, axes: TileAxes) -> list[Term]:
    """Return the offsets in stored elements, if they were given in tiles or in 4-bit elements."""
    tile = request.tile
    tensor = request.tensor
    starts = starts_of(build, request)
    if request.by_tiles:
        for axis, tile_size in zip(axes, tile.sizes, strict=True):
            if axis is not None:
                starts[axis] *= tile_size
    elif tile.is_packed and tensor.is_packed and not tensor.counts_bytes:
        starts[-1] = _column_in_bytes(build, starts[-1])
    return starts


def _nd_window(
    build: Builder,
    request: Request,
    region: ir.Region,
    starts: list[Term],
    axes: TileAxes,
    is_restrided: ir.Value,
) -> Window:
    """Return the window in a tensor that is stored row by row."""
    tensor = request.tensor
    # `set_stride` spaces the window's rows and columns. Offsets go on counting in the declared strides.
    view = _view_at(build, request, dot(build, starts, tensor.strides))
    rows, columns = (ZERO if axis is None else build.copy(tensor.pitches[axis]) for axis in axes)
    # With new strides the window leaves the tensor's axes, so only its first element must lie on them.
    sizes = [build.select(is_restrided, ONE, size) for size in region.valid]
    _require_within_shape(build, request, tensor.sizes, starts, region, axes, sizes)
    return Window(region, view, (rows, columns))


def _require_within_storage(
    build: Builder, request: Request, window: Window, has_work: ir.Value, is_restrided: ir.Value
) -> None:
    """Check a window that is within the shape. With new strides or an overhang, it can leave the storage."""
    may_overhang = overhang(request.tensor.argument) > 0
    what = f"the {request.verb}" if may_overhang else f"with its new strides, the {request.verb}"
    with build.into([]) as check:
        require_inside(build, window.view, window.region.valid, window.strides, what)
    may_leave = TRUE if may_overhang else is_restrided
    build.emit(ir.If, may_leave, (ir.If(build.at, has_work, tuple(check)),))


def starts_of(build: Builder, request: Request) -> list[Term]:
    """Return the offsets as they were given, or zeros if there are none."""
    rank = len(request.tensor.sizes)
    given = (ZERO,) * rank if request.offsets is None else request.offsets
    return [Term(build, start) for start in integers(build, given, rank, "the offsets")]


def axes_of(build: Builder, request: Request, count: int) -> tuple[int, ...]:
    """Return the `count` axes that `order` names."""
    rank = len(request.tensor.sizes)
    given = integers(build, request.order, count, "order")
    axes = tuple(scalars.constant(build, axis, "order") for axis in given)
    if len(set(axes)) < count or not all(0 <= axis < rank for axis in axes):
        number = "two" if count == 2 else "three"
        raise build.refuse("shape", f"order must name {number} of the tensor's {rank} axes, not {list(axes)}")
    return axes


def _view_at(build: Builder, request: Request, distance: Term) -> ir.View:
    """Return the view of the tensor that starts so many elements in, with the type that arrives there."""
    view = request.tensor.view
    dtype = view.dtype if request.tile.space is L0C else request.tile.view.dtype
    # As a variable, since a constant outside the tensor would be refused even where nothing is valid.
    return dataclasses.replace(view, dtype=dtype, offset=build.copy((distance + view.offset).value))


def _tile_axes(build: Builder, request: Request) -> TileAxes:
    """Return the axes of the tensor along which the tile's rows and columns run."""
    rank = len(request.tensor.sizes)
    if request.order is None:
        return (rank - 2, rank - 1) if rank > 1 else (None, rank - 1)
    rows, columns = axes_of(build, request, 2)
    if rows > columns and request.verb == "store":
        raise build.refuse("shape", "the order of a store must be ascending")
    return rows, columns


def _check_layouts(build: Builder, request: Request, axes: TileAxes) -> None:
    """Refuse a transfer that no instruction makes between these layouts."""
    verb = request.verb
    tile = request.tile
    tensor = request.tensor
    rows, columns = axes
    transposes = rows is not None and rows > columns
    if transposes and tile.layout is layouts.ND:
        message = f"a load with the descending order {[rows, columns]} needs a DN tile, but {tile.name} is ND"
        hint = "give its type layout=pl.DN, or load it as it lies and call pl.transpose"
        raise build.refuse("shape", message, help=hint)
    if tensor.is_nz:
        same_bytes = layouts.ZN if transposes else layouts.NZ
        if tile.layout is not same_bytes:
            message = f"this {verb} needs {tile.name} as {same_bytes.name}, since {tensor.name} is NZ"
            raise build.refuse("layout", message, help=f"give its type layout=pl.{same_bytes.name}")
        return
    if tile.space is UB and layouts.is_fractal(tile.layout):
        message = (
            f"a {verb} keeps the layout in UB, but {tile.name} is {tile.layout.name} and {tensor.name} ND"
        )
        hint = "transfer an ND tile; pl.move turns an ND tile into an NZ one"
        raise build.refuse("layout", message, help=hint)
    has_dense_columns = rows is not None and tensor.strides[rows] == ONE
    if tile.space is L1 and tile.layout is layouts.ZN and not (transposes or has_dense_columns):
        message = f"the ZN tile {tile.name} is filled by a load with a descending order"
        hint = "to load the matrix as it lies, make the tile NZ: pl.move turns it for a Right tile"
        raise build.refuse("layout", message, help=hint)
    if tile.is_packed and transposes and tile.layout is not layouts.ZN:
        message = f"a transposing load of 4-bit elements needs a ZN tile, but {tile.name} is not one"
        raise build.refuse("layout", message, help="give its type layout=pl.ZN")


def _nz_window(
    build: Builder, request: Request, region: ir.Region, starts: list[Term], axes: TileAxes
) -> Window:
    """Return the window in an NZ tensor, whose matrices are padded to whole fractals."""
    verb = request.verb
    tensor = request.tensor
    rank = len(tensor.sizes)
    if set(axes) != {rank - 2, rank - 1}:
        raise build.refuse("shape", f"a {verb} runs along the last two axes of the NZ tensor {tensor.name}")
    width = layouts.BLOCK_BYTES // tensor.view.dtype.itemsize
    *batch_sizes, height, length = tensor.sizes
    pitch = Term(build, height).rounded_up(layouts.FRACTAL_LINES)
    padded_length = Term(build, length).rounded_up(width).value
    _require_within_shape(
        build, request, (*batch_sizes, pitch.value, padded_length), starts, region, axes, region.valid
    )
    *batch_starts, row, column = starts
    strip_axis = axes.index(rank - 1)  # 0 if the load transposes
    rows = Term(build, region.valid[1 - strip_axis])
    columns = Term(build, region.valid[strip_axis])
    _require_whole_fractals(build, request, column, rows, columns, pitch)

    matrix = Term(build, 0)  # its number in the batch
    for start, size in zip(batch_starts, batch_sizes, strict=True):
        matrix = matrix * size + start
    view = _view_at(build, request, (matrix * padded_length + column) * pitch + row * width)
    strip_count = (columns // width).value
    strip_length = (rows * width).value
    strides = ((pitch * width).value, ONE)
    require_inside(build, view, (strip_count, strip_length), strides, f"padded to fractals, the {verb}")
    step = Term(build, width).value
    within_a_strip = (step, ONE) if strip_axis else (ONE, step)
    return Window(region, view, within_a_strip, ir.Strips(strip_axis, width, pitch.value))


def _require_whole_fractals(
    build: Builder, request: Request, column: Term, rows: Term, columns: Term, pitch: Term
) -> None:
    """Check a transfer of so many rows and columns of an NZ tensor, from `column` on."""
    tensor = request.tensor
    width = layouts.BLOCK_BYTES // tensor.view.dtype.itemsize
    remainders = (rows % layouts.FRACTAL_LINES, columns % width, column % width)
    window = f"the {request.verb} of {{}} x {{}} elements from column {{}} of the NZ tensor {tensor.name}"
    message = f"{window} is not made of whole fractals of {layouts.FRACTAL_LINES} x {width}"
    hint = "round the valid shape up: the tensor is padded to whole fractals"
    is_whole = [remainder.equals(0).value for remainder in remainders]
    build.require(is_whole, "misaligned", message, (rows.value, columns.value, column.value), hint)
    if request.tile.space is L0C:
        message = f"a store from Acc of {{}} columns must cover all {{}} rows of {tensor.name}, not {{}}"
        hint = f"store {width} columns at a time, or use an ND tensor"
        is_one_run = (columns <= width) | rows.equals(pitch)
        build.require([is_one_run.value], "layout", message, (columns.value, pitch.value, rows.value), hint)


def _require_aligned(build: Builder, verb: str, tile: TileValue) -> None:
    first = tiles.first_byte(build, tile.view)
    message = f"the {verb} starts at byte {{}} in {tile.name}, which is no multiple of {UB.alignment}"
    build.require(values((first % UB.alignment).equals(0)), "misaligned", message, (first.value,))


def _require_within_shape(
    build: Builder,
    request: Request,
    shape: tuple[ir.Value, ...],
    starts: list[Term],
    region: ir.Region,
    axes: TileAxes,
    sizes: Sequence[ir.Value],
) -> None:
    """Require `sizes` rows and columns from `starts` to lie inside `shape` on each of its axes."""
    conditions: list[ir.Value] = []
    extents: list[ir.Value] = [ONE] * len(starts)
    for axis, size, valid in zip(axes, sizes, region.valid, strict=True):
        if axis is None:
            conditions += values(Term(build, valid) <= 1)
        else:
            extents[axis] = size
    require_extents(build, request, shape, starts, extents, region, conditions)


def require_extents(
    build: Builder,
    request: Request,
    shape: tuple[ir.Value, ...],
    starts: list[Term],
    extents: Sequence[ir.Value],
    region: ir.Region,
    others: Sequence[ir.Value] = (),
) -> None:
    """Require a box of these extents to lie inside `shape`, and any `others` to hold."""
    rank = len(starts)
    conditions = list(others)
    for start, extent, full in zip(starts, extents, shape, strict=True):
        # As a variable, so that the fault waits until the valid shape is known.
        first = Term(build, build.copy(start.value))
        conditions += values(first >= 0, first <= Term(build, full) - extent)
    text, dynamic_sizes = spelled(shape)
    where = f"{request.tensor.name}[{', '.join(['{}'] * rank)}]"
    message = f"the {request.verb} at {where} of {{}} x {{}} elements leaves its shape {text}"
    hint = "nothing is clipped: narrow the last tile with pl.set_validshape"
    shown = (*values(*starts), *region.valid, *dynamic_sizes)
    build.require(conditions, "out-of-bounds", message, shown, hint, index_rank=rank)


def _column_in_bytes(build: Builder, column: Term) -> Term:
    """Return the byte at which a column of FP4 elements starts. Two of them share a byte."""
    message = "an FP4 transfer must start at an even column, not {}"
    build.require(values((column % 2).equals(0)), "misaligned", message, (column.value,))
    return column // 2


def _has_new_strides(build: Builder, tensor: TensorValue) -> ir.Value:
    """Return whether `set_stride` has changed the strides. In a kernel without that call, this folds away."""
    is_changed = Term(build, 0).equals(1)  # false
    for pitch, stride in zip(tensor.pitches, tensor.strides, strict=True):
        is_changed |= (Term(build, pitch) < stride) | (Term(build, pitch) > stride)
    return is_changed.value
