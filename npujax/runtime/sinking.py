"""Moves the computation of an argument into the loops and branches that read it. No value changes.

XLA fuses a slice into its users, but not across the edge of a loop or a branch: there it makes a copy. So
this pass traces a function and replays its equations, and emits the slice anew in each body that uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from npujax.ops.fences import materialised

Result = TypeVar("Result")

# With one operand, these cost nothing once they are fused, so they follow their operand into a body.
_FREE = {"bitcast_convert_type", "broadcast_in_dim", "reshape", "slice", "squeeze", "stop_gradient"}


@dataclass(frozen=True, eq=False)
class Deferred:
    """An array whose equations are emitted where it is used. It is `function(inputs)`.

    XLA hoists what does not change out of a loop, and there computes all of it. That suits a reader of the
    whole array. For a reader of a part, `tied` has the same values, but seems to change in each iteration.
    """

    function: Callable[[Any], jax.Array]
    inputs: Any  # a pytree of arrays
    tied: Any = None

    def emit(self) -> jax.Array:
        return self.function(self.inputs)

    def tied_to(self, varying: Sequence[jax.Array]) -> Deferred:
        tied, _ = lax.optimization_barrier((self.inputs, varying))
        return replace(self, tied=tied)

    def emit_for_part(self) -> jax.Array:
        return self.function(self.inputs if self.tied is None else self.tied)


def call_with_deferred(function: Callable[[Sequence[jax.Array]], Result], arguments: Sequence[Any]) -> Result:
    """Trace `function` on arguments of which some are `Deferred`."""
    types = [jax.eval_shape(x.emit) if isinstance(x, Deferred) else x for x in arguments]
    traced, result_types = jax.make_jaxpr(function, return_shape=True)(types)
    result: Result = jax.tree.unflatten(jax.tree.structure(result_types), _replay(traced, *arguments))
    return result


def _replay(closed: Any, *arguments: Any) -> list[jax.Array]:
    """Emit the equations of a closed jaxpr, and return its results."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))
    emitted: dict[Deferred, jax.Array] = {}
    returned = _returned(jaxpr)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def array(value: Any) -> Any:
        if not isinstance(value, Deferred):
            return value
        if value not in emitted:
            emitted[value] = value.emit()
        return emitted[value]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        rule = _rule_for(equation, returned) if any(isinstance(each, Deferred) for each in operands) else None
        results = rule(equation, operands) if rule else _bind(equation, list(map(array, operands)))
        values.update(zip(equation.outvars, results, strict=True))
    return [array(read(atom)) for atom in jaxpr.outvars]


def _returned(jaxpr: Any) -> set[Var]:
    """Return the variables that become results with no work done on them."""
    found = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name in _FREE and equation.outvars[0] in found:
            found.update(atom for atom in equation.invars if isinstance(atom, Var))
    return found


def _rule_for(
    equation: JaxprEqn, returned: set[Var]
) -> Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]] | None:
    """Return the function that emits an equation without emitting its deferred operands first, if any."""
    name = equation.primitive.name
    if name in _FREE and len(equation.invars) == 1:
        return _defer
    if name in ("dynamic_slice", "gather"):
        return _read_part
    if name == "optimization_barrier":
        return _barrier
    if name == "transpose" and equation.outvars[0] in returned:
        return _transpose
    if name == "jit":
        return _inline
    if name == "scan":
        return _scan
    if name == "while" and not equation.params["cond_jaxpr"].out_avals[0].shape:  # `vmap` can give it a shape
        return _while
    if name == "cond" and not equation.params.get("branches_platforms"):  # that choice is made before XLA
        return _cond
    return None


def _bind(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _emitted(values: Sequence[Any]) -> list[Any]:
    return [value.emit() if isinstance(value, Deferred) else value for value in values]


def _defer(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    (operand,) = operands
    return [replace(operand, function=lambda inputs: _bind(equation, [operand.function(inputs)])[0])]


def _read_part(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    return _bind(
        equation, [each.emit_for_part() if isinstance(each, Deferred) else each for each in operands]
    )


def _barrier(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Put a deferred operand's inputs behind the barrier. Newer XLA would store the array itself there."""
    hidden = lax.optimization_barrier(
        [each.inputs if isinstance(each, Deferred) else each for each in operands]
    )
    pairs = zip(operands, hidden, strict=True)
    return [replace(old, inputs=new) if isinstance(old, Deferred) else new for old, new in pairs]


def _transpose(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Copy the operand first: XLA has a quick way to transpose only an array that is in memory."""
    (result,) = _bind(equation, list(map(materialised, _emitted(operands))))
    # The bits of a narrow float are yet to be decoded, and XLA would do that before the transpose.
    return [materialised(result) if result.dtype.itemsize < 4 else result]


def _inline(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    return _replay(equation.params["jaxpr"], *operands)


def _cond(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    (index,) = _emitted(operands[:1])
    branches = [partial(_replay, branch, *operands[1:]) for branch in equation.params["branches"]]
    results: list[jax.Array] = lax.switch(index, branches)
    return results


def _iteration(body: Any, constants: Sequence[Any], varying: Sequence[jax.Array]) -> list[jax.Array]:
    """Emit a loop's body, with each deferred constant tied to the values that change."""
    tied = (each.tied_to(varying) if isinstance(each, Deferred) else each for each in constants)
    return _replay(body, *tied, *varying)


def _while(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    parameters = equation.params
    first_of_body = parameters["cond_nconsts"]
    first_carried = first_of_body + parameters["body_nconsts"]
    return lax.while_loop(
        lambda carry: _iteration(parameters["cond_jaxpr"], operands[:first_of_body], carry)[0],
        lambda carry: _iteration(parameters["body_jaxpr"], operands[first_of_body:first_carried], carry),
        _emitted(operands[first_carried:]),
    )


def _scan(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    body = equation.params["jaxpr"]
    # The operands are the constants, the carry and the scanned arrays. Only the last lose an axis inside.
    first_scanned = _count_of_same_rank(equation.invars, body.in_avals)
    carried = _count_of_same_rank(equation.outvars, body.out_avals)
    first_carried = first_scanned - carried

    constants = operands[:first_carried]
    scanned = operands[first_scanned:]

    def step(carry: list[jax.Array], given: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        number, items = given
        items = [_row(x, number) if item is None else item for x, item in zip(scanned, items, strict=True)]
        results = _iteration(body, constants, [*carry, *items])
        return results[:carried], results[carried:]

    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    arrays = [None if isinstance(x, Deferred) else x for x in scanned]
    numbers = lax.iota(np.int32, settings["length"]) if any(x is None for x in arrays) else None
    end, stacked = lax.scan(
        step, _emitted(operands[first_carried:first_scanned]), (numbers, arrays), **settings
    )
    return [*end, *stacked]


def _row(x: Deferred, number: jax.Array) -> jax.Array:
    whole = x.tied_to([number]).emit_for_part()
    return lax.dynamic_index_in_dim(whole, number, keepdims=False, allow_negative_indices=False)


def _count_of_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(atom.aval.ndim == aval.ndim for atom, aval in zip(outer, inner, strict=True))
