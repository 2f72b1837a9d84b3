"""Makes the hypotheses for a graph, the most specific first. Those that cannot apply are left out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import plural
from npujax.golden import numbers
from npujax.golden.explain import graph_faults, hypotheses
from npujax.golden.explain.hypotheses import MOST_SITES, Hypothesis, Outputs, hypothesis
from npujax.golden.explain.orders import ORDERS
from npujax.golden.graph_nodes import described, is_float_sum, is_sum, ops_of
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS
from npujax.graph.formula import Apply, Cast, Expr
from npujax.graph.ir import Node
from npujax.graph.ops import formula_of, read_operands, role
from npujax.graph.ops.row import Role
from npujax.ops.chip import chip_of
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Overflow, Rounding
from npujax.ops.sizes import ceil_div
from npujax.options import Options
from npujax.runtime.graphs.probe import Change, Probe
from npujax.targets import KERNEL_TARGET, UB_ALIGNMENT

Rerun = Callable[..., Outputs]  # the whole program, with other options
_Variant = tuple[str, str, Change]  # a hypothesis's code and text, and how it evaluates the nodes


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
    flushes = _flushes(probe) if has_subnormals else ()
    variants = [*flushes, *_roundings(probe), *_reciprocals(probe), *_orders(probe)]
    for code, text, change in variants:
        yield hypothesis(code, text, probe.results, change)
    yield from graph_faults.dropped_casts(probe)
    yield from _losses(probe)
    yield from _core_orders(probe, rerun)
    if options.mode == "compiled":
        yield hypothesis("source", "the ops run as written (--mode source)", rerun, mode="source")
    else:
        yield hypothesis("compiled", "the compiler's rewrites (--mode compiled)", rerun, mode="compiled")
    if can_fuse:
        for code, text, change in variants:
            both = f"{hypotheses.FUSED}; and {text}"
            yield hypothesis(f"contract+{code}", both, probe.results, change, contract=True)
    yield from graph_faults.narrow_accumulators(probe)


def _core_orders(probe: Probe, rerun: Rerun) -> Iterator[Hypothesis]:
    """Yield hypotheses in which the cores share a sum in another way."""
    sums = [node for node in probe.nodes if is_float_sum(node)]
    if sums and probe.options.deterministic:
        text = "cores share a reduce, and add into its result (--no-deterministic)"
        yield hypothesis("order", text, rerun, deterministic=False)
    elif any(split and split.cores > 1 for split in map(probe.split, sums)):
        yield hypothesis("order", "one core does each reduce (--deterministic)", rerun, deterministic=True)
        for seed in range(4):
            text = f"cores add in another order (--order-seed {seed})"
            yield hypothesis("order", text, rerun, order_seed=seed)


def _flushed(x: Array) -> Array:
    if not numbers.dtype_of(x).is_float or not numbers.anywhere(numbers.is_subnormal, x):
        return x
    return numbers.map_chunks(numbers.flushed, x, dtype=x.dtype).reshape(x.shape)


def _flushes(probe: Probe) -> Iterator[_Variant]:
    """Yield the variants in which subnormals are flushed to zero."""
    on_950 = chip_of(KERNEL_TARGET, Options(mode="compiled")).flushing_ops

    def flush(node: Node, operands: Sequence[Array], *, inputs: bool, only: frozenset[str]) -> Outputs | None:
        computes = ops_of(node) or role(node) is Role.REDUCE or _cast_in(formula_of(node))
        if not computes or (only and only.isdisjoint(ops_of(node))):
            return None
        flushed = read_operands(node) if inputs else ()
        given = [_flushed(x) if number in flushed else x for number, x in enumerate(operands)]
        return list(map(_flushed, probe.evaluate(node, given)))

    for where, inputs, only in (
        ("as operands and results of every op", True, frozenset[str]()),
        ("as results of every op", False, frozenset[str]()),
        (f"in {', '.join(sorted(on_950))}, as on a 950", True, on_950),
    ):
        yield "flush", f"{hypotheses.FLUSHED} {where}", functools.partial(flush, inputs=inputs, only=only)


def _cast_in(expr: Expr | None) -> Cast | Apply | None:
    """Return a formula's outermost part that has a rounding mode, or else one that narrows an integer."""
    if expr is None:
        return None
    if isinstance(expr, Apply) and expr.name in WHOLE_NUMBER_OPS:
        return expr
    if isinstance(expr, Cast) and expr.dtype != BOOL:
        source = expr.args[0].dtype
        is_narrower_integer = not expr.dtype.is_float and source.bits > expr.dtype.bits
        if numbers.loses_digits(source, expr.dtype) or is_narrower_integer:
            inner = None if source.is_float else _cast_in(expr.args[0])
            return inner or expr
    return next(filter(None, map(_cast_in, expr.args)), None)


def _replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    if expr == old:
        return new
    if not expr.args:
        return expr
    args: Any = tuple(_replaced(arg, old, new) for arg in expr.args)
    return dataclasses.replace(expr, args=args)


def _roundings(probe: Probe) -> Iterator[_Variant]:
    """Yield the variants in which one cast, or every cast, rounds or overflows in another mode."""
    formulas: dict[Node, Expr] = {}
    casts: dict[Node, Cast | Apply] = {}
    for node in probe.nodes:
        expr = formula_of(node) if role(node) in (Role.ELEMENTWISE, Role.STORE) and not node.body else None
        cast = _cast_in(expr)
        if expr and cast:
            formulas[node] = expr
            casts[node] = cast

    def change(others: dict[Node, Expr]) -> Change:
        changed = {node: _replaced(formulas[node], casts[node], other) for node, other in others.items()}
        return _with_formulas(probe, changed)

    groups = [[node] for node in list(casts)[-MOST_SITES:]]
    if len(casts) > 1:
        groups.append(list(casts))
    for rounding, words in hypotheses.ROUNDINGS.items():
        for group in groups:
            rounded = {node: _rounded(casts[node], rounding) for node in group}
            others = {node: other for node, other in rounded.items() if other != casts[node]}
            if others:
                name = described(group[0]) if len(group) == 1 else "every cast"
                yield "rounding", f"{name} rounds {words}", change(others)
    for node, cast in list(casts.items())[-MOST_SITES:]:
        if isinstance(cast, Cast) and not cast.dtype.is_float:
            wraps = cast.overflow == Overflow.WRAP
            other = dataclasses.replace(cast, overflow=Overflow.SATURATE if wraps else Overflow.WRAP)
            words = "saturates in place of wrapping" if wraps else "wraps in place of saturating"
            yield "saturate", f"{described(node)} {words}", change({node: other})


def _rounded(cast: Cast | Apply, rounding: Rounding) -> Expr:
    if isinstance(cast, Apply):
        return dataclasses.replace(cast, name=WHOLE_NUMBER_OPS.get(rounding, cast.name))
    if numbers.loses_digits(cast.args[0].dtype, cast.dtype):
        return dataclasses.replace(cast, rounding=rounding)
    return cast


def _reciprocals(probe: Probe) -> Iterator[_Variant]:
    """Yield the variants in which a division is a multiplication by the reciprocal."""
    products: dict[Node, Expr] = {}
    for node in probe.nodes:
        expr = formula_of(node) if role(node) is Role.ELEMENTWISE and not node.body else None
        if isinstance(expr, Apply) and expr.name == "div" and expr.dtype.is_float:
            dividend, divisor = expr.args
            products[node] = Apply("mul", expr.dtype, (dividend, Apply("reciprocal", expr.dtype, (divisor,))))
    by_scalar = [node for node in products if not node.inputs[-1].type.rank]
    if 0 < len(by_scalar) < len(products):
        text = hypotheses.RECIPROCAL.replace("a division", "a division by a scalar")
        yield "reciprocal", text, _with_formulas(probe, {node: products[node] for node in by_scalar})
    if products:
        yield "reciprocal", hypotheses.RECIPROCAL, _with_formulas(probe, products)


def _with_formulas(probe: Probe, formulas: dict[Node, Expr]) -> Change:
    return lambda node, operands: probe.evaluate(node, operands, formulas[node]) if node in formulas else None


def _orders(probe: Probe) -> Iterator[_Variant]:
    """Yield the variants in which the sums add their terms in another order."""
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
        name = f"{described(sums[0])} adds" if len(sums) == 1 else "the sums add"
        unsplit = {"the whole axis in one tile": None} if any(map(probe.split, sums)) else {}
        for words, order in {**ORDERS, **unsplit}.items():
            yield "order", f"{name} {words}", functools.partial(add_up, order=order)


def _losses(probe: Probe) -> Iterator[Hypothesis]:
    """Yield hypotheses in which a sum lacks one core's part, one tile or the end of its axis."""
    sums = [node for node in probe.nodes if is_sum(node)]
    for node in sums[-MOST_SITES:]:
        x = probe.values[node.inputs[0]]
        split = probe.split(node)
        axis = split.axis if split else max(node.attrs["dimensions"])
        scheduled_parts = _scheduled_parts(x.shape[axis], split.tile, split.cores) if split else ()
        for code, words, lost in itertools.chain(scheduled_parts, _tails(x.shape[axis], x.itemsize)):
            text = f"{described(node)} leaves out {words} of axis {axis}"
            yield Hypothesis(code, text, [functools.partial(_without, probe, node, axis, lost)], "near")


def _scheduled_parts(size: int, tile: int, cores: int) -> Iterator[tuple[str, str, Array]]:
    """Yield a code, a description and a mask for each core's part of an axis, and for each tile."""
    if not tile:  # the axis is empty
        return
    tile_of = np.arange(size) // tile
    if cores > 1:
        for core in range(min(cores, hypotheses.MOST_PARTS)):
            yield "lost-atomic", f"core {core}'s part", tile_of % cores == core
    count = ceil_div(size, tile)
    if count > 1:
        for number in [count - 1, *range(count - 1)][: hypotheses.MOST_PARTS]:  # the last is the likeliest
            yield "lost-part", f"tile {number}", tile_of == number


def _tails(size: int, itemsize: int) -> Iterator[tuple[str, str, Array]]:
    """Yield a code, a description and a mask for each tail of an axis that a kernel may forget.

    Those are the elements past the last whole 32 bytes, those past the last whole 256 bytes, and the last
    one.
    """
    for length in dict.fromkeys((size % (UB_ALIGNMENT // itemsize), size % (256 // itemsize), 1)):
        if 0 < length < size:
            yield "lost-part", f"the last {plural(length, 'element')}", np.arange(size) >= size - length


def _without(probe: Probe, reduce: Node, axis: int, lost: Array) -> Outputs:
    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node is not reduce:
            return None
        x = operands[0].copy()
        np.moveaxis(x, axis, 0)[lost] = 0
        return probe.evaluate(node, [x, *operands[1:]])

    return probe.results(change)
