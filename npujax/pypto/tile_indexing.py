"""The tile operations in which data choose the places: gathers, scatters and histograms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I16, I32, I64, U8, U16, U32, DType
from npujax.ops.sizes import ceil_div
from npujax.pypto import scalars, tiles
from npujax.pypto.objects import ONE, ZERO
from npujax.pypto.operation import ALL, FLOATS, FP8, NARROW, TO_32_BITS, Operation, bounded
from npujax.pypto.terms import Term
from npujax.targets import UB_ALIGNMENT

_BUCKETS = 256  # of a histogram


def _whole_tile(call: Operation, given: Any, dtype: DType) -> ir.Region:
    """Return all of a tile that is indexed by flat offsets."""
    region = call.tile(given, dtype)
    if region.whole is None:
        raise call.build.refuse("unsupported", f"pl.{call.name} cannot index a sub-view; pass the whole tile")
    return call.physical_part(region, *region.whole)


def _leaves(what: str, indices: ir.Region, tile: ir.Region) -> str:
    """Return the message for an index that lies outside a tile."""
    count = math.prod(tile.view.shape)
    return f"the {what} {{2}} in {indices.name}[{{0}}, {{1}}] leaves the {count} elements of {tile.name}"


def _read_offsets(call: Operation, indices: ir.Region, tile: ir.Region) -> ir.Value:
    """Return the indices as i64, and require that each valid one lies inside the tile."""
    build = call.build
    offsets = build.cast(call.read(indices), I64)
    is_inside = build.apply("and", *build.within(offsets, 0, math.prod(tile.view.shape) - 1))
    call.require_each(indices, is_inside, "out-of-bounds", _leaves("index", indices, tile), offsets)
    return offsets


def _write_gathered(call: Operation, target: ir.Region, source: ir.Region, offsets: ir.Value) -> None:
    with call.build.where(call.build.inside(target)):
        gathered = call.read_at(source, offsets)
    call.write(target, gathered)


def _gather(call: Operation, out: Any, src: Any, indices: Any, *others: Any, **options: Any) -> None:
    """Handle both forms of `pl.gather`. The one that compares takes a fifth tile."""
    settings = {name: options.pop(name) for name in ("cmp_mode", "offset") if name in options}
    if "cmp_mode" in settings and len(others) + len(options) > 1:
        _gather_matches(call, out, src, indices, *others, **options, **settings)
        return
    has_settings = any(scalars.constant(call.build, value, name) for name, value in settings.items())
    if has_settings or len(others) + len(options) > 1 or options.keys() - {"tmp"}:
        message = "pl.gather takes (out, src, idx, tmp), or (out, src, k, count, tmp) with a cmp_mode"
        raise call.build.refuse("type", message, help="only the second form takes an offset")
    target = call.tile(out, *ALL, *FP8)
    source = _whole_tile(call, src, target.view.dtype)
    index_types = (I32, U32) if target.view.dtype.bits == 64 else (I32, U32, I16, U16)
    places = call.tile(indices, *index_types)
    for tmp in (*others, *options.values()):
        if tmp is not None:
            call.tile(tmp)
    places = bounded(call.valid_part(places, *target.valid), target.view.shape)
    with call.instruction():
        _write_gathered(call, target, source, _read_offsets(call, places, source))


def _gatherb(call: Operation, out: Any, src: Any, offsets: Any) -> None:
    """Each offset counts bytes, and fetches a 32-byte block."""
    build = call.build
    target = call.tile(out, *TO_32_BITS, *FP8)
    source = _whole_tile(call, src, target.view.dtype)
    itemsize = target.view.dtype.itemsize
    block = UB_ALIGNMENT // itemsize
    rows, columns = target.view.shape
    places = call.tile(offsets, I32, U32)
    places = call.valid_part(places, target.valid[0], (Term(build, target.valid[1]) + block - 1) // block)
    places = bounded(places, (rows, ceil_div(columns, block)))
    last_start = (math.prod(source.view.shape) - block) * itemsize
    message = f"{_leaves('32-byte block at byte', places, source)}, or splits one"
    with call.instruction():
        start_bytes = build.cast(call.read(places), I64)
        is_aligned = build.test("eq", build.apply("mod", start_bytes, itemsize), 0)
        is_inside = build.apply(
            "and", build.test("ge", start_bytes, 0), build.test("le", start_bytes, last_start)
        )
        call.require_each(
            places, build.apply("and", is_aligned, is_inside), "out-of-bounds", message, start_bytes
        )
        starts = build.apply("floordiv", start_bytes, itemsize)
        starts = build.call(
            "repeat_columns", [starts], ir.Var(I64, (rows, columns)), count=block, width=columns
        )
        within_block = build.apply("mod", build.iota(I64, (rows, columns), axis=1), block)
        _write_gathered(call, target, source, build.apply("add", starts, within_block))


def _scatter(call: Operation, out: Any, src: Any, indices: Any) -> None:
    """It clears the whole result first."""
    source = call.tile(src, *ALL, *FP8)
    target = _whole_tile(call, out, source.view.dtype)
    index_types = (I32, U32) if source.view.dtype.bits >= 32 else (I16, U16)
    places = bounded(call.valid_part(call.tile(indices, *index_types), *source.valid), source.view.shape)
    rows, columns = target.view.shape
    order = "C" if target.inner_axis == 1 else "F"
    with call.instruction(over=[source, tiles.region(call.build, out)]):
        inputs = [call.read(source), _read_offsets(call, places, target), call.build.inside(source)]
        call.write_call(target, "scatter", *inputs, rows=rows, columns=columns, order=order)


def _one_per_row(call: Operation, region: ir.Region, model: ir.Region) -> ir.Region:
    """Return a column with a value for each valid row of `model`. The tile may be laid out as a row."""
    if region.view.shape[0] == 1:
        length = region.view.shape[1]
        view = dataclasses.replace(region.view, shape=(length, 1), strides=(1, length))
        region = ir.Region(view, region.valid[::-1], region.name, view.shape if region.whole else None)
    return bounded(call.physical_part(region, model.valid[0], 1), (model.view.shape[0], 1))


def _gather_matches(call: Operation, out: Any, src: Any, keys: Any, *others: Any, **options: Any) -> None:
    """Each row gets the positions of its elements that match its key, and `count` gets their bytes."""
    build = call.build
    if len(others) != 2 or options.keys() - {"cmp_mode", "offset"}:
        raise build.refuse("type", "write pl.gather(out, src, k, count, tmp, cmp_mode=, offset=)")
    count, tmp = others
    source = call.tile(src, *NARROW, *FLOATS)
    target = call.tile(out, I32, U32)
    mode = call.choice(options["cmp_mode"], "cmp_mode", (0,) if source.view.dtype == U16 else (0, 4))
    counts = _one_per_row(call, call.tile(count, I32, U32), source)
    call.tile(tmp)
    call.physical_part(target, source.valid[0], 1)
    offset = call.scalar(scalars.integer(build, options.get("offset", ZERO), "offset"), I64)
    key_column = _one_per_row(call, call.tile(keys, U16, U32), source)
    shape = (source.view.shape[0], target.view.shape[1])
    found = bounded(dataclasses.replace(target, valid=(source.valid[0], target.valid[1])), shape)
    message = f"{{2}} elements of row {{0}} match, more than the valid columns of {target.name}"
    with call.instruction(over=[source, target]):
        inputs = [call.read_padded(source), call.read(key_column), build.inside(source), source.valid[1]]
        positions = ir.Var(I64, shape)
        totals = ir.Var(I32, counts.view.shape)
        build.call("find_matches", inputs, positions, totals, greater=mode == 4, width=shape[1])
        have_space = build.test("le", totals, build.convert(target.valid[1], I32))
        call.require_each(counts, have_space, "out-of-bounds", message, totals)
        numbers = build.cast(build.apply("add", positions, offset), target.view.dtype)
        with build.where(build.test("lt", build.iota(I32, shape, axis=1), totals)):
            call.write(found, numbers)
        total_bytes = build.apply("mul", totals, target.view.dtype.itemsize)
        call.write(counts, build.cast(total_bytes, counts.view.dtype))


def _histogram(call: Operation, dst: Any, src: Any, idx: Any, *, is_msb: Any) -> None:
    """Unless it counts the top bytes, `idx` has the upper bytes of the values to count."""
    source = call.tile(src, U16, U32)
    filters = call.tile(idx, U8)
    target = call.physical_part(call.tile(dst, U32), source.valid[0], _BUCKETS)
    target = bounded(target, (source.view.shape[0], _BUCKETS))
    counts_top_bytes = call.choice(is_msb, "is_msb", (False, True))
    prefix = None if counts_top_bytes else _upper_bytes(call, filters, source)
    with call.instruction(over=[source]):
        inputs = [call.read(source), call.build.inside(source)]
        if prefix:
            inputs.append(call.read(prefix))
        call.write_call(target, "histogram", *inputs)


def _upper_bytes(call: Operation, filters: ir.Region, source: ir.Region) -> ir.Region:
    """Return one byte for each row of u16 values, or three bytes that serve all rows of u32 values."""
    if source.view.dtype == U16:
        return _one_per_row(call, filters, source)
    call.physical_part(filters, 3, 1)
    first_column = dataclasses.replace(filters.view, shape=(1, 3), strides=filters.view.strides[::-1])
    return ir.Region(first_column, (ONE, ir.Const(3, I64)), filters.name, None)


OPERATIONS: dict[str, Callable[..., None]] = {
    "gather": _gather,
    "gatherb": _gatherb,
    "scatter": _scatter,
    "histogram": _histogram,
}
