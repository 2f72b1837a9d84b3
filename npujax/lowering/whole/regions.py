"""Generics and reduces whose body runs as written: all parallel loops at once, the others step by step."""

import dataclasses
import math
from collections.abc import Sequence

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
from npujax.lowering.whole.rule import Arrays, Rule, is_unfilled, zeros


class _Nest:
    """The loops of a node. Arrays of elements have one axis for each parallel loop."""

    def __init__(self, node: Node, extents: Sequence[int], reduced: Sequence[int]) -> None:
        self._node, self._extents, self._reduced = node, extents, reduced
        self.parallel = [loop for loop in range(len(extents)) if loop not in reduced]
        self.shape = [extents[loop] for loop in self.parallel]
        self.steps = math.prod(extents[loop] for loop in reduced)

    def place(self, step: jax.Array) -> list[jax.Array]:
        """The index of each loop."""
        found = dict(zip(self.parallel, indices.iotas(self.shape), strict=True))
        for loop in reversed(self._reduced):
            extent = jnp.int32(self._extents[loop])
            step, found[loop] = lax.div(step, extent), lax.rem(step, extent)
        return [found[loop] for loop in sorted(found)]

    def elements(self, frame: Frame, x: jax.Array, affine: AffineMap, place: Arrays) -> jax.Array:
        if affine.loops is None:
            addresses = scalars.affine_results(frame, self._node, affine, place)
            return scalars.checked_elements(frame, self._node, x, addresses)
        for axis, loop in reversed(list(enumerate(affine.loops))):
            if loop in self._reduced:
                corner = [place[loop] if other == axis else jnp.int32(0) for other in range(x.ndim)]
                x = indices.block(x, corner, (*x.shape[:axis], 1, *x.shape[axis + 1 :])).squeeze(axis)
        kept = [self.parallel.index(loop) for loop in affine.loops if loop in self.parallel]
        x = x.transpose(sorted(range(x.ndim), key=kept.__getitem__))
        return lax.broadcast_in_dim(x, self.shape, sorted(kept))

    def run(
        self, frame: Frame, operands: Arrays, maps: Sequence[AffineMap], inits: Arrays, absent: Sequence[bool]
    ) -> Arrays:
        """A result whose init is `absent` starts as the first element of the input of its number."""
        if not self.steps * math.prod(self.shape):
            return inits
        node, body = self._node, body_of(self._node)
        inputs = split_captures(node, operands[: len(node.inputs)])[0]

        def advance(frame: Frame, step: jax.Array, totals: Arrays) -> Arrays:
            place = self.place(step)
            elements = [
                self.elements(frame, x, affine, place)
                if body.users[arg] or arg in body.results or any(absent)
                else x
                for x, affine, arg in zip(inputs, maps, body.args, strict=False)
            ]

            def restarted(totals: Arrays) -> Arrays:
                return [
                    jnp.where(step == 0, elements[n], x) if absent[n] else x for n, x in enumerate(totals)
                ]

            args = [*elements, *restarted(totals)]
            return restarted(scalars.run_body(frame, node, args, operands, place, self.shape))

        written = maps[len(inputs) :]
        totals: Arrays = [
            self.elements(frame, x, affine, ()) for x, affine in zip(inits, written, strict=True)
        ]
        totals = (
            frame.loop(self.steps, advance, totals) if self._reduced else advance(frame, jnp.int32(0), totals)
        )
        orders = ([self.parallel.index(loop) for loop in affine.loops or ()] for affine in written)
        return [x.transpose(order) for x, order in zip(totals, orders, strict=True)]


def _generic(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    inits = list(operands[len(node.inputs) :])
    for number, combined in enumerate(combined_terms(node)):
        if combined and is_unfilled(node, len(node.inputs) + number):
            attrs = {"combiners": combined[:1], "dimensions": ()}
            combiner = Combiner.of(frame, node.replace(results=(node.results[number],), attrs=attrs), 0)
            start = dataclasses.replace(combiner, numerics=frame.numerics).identity()
            inits[number] = jnp.broadcast_to(start, inits[number].shape)
    nest = _Nest(node, loop_extents(node, frame.shape), reduced_loops(node))
    return nest.run(frame, operands, node.attrs["indexing_maps"], inits, [False] * len(inits))


def _reduce(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    nested, count = loops_of(node), len(node.outs)
    assert nested is not None
    maps = [AffineMap.of_loops(nested.rank, loops) for loops in nested.operands[:count] + nested.results]
    unfilled = [is_unfilled(node, len(node.inputs) + number) for number in range(count)]
    inits = [zeros(frame, out) if unfilled[n] else operands[n - count] for n, out in enumerate(node.outs)]
    absent = [unfilled[n] and node.inputs[n].type.dtype == out.type.dtype for n, out in enumerate(node.outs)]
    return _Nest(node, operands[0].shape, nested.reduced).run(frame, operands, maps, inits, absent)


RULES: dict[str, Rule] = {"linalg.generic": _generic, "linalg.reduce": _reduce}
