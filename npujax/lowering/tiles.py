"""Computes one node inside a loop nest, on the tiles of the current step."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from npujax.autoschedule.nest import Compute, Tile
from npujax.graph.ir import Value
from npujax.graph.moves import only_moves
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.lowering import contraction, pointwise, whole
from npujax.lowering.frame import Frame
from npujax.lowering.scope import Scope, Span
from npujax.ops.arrays import Encoded, RuleKind
from npujax.ops.evaluate import Arrays
from npujax.ops.xla import LARGE, computed_once


def compute_tiles(scope: Scope, statement: Compute) -> list[Encoded]:
    node = statement.node
    fetched = {part: scope.fetch(part) for part in dict.fromkeys(statement.operands.values())}
    operands = {number: fetched[part] for number, part in statement.operands.items()}
    if not is_tiled(node):
        every_operand = [
            operands[number] if number in operands else _stand_in(scope.frame, value)
            for number, value in enumerate(node.operands)
        ]
        return whole.evaluate_node(scope.frame, node, every_operand)
    result = statement.results[0]
    shape = scope.shape(result)
    factors = [operands[number] for number in contraction.plain_operands(node, "mul")]
    if factors and factors[0] is factors[1] and not scope.options.contract:
        square = scope.frame.math.square(factors[0])
        return [square.moved(jnp.broadcast_to(square.array, shape))]

    def rule(frame: Frame, arrays: Arrays) -> Arrays:
        by_number = dict(zip(operands, arrays, strict=True))
        if scope.options.contract:
            _record_factors(scope, statement, by_number)
            fused = contraction.contracted(frame.math, node, by_number, _factors_read(scope, statement))
            if fused is not None:
                return [jnp.broadcast_to(fused, shape)]
        if role(node) is Role.BROADCAST and frame.math.is_fast and math.prod(shape) >= LARGE:
            by_number[0] = computed_once(by_number[0])
        return pointwise.compute(frame, node, by_number, shape, lambda: _lanes(scope, result, shape))

    kind = RuleKind.MOVES if only_moves(node) else RuleKind.COMPOSED
    return scope.frame_for(result).call(node, rule, kind, list(operands.values()))


def _stand_in(frame: Frame, value: Value) -> Encoded:
    """Return zeros for an operand of which only the shape is read."""
    dtype = value.type.dtype
    return Encoded(jnp.zeros(frame.shape(value), frame.numerics.encoded_type(dtype)), dtype)


def _lanes(scope: Scope, tile: Tile, shape: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    spans = (scope.spans[cut] if cut else Span(0, size) for cut, size in zip(tile.window, shape, strict=True))
    return pointwise.positions([span.indices() for span in spans], list(map(scope.true_size, tile.shape)))


def _record_factors(scope: Scope, statement: Compute, operands: Mapping[int, jax.Array]) -> None:
    """If the statement multiplies, keep its factors for the sums that read it."""
    result = statement.results[0]
    numbers = contraction.plain_operands(statement.node, "mul")
    if numbers:
        factors = (jnp.broadcast_to(operands[number], scope.shape(result)) for number in numbers)
        scope.factors[result] = [Encoded(factor, result.value.type.dtype) for factor in factors]


def _factors_read(scope: Scope, statement: Compute) -> dict[int, contraction.Factors]:
    """Return the factors of each operand that is a product."""
    found = {}
    for number, part in statement.operands.items():
        if part.tile in scope.factors:
            a, b = (scope.frame.math.read(scope.cut(factor, part)) for factor in scope.factors[part.tile])
            found[number] = a, b
    return found
