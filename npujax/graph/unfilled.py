"""Finds reads of a `tensor.empty` that nothing has filled, and warns of them.

On the chip such a read gives whatever the memory held. Real kernels often leave the start value (the init) of
a reduce or a matmul unfilled, so that case gets a defined value and a milder warning.
"""

from collections.abc import Iterable

from npujax.diagnostics import Diagnostic, warning
from npujax.graph.bodies import body_of
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import OPS, is_view, read_operands, role
from npujax.graph.ops.row import Role

_FILL_IT = "write it first, for example with linalg.fill"


def with_unfilled_resolved(graph: Graph) -> tuple[Graph, tuple[Diagnostic, ...]]:
    """Return the graph and the warnings.

    A node with unfilled inits gets their operand numbers as the attribute `unfilled`, and then runs from zero
    or from its reduction's identity. Values and the order of nodes do not change.
    """
    found: list[Diagnostic] = []
    graph, unfilled = _resolved(graph, (), found)
    for number, value in enumerate(graph.results):
        if value in unfilled:
            message = f"result {number} is {value}, which nothing has filled"
            found.append(warning("uninitialized", message, graph.producers[value].at, help=_FILL_IT))
    return graph, tuple(dict.fromkeys(found))


def _only_moves(node: Node) -> bool:
    return is_view(node) or role(node) is Role.TRANSPOSE


def _resolved(graph: Graph, given: Iterable[Value], found: list[Diagnostic]) -> tuple[Graph, set[Value]]:
    """Return the marked graph and its unfilled values, `given` among them. Warnings go into `found`."""
    unfilled = set(given)
    nodes = []
    for node in graph.nodes:
        if role(node) is Role.EMPTY or (_only_moves(node) and node.inputs[0] in unfilled):
            unfilled.add(node.result)
        elif node.op == "scf.for":
            node = _resolved_loop(node, unfilled, found)
        elif not unfilled.isdisjoint(node.operands):
            node = _resolved_reads(node, unfilled, found)
        nodes.append(node)
    return graph.replace(nodes=tuple(nodes)), unfilled


def _resolved_reads(node: Node, unfilled: set[Value], found: list[Diagnostic]) -> Node:
    rule = OPS[node.op].inits
    read = [number for number in read_operands(node) if node.operands[number] in unfilled]
    inits = tuple(number for number in read if rule and number in rule(node))
    for number in read:
        value = node.operands[number]
        if number in inits:
            is_reduction = role(node) is Role.REDUCE or node.body is not None
            start = "the reduction's identity" if is_reduction else "zero"
            message = f"{node.op} starts from {value}, which nothing has filled; it counts as {start}"
            found.append(warning("unfilled-init", message, node.at, help=_FILL_IT))
        else:
            message = f"{node.op} reads {value}, which nothing has filled"
            found.append(warning("uninitialized", message, node.at, help=_FILL_IT))
    return node.replace(attrs={**node.attrs, "unfilled": inits}) if inits else node


def _resolved_loop(node: Node, unfilled: set[Value], found: list[Diagnostic]) -> Node:
    """Mark a loop. A captured tensor is unfilled in every iteration, a carried one only in the first."""
    body = body_of(node)
    first = 3
    end = 3 + len(node.results)
    parameters = dict(enumerate(body.args[1:], start=first))
    captured = [
        arg for number, arg in parameters.items() if number >= end and node.inputs[number] in unfilled
    ]
    body, left_unfilled = _resolved(body, captured, found)
    for value in body.results:
        if value in left_unfilled:
            message = f"scf.for yields {value}, which nothing has filled"
            found.append(warning("uninitialized", message, node.at, help=_FILL_IT))
    inits = []
    for number in range(first, end):
        value = node.inputs[number]
        if value in unfilled:
            if _starts_as_zero(body, parameters[number]):
                inits.append(number)
                message = f"scf.for starts from {value}, which nothing has filled; it counts as zero"
            else:
                message = f"scf.for reads {value}, which nothing has filled"
            code = "unfilled-init" if number in inits else "uninitialized"
            found.append(warning(code, message, node.at, help=_FILL_IT))
    return node.replace(body=body, attrs={**node.attrs, "unfilled": tuple(inits)} if inits else node.attrs)


def _starts_as_zero(body: Graph, carried: Value) -> bool:
    """Whether the body uses `carried` only as an init that would count as zero."""
    found: list[Diagnostic] = []
    before: list[Diagnostic] = []
    _resolved(body, (), before)
    resolved, _ = _resolved(body, [carried], found)
    changed = [new for new, old in zip(resolved.nodes, body.nodes, strict=True) if new.attrs != old.attrs]
    reduces = any(role(node) is Role.REDUCE or node.op == "linalg.generic" for node in changed)
    return not reduces and all(one.code == "unfilled-init" for one in found if one not in before)
