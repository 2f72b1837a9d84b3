"""What the handlers of loads and stores know beyond a `Call`: the names in scope, and the outermost call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npujax.diagnostics import Subcode
from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.terms import Term
from npujax.pypto.vf.pointers import TilePointer
from npujax.pypto.vf.registers import Call

NOTHING = ir.Const(-1, I64)  # what a variable of `RegisterCode.state` holds at first


class Counters(NamedTuple):
    variable: ir.Var
    trips_done: ir.Var


@dataclass
class RegisterCode:
    """An outermost call of a register function, while it is read."""

    build: Builder
    declarations: list[ir.Statement] = field(default_factory=list)  # they come before its body
    outside: dict[ir.Var, ir.Value] = field(default_factory=dict)  # for a load, its lanes that read nothing
    at_end: dict[object, Callable[[], None]] = field(default_factory=dict)  # each emits a final check
    loops: list[Counters] = field(default_factory=list)  # those around what is being read, outermost first
    conditions: int = 0  # how many loops and branches enclose what is being read
    _state: dict[object, ir.Var] = field(default_factory=dict)

    def state(self, key: object) -> ir.Var:
        """Return an i64 variable that lasts as long as the call. Equal keys give the same one."""
        if key not in self._state:
            self._state[key] = ir.Var(I64)
            self.declarations.append(ir.Let(self.build.at, self._state[key], NOTHING))
        return self._state[key]

    @contextlib.contextmanager
    def conditional(self, may_be_skipped: bool = True) -> Iterator[None]:
        """Count what the block reads as code that a run may skip."""
        outer = self.conditions
        self.conditions += may_be_skipped
        try:
            yield
        finally:
            self.conditions = outer

    @contextlib.contextmanager
    def loop(self, counters: Counters) -> Iterator[None]:
        """Count what the block reads as the body of a loop."""
        self.loops.append(counters)
        try:
            with self.conditional():
                yield
        finally:
            self.loops.pop()

    def require(
        self,
        conditions: list[ir.Value],
        code: str,
        message: str,
        values: tuple[ir.Value, ...],
        help: str | None = None,
        subcode: Subcode | None = None,
    ) -> None:
        """Do as `Builder.require`, but let a constant fault wait for the run if that may not get there.

        A loop of no trips is the usual way to skip code, whose constants may then be anything.
        """
        if FALSE in conditions and (self.conditions or subcode):
            self.build.emit(ir.Require, FALSE, code, message, values, help, 0, subcode)
        else:
            self.build.require(conditions, code, message, values, help, subcode=subcode)


@dataclass(frozen=True, kw_only=True)
class MemoryCall(Call):
    code: RegisterCode
    names: dict[str, Any]  # those of the calling function
    scope: object  # tells this call of that function from others
    target: str | None  # the name being assigned

    def pointer(self, given: Any) -> TilePointer:
        if not isinstance(given, TilePointer):
            hint = "pass the tile to the register function as an argument"
            raise self.refuse("type", f"takes a tile, not {scalars.kind_of(given)}", hint)
        return given

    def flag(self, given: Any, role: str) -> bool:
        """Return the value of an argument that must be True or False when the kernel is compiled."""
        truth = scalars.truth(self.build, given)
        if not isinstance(truth, ir.Const):
            raise self.refuse("type", f"takes a compile-time constant as {role}")
        return bool(truth.value)

    def name_of(self, value: Any) -> str | None:
        return next((name for name, held in self.names.items() if held is value), None)

    def advance(self, pointer: TilePointer, elements: Term | int) -> None:
        """Move the name that holds a pointer. One that was computed in the call itself has none."""
        name = self.name_of(pointer)
        if name:
            self.names[name] = pointer.plus(self.build, elements)
