"""Runs the cases of one bucket, several to a call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.golden.numbers import Array
from npujax.ops.faults import NO_FAULT, Outcome
from npujax.ops.numerics import Numerics, Path

Shape = tuple[int, ...]
# Traces one case, given its padded arrays and the run-time values of its sizes.
Computation = Callable[[Numerics, Sequence[jax.Array], Sequence[jax.Array]], Outcome]


class Member(NamedTuple):
    arrays: Sequence[Array]
    numbers: Sequence[int] = ()
    result_shapes: Sequence[Shape] | None = None  # None if the results are not padded
    is_empty: bool = False


@dataclass(frozen=True)
class Ran:
    results: tuple[Array, ...]
    fault: Diagnostic | None


class Batched:
    """A computation under `vmap`. As in a single call, the careful path is compiled only if it is needed."""

    def __init__(
        self, computation: Computation, numerics: Numerics, rooms: Sequence[Shape], size: int
    ) -> None:
        self._rooms, self._size = rooms, size
        self._may_be_fast = not numerics.float64 and not numerics.chip.saturates

        def on(path: Path) -> Callable[..., Outcome]:
            def one(arrays: Sequence[jax.Array], numbers: jax.Array) -> Outcome:
                return computation(numerics.on(path), arrays, list(numbers))

            def alone(*batch: jax.Array) -> Outcome:  # under vmap, every dynamic slice is a gather
                return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], batch)))

            return jax.jit(jax.vmap(one) if size > 1 else alone)

        self._on = functools.cache(on)

    def __call__(self, members: Sequence[Member]) -> Iterator[Ran]:
        for start in range(0, len(members), self._size):
            yield from self._run(members[start : start + self._size])

    def _run(self, members: Sequence[Member]) -> Iterator[Ran]:
        arrays = [
            _stacked([member.arrays[n] for member in members], room, self._size)
            for n, room in enumerate(self._rooms)
        ]
        spare = [members[0]] * (self._size - len(members))
        numbers = np.array([member.numbers for member in (*members, *spare)], np.int32)
        # The fast path starts a NaN-ignoring reduce from an infinity, which only a reduce of nothing shows.
        is_fast = self._may_be_fast and not any(member.is_empty for member in members)
        with jax.enable_x64(True):
            outcome = self._on(Path.FAST if is_fast else Path.CAREFUL)(arrays, numbers)
            if outcome.doubt is not None and np.asarray(outcome.doubt).any():
                outcome = self._on(Path.CAREFUL)(arrays, numbers)
        results, faults, _ = jax.tree.map(np.asarray, outcome)
        for number, member in enumerate(members):
            shapes = member.result_shapes or [result.shape[1:] for result in results]
            own = (
                x[number, ...][(*map(slice, shape), ...)] for x, shape in zip(results, shapes, strict=True)
            )
            fault = None
            if faults is not None and faults.site[number] != NO_FAULT:
                fault = faults.describe(int(faults.site[number]), faults.details[number].tolist())
            yield Ran(tuple(np.array(result) for result in own), fault)


def _stacked(arrays: Sequence[Array], room: Shape, size: int) -> Array:
    """Padding repeats the edge, so it raises no doubt that the true elements would not."""
    batch = np.empty((size, *room), arrays[0].dtype)
    for number, array in enumerate(arrays):
        place, true = batch[number, ...], list(map(slice, array.shape))
        if not array.size:
            place[...] = 1
            continue
        place[tuple(true)] = array
        for axis in reversed(range(array.ndim)):
            if (extent := array.shape[axis]) < room[axis]:
                place[(*true[:axis], slice(extent, None))] = place[(*true[:axis], slice(extent - 1, extent))]
    batch[len(arrays) :] = batch[0]
    return batch
