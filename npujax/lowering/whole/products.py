"""Matrix products and convolutions, summed in one fixed order. docs/ops.md states it in words."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.graph.ops.products import CONVOLUTIONS, MATMULS, per_axis
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, Rule, converted, filled, zeros
from npujax.ops.arrays import Encoded, RuleKind
from npujax.ops.dtypes import F32, F64
from npujax.ops.evaluate import Evaluator
from npujax.ops.products import Adder, Products, matmul, sum_of_products


def _matmul(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    left, right, out = MATMULS[node.op].split(" ")  # one letter for each axis; k is summed, b is the batch
    dtype = node.result.type.dtype
    unsigned = node.attrs["cast"] == "cast_unsigned"
    types = [value.type.dtype for value in node.inputs[:2]]
    a, b = (
        converted(frame, node, x, own, dtype, unsigned=unsigned)
        for x, own in zip(operands, types, strict=False)
    )

    def as_matrices(x: jax.Array, axes: str, wanted: str) -> Encoded:
        """Give an operand the batch axis and the wanted two, with size 1 where it has none."""
        wanted = f"b{wanted}" if "b" in out else wanted
        x = x.transpose([axes.index(axis) for axis in wanted if axis in axes])
        return Encoded(lax.expand_dims(x, [at for at, axis in enumerate(wanted) if axis not in axes]), dtype)

    start = filled(frame, node, operands, 2)
    matrices = (as_matrices(a, left, "mk"), as_matrices(b, right, "kn"), as_matrices(start, out, "mn"))
    return [matmul(frame.math, *matrices, Products.of(*types)).array.reshape(start.shape)]


def _convolution(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    rank = CONVOLUTIONS[node.op]
    dtype = node.result.type.dtype
    accumulator = F32 if dtype.is_float and dtype != F64 else dtype
    groups = node.attrs["groups"]
    strides, padding, dilation = (per_axis(node, name) for name in ("stride", "padding", "dilation"))
    shape = frame.shape(node.result)
    source, weights, *bias = operands[:-1]
    start = zeros(frame, node.result)
    if not start.size:
        return [start]
    if source.ndim < rank + 2:  # it has no batch axis
        source = jnp.expand_dims(source, 0)
        start = jnp.expand_dims(start, 0)
    batch, _, *extents = source.shape
    filters, depth, *window = weights.shape
    sizes = shape[-rank:]
    ones = (1,) * rank
    bias = [x.reshape(1, filters, *ones) for x in bias]

    def taps(channel: jax.Array) -> jax.Array:
        """Return the input elements that each position of the window multiplies, for all output positions.

        `channel` is indexed by (batch, group, *padded input position). The result is indexed by (window
        position, batch, group, 1, *output position).
        """
        seen = []
        for position in itertools.product(*map(range, window)):
            first = [at * gap for at, gap in zip(position, dilation, strict=True)]
            ends = [
                low + (size - 1) * step + 1 for low, size, step in zip(first, sizes, strides, strict=True)
            ]
            seen.append(lax.slice(channel, [0, 0, *first], [batch, groups, *ends], [1, 1, *strides]))
        return jnp.stack(seen).reshape(len(seen), batch, groups, 1, *sizes)

    def in_order(evaluator: Evaluator, arrays: Arrays) -> jax.Array:
        x, w, start, *bias = arrays
        adder = Adder(evaluator, accumulator, Products.of(dtype))
        x = jnp.moveaxis(x.reshape(batch, groups, depth, *extents), 2, 0)
        margins = [(n, n, 0) for n in (0, 0, 0, *padding)]
        x = lax.pad(x, adder.evaluator.numerics.constant(0, adder.dtype), margins)
        w = jnp.moveaxis(w, 0, -1).reshape(depth, math.prod(window), 1, groups, filters // groups, *ones)

        def add_channel(total: jax.Array, channel: Arrays) -> tuple[jax.Array, None]:
            elements, channel_weights = channel
            return adder.add_products(total, taps(elements), channel_weights), None

        total, _ = lax.scan(add_channel, start.reshape(batch, groups, filters // groups, *sizes), [x, w])
        return functools.reduce(adder.add, bias, total.reshape(start.shape))

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            w,
            strides,
            [(n, n) for n in padding],
            rhs_dilation=dilation,
            feature_group_count=groups,
            precision=lax.Precision.HIGHEST,
        )

    def fast_first(evaluator: Evaluator, arrays: Arrays) -> jax.Array:
        return evaluator.call_fast_first(in_order, arrays, accumulator)  # the exact sum costs ten times more

    arrays = [source, weights, start, *bias]
    if not dtype.is_float:
        return [in_order(frame.math, arrays).reshape(shape)]
    typed = [Encoded(x, dtype) for x in arrays]
    total = sum_of_products(frame.math, typed, fast_first, product, depth * math.prod(window))
    return [total.array.reshape(shape)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(MATMULS, Rule(_matmul, RuleKind.FAST)),
    **dict.fromkeys(CONVOLUTIONS, Rule(_convolution, RuleKind.FAST)),
}
