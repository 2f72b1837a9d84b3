"""Computes the sums that a device gives if it keeps its running total in a narrow type."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.ops.dtypes import BF16, F16, DType
from npujax.ops.sizes import ceil_div

NARROW_TYPES = (F16, BF16)
_CHUNKS = (1, 16, 32, 64, 128, 256, 512, 1024)  # terms that are added to the total at a time
_MOST_STEPS = 1 << 15
_MOST_WORK = 1 << 27  # the limit on the number of steps times the number of results


@dataclass(frozen=True)
class Accumulator:
    """Sums each chunk of the terms in float32, and adds that to a total of a narrow type."""

    dtype: DType
    chunk: int
    rounds_chunks: bool  # whether each chunk's sum is rounded to the narrow type before it is added

    def words(self, terms: int) -> str:
        """Return a phrase for a sum of this many terms, such as "accumulates in float16, term by term"."""
        name = self.dtype.numpy.name
        if self.chunk >= terms:
            return f"is rounded to {name}"
        each = "term by term" if self.chunk == 1 else f"{self.chunk:,} terms at a time"
        return f"accumulates in {name}, {each}"

    def total(self, partial_sum: Callable[[slice], Array], terms: int, start: Array) -> Array:
        """Return `start` plus all the terms. `partial_sum` gives the float32 sum of a slice of them."""
        with np.errstate(all="ignore"):
            total = numbers.narrowed(start, self.dtype)
            for first in range(0, terms, self.chunk):
                part = partial_sum(slice(first, first + self.chunk))
                if self.rounds_chunks:
                    part = numbers.narrowed(part, self.dtype)
                total = numbers.narrowed(numbers.wide(total) + numbers.wide(part), self.dtype)
        return total


def accumulators(dtype: DType, terms: int, results: int, tile: int | None = None) -> Iterator[Accumulator]:
    """Yield the usual ways to accumulate in `dtype`, except those that would take too long to try.

    There are `results` sums of `terms` terms each. `tile` is one more chunk size to try.
    """
    for chunk in dict.fromkeys((*_CHUNKS, tile or terms)):
        steps = ceil_div(terms, chunk)
        if 1 < steps <= _MOST_STEPS and steps * results <= _MOST_WORK:
            yield Accumulator(dtype, chunk, rounds_chunks=True)
            yield Accumulator(dtype, chunk, rounds_chunks=False)
    yield Accumulator(dtype, terms, rounds_chunks=False)
