"""A mutable copy of a function, in which outlining replaces groups of ops by calls.

Each replacement costs the size of its group, not that of the function. The editor keeps ops and uses in
MLIR's order, since that order decides the order of each kernel's arguments and results.
"""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from npujax.graph.ir import Graph, Node, Value
from npujax.graph.passes import with_marks_applied


@dataclass(eq=False)
class Slot:
    """An op that keeps its identity while its operands and its position change."""

    node: Node
    place: tuple[int, ...]  # its sort key; a longer tuple can be put between any two
    is_erased: bool = False


Use = tuple[Slot, int]  # the op that reads a value, and the number of that operand


def in_order(slots: Iterable[Slot]) -> list[Slot]:
    return sorted(slots, key=lambda slot: slot.place)


def closure(start: Iterable[Slot], step: Callable[[Slot], Iterable[Slot]]) -> dict[Slot, None]:
    """Return `start` and all slots that `step` leads to, breadth first."""
    found = dict.fromkeys(start)
    queue = list(found)
    for slot in queue:
        for other in step(slot):
            if other not in found:
                found[other] = None
                queue.append(other)
    return found


class OutlineEditor:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._clock = itertools.count()
        self._slots: list[Slot] = []
        self._producers: dict[Value, Slot] = {}
        self.uses: dict[Value, dict[Use, None]] = defaultdict(dict)  # each value's uses, oldest first
        # A cast must carry its overflow mark along, since the mark itself stays behind in the caller.
        marked = with_marks_applied(graph).producers
        self.slot_of = {
            node: self._add(marked[node.results[0]] if node.results else node, (next(self._clock),))
            for node in graph.nodes
        }
        self._return = self._add(Node("func.return", graph.results, (), ()), (next(self._clock),))

    def producers(self, slot: Slot) -> Iterator[Slot]:
        return (self._producers[value] for value in slot.node.operands if value in self._producers)

    def producer(self, value: Value) -> Slot | None:
        return self._producers.get(value)

    def users(self, slot: Slot) -> Iterator[Slot]:
        """Yield the users of the slot's results, the latest use first."""
        return (user for value in slot.node.results for user, _ in reversed(self.uses[value]))

    def in_current_order(self, nodes: Iterable[Node]) -> Iterator[Slot]:
        """Yield the slots of `nodes` in program order, allowing for edits that move some meanwhile."""
        pending = sorted((self.slot_of[node].place, self.slot_of[node]) for node in nodes)
        while pending:
            place, slot = heapq.heappop(pending)
            if place == slot.place:
                yield slot
            else:
                heapq.heappush(pending, (slot.place, slot))

    def insert_after(self, slot: Slot, node: Node) -> Slot:
        return self._add(node, (*slot.place, -next(self._clock)))

    def redirect(self, use: Use, value: Value) -> None:
        """Make one operand of an op read `value` instead."""
        slot, number = use
        operands = list(slot.node.operands)
        count = len(slot.node.inputs)
        del self.uses[operands[number]][use]
        self.uses[value][use] = None
        operands[number] = value
        slot.node = slot.node.replace(inputs=tuple(operands[:count]), outs=tuple(operands[count:]))

    def erase_if_unused(self, slot: Slot) -> None:
        if not any(self.users(slot)):
            slot.is_erased = True
            for number, value in enumerate(slot.node.operands):
                del self.uses[value][slot, number]

    def restore_order(self, added: Slot) -> None:
        """Make every op follow its operands again after `added` was inserted.

        MLIR's topological sort sweeps over the ops repeatedly, and an op that precedes one of its operands
        waits for the next sweep. This gives the same order.
        """
        early = [user for user in self.users(added) if user.place < added.place and user is not self._return]
        if any(producer.place > added.place for producer in self.producers(added)):
            early.append(added)
        if not early:
            return
        late = closure(early, self.users)
        sweeps: dict[Slot, int] = {}
        needs = {slot: list(self.producers(slot)) for slot in late}
        for slot in graphlib.TopologicalSorter(needs).static_order():
            earliest = (sweeps[p] + 1 if p.place > slot.place else sweeps[p] for p in needs.get(slot, ()))
            sweeps[slot] = max(earliest, default=0)
        for slot in sorted(late, key=lambda slot: (sweeps[slot], slot.place)):
            slot.place = (next(self._clock),)

    def finished(self) -> Graph:
        kept = in_order(slot for slot in self._slots if not slot.is_erased and slot is not self._return)
        return self._graph.replace(nodes=tuple(slot.node for slot in kept), results=self._return.node.inputs)

    def _add(self, node: Node, place: tuple[int, ...]) -> Slot:
        slot = Slot(node, place)
        self._slots.append(slot)
        self._producers.update(dict.fromkeys(node.results, slot))
        for number, value in enumerate(node.operands):
            self.uses[value][slot, number] = None
        return slot
