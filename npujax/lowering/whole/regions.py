"""Runs a `linalg.generic` or a `linalg.reduce` by evaluating its body as written.

All parallel loops run at once, as the axes of arrays. The reduction loops run step by step, in order.
"""

import math
from collections.abc import Sequence, Set

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.affine import AffineMap
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.ir import Node
from npujax.graph.ops import loops as loops_of
from npujax.graph.ops.regions import combined_terms, loop_extents, reduced_loops
from npujax.lowering.frame import Frame
from npujax.lowering.reducing import Combiner
from npujax.lowering.whole import indices, scalars
from npujax.lowering.whole.rule import Arrays, composed, is_unfilled, zeros


class _IterationSpace:
    """The loops of a node. An array of elements has one axis for each parallel loop."""

    def __init__(self, node: Node, extents: Sequence[int], reduced: Sequence[int]) -> None:
        self.node = node
        self.extents = extents
        self.reduced = reduced
        self.parallel = [loop for loop in range(len(extents)) if loop not in reduced]
        self.shape = [extents[loop] for loop in self.parallel]
        self.steps = math.prod(extents[loop] for loop in reduced)

    def place(self, step: jax.Array) -> list[jax.Array]:
        """Return the index of each loop in the given step."""
        found = dict(zip(self.parallel, indices.iotas(self.shape), strict=True))
        for loop in reversed(self.reduced):
            extent = jnp.int32(self.extents[loop])
            found[loop] = lax.rem(step, extent)
            step = lax.div(step, extent)
        return [found[loop] for loop in sorted(found)]

    def elements(self, frame: Frame, x: jax.Array, affine: AffineMap, place: Arrays) -> jax.Array:
        """Return the elements of operand `x` that its map selects. `place[loop]` is that loop's index."""
        if affine.loops is None:
            addresses = scalars.affine_results(frame, self.node, affine, place)
            return scalars.checked_elements(frame, self.node, x, addresses)
        for axis, loop in reversed(list(enumerate(affine.loops))):
            if loop in self.reduced:
                corner = [place[loop] if other == axis else jnp.int32(0) for other in range(x.ndim)]
                x = indices.block(x, corner, (*x.shape[:axis], 1, *x.shape[axis + 1 :])).squeeze(axis)
        kept = [self.parallel.index(loop) for loop in affine.loops if loop in self.parallel]
        x = x.transpose(sorted(range(x.ndim), key=lambda axis: kept[axis]))
        return lax.broadcast_in_dim(x, self.shape, sorted(kept))

    def run(
        self, frame: Frame, operands: Arrays, maps: Sequence[AffineMap], inits: Arrays, no_init: Set[int]
    ) -> Arrays:
        """Return the results. A result whose number is in `no_init` starts as its input's first element."""
        if not self.steps * math.prod(self.shape):
            return inits
        body = body_of(self.node)
        inputs, _ = split_captures(self.node, operands[: len(self.node.inputs)])

        def advance(frame: Frame, step: jax.Array, totals: Arrays) -> Arrays:
            place = self.place(step)
            elements = []
            for x, affine, arg in zip(inputs, maps, body.args, strict=False):
                is_read = body.users[arg] or arg in body.results or no_init
                elements.append(self.elements(frame, x, affine, place) if is_read else x)

            def started(totals: Arrays) -> Arrays:
                return [
                    jnp.where(step == 0, elements[number], total) if number in no_init else total
                    for number, total in enumerate(totals)
                ]

            args = [*elements, *started(totals)]
            return started(scalars.run_body(frame, self.node, args, operands, place, self.shape))

        result_maps = maps[len(inputs) :]
        totals: Arrays = [
            self.elements(frame, x, affine, ()) for x, affine in zip(inits, result_maps, strict=True)
        ]
        if self.reduced:
            totals = frame.loop(self.steps, advance, totals)
        else:
            totals = advance(frame, jnp.int32(0), totals)
        orders = ([self.parallel.index(loop) for loop in affine.loops or ()] for affine in result_maps)
        return [x.transpose(order) for x, order in zip(totals, orders, strict=True)]


def _generic(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    inits = list(operands[len(node.inputs) :])
    for number, combined in enumerate(combined_terms(node)):
        if combined and is_unfilled(node, len(node.inputs) + number):
            combiner = Combiner.of(frame.math, combined[0], node.results[number].type.dtype)
            inits[number] = jnp.broadcast_to(combiner.identity(), inits[number].shape)
    space = _IterationSpace(node, loop_extents(node, frame.shape), reduced_loops(node))
    return space.run(frame, operands, node.attrs["indexing_maps"], inits, no_init=set())


def _reduce(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    indexing = loops_of(node)
    assert indexing is not None
    indexed_by = indexing.operands[: len(node.outs)] + indexing.results
    maps = [AffineMap.of_loops(indexing.rank, loops) for loops in indexed_by]
    inits = list(operands[len(node.inputs) :])
    no_init = set()
    for number, out in enumerate(node.outs):
        if is_unfilled(node, len(node.inputs) + number):
            inits[number] = zeros(frame, out)
            if node.inputs[number].type.dtype == out.type.dtype:
                no_init.add(number)
    space = _IterationSpace(node, operands[0].shape, indexing.reduced)
    return space.run(frame, operands, maps, inits, no_init)


RULES = composed({"linalg.generic": _generic, "linalg.reduce": _reduce})
