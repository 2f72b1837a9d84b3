"""Applies a row of the op tables to encoded values, on any path."""

import functools
import operator

import jax
import jax.numpy as jnp

from npujax.ops import arithmetic, bessel, bits, comparisons, floats, integers, library, special
from npujax.ops.dtypes import BF16, BOOL, F32, F64, DType
from npujax.ops.guard import TINY, can_underflow
from npujax.ops.intervals import functions as on_intervals
from npujax.ops.numerics import Numerics, Path
from npujax.ops.op import Op

_TABLES = (arithmetic, bessel, bits, comparisons, integers, library, special)
OPS = {op.name: op for table in _TABLES for op in table.OPS}


def apply(numerics: Numerics, name: str, dtype: DType, *operands: jax.Array) -> jax.Array:
    """Apply op `name` to encoded operands of type `dtype`, which broadcast against each other.

    Outside this package use `Evaluator.apply`, which adds the guard. The caller checks `divides_by_zero`.
    """
    if numerics.path is not Path.INTERVAL:
        return _apply(numerics, name, dtype, *operands)
    if dtype.is_float:
        return on_intervals.apply(OPS[name], dtype, numerics.chip, numerics.decisions, operands)
    return _apply(numerics.exact, name, dtype, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # so that each recipe is traced once
def _apply(numerics: Numerics, name: str, dtype: DType, *operands: jax.Array) -> jax.Array:
    op = OPS[name]
    operands = tuple(jnp.broadcast_arrays(*operands))
    if not dtype.is_float:
        assert op.integer is not None, f"{name} takes no integers"
        if dtype == BOOL:  # one-bit arithmetic, read as unsigned
            result = op.integer(*(x.astype(jnp.uint8) for x in operands))
            return result if op.result else (result & 1).astype(bool)
        return op.integer(*operands)
    assert op.real is not None, f"{name} takes no floats"
    if numerics.path is Path.TANGENT:
        exact = apply(numerics.exact, name, dtype, *(numerics.without_tangent(x, dtype) for x in operands))
        return exact if op.result else numerics.with_tangent(exact, op.real(*operands), dtype)
    flushes = name in numerics.chip.flushing_ops
    if flushes:
        operands = tuple(floats.flushed(x, dtype) for x in operands)
    result = _apply_to_floats(numerics, op, numerics.computed_in(dtype), operands)
    if flushes:
        result = floats.flushed(result, dtype)
    if dtype in numerics.chip.saturating_arithmetic and not (op.result or op.bitwise or op.chooses):
        return floats.saturated(result, dtype)
    if numerics.path is Path.FAST and op.absorbs_nan:
        any_nan = functools.reduce(operator.or_, (floats.is_nan(x, dtype) for x in operands))
        return floats.nan_where(any_nan, result, dtype)
    return result


def divides_by_zero(name: str, dtype: DType, *operands: jax.Array) -> jax.Array | None:
    """Return the lanes in which this op faults, or None for an op that cannot."""
    return operands[-1] == 0 if OPS[name].divides and not dtype.is_float else None


def _apply_to_floats(numerics: Numerics, op: Op, dtype: DType, operands: tuple[jax.Array, ...]) -> jax.Array:
    """Compute in a wider type, and round to `dtype`.

    Each wider type has over twice the precision of the next, so rounding arithmetic twice is harmless.
    """
    if op.bitwise:
        return floats.from_bits(op.bitwise(dtype, *map(floats.to_bits, operands)), dtype)
    # Arithmetic on a type of smaller range than float32 stays among float32's normal numbers.
    needs_subnormals = not numerics.in_float32 and dtype.bias >= F32.bias
    if dtype == F64 or (needs_subnormals and not op.unflushed):
        return _keeping_subnormals(op, dtype, operands)
    singles = [floats.to_float32(x, dtype) for x in operands]
    is_fast = numerics.path is Path.FAST
    if op.unflushed and needs_subnormals:
        result = op.unflushed(*singles)
    elif op.fast and is_fast and (can_underflow(dtype) or op.chooses):
        result = op.fast(*singles)
    elif op.single:
        result = op.single(*singles)
    elif is_fast:
        return _through_float64_guarded(op, dtype, singles)
    else:
        wide = op.on_float64(dtype)(*(x.astype(jnp.float64) for x in singles))
        result = floats.before_rounding(wide, dtype)
    if op.result:
        return result
    if is_fast:
        return floats.from_arithmetic(result, dtype)
    if dtype == F32:  # makes all NaNs alike, and keeps XLA from merging this op with the next
        return floats.nan_where(result != result, result, F32)
    return floats.from_float32(result, dtype)


def _through_float64_guarded(op: Op, dtype: DType, singles: list[jax.Array]) -> jax.Array:
    """Return the raw result on the fast path, with NaN where it is tiny or its bounds round apart."""
    operands = [x.astype(jnp.float64) for x in singles]
    if op.bounds:
        wide, other_bound = op.bounds(*operands)
    else:
        wide = op.on_float64(dtype)(*operands)
    single = floats.before_rounding(wide, dtype)
    if can_underflow(dtype):
        single = floats.nan_where(op.underflows(*singles) if op.underflows else _is_tiny(wide), single, F32)
    if op.bounds:
        other = floats.from_float32(floats.before_rounding(other_bound, dtype), dtype)
        single = floats.nan_where(floats.from_float32(single, dtype) != other, single, F32)
    return floats.from_float32(single, dtype)


def _keeping_subnormals(op: Op, dtype: DType, operands: tuple[jax.Array, ...]) -> jax.Array:
    """Compute in float64, with the conversions of `floats` in place of the hardware's."""
    result = op.on_float64(dtype)(*(floats.widen(x, dtype) for x in operands))
    if op.result:
        return result
    if op.single and dtype == BF16:  # rounded through float32, as on the fast path
        return floats.from_float32(floats.narrow(result, F32), dtype)
    return floats.narrow(result, dtype)


def _is_tiny(x: jax.Array) -> jax.Array:
    """Return where a float64 is below `TINY`, and would not be zero in float32."""
    magnitude = jnp.abs(x)
    rounds_to_zero = magnitude <= 2.0**-150
    return (magnitude < TINY) & ~rounds_to_zero
