"""Runs a scheduled graph node by node, so that each value can be seen, and any node made to act otherwise.

Only a split reduce depends on the tiling, and it runs its scheduled loop. So every value has the bits that
it has inside the fused kernels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.autoschedule.nest import Fold, Nest, Part, Tile, walk
from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.formula import Expr
from npujax.graph.ir import Node, Value
from npujax.graph.ops import is_tiled, read_operands, role
from npujax.graph.ops.row import Role
from npujax.lowering import contraction, formulas, whole
from npujax.lowering.frame import Frame
from npujax.lowering.loops import run_nest
from npujax.lowering.whole.rule import all_lanes
from npujax.ops.arrays import Encoded
from npujax.ops.dtypes import BY_NUMPY
from npujax.ops.evaluate import Evaluator
from npujax.ops.numerics import Numerics
from npujax.runtime.graphs.program import Program
from npujax.runtime.graphs.spill import Spill

Array = np.ndarray[Any, Any]
Values = Mapping[Value, Array]
# Given a node and its operands, a change returns other results, or None to leave the node as it is.
Change = Callable[[Node, Sequence[Array]], Sequence[Array] | None]


@dataclass(frozen=True)
class Split:
    """How a reduce is cut along its outermost split axis."""

    axis: int
    tile: int
    cores: int


class Probe:
    """A graph and its arguments, with each node compiled on its own."""

    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        self.arguments = program.arrays(*arguments)
        self._sized = program.sized(self.arguments)
        self._lowered = self._sized.lowered
        self.graph = self._lowered.graph
        self.options = self._lowered.options
        self._numerics = Numerics.of(self.options)
        self._kernel_of = {node: step for node, step in self._steps() if step}
        self.nodes = [node for node, _ in self._steps()]
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def load(self, arguments: Sequence[Any]) -> None:
        """Go on with other arguments of the same shapes and types. What was compiled is kept."""
        self.arguments = [np.asarray(each) for each in arguments]
        vars(self).pop("values", None)

    @cached_property
    def values(self) -> Values:
        """Every value of the unchanged run."""
        tensors = [v for node in self.nodes if role(node) is not Role.EMPTY for v in node.results]
        total = sum(math.prod(self._sized.shape(value)) * value.type.dtype.itemsize for value in tensors)
        if total > self.options.max_bytes:
            message = (
                f"holding every value takes {total:,} bytes, and the limit is {self.options.max_bytes:,}"
            )
            raise error("limit", message, self.graph.at, help="raise it with max_bytes or --max-bytes")
        store = Spill(dict(zip(self.graph.args, self.arguments, strict=True)))
        for node, results in self._run(None, self.options.contract, {}):
            for value, array in zip(node.results, results, strict=True):
                store.add(value, array, is_blank=role(node) is Role.EMPTY)
        return store

    def results(
        self, change: Change | None = None, *, contract: bool = False, of: Sequence[Value] | None = None
    ) -> list[Array]:
        """Return the graph's results, or the values `of`. Known values that no change reaches are reused."""
        is_same = not contract or self.options.contract
        known = vars(self).get("values", {}) if is_same else {}
        wanted = self.graph.results if of is None else of
        found = dict(zip(self.graph.args, self.arguments, strict=True))
        for node, results in self._run(change, contract or self.options.contract, known):
            found.update(pair for pair in zip(node.results, results, strict=True) if pair[0] in wanted)
        return [found[value] for value in wanted]

    def evaluate(
        self,
        node: Node,
        operands: Sequence[Array],
        formula: Expr | None = None,
        *,
        unsplit: bool = False,
        in_float64: bool = False,
    ) -> list[Array]:
        """Run one node; an elementwise one may be given another formula.

        With `in_float64` its float operands may have any type, and its float results are not rounded.
        """
        unsplit = unsplit or in_float64

        def compute(frame: Frame, encoded: list[jax.Array]) -> Sequence[jax.Array]:
            if formula is not None:
                shape = frame.shape(node.result)
                result = formulas.evaluate(frame, node, formula, dict(enumerate(encoded)), all_lanes(shape))
                return [jnp.broadcast_to(result, shape)]
            fold = None if unsplit else self._fold(node)
            if fold:
                return self._reduce(frame, node, fold, encoded)
            return whole.run_node(frame, node, encoded)

        numerics = dataclasses.replace(self._numerics, float64=True) if in_float64 else self._numerics
        if in_float64:
            operands = [x.astype(np.float64) if BY_NUMPY[x.dtype].is_float else x for x in operands]
        return self._call(
            (node, formula, unsplit, in_float64), node, node.operands, operands, compute, numerics
        )

    def split(self, node: Node) -> Split | None:
        fold = self._fold(node)
        if not fold:
            return None
        loop = fold.reduction.loop
        sizes = self._kernel_of[node].sizes
        axis = fold.reduction.results[0].window.index(loop.cuts[0])
        return Split(axis, dims.evaluate(loop.cuts[0].tile, sizes), dims.evaluate(loop.cores, sizes))

    def products(self, node: Node) -> dict[int, Node]:
        """Return the multiplications that `contract` could fuse into this node, by operand."""
        numbers = contraction.plain_operands(node, "add", "sub") if node in self._kernel_of else []
        makers = {number: self.graph.producers.get(node.operands[number]) for number in numbers}
        return {
            number: maker
            for number, maker in makers.items()
            if maker and is_tiled(maker) and self._kernel_of.get(maker) is self._kernel_of[node]
            if contraction.plain_operands(maker, "mul")
        }

    def _steps(self) -> Iterator[tuple[Node, ScheduledKernel | None]]:
        for step in self._lowered.steps:
            if isinstance(step, Node):
                yield step, None
            else:
                yield from ((node, step) for node in step.symbolic.kernel.nodes)

    def _run(
        self, change: Change | None, contract: bool, known: Values
    ) -> Iterator[tuple[Node, Sequence[Array]]]:
        """Yield each node with its results. A value is let go after its last use."""
        values = dict(zip(self.graph.args, self.arguments, strict=True))
        changed: set[Value] = set()
        for node in self.nodes:
            operands = [values[value] for value in node.operands]
            results = change(node, operands) if change else None
            if results is None and contract and self.products(node):
                results = self._contracted(node, values)
            if results is None and known and changed.isdisjoint(node.operands):
                results = [known[value] for value in node.results]
            else:
                changed.update(node.results)
            if results is None and role(node) is Role.EMPTY:
                dtype = self._numerics.computed_in(node.result.type.dtype).numpy
                results = [np.zeros(self._sized.shape(node.result), dtype)]
            results = results or self.evaluate(node, operands)
            values.update(zip(node.results, results, strict=True))
            del operands
            for value in self._last_used[node]:
                del values[value]
            yield node, results

    @cached_property
    def _last_used(self) -> dict[Node, set[Value]]:
        """For each node, the values that no later one reads. A fused multiply-add reads the factors too."""
        last_user = {
            value: node
            for node in self.nodes
            for reader in (node, *self.products(node).values())
            for value in reader.operands
        }
        found: dict[Node, set[Value]] = {node: set() for node in self.nodes}
        for value, node in last_user.items():
            found[node].add(value)
        return found

    def _call(
        self,
        key: tuple[Any, ...],
        node: Node,
        given: Sequence[Value],
        arrays: Sequence[Array],
        compute: Callable[[Frame, list[jax.Array]], Sequence[jax.Array]],
        numerics: Numerics,
    ) -> list[Array]:
        lowered = self._lowered

        def function(*arrays: jax.Array) -> list[jax.Array]:
            frame = Frame(Evaluator(numerics), lowered.shapes, lowered.sizes, lowered.sizes, lowered.sites)
            encoded = [numerics.encode(x, value.type.dtype) for x, value in zip(arrays, given, strict=True)]
            pairs = zip(compute(frame, encoded), node.results, strict=True)
            return [numerics.decode(jnp.asarray(x), value.type.dtype) for x, value in pairs]

        if key not in self._compiled:
            self._compiled[key] = jax.jit(function)
        with jax.enable_x64(True):
            return list(map(np.asarray, self._compiled[key](*arrays)))

    def _contracted(self, node: Node, values: Values) -> list[Array]:
        products = self.products(node)
        factors = {
            number: [maker.operands[n] for n in contraction.plain_operands(maker, "mul")]
            for number, maker in products.items()
        }
        given = [*node.operands, *(value for pair in factors.values() for value in pair)]

        def compute(frame: Frame, encoded: list[jax.Array]) -> list[jax.Array]:
            pairs = {n: (encoded[given.index(a)], encoded[given.index(b)]) for n, (a, b) in factors.items()}
            fused = contraction.contracted(frame.math, node, dict(enumerate(encoded)), pairs)
            assert fused is not None
            return [jnp.broadcast_to(fused, frame.shape(node.result))]

        return self._call(
            (node, "contracted"), node, given, [values[value] for value in given], compute, self._numerics
        )

    def _fold(self, node: Node) -> Fold | None:
        """Return the loop of a split reduce. One that repeats another has none, and takes that one's."""
        if role(node) is not Role.REDUCE or node not in self._kernel_of:
            return None
        kernel = self._kernel_of[node]
        is_scheduled = any(node.results == other.results for other in kernel.schedule.kernel.nodes)
        for statement in walk(kernel.nest.body):
            if isinstance(statement, Fold):
                other = statement.reduction.node
                is_twin = other.attrs == node.attrs and other.inputs[0].type == node.inputs[0].type
                if other.results == node.results or (is_twin and not is_scheduled):
                    return statement
        return None

    def _reduce(self, frame: Frame, node: Node, fold: Fold, encoded: list[jax.Array]) -> list[jax.Array]:
        """Run the scheduled loop of a split reduce alone, on whole operands."""
        kernel = self._kernel_of[node]
        reduction = fold.reduction
        tiles = [
            Tile(value, (None,) * x.ndim, x.shape, False)
            for value, x in zip(node.operands, encoded, strict=True)
        ]
        window = tuple(cut if cut in reduction.loop.cuts else None for cut in reduction.results[0].window)
        inputs = tuple(Part(tile, window) for tile in tiles[: len(node.results)])
        alone = dataclasses.replace(reduction, body=(), inputs=inputs)
        inits = {n: Part(tiles[n], tiles[n].window) for n in fold.operands if n in read_operands(node)}
        nest = Nest(tuple(tiles), (alone, Fold(alone, inits, fold.results)), fold.results)
        frame = dataclasses.replace(
            frame, shapes=kernel.schedule.shapes, sizes=kernel.sizes, true_sizes=kernel.sizes
        )
        args = [Encoded(x, value.type.dtype) for x, value in zip(encoded, node.operands, strict=True)]
        return [result.array for result in run_nest(frame, nest, self.options, args, {})]
