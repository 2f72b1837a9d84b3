"""A graph's parameters, and how a call's arguments are checked against them and give its sizes."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.graph.dims import Dim
from npujax.graph.ir import Graph, Value
from npujax.graph.ops import is_view, read_operands, role
from npujax.graph.ops.row import Role
from npujax.runtime.arrays import is_traced, scalar_argument, tensor_argument
from npujax.runtime.graphs.fused import FusedGraph
from npujax.runtime.host import as_numpy
from npujax.runtime.runnable import USES, Parameter, Use

# For each argument: a tensor's shape, the value of a scalar that sets a size, or None for any other scalar.
Signature = tuple[tuple[int, ...] | int | None, ...]


def parameters_of(fused: FusedGraph) -> list[Parameter]:
    shapes = fused.shapes

    def named(size: Dim) -> int | str:
        size = shapes.canonical(size)
        return size if isinstance(size, int) else str(size)

    parameters = []
    for arg, use in _uses(fused.graph).items():
        shape = tuple(map(named, shapes.shape(arg))) if arg.type.is_tensor else None
        size = str(named(shapes.size_arguments[arg])) if arg in shapes.size_arguments else None
        parameters.append(Parameter(arg.name.removeprefix("%"), arg.type.dtype, shape, use, size))
    return parameters


def _uses(graph: Graph) -> dict[Value, Use]:
    """Return how each argument is used, by itself or through reshapes and slices."""
    found: dict[Value, set[Use]] = {value: set() for value in graph.values()}
    for value in graph.results:
        found[value].add("read")
    for node in reversed(graph.nodes):
        read = read_operands(node)
        for number, value in enumerate(node.operands):
            if is_view(node) and number == 0:
                found[value] |= found[node.result]
            elif number in read:
                found[value].add("accumulated" if role(node) is Role.STORE and number == 1 else "read")
            elif number >= len(node.inputs):
                found[value].add("written")
    return {arg: min(found[arg], key=USES.index, default="read") for arg in graph.args}


def typed_arguments(fused: FusedGraph, arguments: Sequence[Any]) -> list[Any]:
    """Return the arguments as NumPy or JAX arrays of their declared types."""
    graph = fused.graph
    _check_count(graph, arguments)
    float64 = fused.options.mode == "float64"
    arrays = []
    for arg, given in zip(graph.args, arguments, strict=True):
        is_tensor = arg.type.is_tensor and not _is_number(arg, given)
        convert = tensor_argument if is_tensor else scalar_argument
        value = as_numpy(given, arg.name, graph.at)
        arrays.append(convert(value, arg.type.dtype, arg.name, graph.at, float64=float64))
    return arrays


def signature_of(fused: FusedGraph, described: Sequence[Any]) -> Signature:
    """Return the signature of arguments of which some may be shapes."""
    _check_count(fused.graph, described)
    return tuple(_part(fused, arg, given) for arg, given in zip(fused.graph.args, described, strict=True))


def sizes_of(fused: FusedGraph, signature: Signature) -> dict[Dim, int]:
    """Return the value of each dynamic size. A shape that contradicts its declared type is refused."""
    graph = fused.graph
    sizes: dict[Dim, int] = {}
    for arg, given in zip(graph.args, signature, strict=True):
        if isinstance(given, int):
            sizes[fused.shapes.size_arguments[arg]] = given
        elif given is not None:
            declared = zip(arg.type.shape, given, strict=False)
            if len(given) != arg.type.rank or any(size not in (None, extent) for size, extent in declared):
                raise error("shape", f"{arg} is {arg.type}, but got the shape {given}", graph.at)
            pairs = zip(fused.shapes.shape(arg), given, strict=True)
            sizes.update((size, extent) for size, extent in pairs if not isinstance(size, int))
    return sizes


def _check_count(graph: Graph, arguments: Sequence[Any]) -> None:
    if len(arguments) != len(graph.args):
        expected = ", ".join(f"{arg}: {arg.type}" for arg in graph.args)
        message = f"@{graph.name} takes {len(graph.args)} arguments, but got {len(arguments)}"
        raise error("usage", message, graph.at, help=f"it takes {expected}; destinations count too")


def _part(fused: FusedGraph, arg: Value, given: Any) -> tuple[int, ...] | int | None:
    at = fused.graph.at
    if arg.type.is_tensor:
        shape = () if _is_number(arg, given) else getattr(given, "shape", given)
        if not isinstance(shape, Sequence) or not all(map(_is_extent, shape)):
            raise error("usage", f"{arg} needs an array or a shape, not {given!r}", at)
        return tuple(map(int, shape))
    if arg not in fused.shapes.size_arguments:
        return None
    if is_traced(given):
        message = f"{arg} sets a size, so it cannot be traced"
        raise error("unsupported", message, at, help="close over it, or make it a static argument of jit")
    return int(np.asarray(scalar_argument(given, arg.type.dtype, arg.name, at)))


def _is_extent(size: object) -> bool:
    return isinstance(size, numbers.Integral) and int(size) >= 0


def _is_number(arg: Value, given: Any) -> bool:
    """Whether a Python number stands for a tensor of rank 0."""
    return arg.type.rank == 0 and type(given) in (bool, int, float)
