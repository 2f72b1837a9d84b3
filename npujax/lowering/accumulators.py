"""Runs a reduce whose axis is split into tiles, in the order in which the device would add.

The tiles are first combined element by element into an accumulator of one tile's size, which is then reduced.
A sum of 8 elements in tiles of 4 first makes [x0+x4, x1+x5, x2+x6, x3+x7]. Each position of the accumulator
is a *lane*. Cores that share the axis are treated as further lanes, so one step has one tile for each core.
"""

import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Fold, Part, Reduction, Tile
from npujax.lowering import reducing
from npujax.lowering.reducing import Combiner
from npujax.lowering.scope import RunStatements, Scope, Span, Step
from npujax.lowering.steps import run_steps, run_steps_of_run_time_size, step_sizes
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Arrays

# JAX vectorises several steps in one pass, which halves the time of a long sum, but compiles more.
_STEPS_A_PASS = 4
_LONG_SUM = 1 << 20  # so only a sum over at least this many elements is unrolled


def accumulate(scope: Scope, statement: Reduction, run_statements: RunStatements) -> Arrays:
    """Return the accumulators after the loop's last step."""
    loop = statement.loop
    widths = lane_counts(scope, statement)
    step, totals = _step_and_start(scope, statement, widths, run_statements)
    tiling = (loop.cores, *(cut.tile for cut in loop.cuts))
    if not all(isinstance(scope.true_size(dim), int) for dim in tiling):
        return run_steps_of_run_time_size(scope, loop.cuts, loop.cores, step, totals)
    is_long = math.prod(map(scope.size, statement.results[0].shape)) >= _LONG_SUM
    unroll = _STEPS_A_PASS if is_long and scope.frame.numerics.in_float32 and len(loop.cuts) == 1 else 1
    return run_steps(scope, step_sizes(scope, statement, widths), step, totals, unroll)


def accumulate_lanes(
    scope: Scope, statement: Reduction, lanes: jax.Array, run_statements: RunStatements
) -> Arrays:
    """Return only the given lanes of the accumulators, for a loop with one cut."""
    ((cut, width),) = lane_counts(scope, statement).items()
    step, totals = _step_and_start(scope, statement, {cut: len(lanes)}, run_statements)
    tile_starts = jnp.arange(0, scope.size(cut.extent), width, dtype=jnp.int32)
    indices = jnp.ravel(tile_starts[:, None] + lanes)
    return step(scope.inside(scope.frame, cut, Span(lanes[0], len(indices), indices)), totals)


def lane_counts(scope: Scope, statement: Reduction) -> dict[Cut, int]:
    """Return the size of the accumulators along each of the loop's cuts."""
    widths = {cut: scope.size(cut.tile) for cut in statement.loop.cuts}
    widths[statement.loop.cuts[0]] *= scope.size(statement.loop.cores)
    return widths


def _step_and_start(
    scope: Scope, statement: Reduction, widths: Mapping[Cut, int], run_statements: RunStatements
) -> tuple[Step, Arrays]:
    """Return the loop's step, and the accumulators before the first."""
    accumulator = statement.results[0]  # every accumulator has the shape of the first
    combiners = reducing.combiners(scope.frame, statement.node)
    lanes = {accumulator.window.index(cut): width for cut, width in widths.items()}

    def step(body: Scope, totals: Arrays) -> Arrays:
        run_statements(body, statement.body)
        inputs = [_read(body, part) for part in statement.inputs]
        scope.last_terms.update(zip(statement.results, inputs, strict=True))
        updated = []
        for combiner, total, terms in zip(combiners, totals, inputs, strict=True):
            terms = body.frame.numerics.without_tangent(terms, combiner.dtype)
            terms = _without_padding(body, terms, accumulator, lanes, combiner)
            updated.append(combiner.combine_tiles(total, terms, lanes))
        return updated

    shape = [lanes.get(axis, size) for axis, size in enumerate(scope.shape(accumulator))]
    return step, [jnp.broadcast_to(combiner.identity(), shape) for combiner in combiners]


def fold(scope: Scope, statement: Fold) -> list[Encoded]:
    """Return the reduce's results: each core's lanes are folded, and then the cores are combined in turn."""
    reduction = statement.reduction
    window = reduction.results[0].window
    cores = scope.size(reduction.loop.cores)
    seed = scope.options.order_seed
    combiners = reducing.combiners(scope.frame, reduction.node)
    extents = [
        cut.tile if cut else size for cut, size in zip(window, reduction.results[0].shape, strict=True)
    ]
    counts = [scope.true_size(extents[axis]) for axis in combiners[0].axes]
    operands = {number: _read(scope, part) for number, part in statement.operands.items()}
    core_axis = window.index(reduction.loop.cuts[0])
    results = []
    for number, (combiner, tile) in enumerate(zip(combiners, reduction.results, strict=True)):
        accumulator = scope.tiles[tile].array
        if cores == 1:
            by_core = combiner.fold(accumulator, counts, _layers(scope, reduction))[None]
        else:
            by_core = combiner.fold_cores(accumulator, counts, core_axis, cores)
        if seed is not None:
            by_core = by_core[np.random.default_rng(seed % 2**64).permutation(cores).astype(np.int32)]
        init = reducing.init_of(reduction.node, number, operands)
        # Only the tangent path reads these. It takes a single step, so the last terms are all the terms.
        terms = scope.last_terms.pop(tile, None)
        results.append(Encoded(reducing.finish(scope.frame, combiner, by_core, init, terms), combiner.dtype))
    return results


def _layers(scope: Scope, reduction: Reduction) -> list[int]:
    """Return the lengths of the arrays that XLA reads to fold one core's accumulator, or [] if unknown.

    A few whole tiles are read themselves, and more as their stored sum. The short last tile follows.
    """
    cut, *others = reduction.loop.cuts
    if others:
        return []
    width = scope.size(cut.tile)
    whole_tiles, rest = divmod(scope.size(cut.extent), width)
    whole_layers = whole_tiles if whole_tiles <= reducing.FUSED_TILES else 1
    return [width] * whole_layers + [rest]


def _read(scope: Scope, part: Part) -> jax.Array:
    return scope.frame.math.read(scope.fetch(part))


def _without_padding(
    body: Scope, terms: jax.Array, accumulator: Tile, axes: Iterable[int], combiner: Combiner
) -> jax.Array:
    """Return the terms with a neutral value in each lane of padding, so that it changes no result."""
    for axis in axes:
        cut = accumulator.window[axis]
        assert cut is not None
        extent = body.true_size(cut.extent)
        span = body.spans[cut]
        if not isinstance(extent, int) or span.scattered is not None:
            present = lax.broadcast_in_dim(span.indices() < extent, terms.shape, [axis])
            terms = jnp.where(present, terms, combiner.neutral())
    return terms
