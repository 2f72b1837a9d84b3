"""Runs `Steps`, the loops with a static number of steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.simt.common.memory import any_of
from npujax.simt.dense import nodes
from npujax.simt.dense.carrying import Execute, LoopState, enter, leave, next_state, start
from npujax.simt.dense.frame import Frame
from npujax.simt.dense.streaming import Streams, streamed

# A gradient keeps the temporaries of a loop with up to this many lanes over all its steps. For a larger loop,
# it may compute them again.
KEPT_LANES = 2**22
# It also keeps them if the lanes are at most this many times the cells that the loop reads.
KEPT_PASSES = 4


def steps(frame: Frame, whole_loop: nodes.Steps, execute: Execute) -> None:
    # In a gradient, an access within the loop would cost a pass over its whole tensor at each step.
    streams = (
        streamed(whole_loop, lambda buffer: frame.memory[buffer].size)
        if frame.is_tangent
        else Streams(whole_loop, {}, [])
    )
    loop = streams.loop
    execute(frame, tuple(streams.reads.values()))

    def step(state: LoopState, loaded: list[Encoded]) -> tuple[LoopState, list[Encoded]]:
        inner = enter(frame, loop, state)
        inner.indices = frame.indices | {loop.axis: state.done}
        inner.arrays |= zip(streams.reads, loaded, strict=True)
        execute(inner, loop.body)
        return next_state(inner, loop, state), [inner.arrays[value] for value, _ in streams.writes]

    def is_unfinished(state: LoopState) -> jax.Array:
        return anywhere(any_of(state.is_going.ravel()) & (state.done < loop.axis.size))

    state = start(frame, loop, jnp.int32(0))
    loaded = [frame.arrays[read.result] for read in streams.reads.values()]
    stored: list[Encoded] = []
    if loop.going and not frame.is_tangent:
        state = lax.while_loop(is_unfinished, lambda state: step(state, [])[0], state)
    elif frame.is_tangent and _is_worth_recomputing(frame, whole_loop):
        state, stored = _scan_in_stretches(step, state, loaded, loop.axis.size)
    else:
        state, stored = lax.scan(step, state, loaded, loop.axis.size)
    leave(frame, loop, state)
    for (_, write), rows in zip(streams.writes, stored, strict=True):
        frame.define(write.value, rows)
        execute(frame, (write,))


def some_steps(frame: Frame, loop: nodes.Steps, is_wanted: jax.Array, execute: Execute) -> None:
    """Run only the wanted steps of a loop that carries nothing. It must do no harm to run others too."""
    size = loop.axis.size
    numbers = lax.iota(np.int32, size)

    def next_wanted(first: ArrayLike) -> jax.Array:
        return jnp.where(is_wanted & (numbers >= first), numbers, size).min()

    def step(state: LoopState) -> LoopState:
        inner = enter(frame, loop, state)
        inner.indices = frame.indices | {loop.axis: jnp.minimum(state.done, size - 1)}
        execute(inner, loop.body)
        return next_state(inner, loop, state)._replace(done=next_wanted(state.done + 1))

    state = lax.while_loop(
        lambda state: anywhere(state.done < size), step, start(frame, loop, next_wanted(0))
    )
    leave(frame, loop, state)


def _scan_in_stretches(
    step: Callable[..., Any], state: LoopState, rows: Any, length: int
) -> tuple[LoopState, Any]:
    """Do as `lax.scan` does, in stretches of steps that the backward pass computes again as a whole."""
    side = math.isqrt(length)
    stretches, rest = divmod(length, side)
    stretch = jax.checkpoint(lambda state, own: lax.scan(step, state, own, side), prevent_cse=False)
    whole = jax.tree.map(lambda x: x[: length - rest].reshape(stretches, side, *x.shape[1:]), rows)
    state, first = lax.scan(stretch, state, whole, stretches)
    state, last = lax.scan(step, state, jax.tree.map(lambda x: x[length - rest :], rows), rest)
    return state, jax.tree.map(lambda x, y: jnp.concatenate([x.reshape(-1, *y.shape[1:]), y]), first, last)


def _is_worth_recomputing(frame: Frame, loop: nodes.Steps) -> bool:
    """Whether a gradient should keep the written tensors once for each stretch, and not every temporary.

    Each stretch also makes a cotangent for all that is read, which is slow for a large tensor.
    """
    read = {node.buffer for node in nodes.walk(loop.body) if isinstance(node, nodes.Read)}
    cells_read = sum(frame.memory[buffer].size for buffer in read)
    cells_written = sum(frame.memory[buffer].size for buffer in nodes.written(loop.body))
    stretches = math.isqrt(loop.axis.size)
    return nodes.work((loop,)) > max(KEPT_LANES, KEPT_PASSES * cells_read, stretches * cells_written)
