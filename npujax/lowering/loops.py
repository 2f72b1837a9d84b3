"""Runs a loop nest as `jax.lax` loops."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, Fold, For, Nest, Part, Reduction, Statement, Tile
from npujax.graph import dims
from npujax.graph.dims import Dim
from npujax.graph.ir import Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.lowering import contraction, mending, pointwise, reducing, whole
from npujax.lowering.frame import Frame
from npujax.lowering.steps import LONG_SUM, SUM_STEP_ELEMENTS, SUM_STEPS_A_PASS, step_budget, step_sizes
from npujax.ops.numerics import Path
from npujax.ops.xla import LARGE, computed_once
from npujax.options import Options

Arrays = list[jax.Array]


@dataclass(frozen=True)
class _Span:
    """What one step covers of an axis."""

    start: int | jax.Array
    size: int
    scattered: jax.Array | None = None  # the indices, where tile sizes are run-time values
    is_cut_out: bool = False  # the arrays at hand hold nothing else of the axis

    def indices(self) -> jax.Array:
        return (
            self.start + jnp.arange(self.size, dtype=jnp.int32) if self.scattered is None else self.scattered
        )

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        if self.is_cut_out:
            return x
        if self.scattered is not None:
            return jnp.take(x, self.scattered, axis, mode="clip")
        if isinstance(self.start, int):
            return lax.slice_in_dim(x, self.start, self.start + self.size, axis=axis)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis, allow_negative_indices=False)


def run_nest(
    frame: Frame,
    nest: Nest,
    options: Options,
    args: Sequence[jax.Array],
    unscreened: Set[Value],
    given: Mapping[Value, jax.Array],
) -> Arrays:
    """The values in `unscreened` have not been through `Numerics.screen`.

    `given` has some arguments as they were before `Numerics.take`.
    """
    unscreened = {*unscreened, *(copy for copy, origin in nest.origins.items() if origin in unscreened)}
    arrays = dict(zip(nest.args, args, strict=True))
    body = _Body(frame, options, unscreened, given, itertools.count(), {}, arrays)
    body.run(nest.body)
    return [body.arrays[tile] for tile in nest.results]


@dataclass(frozen=True)
class _Body:
    """One trace of a loop's body: where its loops stand, and the held tiles that it can see."""

    frame: Frame
    options: Options
    unscreened: Set[Value]
    given: Mapping[Value, jax.Array]
    readers: Iterator[int]
    spans: Mapping[Cut, _Span]
    arrays: dict[Tile, jax.Array]
    products: dict[Tile, contraction.Factors] = field(default_factory=dict)  # to be fused into sums
    terms: dict[Tile, jax.Array] = field(default_factory=dict)  # what an accumulator took in its last step
    pieces: mending.Pieces | None = None  # of a fast run that will be mended

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Compute():
                    results = self._compute(statement)
                case For():
                    results = self._for(statement)
                case Reduction():
                    results = self._reduction(statement)
                case Fold():
                    results = self._fold(statement)
            self.arrays.update(zip(statement.results, results, strict=True))

    def _size(self, dim: Dim) -> int:
        return dims.evaluate(dim, self.frame.sizes)

    def _true_size(self, dim: Dim) -> Any:
        return dims.evaluate(dim, self.frame.true_sizes)

    def _shape(self, tile: Tile) -> list[int]:
        pairs = zip(tile.window, tile.shape, strict=True)
        return [
            self.spans[cut].size if cut and cut in self.spans else self._size(size) for cut, size in pairs
        ]

    def _read(self, part: Part) -> jax.Array:
        x, value = self._fetch(part), part.tile.value
        if value not in self.unscreened:
            return x
        # Each reader screens for itself, with a NaN of its own: XLA would keep one shared copy in memory.
        return self.frame.numerics.screen(x, value.type.dtype, payload=next(self.readers))

    def _fetch(self, part: Part) -> jax.Array:
        x, given = self.arrays[part.tile], self.given.get(part.tile.value)
        starts = [self.spans[cut].start for cut in part.window if cut]
        if given is not None and not all(isinstance(start, int) for start in starts):
            # Tied to the step, the bitcast joins the slice. Before the loop, it would copy the whole array.
            tied, _ = lax.optimization_barrier((given, starts))
            x = self.frame.numerics.take(tied, part.tile.value.type.dtype)
        return self._cut(x, part)

    def _cut(self, x: jax.Array, part: Part) -> jax.Array:
        for axis, (own, wanted) in enumerate(zip(part.tile.window, part.window, strict=True)):
            x = self.spans[wanted].of(x, axis) if wanted and not own else x
        return x

    def _unread(self, value: Value) -> jax.Array:
        return jnp.zeros(self.frame.shape(value), self.frame.numerics.encoded_type(value.type.dtype))

    def _compute(self, statement: Compute) -> Sequence[jax.Array]:
        node, result = statement.node, statement.results[0]
        is_move = result.value in self.unscreened
        read = {
            part: self._fetch(part) if is_move else self._read(part)
            for part in dict.fromkeys(statement.operands.values())
        }
        operands = {number: read[part] for number, part in statement.operands.items()}
        if not is_tiled(node):
            held = [operands[n] if n in operands else self._unread(v) for n, v in enumerate(node.operands)]
            return whole.run_node(self.frame, node, held)
        shape = self._shape(result)
        if self.options.contract and (fused := self._contracted(statement, operands)) is not None:
            return [jnp.broadcast_to(fused, shape)]

        def lanes() -> tuple[jax.Array, jax.Array]:
            spans = (
                self.spans[cut] if cut else _Span(0, n) for cut, n in zip(result.window, shape, strict=True)
            )
            return pointwise.positions(
                [span.indices() for span in spans], list(map(self._true_size, result.shape))
            )

        if (
            role(node) is Role.BROADCAST
            and self.frame.numerics.path is Path.FAST
            and math.prod(shape) >= LARGE
        ):
            operands[0] = computed_once(operands[0])
        return pointwise.compute(self._frame_of(result), node, operands, shape, lanes)

    def _contracted(self, statement: Compute, operands: Mapping[int, jax.Array]) -> jax.Array | None:
        node, result = statement.node, statement.results[0]
        if numbers := contraction.plain_operands(node, "mul"):
            a, b = (jnp.broadcast_to(operands[number], self._shape(result)) for number in numbers)
            self.products[result] = a, b
        products = {
            number: (self._cut(factors[0], part), self._cut(factors[1], part))
            for number, part in statement.operands.items()
            if (factors := self.products.get(part.tile))
        }
        return contraction.contracted(self.frame.numerics, node, operands, products)

    def _at(self, frame: Frame, cut: Cut, span: _Span) -> _Body:
        return dataclasses.replace(
            self, frame=frame, spans={**self.spans, cut: span}, arrays=dict(self.arrays)
        )

    def _steps(self, statement: For | Reduction, tiles: Mapping[Cut, int]) -> dict[Cut, int]:
        most, budget = self.options.tiles_per_step, None
        if self.frame.numerics.path is Path.TANGENT:
            most = None  # the gradient of each step's slice would be as large as the whole tensor
        elif most is None:
            count = math.prod(dims.ceil_div(self._size(cut.extent), tile) for cut, tile in tiles.items())
            is_long_sum = isinstance(statement, Reduction) and count > reducing.UNROLLED_TILES
            most, budget = (
                (reducing.UNROLLED_TILES, SUM_STEP_ELEMENTS) if is_long_sum else (None, step_budget())
            )
        outer = {cut: span.size for cut, span in self.spans.items()}
        return step_sizes(statement, tiles, outer, self._size, most, budget)

    def _walk(
        self, steps: Sequence[tuple[Cut, int]], step: Callable[[_Body, Any], Any], state: Any, unroll: int = 1
    ) -> Any:
        """Call `step` for each combination of the cuts' steps. A short last step is traced apart."""
        if not steps:
            return step(self, state)
        (cut, size), inner = steps[0], steps[1:]
        count, rest = divmod(self._size(cut.extent), size)

        def at(frame: Frame, number: int | jax.Array, state: Any, length: int = size) -> Any:
            return self._at(frame, cut, _Span(number * size, length))._walk(inner, step, state)

        if count:
            state = self.frame.loop(count, at, state, unroll) if count > 1 else at(self.frame, 0, state)
        return at(self.frame, count, state, rest) if rest else state

    def _for(self, statement: For) -> Arrays:
        cuts, encoded_type = statement.loop.cuts, self.frame.numerics.encoded_type

        def step(body: _Body, results: Arrays) -> Arrays:
            if pieces := body._pieces(statement):
                body.arrays.update(zip(statement.yields, body._mended(statement, pieces), strict=True))
            else:
                body.run(statement.body)
            return [body._inserted(*pair, cuts) for pair in zip(statement.yields, results, strict=True)]

        steps = self._steps(statement, {cut: self._size(cut.tile) for cut in cuts})
        blank = [
            jnp.zeros(self._shape(tile), encoded_type(tile.value.type.dtype)) for tile in statement.results
        ]
        return self._walk(list(steps.items()), step, blank)

    def _pieces(self, statement: For) -> mending.Pieces | None:
        numerics, cut = self.frame.numerics, max(statement.loop.cuts, key=lambda cut: self.spans[cut].size)
        if numerics.path is not Path.EXACT or numerics.native or not numerics.has_fast_path:
            return None
        if self.spans[cut].is_cut_out or all(tile.value in self.unscreened for tile in statement.yields):
            return None
        return mending.pieces_of(statement, cut, self.spans[cut].size, self._shape)

    def _mended(self, statement: For, pieces: mending.Pieces) -> Arrays:
        """The yields of a careful step, most of which come from a fast one."""
        frame = dataclasses.replace(self.frame.inner(), numerics=self.frame.numerics.on(Path.FAST))
        fast = dataclasses.replace(self, frame=frame, arrays=dict(self.arrays), pieces=pieces)
        for tile in pieces.axes:
            if tile.value not in self.unscreened:
                fast.arrays[tile] = frame.numerics.screen(self.arrays[tile], tile.value.type.dtype)
        fast.run(statement.body)
        for tile in statement.yields:
            if tile.value not in self.unscreened:
                fast._frame_of(tile).doubt(fast.arrays[tile], tile.value.type.dtype)
        span, cut_out = (
            self.spans[pieces.cut],
            {t: axis for t, axis in pieces.axes.items() if axis is not None},
        )

        def redo(frame: Frame, start: jax.Array, parts: Arrays) -> Arrays:
            body = self._at(frame, pieces.cut, _Span(span.start + start, pieces.length, is_cut_out=True))
            body.arrays.update(zip(cut_out, parts, strict=True))
            body.run(statement.body)
            return [body.arrays[tile] for tile in statement.yields]

        # A fault may be a mere effect of a doubt. The careful run reports the true ones.
        doubts = [*frame.doubts, frame.findings().faults(frame.sites).failed]
        inputs = [(span.of(self.arrays[tile], axis), axis) for tile, axis in cut_out.items()]
        results = [(fast.arrays[tile], tile.window.index(pieces.cut)) for tile in statement.yields]
        return mending.mended(self.frame, pieces, doubts, inputs, results, redo)

    def _frame_of(self, tile: Tile) -> Frame:
        """In a run that will be mended, the frame tells which pieces of the tile a doubt concerns."""
        if self.pieces is None or self.pieces.cut not in tile.window:
            return self.frame
        locate = functools.partial(self.pieces.doubts, tile.window.index(self.pieces.cut))
        return dataclasses.replace(self.frame, find_nans=locate)

    def _inserted(self, tile: Tile, result: jax.Array, cuts: Sequence[Cut]) -> jax.Array:
        if self.arrays[tile].shape == result.shape:
            return self.arrays[tile]
        starts = [jnp.int32(self.spans[cut].start if cut and cut in cuts else 0) for cut in tile.window]
        return lax.dynamic_update_slice(result, self.arrays[tile], starts, allow_negative_indices=False)

    def _reduction(self, statement: Reduction) -> Arrays:
        """Cores are further lanes: a step of the first axis holds one tile for each."""
        loop, node, source = statement.loop, statement.node, statement.results[0]
        combiners, cores = reducing.combiners(self.frame, node), self._size(loop.cores)
        widths = {cut: self._size(cut.tile) * (cores if cut == loop.cuts[0] else 1) for cut in loop.cuts}
        lanes = {source.window.index(cut): width for cut, width in widths.items()}

        def step(body: _Body, totals: Arrays) -> Arrays:
            body.run(statement.body)
            inputs = list(map(body._read, statement.inputs))
            self.terms.update(zip(statement.results, inputs, strict=True))
            return [
                each.gather(
                    total, body._masked(reducing.exact(self.frame, x, each), source, lanes, each), lanes
                )
                for each, total, x in zip(combiners, totals, inputs, strict=True)
            ]

        shape = [lanes.get(axis, size) for axis, size in enumerate(self._shape(source))]
        totals = [jnp.broadcast_to(combiner.identity(), shape) for combiner in combiners]
        if all(
            isinstance(self._true_size(dim), int) for dim in (loop.cores, *(cut.tile for cut in loop.cuts))
        ):
            is_long = self.frame.numerics.in_float32 and math.prod(map(self._size, source.shape)) >= LONG_SUM
            unroll = SUM_STEPS_A_PASS if is_long and len(loop.cuts) == 1 else 1
            return self._walk(list(self._steps(statement, widths).items()), step, totals, unroll)
        return self._walk_at_run_time(loop.cuts, loop.cores, step, totals)

    def _fold(self, statement: Fold) -> Arrays:
        loop, node, lanes = statement.reduction.loop, statement.reduction.node, statement.reduction.results
        window, cores, seed = lanes[0].window, self._size(loop.cores), self.options.order_seed
        combiners = reducing.combiners(self.frame, node)
        extents = [cut.tile if cut else size for cut, size in zip(window, lanes[0].shape, strict=True)]
        counts = [self._true_size(extents[axis]) for axis in combiners[0].axes]
        operands = {number: self._read(part) for number, part in statement.operands.items()}
        results = []
        for number, (combiner, tile) in enumerate(zip(combiners, lanes, strict=True)):
            parts = combiner.fold_cores(self.arrays[tile], counts, window.index(loop.cuts[0]), cores)
            if seed is not None:
                parts = parts[np.random.default_rng(seed % 2**64).permutation(cores).astype(np.int32)]
            init = reducing.init_of(node, number, operands)
            results.append(reducing.finished(self.frame, combiner, parts, init, self.terms.pop(tile, None)))
        return results

    def _masked(
        self, x: jax.Array, tile: Tile, axes: Mapping[int, int], combiner: reducing.Combiner
    ) -> jax.Array:
        """Keep padding, beyond an extent that is a run-time value, out of an accumulator."""
        for axis in axes:
            cut = tile.window[axis]
            assert cut is not None
            extent, span = self._true_size(cut.extent), self.spans[cut]
            if not isinstance(extent, int) or span.scattered is not None:
                present = lax.broadcast_in_dim(span.indices() < extent, x.shape, [axis])
                x = jnp.where(present, x, combiner.neutral())
        return x

    def _walk_at_run_time(
        self, cuts: Sequence[Cut], cores: Dim, step: Callable[[_Body, Any], Any], state: Any
    ) -> Any:
        """As `_walk`, one tile for each core a step. Lanes beyond the true sizes point past the extent."""
        if not cuts:
            return step(self, state)
        cut = cuts[0]
        extent, tile, used = (
            jnp.asarray(self._true_size(dim), jnp.int32) for dim in (cut.extent, cut.tile, cores)
        )
        core, lane = (
            grid.ravel() for grid in jnp.indices((self._size(cores), self._size(cut.tile)), jnp.int32)
        )

        def at(frame: Frame, number: jax.Array, state: Any) -> Any:
            indices = jnp.where((core < used) & (lane < tile), (number * used + core) * tile + lane, extent)
            return self._at(frame, cut, _Span(0, len(indices), indices))._walk_at_run_time(
                cuts[1:], 1, step, state
            )

        return self.frame.loop(-(-extent // (tile * used)), at, state)
