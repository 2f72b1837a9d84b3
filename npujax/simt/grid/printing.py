"""The statements that print, core by core, while the kernel runs."""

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
from npujax.simt.grid import reporting, tracing
from npujax.simt.grid.addressing import access_to, address
from npujax.simt.grid.lane import Lane


def print_values(lane: Lane, statement: ir.Print) -> None:
    def show(cores: Any, *columns: Any) -> None:
        for core in cores:
            sys.stdout.write(statement.format % tuple(column[core].item() for column in columns))

    if statement.is_assertion:
        tracing.signal(lane, statement)
    _on_host(lane, show, *(lane.across(lane.get(value).array) for value in statement.values))


def dump(lane: Lane, statement: ir.Dump) -> None:
    view = statement.view
    access = access_to(lane, view, statement)
    sizes = [lane.integer(size) for size in statement.sizes]
    strides = [lane.integer(stride) for stride in statement.strides]
    if access.buffer.is_on_chip:
        tracing.box(lane, statement, view, "debug_read", sizes, strides, strips=statement.strips)
    elements = access.numerics.decode(access.elements(lane.memory[access.buffer]), view.dtype)
    pitch = lane.integer(statement.strips.pitch) if statement.strips else 0
    skipped = lane.integer(statement.skipped) if statement.skipped else 0
    windows = lane.across(jnp.stack([address(lane, view), pitch, skipped, *sizes, *strides]))
    _on_host(
        lane,
        functools.partial(_show_window, statement, lane.cores // lane.run.cores_per_block),
        elements,
        windows,
    )


def _show_window(statement: ir.Dump, blocks: Any, cores: Any, elements: Any, windows: Any) -> None:
    rank = len(statement.sizes)
    strips = statement.strips
    for core in cores:
        start, pitch, skipped, *numbers = windows.reshape(-1, 3 + 2 * rank)[core].tolist()
        sizes = numbers[:rank]
        strides = numbers[rank:]
        indices = np.indices(sizes)
        if strips:
            indices = np.delete(indices, range(skipped), 1 + strips.axis)
            # Each earlier strip has `pitch` lines, of which the strides have counted one.
            indices[1 - strips.axis] += indices[strips.axis] // strips.width * (pitch - 1)
        values = elements[start + np.tensordot(strides, indices, 1)]
        print(f"{statement.title}: {statement.view.dtype} {list(values.shape)} in block {blocks[core]}")
        print(np.array2string(values, threshold=sys.maxsize, max_line_width=110))


def _on_host(lane: Lane, show: Callable[..., None], *arrays: jax.Array) -> None:
    """Call `show` with the numbers of the active cores and the arrays, unless a fault has ended the run."""
    if lane.run.traces or lane.run.numerics.path in (Path.TANGENT, Path.INTERVAL):
        return
    dtypes = [array.dtype for array in arrays]

    def show_decoded(is_printing: Any, *raw: Any) -> None:
        given = [np.array(part).view(dtype) for part, dtype in zip(raw, dtypes, strict=True)]
        show(np.flatnonzero(is_printing), *given)
        sys.stdout.flush()

    # Numbers travel as bytes, because a callback's thread would narrow those of 64 bits.
    raw = [x if x.dtype == bool else lax.bitcast_convert_type(x, np.uint8).ravel() for x in arrays]
    reporting.flush_checks(lane)
    is_printing = lane.across(lane.active & (lane.status.site == NO_FAULT))
    jax.debug.callback(show_decoded, is_printing, *raw, ordered=True)
