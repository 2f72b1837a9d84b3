"""The state that all register functions share within one call from the outer kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.diagnostics import Subcode
from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import I64
from npujax.pypto.builder import Builder

NOTHING = ir.Const(-1, I64)  # what a variable of `OutermostCall.state` holds at first


class LoopVariables(NamedTuple):
    """The two variables of a loop."""

    variable: ir.Var
    trips_done: ir.Var


@dataclass
class OutermostCall:
    """A call of a register function from the outer kernel, while it is read."""

    build: Builder
    declarations: list[ir.Statement] = field(default_factory=list)  # they come before its body
    final_checks: dict[object, Callable[[], None]] = field(default_factory=dict)  # they emit after its body
    # For the result of each load that may leave its buffer, which of its lanes do.
    outside_lanes: dict[ir.Var, ir.Value] = field(default_factory=dict)
    # The names whose old lanes an operation wanted to keep while they held no register.
    merged_while_unset: set[str | None] = field(default_factory=set)
    loops: list[LoopVariables] = field(default_factory=list)  # around what is being read, outermost first
    conditions: int = 0  # how many loops and run-time branches enclose what is being read
    _state: dict[object, ir.Var] = field(default_factory=dict)

    def state(self, key: object) -> ir.Var:
        """Return an i64 variable that lasts as long as the call. Equal keys give the same one."""
        if key not in self._state:
            self._state[key] = ir.Var(I64)
            self.declarations.append(ir.Let(self.build.at, self._state[key], NOTHING))
        return self._state[key]

    @contextlib.contextmanager
    def conditional(self) -> Iterator[None]:
        """Count what the block reads as code that a run may skip."""
        self.conditions += 1
        try:
            yield
        finally:
            self.conditions -= 1

    @contextlib.contextmanager
    def loop(self, counters: LoopVariables) -> Iterator[None]:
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
        """Do as `Builder.require`, but leave two kinds of constant fault to the run.

        One lies in code that the run may skip: a loop of no trips is the usual way to skip code, whose
        constants may then be anything. The other has a subcode, by which the run asks for a wider `Reach`.
        """
        if FALSE in conditions and (self.conditions or subcode):
            self.build.emit(ir.Require, FALSE, code, message, values, help, 0, subcode)
        else:
            self.build.require(conditions, code, message, values, help, subcode=subcode)
