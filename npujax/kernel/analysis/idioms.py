"""Recognises what correct kernels do on purpose, and what the checker would otherwise take for a fault.

These are heuristics. Most exempt an access from a rule or make an error a warning, so a wrong match can hide
a fault. docs/checker.md describes them for users.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from enum import IntEnum

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, tile_ops
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.controls import with_controls
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.analysis.numbering import ValueNumbers

# The atomics that a kernel may skip after a plain read, as in `if v > best[0]: atomic_max(best[0], v)`.
_RETESTING = frozenset({"cas", "max", "min", "or", "and", "exch"})

_once = functools.lru_cache(maxsize=256)  # a kernel may be checked many times


def scalar_bodies(body: ir.Body) -> Iterator[ir.Body]:
    """Yield the body and those nested in it, less the bodies of launches and instructions."""
    yield body
    for statement in body:
        if not isinstance(statement, ir.Launch | ir.Instruction):
            for inner in statement.bodies():
                yield from scalar_bodies(inner)


@_once
def reads_used_before_overwrite(analysis: Analysis) -> set[ir.Statement]:
    """Return the scalar reads whose value the core needs before it can issue what overwrites them.

    The core must wait for such a read, so no flag is needed between the read and the write.
    """
    found: set[ir.Statement] = set()
    for body in scalar_bodies(analysis.module.body):
        for place, statement in enumerate(body):
            if isinstance(statement, ir.Load):
                buffer = analysis.layout[statement.view.allocation]
                if _is_used_first(analysis, body[place + 1 :], {statement.result}, buffer):
                    found.add(statement)
    return found


def _is_used_first(analysis: Analysis, body: ir.Body, values: set[ir.Var], buffer: Buffer) -> bool | None:
    """Whether one of `values` is used before another pipe writes the buffer; None if neither happens.

    The first use or write in source order decides, even in an arm that a run may skip. The variables that are
    computed from `values` are added to that set.
    """
    for statement in body:
        is_issued = isinstance(statement, ir.Launch | ir.Instruction)
        parts = list(ir.walk((statement,))) if is_issued else [statement]
        is_user = any(not values.isdisjoint(part.uses()) for part in parts)
        if isinstance(statement, ir.Pure):
            if is_user:
                values.add(statement.result)
        elif is_user and not isinstance(statement, ir.Require):  # the device makes no such checks
            return True
        elif is_issued:
            written = (view for part in parts for view in part.views_written())
            if any(analysis.layout[view.allocation] is buffer for view in written):
                return False
        else:
            for inner in statement.bodies():
                found = _is_used_first(analysis, inner, values, buffer)
                if found is not None:
                    return found
    return None


@_once
def polling_reads(analysis: Analysis) -> set[ir.Statement]:
    """Return the scalar reads of a tensor with which a core waits in a loop for another core's write."""
    outer = {statement for body in scalar_bodies(analysis.module.body) for statement in body}
    return {
        read
        for loop, watch in analysis.watches.items()
        if watch.polls and isinstance(loop, ir.While)
        for read in ir.walk(loop.body)
        if isinstance(read, ir.Load)
        and read in outer
        and not read.view.allocation.is_on_chip
        and analysis.layout[read.view.allocation] in watch.buffers
    }


@_once
def reads_guarding_atomics(analysis: Analysis) -> set[ir.Statement]:
    """Return the reads that decide whether to try an atomic on their own tensor, or give its first guess.

    A race of such a read with the atomic is only a warning, since the atomic tests the element again.
    """
    found: set[ir.Statement] = set()
    if not _has_scalar_reads(analysis):
        return found
    inputs = _scalar_inputs(analysis)
    for atomic, controls in with_controls(analysis.module.body):
        if isinstance(atomic, ir.Atomic) and atomic.op in _RETESTING:
            deciding = reached(controls, inputs)
            if atomic.op == "cas":
                deciding |= reached(atomic.inputs[:1], inputs)
            else:  # only a `cas` notices that its new value was computed from an old one
                deciding -= reached(atomic.inputs, inputs)
            reads = _reads_of(analysis, deciding)
            found.update(read for read in reads if read.view.allocation is atomic.view.allocation)
    return found


@_once
def reads_guarding_stores(analysis: Analysis) -> set[ir.Statement]:
    """Return the reads that decide a store to their own element, as in `if not seen[k]: seen[k] = 1`.

    A race of such a read is only a warning if all the stores have one value. A read is left out where a stale
    value does harm: if the stored value is computed from it, or if it also decides whether an atomic counts
    something.
    """
    found: set[ir.Statement] = set()
    if not _has_scalar_reads(analysis):
        return found
    counting: set[ir.Statement] = set()
    inputs = _scalar_inputs(analysis)
    numbers = _IndexNumbers(analysis)

    def place(access: ir.Load | ir.Store) -> tuple[ir.View, list[Hashable]]:
        return access.view, [numbers.number(part) for part in access.index]

    for statement, controls in with_controls(analysis.module.body):
        if isinstance(statement, ir.Store) and controls:
            deciding = reached(controls, inputs) - reached([statement.value], inputs)
            found.update(read for read in _reads_of(analysis, deciding) if place(read) == place(statement))
        elif isinstance(statement, ir.Atomic) and statement.op not in _RETESTING:
            counting.update(_reads_of(analysis, reached(controls, inputs)))
    return found - counting


class _IndexNumbers(ValueNumbers):
    """Value numbers that see through an index which is spelt out twice, with loads from inputs in it."""

    def _number_of_result(self, statement: ir.Statement, result: ir.Var) -> Hashable:
        if isinstance(statement, ir.Load):
            buffer = self.analysis.layout[statement.view.allocation]
            if buffer not in self.analysis.written:
                return self._of_formula(statement.view, statement, result)
        return super()._number_of_result(statement, result)


def _has_scalar_reads(analysis: Analysis) -> bool:
    outside_registers = (each for each in analysis.statements if each not in analysis.register_calls)
    return any(isinstance(statement, ir.Load) for statement in outside_registers)


def _reads_of(analysis: Analysis, values: set[ir.Value]) -> list[ir.Load]:
    return [s for s in analysis.statements if isinstance(s, ir.Load) and s.result in values]


def _scalar_inputs(analysis: Analysis) -> dict[ir.Value, list[ir.Value]]:
    """Map each variable to those that it is computed from, and to the conditions of its assignments."""
    inputs: dict[ir.Value, list[ir.Value]] = {}
    for statement, controls in with_controls(analysis.module.body):
        if not isinstance(statement, ir.Load | ir.Atomic):
            own = [*statement.uses(), *(controls if isinstance(statement, ir.Assign) else ())]
            for result in statement.results():
                inputs.setdefault(result, []).extend(own)
    return inputs


class _Offset(IntEnum):
    """What an integer depends on. A result takes the greatest kind of its operands, or is `SHIFTED`."""

    CONSTANT = 0
    ARGUMENT = 1  # scalar arguments and constants alone
    POSITION = 2  # it differs between lanes or iterations
    SHIFTED = 3  # a position plus an argument


@_once
def updated_in_place(analysis: Analysis) -> set[ir.Allocation]:
    """Return the tensors that seem meant to be written only in part, as a key-value cache is.

    Either the data choose what is written, or an argument says where the writing starts. Such a tensor gets
    no `unwritten-output` warning. The fields of a tiling struct do not count as data.
    """
    inputs = _scalar_inputs(analysis)
    offsets = _offsets(analysis)
    reads = (each for each in analysis.statements if isinstance(each, ir.Load | ir.Atomic))
    data = {read.result for read in reads if not _is_tiling(read)}
    found = set()
    for statement, controls in with_controls(analysis.module.body):
        for view in statement.views_written():
            if not view.allocation.is_on_chip:
                index = statement.index if isinstance(statement, ir.Store | ir.Atomic) else ()
                place = [view.offset, *index]
                is_shifted = any(offsets.get(part) in (_Offset.ARGUMENT, _Offset.SHIFTED) for part in place)
                if is_shifted or not data.isdisjoint(reached([*place, *controls], inputs)):
                    found.add(view.allocation)
    return found


def _is_tiling(read: ir.Load | ir.Atomic) -> bool:
    """Whether a read takes a size from a list in a tiling struct. Such a list is named `struct.field`."""
    return "." in read.view.allocation.name


def _offsets(analysis: Analysis) -> dict[ir.Value, _Offset]:
    """Return what each variable depends on."""
    found: dict[ir.Value, _Offset] = {
        each.holds: _Offset.ARGUMENT for each in analysis.module.parameters if isinstance(each.holds, ir.Var)
    }
    for statement in analysis.statements:
        kinds = {found.get(operand, _Offset.CONSTANT) for operand in statement.uses()}
        if isinstance(statement, ir.For):
            kinds = {found.get(statement.start, _Offset.CONSTANT), _Offset.POSITION}
        elif isinstance(statement, ir.Position):
            kinds = {_Offset.CONSTANT if statement.of is ir.Coordinate.BLOCK_COUNT else _Offset.POSITION}
        elif not isinstance(statement, ir.Let | ir.Cast | ir.Apply):
            kinds = {_Offset.POSITION}
        adds = isinstance(statement, ir.For) or (isinstance(statement, ir.Apply) and statement.op == "add")
        if adds and kinds == {_Offset.ARGUMENT, _Offset.POSITION}:
            kinds = {_Offset.SHIFTED}
        found |= dict.fromkeys(statement.results(), max(kinds, default=_Offset.CONSTANT))
    return found


@_once
def aliases(analysis: Analysis) -> set[frozenset[ir.Allocation]]:
    """Return the pairs of tiles that seem to share an address on purpose, to pass data on.

    Either one operation reads one tile and writes the other, or one tile is only a view of the other: it is
    read before anything writes it.
    """
    pairs: set[frozenset[ir.Allocation]] = set()
    written: set[ir.Allocation] = set()
    for statement in ir.walk_outside_instructions(analysis.module.body):
        read = _tiles_of(tile_ops.views_read(statement))
        results = _tiles_of(tile_ops.views_written(statement))
        for tile in read:
            others = results if tile in written else results | written
            for other in others:
                if other.space is tile.space and not set(other.addresses).isdisjoint(tile.addresses):
                    pairs.add(frozenset((tile, other)))
        written |= results
    return pairs


def _tiles_of(views: list[ir.View]) -> set[ir.Allocation]:
    return {view.allocation for view in views if view.allocation.is_on_chip}
