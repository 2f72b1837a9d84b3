"""Helpers for the rules that compute an op in a wider element type, with casts before and after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Graph, Node, Type, Value
from npujax.graph.ops import verify
from npujax.graph.ops.arith import constant_elements
from npujax.ops.dtypes import DType

Conversion = Callable[[Term], Term]

FLOAT_TWINS = {
    **{f"arith.{name}i": f"arith.{name}f" for name in ("add", "sub", "mul")},
    **{f"arith.div{sign}i": "arith.divf" for sign in "su"},
    **{f"arith.{side}{sign}i": f"arith.{side}imumf" for side in ("max", "min") for sign in "su"},
}


def mentions(site: Site, dtype: DType) -> bool:
    return any(value.type.dtype == dtype for value in site.node.operands)


def converted(terms: Sequence[Term], dtype: DType, convert: Conversion) -> list[Term]:
    return [convert(x) if x.dtype == dtype else x for x in terms]


def computed_in(
    site: Site,
    narrow: DType,
    wide: DType,
    *,
    widen: Conversion | None = None,
    narrow_again: Conversion | None = None,
    **attrs: Any,
) -> list[Term]:
    """Clone the node with each `narrow` operand and result in `wide`, and return the results cast back.

    `widen` and `narrow_again` replace the plain casts, and `attrs` change the node's attributes.
    """
    node = site.node
    widen = widen or (lambda x: x.to(wide))
    # An operand that is read twice is cast once, at its last place.
    distinct = list(dict.fromkeys(reversed(node.operands)))[::-1]
    widened = dict(zip(distinct, converted([*map(site.term, distinct)], narrow, widen), strict=True))
    inputs, outs = ([widened[value] for value in part] for part in (node.inputs, node.outs))
    types = [_retyped(value.type, narrow, wide) for value in node.results]
    body = _body_in(node.body, narrow, wide) if node.body else None
    results = site.clone(inputs, outs, types, body, **attrs)
    back = narrow_again or (lambda x: x.to(narrow))
    return [back(x) if old.type.dtype == narrow else x for x, old in zip(results, node.results, strict=True)]


def _retyped(declared: Type, narrow: DType, wide: DType) -> Type:
    return replace(declared, dtype=wide) if declared.dtype == narrow else declared


def _on_floats(node: Node) -> Node:
    if node.op == "arith.cmpi":
        return node.replace(op="arith.cmpf", attrs={"predicate": f"o{node.attrs['predicate'][-2:]}"})
    return node.replace(op=FLOAT_TWINS.get(node.op, node.op))


def _body_in(body: Graph, narrow: DType, wide: DType) -> Graph:
    values = {value: Value(value.name, _retyped(value.type, narrow, wide)) for value in body.values()}

    def retyped(node: Node) -> Node:
        if node.op == "arith.constant" and node.result.type.dtype == narrow:
            node = node.replace(attrs={"value": constant_elements(node).astype(wide.numpy).tobytes()})
        elif not narrow.is_float and any(value.type.dtype == narrow for value in node.inputs):
            node = _on_floats(node)
        node = node.substituted(values).replace(results=tuple(values[value] for value in node.results))
        verify(node)
        return node

    args, results = (tuple(values[value] for value in part) for part in (body.args, body.results))
    return body.replace(args=args, nodes=tuple(map(retyped, body.nodes)), results=results)
