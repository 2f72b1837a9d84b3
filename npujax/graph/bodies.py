"""Helpers for nodes that have a body, such as `scf.for` and `linalg.generic`.

An MLIR region may read values from outside, but a body here reads only its own arguments. Each such captured
value is appended to the node's inputs and to the body's arguments, and the attribute `captures` counts them.
A pass thus sees all that a node depends on without looking inside.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from npujax.graph.ir import Graph, Node, Value

T = TypeVar("T")


def closed(body: Graph) -> tuple[Graph, tuple[Value, ...]]:
    """Return `body` with an argument for each outside value that it reads, and those values."""
    inside = set(body.values())
    read = [value for node in body.nodes for value in node.operands] + list(body.results)
    parameters = {value: Value(value.name, value.type) for value in read if value not in inside}
    body = body.replace(
        args=body.args + tuple(parameters.values()),
        nodes=tuple(node.substituted(parameters) for node in body.nodes),
        results=tuple(parameters.get(value, value) for value in body.results),
    )
    return body, tuple(parameters)


def split_captures(node: Node, items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Split a list that parallels the node's inputs or its body's arguments into (own, captured)."""
    own = len(items) - node.attrs.get("captures", 0)
    return items[:own], items[own:]


def body_of(node: Node) -> Graph:
    assert node.body is not None, f"{node.op} has no body"
    return node.body


def nodes_within(graph: Graph) -> Iterator[Node]:
    """Yield every node in program order, including those in bodies."""
    for node in graph.nodes:
        yield node
        if node.body:
            yield from nodes_within(node.body)
