"""The array ops of the Cube core."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import floats, products
from npujax.ops.arrays import ArrayOp, Encoded
from npujax.ops.dtypes import BY_NUMPY, F16, F32, F64
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.values import Interval, nearest
from npujax.ops.numerics import Path
from npujax.ops.products import Products
from npujax.ops.sizes import MX_RUN

_UNIT_SCALE = 127  # the E8M0 code of 1
_NAN_SCALE = 255


def _window(
    x: Encoded, shape: tuple[int, ...], valid: tuple[Encoded, Encoded], padding: jax.Array
) -> Encoded:
    """Return a matrix of this shape that has the valid elements of `x`, and `padding` elsewhere."""
    margins = [(0, size - own, 0) for size, own in zip(shape, x.array.shape, strict=True)]
    array = lax.pad(x.array, padding, margins)  # a negative margin crops
    for axis, count in enumerate(valid):
        if count.static_size is None or count.static_size < shape[axis]:
            is_valid = lax.broadcasted_iota(np.int32, shape, axis) < count.array.astype(np.int32)
            array = jnp.where(is_valid, array, padding)
    return x.moved(array)


def _scaled(math: Evaluator, x: Encoded, codes: jax.Array) -> Encoded:
    """Return the exact products of floats and E8M0 scales, in float64."""
    powers = floats.power_of_two(codes.astype(np.int32) - _UNIT_SCALE)
    scales = jnp.where(codes == _NAN_SCALE, jnp.nan, powers)
    wide = math.cast(x, F64)
    if math.numerics.path is Path.INTERVAL:
        return wide.moved(Interval(*(end * scales for end in Interval.of(wide.array))).encoded)
    return wide.moved(wide.array * scales)


def _matmul(
    math: Evaluator,
    a: Encoded,
    b: Encoded,
    start: Encoded,
    m: Encoded,
    k: Encoded,
    n: Encoded,
    *scales: Encoded,
    shape: tuple[int, int],
) -> list[Encoded]:
    """Return `start + a @ b`. Only `m` rows, `k` terms and `n` columns are valid, and the rest has no effect.

    `start` is a matrix, a row or a scalar. There may be a matrix of E8M0 `scales` for each factor.
    """
    constant = math.numerics.constant
    rows, columns = shape
    depth = min(a.array.shape[1], b.array.shape[0])
    kind = Products.of(a.dtype, b.dtype)
    # The products of this padding are -0, which changes no sum.
    a = _window(a, (rows, depth), (m, k), constant(-0.0, a.dtype))
    b = _window(b, (depth, columns), (k, n), constant(0, b.dtype))
    if not start.array.ndim:
        start = start.moved(jnp.broadcast_to(start.array, shape))
    elif len(start.array) == 1:
        start = start.moved(jnp.repeat(start.array, rows, 0))
    start = _window(start, shape, (m, n), constant(0, start.dtype))
    if scales:
        unit = jnp.uint8(_UNIT_SCALE)
        for_a = scales[0].moved(jnp.repeat(scales[0].array, MX_RUN, 1))
        for_b = scales[1].moved(jnp.repeat(scales[1].array, MX_RUN, 0))
        a = _scaled(math, a, _window(for_a, (rows, depth), (m, k), unit).array)
        b = _scaled(math, b, _window(for_b, (depth, columns), (k, n), unit).array)
        kind = Products.EXACT
    return [products.matmul(math, a, b, start, kind, k.static_size or k.array)]


def _truncate_factor(math: Evaluator, x: Encoded) -> list[Encoded]:
    """Keep 10 bits of the mantissa. The derivative passes through, as it does through a rounding."""
    numerics = math.numerics

    def truncated(raw: jax.Array) -> jax.Array:
        dtype = BY_NUMPY[raw.dtype]
        dropped = dtype.fraction_bits - F16.fraction_bits
        return floats.from_bits(floats.to_bits(raw) >> dropped << dropped, dtype)

    if numerics.path is Path.INTERVAL:
        # The chip gets a float32. An end just below one would otherwise lose a whole step of 10 bits.
        ends = (truncated(nearest(end, F32)) for end in Interval.of(x.array))
        return [x.moved(Interval(*ends).encoded)]
    exact = truncated(numerics.without_tangent(x.array, F32))
    return [x.moved(numerics.with_tangent(exact, x.array, F32) if numerics.path is Path.TANGENT else exact)]


OPS = (
    ArrayOp("matmul", "A start plus a matrix product, term by term.", _matmul, is_piecewise_linear=True),
    ArrayOp("truncate_factor", "Only 10 bits of the mantissa.", _truncate_factor, is_piecewise_linear=True),
)
