"""Conversions between element types, of values and of bit patterns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from npujax.diagnostics import Location, error
from npujax.ops import floats, guard
from npujax.ops.dtypes import BF16, BOOL, BY_NUMPY, F32, F64, U32, U64, DType
from npujax.ops.intervals.values import Interval, hull, point
from npujax.ops.modes import Overflow, Rounding
from npujax.ops.numerics import Numerics, Path
from npujax.ops.tangents import without_derivative


def cast(
    numerics: Numerics,
    x: jax.Array,
    source: DType,
    target: DType,
    rounding: Rounding = Rounding.RINT,
    overflow: Overflow = Overflow.WRAP,
) -> jax.Array:
    """Convert an encoded value, rounding once.

    To an integer, NaN gives 0 and an infinity gives a limit. To a boolean, all but zero is true.
    """
    convert = _cast_interval if numerics.path is Path.INTERVAL else _cast
    return convert(numerics, x, source, target, rounding, overflow)


def _cast_interval(
    numerics: Numerics, x: jax.Array, source: DType, target: DType, rounding: Rounding, overflow: Overflow
) -> jax.Array:
    """Convert an interval. A cast is part of the program, so no device may skip its rounding."""
    as_written = Numerics(chip=numerics.chip)
    if not source.is_float:
        converted = _cast(as_written, x, source, target, rounding, overflow)
        return point(floats.widen(converted, target)) if target.is_float else converted
    if target == BOOL:
        zero = Interval.of(point(jnp.zeros(x.shape)))
        return jnp.not_equal(*numerics.decisions.compared("ne", Interval.of(x), zero))
    if not target.is_float:
        return _cast(as_written, numerics.decisions.end(Interval.of(x)), F64, target, rounding, overflow)
    if target.fraction_bits >= source.fraction_bits and target.bias >= source.bias:
        return x

    def narrowed(end: jax.Array) -> jax.Array:
        if overflow == Overflow.FINITE:
            end = _within_range(numerics, end, source, target)
        return floats.widen(_cast(as_written, end, F64, target, rounding, Overflow.WRAP), target)

    return hull(*map(narrowed, Interval.of(x))).encoded


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4, 5), inline=True)
def _cast(
    numerics: Numerics, x: jax.Array, source: DType, target: DType, rounding: Rounding, overflow: Overflow
) -> jax.Array:
    if numerics.path is Path.TANGENT:
        exact = cast(numerics.exact, numerics.without_tangent(x, source), source, target, rounding, overflow)
        if overflow == Overflow.FINITE:
            x = jnp.where(jnp.abs(x) <= floats.largest_finite(target), x, 0)  # a clamped value has no slope
        return numerics.with_tangent(exact, x, target) if target.is_float else exact
    if overflow == Overflow.FINITE:
        x = _within_range(numerics, x, source, target)
        source = F32
    source = numerics.computed_in(source)
    target = numerics.computed_in(target)
    if source == target:
        return x
    if target == BOOL:
        if source.is_float:
            x = floats.magnitude_bits(floats.disguised(floats.to_bits(x)), source)
        return x != 0
    if not target.is_float:
        if source.is_float:
            return _float_to_integer(x, source, target, rounding, overflow)
        if overflow == Overflow.SATURATE:
            x = _clamp(x, source, target)
        return x.astype(target.numpy)
    if target in numerics.chip.saturating_casts:
        wide = floats.widen(x, source) if source.is_float else _integer_to_float64(x, source, target)
        largest = floats.largest_finite(target)
        return floats.narrow(jnp.where(wide != wide, 0, jnp.clip(wide, -largest, largest)), target, rounding)
    if not source.is_float:
        return _integer_to_float(numerics, x, source, target, rounding)
    if F64 in (source, target):
        return _encoded(numerics, floats.narrow(floats.widen(x, source), target, rounding), target)
    return floats.from_float32(floats.to_float32(x, source), target, rounding)


def bitcast(
    numerics: Numerics, x: jax.Array, source: DType, target: DType, at: Location | None = None
) -> jax.Array:
    """Read an encoded value's bits as another type of the same width. `at` locates a refused derivative."""
    if source == target:
        return x
    if numerics.path is Path.INTERVAL:
        x = numerics.decisions.bits_of(Interval.of(x), source) if source.is_float else x
        exact = bitcast(numerics.exact, x, source, target)
        return point(exact) if target.is_float else exact
    if numerics.path is Path.TANGENT:
        if source.is_float:
            reason = "bitcast has no derivative, and its operand depends on what is being differentiated"
            advice = "express it with float ops such as abs, copysign or select"
            x = without_derivative(x, error("unsupported", reason, at, help=advice))
        exact = bitcast(numerics.exact, numerics.without_tangent(x, source), source, target)
        return numerics.with_tangent(exact, jnp.zeros((), jnp.float32), target) if target.is_float else exact
    if numerics.computed_in(source) != source:
        x = floats.narrow(x, source)
    bits = floats.to_bits(_opaque(x) if target.is_float else x)
    if source.is_float and not target.is_float:
        bits = floats.disguised(bits)
    raw = floats.from_bits(bits, target)
    if numerics.computed_in(target) != target:
        return floats.widen(raw, target)
    return _encoded(numerics, raw, target)


def _encoded(numerics: Numerics, raw: jax.Array, dtype: DType) -> jax.Array:
    """Return a result that may be tiny, guarded if this is the fast path."""
    return guard.guarded(raw, dtype) if numerics.path is Path.FAST else raw


def _within_range(numerics: Numerics, x: jax.Array, source: DType, target: DType) -> jax.Array:
    """Clamp an encoded float to the finite numbers of `target`, and encode it as f32. NaN gives zero."""
    largest = floats.largest_finite(target)
    if numerics.float64:
        return jnp.where(x != x, 0, jnp.clip(x, -largest, largest))
    single = floats.to_float32(x, source)
    # On bits, so that a subnormal stays.
    magnitude = jnp.minimum(floats.magnitude_bits(single, F32), np.float32(largest).view(np.uint32))
    clamped = floats.to_bits(single) & floats.sign_bit(F32) | magnitude
    for_nan = floats.nan_bits(F32) if numerics.path is Path.FAST else 0  # there, NaN calls for the exact path
    return floats.from_bits(jnp.where(single != single, np.uint32(for_nan), clamped), F32)


def _clamp(x: jax.Array, source: DType, target: DType) -> jax.Array:
    if source == BOOL:
        return x
    low = max(source.limits[0], target.limits[0])
    high = min(source.limits[1], target.limits[1])
    return jnp.clip(x, source.numpy.type(low), source.numpy.type(high))


def _float_to_integer(
    x: jax.Array, source: DType, target: DType, rounding: Rounding, overflow: Overflow
) -> jax.Array:
    if source != F64:
        x = floats.without_subnormals(floats.to_float32(x, source), rounding)
    whole = floats.round_to_integer(x, rounding)
    low, high = target.limits
    if overflow == Overflow.SATURATE and target.bits <= 16:  # float32 holds both limits
        clamped = jnp.where(whole < low, low, jnp.where(whole > high, high, whole))
        return jnp.where(whole != whole, 0, clamped).astype(jnp.int32).astype(target.numpy)
    work = U64 if 64 in (source.bits, target.bits) else U32
    is_below = whole < float(low) if overflow == Overflow.SATURATE else whole == -jnp.inf
    is_above = whole >= float(high + 1) if overflow == Overflow.SATURATE else whole == jnp.inf
    least, greatest = np.array(target.limits, target.numpy).astype(work.numpy)
    bits = jnp.where(is_below, least, jnp.where(is_above, greatest, _low_bits(whole, work)))
    return bits.astype(target.numpy)


def _low_bits(whole: jax.Array, unsigned: DType) -> jax.Array:
    """Return a whole float as an unsigned integer, wrapping. NaN and the infinities give zero."""
    dtype = BY_NUMPY[whole.dtype]
    leading_one = 1 << dtype.fraction_bits
    significand = (floats.to_bits(whole) & leading_one - 1 | leading_one).astype(unsigned.numpy)
    places = (floats.exponent_of(whole) - dtype.fraction_bits).astype(unsigned.numpy)
    # A count that is negative, or beyond the width, shifts every bit out.
    magnitude = significand << places | significand >> -places
    return jnp.where(whole < 0, -magnitude, magnitude)


def _integer_to_float(
    numerics: Numerics, x: jax.Array, source: DType, target: DType, rounding: Rounding
) -> jax.Array:
    # In the native form, only a test for NaN keeps a product from being fused into a sum. LLVM would drop
    # that test if it saw that both factors were integers.
    if not numerics.native and target != F64:
        # An integer that float32 must round is far beyond the range of any other type but bfloat16.
        is_exact_enough = source.bits <= 16 or target not in (F32, BF16)
        if is_exact_enough or (target == F32 and rounding == Rounding.RINT):
            integers = x.astype(jnp.int32) if source == BOOL else x  # XLA makes a select of a boolean factor
            return floats.from_float32(_opaque(integers).astype(jnp.float32), target, rounding)
        if target == F32 and rounding == Rounding.ROUND:
            single = floats.past_ties(_integer_to_float64(x, source, target)).astype(jnp.float32)
            # Without the select, a GPU may cancel this rounding against the next widening.
            return floats.nan_where(single != single, single, F32)
    return floats.narrow(_integer_to_float64(x, source, target), target, rounding)


def _opaque(integers: jax.Array) -> jax.Array:
    """Hide integers from XLA, which folds sizes and `i - i`, and then regroups the floats made of them."""
    return jax.lax.optimization_barrier(integers)


def _integer_to_float64(x: jax.Array, source: DType, target: DType) -> jax.Array:
    """Return a float64 that rounds to `target` as the integer itself would."""
    x = _opaque(x)
    if source.bits < 64 or target == F64:
        return x.astype(jnp.float64)
    low = x & 0xFFFFFFFF
    return floats.add_rounding_to_odd((x - low).astype(jnp.float64), low.astype(jnp.float64))
