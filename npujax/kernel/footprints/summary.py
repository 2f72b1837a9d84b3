"""Sums up the steps of a call: the bytes that it reads and writes, and what is wrong within it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.footprints.replay import Step, replay
from npujax.kernel.footprints.slicing import slice_of
from npujax.memory.arrays import Array, runs
from npujax.memory.events import Kind, SyncKind
from npujax.memory.register_order import Hazard, RegisterOrder, Touch


@dataclass(frozen=True, eq=False)
class Part:
    """The bytes that a call reads, or those that it writes, through one allocation."""

    view: ir.View
    kind: Kind
    starts: Array  # of ranges, as addresses in UB
    stops: Array
    lines: Sequence[tuple[Location, Array, Array]]  # the same for each statement alone

    def line_at(self, byte: int) -> Location:
        """Return the line of the first statement that touches a byte."""
        return next(at for at, starts, stops in self.lines if ((starts <= byte) & (byte < stops)).any())


class Overrun(NamedTuple):
    """A used lane of a load that lies outside its tile."""

    load: ir.Load
    element: int  # counted from the start of the tile


@dataclass(frozen=True, eq=False)
class Footprint:
    # The reads come first. They leave out what the call itself has stored before: that is set, and whatever
    # races with such a read races with the store too.
    parts: tuple[Part, ...]
    hazards: tuple[Hazard, ...]
    overruns: tuple[Overrun, ...]


@functools.lru_cache(maxsize=1024)
def footprint_of(call: ir.Instruction, inputs: bytes, observations: tuple[bytes, ...]) -> Footprint:
    """Return the footprint of a call, given the 64-bit integers that its slice needs from the real run."""
    code = slice_of(call)
    numbers = np.frombuffer(inputs, np.int64)[: len(code.inputs)].tolist()
    steps = replay(code, numbers, (np.frombuffer(each, np.int64) for each in observations))
    order = RegisterOrder(max((_end(each.statement) for each in steps if isinstance(each, Step)), default=0))
    touched: dict[ir.Load | ir.Store, list[Array]] = defaultdict(list)
    overruns: dict[ir.Load, Overrun] = {}
    for number, step in enumerate(steps):
        if isinstance(step, SyncKind):
            order.barrier(number, step)
            continue
        statement = step.statement
        if not step.elements.size:
            continue
        touch = Touch(number, statement.at, statement.register)
        if isinstance(statement, ir.Store):
            addresses = _addresses(step)
            order.store(touch, addresses, step.latest_load)
        else:
            addresses = order.load(touch, _addresses(step))
            outside = step.elements[(step.elements < 0) | (step.elements >= statement.view.shape[0])]
            if outside.size:
                overruns.setdefault(statement, Overrun(statement, int(outside[0])))
        touched[statement].append(addresses)
    parts = (*_parts(touched, ir.Load, "read"), *_parts(touched, ir.Store, "write"))
    return Footprint(parts, tuple(order.hazards.values()), tuple(overruns.values()))


def _end(statement: ir.Load | ir.Store) -> int:
    allocation = statement.view.allocation
    return max(allocation.addresses) + allocation.slot_bytes


def _addresses(step: Step) -> Array:
    """Return the address in UB of each byte of a step that lies within its allocation."""
    view = step.statement.view
    first = min(view.allocation.addresses)
    itemsize = view.dtype.itemsize
    starts = first + (step.offset + step.elements) * itemsize
    starts = starts[(starts >= first) & (starts + itemsize <= _end(step.statement))]
    return np.add.outer(starts, np.arange(itemsize)).ravel()


def _parts(touched: dict[ir.Load | ir.Store, list[Array]], kind_of_statement: type, kind: Kind) -> list[Part]:
    by_allocation: dict[ir.Allocation, list[ir.Load | ir.Store]] = defaultdict(list)
    for statement in touched:
        if isinstance(statement, kind_of_statement):
            by_allocation[statement.view.allocation].append(statement)
    parts = []
    for statements in by_allocation.values():
        addresses = [np.concatenate(touched[statement]) for statement in statements]
        lines = [(each.at, *runs(own)) for each, own in zip(statements, addresses, strict=True)]
        starts, stops = runs(np.concatenate(addresses))
        if starts.size:
            parts.append(Part(statements[0].view, kind, starts, stops, lines))
    return parts
