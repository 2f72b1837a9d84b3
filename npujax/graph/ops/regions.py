"""Defines the ops that carry a program of their own: `linalg.generic`, `scf.for` and the affine ops."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from npujax.diagnostics import error
from npujax.graph import dims, formula
from npujax.graph.affine import AffineMap, Variable
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.dims import Dim, Shape
from npujax.graph.formula import Constant, Expr, Operand
from npujax.graph.ir import Node, Type, Value
from npujax.graph.mlir import forms
from npujax.graph.mlir.templates import Template
from npujax.graph.ops import arith, attributes, checks
from npujax.graph.ops.row import Indexing, Inference, Op, Role, destinations

_FORMULAS = {op.name: op.formula for op in arith.OPS if op.formula}
_LARGEST_FORMULA = 256  # a formula is a tree, and repeats what a body computes once


def check_scalar_body(node: Node, parameters: Sequence[Type], loops: int) -> None:
    """Check a body that computes one element of each result. It may ask for the index of `loops` loops."""
    body = node.body
    if body is None:
        raise error("syntax", f"{node.op} needs a region", node.at)
    _check_signature(node, parameters, [value.type.element for value in node.results])
    for step in body.nodes:
        if step.body or any(value.type.is_tensor for value in step.results):
            message = f"{step.op} in the region of {node.op}, where only ops on scalars may stand"
            raise error("unsupported", message, step.at)
        if step.op == "linalg.index" and not 0 <= step.attrs["dim"] < loops:
            raise error("shape", f"{node.op} has no loop {step.attrs['dim']}", step.at)


def _check_signature(node: Node, parameters: Sequence[Type], results: Sequence[Type]) -> None:
    body = body_of(node)
    own = split_captures(node, body.args)[0]
    for verb, values, wanted in (("take", own, parameters), ("yield", body.results, results)):
        if [value.type for value in values] != list(wanted):
            ours, theirs = (", ".join(map(str, types)) for types in (wanted, (v.type for v in values)))
            raise error("type", f"the region of {node.op} must {verb} ({ours}), not ({theirs})", node.at)


def mapped_operands(node: Node) -> tuple[Value, ...]:
    """Return the operands whose elements are the body's arguments."""
    return (*split_captures(node, node.inputs)[0], *node.outs)


def operand_numbers(node: Node) -> dict[Value, int]:
    """Return for each argument of the body the number of the operand that it stands for."""
    own, captured = split_captures(node, range(len(node.inputs)))
    numbers = (*own, *destinations(node), *captured)
    return dict(zip(body_of(node).args, numbers, strict=True))


def _read_by_body(node: Node) -> tuple[int, ...]:
    body = body_of(node)
    return tuple(
        sorted(n for arg, n in operand_numbers(node).items() if body.users[arg] or arg in body.results)
    )


def reduced_loops(node: Node) -> tuple[int, ...]:
    return tuple(loop for loop, kind in enumerate(node.attrs["iterator_types"]) if kind == "reduction")


def _check_generic(node: Node) -> None:
    maps = node.attrs["indexing_maps"]
    operands = mapped_operands(node)
    rank = len(node.attrs["iterator_types"])
    if len(maps) != len(operands) or not node.outs:
        counts = f"{len(maps)} indexing maps for {len(operands)} operands"
        raise error("syntax", f"linalg.generic has {counts}, of which {len(node.outs)} are outs", node.at)
    for value, affine in zip(operands, maps, strict=True):
        if (affine.dimensions, affine.symbols, len(affine.results)) != (rank, 0, value.type.rank):
            raise error("shape", f"{affine} does not map {rank} loops to {value}: {value.type}", node.at)
    check_scalar_body(node, [value.type.element for value in operands], rank)
    parallel = [loop for loop in range(rank) if loop not in reduced_loops(node)]
    for affine in maps[-len(node.outs) :]:
        if affine.loops is None or sorted(affine.loops) != parallel:
            message = f"a result that is written through {affine}: it must use each parallel loop once"
            raise error("unsupported", message, node.at)


def _generic_loops(node: Node) -> Indexing | None:
    loops = [affine.loops for affine in node.attrs["indexing_maps"]]
    captured = split_captures(node, node.inputs)[1]
    if None in loops or any(value.type.rank for value in captured):
        return None
    inputs, outs = tuple(loops[: -len(node.outs)]), tuple(loops[-len(node.outs) :])
    rank = len(node.attrs["iterator_types"])
    return Indexing(rank, inputs + ((),) * len(captured) + outs, outs, reduced_loops(node))


def _generic_indexing(node: Node) -> Indexing | None:
    """Return the loops if the generic acts like an elementwise op, a broadcast or a transpose."""
    maps = _generic_loops(node)
    body = body_of(node)
    if maps is None or maps.results != (tuple(range(maps.rank)),):
        return None
    sizes = dict.fromkeys(body.args, 1)
    for step in body.nodes:
        if step.op not in (*_FORMULAS, "arith.constant"):
            return None
        sizes[step.result] = 1 + sum(sizes[value] for value in step.inputs)
    return maps if sizes[body.results[0]] <= _LARGEST_FORMULA else None


def _with_operands(expr: Expr, operands: Sequence[Expr]) -> Expr:
    if isinstance(expr, Operand):
        return operands[expr.number]
    args: Any = tuple(_with_operands(arg, operands) for arg in expr.args)
    return dataclasses.replace(expr, args=args)


def _generic_formula(node: Node) -> Expr:
    body = body_of(node)
    operands = formula.operands_of(node)
    known = {arg: operands[number] for arg, number in operand_numbers(node).items()}
    for step in body.nodes:
        if step.op == "arith.constant":
            known[step.result] = Constant(arith.constant_elements(step)[()], step.result.type.dtype)
        else:
            known[step.result] = _with_operands(_FORMULAS[step.op](step), [known[v] for v in step.inputs])
    return known[body.results[0]]


def loop_extents(node: Node, shape_of: Callable[[Value], Shape]) -> list[Dim]:
    """Return the length of each loop of a generic, from the first axis that it alone indexes."""
    extents: dict[int, Dim] = {}
    for value, affine in zip(mapped_operands(node), node.attrs["indexing_maps"], strict=True):
        for term, size in zip(affine.results, shape_of(value), strict=True):
            if isinstance(term, Variable):
                extents.setdefault(term.number, size)
    if len(extents) != len(node.attrs["iterator_types"]):
        raise error("shape", "a loop of linalg.generic runs along no axis of any operand", node.at)
    return [extents[loop] for loop in sorted(extents)]


def _generic_shapes(node: Node, known: Inference) -> list[Shape]:
    extents = loop_extents(node, known.shape)
    for value, affine in zip(mapped_operands(node), node.attrs["indexing_maps"], strict=True):
        for axis, (term, size) in enumerate(zip(affine.results, known.shape(value), strict=True)):
            if isinstance(term, Variable):
                what = f"axis {axis} of {value} must be as long as loop {term.number}"
                known.require_equal(size, extents[term.number], node, what)
    return [known.shape(value) for value in node.outs]


def combined_terms(node: Node) -> list[tuple[str, Value] | None]:
    """Return (op, term) for each result of the form `init op term`, where term reads no init; else None."""
    body = body_of(node)
    inits = split_captures(node, body.args)[0][-len(node.outs) :]
    carried = set(inits)
    for step in body.nodes:
        if not carried.isdisjoint(step.inputs):
            carried.update(step.results)

    def combined(init: Value, result: Value) -> tuple[str, Value] | None:
        step = body.producers.get(result)
        if step is None or step.op not in arith.COMBINERS or init not in step.inputs:
            return None
        term = step.inputs[1 - step.inputs.index(init)]
        return None if term in carried else (step.op, term)

    return [combined(*pair) for pair in zip(inits, body.results, strict=True)]


def _generic_inits(node: Node) -> tuple[int, ...]:
    pairs = zip(destinations(node), combined_terms(node), strict=True)
    return tuple(number for number, combined in pairs if combined and reduced_loops(node))


def _check_for(node: Node) -> None:
    own = split_captures(node, node.inputs)[0]
    carried = [value.type for value in node.results]
    if node.body is None or len(own) != 3 + len(carried):
        raise error(
            "syntax", "scf.for needs two bounds, a step, an init for each result and a region", node.at
        )
    counter = own[0].type.element
    checks.integers(node, own[:3])
    if [value.type for value in own] != [counter] * 3 + carried:
        raise error("type", "scf.for needs bounds of one scalar type, and inits like its results", node.at)
    _check_signature(node, [counter, *carried], carried)
    for step in node.body.nodes:
        if step.op == "linalg.index":
            raise error("syntax", "linalg.index cannot stand in scf.for", step.at)


def _carried(node: Node, known: Inference) -> list[Shape]:
    inside = known.inside(node)
    inits = node.inputs[3 : 3 + len(node.results)]
    for init, yielded in zip(inits, body_of(node).results, strict=True):
        for axis, sizes in enumerate(zip(inside.shape(yielded), known.shape(init), strict=True)):
            known.require_equal(*sizes, node, f"the loop must keep the size of axis {axis} of {init}")
    return [known.shape(init) for init in inits]


def _affine(name: str, choose: Callable[[Dim, Dim], Dim] | None) -> Op:
    def check(node: Node) -> None:
        affine: AffineMap = node.attrs["map"]
        checks.count(node, affine.dimensions + affine.symbols)
        checks.indices(node, (*node.inputs, node.result))
        if not affine.results or (choose is None and len(affine.results) > 1):
            raise error("syntax", f"{name} cannot take a map with {len(affine.results)} results", node.at)

    def integer(node: Node, known: Inference) -> Dim:
        terms = node.attrs["map"]([known.integer(value, node) for value in node.inputs])
        return functools.reduce(choose, terms) if choose else terms[0]

    attrs = {"map": attributes.affine_map()}
    return Op(name, Role.OTHER, forms.affine, attrs=attrs, check=check, shapes=_scalar, integer=integer)


def _scalar(node: Node, known: Inference) -> list[Shape]:
    return [()]


def _outside_region(node: Node, known: Inference) -> list[Shape]:
    raise error("syntax", "linalg.index stands outside the region of a linalg op", node.at)


OPS = (
    Op(
        "linalg.generic",
        Role.OTHER,
        forms.structured,
        results=None,
        has_outs=True,
        has_body=True,
        attrs={"indexing_maps": attributes.affine_maps(), "iterator_types": attributes.iterators()},
        check=_check_generic,
        indexing=_generic_indexing,
        formula=_generic_formula,
        loops=_generic_loops,
        shapes=_generic_shapes,
        reads=_read_by_body,
        inits=_generic_inits,
    ),
    Op(
        "linalg.index",
        Role.OTHER,
        Template("#dim {} : results"),
        0,
        attrs={"dim": attributes.integer()},
        check=lambda node: checks.indices(node, node.results),
        shapes=_outside_region,
    ),
    Op("scf.for", Role.OTHER, forms.loop, results=None, has_body=True, check=_check_for, shapes=_carried),
    _affine("affine.apply", None),
    _affine("affine.min", dims.minimum),
    _affine("affine.max", dims.maximum),
)
