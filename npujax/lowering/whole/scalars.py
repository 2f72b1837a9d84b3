"""Ops on scalars. Their rules also take arrays of them, so that a region runs for all elements at once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.affine import DIVISIONS
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.formula import Apply, Expr, low_bits, operands_of, read_as
from npujax.graph.ir import Node
from npujax.graph.ops import OPS
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.named import WIDE_PRODUCTS
from npujax.lowering import formulas
from npujax.lowering.frame import Frame
from npujax.lowering.whole import indices
from npujax.lowering.whole.rule import Arrays, all_lanes, composed
from npujax.ops.dtypes import I64

_AFFINE_OPS = {"+": "add", "-": "sub", "*": "mul"}


def affine_results(frame: Frame, node: Node, affine: Any, values: Arrays) -> list[jax.Array]:
    """Return the results of an affine map as int64, and report any division by zero."""

    def step(name: str, a: Any, b: Any) -> jax.Array:
        a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.int64), jnp.asarray(b, jnp.int64))
        if name in DIVISIONS:
            positions, _ = all_lanes(b.shape)()
            frame.check_division(node, b == 0, positions)
        return frame.math.compute(_AFFINE_OPS.get(name, name), I64, a, b)

    return [jnp.asarray(result, jnp.int64) for result in affine(values, step)]


def _affine(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    choose = jnp.minimum if node.op == "affine.min" else jnp.maximum
    return [functools.reduce(choose, affine_results(frame, node, node.attrs["map"], operands))]


def checked_elements(frame: Frame, node: Node, x: jax.Array, place: Arrays) -> jax.Array:
    """Return `x[place]`, and report any index that is out of range."""
    return indices.elements(x, [frame.check_bounds(node, *pair) for pair in zip(place, x.shape, strict=True)])


def _extract(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    return [checked_elements(frame, node, operands[0], operands[1:])]


def _wide_product(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    factors = tuple(read_as(x, unsigned=WIDE_PRODUCTS[node.op]) for x in operands_of(node))

    def half(name: str) -> jax.Array:
        expr: Expr = low_bits(Apply(name, factors[0].dtype, factors), node.results[0].type.dtype)
        return formulas.evaluate(frame, node, expr, dict(enumerate(operands)), all_lanes(()))

    return [half("mul"), half("mul_hi")]


RULES = composed(
    {
        "tensor.extract": _extract,
        **dict.fromkeys(("affine.apply", "affine.min", "affine.max"), _affine),
        **dict.fromkeys(WIDE_PRODUCTS, _wide_product),
    }
)


def run_body(
    frame: Frame, node: Node, args: Arrays, operands: Arrays, loops: Arrays, shape: Sequence[int]
) -> Arrays:
    """Run a scalar body for all elements at once, and return its results broadcast to `shape`.

    `args` has an array for each argument of the body. `operands` are the node's, among which are the values
    that the body captures. `loops[n]` is what `linalg.index n` gives.
    """
    body = body_of(node)
    _, captured = split_captures(node, operands[: len(node.inputs)])
    values = dict(zip(body.args, (*args, *captured), strict=True))
    for step in body.nodes:
        inputs = [values[value] for value in step.inputs]
        values.update(zip(step.results, _run_step(frame, step, inputs, loops, shape), strict=True))
    return [jnp.broadcast_to(values[value], shape) for value in body.results]


def _run_step(frame: Frame, step: Node, inputs: Arrays, loops: Arrays, shape: Sequence[int]) -> Arrays:
    formula = OPS[step.op].formula
    if formula:
        return [formulas.evaluate(frame, step, formula(step), dict(enumerate(inputs)), all_lanes(shape))]
    if step.op == "arith.constant":
        return [frame.numerics.constant(constant_elements(step), step.result.type.dtype)]
    if step.op == "linalg.index":
        return [lax.convert_element_type(loops[step.attrs["dim"]], jnp.int64)]
    if step.op == "tensor.dim":
        return [checked_elements(frame, step, jnp.array(inputs[0].shape, jnp.int64), inputs[1:])]
    return RULES[step.op].compute(frame, step, inputs)
