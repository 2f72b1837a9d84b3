"""Sums and products of matrices on intervals, in any order that a device may add them in.

The worst case of n roundings is n times one, which would hide whole terms of a long sum. But roundings
scatter, so they are taken to grow with the root of n, with a margin of six standard deviations.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.batching import anywhere
from npujax.ops.dtypes import F32, F64, DType
from npujax.ops.intervals import values
from npujax.ops.intervals.values import Interval

_DEVIATIONS = 6.0
# A running sum of n terms errs by about a quarter of sqrt(n) roundings of its largest partial sum.
_RUNNING = _DEVIATIONS * 0.27
_SORTED = _DEVIATIONS * 0.15  # the same, for terms of mixed signs in the worst order, by their magnitudes
_TREE = 4.0  # roundings of the summed magnitudes, for pairwise and blocked orders
_ROOTS = 4.0  # in a random order, a partial sum strays by at most so many roots of the summed squares
# In 16 bits, a long running sum loses whole terms, which is a fault. These allow what a short one loses.
_NARROW_RUN = 500
_NARROW_OF_PEAK = 7.0
_NARROW_OF_DRIFT = 32.0  # roundings of the part of a sum that does not cancel
_MOST_LOST = 2.0**-6
# No order but a plain one is excused for more than this share of an average term.
_OF_A_TERM = 1 / 8

Product = Callable[[jax.Array, jax.Array], jax.Array]


class Terms(NamedTuple):
    """What the rounding error of a sum depends on."""

    length: jax.Array | int
    magnitude: jax.Array  # the sum of their absolute values
    squares: jax.Array
    peak: jax.Array  # the largest partial sum, as far as it is known
    repeats: jax.Array | float = 0.0  # how many equal their neighbour: those round alike, and do not scatter
    absorbed: jax.Array | float = 0.0  # the magnitude of those too small to change a running sum
    are_whole: jax.Array | bool = False


def rounding_error(terms: Terms, dtype: DType) -> jax.Array:
    """Return how far adding the terms in `dtype` may move their sum."""
    unit = values.unit_roundoff(dtype)
    roundings = jnp.maximum(jnp.asarray(terms.length, jnp.float64) - 1, 0)
    scatter = jnp.sqrt(roundings * (1 + terms.repeats))
    straying = _ROOTS * jnp.sqrt(terms.squares)
    peak = jnp.minimum(terms.peak + straying, terms.magnitude)
    running = _RUNNING * scatter * unit * peak + terms.absorbed
    if dtype.bits < 32:
        # A longer sum goes in blocks, whose errors cancel in part.
        drift = jnp.maximum(terms.peak - straying, 0.0) / jnp.maximum(roundings / _NARROW_RUN, 1.0)
        most = jnp.minimum(unit * (_NARROW_OF_PEAK * peak + _NARROW_OF_DRIFT * drift), _MOST_LOST * peak)
        error = jnp.minimum(jnp.maximum(running, _TREE * unit * peak), most)
    else:
        any_order = jnp.minimum(_SORTED * scatter * unit, _OF_A_TERM / (roundings + 1))
        error = jnp.maximum(running, jnp.maximum(any_order, _TREE * unit) * terms.magnitude)
    worst_case = roundings * unit * terms.magnitude
    is_exact = terms.are_whole & (terms.magnitude * unit <= 1)
    return jnp.where(is_exact, 0.0, jnp.minimum(error, worst_case))


def _widened(exact: Interval, error: jax.Array, dtype: DType) -> Interval:
    error = jnp.where(jnp.isfinite(error), error, 0.0)
    return values.maybe_rounded(Interval(exact.low - error, exact.high + error), dtype)


def _are_whole(x: Interval) -> jax.Array:
    return x.is_point & (jnp.floor(x.low) == x.low)


def _repeats_along_last(x: jax.Array) -> jax.Array:
    """Return which elements equal the one before them and are not zero."""
    equal = (x[..., 1:] == x[..., :-1]) & (x[..., 1:] != 0)
    return jnp.concatenate([jnp.zeros_like(x[..., :1], bool), equal], -1)


def _largest_partial_sum(x: jax.Array) -> jax.Array:
    """Estimate the largest partial sum along the last axis, from the ends of 16 segments."""
    segments = min(16, x.shape[-1])
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % segments)])
    partial = padded.reshape(*x.shape[:-1], segments, -1).sum(-1).cumsum(-1)
    # A sum may also run from the far end.
    return jnp.maximum(jnp.abs(partial), jnp.abs(partial[..., -1:] - partial)).max(-1)


def summed(encoded: jax.Array, dtype: DType, axes: Sequence[int]) -> jax.Array:
    """Add along `axes`. Zeros take no part, so they may pad the terms."""
    kept = [size for axis, size in enumerate(encoded.shape) if axis not in axes]
    count = math.prod(encoded.shape[axis] for axis in axes)
    if not count * math.prod(kept):
        return jnp.zeros(kept, encoded.dtype)
    x = Interval.of(jnp.moveaxis(encoded, axes, range(-len(axes), 0)).reshape(*kept, count))
    middle = x.middle
    size = jnp.abs(middle)
    peak = _largest_partial_sum(middle)
    is_absorbed = size < values.unit_roundoff(dtype) * peak[..., None]
    terms = Terms(
        length=((x.low != 0) | (x.high != 0)).sum(-1),
        magnitude=size.sum(-1),
        squares=(size * size).sum(-1),
        peak=peak,
        repeats=_repeats_along_last(middle).sum(-1, dtype=jnp.float64),
        absorbed=jnp.where(is_absorbed, size, 0.0).sum(-1),
        are_whole=_are_whole(x).all(-1),
    )
    return _widened(Interval(x.low.sum(-1), x.high.sum(-1)), rounding_error(terms, dtype), dtype).encoded


def prefix_sums(encoded: jax.Array, dtype: DType, axis: int) -> jax.Array:
    """Return the sum of each prefix along `axis`."""
    x = Interval.of(jnp.moveaxis(encoded, axis, -1))
    middle = x.middle
    terms = Terms(
        length=jnp.arange(1, middle.shape[-1] + 1),
        magnitude=jnp.abs(middle).cumsum(-1),
        squares=(middle * middle).cumsum(-1),
        peak=lax.cummax(jnp.abs(middle.cumsum(-1)), middle.ndim - 1),
        repeats=_repeats_along_last(middle).cumsum(-1, dtype=jnp.float64),
        are_whole=(~_are_whole(x)).cumsum(-1) == 0,
    )
    sums = _widened(Interval(x.low.cumsum(-1), x.high.cumsum(-1)), rounding_error(terms, dtype), dtype)
    return jnp.moveaxis(sums.encoded, -1, axis)


def scattered_sums(cells: jax.Array, addresses: jax.Array, encoded: jax.Array, dtype: DType) -> jax.Array:
    """Add each term to the cell at its address, as atomics do. An address outside the cells is left out."""

    def added(start: jax.Array, each: jax.Array) -> jax.Array:
        return start.at[addresses].add(each.astype(start.dtype), mode="drop", wrap_negative_indices=False)

    old = Interval.of(cells)
    x = Interval.of(encoded)
    zeros = jnp.zeros(cells.shape)
    updates = added(zeros, jnp.ones(addresses.shape))
    magnitude = added(jnp.abs(old.middle), jnp.abs(x.middle))
    terms = Terms(
        length=updates + 1,
        magnitude=magnitude,
        squares=zeros,
        peak=magnitude,  # any order may happen
        repeats=added(zeros, _repeats_among(x.middle, (addresses >= 0) & (addresses < cells.size))),
        are_whole=_are_whole(old) & (added(zeros, ~_are_whole(x)) == 0),
    )
    exact = Interval(added(old.low, x.low), added(old.high, x.high))
    return jnp.where(updates > 0, _widened(exact, rounding_error(terms, dtype), dtype).encoded, cells)


def _repeats_among(terms: jax.Array, counts: jax.Array) -> jax.Array:
    """Return where a term equals the last one before it that counts. The others may hold anything."""
    places = lax.iota(jnp.int32, terms.size)
    last = lax.cummax(jnp.where(counts, places, -1))
    previous = jnp.append(-1, last[:-1])
    pairs = jnp.stack([terms[previous], terms], axis=-1)
    return _repeats_along_last(pairs)[:, 1] & (previous >= 0)


def summed_products(
    product: Product,
    count: int | jax.Array,
    factors: Sequence[jax.Array],
    addends: Sequence[jax.Array],
    dtype: DType,
) -> jax.Array:
    """Return `product` of two factors, which adds `count` terms for each element, plus the addends.

    It accumulates in float32, and the total may then be rounded to `dtype`.
    """
    a, b = map(Interval.of, factors)
    others = [Interval.of(addend) for addend in addends]
    total = product(a.middle, b.middle) + sum(x.middle for x in others)
    magnitude = product(jnp.abs(a.middle), jnp.abs(b.middle))
    squares = product(a.middle**2, b.middle**2)
    are_alike = magnitude**2 > 0.999 * count * squares
    terms = Terms(
        length=count + len(addends) + 1,  # the products round too
        magnitude=magnitude + sum(jnp.abs(x.middle) for x in others),
        squares=squares,
        peak=jnp.abs(total) + sum(jnp.abs(x.middle) for x in others),
        repeats=jnp.where(are_alike, count, 0.0),
        are_whole=jnp.stack([_are_whole(x).all() for x in (a, b, *others)]).all(),
    )
    of_a = _spread(product, count, a, b.middle, total)
    of_b = _spread(lambda x, y: product(y, x), count, b, a.middle, total)
    of_both = _if_uncertain(b, lambda: product(a.radius, b.radius), total)
    exact = Interval.around(total, of_a + of_b + of_both + sum(x.radius for x in others))
    accumulator = F64 if dtype == F64 else F32
    accumulated = _widened(exact, rounding_error(terms, accumulator), accumulator)
    return values.maybe_rounded(accumulated, dtype).encoded


def _if_uncertain(x: Interval, compute: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    """Return `compute()`, or zeros if `x` is exact, as most factors are: they are inputs."""
    return lax.cond(anywhere(x.radius > 0), compute, lambda: jnp.zeros_like(like))


def _spread(
    product: Product, count: int | jax.Array, x: Interval, other: jax.Array, like: jax.Array
) -> jax.Array:
    """Return how far the uncertainty of `x` moves its product with `other`.

    Its elements may all shift or grow together, and beyond that they scatter. The worst case, in which each
    errs with the sign of its partner, would leave nothing to check after three layers of a network.
    """

    def compute() -> jax.Array:
        radius = x.radius
        worst_case = product(radius, jnp.abs(other))
        scattered = _DEVIATIONS * jnp.sqrt(product(radius**2, other**2))
        shifted = jnp.abs(product(radius, other))
        grown = jnp.abs(product(radius * jnp.sign(x.middle), other))
        likely = jnp.fmin(worst_case, scattered + jnp.maximum(shifted, grown))
        return jnp.where(count <= _DEVIATIONS**2, worst_case, likely)

    return _if_uncertain(x, compute, like)
