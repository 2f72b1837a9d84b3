"""Evaluates a recorded jaxpr at concrete sizes, so that JAX can differentiate it.

The graph has lost the function's `custom_jvp`, `custom_vjp` and `stop_gradient`. Derivatives of a traced
program therefore come from the jaxpr, which still has them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from npujax.diagnostics import Error, Location, error
from npujax.graph.tracing import sizes
from npujax.graph.tracing.jax import calls
from npujax.ops.transposing import transposed_early


@dataclass(frozen=True)
class Setting:
    """The sizes and float types with which a jaxpr is evaluated."""

    lengths: Mapping[str, int]  # of the named axes
    float64: bool  # every float is widened
    keeps_f64: bool  # otherwise float32 stands for it, as in the graph
    at: Location | None

    def dtype(self, recorded: Any) -> Any:
        if not _is_float(recorded):
            return recorded
        return np.dtype(np.float64) if self.float64 else self.declared(recorded)

    def declared(self, recorded: Any) -> Any:
        """Return the type that the graph has for a recorded type."""
        return np.dtype(np.float32) if recorded == np.float64 and not self.keeps_f64 else recorded

    def constant(self, value: np.ndarray[Any, Any]) -> Any:
        with np.errstate(over="ignore"):
            return value.astype(self.declared(value.dtype)).astype(self.dtype(value.dtype))

    def parameter(self, value: Any) -> Any:
        """Return a primitive's parameter with its symbolic sizes and its types made concrete."""
        if jax.export.is_symbolic_dim(value):
            return sizes.evaluated(sizes.parsed(value), self.lengths)
        if type(value) in (tuple, list):
            return type(value)(map(self.parameter, value))
        return self.dtype(value) if isinstance(value, np.dtype) else value

    def refusal(self, name: str, cause: Exception | str) -> Error:
        first_line = str(cause).partition("\n")[0]
        return error("unsupported", f"the {name} here has no derivative: {first_line}", self.at)


Action = Callable[[Setting, Sequence[Any]], Sequence[Any]]


class Replay:
    """A jaxpr with copies of its constants, so that a later change to the user's arrays does not reach it."""

    def __init__(self, recorded: Any, *, x64: bool, is_rule: bool = False) -> None:
        self._jaxpr, constants = calls.opened(recorded)
        self._x64 = x64
        self._is_rule = is_rule
        self._constants = dict(zip(map(id, self._jaxpr.constvars), map(np.array, constants), strict=True))
        atoms = (*(atom for step in self._jaxpr.eqns for atom in step.invars), *self._jaxpr.outvars)
        self._constants |= {id(x): _copied(x) for x in atoms if isinstance(x, Literal)}
        self._actions = list(map(self._action, self._jaxpr.eqns))

    def __call__(self, setting: Setting, inputs: Sequence[Any]) -> list[Any]:
        known = {key: setting.constant(value) for key, value in self._constants.items()}
        known.update(zip(map(id, self._jaxpr.invars), inputs, strict=True))
        for step, action in zip(self._jaxpr.eqns, self._actions, strict=True):
            try:
                results = action(setting, [known[id(atom)] for atom in step.invars])
            except Error:
                raise
            except Exception as problem:
                raise setting.refusal(step.primitive.name, problem) from problem
            known.update(zip(map(id, step.outvars), results, strict=True))
        return [jnp.asarray(known[id(atom)]) for atom in self._jaxpr.outvars]

    def _action(self, step: Any) -> Action:
        """Return the function that evaluates one equation."""
        name = step.primitive.name
        if name not in calls.CALLS:
            return functools.partial(_applied, step)
        body = Replay(calls.called(step), x64=self._x64, is_rule=self._is_rule)
        if name not in _CUSTOM:
            return body
        record, attach = _CUSTOM[name]

        @functools.cache
        def rule() -> Replay:
            with jax.enable_x64(self._x64):
                return Replay(record(_Call(step)), x64=self._x64, is_rule=True)

        # A user's rule is read now, as its closure may change. A faulty one matters only to a derivative.
        if not self._is_rule and calls.is_users(step):
            with contextlib.suppress(Exception):
                rule()

        def ruled(setting: Setting, inputs: Sequence[Any]) -> list[Any]:
            try:
                replay = rule()
            except Exception as problem:
                raise setting.refusal(name.removesuffix("_call"), problem) from problem
            return replay(setting, inputs)

        return lambda setting, inputs: attach(*(functools.partial(f, setting) for f in (body, ruled)))(inputs)


def _copied(literal: Any) -> np.ndarray[Any, Any]:
    return np.array(literal.val, literal.aval.dtype)


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _floats(items: Sequence[Any], like: Sequence[Any] | None = None) -> list[Any]:
    """Return the items that have a float type, or whose counterpart in `like` has."""
    return [item for item, x in zip(items, like or items, strict=True) if _is_float(x.dtype)]


def _with_floats(items: Sequence[Any], floats: Sequence[Any], other: Callable[[Any], Any]) -> list[Any]:
    """Return `items` with each float replaced by the next of `floats`, and `other` applied to the rest."""
    given = iter(floats)
    return [next(given) if _is_float(x.dtype) else other(x) for x in items]


class _Call:
    """An equation with a custom derivative, as a function of arrays of the recorded, symbolic shapes."""

    def __init__(self, step: Any) -> None:
        self.inputs, self.outputs = (
            [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in atoms]
            for atoms in (step.invars, step.outvars)
        )
        # The step may read one variable twice, or a literal.
        own = jax.make_jaxpr(lambda *inputs: inputs)(*self.inputs).jaxpr
        alone = own.replace(outvars=step.outvars, eqns=[step.replace(invars=own.invars)])
        self._function = jaxpr_as_fun(ClosedJaxpr(alone, ()))

    def of_floats(self, inputs: Sequence[Any]) -> Callable[..., list[Any]]:
        return lambda *floats: list(self._function(*_with_floats(inputs, floats, lambda x: x)))


def _recorded_jvp(call: _Call) -> Any:
    def forward(inputs: list[Any], tangents: list[Any]) -> list[Any]:
        results, slopes = jax.jvp(call.of_floats(inputs), _floats(inputs), tangents)
        return [*results, *_floats(slopes, results)]

    return jax.make_jaxpr(forward)(call.inputs, _floats(call.inputs))


def _with_jvp(body: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    def forward(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        found = rule([*primals[0], *_floats(tangents[0], primals[0])])
        count = len(found) - len(_floats(found)) // 2
        results, slopes = found[:count], found[count:]
        return results, _with_floats(results, slopes, lambda x: np.zeros(x.shape, jax.dtypes.float0))

    function = jax.custom_jvp(lambda inputs: body(inputs))
    function.defjvp(forward)
    return function


def _recorded_vjp(call: _Call) -> Any:
    def backward(inputs: list[Any], cotangents: list[Any]) -> Any:
        function = call.of_floats(inputs)
        return jax.vjp(lambda *floats: _floats(function(*floats)), *_floats(inputs))[1](cotangents)

    return jax.make_jaxpr(backward)(call.inputs, _floats(call.outputs))


def _with_vjp(body: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    def backward(inputs: Any, cotangents: Any) -> tuple[list[Any]]:
        return (_with_floats(inputs, rule([*inputs, *_floats(cotangents)]), lambda x: None),)

    function = jax.custom_vjp(lambda inputs: body(inputs))
    function.defvjp(lambda inputs: (body(inputs), inputs), backward)
    return function


_CUSTOM = {"custom_jvp_call": (_recorded_jvp, _with_jvp), "custom_vjp_call": (_recorded_vjp, _with_vjp)}


# The primitives whose transposed derivatives make zeros.
_MAKING_ZEROS = (
    *("slice", "dynamic_slice", "dynamic_update_slice", "pad", "split", "unstack", "gather", "scatter"),
    *("sort", "cumprod", "reduce_prod"),
)


def _applied(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    name = step.primitive.name.partition("-")[0]
    apply = functools.partial(_SPECIAL.get(name, _bound), step, setting)
    if name in _MAKING_ZEROS and all(setting.dtype(x.aval.dtype) == np.float64 for x in step.outvars):
        return transposed_early(apply, inputs)
    return apply(inputs)


def _bound(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    params = {name: setting.parameter(value) for name, value in step.params.items()}
    if "precision" in params:  # or a GPU would multiply with ten bits
        params["precision"] = (lax.Precision.HIGHEST,) * 2
    results = step.primitive.bind(*inputs, **params)
    return list(results) if step.primitive.multiple_results else [results]


def _size(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    return [np.asarray(setting.parameter(step.params["dim"]), step.outvars[0].aval.dtype)]


def _bitcast(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    source = step.invars[0].aval.dtype
    target = step.outvars[0].aval.dtype
    return [lax.bitcast_convert_type(inputs[0].astype(source), target).astype(setting.dtype(target))]


def _scatter(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    """Scatter through `lax`, because the recorded combining function fits only the recorded element type."""
    names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
    scatter = getattr(lax, step.primitive.name.replace("-", "_"))
    return [scatter(*inputs, **{name: step.params[name] for name in names})]


def _without_derivative(step: Any, setting: Setting, inputs: Sequence[Any]) -> Sequence[Any]:
    def refuse(*_: Any) -> Any:
        raise setting.refusal(step.primitive.name, "JAX defines none")

    return list(_with_jvp(functools.partial(_bound, step, setting), refuse)(inputs))


_SPECIAL = {
    "dim_as_value": _size,
    "bitcast_convert_type": _bitcast,
    "scatter": _scatter,
    "nextafter": _without_derivative,
}
