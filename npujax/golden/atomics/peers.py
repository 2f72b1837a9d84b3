"""Works out what is the same for any two threads, or any two blocks, that get the same old values."""

from __future__ import annotations

import itertools

from npujax.golden.atomics.dependence import Dependence
from npujax.kernel import ir
from npujax.kernel.analysis import tile_ops
from npujax.kernel.analysis.buffers import Buffer


class Peers:
    """A value is *personal* if it may differ between peers all the same.

    Blocks are compared thread by thread and iteration by iteration. Threads are compared across both.
    """

    def __init__(self, dependence: Dependence, *, are_blocks: bool) -> None:
        self._dependence = dependence
        self._are_blocks = are_blocks
        self._personal: set[ir.Var | Buffer] = set()
        count = -1
        while count != len(self._personal):
            count = len(self._personal)
            for statement in dependence.steps:
                if self._gives_personal(statement):
                    self._personal.update(map(dependence.buffer, tile_ops.views_written(statement)))
                    if not isinstance(statement, ir.Atomic):
                        self._personal.update(statement.results())

    def is_personal(self, *values: ir.Value) -> bool:
        return not self._personal.isdisjoint(values)

    def has_fair_guards(self, statement: ir.Statement) -> bool:
        """Whether the guards that depend on old values treat all peers alike, as `slot < capacity` does."""
        clauses = self._dependence.clauses[statement]
        return not any(self._dependence.of(*clause) and self.is_personal(*clause) for clause in clauses)

    def has_personal_guards(self, statement: ir.Statement) -> bool:
        return self.is_personal(*itertools.chain(*self._dependence.clauses[statement]))

    def _gives_personal(self, statement: ir.Statement) -> bool:
        dependence = self._dependence
        uses_personal = self.is_personal(*statement.uses())
        match statement:
            case ir.Position():
                if statement.of is ir.Coordinate.THREAD:
                    return not self._are_blocks
                return statement.of is not ir.Coordinate.BLOCK_COUNT
            case ir.Let() | ir.Apply() | ir.Cast() | ir.Bitcast():
                return uses_personal
            case ir.Assign():
                deciders = itertools.chain(*dependence.clauses_since_definition(statement))
                is_carried = not self._are_blocks and self._is_carried(statement)
                return uses_personal or is_carried or self.is_personal(*deciders)
            case ir.Load() if dependence.buffer(statement.view) not in dependence.writers:
                return uses_personal
            case ir.Load():
                buffer = dependence.buffer(statement.view)
                return uses_personal or not buffer.is_on_chip or buffer in self._personal
            case ir.Store() | ir.For() | ir.Shuffle() if self._are_blocks:
                return uses_personal or self.has_personal_guards(statement)
        return True  # the safe side

    def _is_carried(self, assign: ir.Assign) -> bool:
        """Whether it is in a loop, and its variable is from outside that."""
        loops = (each for each in self._dependence.analysis.statements if isinstance(each, ir.While | ir.For))
        bodies = (set(ir.walk(loop.body)) for loop in loops)
        return any(
            assign in body and self._dependence.definitions[assign.result] not in body for body in bodies
        )
