"""Runs a loop in steps of one or more tiles. The size of a step affects time and memory, but no result."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, For, Reduction, Tile, walk
from npujax.graph.dims import Dim
from npujax.graph.formula import Apply
from npujax.graph.formula import walk as walk_formula
from npujax.graph.ir import Node
from npujax.graph.ops import formula_of
from npujax.lowering.frame import Frame
from npujax.lowering.reducing import UNROLLED_TILES
from npujax.lowering.scope import Scope, Span, Step
from npujax.ops.elementwise import OPS
from npujax.ops.numerics import Path
from npujax.ops.sizes import ceil_div

# The most elements in any one value of a step. A loop of several steps costs an extra pass over each result.
# That matters more on a GPU, so the limit is higher there.
STEP_ELEMENTS = 1 << 26
GPU_STEP_ELEMENTS = 1 << 28
STORING_STEP_ELEMENTS = 6 << 20  # as float32 this is below 32 MB, from which each call gets fresh pages
# JAX 0.10 does not vectorise a loop that adds several tiles a step, so only small tiles are taken together.
SUM_STEP_ELEMENTS = 1 << 8


def step_sizes(scope: Scope, statement: For | Reduction, tile_sizes: Mapping[Cut, int]) -> dict[Cut, int]:
    """Return how many elements one step covers along each of the loop's cuts.

    A step takes several tiles along an axis only if it covers all later axes whole. Its tiles are then
    consecutive in the loop's order, which keeps the order of a sum.
    """
    tile_counts = {cut: ceil_div(scope.size(cut.extent), size) for cut, size in tile_sizes.items()}
    most_tiles, most_elements = _limits(scope, statement, math.prod(tile_counts.values()))
    computed = [tile for each in walk(statement.body) if isinstance(each, Compute) for tile in each.results]
    distinct = {(tile.window, tile.shape): tile for tile in computed}.values()
    outer = {cut: span.size for cut, span in scope.spans.items()}
    steps = dict(tile_sizes)

    def elements(tile: Tile) -> int:
        covered = outer | steps
        pairs = zip(tile.window, map(scope.size, tile.shape), strict=True)
        return math.prod(min(covered.get(cut, extent), extent) if cut else extent for cut, extent in pairs)

    tiles_taken = 1
    for cut in reversed(statement.loop.cuts):
        count = max(tile_counts[cut], 1)
        if most_elements is not None:
            largest = max((elements(tile) for tile in distinct if cut in tile.window), default=0)
            count = min(count, max(most_elements // max(largest, 1), 1))
        if most_tiles is not None:
            count = min(count, most_tiles // tiles_taken)
        steps[cut] = count * tile_sizes[cut]
        tiles_taken *= count
        if count < tile_counts[cut]:
            break
    return steps


def _limits(scope: Scope, statement: For | Reduction, tile_count: int) -> tuple[int | None, int | None]:
    """Return the most tiles in a step, and the most elements in one of its values. None sets no limit."""
    if scope.frame.numerics.path is Path.TANGENT:
        return None, None  # the gradient of each step's slice would be as large as the whole tensor
    if scope.options.tiles_per_step is not None:
        return scope.options.tiles_per_step, None
    if isinstance(statement, Reduction) and tile_count > UNROLLED_TILES:
        return UNROLLED_TILES, SUM_STEP_ELEMENTS
    if jax.default_backend() != "cpu":
        return None, GPU_STEP_ELEMENTS
    return None, STORING_STEP_ELEMENTS if _stores_a_value(statement) else STEP_ELEMENTS


def _stores_a_value(statement: For | Reduction) -> bool:
    """Whether XLA will likely keep float32 values of a whole step in memory, beside the loop's results.

    It does for a library function that is read twice, and for a float that becomes an integer or a boolean,
    since that is searched for NaNs too. It needs no further memory if a result is wide enough to hold them.
    """
    if not isinstance(statement, For):
        return False
    rank = max(len(tile.shape) for tile in statement.results)
    if any(len(tile.shape) == rank and tile.value.type.dtype.itemsize >= 4 for tile in statement.results):
        return False
    computes = [each for each in walk(statement.body) if isinstance(each, Compute)]
    readers = Counter(part.tile for each in computes for part in set(each.operands.values()))
    full_size = (each for each in computes if len(each.results[0].shape) >= rank)
    return any(_is_stored(each.node, readers[each.results[0]]) for each in full_size)


def _is_stored(node: Node, readers: int) -> bool:
    formula = formula_of(node)
    expressions = walk_formula(formula) if formula else ()
    on_floats = [expr for expr in expressions if any(arg.dtype.is_float for arg in expr.args)]
    if not all(expr.dtype.is_float for expr in on_floats):
        return True
    ops = (OPS[expr.name] for expr in on_floats if isinstance(expr, Apply))
    return readers > 1 and not all(op.single or op.bitwise for op in ops)


def run_steps(scope: Scope, sizes: Mapping[Cut, int], step: Step, state: Any, unroll: int = 1) -> Any:
    """Call `step` in nested loops, one for each cut in `sizes`. A short last step is traced apart."""
    if not sizes:
        return step(scope, state)
    (cut, size), *inner = sizes.items()
    count, rest = divmod(scope.size(cut.extent), size)

    def run_step(frame: Frame, number: int | jax.Array, state: Any, length: int = size) -> Any:
        return run_steps(scope.inside(frame, cut, Span(number * size, length)), dict(inner), step, state)

    if count == 1:
        state = run_step(scope.frame, 0, state)
    elif count > 1:
        state = scope.frame.loop(count, run_step, state, unroll)
    return run_step(scope.frame, count, state, rest) if rest else state


def run_steps_of_run_time_size(scope: Scope, cuts: Sequence[Cut], cores: Dim, step: Step, state: Any) -> Any:
    """Do as `run_steps` does, for tile sizes and core counts that are known only at run time.

    A step has one tile for each core, and both are padded to their static sizes. A lane of padding gets the
    index `extent`, just past the end, by which it is later masked out.
    """
    if not cuts:
        return step(scope, state)
    cut = cuts[0]
    extent = jnp.asarray(scope.true_size(cut.extent), jnp.int32)
    tile_size = jnp.asarray(scope.true_size(cut.tile), jnp.int32)
    cores_used = jnp.asarray(scope.true_size(cores), jnp.int32)
    core, lane = (grid.ravel() for grid in jnp.indices((scope.size(cores), scope.size(cut.tile)), jnp.int32))

    def run_step(frame: Frame, number: jax.Array, state: Any) -> Any:
        present = (core < cores_used) & (lane < tile_size)
        indices = jnp.where(present, (number * cores_used + core) * tile_size + lane, extent)
        body = scope.inside(frame, cut, Span(0, len(indices), indices))
        return run_steps_of_run_time_size(body, cuts[1:], 1, step, state)

    return scope.frame.loop(ceil_div(extent, tile_size * cores_used), run_step, state)
