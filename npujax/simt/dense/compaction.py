"""Lets the few lanes that stay long in a loop go on by themselves.

Lanes go through a loop together, so one long row of a sparse matrix would hold up all the others. A large
`Repeat` therefore stops once most of its lanes are done. The rest are gathered, and go on in a copy of the
loop with a shorter axis, which may do the same again.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from npujax.ops.dtypes import BOOL, I32
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, StaticIndex, points, quotient_of_multiples, union, without_serial
from npujax.simt.dense.lanes import derived
from npujax.simt.dense.operands import Part, inputs_of, replaced

SHRINKS_BY = 24  # each copy has so many times fewer lanes. It costs as much to compile as the first.
FEWEST_LANES = 2048  # with fewer, an iteration takes hardly longer than it would with one

_LANE_LOCAL = (nodes.Constant, nodes.Holds, nodes.Compute, nodes.Select, nodes.Assert, nodes.Read)


def compacted(body: nodes.Body) -> nodes.Body:
    """Return the body with stragglers for each of its innermost loops that can have them."""
    result: list[nodes.Node] = []
    for node in body:
        if isinstance(node, nodes.Repeat) and may_compact(node):
            result += _with_stragglers(node)
        elif isinstance(node, nodes.Loop):
            result.append(dataclasses.replace(node, body=compacted(node.body)))
        else:
            result.append(node)
    return tuple(result)


def may_compact(loop: nodes.Repeat) -> bool:
    axes = loop.is_inside.axes
    # Gathering keeps the order of the lanes along one axis, and stores need theirs kept.
    allowed = (*_LANE_LOCAL, nodes.Write, nodes.Update) if len(axes) == 1 else _LANE_LOCAL
    is_large = nodes.lanes_of((loop,)) >= FEWEST_LANES and points(axes) >= SHRINKS_BY
    return is_large and all(isinstance(node, allowed) for node in loop.body)


def _with_stragglers(loop: nodes.Repeat) -> list[nodes.Node]:
    """Return the nodes that replace a loop."""
    hoister = _Hoister(loop.is_inside.axes)
    movable = hoister.loop(loop)
    return [*hoister.before, dataclasses.replace(loop, stragglers=_stragglers(movable, loop.is_inside.axes))]


def _stragglers(loop: nodes.Repeat, axes: Axes) -> nodes.Stragglers:
    shorter = derived(axes[0].place, max(2, points(axes) // SHRINKS_BY), *axes)

    @functools.cache
    def change(part: Part) -> Any:
        match part:
            case Array() if not set(axes).isdisjoint(part.axes):
                return Array(part.dtype, union(map(change, part.axes)))
            case Condition():
                return part.mapped(change, change)
        return shorter if part in axes else part

    # It starts from where the first loop has stopped.
    resumed = dataclasses.replace(
        loop, carries=tuple(each._replace(initial=each.variable) for each in loop.carries)
    )
    copy: nodes.Repeat = replaced(resumed, change)
    needed = [*inputs_of((resumed,)), *(carry.variable for carry in loop.carries)]
    inputs = tuple((array, change(array)) for array in needed if change(array) is not array)
    if may_compact(copy):
        copy = dataclasses.replace(copy, stragglers=_stragglers(copy, (shorter,)))
    return nodes.Stragglers(axes, shorter, inputs, copy)


class _Hoister:
    """Computes before a loop each static index in it that runs over some axes, so that it can be gathered."""

    def __init__(self, axes: Axes) -> None:
        self._axes = frozenset(axes)
        self._flags: dict[StaticIndex, Array] = {}
        self.before: list[nodes.Node] = []

    def loop(self, loop: nodes.Repeat) -> nodes.Repeat:
        body: list[nodes.Node] = []
        for node in loop.body:
            if isinstance(node, nodes.Constant) and not self._axes.isdisjoint(node.result.axes):
                self.before.append(node)
            elif isinstance(node, nodes.MemoryAccess):
                body.append(dataclasses.replace(node, address=self._address(node.address)))
            else:
                body.append(node)
        movable: nodes.Repeat = replaced(dataclasses.replace(loop, body=tuple(body)), self._part)
        return movable

    def _part(self, part: Part) -> Part:
        if not isinstance(part, Condition) or self._axes.isdisjoint(part.axes):
            return part
        kept = tuple(bound for bound in part.bounds if self._axes.isdisjoint(bound.axes))
        flags = tuple(self._flag(bound) for bound in part.bounds if bound not in kept)
        excluded: Any = tuple(map(self._part, part.excluded))
        return Condition(kept, part.flags + flags, excluded)

    def _flag(self, bound: StaticIndex) -> Array:
        if bound not in self._flags:
            self._flags[bound] = Array(BOOL, without_serial(bound.axes))
            self.before.append(nodes.Holds(self._flags[bound], Condition((bound,))))
        return self._flags[bound]

    def _address(self, address: Address) -> Address:
        terms = [term for term in address.static_part.terms() if not self._axes.isdisjoint(term.axes)]
        if not terms:
            return address
        moving = sum(terms, StaticIndex(0))
        pitch = moving.pitch
        rows = quotient_of_multiples(moving, pitch)
        index = Array(I32, without_serial(rows.axes))
        self.before.append(nodes.Constant(index, rows))
        return Address(address.buffer, address.static_part - moving, (*address.dynamic_parts, (index, pitch)))
