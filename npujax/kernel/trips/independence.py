"""Proves that consecutive trips of a loop may run at once, because none touches what another stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout, written_by
from npujax.kernel.analysis.linear import Linear, LinearForms
from npujax.kernel.analysis.ranges import Ranges
from npujax.memory.arrays import Array

Access = ir.Load | ir.Store

_MOST_CELLS = 2**20  # that are listed for one access, or lie between the first and the last


class _Footprint(NamedTuple):
    """The cells that an access may touch. Masks are ignored."""

    cells: Array  # with a row for each trip
    shift: Mapping[ir.Var, int]  # by which all of them move, in cells for each unit of a variable


@dataclass(frozen=True)
class Facts:
    """What is known of a module's integers and memory."""

    layout: Layout
    ranges: Ranges
    forms: LinearForms


def accesses_in(body: ir.Body) -> list[Access]:
    return [statement for statement in ir.walk(body) if isinstance(statement, Access)]


def stride_of(address: Linear, loop: ir.For) -> int:
    """Return how far an address moves from one trip to the next. The loop's step must be a constant."""
    assert isinstance(loop.step, ir.Const)
    return address.terms.get(loop.result, 0) * int(loop.step.value) + address.terms.get(loop.count, 0)


def are_independent(loop: ir.For, trips: int, facts: Facts) -> bool:
    """Whether so many trips may run at once, from any trip on, with no change in what they load or store."""
    inner_loops = tuple(each for each in ir.walk(loop.body) if isinstance(each, ir.For))
    for buffer in written_by(loop.body, facts.layout):
        accesses = [each for each in accesses_in(loop.body) if facts.layout[each.view.allocation] is buffer]
        # Of the equal indices of one store the last wins, as it does in a loop.
        is_one_store = len(accesses) == 1 and accesses[0] not in accesses_in(inner_loops)
        if not is_one_store and not _are_apart(accesses, buffer, loop, trips, facts):
            return False
    return True


def _are_apart(accesses: Sequence[Access], buffer: Buffer, loop: ir.For, trips: int, facts: Facts) -> bool:
    """Whether each cell that one of the trips may store is touched by that trip alone."""
    footprints = []
    for access in accesses:
        footprint = _footprint(access, buffer, loop, trips, facts)
        if footprint is None:
            return False
        footprints.append(footprint)
    first = min(each.cells.min() for each in footprints)
    span = max(each.cells.max() for each in footprints) - first + 1
    if span > _MOST_CELLS or any(each.shift != footprints[0].shift for each in footprints):
        return False

    own_trip = np.arange(trips)[:, None]
    nobody = -1
    writers = np.full(span, nobody)
    for access, footprint in zip(accesses, footprints, strict=True):
        if isinstance(access, ir.Store):
            writers[footprint.cells - first] = own_trip
    seen = (writers[each.cells - first] for each in footprints)
    return all(((writer == own_trip) | (writer == nobody)).all() for writer in seen)


def _footprint(access: Access, buffer: Buffer, loop: ir.For, trips: int, facts: Facts) -> _Footprint | None:
    """Return the footprint of an access in so many trips, or None if it is unknown or too large to list."""
    address = facts.forms.of_address(access)
    if address is None:
        return None
    setters = {variable: each for each in ir.walk(loop.body) for variable in each.results()}
    elements = np.unique(address.constant)
    for variable in address.terms.keys() & setters.keys():
        values = _values_of(variable, setters[variable], facts.ranges)
        if values is None or trips * len(values) * len(elements) > _MOST_CELLS:
            return None
        elements = np.unique(np.add.outer(elements, address.terms[variable] * np.array(values, np.int64)))
    if not len(elements):
        return None
    width = access.view.dtype.itemsize // buffer.cell.itemsize
    by_trip = np.add.outer(stride_of(address, loop) * np.arange(trips), elements)
    cells = np.add.outer(by_trip * width, np.arange(width)).reshape(trips, -1)
    # The loop's own variables count too, since they say where the first of these trips is.
    shift = {each: factor * width for each, factor in address.terms.items() if each not in setters}
    return _Footprint(cells, shift)


def _values_of(variable: ir.Var, setter: ir.Statement, ranges: Ranges) -> range | None:
    """Return the values that the counter of an inner loop may have, or None if they cannot be listed."""
    if not isinstance(setter, ir.For) or ranges.most_trips(setter) > _MOST_CELLS:
        return None
    if variable is setter.count:
        return range(ranges.most_trips(setter))
    if isinstance(setter.start, ir.Const) and isinstance(setter.step, ir.Const):
        return range(int(setter.start.value), ranges.of(setter.stop).high, int(setter.step.value))
    return None
