"""The tile operations that rearrange elements: copies, padding, gathers, histograms and sorts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import F8E4M3FN, F8E5M2, I16, I32, I64, U8, U16, U32, DType
from npujax.pypto import scalars, tiles
from npujax.pypto.objects import ONE, ZERO, integers, member
from npujax.pypto.operation import ALL, FLOATS, NARROW, TO_32_BITS, Operation, bounded, common_bound
from npujax.pypto.terms import Term, dot, values
from npujax.pypto.types import FillPadMode

RUN = 32  # elements that `sort32` sorts together
RECORD_BYTES = 8
MOST_RECORDS = 4095

_FP8 = (F8E4M3FN, F8E5M2)
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}  # first, step


def _move(call: Operation, dst: Any, src: Any, offset: Any = None) -> None:
    target = call.tile(dst)
    source = call.tile(src, target.view.dtype)
    call.require_one_layout(target, source)
    if offset is None:
        source = call.covering(source, *target.valid)
    elif all(a >= b for a, b in zip(source.view.shape, target.view.shape, strict=True)):
        source = _window(call, source, src.sizes, offset, target.valid)
    else:
        target = _window(call, target, dst.sizes, offset, source.valid)
    shape = common_bound(target, source)
    call.emit("copy", [bounded(target, shape)], [bounded(source, shape)], in_place=True)


def _window(
    call: Operation,
    region: ir.Region,
    room: tuple[ir.Value, ...],
    offset: Any,
    sizes: tuple[ir.Value, ir.Value],
) -> ir.Region:
    build, starts = call.build, integers(call.build, offset, 2, "offset")
    fits = [
        condition
        for start, size, full in zip(starts, sizes, room, strict=True)
        for condition in values(Term(build, start) >= 0, Term(build, full) - size >= start)
    ]
    message = f"the window at {region.name}[{{}}, {{}}] of {{}} x {{}} elements leaves its shape [{{}}, {{}}]"
    build.require(fits, "out-of-bounds", message, starts + sizes + room, index_rank=2)
    first = dot(build, starts, region.view.strides) + region.view.offset
    return ir.Region(dataclasses.replace(region.view, offset=first.value), sizes, region.name, None)


def _fillpad(call: Operation, out: Any, src: Any, *, mode: Any = FillPadMode.NORMAL) -> None:
    build, target = call.build, call.tile(out, *TO_32_BITS, *_FP8)
    expands = member(build, mode, FillPadMode, "mode") is FillPadMode.EXPAND
    source = call.tile(src, target.view.dtype) if expands else call.like(src, target)
    padding = tiles.padding(out)
    if padding is None:
        raise build.refuse(
            "type", f"pl.fillpad needs pad=pl.TilePad.zero, max or min in the type of {out.name}"
        )
    call.holding(target, *src.sizes)
    if mode is FillPadMode.INPLACE:
        starts = [tiles.first_byte(build, region.view) for region in (target, source)]
        message = "FillPadMode.INPLACE needs one address, not bytes {} and {}"
        build.require(values(starts[0].equals(starts[1])), "operand-overlap", message, tuple(values(*starts)))
    rows = Term(build, target.valid[0]).at_least(source.valid[0])
    filled = dataclasses.replace(target, valid=(rows.value, out.sizes[1]))
    operands = (bounded(source, target.view.shape), padding)
    call.emit("pad", [filled], operands, in_place=mode is FillPadMode.INPLACE, over=[target])


def _transpose(call: Operation, out: Any, src: Any) -> None:
    target = call.tile(out, *TO_32_BITS)
    source = call.tile(src, target.view.dtype)
    if target.whole and source.whole and target.whole != source.whole[::-1]:
        message = (
            f"the transpose of {src.name} has the shape {list(source.whole[::-1])}, not {list(target.whole)}"
        )
        raise call.build.refuse("shape", message)
    source = bounded(call.covering(source, *target.valid[::-1]), target.view.shape[::-1])
    call.emit("transpose", [target], [source])


def _flat(call: Operation, given: Any, dtype: DType) -> ir.Region:
    """All of a tile that is indexed by offsets."""
    region = call.tile(given, dtype)
    if region.whole is None:
        raise call.build.refuse("unsupported", f"pl.{call.name} cannot index a sub-view; pass the whole tile")
    return call.holding(region, *region.whole)


def _outside(what: str, indices: ir.Region, tile: ir.Region) -> tuple[str, str]:
    count = math.prod(tile.view.shape)
    return (
        "out-of-bounds",
        f"the {what} {{}} in {indices.name}[{{}}, {{}}] leaves the {count} elements of {tile.name}",
    )


def _gather(call: Operation, out: Any, src: Any, indices: Any, *others: Any, **options: Any) -> None:
    if "cmp_mode" in options:
        _gather_matches(call, out, src, indices, *others, **options)
        return
    if len(others) + len(options) > 1 or options.keys() - {"tmp"}:
        raise call.build.refuse(
            "type", "pl.gather takes (out, src, idx, tmp), or a cmp_mode with k and count"
        )
    target = call.tile(out, *ALL, *_FP8)
    source = _flat(call, src, target.view.dtype)
    places = call.tile(indices, I32, U32, *(I16, U16) * (target.view.dtype.bits < 64))
    for tmp in (*others, *options.values()):
        if tmp is not None:
            call.tile(tmp)
    places = bounded(call.covering(places, *target.valid), target.view.shape)
    call.emit("gather", [target], [source, places], 1, fault=_outside("index", places, source))


def _one_per_row(call: Operation, region: ir.Region, model: ir.Region) -> ir.Region:
    """A column with a value for each valid row of `model`; it may be laid out as a row."""
    if region.view.shape[0] == 1:
        view = dataclasses.replace(
            region.view, shape=region.view.shape[::-1], strides=(1, region.view.shape[1])
        )
        region = ir.Region(view, region.valid[::-1], region.name, view.shape if region.whole else None)
    return bounded(call.holding(region, model.valid[0], 1), (model.view.shape[0], 1))


def _gather_matches(call: Operation, out: Any, src: Any, keys: Any, *others: Any, **options: Any) -> None:
    if len(others) != 2 or options.keys() - {"cmp_mode", "offset"}:
        raise call.build.refuse("type", "write pl.gather(out, src, k, count, tmp, cmp_mode=, offset=)")
    source, target = call.tile(src, *NARROW, *FLOATS), call.tile(out, I32, U32)
    mode = call.choice(options["cmp_mode"], "cmp_mode", (0,) if source.view.dtype == U16 else (0, 4))
    counts = _one_per_row(call, call.tile(others[0], I32, U32), source)
    call.tile(others[1])
    call.holding(target, source.valid[0], 1)
    found = dataclasses.replace(target, valid=(source.valid[0], target.valid[1]))
    offset = call.scalar(scalars.integer(call.build, options.get("offset", ZERO), "offset"), I64)
    operands = [source, _one_per_row(call, call.tile(keys, U16, U32), source), offset]
    fault = (
        "out-of-bounds",
        f"{{}} elements of row {{}} match, more than the valid columns of {target.name}",
    )
    outs = [bounded(found, (source.view.shape[0], target.view.shape[1])), counts]
    call.emit("matches", outs, operands, mode, fault=fault, over=[source, target])


def _gatherb(call: Operation, out: Any, src: Any, offsets: Any) -> None:
    target = call.tile(out, *TO_32_BITS, *_FP8)
    source, each = _flat(call, src, target.view.dtype), 32 // target.view.dtype.itemsize
    places = call.covering(
        call.tile(offsets, I32, U32), target.valid[0], (Term(call.build, target.valid[1]) + each - 1) // each
    )
    places = bounded(places, (target.view.shape[0], -(-target.view.shape[1] // each)))
    code, message = _outside("32-byte block at byte", places, source)
    call.emit("gather", [target], [source, places], each, fault=(code, f"{message}, or splits one"))


def _scatter(call: Operation, out: Any, src: Any, indices: Any) -> None:
    source = call.tile(src, *ALL, *_FP8)
    target = _flat(call, out, source.view.dtype)
    places = call.tile(indices, *((I32, U32) if source.view.dtype.bits >= 32 else (I16, U16)))
    places = bounded(call.covering(places, *source.valid), source.view.shape)
    fault = _outside("index", places, target)
    call.emit(
        "scatter", [target], [source, places], fault=fault, over=[source, tiles.region(call.build, out)]
    )


def _gathermask(call: Operation, out: Any, src: Any, *, pattern_mode: Any) -> None:
    source = call.tile(src, *ALL, *_FP8)
    target = call.tile(out, *(dtype for dtype in (*ALL, *_FP8) if dtype.bits == source.view.dtype.bits))
    first, step = _PATTERNS[call.choice(pattern_mode, "pattern_mode", tuple(_PATTERNS))]
    kept = _every_nth_column(call, source, first, step)
    if source.view.dtype.bits < 64:
        call.emit("pack", [_run_in(call, target, out.sizes, kept)], [kept], over=[kept, target])
        return
    rows, columns = (Term(call.build, a).at_most(b) for a, b in zip(kept.valid, target.valid, strict=True))
    valid = (rows.value, columns.value)
    kept = bounded(dataclasses.replace(kept, valid=valid), target.view.shape)
    call.emit("copy", [dataclasses.replace(target, valid=valid)], [kept])


def _every_nth_column(call: Operation, source: ir.Region, first: int, step: int) -> ir.Region:
    view = source.view
    rounding = step - 1 - first
    shape = (view.shape[0], max((view.shape[1] + rounding) // step, 1))
    strides = (view.strides[0], view.strides[1] * step)
    offset = Term(call.build, view.offset) + first * view.strides[1]
    columns = (Term(call.build, source.valid[1]) + rounding) // step
    view = ir.View(view.allocation, view.dtype, shape, strides, offset.value)
    return ir.Region(view, (source.valid[0], columns.value), source.name, None)


def _run_in(call: Operation, target: ir.Region, sizes: tuple[ir.Value, ...], kept: ir.Region) -> ir.Region:
    """One row for all of `kept`, from the start of a tile of these sizes, whatever its pitch."""
    build, view = call.build, target.view
    count = Term(build, kept.valid[0]) * kept.valid[1]
    length = Term(build, sizes[target.inner_axis])
    lines = Term(build, sizes[1 - target.inner_axis])
    # A sub-view that is narrower than its tile is unbroken only within its first row.
    is_full_width = length // view.strides[1 - target.inner_axis]
    room = length * ((lines - 1) * is_full_width + 1)
    message = f"pl.{call.name} writes {{}} elements as one run, but {target.name} has room for {{}}"
    hint = "narrow the valid shape of the source, or give the result a larger tile"
    build.require(values(count <= room), "out-of-bounds", message, (count.value, room.value), hint)
    total = math.prod(view.shape)
    run = dataclasses.replace(view, shape=(1, min(total, math.prod(kept.view.shape))), strides=(total, 1))
    return ir.Region(run, (ONE, count.value), target.name, (1, total) if target.whole else None)


def _histogram(call: Operation, dst: Any, src: Any, idx: Any, *, is_msb: Any) -> None:
    source, filters = call.tile(src, U16, U32), call.tile(idx, U8)
    rows, bound = source.valid[0], source.view.shape[0]
    target = bounded(call.holding(call.tile(dst, U32), rows, 256), (bound, 256))
    if call.choice(is_msb, "is_msb", (False, True)):
        call.emit("histogram", [target], [source], over=[source])
        return
    if source.view.dtype == U32:  # column 0 has the three upper bytes, which serve every row of src
        call.holding(filters, 3, 1)
        view = dataclasses.replace(filters.view, shape=(1, 3), strides=filters.view.strides[::-1])
        filters = ir.Region(view, (ONE, ir.Const(3, I64)), filters.name, None)
    else:
        filters = _one_per_row(call, filters, source)
    call.emit("histogram", [target], [source, filters], over=[source])


def _advise(call: Operation, condition: Term, code: str, message: str) -> None:
    """A rule of newer PyPTO releases that older kernels break."""
    if condition.value == FALSE:
        call.build.warn(code, f"newer PyPTO releases want {message}")


def _sort32(call: Operation, dst: Any, src: Any, idx: Any, tmp: Any = None) -> None:
    build, source = call.build, call.tile(src, *FLOATS)
    dtype, (rows, columns), shape = source.view.dtype, source.valid, source.view.shape
    each, numbers, target = RECORD_BYTES // dtype.itemsize, call.tile(idx, U32), call.tile(dst, dtype)
    if tmp is None:
        message = f"pl.sort32 of {{}} columns needs tmp, since that is no multiple of {RUN}"
        build.require(values((Term(build, columns) % RUN).equals(0)), "out-of-bounds", message, (columns,))
    padded = shape[1] + -shape[1] % RUN
    for tile, unit, width in ((src, RUN * dtype.itemsize, 0), (idx, 128, padded), (dst, 256, padded * each)):
        for slot in tile.slots:
            _advise(
                call,
                Term(build, slot.address % unit).equals(0),
                "misaligned",
                f"{tile.name} of pl.sort32 at a multiple of {unit} bytes",
            )
        _advise(call, Term(build, tile.view.shape[1]) >= width, "limit", f"{width} columns in {tile.name}")
    if numbers.view.shape[0] == 1:
        numbers = bounded(call.covering(numbers, 1, columns), (1, shape[1]))
    else:
        numbers = bounded(call.covering(numbers, rows, columns), shape)
    target = bounded(call.holding(target, rows, Term(build, columns) * each), (shape[0], shape[1] * each))
    scratch = [] if tmp is None else [call.tile(tmp)]
    fault = ("unsupported", "in float64 mode, a sort record cannot hold the index {} at [{}, {}]")
    call.emit("sort", [target], [source, numbers], scratch=scratch, fault=fault)


def _records(call: Operation, given: Any, *dtypes: DType, multiple: int = 0) -> ir.Region:
    """One row that holds a whole number of records, or of `multiple` elements."""
    region = call.tile(given, *dtypes)
    multiple = multiple or RECORD_BYTES // region.view.dtype.itemsize
    rows, columns = (Term(call.build, size) for size in region.valid)
    message = f"pl.{call.name} needs [1, n x {multiple}] in {region.name}, but [{{}}, {{}}] is valid"
    call.build.require(
        values(rows.equals(1), (columns % multiple).equals(0)), "out-of-bounds", message, region.valid
    )
    return bounded(region, (1, region.view.shape[1] // multiple * multiple))


def _mrgsort(call: Operation, dst: Any, src: Any, *, block_len: Any) -> None:
    build, length = call.build, scalars.constant(call.build, block_len, "block_len")
    view = tiles.tile_of(build, src).view
    each = RECORD_BYTES // view.dtype.itemsize
    if length % each or not each <= length <= min(MOST_RECORDS * each, view.shape[1] // 4):
        message = f"block_len must be 1 to {MOST_RECORDS} records of {each} elements, and fit four times"
        raise build.refuse("shape", f"{message}, but it is {length}")
    source = _records(call, src, *FLOATS, multiple=4 * length)
    message = "pl.mrgsort merges at most 255 groups of four blocks, but has {} columns"
    build.require(
        values(Term(build, source.valid[1]) <= 255 * 4 * length), "out-of-bounds", message, source.valid[1:]
    )
    target = bounded(call.holding(call.tile(dst, view.dtype), *source.valid), source.view.shape)
    call.emit("merge_blocks", [target], [source], length // each)


def _mrgsort2(
    call: Operation, src0: Any, src1: Any, dst: Any, tmp: Any, *more: Any, exhausted: Any = FALSE
) -> None:
    build, target = call.build, _records(call, dst, *FLOATS)
    dtype = target.view.dtype
    if len(more) > 2:
        raise build.refuse("type", "pl.mrgsort2 merges two to four lists")
    sources, spare = [_records(call, x, dtype) for x in (src0, src1, *more)], call.tile(tmp, dtype)
    for source in sources:
        most = MOST_RECORDS * RECORD_BYTES // dtype.itemsize
        message = f"{source.name} has {{}} columns, which is more than {MOST_RECORDS} records"
        build.require(
            values(Term(build, source.valid[1]) <= most), "out-of-bounds", message, source.valid[1:]
        )
    width = sum(source.view.shape[1] for source in sources)
    if all(source.whole for source in sources):
        _advise(call, Term(build, spare.view.shape[1]) >= width, "limit", f"{width} columns in {spare.name}")
    total = dot(build, [source.valid[1] for source in sources], [1] * len(sources))
    target = dataclasses.replace(target, valid=(target.valid[0], total.at_most(target.valid[1]).value))
    target = bounded(target, (1, min(width, target.view.shape[1])))
    stops = bool(call.choice(exhausted, "exhausted", (False, True)))
    call.emit("merge_lists", [target], sources, stops, scratch=[spare])


OPERATIONS: dict[str, Callable[..., None]] = {
    f.__name__.removeprefix("_"): f
    for f in (
        *(_move, _fillpad, _transpose, _gather, _gatherb, _scatter, _gathermask),
        *(_histogram, _sort32, _mrgsort, _mrgsort2),
    )
}
