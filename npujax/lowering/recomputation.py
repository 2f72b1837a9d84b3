"""Makes an exact run cheap when few elements need it.

A large step of a parallel loop runs on the fast path first. Only the chunks that this flags are recomputed
on the exact path. They lie along an axis of the loop, so they are independent. So are the lanes of a long
reduce's accumulator, which are recomputed in the same way.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from npujax.autoschedule.nest import Compute, For, Reduction, Tile, walk
from npujax.graph.moves import only_moves
from npujax.lowering import accumulators
from npujax.lowering.chunks import Chunks, chunks_of
from npujax.lowering.frame import Frame
from npujax.lowering.scope import RunStatements, Scope, Span
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere, in_any_member
from npujax.ops.dtypes import BF16, F32
from npujax.ops.evaluate import Arrays, Evaluator
from npujax.ops.floats import is_nan
from npujax.ops.numerics import Path
from npujax.ops.sizes import ceil_div, round_up
from npujax.ops.xla import any_nan

# A reduce with fewer terms, or fewer lanes, is recomputed whole.
FEWEST_TERMS = 1 << 18
FEWEST_LANES = 512
LANES_AT_ONCE = 16  # that one step of the exact path recomputes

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
    """Return the chunks of the longest axis that has any, or None if the step should simply run."""
    spans = {cut: scope.spans[cut] for cut in loop.loop.cuts}
    if not _may_run_fast(scope) or _only_moves(loop) or any(span.is_cut_out for span in spans.values()):
        return None
    longest_first = sorted(spans, key=lambda cut: -spans[cut].size)
    found = (chunks_of(loop, cut, spans[cut].size, scope.shape) for cut in longest_first)
    return next(filter(None, found), None)


def _only_moves(loop: For) -> bool:
    innermost = (statement for statement in walk(loop.body) if not isinstance(statement, For))
    return all(isinstance(statement, Compute) and only_moves(statement.node) for statement in innermost)


def _run_fast(
    scope: Scope, loop: For, chunks: Chunks, run_statements: RunStatements
) -> tuple[Arrays, jax.Array]:
    """Return the step's yields from the fast path, and for each full chunk whether to recompute it."""
    fast = dataclasses.replace(_on_fast_path(scope), chunks=chunks)
    run_statements(fast, loop.body)
    results = [fast.frame_for(tile).math.to_memory(fast.tiles[tile]) for tile in loop.yields]
    count = chunks.extent // chunks.length
    return results, jnp.stack([jnp.broadcast_to(flag, count) for flag in _flags(fast.frame)]).any(0)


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
    # A last, overlapping chunk has not been searched, so it is always recomputed.
    flagged = jnp.append(in_any_member(flagged), chunks.extent % chunks.length > 0)
    _, flagged_first = lax.sort_key_val(~flagged, lax.iota(jnp.int32, len(flagged)))
    starts = jnp.minimum(flagged_first * chunks.length, chunks.extent - chunks.length)

    def fetch(number: jax.Array) -> _Chunk:
        start = lax.dynamic_index_in_dim(starts, number, keepdims=False)
        chunk = Span(span.start + start, chunks.length)
        return start, [chunk.of(scope.to_slice_at(tile, [start]).array, axis) for tile, axis in axes.items()]

    def recompute(frame: Frame, number: jax.Array, state: tuple[Arrays, _Chunk]) -> tuple[Arrays, _Chunk]:
        results, (start, parts) = state
        body = scope.inside(frame, chunks.cut, Span(span.start + start, chunks.length, is_cut_out=True))
        body = dataclasses.replace(body, narrow_arguments={})  # which are not cut out
        for tile, part in zip(axes, parts, strict=True):
            body.tiles[tile] = scope.tiles[tile].moved(part)
        run_statements(body, loop.body)

        def updated(tile: Tile, result: jax.Array) -> jax.Array:
            axis = tile.window.index(chunks.cut)
            # No tile is computed from `result`, so this needs no `before_update`.
            return lax.dynamic_update_slice_in_dim(result, body.tiles[tile].array, start, axis)

        # Each chunk is fetched a step ahead: a sum that slices its own terms is not vectorised.
        return list(map(updated, loop.yields, results)), fetch(number + 1)

    state = (results, fetch(jnp.int32(0)))
    return scope.frame.loop(jnp.sum(flagged, dtype=jnp.int32), recompute, state)[0]


def run_reduction(scope: Scope, statement: Reduction, run_statements: RunStatements) -> list[Encoded]:
    """Return the accumulators after the loop's last step."""
    run = _recompute_lanes if _has_many_lanes(scope, statement) else accumulators.accumulate
    totals = run(scope, statement, run_statements)
    return [
        Encoded(total, tile.value.type.dtype) for total, tile in zip(totals, statement.results, strict=True)
    ]


def _has_many_lanes(scope: Scope, statement: Reduction) -> bool:
    """Whether it pays to run the loop on the fast path first."""
    cut, *others = statement.loop.cuts
    sizes = (statement.loop.cores, cut.tile, cut.extent)
    if others or not _may_run_fast(scope) or not all(isinstance(scope.true_size(dim), int) for dim in sizes):
        return False
    return (
        all(tile.value.type.dtype in (F32, BF16) for tile in statement.results)
        and FEWEST_LANES <= accumulators.lane_counts(scope, statement)[cut] <= scope.size(cut.extent)
        and math.prod(scope.shape(statement.results[0])) >= FEWEST_TERMS
    )


def _recompute_lanes(scope: Scope, statement: Reduction, run_statements: RunStatements) -> Arrays:
    """Return the accumulators of the fast path, with exact values in each lane that has a NaN."""
    fast = _on_fast_path(scope)
    totals = accumulators.accumulate(fast, statement, run_statements)
    axis = statement.results[0].window.index(statement.loop.cuts[0])
    pairs = zip(totals, statement.results, strict=True)
    nans = jnp.stack(
        [jnp.moveaxis(is_nan(total, tile.value.type.dtype), axis, 0) for total, tile in pairs], 1
    )
    flagged = in_any_member(nans.any(range(1, nans.ndim)))
    count = jnp.sum(flagged, dtype=jnp.int32)
    most = round_up(len(flagged) // 8, LANES_AT_ONCE)  # gathering more takes longer than the whole loop
    needs_all = anywhere(jnp.stack([count > most, *map(jnp.any, _flags(fast.frame))]))
    batches = jnp.flatnonzero(flagged, size=most).astype(jnp.int32).reshape(-1, LANES_AT_ONCE)

    def recompute_batch(frame: Frame, number: jax.Array, totals: Arrays) -> Arrays:
        lanes = lax.dynamic_index_in_dim(batches, number, keepdims=False)
        exact = accumulators.accumulate_lanes(scope.within(frame), statement, lanes, run_statements)
        place = tuple(lanes if dim == axis else slice(None) for dim in range(axis + 1))
        return [total.at[place].set(part) for total, part in zip(totals, exact, strict=True)]

    def recompute_all(frame: Frame, totals: Arrays) -> Arrays:
        return accumulators.accumulate(scope.within(frame), statement, run_statements)

    totals = scope.frame.loop(
        jnp.where(needs_all, 0, ceil_div(count, LANES_AT_ONCE)), recompute_batch, totals
    )
    return scope.frame.when(needs_all, recompute_all, totals)


def _may_run_fast(scope: Scope) -> bool:
    numerics = scope.frame.numerics
    return numerics.path is Path.EXACT and not numerics.native and numerics.has_fast_path


def _on_fast_path(scope: Scope) -> Scope:
    """Return the scope on the fast path, with flags and faults of its own."""
    evaluator = Evaluator(scope.frame.numerics.on(Path.FAST), find_nans=any_nan)
    frame = dataclasses.replace(scope.frame, math=evaluator, faults=[])

    def as_operand(x: Encoded) -> Encoded:
        return evaluator.from_memory(x.array, x.dtype)

    tiles = {tile: as_operand(x) for tile, x in scope.tiles.items()}
    factors = {tile: list(map(as_operand, pair)) for tile, pair in scope.factors.items()}
    return dataclasses.replace(scope, frame=frame, tiles=tiles, factors=factors)


def _flags(fast: Frame) -> list[jax.Array]:
    """Return what calls for the exact path. That includes a fault, which a guard's NaN can cause."""
    return [*fast.math.needs_exact, fast.findings().faults(fast.sites).failed]
