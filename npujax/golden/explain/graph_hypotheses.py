"""The causes to try on a graph, the most specific first. Those that cannot apply are left out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import graph_faults, hypotheses
from npujax.golden.explain.hypotheses import MOST_SITES, Hypothesis, Outputs, hypothesis
from npujax.golden.explain.orders import ORDERS
from npujax.golden.graph_nodes import described, is_float_sum, ops_of
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS
from npujax.graph.formula import Apply, Cast, Expr
from npujax.graph.ir import Node
from npujax.graph.ops import formula_of, read_operands, role
from npujax.graph.ops.row import Role
from npujax.ops.chip import chip_of
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Overflow, Rounding
from npujax.options import Options
from npujax.runtime.graphs.probe import Change, Probe
from npujax.targets import KERNEL_TARGET, UB_ALIGNMENT

Rerun = Callable[..., Outputs]  # the whole program, with other options


def causes(probe: Probe, rerun: Rerun) -> Iterator[Hypothesis]:
    options = probe.options
    can_fuse = not options.contract and any(map(probe.products, probe.nodes))
    if can_fuse or options.contract:
        yield hypotheses.contraction(rerun, options.contract)
    floats = [value for value in probe.values if value.type.dtype.is_float]
    yield from graph_faults.nan_casts(probe)
    narrow = (probe.values[value] for value in floats if value.type.dtype.bits <= 16)
    if options.saturate or any(numbers.anywhere(lambda part: ~np.isfinite(part), x) for x in narrow):
        yield hypotheses.saturation(rerun, options.saturate)
    has_subnormals = any(numbers.anywhere(numbers.is_subnormal, probe.values[value]) for value in floats)
    changes = [
        *(_flushes(probe) if has_subnormals else ()),
        *_roundings(probe),
        *_reciprocals(probe),
        *_orders(probe),
    ]
    for code, text, change in changes:
        yield hypothesis(code, text, probe.results, change)
    yield from graph_faults.dropped_casts(probe)
    yield from _losses(probe)
    if sums := [node for node in probe.nodes if is_float_sum(node)]:
        if options.deterministic:
            text = "cores share a reduce, and add into its result (--no-deterministic)"
            yield hypothesis("order", text, rerun, deterministic=False)
        elif any((split := probe.split(node)) and split.cores > 1 for node in sums):
            yield hypothesis(
                "order", "one core does each reduce (--deterministic)", rerun, deterministic=True
            )
            for seed in range(4):
                yield hypothesis(
                    "order", f"cores add in another order (--order-seed {seed})", rerun, order_seed=seed
                )
    if options.mode == "compiled":
        yield hypothesis("source", "the ops run as written (--mode source)", rerun, mode="source")
    else:
        yield hypothesis("compiled", "the compiler's rewrites (--mode compiled)", rerun, mode="compiled")
    for code, text, change in changes if can_fuse else ():
        yield hypothesis(
            f"contract+{code}", f"{hypotheses.FUSED}; and {text}", probe.results, change, contract=True
        )
    yield from graph_faults.narrow_accumulators(probe)


def _flushed(x: Array) -> Array:
    if not numbers.dtype_of(x).is_float or not numbers.anywhere(numbers.is_subnormal, x):
        return x
    return numbers.map_chunks(numbers.flushed, x, dtype=x.dtype).reshape(x.shape)


def _flushes(probe: Probe) -> Iterator[tuple[str, str, Change]]:
    on_950 = chip_of(KERNEL_TARGET, Options(mode="compiled")).flushing_ops

    def flush(node: Node, operands: Sequence[Array], *, inputs: bool, only: frozenset[str]) -> Outputs | None:
        computes = ops_of(node) or role(node) is Role.REDUCE or _cast_in(formula_of(node))
        if not computes or (only and only.isdisjoint(ops_of(node))):
            return None
        read = read_operands(node)
        results = probe.evaluate(
            node, [_flushed(x) if inputs and n in read else x for n, x in enumerate(operands)]
        )
        return list(map(_flushed, results))

    for where, inputs, only in (
        ("as operands and results of every op", True, frozenset[str]()),
        ("as results of every op", False, frozenset[str]()),
        (f"in {', '.join(sorted(on_950))}, as on a 950", True, on_950),
    ):
        yield "flush", f"{hypotheses.FLUSHED} {where}", functools.partial(flush, inputs=inputs, only=only)


def _cast_in(expr: Expr | None) -> Cast | Apply | None:
    """The outermost part that rounds in a mode of its own, or narrows an integer."""
    if isinstance(expr, Apply) and expr.name in WHOLE_NUMBER_OPS:
        return expr
    if isinstance(expr, Cast) and expr.dtype != BOOL:
        source = expr.args[0].dtype
        if numbers.loses_digits(source, expr.dtype) or (
            not expr.dtype.is_float and source.bits > expr.dtype.bits
        ):
            return _cast_in(expr.args[0]) or expr if not source.is_float else expr
    return next(filter(None, map(_cast_in, expr.args)), None) if expr else None


def _replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    if expr == old or not expr.args:
        return new if expr == old else expr
    args: Any = tuple(_replaced(arg, old, new) for arg in expr.args)
    return dataclasses.replace(expr, args=args)


def _roundings(probe: Probe) -> Iterator[tuple[str, str, Change]]:
    formulas = {
        node: formula_of(node) for node in probe.nodes if role(node) in (Role.ELEMENTWISE, Role.STORE)
    }
    casts = {node: cast for node, expr in formulas.items() if (cast := _cast_in(expr)) and not node.body}

    def change(others: dict[Node, Expr]) -> Change:
        wholes = {node: expr for node in others if (expr := formulas[node])}
        return _with_formulas(probe, {n: _replaced(expr, casts[n], others[n]) for n, expr in wholes.items()})

    groups = [[node] for node in list(casts)[-MOST_SITES:]] + [list(casts)] * (len(casts) > 1)
    for rounding, words in hypotheses.ROUNDINGS.items():
        for group in groups:
            others = {
                node: other for node in group if (other := _rounded(casts[node], rounding)) != casts[node]
            }
            if others:
                who = described(group[0]) if len(group) == 1 else "every cast"
                yield "rounding", f"{who} rounds {words}", change(others)
    for node, cast in list(casts.items())[-MOST_SITES:]:
        if isinstance(cast, Cast) and not cast.dtype.is_float:
            wraps = cast.overflow == Overflow.WRAP
            other = dataclasses.replace(cast, overflow=Overflow.SATURATE if wraps else Overflow.WRAP)
            words = "saturates in place of wrapping" if wraps else "wraps in place of saturating"
            yield "saturate", f"{described(node)} {words}", change({node: other})


def _rounded(cast: Cast | Apply, rounding: Rounding) -> Expr:
    if isinstance(cast, Apply):
        return dataclasses.replace(cast, name=WHOLE_NUMBER_OPS.get(rounding, cast.name))
    return (
        dataclasses.replace(cast, rounding=rounding)
        if numbers.loses_digits(cast.args[0].dtype, cast.dtype)
        else cast
    )


def _reciprocals(probe: Probe) -> Iterator[tuple[str, str, Change]]:
    products: dict[Node, Expr] = {}
    for node in probe.nodes:
        expr = formula_of(node) if role(node) is Role.ELEMENTWISE and not node.body else None
        if isinstance(expr, Apply) and expr.name == "div" and expr.dtype.is_float:
            products[node] = Apply(
                "mul", expr.dtype, (expr.args[0], Apply("reciprocal", expr.dtype, expr.args[1:]))
            )
    by_scalar = [node for node in products if not node.inputs[-1].type.rank]
    if 0 < len(by_scalar) < len(products):
        text = hypotheses.RECIPROCAL.replace("a division", "a division by a scalar")
        yield "reciprocal", text, _with_formulas(probe, {node: products[node] for node in by_scalar})
    if products:
        yield "reciprocal", hypotheses.RECIPROCAL, _with_formulas(probe, products)


def _with_formulas(probe: Probe, formulas: dict[Node, Expr]) -> Change:
    return lambda node, operands: probe.evaluate(node, operands, formulas[node]) if node in formulas else None


def _orders(probe: Probe) -> Iterator[tuple[str, str, Change]]:
    sums = [node for node in probe.nodes if is_float_sum(node) and probe.values[node.inputs[0]].size]

    def add_up(node: Node, operands: Sequence[Array], order: Callable[..., Array] | None) -> Outputs | None:
        if node not in sums:
            return None
        if order is None:
            return probe.evaluate(node, operands, unsplit=True)
        with np.errstate(all="ignore"):
            total = np.asarray(order(operands[0], sorted(node.attrs["dimensions"])))
            total = total if node.attrs.get("unfilled") else total + operands[1].astype(total.dtype)
        return [numbers.narrowed(np.asarray(total), node.result.type.dtype)]

    if sums:
        who = f"{described(sums[0])} adds" if len(sums) == 1 else "the sums add"
        unsplit = {"the whole axis in one tile": None} if any(map(probe.split, sums)) else {}
        for words, order in {**ORDERS, **unsplit}.items():
            yield "order", f"{who} {words}", functools.partial(add_up, order=order)


def _losses(probe: Probe) -> Iterator[Hypothesis]:
    """A sum that lacks one core's part, one tile or the end of its axis."""
    sums = [
        node for node in probe.nodes if is_float_sum(node) or node.attrs.get("combiners") == ("arith.addi",)
    ]
    for node in sums[-MOST_SITES:]:
        x, split = probe.values[node.inputs[0]], probe.split(node)
        axis = split.axis if split else max(node.attrs["dimensions"])
        for code, words, lost in _pieces(
            x.shape[axis], x.itemsize, *((split.tile, split.cores) if split else ())
        ):
            text = f"{described(node)} leaves out {words} of axis {axis}"
            run = functools.partial(_without, probe, node, axis, lost)
            yield Hypothesis(code, text, [run], "near")


def _pieces(size: int, itemsize: int, tile: int = 0, cores: int = 1) -> Iterator[tuple[str, str, Array]]:
    places = np.arange(size)
    for core in range(min(cores, hypotheses.MOST_PARTS) if cores > 1 else 0):
        yield "lost-atomic", f"core {core}'s part", places // tile % cores == core
    count = -(-size // tile) if tile else 0
    for number in list(dict.fromkeys([count - 1, *range(count)]))[
        : hypotheses.MOST_PARTS if count > 1 else 0
    ]:
        yield "lost-part", f"tile {number}", places // tile == number
    for length in dict.fromkeys((size % (UB_ALIGNMENT // itemsize), size % (256 // itemsize), 1)):
        if 0 < length < size:
            yield "lost-part", f"the last {length} element{'s' * (length > 1)}", places >= size - length


def _without(probe: Probe, reduce: Node, axis: int, lost: Array) -> Outputs:
    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node is not reduce:
            return None
        x = operands[0].copy()
        np.moveaxis(x, axis, 0)[lost] = 0
        return probe.evaluate(node, [x, *operands[1:]])

    return probe.results(change)
