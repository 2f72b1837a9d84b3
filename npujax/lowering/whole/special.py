"""Special functions that only graphs have. Like the library's, they are taken in float64 and rounded once."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, Rule, stored
from npujax.ops import floats
from npujax.ops.intervals.functions import library_function
from npujax.ops.numerics import Path


def _bessel_i0(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.exp(jnp.abs(x)) * lax.bessel_i0e(x))


_FUNCTIONS = {"hfusion.erfinv": lax.erf_inv, "hfusion.cyl_bessel_i0": _bessel_i0}


def _special(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    numerics, function, (x,) = frame.numerics, _FUNCTIONS[node.op], operands
    if numerics.path is Path.INTERVAL:
        return [library_function(function, node.result.type.dtype, numerics.decisions, x)]
    dtype = numerics.computed_in(node.result.type.dtype)
    exact = floats.narrow(function(floats.widen(stored(numerics, x, dtype), dtype)), dtype)
    if numerics.path is Path.TANGENT:
        return [numerics.with_tangent(exact, function(x), dtype)]
    return [numerics.admit(exact, dtype)]


RULES: dict[str, Rule] = dict.fromkeys(_FUNCTIONS, _special)
