"""A node's body is closed: it reads nothing but its own arguments.

What the written region takes from outside stands last among the node's inputs and last among the body's
arguments, and the attribute `captures` counts it. So passes need not look inside.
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
    """Split what stands for the node's inputs, or for its body's arguments: its own, and the captured."""
    own = len(items) - node.attrs.get("captures", 0)
    return items[:own], items[own:]


def body_of(node: Node) -> Graph:
    assert node.body is not None, f"{node.op} has no body"
    return node.body


def nodes_within(graph: Graph) -> Iterator[Node]:
    """Every node in program order, those in bodies too."""
    for node in graph.nodes:
        yield node
        if node.body:
            yield from nodes_within(node.body)
