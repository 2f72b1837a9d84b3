"""The sums that a device gives if it keeps its running total in a narrow type."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.numbers import Array
from npujax.ops.dtypes import BF16, F16, DType

NARROW_TYPES = (F16, BF16)
_PIECES = (1, 16, 32, 64, 128, 256, 512, 1024)  # terms that are added to the total at a time
_MOST_STEPS = 1 << 15
_MOST_WORK = 1 << 27  # steps, times the elements of the result


@dataclass(frozen=True)
class Accumulator:
    """Sums each piece of the terms in float32, and adds that to a total of a narrow type."""

    dtype: DType
    piece: int
    rounds_pieces: bool  # to the narrow type, before they are added

    def words(self, terms: int) -> str:
        name = self.dtype.numpy.name
        if self.piece >= terms:
            return f"is rounded to {name}"
        each = "term by term" if self.piece == 1 else f"{self.piece:,} terms at a time"
        return f"accumulates in {name}, {each}"

    def total(self, partial_sum: Callable[[slice], Array], terms: int, start: Array) -> Array:
        with np.errstate(all="ignore"):
            total = numbers.narrowed(start, self.dtype)
            for first in range(0, terms, self.piece):
                part = partial_sum(slice(first, first + self.piece))
                if self.rounds_pieces:
                    part = numbers.narrowed(part, self.dtype)
                total = numbers.narrowed(numbers.wide(total) + numbers.wide(part), self.dtype)
        return total


def accumulators(dtype: DType, terms: int, results: int, tile: int | None = None) -> Iterator[Accumulator]:
    """Yield the usual ways to accumulate that many terms in `dtype`, save those that take too long."""
    for piece in dict.fromkeys((*_PIECES, tile or terms)):
        steps = -(-terms // piece)
        if 1 < steps <= _MOST_STEPS and steps * results <= _MOST_WORK:
            yield Accumulator(dtype, piece, rounds_pieces=True)
            yield Accumulator(dtype, piece, rounds_pieces=False)
    yield Accumulator(dtype, terms, rounds_pieces=False)
