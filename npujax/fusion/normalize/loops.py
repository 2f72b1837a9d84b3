"""Inlines the bodies of `scf.for` loops for the length of a pass, and restores them afterwards.

In MLIR a rule inside a loop sees the ops outside it. A body here is a closed graph, so without this step the
rules would miss matches that the compiler finds.
"""

from __future__ import annotations

from npujax.graph.bodies import body_of, closed, split_captures
from npujax.graph.ir import INDEX, Graph, Node, Value

_BEGIN = "scf.for.begin"
_END = "scf.for.end"


def opened(graph: Graph) -> Graph:
    """Put each body in line, between a node that makes its arguments and one that takes its results."""
    if all(node.op != "scf.for" for node in graph.nodes):
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op != "scf.for":
            nodes.append(node)
            continue
        body = opened(body_of(node))
        link = Value("%loop", INDEX)
        inputs, captured = split_captures(node, node.inputs)
        args, parameters = split_captures(node, body.args)
        outside = dict(zip(parameters, captured, strict=True))
        yielded = (outside.get(value, value) for value in body.results)
        # The attribute keeps two loops over one range from being merged as repeats.
        nodes.append(Node(_BEGIN, tuple(inputs), (), (link, *args), {"loop": node}, node.at))
        nodes += (step.substituted(outside) for step in body.nodes)
        nodes.append(Node(_END, (link, *yielded), (), node.results, at=node.at))
    return graph.replace(nodes=tuple(nodes))


def closed_again(graph: Graph) -> Graph:
    """Undo `opened`. A node of a body is hoisted if a rewrite has given it a user after the loop."""
    if all(node.op != _END for node in graph.nodes):
        return graph
    # For each open level, its nodes from last to first and the values that they read.
    levels: list[tuple[list[Node], set[Value]]] = [([], set(graph.results))]
    for node in reversed(graph.nodes):
        if node.op == _END:
            levels.append(([node], set(node.inputs)))
            continue
        if node.op == _BEGIN:
            end, *steps = levels.pop()[0]
            pending = _loop(node, steps, end, set().union(*(read for _, read in levels)))
        else:
            pending = [node]
        levels[-1][0].extend(pending)
        levels[-1][1].update(value for step in pending for value in step.operands)
    return graph.replace(nodes=tuple(reversed(levels[0][0])))


def _loop(begin: Node, steps: list[Node], end: Node, read_later: set[Value]) -> list[Node]:
    """Return the rebuilt loop, then the nodes hoisted out of it. Like `steps`, these are in reverse order."""
    inside = []
    hoisted = []
    for step in steps:
        if read_later.isdisjoint(step.results):
            inside.append(step)
        else:
            hoisted.append(step)
            read_later.update(step.operands)
    loop: Node = begin.attrs["loop"]
    body = body_of(loop).replace(
        args=begin.results[1:], nodes=tuple(reversed(inside)), results=end.inputs[1:]
    )
    body, captured = closed(body)
    attrs = {"captures": len(captured)} if captured else {}
    return [
        loop.replace(inputs=begin.inputs + captured, results=end.results, attrs=attrs, body=body),
        *hoisted,
    ]
