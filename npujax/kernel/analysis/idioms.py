"""Recognises what right kernels do on purpose, and what the checker would otherwise take for a fault."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from enum import IntEnum

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.controls import with_controls
from npujax.kernel.analysis.dependences import reached

_RETESTING = frozenset({"cas", "max", "min", "or", "and", "exch"})  # the atomics that a read can spare


def scalar_bodies(body: ir.Body) -> Iterator[ir.Body]:
    """The body and those nested in it, less the bodies of launches and instructions."""
    yield body
    for statement in body:
        if not isinstance(statement, ir.Launch | ir.Instruction):
            for inner in statement.bodies():
                yield from scalar_bodies(inner)


def awaited_reads(analysis: Analysis) -> set[ir.Statement]:
    """The scalar reads whose value the core must have before it can issue anything that overwrites them."""
    return {
        statement
        for body in scalar_bodies(analysis.module.body)
        for place, statement in enumerate(body)
        if isinstance(statement, ir.Load)
        and _is_used_first(
            analysis, body[place + 1 :], {statement.result}, analysis.layout[statement.view.allocation]
        )
    }


def _is_used_first(analysis: Analysis, body: ir.Body, values: set[ir.Var], buffer: Buffer) -> bool | None:
    """Whether one of `values` is used before another pipe writes the buffer; None if neither happens."""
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


def polling_reads(analysis: Analysis) -> set[ir.Statement]:
    """The scalar reads of a tensor with which a core waits in a loop for another core's write."""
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


def reads_guarding_atomics(analysis: Analysis) -> set[ir.Statement]:
    """The reads that decide whether to try an atomic on their own tensor, or give its first guess."""
    found: set[ir.Statement] = set()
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


def reads_guarding_stores(analysis: Analysis) -> set[ir.Statement]:
    """The reads as in `if not seen[k]: seen[k] = 1`.

    An old value does harm if the new one is computed from it, or if it lets a thread count something again.
    """
    found: set[ir.Statement] = set()
    counting: set[ir.Statement] = set()
    inputs = _scalar_inputs(analysis)
    originals = _originals(analysis)

    def place(access: ir.Load | ir.Store) -> tuple[ir.View, list[ir.Value]]:
        return access.view, [originals.get(part, part) for part in access.index]

    for statement, controls in with_controls(analysis.module.body):
        if isinstance(statement, ir.Store) and controls:
            deciding = reached(controls, inputs) - reached([statement.value], inputs)
            found.update(read for read in _reads_of(analysis, deciding) if place(read) == place(statement))
        elif isinstance(statement, ir.Atomic) and statement.op not in _RETESTING:
            counting.update(_reads_of(analysis, reached(controls, inputs)))
    return found - counting


def _originals(analysis: Analysis) -> dict[ir.Value, ir.Value]:
    """For each value, the first that is computed in the same way, as when an index is spelt out twice."""
    assigned = {statement.result for statement in analysis.statements if isinstance(statement, ir.Assign)}
    originals: dict[ir.Value, ir.Value] = {}
    by_recipe: dict[Hashable, ir.Value] = {}
    for statement in analysis.statements:
        how: Hashable
        match statement:
            case ir.Apply():
                how, operands = statement.op, statement.inputs
            case ir.Cast():
                how, operands = (statement.rounding, statement.overflow), (statement.value,)
            case ir.Position():
                how, operands = statement.of, ()
            case ir.Load() if analysis.layout[statement.view.allocation] not in analysis.written:
                how, operands = statement.view, statement.index
            case _:
                continue
        if statement.result not in assigned:
            recipe = (how, statement.result.dtype, *(originals.get(each, each) for each in operands))
            originals[statement.result] = by_recipe.setdefault(recipe, statement.result)
    return originals


def _reads_of(analysis: Analysis, values: set[ir.Value]) -> list[ir.Load]:
    return [s for s in analysis.statements if isinstance(s, ir.Load) and s.result in values]


def _scalar_inputs(analysis: Analysis) -> dict[ir.Value, list[ir.Value]]:
    """For each variable, those that it is computed from or assigned under."""
    inputs: dict[ir.Value, list[ir.Value]] = {}
    for statement, controls in with_controls(analysis.module.body):
        if not isinstance(statement, ir.Load | ir.Atomic):
            own = [*statement.uses(), *(controls if isinstance(statement, ir.Assign) else ())]
            for result in statement.results():
                inputs.setdefault(result, []).extend(own)
    return inputs


class _Offset(IntEnum):
    """What an integer is made of."""

    CONSTANT = 0
    ARGUMENT = 1  # scalar arguments and constants alone
    POSITION = 2  # it differs between lanes or iterations
    SHIFTED = 3  # a position plus an argument


def updated_in_place(analysis: Analysis) -> set[ir.Allocation]:
    """The tensors that are meant to be written in part, as a cache is.

    Either the data choose what is written, or an argument says where the writing starts.
    """
    inputs, offsets = _scalar_inputs(analysis), _offsets(analysis)
    data = {s.result for s in analysis.statements if isinstance(s, ir.Load | ir.Atomic) and not _is_tiling(s)}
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
    """The lists of a tiling struct hold sizes, and are named `struct.field`."""
    return "." in read.view.allocation.name


def _offsets(analysis: Analysis) -> dict[ir.Value, _Offset]:
    """Constants are left out."""
    found: dict[ir.Value, _Offset] = {
        each.holds: _Offset.ARGUMENT for each in analysis.module.parameters if isinstance(each.holds, ir.Var)
    }
    for statement in analysis.statements:
        kinds = {found.get(operand, _Offset.CONSTANT) for operand in statement.uses()}
        if isinstance(statement, ir.For):
            kinds = {found.get(statement.start, _Offset.CONSTANT), _Offset.POSITION}
        elif isinstance(statement, ir.Position):
            kinds = {_Offset.CONSTANT if statement.of == "block_count" else _Offset.POSITION}
        elif not isinstance(statement, ir.Let | ir.Cast | ir.Apply):
            kinds = {_Offset.POSITION}
        adds = isinstance(statement, ir.For) or (isinstance(statement, ir.Apply) and statement.op == "add")
        if adds and kinds == {_Offset.ARGUMENT, _Offset.POSITION}:
            kinds = {_Offset.SHIFTED}
        found |= dict.fromkeys(statement.results(), max(kinds, default=_Offset.CONSTANT))
    return found


def aliases(analysis: Analysis) -> set[frozenset[ir.Allocation]]:
    """The pairs of tiles at the same addresses that pass data on through them.

    One operation turns one into the other in place, or one is a view: it is read before anything writes it.
    """
    pairs: set[frozenset[ir.Allocation]] = set()
    written: set[ir.Allocation] = set()
    for statement in ir.walk_outside_instructions(analysis.module.body):
        parts = list(ir.walk((statement,))) if isinstance(statement, ir.Instruction) else [statement]
        read = {view.allocation for part in parts for view in part.views_read() if view.allocation.is_on_chip}
        results = {
            view.allocation for part in parts for view in part.views_written() if view.allocation.is_on_chip
        }
        for tile in read:
            others = results if tile in written else results | written
            pairs.update(
                frozenset((tile, x)) for x in others if not set(x.addresses).isdisjoint(tile.addresses)
            )
        written |= results
    return pairs
