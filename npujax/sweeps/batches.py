"""Runs the cases of one bucket, several to a call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.golden.numbers import Array
from npujax.ops.faults import NO_FAULT, Outcome
from npujax.ops.numerics import Numerics
from npujax.runtime.attempts import Attempts

Shape = tuple[int, ...]
# Traces one case, given its padded arrays and the run-time values of its sizes.
Computation = Callable[[Numerics, Sequence[jax.Array], Sequence[jax.Array]], Outcome]


class Member(NamedTuple):
    """One case of a batch."""

    arrays: Sequence[Array]
    numbers: Sequence[int] = ()  # the integers that a padded program takes at run time: true sizes and tiles
    result_shapes: Sequence[Shape] | None = None  # None if the results are not padded
    is_empty: bool = False  # whether any tensor of the program has no elements


@dataclass(frozen=True)
class CaseOutcome:
    results: tuple[Array, ...]
    fault: Diagnostic | None


class Batched:
    """A computation under `vmap`. As in a single call, the exact path is compiled only if it is needed."""

    def __init__(
        self, computation: Computation, numerics: Numerics, padded_shapes: Sequence[Shape], size: int
    ) -> None:
        self._padded_shapes = padded_shapes
        self._size = size

        def batch(numerics: Numerics, *arguments: Any) -> Outcome:
            def one(arrays: Sequence[jax.Array], numbers: jax.Array) -> Outcome:
                return computation(numerics, arrays, list(numbers))

            if size > 1:
                return jax.vmap(one)(*arguments)
            # A batch of one skips vmap, which would turn every dynamic slice into a slower gather.
            return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], arguments)))

        self._attempts = {fast: Attempts(batch, numerics, may_repeat=fast) for fast in (False, True)}

    def __call__(self, members: Sequence[Member]) -> Iterator[CaseOutcome]:
        for start in range(0, len(members), self._size):
            yield from self._run(members[start : start + self._size])

    def _run(self, members: Sequence[Member]) -> Iterator[CaseOutcome]:
        arrays = [
            _stacked([member.arrays[n] for member in members], padded, self._size)
            for n, padded in enumerate(self._padded_shapes)
        ]
        spare = [members[0]] * (self._size - len(members))
        numbers = np.array([member.numbers for member in (*members, *spare)], np.int32)
        # The fast path starts a NaN-ignoring reduce from an infinity. That is wrong only for an empty reduce.
        may_be_fast = not any(member.is_empty for member in members)
        with jax.enable_x64(True):
            outcome = self._attempts[may_be_fast].now(arrays, numbers)
        outcome = jax.tree.map(np.asarray, outcome)
        results = outcome.results
        faults = outcome.faults
        for number, member in enumerate(members):
            shapes = member.result_shapes or [result.shape[1:] for result in results]
            padded = [result[number, ...] for result in results]
            unpadded = [x[(*map(slice, shape), ...)] for x, shape in zip(padded, shapes, strict=True)]
            fault = None
            if faults is not None and faults.site[number] != NO_FAULT:
                fault = faults.describe(int(faults.site[number]), faults.details[number].tolist())
            yield CaseOutcome(tuple(np.array(result) for result in unpadded), fault)


def _stacked(arrays: Sequence[Array], padded: Shape, size: int) -> Array:
    """Pad one argument of each case to the shape `padded`, and stack them into a batch of `size`.

    The padding repeats the last element along each axis, and spare places repeat the first case. So they
    bring in no new value that could send the batch down the slow exact path.
    """
    batch = np.empty((size, *padded), arrays[0].dtype)
    for number, array in enumerate(arrays):
        place = batch[number, ...]
        true = list(map(slice, array.shape))
        if not array.size:
            place[...] = 1
            continue
        place[tuple(true)] = array
        for axis in reversed(range(array.ndim)):
            extent = array.shape[axis]
            if extent < padded[axis]:
                place[(*true[:axis], slice(extent, None))] = place[(*true[:axis], slice(extent - 1, extent))]
    batch[len(arrays) :] = batch[0]
    return batch
