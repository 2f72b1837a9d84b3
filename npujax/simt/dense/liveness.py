"""Dead code elimination. A node that is dropped can no longer ask for the exact path either."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array


def without_unused(body: nodes.Body, needed: set[Array]) -> nodes.Body:
    """Return the body without the pure nodes that nothing needs, and add what the rest uses to `needed`."""
    kept: list[nodes.Node] = []
    for node in reversed(body):
        if isinstance(node, nodes.PURE) and node.result not in needed:
            continue
        needed.update(arrays_of(node))
        if isinstance(node, nodes.Loop):
            node = dataclasses.replace(node, body=without_unused(node.body, needed))
        kept.append(node)
    return tuple(reversed(kept))


def arrays_of(node: nodes.Node) -> Iterator[Array]:
    """Yield the arrays that a node reads or defines, but not those of its body.

    It looks through every field, so that a new field or kind of node cannot be forgotten.
    """
    return _arrays_in(vars(node))


def _arrays_in(part: Any) -> Iterator[Array]:
    if isinstance(part, Array):
        yield part
    elif isinstance(part, nodes.Scattered):
        yield part.addresses
    elif isinstance(part, dict):
        yield from _arrays_in(list(part.values()))
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _arrays_in(item)
