"""Everything that lowering needs to know about a program, worked out once and without JAX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout, lay_out, written_by
from npujax.kernel.analysis.loops import independent_loops
from npujax.kernel.analysis.progress import Watch, watches

UNLOCATED = 0  # the site of a fault that a plan has met and the grid has not; statements count from 1
MAX_TENSOR_BYTES = 2**31 - 1  # in a launch: addresses are 32-bit, so that a 32-bit caller can transform it


class Fault(IntEnum):
    """The ways in which a statement can fail."""

    OWN = 0  # a `Require` is false, a barrier diverges, or a loop is stuck
    TOO_MANY_STEPS = 1
    TOO_MANY_GRADIENT_STEPS = 2


@dataclass(frozen=True, eq=False)
class Analysis:
    module: ir.Module
    layout: Layout
    statements: tuple[ir.Statement, ...]
    numbers: dict[ir.Statement, int]  # from 1, in source order
    watches: dict[ir.While | ir.For, Watch]
    awaited: frozenset[Buffer]  # by some `while` loop; if there are any, threads may have to take turns
    independent: frozenset[ir.For]
    used: frozenset[ir.Var]
    loaded: frozenset[ir.Var]  # straight from memory
    written: frozenset[Buffer]
    outputs: tuple[ir.Parameter, ...]
    unfolded: ir.Module  # as it was read, before its constants were folded

    @functools.cached_property
    def oversized(self) -> list[Buffer]:
        """The tensors in use that 32-bit addresses cannot span."""
        tensors = dict.fromkeys(buffer for buffer in self.layout.values() if not buffer.per_block)
        return [buffer for buffer in tensors if buffer.allocations[0].slot_bytes > MAX_TENSOR_BYTES]

    @functools.cached_property
    def probes(self) -> dict[int, ir.Probe]:
        """By their numbers."""
        return {self.numbers[each]: each for each in self.statements if isinstance(each, ir.Probe)}

    @property
    def detail_count(self) -> int:
        """A fault's details are its block, its thread, and two words for each value in its message."""
        counts = [len(s.values) for s in self.statements if isinstance(s, ir.Require)]
        counts += [3 for s in self.statements if isinstance(s, ir.TileApply) and s.fault]
        return 2 + 2 * max([1, *counts])

    @property
    def prints(self) -> bool:
        return any(isinstance(statement, ir.Print | ir.Dump) for statement in self.statements)

    @functools.cached_property
    def block_barriers(self) -> list[ir.Barrier]:
        """The calls of `sync_all`."""
        launches = [statement for statement in self.statements if isinstance(statement, ir.Launch)]
        inside = {inner for launch in launches for inner in ir.walk(launch.body)}
        return [s for s in self.statements if isinstance(s, ir.Barrier) and s not in inside]

    @functools.cached_property
    def takes_turns(self) -> bool:
        """Whether lanes may have to wait for others: on memory, or at different calls of `sync_all`."""
        compound = (s for s in self.statements if isinstance(s, ir.If | ir.For | ir.While))
        may_differ = len(self.block_barriers) > 1 and any(
            inner in self.block_barriers for s in compound for inner in ir.walk((s,))
        )
        return bool(self.awaited) or may_differ

    def other_arms(self, statement: ir.Statement) -> Iterator[tuple[int, int]]:
        """The first and last number in each arm that a lane did not take on its way to `statement`."""
        for branch in self.statements:
            if isinstance(branch, ir.If):
                for taken, other in ((branch.then, branch.otherwise), (branch.otherwise, branch.then)):
                    if other and statement in ir.walk(taken):
                        numbers = [self.numbers[inner] for inner in ir.walk(other)]
                        yield numbers[0], numbers[-1]

    def site(self, statement: ir.Statement, fault: Fault) -> int:
        return self.numbers[statement] * len(Fault) + fault

    def describe(self, site: int, details: Sequence[int]) -> Diagnostic:
        if site == UNLOCATED:
            message = "one way of running this kernel meets a fault and another does not: a bug in npujax"
            return diagnostic("unsupported", message, self.module.at)
        number, fault = divmod(site, len(Fault))
        block, thread, *words = details
        values = [
            (high << 32) + (low & 0xFFFFFFFF) for low, high in zip(words[::2], words[1::2], strict=True)
        ]
        found = _describe(self.statements[number - 1], Fault(fault), values, in_launch=thread >= 0)
        return dataclasses.replace(found, block=block, thread=thread if thread >= 0 else None)


def analyse(program: ir.Module, unfolded: ir.Module | None = None) -> Analysis:
    layout, statements = lay_out(program), tuple(ir.walk(program.body))
    watched, written = watches(program, layout), written_by(program.body, layout)
    return Analysis(
        program,
        layout,
        statements,
        numbers={statement: number for number, statement in enumerate(statements, start=1)},
        watches=watched,
        awaited=frozenset(buffer for watch in watched.values() for buffer in watch.buffers),
        independent=independent_loops(program, layout),
        used=frozenset(variable for statement in statements for variable in statement.uses()),
        loaded=frozenset(s.result for s in statements if isinstance(s, ir.Load | ir.Atomic)),
        written=frozenset(written),
        outputs=tuple(
            p for p in program.parameters if any(p.holds in buffer.allocations for buffer in written)
        ),
        unfolded=unfolded or program,
    )


def _describe(statement: ir.Statement, fault: Fault, values: list[int], in_launch: bool) -> Diagnostic:
    at, member = statement.at, "thread" if in_launch else "block"
    if fault is Fault.TOO_MANY_STEPS:
        message = f"this loop has not ended, and the kernel's `while` loops have run {values[0]} iterations"
        if isinstance(statement, ir.For):
            message = f"this loop has {values[0]:,} iterations; a bound may have wrapped around"
        hint = (
            "if it does end, raise the option max_steps: `npujax run --max-steps N`, or in npujax.as_function"
        )
        return diagnostic("no-progress", message, at, help=hint)
    if fault is Fault.TOO_MANY_GRADIENT_STEPS:
        message = f"differentiating this takes more than {values[0]} steps"
        return diagnostic("limit", message, at, help="raise the option max_gradient_steps")
    if isinstance(statement, ir.Require):
        pairs = zip(values, statement.values, strict=False)
        shown = [number % 2**64 if value.dtype.kind == "uint" else number for number, value in pairs]
        index = tuple(shown[: statement.index_rank]) or None
        return diagnostic(
            statement.code,
            statement.message.format(*shown),
            at,
            help=statement.help,
            index=index,
            subcode=statement.subcode,
        )
    if isinstance(statement, ir.TileApply) and statement.fault:
        code, message = statement.fault
        return diagnostic(code, message.format(*values), at, index=tuple(values[1:3]))
    if isinstance(statement, ir.Barrier):
        message = f"this {member} does not reach the barrier, at which {values[0]} others wait"
        hint = f"every {member} must reach it equally often: look for a branch, `break` or `return` before it"
        return diagnostic("barrier-divergence", message, at, help=hint)
    message = f"this loop never ends: nothing that it tests changes, and no other {member} can advance"
    return diagnostic("no-progress", message, at)
