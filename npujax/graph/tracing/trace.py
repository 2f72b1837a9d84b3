"""Runs a function on abstract arrays, and turns the steps that JAX records into nodes."""

import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from npujax.diagnostics import Location, error
from npujax.graph.ir import Graph, Module, Value
from npujax.graph.passes import without_dead_nodes
from npujax.graph.tracing import axes, calls, elementwise, gathers, layout
from npujax.graph.tracing.emitter import Array, Emitter, tensor_type
from npujax.graph.tracing.equation import Equation
from npujax.graph.tracing.recording import Recording
from npujax.graph.tracing.replay import Replay
from npujax.graph.tracing.specs import Spec, spec
from npujax.ops.dtypes import F64
from npujax.options import Options

_RULES = {**elementwise.RULES, **layout.RULES, **gathers.RULES, **axes.RULES}
_LOOPS = ("while", "scan", "cond")


def trace_module(fn: Callable[..., Any], specs: Sequence[Any], options: Options | None = None) -> Module:
    """Trace `fn` into a HOST function. Each spec comes from `spec`, or has a `shape` and a `dtype`."""
    if not callable(fn):
        raise error("usage", f"only a function can be traced, not {type(fn).__name__}")
    given, at = [_as_spec(one) for one in specs], _definition(fn)
    args = tuple(
        Value(f"%{name}", tensor_type(one.dtype, one.shape), _axis_names(one))
        for name, one in zip(_parameter_names(fn, len(given)), given, strict=True)
    )
    # Not the caller's setting, under which one function would give two graphs.
    x64, keeps_f64 = any(one.dtype.bits == 64 for one in given), any(one.dtype == F64 for one in given)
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
    minimums, replay = tuple(dict.fromkeys(emit.minimums)), Replay(recorded, x64=x64)
    origin = Recording(args, _structure(returned, at), minimums, replay, keeps_f64, at)
    return Module(graph, {name: graph}, origin=origin)


def _structure(returned: Any, at: Location | None) -> Any:
    """Other results become one flat tuple, in which those of a dict would lose their names."""
    parts = (
        returned.values() if isinstance(returned, dict) else returned if hasattr(returned, "_fields") else ()
    )
    if parts and all(isinstance(part, jax.ShapeDtypeStruct) for part in parts):
        return jax.tree.structure(returned)
    if any(isinstance(part, dict) for part in jax.tree.leaves(returned, lambda x: isinstance(x, dict))):
        hint = "return one dict of arrays, or tuples"
        raise error("unsupported", "a result that nests a dict cannot be traced into a graph", at, help=hint)
    return None


def _as_spec(given: Any) -> Spec:
    if isinstance(given, Spec):
        return given
    if hasattr(given, "shape") and hasattr(given, "dtype"):
        return spec(*given.shape, dtype=given.dtype)
    raise error(
        "usage", f"{given!r} does not describe an argument", help='write spec("N", 4096, dtype="float16")'
    )


def _axis_names(given: Spec) -> tuple[str, ...]:
    names = tuple(size if isinstance(size, str) else "" for size in given.shape)
    return names if any(names) else ()


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else [f"arg{number}" for number in range(count)]


def _located(frames: Iterable[tuple[str, int | None]]) -> Location | None:
    """The first of these places that lies in the user's code."""
    for file, line in frames:
        if file == __file__:  # what lies beyond is the caller of `trace`
            break
        is_library = file.startswith(calls.LIBRARIES + _torch_folder())
        if line and not is_library and os.path.basename(file) != "contextlib.py":
            text = linecache.getline(file, line).rstrip()
            return Location(file, line, len(text) - len(text.lstrip()) + 1, text)
    return None


def _definition(fn: Callable[..., Any]) -> Location | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return _located([(code.co_filename, code.co_firstlineno)]) if code else None


def _recorded(fn: Callable[..., Any], specs: Sequence[Spec], at: Location | None) -> Any:
    names = sorted({size for one in specs for size in one.shape if isinstance(size, str)})
    sizes: dict[int | str, Any] = dict(zip(names, jax.export.symbolic_shape(", ".join(names)), strict=True))
    abstract = [jax.ShapeDtypeStruct([sizes.get(n, n) for n in one.shape], one.dtype.numpy) for one in specs]
    try:
        return jax.make_jaxpr(fn, return_shape=True)(*abstract)
    except Exception as problem:
        frames = reversed(traceback.extract_tb(problem.__traceback__))
        where = _located((frame.filename, frame.lineno) for frame in frames) or at
        if _is_for_torch(fn, problem):
            hint = "write it with jax.numpy; the PyTorch function can stay as a reference to compare with"
            message = "this is a PyTorch function; trace takes one that uses jax.numpy"
            raise error("usage", message, where, help=hint) from problem
        cause = f"{type(problem).__name__}: {problem}".splitlines()[0]
        raise error("usage", f"JAX cannot trace the function: {cause}", where) from problem


def _is_for_torch(fn: Callable[..., Any], problem: Exception) -> bool:
    """Whether tracing failed inside PyTorch, or on a method or an argument that only its tensors have."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if isinstance(fn, torch.nn.Module) or str(getattr(fn, "__module__", "")).partition(".")[0] == "torch":
        return True
    if any(
        frame.filename.startswith(_torch_folder()) for frame in traceback.extract_tb(problem.__traceback__)
    ):
        return True
    lacking = re.search(r"Tracer'? (?:object )?has no attribute '?(\w+)", str(problem))
    if lacking:
        return hasattr(torch.Tensor, lacking[1])
    words = r"must be Tensor|expected Tensor|invalid combination of arguments|argument '(?:dim|keepdim)'"
    return isinstance(problem, TypeError) and bool(re.search(words, str(problem)))


def _torch_folder() -> tuple[str, ...]:
    """Return the folder of PyTorch's source, if it is loaded, in the form that `startswith` takes."""
    return tuple(path + os.sep for path in getattr(sys.modules.get("torch"), "__path__", ()))


def _translated(emit: Emitter, recorded: Any, inputs: Sequence[Array], *, is_users: bool) -> list[Array]:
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
    if name not in _RULES:
        hint = "use a Python loop, or jnp.where" if name in _LOOPS else None
        raise emit.refusal(f"the JAX primitive {name}", hint)
    emit.check_count()
    shapes, dtype = [var.aval.shape for var in step.outvars], emit.element_type(step.outvars[0].aval.dtype)
    results = _RULES[name](emit, Equation(name, inputs, step.params, shapes, dtype))
    return [results] if isinstance(results, Array) else results
