"""Two passes that make one store of several. Each further store would be another pass over the buffer.

*If-conversion* joins a lane's stores to one cell, and the result is usually not masked at all:

    if c: out[i] = a          out[i] = a if c else b
    else: out[i] = b

*Stacking* joins its stores to evenly spaced cells along a new axis:

    out[2 * i] = a            out[2 * i + k] = (a, b)[k]
    out[2 * i + 1] = b
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable

from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.independence import meet_only_in_a_lane, never_meet
from npujax.simt.dense.indices import along, union, without_serial
from npujax.simt.dense.lanes import derived, place_in_memory

_MAX_WAITING = 32  # groups of stores that are compared with each later access
_MAX_STACKED = 16

Group = list[nodes.Write]  # in the order of the program
Belongs = Callable[[nodes.Write, Group], bool]


def if_converted(body: nodes.Body) -> nodes.Body:
    return _merged(body, _has_same_cell, _joined_arms)


def stacked(body: nodes.Body) -> nodes.Body:
    return _merged(body, _is_neighbour, _stack)


def _merged(body: nodes.Body, belongs: Belongs, join: Callable[[Group], list[nodes.Node]]) -> nodes.Body:
    """Return the body with each group of stores joined, in the place of its last one."""
    replacements: dict[nodes.Node, list[nodes.Node]] = {}
    for group in _groups(body, belongs):
        if len(group) > 1:
            replacements |= {write: [] for write in group}
            replacements[group[-1]] = join(group)
    result: list[nodes.Node] = []
    for node in body:
        if isinstance(node, nodes.Loop):
            result.append(dataclasses.replace(node, body=_merged(node.body, belongs, join)))
        else:
            result += replacements.get(node, [node])
    return tuple(result)


def _groups(body: nodes.Body, belongs: Belongs) -> list[Group]:
    """Return all stores of a body, in groups whose earlier members may move down to their last."""
    groups: list[Group] = []
    waiting: list[Group] = []  # their stores could all move down to here
    for node in body:
        own = None
        if isinstance(node, nodes.Write):
            own = next(
                (each for each in waiting if each[0].buffer is node.buffer and belongs(node, each)), None
            )
        waiting = [group for group in waiting[-_MAX_WAITING:] if group is own or _may_pass(group, node)]
        if not isinstance(node, nodes.Write):
            continue
        if own:
            own.append(node)
        else:
            groups.append([node])
            waiting.append(groups[-1])
    return groups


def _may_pass(group: Group, node: nodes.Node) -> bool:
    """Whether stores may move from before a node to after it."""
    buffer = group[0].buffer
    if isinstance(node, nodes.MemoryAccess):
        return node.buffer is not buffer or all(never_meet(write, node) for write in group)
    is_accessed = any(access.buffer is buffer for access in nodes.accesses((node,)))
    return not is_accessed and buffer not in nodes.accessed_on_grid((node,))


def _has_same_cell(write: nodes.Write, group: Group) -> bool:
    return write.address.equals(group[0].address) and all(meet_only_in_a_lane(each, write) for each in group)


def _joined_arms(group: Group) -> list[nodes.Node]:
    active = _any_of([write.active for write in group])
    selects: list[nodes.Node] = []
    value = group[0].value
    for write in group[1:]:
        condition = write.active.beyond(active)
        result = Array(value.dtype, without_serial(union(condition.axes, write.value.axes, value.axes)))
        selects.append(nodes.Select(result, condition, write.value, value))
        value = result
    return [*selects, dataclasses.replace(group[-1], value=value, active=active)]


def _any_of(conditions: list[Condition]) -> Condition:
    """Return the disjunction. The two arms of one branch cancel, so those are joined first."""
    for number, (first, second) in enumerate(itertools.pairwise(conditions)):
        either = first | second
        if _length(either) < max(_length(first), _length(second)):
            return _any_of([*conditions[:number], either, *conditions[number + 2 :]])
    return functools.reduce(operator.or_, conditions)


def _length(condition: Condition) -> int:
    return len(list(condition.parts()))


def _is_neighbour(write: nodes.Write, group: Group) -> bool:
    """Whether a store has the lanes of a group, and cells of its own at a fixed distance from the group's."""
    first = group[0]
    distance = write.address.static_part - first.address.static_part
    is_alike = write.active.implies(first.active) and first.active.implies(write.active)
    if not (is_alike and distance.is_constant and len(group) < _MAX_STACKED):
        return False
    return all(never_meet(each, write) for each in group)


def _stack(group: Group) -> list[nodes.Node]:
    first, *others = sorted(group, key=lambda write: write.address.static_part.base)
    start = first.address.static_part
    distances = [write.address.static_part.base - start.base for write in others]
    stride = distances[0]
    if distances != [stride * number for number in range(1, len(group))]:
        return list(group)
    axis = derived(place_in_memory(start, stride), len(group))
    values = tuple(write.value for write in (first, *others))
    value = Array(first.value.dtype, union((axis,), *(each.axes for each in values)))
    address = Address(first.buffer, start + along(axis) * stride)
    write = nodes.Write(first.statement, address, first.active, (*first.order, axis), value)
    return [nodes.Stack(value, axis, values), write]
