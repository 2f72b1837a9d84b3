"""The special functions that only graphs have. Each is computed in float64, and then rounded once."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, Rule
from npujax.ops import floats
from npujax.ops.intervals.functions import library_function
from npujax.ops.numerics import Path


def _bessel_i0(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.exp(jnp.abs(x)) * lax.bessel_i0e(x))


_FUNCTIONS = {"hfusion.erfinv": lax.erf_inv, "hfusion.cyl_bessel_i0": _bessel_i0}


def _special(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    numerics = frame.numerics
    function = _FUNCTIONS[node.op]
    (x,) = operands
    if numerics.path is Path.INTERVAL:
        return [library_function(function, node.result.type.dtype, numerics.decisions, x)]
    dtype = numerics.computed_in(node.result.type.dtype)
    wide = floats.widen(numerics.without_tangent(x, dtype), dtype)
    result = floats.narrow(function(wide), dtype)
    if numerics.path is Path.TANGENT:
        return [numerics.with_tangent(result, function(x), dtype)]
    return [result]


RULES: dict[str, Rule] = dict.fromkeys(_FUNCTIONS, Rule(_special))
