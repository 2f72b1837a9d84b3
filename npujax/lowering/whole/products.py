"""Matrix products and convolutions, summed in one fixed order. docs/ops.md states it in words."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.graph.ops.products import CONVOLUTIONS, MATMULS, per_axis
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, Rule, converted, filled, zeros
from npujax.ops.arrays import RuleKind
from npujax.ops.dtypes import BOOL, F32, F64, DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.sums import Product, summed_products
from npujax.ops.numerics import Path

_TERMS_A_PASS = 8  # each pass reads and writes the whole accumulator once


@dataclass(frozen=True)
class _Adder:
    """Adds terms and products to a running total of type `dtype`."""

    evaluator: Evaluator
    dtype: DType
    # Whether the factors came from f16 or a narrower type, so that no product rounds or underflows in f32.
    has_exact_products: bool = False

    def add(self, total: jax.Array, term: jax.Array) -> jax.Array:
        return self.evaluator.compute("or" if self.dtype == BOOL else "add", self.dtype, total, term)

    def add_products(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Add `a[k] * b[k]` for each k in turn."""
        width = _TERMS_A_PASS if self.evaluator.numerics.in_float32 else 1  # an exact op is slow to compile
        passes = len(a) // width
        in_passes, rest = zip(*(jnp.split(x, [passes * width]) for x in (a, b)), strict=True)
        if passes:
            by_pass = [x.reshape(passes, width, *x.shape[1:]) for x in in_passes]
            total, _ = lax.scan(lambda total, factors: (self._add_pass(total, factors), None), total, by_pass)
        return self._add_pass(total, rest) if len(a) % width else total

    def _add_pass(self, total: jax.Array, factors: Arrays) -> jax.Array:
        is_plain = self.has_exact_products and self.evaluator.numerics.in_float32
        for a, b in zip(*map(jnp.unstack, factors), strict=True):
            product = a * b if is_plain else self.evaluator.compute("mul", self.dtype, a, b)
            total = self.add(total, product)
        return total


def _sum_of_products(
    frame: Frame,
    node: Node,
    operands: Arrays,
    in_order: Callable[..., jax.Array],
    product: Product,
    count: int,
) -> jax.Array:
    """Return the product of the first two operands plus the others, all of which have the result's type.

    `in_order(adder, *operands)` computes it in the fixed order. `product` multiplies the first two in any
    order, and adds `count` terms for each element.
    """
    numerics = frame.numerics
    dtype = node.result.type.dtype

    def in_any_order(a: jax.Array, b: jax.Array, *addends: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, addends, product(a, b))

    if not dtype.is_float:
        return in_order(_Adder(frame.math, dtype), *operands)
    if numerics.path is Path.INTERVAL:
        return numerics.decisions.settled(summed_products(product, count, operands[:2], operands[2:], dtype))
    if numerics.float64:
        return in_any_order(*operands)
    wide = F64 if dtype == F64 else F32
    operands = [converted(frame, node, x, dtype, wide) for x in operands]
    factor_types = [value.type.dtype for value in node.inputs[:2]]
    has_exact_products = all(each.is_float and each.bias < F32.bias for each in factor_types)

    def summed(evaluator: Evaluator, arrays: Arrays) -> jax.Array:
        return in_order(_Adder(evaluator, wide, has_exact_products), *arrays)

    total = frame.math.call_fast_first(summed, operands, wide)  # the exact sum costs ten times the fast one
    if numerics.path is Path.TANGENT:
        total = numerics.with_tangent(total, in_any_order(*operands), wide)
    return converted(frame, node, total, wide, dtype)


def _matmul(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    left, right, out = MATMULS[node.op].split(" ")  # one letter for each axis; k is summed, b is the batch
    unsigned = node.attrs["cast"] == "cast_unsigned"
    factors = [
        converted(frame, node, x, value.type.dtype, node.result.type.dtype, unsigned=unsigned)
        for x, value in zip(operands, node.inputs, strict=False)
    ]

    def by_term(x: jax.Array, axes: str) -> jax.Array:
        """Give a factor the summed axis and then the result's axes, with size 1 where it has none."""
        wanted = f"k{out}"
        x = x.transpose([axes.index(axis) for axis in wanted if axis in axes])
        return lax.expand_dims(x, [number for number, axis in enumerate(wanted) if axis not in axes])

    def in_order(adder: _Adder, a: jax.Array, b: jax.Array, init: jax.Array) -> jax.Array:
        return adder.add_products(init, by_term(a, left), by_term(b, right))

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        summed = ((left.index("k"),), (right.index("k"),))
        batch = (0,) if "b" in out else ()
        return lax.dot_general(a, b, (summed, (batch, batch)), lax.Precision.HIGHEST)

    count = factors[0].shape[left.index("k")]
    init = filled(frame, node, operands, 2)
    return [_sum_of_products(frame, node, [*factors, init], in_order, product, count)]


def _convolution(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    rank = CONVOLUTIONS[node.op]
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

    def in_order(adder: _Adder, x: jax.Array, w: jax.Array, start: jax.Array, *bias: jax.Array) -> jax.Array:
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

    count = depth * math.prod(window)
    total = _sum_of_products(frame, node, [source, weights, start, *bias], in_order, product, count)
    return [total.reshape(shape)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(MATMULS, Rule(_matmul, RuleKind.FAST)),
    **dict.fromkeys(CONVOLUTIONS, Rule(_convolution, RuleKind.FAST)),
}
