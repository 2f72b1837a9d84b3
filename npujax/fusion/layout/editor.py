"""A mutable copy of a graph, and a greedy rewrite driver like MLIR's.

Rules edit the copy in place, so one rewrite costs no walk over the graph. The result depends on the order in
which rules fire, so `apply` visits ops and their users in the order that the compiler does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from npujax.diagnostics import Location
from npujax.graph.ir import Graph, Node, Type, Value

RETURN = "func.return"

_SWEEPS = 10
# Rules can undo each other for ever, or copy a graph at each fork. Every rewrite leaves a
# valid graph, so `apply` may stop after this many.
_FREE_REWRITES = 3000
_REWRITES_PER_STEP = 20


@dataclass(eq=False, slots=True)
class Step:
    """A mutable node. Only its editor may change its operands and results."""

    op: str
    inputs: tuple[Value, ...]
    outs: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: Mapping[str, Any]
    at: Location | None
    body: Graph | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs + self.outs

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def source(self) -> Value:
        return self.inputs[0]

    def node(self) -> Node:
        return Node(self.op, self.inputs, self.outs, self.results, self.attrs, self.at, self.body)


Rule: TypeAlias = Callable[["Editor", Step], bool]  # returns whether it rewrote; if not, it changes nothing
Rules: TypeAlias = Mapping[str, Sequence[Rule]]  # by op, in the order in which they are tried


def joined(*tables: Rules) -> Rules:
    """Merge tables of rules. For each op, the rules of earlier tables are tried first."""
    ops = dict.fromkeys(op for table in tables for op in table)
    return {op: [rule for table in tables for rule in table.get(op, ())] for op in ops}


class Editor:
    """A graph's steps in a linked list, with the uses of each value.

    New steps go before `cursor`, and take their location and name from the step being rewritten.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.args = graph.args
        self.end = self.cursor = self._origin = Step(RETURN, graph.results, (), (), {}, graph.at)
        self._next = {self.end: self.end}
        self._previous = {self.end: self.end}
        self._producers: dict[Value, Step] = {}
        self._uses: dict[Value, dict[tuple[Step, int], None]] = {value: {} for value in graph.args}
        self._pending: dict[Step, None] = {}
        self._counts: Counter[str] = Counter()
        self.edits = 0
        # Warnings on the compiler's rewrites that npujax leaves out, because they would change values.
        self.cautions: dict[Location | None, str] = {}
        for node in graph.nodes:
            self.insert(Step(node.op, node.inputs, node.outs, node.results, node.attrs, node.at, node.body))
        self._record_uses(self.end)
        self._edits_at_start = self.edits

    def graph(self) -> Graph:
        """Return the edited graph; the very graph that was given, if nothing has changed."""
        if self.edits == self._edits_at_start:
            return self._graph
        return self._graph.replace(nodes=tuple(step.node() for step in self), results=self.end.inputs)

    def __iter__(self) -> Iterator[Step]:
        """Iterate over the steps as they stand now. Editing does not disturb the iteration."""
        steps = []
        step = self._next[self.end]
        while step is not self.end:
            steps.append(step)
            step = self._next[step]
        return iter(steps)

    def has(self, *ops: str) -> bool:
        return any(self._counts[op] for op in ops)

    def producer(self, value: Value) -> Step | None:
        return self._producers.get(value)

    def made_by(self, value: Value, *ops: str) -> Step | None:
        step = self._producers.get(value)
        return step if step and step.op in ops else None

    def users(self, value: Value) -> Iterator[Step]:
        """Yield the user of each use, the latest use first."""
        return (step for step, _ in reversed(self._uses[value]))

    def use_count(self, value: Value) -> int:
        return len(self._uses[value])

    def visit(self, step: Step) -> None:
        """Put new steps before `step`, and give them its location and name."""
        self.cursor = self._origin = step

    def go_after(self, value: Value) -> None:
        """Put new steps just after the producer of `value`; for an argument, at the top."""
        self.cursor = self._next[self._producers.get(value, self.end)]

    def add(
        self, op: str, inputs: Sequence[Value], declared: Type, outs: Sequence[Value] = (), **attrs: Any
    ) -> Value:
        origin = self._origin
        if origin is self.end and inputs:
            origin = self._producers.get(inputs[0], origin)
        namesake = (*origin.results, *inputs)
        result = Value(namesake[0].name if namesake else "%constant", declared)
        self.insert(Step(op, tuple(inputs), tuple(outs), (result,), attrs, origin.at))
        return result

    def insert(self, step: Step) -> None:
        self._link(step)
        for value in step.results:
            self._producers[value] = step
            self._uses[value] = {}
        self._record_uses(step)
        self._counts[step.op] += 1
        self._touch(step)

    def move(self, step: Step) -> None:
        if step is not self.cursor:
            self._unlink(step)
            self._link(step)
            self.edits += 1

    def set_operands(self, step: Step, operands: Sequence[Value]) -> None:
        """Replace a step's operands. The last `len(step.outs)` are its destinations, and the rest inputs."""
        self._forget_uses(step)
        count = len(operands) - len(step.outs)
        step.inputs = tuple(operands[:count])
        step.outs = tuple(operands[count:])
        self._record_uses(step)
        self._touch(step)

    def retype(self, step: Step, types: Sequence[Type]) -> tuple[Value, ...]:
        """Give a step new results. Returns the old ones, which the caller must `substitute`."""
        old = step.results
        step.results = tuple(Value(value.name, declared) for value, declared in zip(old, types, strict=True))
        for before, after in zip(old, step.results, strict=True):
            del self._producers[before]
            self._producers[after] = step
            self._uses[after] = {}
        return old

    def substitute(self, old: Value, new: Value) -> None:
        """Make every user of `old` read `new`."""
        uses = self._uses[old]
        self._uses[old] = {}
        for step, number in reversed(uses):
            operands = list(step.operands)
            count = len(step.inputs)
            operands[number] = new
            step.inputs = tuple(operands[:count])
            step.outs = tuple(operands[count:])
            self._uses[new][step, number] = None
            self._touch(step)

    def replace(self, step: Step, *values: Value) -> bool:
        """Replace a step's results by `values`, and erase it. Return True, for a rule to return in turn."""
        for old, new in zip(step.results, values, strict=True):
            self.substitute(old, new)
        self.erase(step)
        return True

    def erase(self, step: Step) -> None:
        self._forget_uses(step)
        for value in step.operands:
            if len(self._uses[value]) <= 1 and value in self._producers:
                self._pending.setdefault(self._producers[value])
        if self.cursor is step:
            self.cursor = self._next[step]
        self._unlink(step)
        self._pending.pop(step, None)
        self._counts[step.op] -= 1
        self.edits += 1

    def apply(self, rules: Rules, *, top_down: bool = False) -> None:
        """Rewrite, and erase unused steps, until no rule applies or the budget of rewrites is spent."""
        budget = _FREE_REWRITES + _REWRITES_PER_STEP * len(self._next)
        for _ in range(_SWEEPS):
            steps = list(self)
            budget_before = budget
            pending = self._pending = dict.fromkeys(reversed(steps) if top_down else steps)
            while pending:
                step, _ = pending.popitem()
                if step.results and not self._uses[step.results[-1]] and self._is_unused(step):
                    self.erase(step)
                elif budget and step.op in rules:
                    self.cursor = self._origin = step
                    for rule in rules[step.op]:
                        if rule(self, step):
                            budget -= 1
                            break
            if budget == budget_before:
                return

    def merge_repeats(self) -> None:
        """Eliminate common subexpressions and unused steps."""
        first: dict[Any, Step] = {}
        for step in self:
            if self._is_unused(step):
                self.erase(step)
                continue
            types = tuple(value.type for value in step.results)
            key = step.op, step.operands, types, frozenset(step.attrs.items()), step.body
            earlier = first.setdefault(key, step)
            if earlier is not step:
                self.replace(step, *earlier.results)

    def _is_unused(self, step: Step) -> bool:
        return bool(step.results) and not any(self._uses[value] for value in step.results)

    def _touch(self, step: Step) -> None:
        self._pending.setdefault(step)
        self.edits += 1

    def _record_uses(self, step: Step) -> None:
        for number, value in enumerate(step.operands):
            self._uses[value][step, number] = None

    def _forget_uses(self, step: Step) -> None:
        for number, value in enumerate(step.operands):
            del self._uses[value][step, number]

    def _link(self, step: Step) -> None:
        before = self._previous[self.cursor]
        self._previous[step] = before
        self._next[step] = self.cursor
        self._next[before] = self._previous[self.cursor] = step

    def _unlink(self, step: Step) -> None:
        before = self._previous.pop(step)
        after = self._next.pop(step)
        self._next[before] = after
        self._previous[after] = before
