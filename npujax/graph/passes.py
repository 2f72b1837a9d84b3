"""General graph passes that change no result: dead code, common subexpressions, marks and op order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from npujax.graph.ir import Graph, Node, Value


def without_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.operands)
            kept.append(node)
    return graph.replace(nodes=tuple(reversed(kept)))


def with_nodes(graph: Graph, nodes: Iterable[Node], replacements: Mapping[Value, Value]) -> Graph:
    """Return `graph` with other nodes, and with `replacements` applied to what it returns."""
    return graph.replace(nodes=tuple(nodes), results=tuple(replacements.get(v, v) for v in graph.results))


def without_repeats(graph: Graph) -> Graph:
    """Eliminate common subexpressions."""
    first: dict[Any, Node] = {}
    replacements: dict[Value, Value] = {}
    for node in graph.nodes:
        node = node.substituted(replacements)
        types = tuple(value.type for value in node.results)
        earlier = first.setdefault(
            (node.op, node.operands, types, frozenset(node.attrs.items()), node.body), node
        )
        if earlier is not node:
            replacements.update(zip(node.results, earlier.results, strict=True))
    return with_nodes(graph, first.values(), replacements)


def with_marks_applied(graph: Graph) -> Graph:
    """Drop `annotation.mark`, moving an overflow mode onto the cast that it marks."""
    modes = {
        value: node.attrs["overflow_mode"]
        for node in graph.nodes
        if node.op == "annotation.mark"
        for value in node.inputs[:1]
        if node.attrs["overflow_mode"] in ("saturate", "trunc")
    }

    def marked(node: Node) -> Node:
        if node.op != "hfusion.cast" or node.result not in modes:
            return node
        wraps = modes[node.result] == "trunc"
        rounding = node.attrs["round_mode"]
        rounding = "trunc" if rounding == "truncwithoverflow" and not wraps else rounding
        return node.replace(attrs={**node.attrs, "enable_overflow": wraps, "round_mode": rounding})

    return graph.replace(nodes=tuple(marked(node) for node in graph.nodes if node.op != "annotation.mark"))


def is_structured(node: Node) -> bool:
    """Whether MLIR sees a `linalg`-style op: one loop nest that writes into destinations."""
    return bool(node.outs) and node.op.startswith(("linalg.", "hfusion."))


def in_breadth_first_order(graph: Graph) -> Graph:
    """Reorder nodes as the compiler's pass `hfusion-reorder-ops` does.

    Structured ops go level by level, and every other op goes as soon as its operands exist. The order decides
    which tensors are live together, and so how large the tiles may be.
    """
    # The compiler never sees a pad's value arrive, so a pad and all that follows from it stay last.
    waiting = {node: len(set(node.operands)) for node in graph.nodes}
    waiting.update((node, count + 1) for node, count in list(waiting.items()) if node.op == "tensor.pad")
    placed: list[Node] = []
    levels: deque[Node] = deque()

    def released_by(values: Iterable[Value]) -> Iterator[Node]:
        for value in values:
            for user in graph.users[value]:
                waiting[user] -= 1
                if not waiting[user]:
                    yield user

    def place(nodes: Iterator[Node]) -> None:
        pending = [nodes]
        while pending:
            node = next(pending[-1], None)
            if node is None:
                pending.pop()
                continue
            placed.append(node)
            if is_structured(node) or (node.body and any(map(is_structured, node.body.nodes))):
                levels.append(node)
            else:
                pending.append(released_by(node.results))

    place(node for node in graph.nodes if not node.operands)
    place(released_by(graph.args))
    while levels:
        place(released_by(levels.popleft().results))
    return graph.replace(nodes=(*placed, *(node for node in graph.nodes if waiting[node])))
