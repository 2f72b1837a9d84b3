"""Everything that lowering needs to know about a program, worked out once and without JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.simt import ir
from npujax.simt.layout import Buffer, Layout, lay_out, written_by
from npujax.simt.progress import Watch, watches
from npujax.simt.widening import independent_loops


class Fault(IntEnum):
    """The ways in which a statement can fail."""

    OWN = 0  # a `Require` is false, a barrier diverges, or a loop is stuck
    TOO_MANY_STEPS = 1
    TOO_MANY_GRADIENT_STEPS = 2


@dataclass(frozen=True, eq=False)
class Facts:
    program: ir.Program
    layout: Layout
    statements: tuple[ir.Statement, ...]
    numbers: dict[ir.Statement, int]  # from 1, in source order
    watches: dict[ir.While, Watch]
    awaited: frozenset[Buffer]  # by some `while` loop; if there are any, threads may have to take turns
    independent: frozenset[ir.For]
    used: frozenset[ir.Var]
    loaded: frozenset[ir.Var]  # straight from memory
    outputs: tuple[ir.Parameter, ...]

    @property
    def detail_count(self) -> int:
        """A fault's details are its block, its thread, and two words for each value in its message."""
        return 2 + 2 * max([1, *(len(s.values) for s in self.statements if isinstance(s, ir.Require))])

    def site(self, statement: ir.Statement, fault: Fault) -> int:
        return self.numbers[statement] * len(Fault) + fault

    def describe(self, site: int, details: Sequence[int]) -> Diagnostic:
        number, fault = divmod(site, len(Fault))
        block, thread, *words = details
        values = [
            (high << 32) + (low & 0xFFFFFFFF) for low, high in zip(words[::2], words[1::2], strict=True)
        ]
        found = _describe(self.statements[number - 1], Fault(fault), values, in_launch=thread >= 0)
        return dataclasses.replace(found, block=block, thread=thread if thread >= 0 else None)


def analyse(program: ir.Program) -> Facts:
    layout, statements = lay_out(program), tuple(ir.walk(program.body))
    watched, written = watches(program, layout), written_by(program.body, layout)
    return Facts(
        program,
        layout,
        statements,
        numbers={statement: number for number, statement in enumerate(statements, start=1)},
        watches=watched,
        awaited=frozenset(buffer for watch in watched.values() for buffer in watch.buffers),
        independent=independent_loops(program, layout),
        used=frozenset(variable for statement in statements for variable in ir.used(statement)),
        loaded=frozenset(s.result for s in statements if isinstance(s, ir.Load | ir.Atomic)),
        outputs=tuple(
            p for p in program.parameters if any(p.holds in buffer.allocations for buffer in written)
        ),
    )


def _describe(statement: ir.Statement, fault: Fault, values: list[int], in_launch: bool) -> Diagnostic:
    at, member = statement.at, "thread" if in_launch else "block"
    if fault is Fault.TOO_MANY_STEPS:
        message = f"this loop has not ended, and the kernel's `while` loops have run {values[0]} iterations"
        return diagnostic("no-progress", message, at, help="if it does end, raise the option max_steps")
    if fault is Fault.TOO_MANY_GRADIENT_STEPS:
        message = f"differentiating this takes more than {values[0]} steps"
        return diagnostic("limit", message, at, help="raise the option max_gradient_steps")
    if isinstance(statement, ir.Require):
        pairs = zip(values, statement.values, strict=False)
        shown = [number % 2**64 if value.dtype.kind == "uint" else number for number, value in pairs]
        index = tuple(shown[: statement.index_rank]) or None
        return diagnostic(
            statement.code, statement.message.format(*shown), at, help=statement.help, index=index
        )
    if isinstance(statement, ir.Barrier):
        message = f"this {member} does not reach the barrier, at which {values[0]} others wait"
        hint = f"every {member} must reach it equally often: look for a branch, `break` or `return` before it"
        return diagnostic("barrier-divergence", message, at, help=hint)
    message = f"this loop never ends: nothing that it tests changes, and no other {member} can advance"
    return diagnostic("no-progress", message, at)
