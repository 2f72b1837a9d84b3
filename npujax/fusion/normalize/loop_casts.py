"""Moves a pair of casts out of a loop, as the compiler's pass `hfusion-simplify-ops` does.

If each iteration casts a carried value on entry and casts it back on exit, the loop carries the cast value
instead. It is then rounded once and not in every iteration, which changes the result.
"""

from __future__ import annotations

from npujax.diagnostics import warning
from npujax.fusion.normalize.bfloat import is_removable
from npujax.fusion.normalize.rewriting import Warnings
from npujax.graph.bodies import body_of
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Node, Value


def with_casts_around_loops(graph: Graph, warnings: Warnings) -> Graph:
    """Move at most one pair out of each loop. Return the same graph if there is none."""
    nodes = []
    for node in graph.nodes:
        if node.op == "scf.for":
            body = with_casts_around_loops(body_of(node), warnings)
            nodes += _uncast_loop(node, warnings) if body is node.body else [node.replace(body=body)]
        else:
            nodes.append(node)
    return graph if tuple(nodes) == graph.nodes else graph.replace(nodes=tuple(nodes))


def _uncast_loop(loop: Node, warnings: Warnings) -> list[Node]:
    """Return the nodes that replace the loop: a cast, the loop and a cast back, or just the loop."""
    body = body_of(loop)
    for number, (carried, yielded) in enumerate(zip(body.args[1:], body.results, strict=False)):
        users = body.users[carried]
        leaving = body.producers.get(yielded)
        if len(users) != 1 or leaving is None or carried in body.results or leaving is users[0]:
            continue
        entering = users[0]
        computed = leaving.operands[:1]
        if {entering.op, leaving.op} != {"hfusion.cast"} or carried in entering.outs:
            continue
        wide = entering.result.type
        if computed[0].type != wide or wide.dtype.is_float != carried.type.dtype.is_float:
            continue
        if warnings is not None and not is_removable(leaving):
            warnings.append(warning("rewrite", "this cast is done once, after the loop", leaving.at))
        init = loop.inputs[3 + number]  # after the two bounds and the step
        result = loop.results[number]
        builder = Builder(entering.at, result.name)
        total = Value(result.name, wide)
        start = builder.into(entering.op, [init], builder.empty_like(init, wide.dtype), **entering.attrs)
        body = body.replace(
            args=_with_item(body.args, 1 + number, entering.result),
            nodes=tuple(node for node in body.nodes if node is not entering),
            results=_with_item(body.results, number, computed[0]),
        )
        inputs = _with_item(loop.inputs, 3 + number, start)
        results = _with_item(loop.results, number, total)
        builder.nodes.append(loop.replace(inputs=inputs, results=results, body=body))
        out = builder.empty_like(init)
        return [*builder.nodes, leaving.replace(inputs=(total,), outs=(out,), results=(result,))]
    return [loop]


def _with_item(values: tuple[Value, ...], place: int, value: Value) -> tuple[Value, ...]:
    return (*values[:place], value, *values[place + 1 :])
