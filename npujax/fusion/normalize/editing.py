"""A graph while one pass works on it: cheap to change, and never seen outside that pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from npujax.graph.ir import Graph, Node, Value


@dataclass(eq=False, slots=True)
class Slot:
    """A place in the program, which keeps its identity while its node changes."""

    node: Node
    is_written: bool  # by the user, as opposed to being one step of an expansion
    before: Slot | None = None
    after: Slot | None = None
    is_erased: bool = False


class Editor:
    """Keeps `pending`, a stack of the slots that a change may have given a new rule to match."""

    def __init__(self, graph: Graph, steps: frozenset[Node] = frozenset()) -> None:
        self._graph = graph
        self._last = Slot(Node("func.return", graph.results, (), ()), is_written=True)
        self._producers: dict[Value, Slot] = {}
        self._users: dict[Value, dict[Slot, None]] = {}
        self.pending: dict[Slot, None] = {}
        self._link_operands(self._last)
        for node in graph.nodes:
            self.insert(node, self._last, is_written=node not in steps)

    def producer(self, value: Value) -> Node | None:
        slot = self._producers.get(value)
        return slot.node if slot else None

    def users(self, value: Value) -> list[Node]:
        """Each once; `func.return` stands for the graph's results."""
        return [slot.node for slot in self._users.get(value, ())]

    def is_dead(self, node: Node) -> bool:
        has_effect = not node.results or node.op == "func.call"
        return not has_effect and not any(self._users.get(value) for value in node.results)

    def insert(self, node: Node, before: Slot, *, is_written: bool) -> None:
        slot = Slot(node, is_written, before.before, before)
        if before.before:
            before.before.after = slot
        before.before = slot
        self._link_operands(slot)
        for value in node.results:
            self._producers[value] = slot
        self.pending[slot] = None

    def erase(self, slot: Slot) -> None:
        assert slot.after is not None
        slot.is_erased, slot.after.before = True, slot.before
        if slot.before:
            slot.before.after = slot.after
        self._unlink_operands(slot)

    def erase_user(self, value: Value, user: Node) -> None:
        self.erase(next(slot for slot in self._users[value] if slot.node is user))

    def redirect(self, replacements: Mapping[Value, Value]) -> None:
        """Make the users of each key read its value, and look at them again."""
        for old, new in replacements.items():
            for slot in reversed(list(self._users.get(old, ()))):
                if old is not new:
                    self._users.setdefault(new, {})[slot] = self._users[old].pop(slot)
                    slot.node = slot.node.substituted({old: new})
                self.pending[slot] = None

    def set_inputs(self, value: Value, user: Node, inputs: Sequence[Value]) -> None:
        slot = next(slot for slot in self._users[value] if slot.node is user)
        self._unlink_operands(slot)
        slot.node = user.replace(inputs=tuple(inputs))
        self._link_operands(slot)
        self.pending[slot] = None

    def slots(self) -> Iterator[Slot]:
        """From the last to the first."""
        slot = self._last.before
        while slot:
            yield slot
            slot = slot.before

    def finished(self) -> Graph:
        nodes = tuple(slot.node for slot in self.slots())[::-1]
        return self._graph.replace(nodes=nodes, results=self._last.node.inputs)

    def _link_operands(self, slot: Slot) -> None:
        for value in slot.node.operands:
            self._users.setdefault(value, {})[slot] = None

    def _unlink_operands(self, slot: Slot) -> None:
        for value in slot.node.operands:
            self._users[value].pop(slot, None)
            if len(self._users[value]) <= 1 and value in self._producers:
                self.pending[self._producers[value]] = None
