"""Runs a `Retried` segment: whole on the fast path, and then exactly for each chunk that was flagged.

A few NaNs or tiny floats in the input then cost about one more fast run, however slow the exact path is.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops.evaluate import Evaluator
from npujax.ops.numerics import Path
from npujax.simt.dense import moves, nodes, scans
from npujax.simt.dense.carrying import Execute
from npujax.simt.dense.frame import Frame, any_among
from npujax.simt.dense.indices import Axis


def retried(frame: Frame, node: nodes.Retried, execute: Execute) -> None:
    """Run the node. The rest after the last whole chunk is always run again."""
    fast = _on_fast_path(frame)
    execute(fast, node.body)
    chunks, *tail = node.in_chunks
    assert isinstance(chunks, nodes.Steps)
    count = chunks.axis.size
    is_flagged = _flagged(fast, node)[: count * node.width].reshape(count, node.width).any(1)
    frame.old_memory = frame.memory
    frame.memory = dict(fast.memory)
    scans.some_steps(frame, chunks, is_flagged, execute)
    execute(frame, tuple(tail))


def _on_fast_path(frame: Frame) -> Frame:
    run = dataclasses.replace(frame.run, numerics=frame.run.numerics.on(Path.FAST))
    math = Evaluator(run.numerics)
    arrays = {array: math.from_memory(value.array, value.dtype) for array, value in frame.arrays.items()}
    return dataclasses.replace(frame.nested(), run=run, math=math, arrays=arrays, unchecked=set())


def _flagged(fast: Frame, node: nodes.Retried) -> jax.Array:
    """Return for each index of the axis whether a flag or a stored NaN may belong to it."""
    for write in node.body:
        if isinstance(write, nodes.Write) and write.buffer in fast.unchecked:
            moves.flag_stored_nans(fast, write)
    found = [_along(node.axis, each.array, each.axes) for each in fast.lane_flags if node.axis in each.axes]
    fast.lane_flags = [each for each in fast.lane_flags if node.axis not in each.axes]
    return jnp.broadcast_to(any_among([fast.needs_exact_or_fault(), *found]), node.axis.size)


def _along(axis: Axis, flags: jax.Array, axes: tuple[Axis, ...]) -> jax.Array:
    return flags.any(tuple(np.flatnonzero([each != axis for each in axes])))
