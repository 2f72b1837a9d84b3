"""Applies a row of the op tables to held values, on any path."""

import functools
import operator

import jax
import jax.numpy as jnp

from npujax.ops import arithmetic, comparisons, floats, integers, library
from npujax.ops.dtypes import BF16, BOOL, F32, F64, DType
from npujax.ops.numerics import TINY, Numerics, Path
from npujax.ops.op import Op

OPS = {op.name: op for table in (arithmetic, comparisons, integers, library) for op in table.OPS}


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # so that each recipe is traced once
def apply(numerics: Numerics, name: str, dtype: DType, *operands: jax.Array) -> jax.Array:
    """Apply op `name` to held operands of type `dtype`, which broadcast against each other.

    The caller reports the lanes of `divides_by_zero`, and on the FAST path those of `Numerics.doubts`.
    """
    op = OPS[name]
    operands = tuple(jnp.broadcast_arrays(*operands))
    if not dtype.is_float:
        assert op.integer is not None, f"{name} takes no integers"
        if dtype == BOOL:  # one-bit arithmetic, read as unsigned
            result = op.integer(*(x.astype(jnp.uint8) for x in operands))
            return result if op.result else (result & 1).astype(bool)
        return op.integer(*operands)
    assert op.real is not None, f"{name} takes no floats"
    if numerics.path is Path.SMOOTH:
        exact = apply(numerics.exact, name, dtype, *(numerics.unsmooth(x, dtype) for x in operands))
        return exact if op.result else numerics.smooth(exact, op.real(*operands), dtype)
    flushes = name in numerics.chip.flushing_ops
    operands = tuple(floats.flushed(x, dtype) for x in operands) if flushes else operands
    result = _apply_to_floats(numerics, op, numerics.computed_in(dtype), operands)
    result = floats.flushed(result, dtype) if flushes else result
    if dtype in numerics.chip.saturating_arithmetic and not (op.result or op.bitwise or op.chooses):
        return floats.saturated(result, dtype)
    if numerics.path is Path.FAST and op.absorbs_nan:
        any_nan = functools.reduce(operator.or_, (floats.is_nan(x, dtype) for x in operands))
        return floats.nan_where(any_nan, result, dtype)
    return result


def divides_by_zero(name: str, dtype: DType, *operands: jax.Array) -> jax.Array | None:
    """The lanes in which this op faults, or None for an op that cannot."""
    return operands[-1] == 0 if OPS[name].divides and not dtype.is_float else None


def _apply_to_floats(numerics: Numerics, op: Op, dtype: DType, operands: tuple[jax.Array, ...]) -> jax.Array:
    if op.bitwise:
        return floats.from_bits(op.bitwise(dtype, *map(floats.to_bits, operands)), dtype)
    in_float64 = (dtype != F64 and op.short) or op.exact or op.real
    assert in_float64 is not None
    is_fast = numerics.path is Path.FAST
    # Arithmetic on a type of smaller range than float32 stays among float32's normal numbers.
    may_flush = dtype == F64 or not (numerics.in_float32 or dtype.bias < F32.bias)
    singles = [] if may_flush else [floats.to_float32(x, dtype) for x in operands]
    if op.single and not may_flush:
        result = (op.fast if op.fast and is_fast else op.single)(*singles)
        if op.result:
            return result
        # Float32 has over twice the precision of the narrower types, so rounding again is harmless.
        return floats.from_float32(result if is_fast or dtype != F32 else _guarded(result), dtype)
    wide = (
        [floats.widen(x, dtype) for x in operands] if may_flush else [x.astype(jnp.float64) for x in singles]
    )
    result = in_float64(*wide)  # and so has float64 beside float32
    if op.result:
        return result
    if op.single and dtype == BF16:
        return floats.from_float32(floats.narrow(result, F32), dtype)
    if dtype == F32 and not may_flush:
        return _fast_narrow(result) if is_fast else _guarded(result.astype(jnp.float32))
    return numerics.admit(floats.narrow(result, dtype), dtype)


def _guarded(x: jax.Array) -> jax.Array:
    """Makes every NaN the same, and keeps XLA from merging the op that gave `x` with the next one."""
    return floats.nan_where(x != x, x, F32)


def _fast_narrow(x: jax.Array) -> jax.Array:
    magnitude = jnp.abs(x)
    rounds_to_zero = magnitude <= 2.0**-150
    return jnp.where((magnitude < TINY) & ~rounds_to_zero, jnp.nan, x.astype(jnp.float32))
