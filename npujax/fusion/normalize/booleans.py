"""Passes a kernel's i1 arguments and results as i8, as the compiler's pass `hfusion-legalize-bool` does.

The casts that this adds at the kernel's edges take buffers in UB, and so change its tiling.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.rewriting import RuleSet, rewritten
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Module, Node, Value
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import BOOL, I8

_FOLDS = RuleSet(*scalars.ROWS)


def legalize_bool(module: Module) -> Module:
    """Change each DEVICE function, and all that call one. Arguments and results keep their positions.

    A caller passes 0 or 1, and reads any nonzero result as true.
    """
    changed = {name for name, function in module.functions.items() if function.place == "DEVICE"}
    while True:
        callers = {
            name
            for name, function in module.functions.items()
            if any(_calls(node, changed) for node in function.nodes)
        }
        if callers <= changed:
            break
        changed |= callers
    return module.with_each(lambda graph: _with_bytes(graph, changed) if graph.name in changed else graph)


def _calls(node: Node, callees: Collection[str]) -> bool:
    return node.op == "func.call" and node.attrs["callee"] in callees


def _leaving(graph: Graph, callees: Collection[str]) -> set[Value]:
    """Return the i1 values that are returned or passed to a callee, directly or through reshapes."""
    leaving = set(graph.results)
    for node in reversed(graph.nodes):
        if _calls(node, callees) or (role(node) is Role.RESHAPE and node.result in leaving):
            leaving.update(node.inputs)
    return {value for value in leaving if value.type.dtype == BOOL}


class _Boundary(Builder):
    """Adds the casts between i1 and i8. Reshapes at a function's edge stay outside them, and work on i8."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes_of: dict[Value, Value] = {}
        self.arrived: set[Value] = set()  # the i1 values that came in as i8

    def as_bytes(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        """Return the values with each i1 replaced by its i8 counterpart."""
        for mask in values:
            if mask.type.dtype == BOOL and mask not in self.bytes_of:
                self.bytes_of[mask] = Value(mask.name, replace(mask.type, dtype=I8))
        return tuple(self.bytes_of.get(value, value) for value in values)

    def add_on_bytes(self, node: Node) -> None:
        self.nodes.append(
            node.replace(inputs=self.as_bytes(node.inputs), results=self.as_bytes(node.results))
        )

    def receive(self, values: tuple[Value, ...]) -> None:
        """Add the casts that make these i1 values from their i8 counterparts."""
        for mask in reversed(values):
            if mask in self.bytes_of:
                self.arrived.add(mask)
                self.cast(self.bytes_of[mask], mask)

    def cast(self, source: Value, result: Value) -> None:
        self.stem = result.name
        if source.type.is_tensor:
            self.into("hfusion.cast", [source], self.empty_like(source, result.type.dtype))
        else:
            self.add("arith.trunci" if result.type.dtype == BOOL else "arith.extsi", [source], [result.type])
        self.nodes[-1] = self.nodes[-1].replace(results=(result,))


def _with_bytes(graph: Graph, callees: Collection[str]) -> Graph:
    """Return the function with i8 for each i1 that it takes, returns, or exchanges with `callees`."""
    leaving = _leaving(graph, callees)
    calls = [node for node in graph.nodes if _calls(node, callees)]
    arriving = (*graph.args, *(value for call in calls for value in call.results))
    if not leaving and all(value.type.dtype != BOOL for value in arriving):
        return graph
    boundary = _Boundary()
    boundary.at = graph.at
    args = boundary.as_bytes(graph.args)
    boundary.receive(graph.args)
    for node in graph.nodes:
        boundary.at = node.at
        is_reshape = role(node) is Role.RESHAPE
        reads_bytes = bool(node.inputs) and node.inputs[0] in boundary.arrived
        if _calls(node, callees) or (is_reshape and reads_bytes):
            boundary.add_on_bytes(node)
            boundary.receive(node.results)
            continue
        if node.op == "hfusion.cast" and reads_bytes:
            attrs = {**node.attrs, "round_mode": "rint", "enable_overflow": True, "cast": "cast_signed"}
            node = node.replace(inputs=boundary.as_bytes(node.inputs), attrs=attrs)
        elif node.op == "tensor.dim" and reads_bytes:
            node = node.replace(inputs=boundary.as_bytes(node.inputs))
        boundary.nodes.append(node)
        for mask in node.results:
            if mask in leaving and is_reshape:
                boundary.add_on_bytes(node)
            elif mask in leaving:
                boundary.cast(mask, *boundary.as_bytes((mask,)))
    results = boundary.as_bytes(graph.results)
    return rewritten(graph.replace(args=args, nodes=tuple(boundary.nodes), results=results), _FOLDS)
