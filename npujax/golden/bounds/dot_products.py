"""Bounds a sum of 16-bit products tightly.

Plain intervals would give each product's rounding its worst sign, and those add up to more than a whole term.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from npujax.golden.bounds.implied_casts import cast_source
from npujax.golden.graph_nodes import is_float_sum, ops_of
from npujax.graph.ir import Graph, Node, Value
from npujax.ops.dtypes import F32
from npujax.ops.elementwise import apply
from npujax.ops.intervals.values import Interval, hull, nearest
from npujax.ops.numerics import Numerics

# If only some of the products are rounded, their sum strays by half the root of the summed squared errors.
_ROOTS = 3.0


def narrow_product_in(graph: Graph, node: Node) -> Node | None:
    """Return the 16-bit multiplication whose results this node adds up, perhaps after widening them."""
    if not is_float_sum(node):
        return None
    maker = graph.producers.get(node.inputs[0])
    if maker and cast_source(maker) and maker.result.type.dtype == F32:
        maker = graph.producers.get(maker.inputs[0])
    if maker is None or maker.body or ops_of(maker) != ["mul"] or len(maker.inputs) != 2:
        return None
    are_alike = all(value.type == maker.result.type for value in maker.inputs)
    return maker if are_alike and maker.result.type.dtype.bits == 16 else None


def dot_product(
    numerics: Numerics,
    node: Node,
    product: Node,
    encoded: Mapping[Value, jax.Array],
    add_up: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Return an interval that holds the sum of the products as they are, all rounded, or some rounded."""
    exact = Interval.of(apply(numerics, "mul", F32, *(encoded[value] for value in product.inputs)))
    rounded = Interval(*(nearest(end, product.result.type.dtype) for end in exact))
    totals = hull(*Interval.of(add_up(exact.encoded)), *Interval.of(add_up(rounded.encoded)))
    errors = rounded.middle - exact.middle
    squares = jnp.where(jnp.isfinite(errors), errors * errors, 0.0)
    scatter = _ROOTS * jnp.sqrt(squares.sum(tuple(node.attrs["dimensions"])))
    return numerics.decisions.settled(Interval(totals.low - scatter, totals.high + scatter).encoded)
