"""Rows of bytes that say where each byte comes from, so that moving lanes emits nothing.

A *place* is one byte of an IR value, or one element of a boolean value. None stands for a zero. Only `read`
emits statements: one move for any chain of movements, and none if they cancel. Floats stay floats unless they
are cut apart or read as another type, so derivatives and intervals pass through.

A `width` is the number of places that move together as one lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from itertools import chain

from npujax.kernel import ir
from npujax.kernel.builder import TRUE, Builder
from npujax.ops.dtypes import BOOL, I64, U8, DType

Place = tuple[ir.Value, int] | None
Row = tuple[Place, ...]

SET: Place = (TRUE, 0)  # the place of a flag that is known to be true
NOWHERE = -1  # among the sources of a move, a lane that becomes zero


def row_of(value: ir.Value) -> Row:
    """Return the places of a scalar, or of an array of one axis."""
    size = math.prod(value.shape) * value.dtype.itemsize
    if isinstance(value, ir.Const) and value.value == 0 and math.copysign(1, value.value) > 0:
        return zeros(size)
    return tuple((value, number) for number in range(size))


def zeros(size: int) -> Row:
    return (None,) * size


def set_flags(size: int) -> Row:
    return (SET,) * size


def are_all_set(flags: Row) -> bool:
    """Whether each flag is known to be true."""
    return all(flag == SET for flag in flags)


def padded(row: Row, size: int) -> Row:
    """Return the row with zeros after it, up to `size` places."""
    return row + zeros(size - len(row))


def split(row: Row, width: int) -> list[Row]:
    """Return the lanes of a row."""
    return [row[start : start + width] for start in range(0, len(row), width)]


def join(lanes: Iterable[Row]) -> Row:
    return tuple(chain.from_iterable(lanes))


def every(row: Row, width: int, step: int, start: int = 0) -> Row:
    """Return lanes `start`, `start + step` and so on."""
    return join(split(row, width)[start::step])


def spread(row: Row, width: int, step: int, start: int = 0) -> Row:
    """Return a row that has lane i at `i * step + start`, and zeros between. `every` undoes it."""
    return join(padded(zeros(start * width) + lane, step * width) for lane in split(row, width))


def repeated(row: Row, width: int, count: int) -> Row:
    """Return each lane `count` times over."""
    return join(lane * count for lane in split(row, width))


def interleaved(first: Row, second: Row, width: int) -> Row:
    """Return the lanes of two rows in turn."""
    return join(a + b for a, b in zip(split(first, width), split(second, width), strict=True))


def held_type(row: Row) -> DType | None:
    """Return the type of which the row holds whole elements and zeros, or None if there is no one such."""
    dtypes = {place[0].dtype for place in row if place}
    if len(dtypes) != 1:
        return None
    (dtype,) = dtypes
    return dtype if _has_whole_lanes(row, dtype) else None


def _has_whole_lanes(row: Row, dtype: DType) -> bool:
    return all(_is_element(lane, dtype) for lane in split(row, dtype.itemsize))


def _is_element(lane: Row, dtype: DType) -> bool:
    """Whether a lane is all zeros, or consecutive bytes of one value that are aligned for this type."""
    if lane[0] is None:
        return lane == zeros(dtype.itemsize)
    value, first = lane[0]
    is_aligned = first % dtype.itemsize == 0
    return is_aligned and lane == tuple((value, first + number) for number in range(dtype.itemsize))


def read(build: Builder, row: Row, dtype: DType) -> ir.Value:
    """Return the row as an array of `dtype` that has one axis."""
    if not any(row):
        return _leading(build, ir.Const(0, dtype), 0, len(row) // dtype.itemsize)
    held = held_type(row)
    if held is None:  # a move takes one type: that of the result if it cuts no element apart, or else bytes
        held = dtype if _has_whole_lanes(row, dtype) and _all_as_wide(row, dtype) else U8
        row = _each_relabelled(build, row, held)
    elements = [place and (place[0], place[1] // held.itemsize) for place in row[:: held.itemsize]]
    return _relabelled(build, _moved(build, tuple(elements)), dtype)


def operand(build: Builder, row: Row, dtype: DType) -> ir.Value:
    """Return what `read` does or, if all lanes are the same, one element that broadcasts to it."""
    if not any(row):
        return ir.Const(0, dtype)
    lane = row[: dtype.itemsize]
    if row != lane * (len(row) // dtype.itemsize):
        return read(build, row, dtype)
    if lane[0]:
        value, _ = lane[0]
        if not value.shape and lane == row_of(value):
            return build.bitcast(value, dtype)
    return read(build, lane, dtype)


def read_flags(build: Builder, flags: Row) -> ir.Value:
    """Return the flags as an array, or TRUE if all are known to be set."""
    return TRUE if are_all_set(flags) else read(build, flags, BOOL)


def any_in_each(build: Builder, flags: Row, count: int) -> Row:
    """Return a flag for each group of `count`, which is set if one of the group is."""
    groups = split(flags, count)
    if all(SET in group or not any(group) for group in groups):
        return tuple(SET if SET in group else None for group in groups)
    columns = (flags[number::count] for number in range(count))
    arrays = [read(build, column, BOOL) for column in columns if any(column)]
    return row_of(functools.reduce(functools.partial(build.apply, "or"), arrays))


def _all_as_wide(row: Row, dtype: DType) -> bool:
    return all(place[0].dtype.itemsize == dtype.itemsize for place in row if place)


def _each_relabelled(build: Builder, row: Row, dtype: DType) -> Row:
    """Return the same bytes as places of values of one type."""
    values = dict.fromkeys(place[0] for place in row if place)
    relabelled = {value: _relabelled(build, value, dtype) for value in values}
    return tuple(place and (relabelled[place[0]], place[1]) for place in row)


def _moved(build: Builder, elements: Row) -> ir.Value:
    """Return an array of these elements, whose places count elements and not bytes."""
    values = list(dict.fromkeys(element[0] for element in elements if element))
    first = values[0]
    size = len(elements)
    if first.shape == (size,) and elements == tuple((first, number) for number in range(size)):
        return first
    count = size - elements.count(None)
    if math.prod(first.shape) == 1 and elements == padded(((first, 0),) * count, size):
        return _leading(build, first, count, size)
    starts = {}
    total = 0
    for value in values:
        starts[value] = total
        total += math.prod(value.shape)
    sources = tuple(starts[element[0]] + element[1] if element else NOWHERE for element in elements)
    return build.call("move_lanes", values, ir.Var(first.dtype, (size,)), sources=sources)


def _leading(build: Builder, element: ir.Value, count: int, size: int) -> ir.Value:
    """Return an array that has one element in its first `count` lanes, and zero in the rest."""
    is_leading = build.define(ir.CreateMask, BOOL, (ir.Const(count, I64),), shape=(size,))
    if element == TRUE or (element.dtype == BOOL and not count):
        return is_leading
    return build.select(is_leading, element, ir.Const(0, element.dtype))


def _relabelled(build: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    """Return the bytes of a value as elements of another type."""
    if value.dtype.itemsize == dtype.itemsize:
        return build.bitcast(value, dtype)
    size = math.prod(value.shape) * value.dtype.itemsize // dtype.itemsize
    bits = build.bitcast(value, value.dtype.unsigned)
    regrouped = build.call("regroup_bytes", [bits], ir.Var(dtype.unsigned, (size,)), dtype=dtype.unsigned)
    return build.bitcast(regrouped, dtype)
