"""A graph as the `jax.numpy` function that one would write by hand, as a yardstick of compile time."""

import jax.numpy as jnp
from jax import lax

from npujax.graph.formula import Apply, Bitcast, Cast, Constant, Operand
from npujax.graph.ops import OPS, is_tiled, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.axes import COMBINERS
from npujax.graph.ops.row import Role
from npujax.ops.elementwise import OPS as FUNCTIONS

_REDUCES = {"add": jnp.sum, "mul": jnp.prod, "maximum": jnp.max, "minimum": jnp.min}


def is_plain(graph):
    def is_known(node):
        if role(node) is Role.REDUCE:
            return is_tiled(node) and all(
                COMBINERS[name].name in _REDUCES for name in node.attrs["combiners"]
            )
        return OPS[node.op].formula or role(node) in (Role.EMPTY, Role.CONSTANT, Role.RESHAPE)

    return all(is_known(node) and not node.body for node in graph.nodes)


def _value(expr, operands):
    args = [_value(arg, operands) for arg in expr.args]
    match expr:
        case Operand():
            return operands[expr.number]
        case Constant():
            return jnp.asarray(expr.value, expr.dtype.numpy)
        case Apply():
            row = FUNCTIONS[expr.name]
            return (row.real if expr.args[-1].dtype.is_float else row.integer)(*jnp.broadcast_arrays(*args))
        case Cast():
            return args[0].astype(expr.dtype.numpy)
        case Bitcast():
            return lax.bitcast_convert_type(args[0], expr.dtype.numpy)
    return jnp.where(*args)


def _results(node, operands):
    declared, axes = node.results[0].type, node.attrs.get("dimensions")
    match role(node):
        case Role.EMPTY:
            return [jnp.zeros(declared.shape, declared.dtype.numpy)]
        case Role.CONSTANT:
            return [jnp.broadcast_to(constant_elements(node), declared.shape)]
        case Role.RESHAPE:
            return [operands[0].reshape(declared.shape)]
        case Role.TRANSPOSE:
            return [operands[0].transpose(node.attrs["permutation"])]
        case Role.BROADCAST:
            return [jnp.broadcast_to(jnp.expand_dims(operands[0], axes), declared.shape)]
        case Role.REDUCE:
            pairs = zip(node.attrs["combiners"], operands, strict=False)
            return [_REDUCES[COMBINERS[name].name](x, axes).astype(x.dtype) for name, x in pairs]
    return [jnp.broadcast_to(_value(OPS[node.op].formula(node), operands), declared.shape)]


def as_plain_function(graph):
    def function(*arrays):
        values = dict(zip(graph.args, arrays, strict=True))
        for node in graph.nodes:
            values.update(zip(node.results, _results(node, [values[v] for v in node.operands]), strict=True))
        return [values[value] for value in graph.results]

    return function
