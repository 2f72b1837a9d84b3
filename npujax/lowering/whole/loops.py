"""Runs an `scf.for` as a JAX loop over the nodes of its body."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from npujax.diagnostics import Location, error
from npujax.graph import dims
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.ir import Node
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, NodeFunction, filled
from npujax.ops.numerics import Path
from npujax.ops.sizes import ceil_div

_MOST_STEPS = 2**31 - 1


def run_loop(run_node: NodeFunction, frame: Frame, node: Node, operands: Arrays) -> Arrays:
    body = body_of(node)
    shapes = frame.shapes.inside(node)
    count = _trip_count(frame, node, operands)
    operands = [filled(frame, node, operands, number) for number in range(len(operands))]
    if frame.numerics.path is Path.TANGENT and not isinstance(count, int):
        operands = [
            _refuse_tangent(node.at, x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in operands
        ]
    (low, _, stride, *inits), captured = split_captures(node, operands)

    def advance(frame: Frame, step: jax.Array, state: Arrays) -> Arrays:
        frame = dataclasses.replace(frame, shapes=shapes)
        index = low + stride * step.astype(low.dtype)
        values = dict(zip(body.args, (index, *state, *captured), strict=True))
        for inner in body.nodes:
            results = run_node(frame, inner, [values[value] for value in inner.operands])
            values.update(zip(inner.results, results, strict=True))
        return [values[value] for value in body.results]

    return list(frame.loop(count, advance, inits))


def _trip_count(frame: Frame, node: Node, operands: Arrays) -> int | jax.Array:
    """Return the number of steps: an int if constants and shapes give it, and otherwise a checked array."""
    known = [frame.shapes.known_integer(value, node) for value in node.inputs[:3]]
    low, high, stride = (
        x.astype(jnp.int64) if size is None else dims.evaluate(size, frame.true_sizes)
        for size, x in zip(known, operands, strict=False)
    )
    if all(isinstance(bound, int) for bound in (low, high, stride)):
        if low < high and (stride <= 0 or high - low > _MOST_STEPS * stride):
            message = f"a loop from {low} to {high} in steps of {stride} is endless or too long"
            raise error(
                "limit", message, node.at, help=f"the limit of {_MOST_STEPS:,} steps cannot be raised"
            )
        return len(range(low, high, stride)) if low < high else 0
    frame.check_division(node, jnp.asarray((stride <= 0) & (low < high)), jnp.int32(0))
    count = jnp.where(stride > 0, ceil_div(high - low, jnp.maximum(stride, 1)), 0)
    checked = frame.check_bounds(node, jnp.maximum(count, 0), _MOST_STEPS)
    return jnp.where(count < _MOST_STEPS, checked, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse_tangent(at: Location | None, x: jax.Array) -> jax.Array:
    return x


@_refuse_tangent.defjvp
def _refuse(at: Location | None, primals: Any, tangents: Any) -> Any:
    message = "the derivative of an scf.for whose trip count is known only at run time"
    raise error("unsupported", message, at, help="compute its bounds from constants and tensor.dim")
