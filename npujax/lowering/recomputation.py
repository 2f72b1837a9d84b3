"""Makes an exact run cheap when few elements need it.

A large step of a parallel loop runs on the fast path first. Only the chunks that this flags are recomputed
on the exact path. They lie along an axis of the loop, so they are independent.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from npujax.autoschedule.nest import Compute, For, Tile, walk
from npujax.graph.moves import only_moves
from npujax.lowering.chunks import Chunks, chunks_of
from npujax.lowering.frame import Frame
from npujax.lowering.scope import RunStatements, Scope, Span
from npujax.ops.arrays import Encoded
from npujax.ops.batching import in_any_member
from npujax.ops.evaluate import Arrays, Evaluator
from npujax.ops.numerics import Path
from npujax.ops.xla import any_nan

_Chunk = tuple[jax.Array, Arrays]  # a chunk's start, and its slice of each input that spans the cut axis


def run_step(scope: Scope, loop: For, run_statements: RunStatements) -> None:
    """Run one step of a parallel loop, which leaves the loop's yields among the scope's tiles."""
    chunks = _chunks(scope, loop)
    if chunks is None:
        run_statements(scope, loop.body)
        return
    results, flagged = _run_fast(scope, loop, chunks, run_statements)
    results = _recompute(scope, loop, chunks, run_statements, results, flagged)
    for tile, result in zip(loop.yields, results, strict=True):
        scope.tiles[tile] = Encoded(result, tile.value.type.dtype)


def _chunks(scope: Scope, loop: For) -> Chunks | None:
    """Return the chunks of the step's longest axis, or None if the step should simply run."""
    numerics = scope.frame.numerics
    if numerics.path is not Path.EXACT or numerics.native or not numerics.has_fast_path:
        return None
    cut = max(loop.loop.cuts, key=lambda cut: scope.spans[cut].size)
    if scope.spans[cut].is_cut_out or _only_moves(loop):
        return None
    return chunks_of(loop, cut, scope.spans[cut].size, scope.shape)


def _only_moves(loop: For) -> bool:
    innermost = (statement for statement in walk(loop.body) if not isinstance(statement, For))
    return all(isinstance(statement, Compute) and only_moves(statement.node) for statement in innermost)


def _run_fast(
    scope: Scope, loop: For, chunks: Chunks, run_statements: RunStatements
) -> tuple[Arrays, jax.Array]:
    """Return the step's yields from the fast path, and for each full chunk whether to recompute it."""
    math = Evaluator(scope.frame.numerics.on(Path.FAST), find_nans=any_nan)
    frame = dataclasses.replace(scope.frame, math=math, faults=[])

    def as_operand(x: Encoded) -> Encoded:
        return math.from_memory(x.array, x.dtype)

    tiles = {tile: as_operand(x) for tile, x in scope.tiles.items()}
    factors = {tile: list(map(as_operand, pair)) for tile, pair in scope.factors.items()}
    fast = dataclasses.replace(scope, frame=frame, tiles=tiles, factors=factors, chunks=chunks)
    run_statements(fast, loop.body)
    results = [fast.frame_for(tile).math.to_memory(fast.tiles[tile]) for tile in loop.yields]
    # A guard's NaN can cause a fault. So a fault flags every chunk, and the exact path reports the true ones.
    flags = [*math.needs_exact, frame.findings().faults(frame.sites).failed]
    count = chunks.extent // chunks.length
    return results, jnp.stack([jnp.broadcast_to(flag, count) for flag in flags]).any(0)


def _recompute(
    scope: Scope,
    loop: For,
    chunks: Chunks,
    run_statements: RunStatements,
    results: Arrays,
    flagged: jax.Array,
) -> Arrays:
    """Return the results with exact values in each chunk for which `flagged[chunk]` is true."""
    span = scope.spans[chunks.cut]
    axes = {tile: axis for tile, axis in chunks.inputs.items() if axis is not None}
    inputs = {tile: span.of(scope.tiles[tile].array, axis) for tile, axis in axes.items()}
    # A last, overlapping chunk has not been searched, so it is always recomputed.
    flagged = jnp.append(in_any_member(flagged), chunks.extent % chunks.length > 0)
    _, flagged_first = lax.sort_key_val(~flagged, lax.iota(jnp.int32, len(flagged)))
    starts = jnp.minimum(flagged_first * chunks.length, chunks.extent - chunks.length)

    def fetch(number: jax.Array) -> _Chunk:
        start = lax.dynamic_index_in_dim(starts, number, keepdims=False)
        return start, [lax.dynamic_slice_in_dim(x, start, chunks.length, axes[t]) for t, x in inputs.items()]

    def recompute(frame: Frame, number: jax.Array, state: tuple[Arrays, _Chunk]) -> tuple[Arrays, _Chunk]:
        results, (start, parts) = state
        body = scope.inside(frame, chunks.cut, Span(span.start + start, chunks.length, is_cut_out=True))
        for tile, part in zip(inputs, parts, strict=True):
            body.tiles[tile] = scope.tiles[tile].moved(part)
        run_statements(body, loop.body)

        def updated(tile: Tile, result: jax.Array) -> jax.Array:
            axis = tile.window.index(chunks.cut)
            return lax.dynamic_update_slice_in_dim(result, body.tiles[tile].array, start, axis)

        # Each chunk is fetched a step ahead: a sum that slices its own terms is not vectorised.
        return list(map(updated, loop.yields, results)), fetch(number + 1)

    state = (results, fetch(jnp.int32(0)))
    return scope.frame.loop(jnp.sum(flagged, dtype=jnp.int32), recompute, state)[0]
