"""The tile operations that sort and merge. `ops.sorts` describes the records that they work on."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BOOL, U32, DType
from npujax.ops.sizes import round_up
from npujax.pypto import scalars, tiles
from npujax.pypto.objects import TileValue
from npujax.pypto.operation import FLOATS, Operation, array_for, bounded
from npujax.pypto.terms import Term, values

RUN = 32  # elements that `sort32` sorts together
RECORD_BYTES = 8
MOST_RECORDS = 4095  # in one list
MOST_GROUPS = 255  # of four blocks, in one `mrgsort`


def _record_length(dtype: DType) -> int:
    return RECORD_BYTES // dtype.itemsize


def _advise(call: Operation, holds: bool, code: str, message: str) -> None:
    """Warn of a rule of newer PyPTO releases that older kernels break."""
    if not holds:
        call.build.warn(code, f"newer PyPTO releases want {message}")


def _advise_layout(call: Operation, tile: TileValue, alignment: int, width: int) -> None:
    for slot in tile.slots:
        is_aligned = (Term(call.build, slot.address) % alignment).equals(0)
        wanted = f"{tile.name} of pl.sort32 at a multiple of {alignment} bytes"
        _advise(call, is_aligned.value != FALSE, "misaligned", wanted)
    _advise(call, tile.view.shape[1] >= width, "limit", f"{width} columns in {tile.name}")


def _sort32(call: Operation, dst: Any, src: Any, idx: Any, tmp: Any = None) -> None:
    build = call.build
    source = call.tile(src, *FLOATS)
    dtype = source.view.dtype
    numbers = call.tile(idx, U32)
    target = call.tile(dst, dtype)
    rows, columns = source.valid
    height, width = source.view.shape
    record = _record_length(dtype)
    if tmp is None:
        message = f"pl.sort32 of {{}} columns needs tmp, since that is no multiple of {RUN}"
        build.require(values((Term(build, columns) % RUN).equals(0)), "out-of-bounds", message, (columns,))
    _advise_layout(call, src, alignment=RUN * dtype.itemsize, width=0)
    _advise_layout(call, idx, alignment=128, width=round_up(width, RUN))
    _advise_layout(call, dst, alignment=256, width=round_up(width, RUN) * record)
    if numbers.view.shape[0] == 1:
        numbers = bounded(call.valid_part(numbers, 1, columns), (1, width))
    else:
        numbers = bounded(call.valid_part(numbers, rows, columns), (height, width))
    target = call.physical_part(target, rows, Term(build, columns) * record)
    target = bounded(target, (height, width * record))
    scratch = None if tmp is None else call.tile(tmp)
    with call.instruction():
        keys = call.read_padded(source)
        indices = call.read(numbers)
        records = array_for(target)
        holds_index = ir.Var(BOOL, source.view.shape)
        inputs = [keys, indices, build.inside(source)]
        build.call("sort_runs", inputs, records, holds_index, run=RUN, record=record)
        message = "in float64 mode, a sort record cannot hold the index {2} at [{0}, {1}]"
        call.require_each(source, holds_index, "unsupported", message, indices)
        call.write(target, records)
        if scratch:
            call.use_as_scratch(scratch)


def _list_of_records(call: Operation, given: Any, *dtypes: DType, multiple: int = 0) -> ir.Region:
    """Return one row that holds a whole number of records, or of `multiple` elements."""
    region = call.tile(given, *dtypes)
    multiple = multiple or _record_length(region.view.dtype)
    rows, columns = (Term(call.build, size) for size in region.valid)
    message = f"pl.{call.name} needs [1, n x {multiple}] in {region.name}, but [{{}}, {{}}] is valid"
    is_list = values(rows.equals(1), (columns % multiple).equals(0))
    call.build.require(is_list, "out-of-bounds", message, region.valid)
    return bounded(region, (1, region.view.shape[1] // multiple * multiple))


def _require_columns(call: Operation, region: ir.Region, most: int, message: str) -> None:
    columns = region.valid[1]
    call.build.require(values(Term(call.build, columns) <= most), "out-of-bounds", message, (columns,))


def _mrgsort(call: Operation, dst: Any, src: Any, *, block_len: Any) -> None:
    length = scalars.constant(call.build, block_len, "block_len")
    view = tiles.tile_of(call.build, src).view
    record = _record_length(view.dtype)
    if length % record or not record <= length <= min(MOST_RECORDS * record, view.shape[1] // 4):
        message = f"block_len must be 1 to {MOST_RECORDS} records of {record} elements, and fit four times"
        raise call.build.refuse("shape", f"{message}, but it is {length}")
    source = _list_of_records(call, src, *FLOATS, multiple=4 * length)
    message = f"pl.mrgsort merges at most {MOST_GROUPS} groups of four blocks, but has {{}} columns"
    _require_columns(call, source, MOST_GROUPS * 4 * length, message)
    target = bounded(call.physical_part(call.tile(dst, view.dtype), *source.valid), source.view.shape)
    with call.instruction():
        call.write_call(
            target, "merge_blocks", call.read_padded(source), length=length // record, record=record
        )


def _mrgsort2(
    call: Operation, src0: Any, src1: Any, dst: Any, tmp: Any, *more: Any, exhausted: Any = FALSE
) -> None:
    build = call.build
    target = _list_of_records(call, dst, *FLOATS)
    dtype = target.view.dtype
    record = _record_length(dtype)
    if len(more) > 2:
        raise build.refuse("type", "pl.mrgsort2 merges two to four lists")
    sources = [_list_of_records(call, given, dtype) for given in (src0, src1, *more)]
    scratch = call.tile(tmp, dtype)
    for source in sources:
        message = f"{source.name} has {{}} columns, which is more than {MOST_RECORDS} records"
        _require_columns(call, source, MOST_RECORDS * record, message)
    total = functools.reduce(operator.add, (Term(build, source.valid[1]) for source in sources))
    width = sum(source.view.shape[1] for source in sources)
    if all(source.whole for source in sources):
        _advise(call, scratch.view.shape[1] >= width, "limit", f"{width} columns in {scratch.name}")
    width = min(width, target.view.shape[1])
    valid = (target.valid[0], total.at_most(target.valid[1]).value)
    target = bounded(dataclasses.replace(target, valid=valid), (1, width))
    stops = bool(call.choice(exhausted, "exhausted", (False, True)))
    with call.instruction():
        inputs: list[ir.Value] = []
        for source in sources:
            inputs += [call.read_padded(source), source.valid[1]]
        merged = array_for(target)
        is_produced = ir.Var(BOOL, merged.shape)
        build.call("merge_lists", inputs, merged, is_produced, record=record, width=width, stops=stops)
        with build.where(is_produced):
            call.write(target, merged)
        call.use_as_scratch(scratch)


OPERATIONS: dict[str, Callable[..., None]] = {"sort32": _sort32, "mrgsort": _mrgsort, "mrgsort2": _mrgsort2}
