"""Decisions that rest on an uncertain float: an integer, a comparison, the position of a maximum.

Their results decide addresses and branches, so they cannot be intervals. Each run takes one outcome of every
such decision, and the caller unites the results of several runs.
A sample run goes further, and narrows every float to one value.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops import floats
from npujax.ops.dtypes import DType
from npujax.ops.intervals.values import Interval, point, ulp
from npujax.ops.modes import Rounding

ENDS = 2  # run 0 takes every low outcome and run 1 every high one; later runs mix them
MANY = 64
COHERENT_SAMPLES = 4  # in these first sample runs, each function errs one way in all its elements

_EQUALITIES = frozenset({"eq", "ne", "one", "ueq"})


@dataclass(eq=False)
class Choice:
    """Which run this is. While the run is traced, it also learns how many runs the program needs."""

    number: jax.Array
    is_sample: bool = False
    runs_needed: int = 1  # if these all agree, no decision was uncertain
    selects: bool = False  # whether it picks among values, so that results between two outcomes are wrong
    ops_traced: int = 0

    def _needs(self, runs: int, *, selects: bool = False) -> None:
        self.runs_needed = max(self.runs_needed, runs)
        self.selects |= selects

    def _hash(self, x: Interval) -> jax.Array:
        """Return bits that look random. Equal intervals get equal bits, as equal values round alike."""
        bits = floats.to_bits(x.low) + floats.to_bits(x.high) * np.uint64(3)
        bits += (self.number >> 1).astype(jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            bits = (bits ^ bits >> 31) * np.uint64(factor)
        # Each odd run does the opposite of the one before, so that both sides of a lone choice are seen.
        return jnp.where(self.number & 1 == 1, ~bits, bits) >> 32

    def _takes_high(self, x: Interval) -> jax.Array:
        self._needs(ENDS)
        return jnp.where(self.number < ENDS, self.number == 1, self._hash(x) & 1 == 1)

    def _share(self, x: Interval) -> jax.Array:
        """Return a number from 0 to 1 that looks random."""
        return (self._hash(x) >> 1 & 1023).astype(jnp.float64) / 1023

    def settled(self, encoded: jax.Array) -> jax.Array:
        """In a sample run, return either end of a sum or a constant. Otherwise return the whole interval."""
        if not self.is_sample:
            return encoded
        x = Interval.of(encoded)
        is_high = jnp.where(self.number < ENDS, self.number == 1, self._hash(x) & 1 == 1)
        return point(jnp.where(is_high, x.high, x.low))

    def after_rounding(self, x: Interval, dtype: DType) -> Interval:
        """In a sample run, replace a rounding by an error of up to half an ULP to either side."""
        if not self.is_sample:
            return x
        noise = (self._share(x) - 0.5) * ulp(x.middle, dtype)
        value = jnp.where(x.is_point, x.low, x.middle + noise * (self.number >= COHERENT_SAMPLES))
        return Interval(value, value)

    def after_function(self, x: Interval) -> Interval:
        """In a sample run, take the largest error that an approximated function may have."""
        if not self.is_sample:
            return x
        place = jnp.float64(self.ops_traced)
        of_this_op = jnp.where(
            self.number < ENDS, self.number == 1, self._hash(Interval(place, place)) & 1 == 1
        )
        is_outward = jnp.where(self.number < COHERENT_SAMPLES, of_this_op, self._hash(x) & 1 == 1)
        value = jnp.where(is_outward == (x.middle > 0), x.high, x.low)
        return Interval(value, value)

    def end(self, x: Interval) -> jax.Array:
        """Return one end, for a decision that only grows or only falls with its operand."""
        return jnp.where(self._takes_high(x), x.high, x.low)

    def bits_of(self, x: Interval, dtype: DType) -> jax.Array:
        """Return one end, whose bits are to be read. They may become a float again, and go on to anything.

        Bits cannot hold higher precision, so the end is rounded outwards.
        """
        self._needs(MANY)
        if self.is_sample:
            return x.low
        low = floats.widen(floats.narrow(x.low, dtype, Rounding.FLOOR), dtype)
        high = floats.widen(floats.narrow(x.high, dtype, Rounding.CEIL), dtype)
        return jnp.where(self._takes_high(x), high, low)

    def any_value(self, x: Interval) -> jax.Array:
        """Return a value, for a decision among many operands, such as a sort. Two runs prove nothing."""
        self._needs(MANY, selects=True)
        # Equal intervals may hold different values, so each element's position takes part in its choice.
        places = jnp.arange(x.low.size, dtype=jnp.float64).reshape(x.low.shape)
        salted = Interval(x.low, places)
        inside = x.low + 2 * x.radius * self._share(salted)
        end = jnp.where(self._takes_high(salted), x.high, x.low)
        return jnp.where((self.number % 4 == 3) & jnp.isfinite(inside), inside, end)

    def compared(self, name: str, a: Interval, b: Interval) -> tuple[jax.Array, jax.Array]:
        """Return the operands of a comparison, each at the end that this run's outcome needs."""
        self._needs(ENDS, selects=True)
        high = self._takes_high(Interval(a.low + b.high, a.high - b.low))
        left = jnp.where(high, a.high, a.low)
        right = jnp.where(high, b.low, b.high)
        if name in _EQUALITIES:
            shared = jnp.maximum(a.low, b.low)
            may_be_equal = shared <= jnp.minimum(a.high, b.high)
            takes_shared = may_be_equal & ~high
            apart = a.high != b.low
            left = jnp.where(takes_shared, shared, jnp.where(apart, a.high, a.low))
            right = jnp.where(takes_shared, shared, jnp.where(apart, b.low, b.high))
        # Equal intervals are one value met twice, as in `x == max(x)`.
        is_same = (a.low == b.low) & (a.high == b.high)
        return left, jnp.where(is_same, left, right)

    def keys_for_extreme(self, x: Interval, axis: int, *, largest: bool) -> jax.Array:
        """Return values whose extreme along `axis` is the next of the elements that may be the extreme."""
        self._needs(ENDS, selects=True)
        best, worst = (x.high, x.low) if largest else (-x.low, -x.high)
        threshold = jnp.max(worst, axis, keepdims=True, where=worst == worst, initial=-jnp.inf)
        may_win = best >= threshold
        rank = jnp.cumsum(may_win, axis, jnp.int32) - 1
        count = jnp.maximum(jnp.sum(may_win, axis, jnp.int32, keepdims=True), 1)
        favoured = may_win & (rank == self.number % count)
        keys = jnp.where(favoured, best, worst)
        return keys if largest else -keys
