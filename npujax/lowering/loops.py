"""Runs the loop nest of a fused kernel, statement by statement."""

from collections.abc import Mapping, Sequence
from typing import assert_never

import jax
import jax.numpy as jnp
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, Fold, For, Nest, Reduction, Statement, Tile
from npujax.graph.ir import Value
from npujax.lowering import accumulators, recomputation
from npujax.lowering.frame import Frame
from npujax.lowering.scope import Scope
from npujax.lowering.steps import run_steps, step_sizes
from npujax.lowering.tiles import compute_tiles
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Arrays
from npujax.options import Options


def run_nest(
    frame: Frame,
    nest: Nest,
    options: Options,
    args: Sequence[Encoded],
    narrow_arguments: Mapping[Value, jax.Array],
) -> list[Encoded]:
    """Return the results of a nest. The `narrow_arguments`, which `Scope` explains, only save time."""
    scope = Scope(frame, options, dict(zip(nest.args, args, strict=True)), narrow_arguments)
    _run_statements(scope, nest.body)
    return [scope.tiles[tile] for tile in nest.results]


def _run_statements(scope: Scope, statements: Sequence[Statement]) -> None:
    for statement in statements:
        match statement:
            case Compute():
                results = compute_tiles(scope, statement)
            case For():
                results = _run_parallel_loop(scope, statement)
            case Reduction():
                results = recomputation.run_reduction(scope, statement, _run_statements)
            case Fold():
                results = accumulators.fold(scope, statement)
            case _:
                assert_never(statement)
        scope.tiles.update(zip(statement.results, results, strict=True))


def _run_parallel_loop(scope: Scope, statement: For) -> list[Encoded]:
    """Return the loop's results, which start as zeros and get each step's tiles written into them."""
    cuts = statement.loop.cuts
    dtypes = [tile.value.type.dtype for tile in statement.results]
    blanks = [
        jnp.zeros(scope.shape(tile), scope.frame.numerics.encoded_type(dtype))
        for tile, dtype in zip(statement.results, dtypes, strict=True)
    ]
    # Every step encodes its tiles alike, so those of any step show how the results are encoded.
    last_yielded = list(map(Encoded, blanks, dtypes))

    def step(body: Scope, results: Arrays) -> Arrays:
        recomputation.run_step(body, statement, _run_statements)
        last_yielded[:] = [body.tiles[tile] for tile in statement.yields]
        pairs = zip(statement.yields, results, strict=True)
        return [_inserted(body, tile, result, cuts) for tile, result in pairs]

    sizes = step_sizes(scope, statement, {cut: scope.size(cut.tile) for cut in cuts})
    results = run_steps(scope, sizes, step, blanks)
    return [tile.moved(result) for tile, result in zip(last_yielded, results, strict=True)]


def _inserted(body: Scope, tile: Tile, result: jax.Array, cuts: Sequence[Cut]) -> jax.Array:
    """Return `result` with the tile of this step in its place."""
    array = body.tiles[tile].array
    if array.shape == result.shape:
        return array
    starts = [jnp.int32(body.spans[cut].start if cut and cut in cuts else 0) for cut in tile.window]
    # No tile is computed from `result`, so this needs no `before_update`.
    return lax.dynamic_update_slice(result, array, starts, allow_negative_indices=False)
