"""Gives each buffer an address in UB, as the compiler's pass PlanMemory does.

A result first takes over the storage of an input that dies at its instruction. The storages are then placed
by first fit, those of transfers first. If that overflows, a search with backtracking tries again. Whether the
kernel fits depends on these details, so the model follows them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.autoschedule.allocation.program import Block, Buffer, Instruction, Unit
from npujax.memory.layout import aligned

_ATTEMPTS = 20
_Chooser = Callable[[Sequence[Buffer]], Buffer]


@dataclass(frozen=True)
class Placement:
    buffers: tuple[Buffer, ...]  # these share the range: each overwrites the one before
    offset: int
    size: int


@dataclass(eq=False)
class _Storage:
    """Buffers that follow each other in one place."""

    buffers: list[Buffer]
    life: int  # a bit mask: bit t is set if it is live at instruction t
    units: set[Unit] = field(default_factory=set)  # the units that touch it, other than the vector unit

    @property
    def size(self) -> int:
        return aligned(self.buffers[0].size)


class _Stretch(NamedTuple):
    """A range of UB up to the start of the next stretch, with the moments at which it is in use."""

    start: int
    life: int = 0
    has_transfers: bool = False


class _Lifetimes:
    """The first and last moment at which each buffer is used, where moments count instructions.

    A buffer from outside a loop lives until the loop ends, since the next iteration uses it again.
    """

    def __init__(self, program: Block) -> None:
        self.steps: list[tuple[int, Instruction]] = []
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._now = 0
        self._visit(program)
        found = ((step, self._overwritable(now, step)) for now, step in self.steps)
        self.in_place = {step.writes[0]: dying for step, dying in found if dying}
        self.loaded = {buffer for _, step in self.steps if step.unit is Unit.DMA for buffer in step.writes}
        self.units: dict[Buffer, set[Unit]] = {buffer: set() for buffer in self.first}
        for _, step in self.steps:
            if step.unit is not Unit.VECTOR:
                for buffer in (*step.reads, *step.writes):
                    self.units[buffer].add(step.unit)

    def least_needed(self) -> int:
        """Return a lower bound on the bytes needed, whichever inputs are overwritten."""
        spans = []
        for buffer, first in self.first.items():
            start = first + 1 if buffer in self.in_place else first
            spans.append((start, self.last[buffer], aligned(buffer.size) * buffer.copies))
        return _peak(spans)

    def _overwritable(self, now: int, step: Instruction) -> list[Buffer]:
        """Return the inputs whose storage a new result may take over, oldest first."""
        if not step.may_overwrite or self.first[step.writes[0]] != now:
            return []
        dying = (old for old in dict.fromkeys(step.may_overwrite) if self.last[old] == now)
        return sorted((old for old in dying if old.size >= step.writes[0].size), key=self.first.__getitem__)

    def _visit(self, block: Block) -> set[Buffer]:
        start = self._now
        touched = set()
        for step in block.steps:
            self._now += 1
            if isinstance(step, Block):
                touched |= self._visit(step)
                continue
            self.steps.append((self._now, step))
            for buffer in (*step.reads, *step.writes, *step.scratch):
                self.first.setdefault(buffer, self._now)
                self.last[buffer] = self._now
                touched.add(buffer)
        self._now += 1
        inherited = {buffer for buffer in touched if self.first[buffer] < start}
        self.last.update(dict.fromkeys(inherited, self._now))
        return inherited


def place(program: Block, capacity: int) -> list[Placement]:
    """Return a placement within `capacity`, or, if none is found, the one whose size the compiler reports.

    Where a result could overwrite either of two inputs, the compiler chooses at random and retries on
    failure. This tries the older input throughout, then the younger, and then random choices. Those are not
    the compiler's, so near the limit the two can disagree.
    """
    lifetimes = _Lifetimes(program)
    overflowing: list[list[Placement]] = []
    choosers: list[_Chooser] = [operator.itemgetter(0), operator.itemgetter(-1)]
    choosers += [random.Random(0).choice] * (_ATTEMPTS - 2)
    has_choice = any(len(dying) > 1 for dying in lifetimes.in_place.values())
    if not has_choice or lifetimes.least_needed() > capacity:
        choosers = choosers[:1]
    for choose in choosers:
        storages = _in_placement_order(_shared_in_place(lifetimes, choose), lifetimes)
        if overflowing and _most_live(storages) > capacity:
            continue
        offsets = []
        stretches = [_Stretch(0)]
        for storage in storages:
            offsets.append(_first_fit(stretches, storage, apart=False))
            stretches = _with_placed(stretches, storage, offsets[-1])
        if stretches[-1].start <= capacity:
            return _placements(storages, offsets)
        if _most_live(storages) <= capacity:
            found = _search(storages, capacity, is_coarse=True) or _search(
                storages, capacity, is_coarse=False
            )
            if found:
                return _placements(storages, found)
        overflowing.append(_placements(storages, offsets))
    return overflowing[0]


def _placements(storages: list[_Storage], offsets: list[int]) -> list[Placement]:
    return [Placement(tuple(s.buffers), offset, s.size) for s, offset in zip(storages, offsets, strict=True)]


def _in_placement_order(storages: list[_Storage], lifetimes: _Lifetimes) -> list[_Storage]:
    """Return the storages in the order of placement, each once for every copy that it needs."""
    for storage in storages:
        found = (lifetimes.units[buffer] for buffer in reversed(storage.buffers))
        storage.units = next(filter(None, found), set())
    storages = sorted(storages, key=lambda storage: min(storage.units, default=Unit.VECTOR))
    return [s for s in storages if s.size for _ in range(max(buffer.copies for buffer in s.buffers))]


def _shared_in_place(lifetimes: _Lifetimes, choose: _Chooser) -> list[_Storage]:
    """Return the storages, after each in-place result has joined that of one dying input."""
    storage_of = {
        b: _Storage([b], (2 << lifetimes.last[b]) - (1 << first)) for b, first in lifetimes.first.items()
    }
    for new, dying in lifetimes.in_place.items():
        if new.copies > 1:  # doubling lets a load and a store overlap in time, unless they share a buffer
            dying = [old for old in dying if storage_of[old].buffers[0] not in lifetimes.loaded] or dying
        life = storage_of[new].life
        storage_of[new] = storage_of[choose(dying)]
        storage_of[new].buffers.append(new)
        storage_of[new].life |= life
    return list(dict.fromkeys(storage_of.values()))


def _most_live(storages: list[_Storage]) -> int:
    """Return the most bytes that are live at once. No placement of these storages needs less."""
    return _peak(((s.life & -s.life).bit_length(), s.life.bit_length(), s.size) for s in storages)


def _peak(spans: Iterable[tuple[int, int, int]]) -> int:
    """Return the largest total size at any moment, given (first moment, last moment, size) for each item."""
    changes = sorted(change for first, last, size in spans for change in ((first, size), (last + 1, -size)))
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _search(storages: list[_Storage], capacity: int, is_coarse: bool) -> list[int] | None:
    """Return an offset for each storage, or None if this search finds none that fit. It is not exhaustive.

    Storages that a transfer or the scalar unit touches are kept *apart* while there is space: they share
    their addresses with no other storage, even at another time. When a storage does not fit, the search
    backtracks and lets some share. `_with_placed` explains `is_coarse`.
    """
    history: list[tuple[int, bool, list[_Stretch]]] = []  # offset, whether apart, and the state before
    stretches = [_Stretch(0)]
    relaxed_until = -1  # storages up to this number no longer try to stay apart
    barred = (-1, -1)  # the storage last taken back, and the offset that it must not get again
    while len(history) < len(storages):
        number = len(history)
        storage = storages[number]
        may_stay_apart = (False,) if number <= relaxed_until else (True, False)
        for apart in may_stay_apart:
            offset = _first_fit(stretches, storage, apart, barred[1] if barred[0] == number else -1)
            if offset + storage.size <= capacity:
                history.append((offset, apart, stretches))
                stretches = _with_placed(stretches, storage, offset, is_coarse)
                break
        else:
            while history and not (history[-1][1] and history[-1][0] + storage.size <= capacity):
                history.pop()
            if not history:
                return None
            offset, _, stretches = history.pop()
            relaxed_until = max(relaxed_until, number)
            barred = (len(history), offset)
    return [offset for offset, _, _ in history]


def _first_fit(stretches: list[_Stretch], storage: _Storage, apart: bool, barred: int = -1) -> int:
    """Return the lowest offset that is free for the storage's whole life.

    `_search` explains `apart`. The offset `barred` is skipped, and -1 skips none.
    """
    offset = None
    for stretch in stretches:
        if offset is not None and stretch.start - offset >= storage.size:
            break
        if stretch.life & storage.life or (
            apart and stretch.life and (storage.units or stretch.has_transfers)
        ):
            offset = None
        elif offset is None and stretch.start != barred:
            offset = stretch.start
    return stretches[-1].start if offset is None else offset


def _with_placed(
    stretches: list[_Stretch], storage: _Storage, offset: int, is_coarse: bool = False
) -> list[_Stretch]:
    """Return the stretches with `storage` placed at `offset`.

    With `is_coarse` the stretches that it covers merge into one, as they do in the compiler's first search.
    """
    end = offset + storage.size
    first, last = (bisect.bisect_left(stretches, (place,)) for place in (offset, end))
    taken = [
        _Stretch(start, life | storage.life, has_transfers or bool(storage.units))
        for start, life, has_transfers in stretches[first:last]
    ]
    if is_coarse:
        life = functools.reduce(operator.or_, (stretch.life for stretch in taken))
        taken = [_Stretch(offset, life, any(stretch.has_transfers for stretch in taken))]
    if last == len(stretches) or stretches[last].start > end:  # the storage ends inside a stretch
        taken.append(stretches[last - 1]._replace(start=end))
    return stretches[:first] + taken + stretches[last:]
