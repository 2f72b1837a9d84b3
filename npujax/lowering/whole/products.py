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
from npujax.lowering.whole.rule import Arrays, Rule, converted, filled, stored, zeros
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import BOOL, F32, F64, DType
from npujax.ops.elementwise import apply
from npujax.ops.intervals.sums import Product, summed_products
from npujax.ops.numerics import Numerics, Path

_TERMS_A_PASS = 8  # each pass reads and writes the whole accumulator once


@dataclass(frozen=True)
class _Accumulator:
    numerics: Numerics
    dtype: DType
    has_exact_products: bool  # the factors came from f16 or less: no product rounds or underflows in f32

    def add(self, total: jax.Array, term: jax.Array) -> jax.Array:
        return apply(self.numerics, "or" if self.dtype == BOOL else "add", self.dtype, total, term)

    def _add_products(self, total: jax.Array, factors: Arrays) -> tuple[jax.Array, None]:
        for a, b in zip(*map(jnp.unstack, factors), strict=True):
            plain = self.has_exact_products and self.numerics.in_float32
            total = self.add(total, a * b if plain else apply(self.numerics, "mul", self.dtype, a, b))
        return total, None

    def add_products(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Add `a[k] * b[k]` for each k in turn."""
        width = _TERMS_A_PASS if self.numerics.in_float32 else 1  # a careful op is slow to compile
        passes = len(a) // width
        whole, rest = zip(*(jnp.split(x, [passes * width]) for x in (a, b)), strict=True)
        if passes:
            total = lax.scan(
                self._add_products, total, [x.reshape(passes, width, *x.shape[1:]) for x in whole]
            )[0]
        return self._add_products(total, rest)[0] if len(a) % width else total


def _summed(
    frame: Frame,
    node: Node,
    operands: Arrays,
    in_order: Callable[..., jax.Array],
    product: Product,
    count: int,
) -> Arrays:
    """Bring the operands, of the result's type, into the accumulator's, and the total back.

    The first two are the factors, whose `product` adds `count` terms in any order. The rest are addends.
    """
    numerics, dtype = frame.numerics, node.result.type.dtype

    def in_any_order(a: jax.Array, b: jax.Array, *addends: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, addends, product(a, b))

    if not dtype.is_float:
        return [in_order(_Accumulator(numerics, dtype, False), *operands)]
    if numerics.path is Path.INTERVAL:
        return [
            numerics.decisions.settled(summed_products(product, count, operands[:2], operands[2:], dtype))
        ]
    if numerics.float64:
        return [in_any_order(*operands)]
    wide = F64 if dtype == F64 else F32
    operands = [converted(frame, node, x, dtype, wide) for x in operands]
    short = all(v.type.dtype.is_float and v.type.dtype.bias < F32.bias for v in node.inputs[:2])

    def on(path: Path, arrays: Arrays) -> jax.Array:
        return in_order(_Accumulator(numerics.on(path), wide, short), *arrays)

    if numerics.path is Path.FAST:
        return [converted(frame, node, on(Path.FAST, operands), wide, dtype)]
    # The careful sum costs ten times the fast one, so it runs only if this op's own operands need it.
    exact = [stored(numerics, x, wide) for x in operands]
    if numerics.native:
        total = on(Path.EXACT, exact)
    else:
        fast = on(Path.FAST, [numerics.on(Path.FAST).admit(x, wide) for x in exact])
        total = lax.cond(anywhere(jnp.isnan(fast)), lambda: on(Path.EXACT, exact), lambda: fast)
    if numerics.path is Path.TANGENT:
        total = numerics.with_tangent(total, in_any_order(*operands), wide)
    return [converted(frame, node, total, wide, dtype)]


def _matmul(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    left, right, out = MATMULS[node.op].split(" ")
    dtype, unsigned = node.result.type.dtype, node.attrs["cast"] == "cast_unsigned"
    factors = [
        converted(frame, node, x, value.type.dtype, dtype, unsigned=unsigned)
        for x, value in zip(operands, node.inputs, strict=False)
    ]

    def by_term(x: jax.Array, axes: str) -> jax.Array:
        x = x.transpose([axes.index(axis) for axis in f"k{out}" if axis in axes])
        return lax.expand_dims(x, [number for number, axis in enumerate(f"k{out}") if axis not in axes])

    def in_order(accumulator: _Accumulator, a: jax.Array, b: jax.Array, init: jax.Array) -> jax.Array:
        return accumulator.add_products(init, by_term(a, left), by_term(b, right))

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        batch = (0,) * ("b" in out)
        axes = (((left.index("k"),), (right.index("k"),)), (batch, batch))
        return lax.dot_general(a, b, axes, lax.Precision.HIGHEST)

    count = factors[0].shape[left.index("k")]
    return _summed(frame, node, [*factors, filled(frame, node, operands, 2)], in_order, product, count)


def _convolution(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    rank, groups, shape = CONVOLUTIONS[node.op], node.attrs["groups"], frame.shape(node.result)
    strides, padding, dilation = (per_axis(node, name) for name in ("stride", "padding", "dilation"))
    source, weights, *bias = operands[:-1]
    start = zeros(frame, node.result)
    if not start.size:
        return [start]
    source, start = (x if x.ndim == rank + 2 else jnp.expand_dims(x, 0) for x in (source, start))
    (batch, _, *extents), (filters, depth, *window), sizes = source.shape, weights.shape, shape[-rank:]
    bias = [x.reshape(1, filters, *[1] * rank) for x in bias]

    def taps(channel: jax.Array) -> jax.Array:
        """What each position of the window sees of a padded channel, for every element of the result."""
        seen = []
        for position in itertools.product(*map(range, window)):
            first = [at * gap for at, gap in zip(position, dilation, strict=True)]
            ends = [
                low + (size - 1) * step + 1 for low, size, step in zip(first, sizes, strides, strict=True)
            ]
            seen.append(lax.slice(channel, [0, 0, *first], [batch, groups, *ends], [1, 1, *strides]))
        return jnp.stack(seen).reshape(len(seen), batch, groups, 1, *sizes)

    def in_order(
        accumulator: _Accumulator, x: jax.Array, w: jax.Array, start: jax.Array, *bias: jax.Array
    ) -> jax.Array:
        x = jnp.moveaxis(x.reshape(batch, groups, depth, *extents), 2, 0)
        x = lax.pad(
            x,
            accumulator.numerics.constant(0, accumulator.dtype),
            [(0, 0, 0)] * 3 + [(n, n, 0) for n in padding],
        )
        w = jnp.moveaxis(w, 0, -1).reshape(
            depth, math.prod(window), 1, groups, filters // groups, *[1] * rank
        )

        def add_channel(total: jax.Array, channel: Arrays) -> tuple[jax.Array, None]:
            return accumulator.add_products(total, taps(channel[0]), channel[1]), None

        total = lax.scan(add_channel, start.reshape(batch, groups, filters // groups, *sizes), [x, w])[0]
        return functools.reduce(accumulator.add, bias, total.reshape(start.shape))

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            w,
            strides,
            [(n, n) for n in padding],
            None,
            dilation,
            None,
            groups,
            precision=lax.Precision.HIGHEST,
        )

    count = depth * math.prod(window)
    (total,) = _summed(frame, node, [source, weights, start, *bias], in_order, product, count)
    return [total.reshape(shape)]


RULES: dict[str, Rule] = {**dict.fromkeys(MATMULS, _matmul), **dict.fromkeys(CONVOLUTIONS, _convolution)}
