"""What every statement must declare about itself, and the walks that rely on nothing else."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Self

from npujax.diagnostics import Location
from npujax.kernel.ir.values import Value, ValueMap, Var, View


class EffectKind(Enum):
    READ = auto()
    WRITE = auto()
    ATOMIC = auto()  # reads and writes in one step
    INVALIDATE = auto()  # leaves the contents undefined


class Effect(NamedTuple):
    """One way in which a statement touches memory."""

    kind: EffectKind
    view: View


class _Abstract(ABCMeta):
    """`ABCMeta` without virtual subclasses, which make `isinstance` several times as slow in every pass."""

    __instancecheck__ = type.__instancecheck__


@dataclass(frozen=True, eq=False)
class Statement(metaclass=_Abstract):
    """A step of a kernel. No abstract method has a default, so a class that omits one has no instances.

    Each method speaks of the statement itself, and not of the statements in its bodies.
    """

    at: Location
    # Copies keep it, so it finds a statement again after a pass has changed its operands or its bodies.
    origin: object = field(default_factory=object, kw_only=True, repr=False)

    @abstractmethod
    def results(self) -> tuple[Var, ...]:
        """Return the variables that it defines or assigns."""

    @abstractmethod
    def operands(self) -> tuple[Value, ...]:
        """Return the values that it reads, with the offsets and sizes of its views."""

    @abstractmethod
    def effects(self) -> tuple[Effect, ...]:
        """Return its accesses to memory."""

    @abstractmethod
    def bodies(self) -> tuple[Body, ...]:
        """Return the sequences of statements that are nested in it."""

    @abstractmethod
    def map_operands(self, change: ValueMap) -> Self:
        """Return a copy that reads `change(x)` in place of each operand `x`."""

    @abstractmethod
    def map_bodies(self, change: BodyMap) -> Self:
        """Return it with `change(body)` in place of each body."""

    def uses(self) -> list[Var]:
        """Return the operands that are variables."""
        return [operand for operand in self.operands() if isinstance(operand, Var)]

    def replacing(self, values: Mapping[Var, Value]) -> Self:
        """Return it with other operands for some variables. It is not copied if it reads none of them."""
        if not any(variable in values for variable in self.uses()):
            return self
        return self.map_operands(lambda x: values.get(x, x) if isinstance(x, Var) else x)

    def views_read(self) -> tuple[View, ...]:
        return tuple(view for kind, view in self.effects() if kind in (EffectKind.READ, EffectKind.ATOMIC))

    def views_written(self) -> tuple[View, ...]:
        return tuple(view for kind, view in self.effects() if kind is not EffectKind.READ)


Body = tuple[Statement, ...]
BodyMap = Callable[[Body], Body]


@dataclass(frozen=True, eq=False)
class Leaf(Statement):
    """A statement with no bodies."""

    def bodies(self) -> tuple[Body, ...]:
        return ()

    def map_bodies(self, change: BodyMap) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Pure(Leaf):
    """A statement that only computes `result` from its own lane's operands, and can go if that is unused."""

    result: Var

    def results(self) -> tuple[Var, ...]:
        return (self.result,)

    def effects(self) -> tuple[Effect, ...]:
        return ()


def walk(body: Body) -> Iterator[Statement]:
    """Yield every statement, nested ones too, in source order."""
    pending = list(reversed(body))  # nested generators would cost a step for each level
    while pending:
        statement = pending.pop()
        yield statement
        for inner in reversed(statement.bodies()):
            pending += reversed(inner)


def rewritten(body: Body, rewrite: Callable[[Statement], Body]) -> Body:
    """Return the body with `rewrite(statement)` in place of each statement, inner ones first."""
    result: list[Statement] = []
    for statement in body:
        result += rewrite(statement.map_bodies(lambda inner: rewritten(inner, rewrite)))
    return tuple(result)
