"""The geometry of trace records: from a box of rows and columns to ranges, and from a byte to an index."""

from __future__ import annotations

import numpy as np

from npujax.kernel import ir
from npujax.memory.arrays import Array, ragged_indices


def locate(view: ir.View, strips: ir.Strips | None, byte: int) -> tuple[str, tuple[int, ...]]:
    """Return the name of the tensor or tile at a byte, and the index of the element there."""
    allocation = view.allocation
    itemsize = allocation.dtype.itemsize
    if not allocation.is_on_chip:
        return allocation.name, tuple(map(int, np.unravel_index(byte // itemsize, allocation.shape)))
    slots = allocation.addresses
    start = max((address for address in slots if address <= byte), default=min(slots))
    element = (byte - start) // itemsize
    rows, columns = allocation.shape
    if strips:
        strip, within = divmod(element, allocation.shape[1 - strips.axis] * strips.width)
        line, place = divmod(within, strips.width)
        across = strip * strips.width + place
        row, column = (line, across) if strips.axis else (across, line)
    elif len(view.strides) > 1 and view.strides[0] == 1 and rows > 1:  # stored by columns
        column, row = divmod(element, rows)
    else:
        row, column = divmod(element, columns)
    name = f"{allocation.name}[{slots.index(start)}]" if len(slots) > 1 else allocation.name
    return name, (row, column)


def strip_boxes(strips: ir.Strips, numbers: Array) -> Array:
    """Return two plain boxes for each fractal one: its whole strips, and then the part of a last strip."""
    start, rows, columns, _, _, pitch = numbers
    width = strips.width
    lines, across = (rows, columns) if strips.axis else (columns, rows)
    count, rest = np.divmod(across, width)
    ones = np.ones_like(start)
    whole = [start, count, lines * width, pitch * width, ones]
    last = [start + count * pitch * width, lines, rest, ones * width, ones]
    return np.stack([whole, last], axis=-1).reshape(len(whole), -1)


def ranges(
    start: Array, rows: Array, columns: Array, row_stride: Array, column_stride: Array
) -> tuple[Array, Array, Array]:
    """Cut boxes into contiguous ranges of elements. Each argument has an entry for each box.

    Return for each range the number of its box, its first element and its length.
    """
    # Transpose the boxes whose columns are contiguous, and whose rows are not.
    is_transposed = (column_stride != 1) & ((row_stride == 1) | (columns == 1))
    rows, columns, row_stride, column_stride = np.where(
        is_transposed, [columns, rows, column_stride, row_stride], [rows, columns, row_stride, column_stride]
    )
    has_contiguous_rows = column_stride == 1
    # A box without gaps becomes one long row.
    is_dense = has_contiguous_rows & (row_stride == columns)
    columns = np.where(is_dense, rows * columns, columns)
    rows = np.where(is_dense, 1, rows)
    ranges_per_row = np.where(has_contiguous_rows, np.minimum(columns, 1), columns)
    lengths = np.where(has_contiguous_rows, columns, 1)
    boxes, numbers = ragged_indices(rows * ranges_per_row)
    row, column = np.divmod(numbers, ranges_per_row[boxes])
    starts = start[boxes] + row * row_stride[boxes] + column * column_stride[boxes]
    return boxes, starts, lengths[boxes]
