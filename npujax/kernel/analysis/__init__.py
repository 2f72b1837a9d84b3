"""What engines and the checker need to know about a module, worked out once.

A *lane* is a thread, or a core outside SIMT code.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout, lay_out, written_by
from npujax.kernel.analysis.faults import UNLOCATED, Fault, describe_fault
from npujax.kernel.analysis.fractals import unobserved_fractals
from npujax.kernel.analysis.loops import independent_loops
from npujax.kernel.analysis.progress import Watch, watches
from npujax.kernel.analysis.runs import run_lengths
from npujax.kernel.analysis.suspension import Suspension, suspension
from npujax.kernel.verifier import verify
from npujax.memory.events import SyncKind

# The limit for a tensor of a launch. Addresses have 32 bits, so that JAX can transform a launch for a caller
# that has not enabled 64-bit types.
MAX_TENSOR_BYTES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Analysis:
    """A verified module, with the results of the analyses that every run needs."""

    module: ir.Module
    unfolded: ir.Module  # the module as it was read, before its constants were folded
    layout: Layout
    statements: tuple[ir.Statement, ...]  # all statements, nested ones too, in source order
    watches: dict[ir.While | ir.For, Watch]  # what decides whether each loop that may wait ends
    independent: frozenset[ir.For]  # the loops whose iterations may run at once
    written: frozenset[Buffer]
    written_parameters: tuple[ir.Parameter, ...]  # the tensors that it may write

    @functools.cached_property
    def outputs(self) -> tuple[ir.Parameter, ...]:
        """The written parameters that get a result. Of those that share one memory, only the last does."""
        return tuple({parameter.holds: parameter for parameter in self.written_parameters}.values())

    @functools.cached_property
    def numbers(self) -> dict[ir.Statement, int]:
        """The place of each statement in source order, from 1."""
        return {statement: number for number, statement in enumerate(self.statements, start=1)}

    @functools.cached_property
    def by_origin(self) -> dict[object, ir.Statement]:
        return {statement.origin: statement for statement in self.statements}

    @functools.cached_property
    def instructions(self) -> dict[ir.Statement, ir.Instruction]:
        """For each statement inside an instruction, that instruction."""
        instructions = (each for each in self.statements if isinstance(each, ir.Instruction))
        return {inner: instruction for instruction in instructions for inner in ir.walk(instruction.body)}

    @functools.cached_property
    def register_calls(self) -> dict[ir.Statement, ir.Instruction]:
        """For each statement of register code, its call."""
        return {inner: call for inner, call in self.instructions.items() if call.is_register_code}

    @functools.cached_property
    def issue_numbers(self) -> dict[ir.Statement, int]:
        """As `numbers`, but an instruction and all that is in it count as one."""
        outer = ir.walk_outside_instructions(self.module.body)
        issued = (each for each in outer if not (isinstance(each, ir.Apply) and each.is_identity))
        numbers = {statement: number for number, statement in enumerate(issued, start=1)}
        return numbers | {inner: numbers[instruction] for inner, instruction in self.instructions.items()}

    @functools.cached_property
    def used(self) -> frozenset[ir.Var]:
        return frozenset(variable for statement in self.statements for variable in statement.uses())

    @functools.cached_property
    def awaited(self) -> frozenset[Buffer]:
        """The buffers that some loop may wait on: the kernel writes them, and they decide if it ends."""
        return frozenset(buffer for watch in self.watches.values() for buffer in watch.buffers)

    @functools.cached_property
    def unobserved_fractals(self) -> frozenset[Buffer]:
        """The buffers of fractal tiles whose elements may lie in any order."""
        return unobserved_fractals(self.statements, self.layout)

    @functools.cached_property
    def oversized(self) -> list[Buffer]:
        """The tensors in use that 32-bit addresses cannot span."""
        tensors = dict.fromkeys(buffer for buffer in self.layout.values() if not buffer.is_on_chip)
        return [buffer for buffer in tensors if buffer.allocations[0].slot_bytes > MAX_TENSOR_BYTES]

    @functools.cached_property
    def probes(self) -> dict[int, ir.Probe]:
        """The probes, by their numbers."""
        return {self.numbers[each]: each for each in self.statements if isinstance(each, ir.Probe)}

    @functools.cached_property
    def has_register_code(self) -> bool:
        return any(isinstance(each, ir.Instruction) and each.is_register_code for each in self.statements)

    @functools.cached_property
    def run_lengths(self) -> dict[ir.Statement, int]:
        return run_lengths(self.module.body, self.layout)

    @functools.cached_property
    def prints(self) -> bool:
        return any(isinstance(statement, ir.Print | ir.Dump) for statement in self.statements)

    @functools.cached_property
    def block_barriers(self) -> list[ir.Barrier]:
        """The barriers outside launches, at which all cores meet."""
        launches = [statement for statement in self.statements if isinstance(statement, ir.Launch)]
        inside = {inner for launch in launches for inner in ir.walk(launch.body)}
        return [each for each in self.statements if isinstance(each, ir.Barrier) and each not in inside]

    @functools.cached_property
    def has_grid_barrier(self) -> bool:
        return any(isinstance(statement, ir.GridBarrier) for statement in self.statements)

    @functools.cached_property
    def has_cross_core_flags(self) -> bool:
        kinds = (SyncKind.CROSS_CORE_SET, SyncKind.CROSS_CORE_WAIT)
        return any(isinstance(each, ir.Sync) and each.kind in kinds for each in self.statements)

    @functools.cached_property
    def may_wait(self) -> bool:
        """Whether lanes may have to wait for others: on memory, on a flag, or at different barriers."""
        if self.awaited or self.has_cross_core_flags:
            return True
        if self.block_barriers and len(self.module.cores) > 1:
            return True
        if len(self.block_barriers) < 2:
            return False
        branching = (each for each in self.statements if isinstance(each, ir.If | ir.For | ir.While))
        return any(inner in self.block_barriers for each in branching for inner in ir.walk((each,)))

    @functools.cached_property
    def suspension(self) -> Suspension:
        return suspension(self.module.body, self.watches)

    def numbers_in(self, body: ir.Body) -> range:
        """Return the numbers that a body spans. A statement that an engine has added has none."""
        numbers = [self.numbers[each] for each in ir.walk(body) if each in self.numbers]
        return range(min(numbers), max(numbers) + 1) if numbers else range(0)

    def other_arms(self, statement: ir.Statement) -> Iterator[range]:
        """Yield the statement numbers of each arm that a lane skips to reach `statement`."""
        branches = (each for each in self.statements if isinstance(each, ir.If))
        for branch in branches:
            for taken, other in ((branch.then, branch.otherwise), (branch.otherwise, branch.then)):
                if other and statement in ir.walk(taken):
                    yield self.numbers_in(other)

    @functools.cached_property
    def detail_count(self) -> int:
        """The length of a fault's details: its core, its thread, and two words for each value shown."""
        counts = [len(each.values) for each in self.statements if isinstance(each, ir.Require)]
        return 2 + 2 * max([1, *counts])

    def of_rewritten(self, module: ir.Module) -> Analysis:
        """Return the analysis of an equivalent module. It has these very buffers and outputs."""
        verify(module)
        return dataclasses.replace(
            self,
            module=module,
            statements=tuple(ir.walk(module.body)),
            watches=watches(module, self.layout),
            independent=independent_loops(module, self.layout),
        )

    def site(self, statement: ir.Statement, fault: Fault) -> int:
        """Return the number by which a run reports this fault of this statement."""
        return self.numbers[statement] * len(Fault) + fault

    def describe(self, site: int, details: Sequence[int]) -> Diagnostic:
        """Return the diagnostic for the numbers that a run has reported."""
        if site == UNLOCATED:
            message = "one way of running this kernel meets a fault and another does not: a bug in npujax"
            return diagnostic("unsupported", message, self.module.at)
        number, fault = divmod(site, len(Fault))
        core, thread, *words = details
        pairs = zip(words[::2], words[1::2], strict=True)
        values = [(high << 32) + (low & 0xFFFFFFFF) for low, high in pairs]
        in_launch = thread >= 0
        found = describe_fault(self.statements[number - 1], Fault(fault), values, in_launch)
        block = core // len(self.module.cores)
        return dataclasses.replace(found, block=block, thread=thread if in_launch else None)


def analyse(module: ir.Module, unfolded: ir.Module | None = None) -> Analysis:
    verify(module)
    layout = lay_out(module)
    written = written_by(module.body, layout)
    allocations = {allocation for buffer in written for allocation in buffer.allocations}
    return Analysis(
        module=module,
        unfolded=unfolded or module,
        layout=layout,
        statements=tuple(ir.walk(module.body)),
        watches=watches(module, layout),
        independent=independent_loops(module, layout),
        written=frozenset(written),
        written_parameters=tuple(each for each in module.parameters if each.holds in allocations),
    )
