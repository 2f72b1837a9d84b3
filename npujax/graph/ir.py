"""The graph IR: types, values, nodes, functions and modules, in SSA form as in MLIR.

All of it is frozen, so a pass returns a new graph. Values and nodes are compared by identity.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from npujax.diagnostics import Diagnostic, Location
from npujax.ops.dtypes import I64, DType


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: tuple[int | None, ...] = ()  # None is a dynamic size
    is_tensor: bool = True
    is_index: bool = False  # MLIR's `index`, computed as i64

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def element(self) -> Type:
        return Type(self.dtype, is_tensor=False, is_index=self.is_index)

    def __str__(self) -> str:
        element = "index" if self.is_index else self.dtype.name.replace("u", "ui")
        sizes = "".join("?x" if size is None else f"{size}x" for size in self.shape)
        return f"tensor<{sizes}{element}>" if self.is_tensor else element


INDEX = Type(I64, is_tensor=False, is_index=True)


@dataclass(frozen=True, eq=False)
class Value:
    name: str  # with its %; for people only, since passes tell values apart by identity
    type: Type
    axis_names: tuple[str, ...] = ()  # of a traced argument; axes of one name are equally long, "" is no name

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # the MLIR name, a key of graph.ops.OPS
    inputs: tuple[Value, ...]
    outs: tuple[Value, ...]  # destinations: they give results their shapes, and a few ops read them
    results: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # hashable values, defaults filled in
    at: Location | None = None
    body: Graph | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs + self.outs

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def substituted(self, replacements: Mapping[Value, Value]) -> Node:
        """Return this node reading other values; itself, if it reads none of them."""
        if not any(value in replacements for value in self.operands):
            return self
        inputs, outs = (tuple(replacements.get(v, v) for v in part) for part in (self.inputs, self.outs))
        return self.replace(inputs=inputs, outs=outs)

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.results))} = {self.op}({', '.join(map(repr, self.operands))})"


@dataclass(frozen=True, eq=False)
class Graph:
    """A function, or the body of an op. Each node comes after the nodes that it reads."""

    name: str
    args: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    place: str | None = None  # HOST or DEVICE
    kind: str | None = None  # the fusion kind
    at: Location | None = None

    def replace(self, **changes: Any) -> Graph:
        return dataclasses.replace(self, **changes)

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """Each value's users in program order, each once."""
        users: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                users[value].append(node)
        return users

    def values(self) -> Iterator[Value]:
        yield from self.args
        for node in self.nodes:
            yield from node.results


class Origin(Protocol):
    """What a traced module keeps of the Python function that it came from."""

    def check(self, shapes: Sequence[Any]) -> None:
        """Refuse arguments of sizes for which the trace does not hold."""

    def packed(self, results: Sequence[Any]) -> Any:
        """Return the results as the function's dict or named tuple; None if it returned neither."""

    def differentiable(self, arrays: Sequence[Any], *, float64: bool) -> tuple[Any, ...]:
        """Compute the results in JAX, with the function's own derivative rules."""


@dataclass(frozen=True)
class Module:
    """An entry function and the functions that it calls."""

    entry: Graph
    functions: Mapping[str, Graph]
    target: str | None = None  # what the file's `hacc.target` says
    warnings: tuple[Diagnostic, ...] = ()
    text: str | None = None  # as the user wrote it, for a golden's manifest
    origin: Origin | None = None

    def with_each(self, change: Callable[[Graph], Graph]) -> Module:
        functions = {name: change(graph) for name, graph in self.functions.items()}
        return dataclasses.replace(self, entry=functions[self.entry.name], functions=functions)
