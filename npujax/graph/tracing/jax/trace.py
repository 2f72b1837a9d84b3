"""Traces a function with JAX, and translates the resulting jaxpr into a graph, equation by equation."""

import inspect
import linecache
import os
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from npujax.diagnostics import Location, error
from npujax.graph.ir import Graph, Module, Value
from npujax.graph.passes import without_dead_nodes
from npujax.graph.tracing.emitter import Array, Emitter, tensor_type
from npujax.graph.tracing.jax import calls, pytorch
from npujax.graph.tracing.jax.equation import Equation
from npujax.graph.tracing.jax.primitives import RULES
from npujax.graph.tracing.jax.recording import Recording
from npujax.graph.tracing.jax.replay import Replay
from npujax.graph.tracing.specs import Spec, as_spec, parameter_names
from npujax.ops.dtypes import F64
from npujax.options import Options

_LOOPS = ("while", "scan", "cond")


def trace_module(fn: Callable[..., Any], specs: Sequence[Any], options: Options | None = None) -> Module:
    """Trace `fn` into a HOST function. Each spec comes from `spec`, or has a `shape` and a `dtype`."""
    if not callable(fn):
        raise error("usage", f"only a function can be traced, not {type(fn).__name__}")
    given = [as_spec(one) for one in specs]
    at = _definition(fn)
    args = tuple(
        Value(f"%{name}", tensor_type(one.dtype, one.shape), one.axis_names)
        for name, one in zip(parameter_names(fn, len(given)), given, strict=True)
    )
    # The specs decide on 64-bit types. Under the caller's setting, one function could give two graphs.
    x64 = any(one.dtype.bits == 64 for one in given)
    # JAX has one switch for them all, so an int64 spec alone would make new floats float64.
    keeps_f64 = any(one.dtype == F64 for one in given)
    with jax.enable_x64(x64):
        recorded, returned = _recorded(fn, given, at)
    emit = Emitter(args, options or Options(), keeps_f64=keeps_f64)
    emit.at = at
    inputs = [Array.of(arg, var.aval.shape) for arg, var in zip(args, recorded.jaxpr.invars, strict=True)]
    results = tuple(map(emit.tensor, _translated(emit, recorded, inputs, is_users=True)))
    if not results:
        raise error("usage", "the traced function returns no array", at)
    name = re.sub(r"\W", "", getattr(fn, "__name__", ""), flags=re.ASCII) or "traced"
    graph = without_dead_nodes(Graph(name, args, tuple(emit.nodes), results, "HOST", at=at))
    minimums = tuple(dict.fromkeys(emit.minimums))
    replay = Replay(recorded, x64=x64)
    origin = Recording(args, _structure(returned, at), minimums, replay, keeps_f64, at)
    return Module(graph, {name: graph}, origin=origin)


def _structure(returned: Any, at: Location | None) -> Any:
    """Return the tree of a dict or named tuple of arrays; None for results that become a flat tuple."""
    parts = returned if hasattr(returned, "_fields") else ()
    if isinstance(returned, dict):
        parts = returned.values()
    if parts and all(isinstance(part, jax.ShapeDtypeStruct) for part in parts):
        return jax.tree.structure(returned)
    if any(isinstance(part, dict) for part in jax.tree.leaves(returned, lambda x: isinstance(x, dict))):
        hint = "return one dict of arrays, or tuples"
        raise error("unsupported", "a result that nests a dict cannot be traced into a graph", at, help=hint)
    return None


def _located(frames: Iterable[tuple[str, int | None]]) -> Location | None:
    """Return the first of these (file, line) pairs that lies in the user's code."""
    for file, line in frames:
        if file == __file__:  # what lies beyond is the caller of `trace`
            break
        is_library = file.startswith(calls.LIBRARIES + pytorch.source_folders())
        if line and not is_library and os.path.basename(file) != "contextlib.py":
            text = linecache.getline(file, line).rstrip()
            return Location(file, line, len(text) - len(text.lstrip()) + 1, text)
    return None


def _definition(fn: Callable[..., Any]) -> Location | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return _located([(code.co_filename, code.co_firstlineno)]) if code else None


def _recorded(fn: Callable[..., Any], specs: Sequence[Spec], at: Location | None) -> Any:
    """Return the jaxpr of `fn` and the shapes of its results, or say why JAX cannot trace it."""
    names = sorted({size for one in specs for size in one.shape if isinstance(size, str)})
    sizes: dict[int | str, Any] = dict(zip(names, jax.export.symbolic_shape(", ".join(names)), strict=True))
    abstract = [jax.ShapeDtypeStruct([sizes.get(n, n) for n in one.shape], one.dtype.numpy) for one in specs]
    try:
        return jax.make_jaxpr(fn, return_shape=True)(*abstract)
    except Exception as problem:
        frames = reversed(traceback.extract_tb(problem.__traceback__))
        where = _located((frame.filename, frame.lineno) for frame in frames) or at
        cause = f"{type(problem).__name__}: {problem}".splitlines()[0]
        if pytorch.is_cause(fn, problem, where.text if where else ""):
            hint = "write it with jax.numpy; the PyTorch function can stay as a reference to compare with"
            message = "this is a PyTorch function; trace takes one that uses jax.numpy"
            raise error("usage", message, where, help=hint) from problem
        raise error("usage", f"JAX cannot trace the function: {cause}", where) from problem


def _translated(emit: Emitter, recorded: Any, inputs: Sequence[Array], *, is_users: bool) -> list[Array]:
    """Emit the nodes for a jaxpr, and return its results."""
    jaxpr, constants = calls.opened(recorded)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update((var, _constant(emit, x, var)) for var, x in zip(jaxpr.constvars, constants, strict=True))

    def read(atom: Any) -> Array:
        return _constant(emit, atom.val, atom) if isinstance(atom, Literal) else known[atom]

    for step in jaxpr.eqns:
        # JAX caches its own functions' steps, with the place from which they were first called.
        if is_users and step.source_info.traceback:
            frames = step.source_info.traceback.frames
            emit.at = _located((frame.file_name, frame.line_num) for frame in frames) or emit.at
        known.update(zip(step.outvars, _step(emit, step, list(map(read, step.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(emit: Emitter, value: Any, atom: Any) -> Array:
    if isinstance(value, jax.core.Tracer):
        raise emit.refusal("an array of an enclosing JAX transform", "pass it as an argument")
    dtype = emit.element_type(atom.aval.dtype).numpy
    with np.errstate(over="ignore"):
        recorded = np.asarray(value).astype(atom.aval.dtype)
        elements = recorded.astype(dtype)
    if dtype != recorded.dtype and (np.isinf(elements) != np.isinf(recorded)).any():
        hint = "with a 64-bit spec JAX makes new floats float64; give them a dtype"
        raise emit.refusal("a float64 constant that is too large for float32", hint)
    return emit.elements(elements)


def _step(emit: Emitter, step: Any, inputs: list[Array]) -> Sequence[Array]:
    name = step.primitive.name
    if name in calls.CALLS:
        return _translated(emit, calls.called(step), inputs, is_users=calls.is_users(step))
    if name not in RULES:
        hint = "use a Python loop, or jnp.where" if name in _LOOPS else None
        raise emit.refusal(f"the JAX primitive {name}", hint)
    emit.check_count()
    shapes = [var.aval.shape for var in step.outvars]
    dtype = emit.element_type(step.outvars[0].aval.dtype)
    results = RULES[name](emit, Equation(name, inputs, step.params, shapes, dtype))
    return [results] if isinstance(results, Array) else results
