"""What a graph's text and plan say about its outputs and its indices."""

import dataclasses
from collections.abc import Mapping

from npujax.golden import sensitivity
from npujax.golden.case import Label
from npujax.golden.graph_nodes import described, is_move, ops_of
from npujax.graph.bodies import split_captures
from npujax.graph.formula import Apply, Cast, Expr, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import accumulates, formula_of, read_operands
from npujax.ops.dtypes import BOOL

_APPROXIMATE = ("erfinv", "bessel")


def labels(graph: Graph, given: Mapping[Value, Label] | None = None) -> list[Label]:
    found = {arg: (given or {}).get(arg, sensitivity.UNTOUCHED) for arg in graph.args}
    for node in graph.nodes:
        found.update(dict.fromkeys(node.results, _label(node, [found[value] for value in node.operands])))
    return [found[value] for value in graph.results]


def _label(node: Node, operands: list[Label]) -> Label:
    if expr := formula_of(node):
        label = _of_formula(expr, operands, described(node))
        is_atomic_sum = node.attrs.get("atomic_kind") == "add" and expr.dtype.is_float
        return sensitivity.unordered(label, described(node)) if is_atomic_sum else label
    label = sensitivity.joined(operands[number] for number in read_operands(node))
    if node.op in ("hfusion.gather", "tensor.extract"):  # what lies at the next index need not be near
        return dataclasses.replace(label, quantised=operands[0].quantised)
    if is_move(node):
        return label
    label = sensitivity.joined([label, *(labels(node.body) if node.body else ())])
    has_floats = any(value.type.dtype.is_float for value in node.results)
    sums = {"arith.addf", "arith.mulf"}.intersection(node.attrs.get("combiners", ()))
    reduces_by_body = node.body is not None and node.op in ("linalg.reduce", "linalg.generic")
    reduces_by_body = reduces_by_body and _body_sums(node)
    if has_floats and (sums or reduces_by_body or accumulates(node)):
        return sensitivity.unordered(label, described(node))
    is_approximate = any(word in node.op for word in _APPROXIMATE)
    return sensitivity.after_op(label, node.op, described(node), gives_float=is_approximate)


def _body_sums(node: Node) -> bool:
    """Whether the body adds to or multiplies a destination's running value."""
    assert node.body is not None
    own, _ = split_captures(node, node.body.args)
    running = set(own[len(own) - len(node.outs) :])
    return any({"add", "mul"} & set(ops_of(each)) and running & set(each.inputs) for each in node.body.nodes)


def _of_formula(expr: Expr, operands: list[Label], place: str) -> Label:
    if isinstance(expr, Operand):
        return operands[expr.number]
    label = sensitivity.joined(_of_formula(arg, operands, place) for arg in expr.args)
    if isinstance(expr, Apply):
        return sensitivity.after_op(label, expr.name, place, gives_float=expr.dtype.is_float)
    if isinstance(expr, Cast):
        to_integer = not expr.dtype.is_float and expr.dtype != BOOL
        return sensitivity.after_cast(label, from_float=expr.args[0].dtype.is_float, to_integer=to_integer)
    return label
