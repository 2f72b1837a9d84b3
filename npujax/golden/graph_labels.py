"""Says for a graph's values how far a faultless device may differ from the golden, and through which op."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from npujax.golden import sensitivity
from npujax.golden.case import Label
from npujax.golden.graph_nodes import described, is_move, ops_of
from npujax.graph.bodies import body_of, nodes_within, split_captures
from npujax.graph.formula import Apply, Cast, Expr, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import accumulates, formula_of, read_operands
from npujax.graph.ops.regions import operand_numbers
from npujax.ops import accuracy
from npujax.ops.dtypes import BOOL

_LIBRARY_FUNCTIONS = ("hfusion.erfinv", "hfusion.cyl_bessel_i0")  # these have no formula
_ROUNDING_COMBINERS = frozenset({"arith.addf", "arith.mulf"})


def labels(graph: Graph, given: Mapping[Value, Label] | None = None) -> list[Label]:
    """Return a label for each result. An argument is exact unless `given` has a label for it."""
    found = dict.fromkeys(graph.args, sensitivity.UNTOUCHED) | dict(given or {})
    for node in graph.nodes:
        operands = [found[value] for value in node.operands]
        found.update(zip(node.results, _result_labels(node, operands), strict=True))
    return [found[value] for value in graph.results]


def may_differ(graph: Graph, value: Value) -> bool:
    """Whether a device may have other last bits in the value. Inputs, constants and whole numbers cannot."""
    node = graph.producers.get(value)
    while node and node.inputs and not ops_of(node):
        if not formula_of(node) and not node.op.startswith("tensor."):
            return True
        node = graph.producers.get(node.inputs[0])
    return node is not None and not accuracy.TO_WHOLE_NUMBER.issuperset(ops_of(node))


def approximated_values(graph: Graph) -> set[Value]:
    """Return the values that passed through a division or a library function, which the chip approximates."""
    found: set[Value] = set()
    for node in graph.nodes:
        parts = [node, *nodes_within(node.body)] if node.body else [node]
        if any(map(_is_approximated, parts)) or not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def _is_approximated(node: Node) -> bool:
    if node.op in _LIBRARY_FUNCTIONS:
        return True
    return not accuracy.REPRODUCIBLE.issuperset(ops_of(node)) and node.results[0].type.dtype.is_float


def _result_labels(node: Node, operands: Sequence[Label]) -> list[Label]:
    """Return a label for each result. Of a loop or a reduce with several, each names only its own cause."""
    shared = _node_label(node, operands)
    if len(node.results) > 1 and node.body:
        apart = _through_body(node, operands)
    elif len(node.attrs.get("combiners", ())) > 1:
        apart = list(_through_combiners(node, operands))
    else:
        return [shared for _ in node.results]
    return [dataclasses.replace(shared, kind=own.kind, because=own.because) for own in apart]


def _node_label(node: Node, operands: Sequence[Label]) -> Label:
    """Return a label that holds for all of the node's results."""
    expr = formula_of(node)
    if expr:
        label = _formula_label(expr, operands, described(node))
        is_atomic_sum = node.attrs.get("atomic_kind") == "add" and expr.dtype.is_float
        return sensitivity.unordered(label, described(node)) if is_atomic_sum else label
    label = sensitivity.joined(operands[number] for number in read_operands(node))
    if node.op in ("hfusion.gather", "tensor.extract"):  # what lies at the next index need not be near
        return dataclasses.replace(label, quantised=operands[0].quantised)
    if is_move(node):
        return label
    if node.body:
        label = sensitivity.joined([label, *labels(node.body)])
    has_floats = any(value.type.dtype.is_float for value in node.results)
    has_rounding_combiner = not _ROUNDING_COMBINERS.isdisjoint(node.attrs.get("combiners", ()))
    if has_floats and (has_rounding_combiner or _accumulators(node) or accumulates(node)):
        return sensitivity.unordered(label, described(node))
    return sensitivity.after_op(label, node.op, described(node), gives_float=node.op in _LIBRARY_FUNCTIONS)


def _formula_label(expr: Expr, operands: Sequence[Label], place: str) -> Label:
    if isinstance(expr, Operand):
        return operands[expr.number]
    label = sensitivity.joined(_formula_label(arg, operands, place) for arg in expr.args)
    if isinstance(expr, Apply):
        return sensitivity.after_op(label, expr.name, place, gives_float=expr.dtype.is_float)
    if isinstance(expr, Cast):
        to_integer = not expr.dtype.is_float and expr.dtype != BOOL
        return sensitivity.after_cast(label, from_float=expr.args[0].dtype.is_float, to_integer=to_integer)
    return label


def _through_combiners(node: Node, operands: Sequence[Label]) -> Iterator[Label]:
    for number, combiner in enumerate(node.attrs["combiners"]):
        label = sensitivity.joined(operands[number :: len(node.results)])  # its input and its init
        yield sensitivity.unordered(label, described(node)) if combiner in _ROUNDING_COMBINERS else label


def _through_body(node: Node, operands: Sequence[Label]) -> list[Label]:
    """Return the label of each result of the body, after labels have spread through the carried values."""
    body = body_of(node)
    carried = _carried(node)
    if node.op == "scf.for":
        trips = sensitivity.joined(operands[:3])  # the bounds and the step bear on every result
        pairs = zip(body.args, operands[2:], strict=True)
        given = {arg: sensitivity.joined([label, trips]) for arg, label in pairs}
    else:
        read = read_operands(node)
        given = dict.fromkeys(body.args, sensitivity.UNTOUCHED)
        given |= {arg: operands[number] for arg, number in operand_numbers(node).items() if number in read}
    for arg in _accumulators(node):
        if arg.type.dtype.is_float:
            given[arg] = sensitivity.unordered(given[arg], described(node))
    for _ in carried:  # one pass for each carried value is enough for a label to reach them all
        for arg, label in zip(carried, labels(body, given), strict=True):
            given[arg] = sensitivity.joined([given[arg], label])
    return [given[arg] for arg in carried]


def _carried(node: Node) -> Sequence[Value]:
    """Return the body's arguments that hold the running value of each result."""
    own, _ = split_captures(node, body_of(node).args)
    return own[len(own) - len(node.results) :]


def _accumulators(node: Node) -> list[Value]:
    """Return the running values that the body of a reduce or a generic adds to, subtracts or multiplies."""
    if node.body is None or node.op not in ("linalg.reduce", "linalg.generic"):
        return []
    steps = [step for step in node.body.nodes if {"add", "sub", "mul"}.intersection(ops_of(step))]
    return [arg for arg in _carried(node) if any(arg in step.inputs for step in steps)]
