"""Statements that print, block by block, while the kernel runs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.ops.faults import NO_FAULT
from npujax.ops.numerics import Path
from npujax.simt.grid import notes
from npujax.simt.grid.lanes import Lane


def _on_host(lane: Lane, show: Callable[..., None], *arrays: jax.Array) -> None:
    """The callback gets each block's flag first. Floats travel as bytes: they may be of 64 bits."""
    if lane.run.traces or lane.run.numerics.path in (Path.TANGENT, Path.INTERVAL):
        return
    dtypes = [array.dtype for array in arrays]

    def decoded(printing: Any, *raw: Any) -> None:
        given = [np.array(part).view(dtype) for part, dtype in zip(raw, dtypes, strict=True)]
        show(np.flatnonzero(printing), *given)
        sys.stdout.flush()

    raw = [
        array if array.dtype == bool else lax.bitcast_convert_type(array, np.uint8).ravel()
        for array in arrays
    ]
    lane.settle_checks()
    jax.debug.callback(decoded, lane.across(lane.active & (lane.status.site == NO_FAULT)), *raw, ordered=True)


def print_values(lane: Lane, statement: ir.Print) -> None:
    def show(blocks: Any, *columns: Any) -> None:
        for block in blocks:
            sys.stdout.write(statement.format % tuple(column[block].item() for column in columns))

    if statement.is_assertion:
        notes.signal(lane, statement)
    _on_host(lane, show, *(lane.across(lane.stored(value)) for value in statement.values))


def dump(lane: Lane, statement: ir.Dump) -> None:
    view, access = statement.view, lane.access(statement.view, statement)
    sizes, strides = ([lane.get(n) for n in numbers] for numbers in (statement.sizes, statement.strides))
    if access.buffer.per_block:
        notes.box(lane, statement, view, "peek", sizes, strides)
    cells = lane.memory[access.buffer]
    elements = access.from_cells(
        cells.reshape(-1, access.cells_per_element) if access.cells_per_element > 1 else cells
    )
    window = lane.across(jnp.stack([lane.address(view, ()), *sizes, *strides]))
    _on_host(
        lane,
        functools.partial(_show_window, statement),
        lane.run.stored.decode(elements, view.dtype),
        window,
    )


def _show_window(statement: ir.Dump, blocks: Any, elements: Any, windows: Any) -> None:
    rank = len(statement.sizes)
    for block in blocks:
        start, *numbers = windows.reshape(-1, 1 + 2 * rank)[block].tolist()
        values = elements[start + np.tensordot(numbers[rank:], np.indices(numbers[:rank]), 1)]
        print(f"{statement.title}: {statement.view.dtype} {numbers[:rank]} in block {block}")
        print(np.array2string(values, threshold=sys.maxsize, max_line_width=110))
