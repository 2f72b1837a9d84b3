"""A pass that drops the nodes whose results nothing uses, and with them their doubts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array


def without_unused(body: nodes.Body, needed: set[Array]) -> nodes.Body:
    """Adds to `needed` what the rest uses."""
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
    """Those that it reads or defines, leaving out its body."""
    return _arrays_in([getattr(node, field.name) for field in dataclasses.fields(node)])


def _arrays_in(part: Any) -> Iterator[Array]:
    if isinstance(part, Array):
        yield part
    elif isinstance(part, nodes.Scattered):
        yield part.addresses
    elif isinstance(part, tuple | list | dict):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _arrays_in(item)
