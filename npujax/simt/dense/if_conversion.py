"""If-conversion: joins the stores of a lane to one cell into one store of a selected value.

    if c: out[i] = a        out[i] = a if c else b
    else: out[i] = b

Each masked store would read the buffer and write it back. The joined one is usually not masked at all.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.independence import meet_only_in_a_lane, never_meet
from npujax.simt.dense.indices import union, without_serial

_MOST_WAITING = 32  # groups of stores that are compared with each later access

Group = list[nodes.Write]  # stores to one address, in order


def converted(body: nodes.Body) -> nodes.Body:
    """Return the body with each group of stores joined, in the place of its last one."""
    replacements: dict[nodes.Node, list[nodes.Node]] = {}
    for group in _groups(body):
        replacements |= {write: [] for write in group}
        replacements[group[-1]] = _joined(group)
    result: list[nodes.Node] = []
    for node in body:
        if isinstance(node, nodes.Loop):
            result.append(dataclasses.replace(node, body=converted(node.body)))
        else:
            result += replacements.get(node, [node])
    return tuple(result)


def _groups(body: nodes.Body) -> list[Group]:
    groups: list[Group] = []
    waiting: list[Group] = []  # their stores could all move down to here
    for node in body:
        own = next((group for group in waiting if _belongs(node, group)), None)
        waiting = [group for group in waiting[-_MOST_WAITING:] if group is own or _may_pass(group, node)]
        if isinstance(node, nodes.Write):
            if own is None:
                own = []
                groups.append(own)
                waiting.append(own)
            own.append(node)
    return groups


def _belongs(node: nodes.Node, group: Group) -> bool:
    if not isinstance(node, nodes.Write) or not node.address.equals(group[0].address):
        return False
    return all(meet_only_in_a_lane(write, node) for write in group)


def _may_pass(group: Group, node: nodes.Node) -> bool:
    """Whether stores may move from before a node to after it."""
    buffer = group[0].buffer
    if isinstance(node, nodes.MemoryAccess):
        return node.buffer is not buffer or all(never_meet(write, node) for write in group)
    is_accessed = any(access.buffer is buffer for access in nodes.accesses((node,)))
    return not is_accessed and buffer not in nodes.accessed_on_grid((node,))


def _joined(group: Group) -> list[nodes.Node]:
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
