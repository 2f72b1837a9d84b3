"""Makes the hypotheses that a device's version of a graph has a wrong type, in a cast or an accumulator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.accumulators import NARROW_TYPES, Accumulator, accumulators
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.explain.orders import ORDERS, TREES
from npujax.golden.graph_nodes import described, is_float_sum, is_plain_cast, is_sum, ops_of
from npujax.golden.numbers import Array
from npujax.graph import formula
from npujax.graph.formula import Cast, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import behind_reshapes, formula_of, read_operands, role
from npujax.graph.ops.products import MATMULS
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import BOOL, DType
from npujax.runtime.graphs.probe import Probe

_Adder = Callable[[Node, Sequence[Array]], Array]  # gives a sum's result from its operands


def summed_outputs(graph: Graph) -> set[int]:
    """Return the numbers of the results that are sums, or sums that were only cast or scaled."""

    def is_summed(value: Value) -> bool:
        node = graph.producers.get(behind_reshapes(graph, value))
        while node and (is_plain_cast(node) or _only_scales(node) or _is_plain_store(node)):
            node = graph.producers.get(behind_reshapes(graph, node.inputs[0]))
        if node is None:
            return False
        is_atomic_sum = node.attrs.get("atomic_kind") == "add"
        return is_sum(node) or node.op in (*MATMULS, "hfusion.histogram") or is_atomic_sum

    return {number for number, value in enumerate(graph.results) if is_summed(value)}


def _only_scales(node: Node) -> bool:
    return ops_of(node) in (["mul"], ["div"]) and len(node.inputs) == 2 and not node.inputs[1].type.is_tensor


def _is_plain_store(node: Node) -> bool:
    return role(node) is Role.STORE and read_operands(node) == (0,)


def nan_casts(probe: Probe) -> Iterator[Hypothesis]:
    """Yield a hypothesis for each cast that turns a NaN into an integer."""
    for node in probe.nodes:
        number = _operand_cast_to_integer(node)
        if number is not None and numbers.anywhere(np.isnan, probe.values[node.operands[number]]):
            text = hypotheses.NAN_CAST.format(described(node))
            run = functools.partial(_with_other_nans, probe, node, number)
            yield Hypothesis("nan-cast", text, [run], "places")


def _operand_cast_to_integer(node: Node) -> int | None:
    """Return the number of the float operand that the node casts to an integer, if it casts one."""
    expr = formula_of(node)
    for part in formula.walk(expr) if expr else ():
        if isinstance(part, Cast) and not part.dtype.is_float and part.dtype != BOOL:
            source = part.args[0]
            if source.dtype.is_float:
                return next((each.number for each in formula.walk(source) if isinstance(each, Operand)), None)
    return None


def _with_other_nans(probe: Probe, cast: Node, number: int) -> Outputs:
    """Run with a number in place of each NaN that reaches the cast, to show which outputs it changes."""

    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node is not cast:
            return None
        given = list(operands)
        x = given[number]
        given[number] = np.where(np.isnan(x), np.asarray(hypotheses.NAN_STAND_IN, x.dtype), x)
        return probe.evaluate(node, given)

    return probe.results(change)


def dropped_casts(probe: Probe) -> Iterator[Hypothesis]:
    """Yield hypotheses in which a value that should have been narrowed is used as it was."""
    casts = [node for node in probe.nodes if _can_be_dropped(probe.graph, node)]
    for cast in casts[-hypotheses.MOST_SITES :]:
        text = hypotheses.DROPPED.format(described(cast), cast.result.type.dtype.numpy.name)
        yield Hypothesis("dropped-cast", text, [functools.partial(_without, probe, [cast], False)], "rough")
    if casts:
        text = "every narrowing cast is dropped, and only the outputs are rounded"
        yield Hypothesis("dropped-cast", text, [functools.partial(_without, probe, casts, True)], "rough")


def _can_be_dropped(graph: Graph, node: Node) -> bool:
    if not is_plain_cast(node) or not graph.users[node.result]:
        return False
    source = node.inputs[0].type.dtype
    target = node.result.type.dtype
    if not source.is_float or not numbers.loses_digits(source, target):
        return False
    users = graph.users[node.result]
    return target.is_float or all(is_plain_cast(user) and user.result.type.dtype.is_float for user in users)


def _without(probe: Probe, casts: Collection[Node], stays_wide: bool) -> Outputs:
    """Run without these casts.

    With `stays_wide`, values keep their extra digits up to the outputs. Otherwise the next op that computes
    rounds its result to its own type.
    """

    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node in casts:
            return [operands[0]]
        if all(x.dtype == value.type.dtype.numpy for x, value in zip(operands, node.operands, strict=True)):
            return None
        if is_plain_cast(node) and node.result.type.dtype.is_float:
            return [numbers.narrowed(operands[0], node.result.type.dtype)]
        results = probe.evaluate(node, operands, in_float64=True)
        only_moves = not (ops_of(node) or node.attrs.get("combiners") or node.op in MATMULS)
        return [
            x if (only_moves or stays_wide) and value.type.dtype.bits < 32 else _as_declared(x, value)
            for x, value in zip(results, node.results, strict=True)
        ]

    return list(map(_as_declared, probe.results(change), probe.graph.results))


def _as_declared(x: Array, value: Value) -> Array:
    return numbers.narrowed(x, value.type.dtype) if value.type.dtype.is_float else x


def narrow_accumulators(probe: Probe) -> Iterator[Hypothesis]:
    """Yield hypotheses in which all sums, or one, keep their totals in 16 bits."""
    sums = [node for node in probe.nodes if _is_wide_sum(node) and probe.values[node.inputs[0]].size]
    groups = [[node] for node in sums[-hypotheses.MOST_SITES :]]
    if len(sums) > 1:
        groups.insert(0, sums)
    for dtype in _likely_types(probe.graph):
        for group in groups:
            name = described(group[0]) if len(group) == 1 else "each sum"
            for words, adder in _adders(probe, group, dtype):
                run = functools.partial(_summed_by, probe, dict.fromkeys(group, adder))
                yield Hypothesis("accumulator", f"{name} {words}", [run], "rough")


def _is_wide_sum(node: Node) -> bool:
    if node.op in MATMULS:  # it accumulates in float32, whatever its result
        return node.result.type.dtype.is_float
    return is_float_sum(node) and node.result.type.dtype.bits > 16


def _likely_types(graph: Graph) -> list[DType]:
    """Return the 16-bit types to try. A graph that has one of them would hardly accumulate in the other."""
    used = {value.type.dtype for value in graph.values()}
    return [dtype for dtype in NARROW_TYPES if dtype in used] or list(NARROW_TYPES)


def _adders(probe: Probe, sums: Sequence[Node], dtype: DType) -> Iterator[tuple[str, _Adder]]:
    """Yield each way to keep these sums in `dtype`, with its description."""
    terms = max(_terms(node, [probe.values[value] for value in node.operands])[1] for node in sums)
    results = max(probe.values[node.result].size for node in sums)
    split = probe.split(sums[0])
    for accumulator in accumulators(dtype, terms, results, split.tile if split else None):
        yield accumulator.words(terms), functools.partial(_accumulated, accumulator)
    if all(map(is_float_sum, sums)):
        for words in TREES:
            adder = functools.partial(_in_order, ORDERS[words], dtype)
            yield f"accumulates in {dtype.numpy.name}, {words}", adder


def _terms(node: Node, operands: Sequence[Array]) -> tuple[Callable[[slice], Array], int]:
    """Return a function that sums a slice of the node's terms in float32, and how many terms there are."""
    if node.op not in MATMULS:
        axes = sorted(node.attrs["dimensions"])
        x = np.moveaxis(operands[0], axes, range(len(axes)))
        x = x.reshape(-1, *x.shape[len(axes) :])
        return (lambda part: x[part].sum(0, dtype=np.float32)), len(x)
    left, right, result = MATMULS[node.op].split(" ")
    batch = "b" if "b" in result else ""
    # Bring both factors into the form of np.matmul. A vector becomes a matrix with one row or column.
    a = _transposed(operands[0], left, f"{batch}mk")
    b = _transposed(operands[1], right, f"{batch}kn")
    a = a if "m" in left else a[None]
    b = b if "n" in right else b[:, None]
    return (lambda part: (a[..., part] @ b[..., part, :]).reshape(operands[2].shape)), a.shape[-1]


def _transposed(x: Array, axes: str, order: str) -> Array:
    """Return `x` in float32, with its axes, which are named by letters, in the given order."""
    wanted = "".join(axis for axis in order if axis in axes)
    return np.einsum(f"{axes}->{wanted}", x.astype(np.float32))


def _start(node: Node, operands: Sequence[Array]) -> Array:
    return np.zeros_like(operands[-1]) if node.attrs.get("unfilled") else operands[-1]


def _accumulated(accumulator: Accumulator, node: Node, operands: Sequence[Array]) -> Array:
    return accumulator.total(*_terms(node, operands), _start(node, operands))


def _in_order(order: Callable[..., Array], dtype: DType, node: Node, operands: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        total = order(numbers.narrowed(operands[0], dtype), sorted(node.attrs["dimensions"]))
        return np.asarray(total + numbers.narrowed(_start(node, operands), dtype))


def _summed_by(probe: Probe, adders: Mapping[Node, _Adder]) -> Outputs:
    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node not in adders:
            return None
        return [numbers.narrowed(numbers.wide(adders[node](node, operands)), node.result.type.dtype)]

    return probe.results(change)
