"""Sums of products, in the one order that graphs and kernels share. docs/numerics.md states it in words.

Each product is rounded to float32, and is then added to the running total, which is rounded again.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import floats, guard
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import BOOL, BY_NUMPY, F32, F64, I8, DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.sums import Product, summed_products
from npujax.ops.numerics import Path

Arrays = Sequence[jax.Array]
InOrder = Callable[[Evaluator, Arrays], jax.Array]

# A pass adds several terms to each element, and reads and writes the whole accumulator once.
_TERMS_A_PASS = 8
_PLAIN_TERMS_A_PASS = 16  # with more, x86 has no register left for each factor of a row
_TINY_EXPONENT = int(np.log2(guard.TINY))
_BEYOND_EXPONENTS = 1 << 12


class Products(Enum):
    """What the types of two factors say about their products in float32."""

    NARROW = auto()  # they are exact, and multiples of 2^-48
    EXACT = auto()  # they are exact, unless they overflow or underflow
    ROUNDED = auto()

    @staticmethod
    def of(*dtypes: DType) -> "Products":
        if not all(dtype.is_float and dtype.bits <= 16 for dtype in dtypes):
            return Products.ROUNDED
        return Products.EXACT if any(map(guard.can_underflow, dtypes)) else Products.NARROW


@dataclass(frozen=True)
class Adder:
    """Adds terms and products to a running total of type `dtype`, with one op of the evaluator for each."""

    evaluator: Evaluator
    dtype: DType
    products: Products = Products.ROUNDED

    def add(self, total: jax.Array, term: jax.Array) -> jax.Array:
        return self.evaluator.compute("or" if self.dtype == BOOL else "add", self.dtype, total, term)

    def add_products(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Add `a[k] * b[k]` for each k in turn."""
        width = _TERMS_A_PASS if self.evaluator.numerics.in_float32 else 1  # an exact op is slow to compile
        passes, left_over = divmod(len(a), width)
        end = passes * width
        if passes:
            by_pass = [x[:end].reshape(passes, width, *x.shape[1:]) for x in (a, b)]
            total, _ = lax.scan(lambda total, factors: (self._add_pass(total, factors), None), total, by_pass)
        return self._add_pass(total, [a[end:], b[end:]]) if left_over else total

    def _add_pass(self, total: jax.Array, factors: Arrays) -> jax.Array:
        for a, b in zip(*map(jnp.unstack, factors), strict=True):
            total = self.add(total, self._product(a, b))
        return total

    def _product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.products is Products.NARROW and self.evaluator.numerics.in_float32:
            return a * b
        if self.dtype == F32 and a.dtype == np.float64:  # scaled factors, which float32 may not hold
            return floats.narrow(a * b, F32)
        return self.evaluator.compute("mul", self.dtype, a, b)


def sum_of_products(
    math: Evaluator, operands: Sequence[Encoded], in_order: InOrder, product: Product, count: int | jax.Array
) -> Encoded:
    """Return the product of the first two operands plus the others, which have the result's float type.

    `in_order(math, arrays)` computes it in the fixed order, on raw floats of at least 32 bits. `product`
    multiplies the first two in any order, and adds `count` terms for each element.
    """
    numerics = math.numerics
    dtype = operands[-1].dtype

    def in_any_order(operands: Sequence[Encoded]) -> jax.Array:
        a, b, *addends = (x.array for x in operands)
        return functools.reduce(jnp.add, addends, product(a, b))

    if numerics.path is Path.INTERVAL:
        arrays = [x.array for x in operands]
        bounds = summed_products(product, count, arrays[:2], arrays[2:], dtype)
        return Encoded(numerics.decisions.settled(bounds), dtype)
    if numerics.float64:
        return Encoded(in_any_order(operands), dtype)
    wide = [x if x.dtype.bits >= 32 else math.cast(x, F32) for x in operands]
    accumulator = wide[-1].dtype
    values = [numerics.without_tangent(x.array, x.dtype) for x in wide]
    if numerics.path is Path.TANGENT:
        exact = in_order(Evaluator(numerics.exact), values)
        # Scaled factors are float64, which a reverse pass cannot multiply unless the caller has enabled it.
        real = in_any_order([x.moved(x.array.astype(accumulator.numpy)) for x in wide])
        total = Encoded(numerics.with_tangent(exact, real, accumulator), accumulator)
    else:
        total = Encoded(in_order(math, values), accumulator)
    return total if dtype == accumulator else math.cast(total, dtype)


def matmul(
    math: Evaluator,
    a: Encoded,
    b: Encoded,
    start: Encoded,
    products: Products,
    count: int | jax.Array | None = None,
) -> Encoded:
    """Return `start + a @ b`, for matrices or for batches of them.

    If only the first `count` terms of each sum are meant, the later products must be -0.
    """
    if a.dtype == I8 and start.dtype != I8:  # integers give one sum in any order
        return start.moved(start.array + _dot(a.array, b.array, start.array.dtype))
    if not start.dtype.is_float:
        return start.moved(_one_op_at_a_time(math, start.dtype, a.array, b.array, start.array))

    def in_order(math: Evaluator, arrays: Arrays) -> jax.Array:
        if start.dtype == F64:
            return _one_op_at_a_time(math, F64, *arrays)
        return _in_float32(math, products, *arrays)

    return sum_of_products(math, [a, b, start], in_order, _dot, a.array.shape[-1] if count is None else count)


def _dot(a: jax.Array, b: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=dtype)


def _one_op_at_a_time(
    math: Evaluator, dtype: DType, a: jax.Array, b: jax.Array, start: jax.Array
) -> jax.Array:
    columns = jnp.moveaxis(a, -1, 0)[..., None]
    rows = jnp.moveaxis(b, -2, 0)[..., None, :]
    return Adder(math, dtype).add_products(start, columns, rows)


def _in_float32(
    math: Evaluator, products: Products, a: jax.Array, b: jax.Array, start: jax.Array
) -> jax.Array:
    """Sum with plain instructions, unless a test of the operands shows that those could change a bit."""
    if not a.size or not b.size:
        return start

    def plain(start: jax.Array) -> jax.Array:
        total = _plain_sum(a.astype(np.float32), b.astype(np.float32), start, products)
        # The exact path has only one NaN, whatever payload the instructions give.
        return total if math.is_fast else floats.nan_where(total != total, total, F32)

    if math.is_fast and products is Products.NARROW:
        return plain(start)
    if math.is_fast:
        return floats.nan_where(_leaves_range(a, b), plain(start), F32)
    is_tiny = guard.is_tiny(start, F32)
    if products is Products.NARROW:
        # The CPU might flush a tiny start, so TINY stands in for it. Both are too small to change a sum with
        # a product that is not zero. So the stand-in comes out only where the start itself would.
        total = plain(jnp.where(is_tiny, np.float32(guard.TINY), start))
        return jnp.where(is_tiny & (total == guard.TINY), start, total)
    needs_care = anywhere(_leaves_range(a, b) | jnp.any(is_tiny))
    return lax.cond(needs_care, functools.partial(_one_op_at_a_time, math, F32, a, b), plain, start)


def _plain_sum(a: jax.Array, b: jax.Array, start: jax.Array, products: Products) -> jax.Array:
    """Add the products in turn with float32 instructions. An exact one may be fused into its sum."""
    width = min(_PLAIN_TERMS_A_PASS, a.shape[-1])
    missing = -a.shape[-1] % width
    if missing:  # pad with products of -0, which change no sum
        unpadded = [(0, 0)] * (a.ndim - 2)
        a = jnp.pad(a, [*unpadded, (0, 0), (0, missing)], constant_values=np.float32(-0.0))
        b = jnp.pad(b, [*unpadded, (0, missing), (0, 0)])

    def add_pass(total: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
        columns = lax.dynamic_slice_in_dim(a, first, width, a.ndim - 1, allow_negative_indices=False)
        rows = lax.dynamic_slice_in_dim(b, first, width, b.ndim - 2, allow_negative_indices=False)
        for column, row in zip(jnp.split(columns, width, -1), jnp.split(rows, width, -2), strict=True):
            product = column * row
            if products is Products.ROUNDED:  # the select keeps it from being fused
                product = floats.nan_where(product != product, product, F32)
            total += product
        return total, None

    firsts = jnp.asarray(np.arange(0, a.shape[-1], width, dtype=np.int32))
    return lax.scan(add_pass, start, firsts)[0]


def _leaves_range(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return for each matrix whether a factor is no normal float32, or a product may be tiny or huge."""
    least_a, greatest_a = _exponents(a, -2)
    least_b, greatest_b = _exponents(b, -1)
    is_low = (jnp.minimum(least_a, least_b) <= -F32.bias) | (least_a + least_b < _TINY_EXPONENT)
    is_high = (jnp.maximum(greatest_a, greatest_b) > F32.bias) | (greatest_a + greatest_b >= F32.bias)
    return jnp.any(is_low | is_high, -1)[..., None, None]


def _exponents(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Return the least and the greatest exponent along an axis, leaving out zeros, infinities and NaN."""
    dtype = BY_NUMPY[x.dtype]
    magnitude = floats.magnitude_bits(x, dtype)
    # One comparison, in which zero wraps around. LLVM would turn a test for zero into one that flushes.
    is_counted = magnitude - 1 < floats.overflow_bits(dtype) - 1
    exponents = floats.exponent_of(x)
    neutral = (np.int32(_BEYOND_EXPONENTS), np.int32(-_BEYOND_EXPONENTS))

    def extremes(first: Arrays, second: Arrays) -> Arrays:
        return jnp.minimum(first[0], second[0]), jnp.maximum(first[1], second[1])

    # As one reduction, which compiles in a fraction of the time of two.
    candidates = tuple(jnp.where(is_counted, exponents, each) for each in neutral)
    return lax.reduce(candidates, neutral, extremes, (axis % x.ndim,))
