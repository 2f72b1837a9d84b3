"""Places buffers as the compiler does: results over dying inputs, then first fit, transfers first."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.autoschedule.planner.program import Block, Buffer, Step, Unit
from npujax.memory.layout import aligned


@dataclass(frozen=True)
class Placement:
    buffers: tuple[Buffer, ...]  # each takes the place of the one before
    offset: int
    size: int


@dataclass(eq=False)
class _Storage:
    buffers: list[Buffer]
    life: int  # a bit for each moment


class _Lives:
    """A buffer that a loop inherits lives until that loop ends."""

    def __init__(self, program: Block) -> None:
        self.steps: list[tuple[int, Step]] = []
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._now = 0
        self._visit(program)

    def _visit(self, block: Block) -> set[Buffer]:
        start, touched = self._now, set()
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


def place(program: Block) -> list[Placement]:
    lives = _Lives(program)
    units: dict[Buffer, set[Unit]] = {buffer: set() for buffer in lives.first}
    for _, step in lives.steps:
        for buffer in (*step.reads, *step.writes):
            units[buffer].add(step.unit)

    def turn(storage: _Storage) -> Unit:
        special = (units[buffer] - {Unit.VECTOR} for buffer in reversed(storage.buffers))
        return next((min(found) for found in special if found), Unit.VECTOR)

    placements: list[Placement] = []
    stretches = [(0, 0)]  # (start, when it is taken); the last has no end
    for storage in sorted(_shared_in_place(lives), key=turn):
        size = aligned(storage.buffers[0].size)
        for _ in range(max(buffer.copies for buffer in storage.buffers) if size else 0):
            placements.append(Placement(tuple(storage.buffers), _claim(stretches, size, storage.life), size))
    return placements


def _shared_in_place(lives: _Lives) -> list[_Storage]:
    home = {b: _Storage([b], (2 << lives.last[b]) - (1 << first)) for b, first in lives.first.items()}
    for now, step in lives.steps:
        dying = (buffer for buffer in step.may_overwrite if lives.last[buffer] == now)
        for old in sorted(dying, key=lives.first.__getitem__):
            new = step.writes[0]
            if lives.first[new] == now and old.size >= new.size:
                home[old].buffers.append(new)
                home[old].life |= home[new].life
                home[new] = home[old]
                break
    return list(dict.fromkeys(home.values()))


def _claim(stretches: list[tuple[int, int]], size: int, life: int) -> int:
    first = 0
    for last, (_, taken) in enumerate(stretches):
        if taken & life:
            first = last + 1
        elif last + 1 == len(stretches) or stretches[last + 1][0] - stretches[first][0] >= size:
            break
    offset = stretches[first][0]
    if last + 1 == len(stretches) or stretches[last + 1][0] > offset + size:
        stretches.insert(last + 1, (offset + size, stretches[last][1]))
    stretches[first : last + 1] = [(start, taken | life) for start, taken in stretches[first : last + 1]]
    return offset
