"""The order that fences and atomics give: write, fence, take a ticket; whoever takes a later one may read.

A clock with an entry for every thread in every thread would be far too large. What a thread has heard of is a
node in a graph instead, which is only unfolded for accesses that nothing else orders.
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.memory.events import BLOCK_SHIFT, CORE, Access, Array, Memory, V, block_of

_REMEMBERED = 32  # unfolded nodes; a lock passes from holder to holder, so the newest are the useful ones
_DEVICE = -1


@dataclass(frozen=True, eq=False)
class Heard:
    sources: tuple[Heard, ...]
    ticks: tuple[tuple[int, int], ...] = ()  # a thread or a `pipe_key`, and how far its work is done


def pipe_key(block: int, pipe: int) -> int:
    return (block << BLOCK_SHIFT) + CORE + 1 + pipe


def both(a: Heard | None, b: Heard | None) -> Heard | None:
    if a is None or b is None or a is b:
        return a or b
    return a if b in a.sources else b if a in b.sources else Heard((a, b))


class _Threads:
    """A node for each thread of a block, and one that they all have."""

    def __init__(self) -> None:
        self.common: Heard | None = None
        self.own: dict[int, Heard | None] = {}

    def of(self, who: int) -> Heard | None:
        return self.own.get(who, self.common)

    def share(self) -> None:
        if nodes := tuple(dict.fromkeys(filter(None, self.own.values()))):
            self.common = both(self.common, Heard(nodes))
        self.own = {}


class Tickets:
    def __init__(self) -> None:
        self._heard: dict[tuple[int, int], _Threads] = {}  # by block and pipe
        self._fenced: dict[tuple[int, int], _Threads] = {}  # by block and scope: that block, or the device
        self._cells: dict[tuple[Memory, int, int], Heard | None] = {}  # by scope too
        self._published: set[tuple[Memory, int, Heard]] = set()
        self._unfolded: dict[Heard, dict[int, int]] = {}

    def of(self, who: int, pipe: int) -> Heard | None:
        threads = self._heard.get((block_of(who), pipe))
        return threads.of(who) if threads else None

    def tell(self, block: int, pipe: int, news: Heard | None) -> None:
        """Flags and mutexes pass on what a pipe has heard."""
        if news:
            threads = self._heard.setdefault((block, pipe), _Threads())
            threads.common = both(threads.common, news)

    def share(self, block: int) -> None:
        """At a barrier, what one thread has heard or fenced holds for all."""
        for table, key in ((self._heard, V), (self._fenced, block), (self._fenced, _DEVICE)):
            if threads := table.get((block, key)):
                threads.share()

    def fence(self, lanes: Array, is_for_device: bool, tick: int, known: Array) -> None:
        """`known[block]` has, for each pipe, the tick up to which its work precedes that block's threads."""
        earlier: dict[int, Heard] = {}
        for who in lanes.tolist():
            block = block_of(who)
            if block not in earlier:
                ticks = enumerate(known[block].tolist())
                earlier[block] = Heard((), tuple((pipe_key(block, pipe), done) for pipe, done in ticks))
            scope = self._fenced.setdefault((block, _DEVICE if is_for_device else block), _Threads())
            sources = filter(None, (earlier[block], self.of(who, V), scope.common))
            scope.own[who] = Heard(tuple(sources), ((who, tick),))

    def atomic(self, access: Access) -> None:
        if not self._fenced:
            return
        memory = access.site.memory
        for who, cell in zip(access.who.tolist(), access.starts.tolist(), strict=True):
            block = block_of(who)
            for scope in (_DEVICE, block):
                held, fenced = self._cells.get((memory, cell, scope)), self._fenced.get((block, scope))
                if held and access.site.observes:
                    threads = self._heard.get((block, V)) or self._heard.setdefault((block, V), _Threads())
                    threads.own[who] = both(threads.of(who), held)
                if (news := fenced and fenced.of(who)) and (memory, cell, news) not in self._published:
                    self._published.add((memory, cell, news))
                    self._cells[memory, cell, scope] = both(held, news)

    def unfold(self, root: Heard) -> dict[int, int]:
        """How far each thread's and each pipe's work is known to be done."""
        if root not in self._unfolded:
            ticks: dict[int, int] = {}
            pending, seen = [root], {root}
            while pending:
                node = pending.pop()
                earlier = self._unfolded.get(node)
                for key, tick in node.ticks if earlier is None else earlier.items():
                    if tick > ticks.get(key, 0):
                        ticks[key] = tick
                if earlier is None:
                    fresh = [source for source in node.sources if source not in seen]
                    seen.update(fresh)
                    pending += fresh
            if len(self._unfolded) == _REMEMBERED:
                del self._unfolded[next(iter(self._unfolded))]
            self._unfolded[root] = ticks
        return self._unfolded[root]
