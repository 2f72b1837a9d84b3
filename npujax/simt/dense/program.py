"""Makes the dense program of a kernel: partial evaluation, and then the passes over its nodes."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.kernel.passes.counted_loops import count_loops
from npujax.kernel.passes.redundancy import remove_redundancy, without_checker_statements
from npujax.kernel.passes.scopes import without_plain_scopes
from npujax.kernel.trips.rewriting import with_trips_at_once
from npujax.simt.declined import Declined
from npujax.simt.dense import nodes, schedule, store_merging
from npujax.simt.dense.chunking import narrowed
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.interchange import interchanged
from npujax.simt.dense.operands import without_unused
from npujax.simt.dense.partial_evaluator import Evaluated, partially_evaluate
from npujax.simt.dense.state import LaunchConfig, cells_of
from npujax.simt.dense.step_count import most_steps
from npujax.simt.dense.write_patterns import WritePatterns, write_patterns
from npujax.targets import CoreKind


@dataclass(frozen=True, eq=False)
class DenseProgram:
    body: nodes.Body  # in as few and as large operations as memory allows. `schedule` fits it to a CPU.
    scalars: dict[ir.Var, Array]  # the arguments that are not taken as constants
    patterns: WritePatterns
    source: ir.Body  # the statements that were evaluated
    whiles: frozenset[ir.Label]  # the loops among them whose steps must be counted against `max_steps`
    most_trips: dict[ir.Label, int]  # of each loop with static bounds

    @property
    def has_assumptions(self) -> bool:
        """Whether it rests on what only the run can tell, such as that a counter does not wrap."""
        return any(isinstance(node, nodes.Assert) and node.is_assumption for node in nodes.walk(self.body))

    @property
    def fallbacks(self) -> dict[ir.Launch, Declined]:
        """The launches that are left to the grid, and why."""
        return {
            node.launch: node.declined for node in nodes.walk(self.body) if isinstance(node, nodes.OnGrid)
        }


def dense_program(analysis: Analysis, config: LaunchConfig) -> DenseProgram | Declined:
    """Return the dense program of a kernel, or the reason why it has none."""
    if len(analysis.module.cores) > 1:
        return Declined("each block has several cores")
    if CoreKind.CUBE in analysis.module.cores:
        return Declined("it runs on the Cube")
    if analysis.may_wait:
        waiting = [loop for loop, watch in analysis.watches.items() if watch.buffers]
        first, *_ = waiting or analysis.block_barriers or [analysis.module]
        return Declined("lanes may have to wait for each other here", first.at)
    module = _for_registers(analysis, config) if analysis.has_register_code else analysis.module
    rewritten = count_loops(analysis.of_rewritten(without_plain_scopes(module)), config.blocks)
    program = _program(analysis, rewritten, config)
    # The grid must get a launch just as it was written, and it gives no derivative if an assumption fails.
    if (
        isinstance(program, Declined)
        or program.fallbacks
        or (config.for_derivatives and program.has_assumptions)
    ):
        return _program(analysis, analysis, config)
    return program


def _for_registers(analysis: Analysis, config: LaunchConfig) -> ir.Module:
    """Return the module with the trips of its register loops at once, given the specialisation constants."""
    module = without_checker_statements(analysis.module)
    constants = {variable: ir.Const(number, variable.dtype) for variable, number in config.constants}
    body = ir.rewritten(module.body, lambda statement: (statement.replacing(constants),))
    module = remove_redundancy(dataclasses.replace(module, body=body), config.blocks)
    return with_trips_at_once(module, analysis.layout, config.blocks)


def _program(original: Analysis, rewritten: Analysis, config: LaunchConfig) -> DenseProgram | Declined:
    """Evaluate `rewritten`, which does what `original` does, and run the passes on its nodes."""
    evaluated = partially_evaluate(rewritten, config)
    if isinstance(evaluated, Declined):
        return evaluated
    cells = functools.partial(cells_of, blocks=config.blocks)
    body = without_unused(evaluated.body, set())
    body = store_merging.if_converted(body)
    body = without_unused(interchanged(body, cells), set())
    body = store_merging.stacked(body)
    body = narrowed(body)
    patterns = write_patterns(body, cells)
    largest = max(map(cells, rewritten.layout.values()), default=0)
    in_memory = schedule.within_memory(body, largest)
    if in_memory is None:
        return Declined("its loops have too many iterations to run at once")
    program = DenseProgram(
        in_memory,
        evaluated.scalars,
        patterns,
        rewritten.module.body,
        _counted_whiles(original, rewritten, evaluated, config),
        evaluated.most_trips,
    )
    has_only_scalar_code = nodes.lanes_of(tuple(nodes.accesses(body))) <= config.blocks
    if has_only_scalar_code and program.fallbacks:
        return next(iter(program.fallbacks.values()))
    return program


def _counted_whiles(
    original: Analysis, rewritten: Analysis, evaluated: Evaluated, config: LaunchConfig
) -> frozenset[ir.Label]:
    """Return the labels of the `while` loops, or none if they provably stay within `max_steps`."""
    whiles = frozenset(each.label for each in original.statements if isinstance(each, ir.While))
    if any(isinstance(node, nodes.Repeat | nodes.OnGrid) for node in nodes.walk(evaluated.body)):
        return whiles
    steps = most_steps(rewritten.module.body, whiles, evaluated.most_trips)
    return whiles if steps > config.max_trips // ITERATIONS_PER_STEP else frozenset()
