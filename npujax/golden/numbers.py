"""NumPy arithmetic on the last bits of every element type."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from npujax.diagnostics import did_you_mean, error
from npujax.ops.dtypes import BOOL, BY_NUMPY, DTYPES, DType

Array = np.ndarray[Any, Any]

CHUNK = 1 << 15  # elements at a time, so that temporaries stay in the processor's cache

BY_WORD = {
    word.lower(): dtype
    for dtype in DTYPES
    for word in (dtype.name, dtype.numpy.name, dtype.numpy.name.replace("float", "fp", 1))
}


def dtype_named(word: str) -> DType:
    """Return the type with this name: NumPy's, MLIR's, or a short one such as fp16."""
    key = word.strip().lower()
    if key not in BY_WORD:
        raise error("usage", f"there is no element type {word!r}", help=did_you_mean(key, BY_WORD))
    return BY_WORD[key]


def dtype_of(array: Array) -> DType:
    if array.dtype not in BY_NUMPY:
        raise error("type", f"expected an array of real numbers, but found one of {array.dtype}")
    return BY_NUMPY[array.dtype]


def chunks(*arrays: Array, size: int = CHUNK) -> Iterator[tuple[int, list[Array]]]:
    """Yield the start and the parts of each chunk of equally large arrays, in row-major order."""
    flat = [np.asarray(array).reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, size):
        yield start, [array[start : start + size] for array in flat]


def map_chunks(function: Callable[..., Array], *arrays: Array, dtype: Any = bool) -> Array:
    """Return an elementwise function's flat result, with no temporary of full size."""
    result = np.empty(arrays[0].size, dtype)
    with np.errstate(invalid="ignore"):
        for start, parts in chunks(*arrays):
            result[start : start + CHUNK] = function(*parts)
    return result


def anywhere(test: Callable[[Array], Array], x: Array) -> bool:
    """Whether an elementwise test holds for some element."""
    return any(test(part).any() for _, (part,) in chunks(x))


def count_both(a: Array, b: Array) -> int:
    """Return at how many positions both masks are set."""
    return sum(int(np.count_nonzero(x & y)) for _, (x, y) in chunks(a, b))


def first_shared(a: Array, b: Array, count: int) -> Array:
    """Return the first `count` flat positions at which both masks are set, or as many as there are."""
    found: list[Array] = [np.zeros(0, np.intp)]
    for start, (x, y) in chunks(a, b, size=max(count, CHUNK)):
        found.append(start + np.flatnonzero(x & y))
        if sum(map(len, found)) >= count:
            break
    return np.concatenate(found)[:count]


def bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def wide(x: Array) -> Array:
    """Return `x` in float64."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(x, np.float64)


def converted(x: Array, dtype: Any) -> Array:
    """Convert to a wider type. For float16 a table is quicker than NumPy, most of all on subnormals."""
    if x.dtype == np.float16:
        x = _float16_values().take(bits(x))
    return x.astype(dtype, copy=False)


@functools.cache
def _float16_values() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def differ(a: Array, b: Array) -> Array:
    """Return where two arrays of one type have other bits. Any NaN is equal to any other."""
    with np.errstate(invalid="ignore"):
        return np.asarray((bits(a) != bits(b)) & ((a == a) | (b == b)))


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)


def least_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.bias)


def is_subnormal(x: Array) -> Array:
    size = np.abs(wide(x))
    return (size > 0) & (size < least_normal(dtype_of(x)))


def flushed(x: Array) -> Array:
    """Return `x` with each subnormal replaced by a zero of its sign."""
    sign = bits(x) & dtype_of(x).unsigned.numpy.type(1 << (8 * x.itemsize - 1))
    return np.where(is_subnormal(x), np.asarray(sign).view(x.dtype), x)


def ulp(x: Array, dtype: DType) -> Array:
    """Return the gap in `dtype` above the magnitude of each float64; 1 for an integer type."""
    if not dtype.is_float:
        return np.ones_like(x)
    exponent = np.frexp(np.maximum(np.abs(x), least_normal(dtype)))[1]
    return np.ldexp(1.0, exponent - 1 - dtype.fraction_bits)


def loses_digits(source: DType, target: DType) -> bool:
    """Whether a cast between these types may have to round."""
    if not target.is_float:
        return source.is_float and target != BOOL
    digits = source.fraction_bits if source.is_float else source.bits
    return digits > target.fraction_bits


def narrowed(x: Array, dtype: DType) -> Array:
    """Round floats to `dtype` once. ml_dtypes alone would round a float64 twice, through float32."""
    with np.errstate(all="ignore"):
        if x.itemsize == 8 and dtype.is_float and dtype.bits < 32:
            gap = ulp(x, dtype)
            x = np.rint(x / gap) * gap
        return np.asarray(x).astype(dtype.numpy, copy=False)


def distance(a: Array, g: Array) -> Array:
    """Return |a - g| in float64. Integers of one type are subtracted first, as float64 cannot hold all."""
    if a.dtype == g.dtype and a.dtype.kind in "iu":
        return wide(bits(np.asarray(np.maximum(a, g))) - bits(np.asarray(np.minimum(a, g))))
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(wide(a) - wide(g)))


def ulps_apart(a: Array, g: Array) -> Array:
    """Return the distance between `a` and the golden `g`, in ULP at `g` of the type of `a`.

    Two NaNs, or two equal infinities, are 0 apart. Either is infinitely far from anything else.
    """
    dtype = dtype_of(a)
    with np.errstate(all="ignore"):
        apart = distance(a, g) / ulp(wide(g), dtype)
    return np.where(np.isfinite(apart), apart, np.where(differ(a, narrowed(g, dtype)), np.inf, 0.0))


def nudged(x: Array, steps: int) -> Array:
    """Return each finite, non-zero float moved by so many ULP: away from zero if `steps` is positive."""
    size = np.abs(wide(x))
    dtype = dtype_of(x)
    can_move = (size > abs(steps) * ulp(np.zeros(()), dtype)) & (size < largest(dtype) / 2)
    moved = np.asarray(bits(x) + np.asarray(steps).astype(dtype.unsigned.numpy)).view(x.dtype)
    return np.where(can_move, moved, x)
