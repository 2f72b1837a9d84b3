"""Structured control flow: the statements that have bodies, and the jump out of one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from npujax.kernel.ir.statement import Body, BodyMap, Effect, Leaf, Statement
from npujax.kernel.ir.values import Value, ValueMap, Var
from npujax.memory.events import Phase
from npujax.targets import Pipe


@dataclass(frozen=True, eq=False)
class Label:
    """Names the end of a `Scope` or of a loop."""


@dataclass(frozen=True, eq=False)
class If(Statement):
    """Runs `then` in the lanes where a scalar condition holds, and `otherwise` in the rest."""

    condition: Value
    then: Body
    otherwise: Body = ()

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return (self.condition,)

    def effects(self) -> tuple[Effect, ...]:
        return ()

    def bodies(self) -> tuple[Body, ...]:
        return (self.then, self.otherwise)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, condition=change(self.condition))

    def map_bodies(self, change: BodyMap) -> Self:
        return replace(self, then=change(self.then), otherwise=change(self.otherwise))


@dataclass(frozen=True, eq=False)
class _Nesting(Statement):
    """A statement that does all its work through one body."""

    body: Body

    def effects(self) -> tuple[Effect, ...]:
        return ()

    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def map_bodies(self, change: BodyMap) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False)
class _Block(_Nesting):
    """A statement with one body, and neither operands nor results."""

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Scope(_Block):
    """Runs its body once. An `Exit` to its label skips the rest."""

    label: Label


@dataclass(frozen=True, eq=False)
class While(_Block):
    """Repeats its body until an `Exit`."""

    label: Label


@dataclass(frozen=True, eq=False)
class Launch(_Block):
    """Runs its body once in each of so many threads."""

    name: str
    threads: int
    is_from_host: bool = False  # then it is the whole kernel, and its blocks queue for the cores


@dataclass(frozen=True, eq=False)
class For(_Nesting):
    """Runs its body for each `result` in `range(start, stop, step)`. The step is positive."""

    label: Label
    result: Var
    count: Var  # the number of finished iterations
    start: Value
    stop: Value
    step: Value

    def results(self) -> tuple[Var, ...]:
        return (self.result, self.count)

    def operands(self) -> tuple[Value, ...]:
        return (self.start, self.stop, self.step)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, start=change(self.start), stop=change(self.stop), step=change(self.step))


@dataclass(frozen=True, eq=False)
class Where(_Nesting):
    """Runs elementwise statements only for the elements of a boolean array that are true.

    The other elements of their results may hold anything. They are not loaded, stored or checked.
    """

    mask: Value

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return (self.mask,)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, mask=change(self.mask))


@dataclass(frozen=True, eq=False)
class Instruction(_Nesting):
    """Work that a core issues to one pipe as a whole: a transfer or a tile operation.

    The variables that its body defines are not seen outside it. Accesses outside any instruction are scalar
    code on pipe S or, in a launch, SIMT code on pipe V.
    """

    name: str  # as the kernel spells it, such as "pl.add"
    pipe: Pipe
    extent: tuple[Value, ...] = ()  # where one of these sizes is 0, it writes nothing and is not issued
    phase: Phase | None = None
    # It is a call of a register function: of its loads, only the elements that reach a store count as read.
    is_register_code: bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return self.extent

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, extent=tuple(map(change, self.extent)))


@dataclass(frozen=True, eq=False)
class Exit(Leaf):
    """Jumps to the end of an enclosing scope or loop: `break`, `continue` and `return`."""

    label: Label

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return ()

    def effects(self) -> tuple[Effect, ...]:
        return ()

    def map_operands(self, change: ValueMap) -> Self:
        return self


def escapes(body: Body) -> list[Label]:
    """Return the labels outside `body` that it jumps to."""
    labels: list[Label] = []
    for statement in body:
        if isinstance(statement, Exit):
            labels.append(statement.label)
        for inner in statement.bodies():
            labels += (label for label in escapes(inner) if not _ends_at(statement, label))
    return list(dict.fromkeys(labels))


def _ends_at(statement: Statement, label: Label) -> bool:
    return isinstance(statement, Scope | While | For) and statement.label is label


def walk_outside_instructions(body: Body) -> Iterator[Statement]:
    """Yield the statements as `walk` does, but treat each instruction as a leaf."""
    for statement in body:
        yield statement
        if not isinstance(statement, Instruction):
            for inner in statement.bodies():
                yield from walk_outside_instructions(inner)
