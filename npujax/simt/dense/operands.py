"""Finds and replaces what nodes refer to, and drops the nodes that nothing needs.

These walks look through every field of a node, so that a new field or kind of node cannot be forgotten.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axis, StaticIndex

Part = Array | StaticIndex | Condition | Axis


def parts_of(node: nodes.Node) -> Iterator[Part]:
    """Yield the arrays, static indices, conditions and axes of a node, but not those of its body."""
    return _parts_in(vars(node))


def _parts_in(field: Any) -> Iterator[Part]:
    if isinstance(field, Part):
        yield field
    elif isinstance(field, Address):
        yield from _parts_in((field.static_part, field.dynamic_parts))
    elif isinstance(field, dict):
        yield from _parts_in(list(field.values()))
    elif isinstance(field, tuple | list):
        for item in field:
            yield from _parts_in(item)


def arrays_of(node: nodes.Node) -> Iterator[Array]:
    """Yield the arrays that a node reads or defines, but not those of its body."""
    for part in parts_of(node):
        inner = part.parts() if isinstance(part, Condition) else (part,)
        yield from (each for each in inner if isinstance(each, Array))


def inputs_of(body: nodes.Body) -> set[Array]:
    """Return the arrays that a body reads, and does not define."""
    used = {array for node in nodes.walk(body) for array in arrays_of(node)}
    return used.difference(*map(nodes.defined_by, nodes.walk(body)))


def replaced(field: Any, change: Callable[[Any], Part]) -> Any:
    """Return a node or a body with `change(part)` in place of each of its parts, nested ones too."""
    if isinstance(field, Part):
        return change(field)
    if isinstance(field, nodes.Node | Address):
        return type(field)(**replaced(vars(field), change))
    if isinstance(field, dict):
        return {key: replaced(item, change) for key, item in field.items()}
    if isinstance(field, nodes.Carry):
        return nodes.Carry._make(map(change, field))
    if type(field) is tuple:
        return tuple(replaced(item, change) for item in field)
    return field


def without_unused(body: nodes.Body, needed: set[Array]) -> nodes.Body:
    """Return the body without the pure nodes that nothing needs, and add what the rest uses to `needed`.

    A node that is dropped can no longer ask for the exact path either.
    """
    kept: list[nodes.Node] = []
    for node in reversed(body):
        if isinstance(node, nodes.PURE) and node.result not in needed:
            continue
        needed.update(arrays_of(node))
        if isinstance(node, nodes.Loop):
            node = dataclasses.replace(node, body=without_unused(node.body, needed))
        kept.append(node)
    return tuple(reversed(kept))
