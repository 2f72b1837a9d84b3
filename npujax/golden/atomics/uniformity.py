"""A uniformity analysis, under the assumption that atomics return the same old values to everyone.

It asks whether two threads would compute the same value if they got the same old values. For example:

    slot = atomic_add(n[0], 1)
    slot < capacity   # uniform: it depends on the ticket, but not on which thread drew it
    slot < thread_id  # divergent

Where a value is uniform, another order of the atomics only changes which thread computes it. `symmetry` and
`slots` rely on that to prove that no order gives the device's output. So wrongly calling a value uniform can
fail a correct device, while wrongly calling it divergent only loses a proof. When in doubt, say divergent.
"""

from __future__ import annotations

import itertools

from npujax.golden.atomics.dependence import Dependence
from npujax.kernel import ir
from npujax.kernel.analysis import tile_ops
from npujax.kernel.analysis.buffers import Buffer


class Uniformity:
    """The variables and buffers that may be divergent, found by iterating to a fixed point.

    With `across_blocks`, uniform means that thread t in iteration i of one block has the same value as thread
    t in iteration i of any other block. So thread indices and loop variables can be uniform.

    Without it, uniform means the same value for any two threads, in any two iterations of a loop. So thread
    indices, loop variables and loop-carried variables are divergent.
    """

    def __init__(self, dependence: Dependence, *, across_blocks: bool) -> None:
        self._dependence = dependence
        self._across_blocks = across_blocks
        self._divergent: set[ir.Var | Buffer] = set()
        count = -1
        while count != len(self._divergent):
            count = len(self._divergent)
            for statement in dependence.steps:
                if self._gives_divergent(statement):
                    self._divergent.update(map(dependence.buffer, tile_ops.views_written(statement)))
                    # This is the central assumption: an atomic's old value counts as uniform, because the
                    # threads or blocks that are compared are taken to get the same one.
                    if not isinstance(statement, ir.Atomic):
                        self._divergent.update(statement.results())

    def is_divergent(self, *values: ir.Value) -> bool:
        """Whether any of the values may be divergent."""
        return not self._divergent.isdisjoint(values)

    def order_guards_are_uniform(self, statement: ir.Statement) -> bool:
        """Whether each guard of the statement that depends on the order of atomics is uniform.

        `slot < capacity` is such a guard. One that ignores the order, such as `x[thread_id] > 0`, may
        diverge.
        """
        # A clause holds the variables of one branch, loop or jump that can skip the statement.
        for clause in self._dependence.clauses[statement]:
            depends_on_order = bool(self._dependence.of(*clause))
            if depends_on_order and self.is_divergent(*clause):
                return False
        return True

    def has_divergent_guards(self, statement: ir.Statement) -> bool:
        """Whether any branch, loop or jump that can skip the statement may be divergent."""
        return self.is_divergent(*itertools.chain(*self._dependence.clauses[statement]))

    def _gives_divergent(self, statement: ir.Statement) -> bool:
        """Whether the statement's results, or the values that it writes to memory, may be divergent."""
        dependence = self._dependence
        uses_divergent = self.is_divergent(*statement.uses())
        match statement:
            case ir.Position():
                if statement.of is ir.Coordinate.THREAD:
                    return not self._across_blocks
                return statement.of is not ir.Coordinate.BLOCK_COUNT
            case ir.Let() | ir.Apply() | ir.Cast() | ir.Bitcast():
                return uses_divergent
            case ir.Assign():
                deciders = itertools.chain(*dependence.clauses_since_definition(statement))
                is_carried = not self._across_blocks and self._is_loop_carried(statement)
                return uses_divergent or is_carried or self.is_divergent(*deciders)
            case ir.Load() if dependence.buffer(statement.view) not in dependence.writers:
                return uses_divergent
            case ir.Load():
                buffer = dependence.buffer(statement.view)
                return uses_divergent or not buffer.is_on_chip or buffer in self._divergent
            case ir.Store() | ir.For() | ir.Shuffle() if self._across_blocks:
                return uses_divergent or self.has_divergent_guards(statement)
        return True  # calling a value divergent can lose a proof, but never fails a correct device

    def _is_loop_carried(self, assign: ir.Assign) -> bool:
        """Whether the assignment is inside a loop, and its variable is defined outside that loop."""
        loops = (each for each in self._dependence.analysis.statements if isinstance(each, ir.While | ir.For))
        bodies = (set(ir.walk(loop.body)) for loop in loops)
        return any(
            assign in body and self._dependence.definitions[assign.result] not in body for body in bodies
        )
