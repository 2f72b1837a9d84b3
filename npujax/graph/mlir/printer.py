"""Prints a module as MLIR text that the vendor's compiler accepts and `read_module` reads back.

This file prints functions and blocks, and names the values. `op_printer` prints each op.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from npujax.diagnostics import Diagnostic, warning
from npujax.graph.bodies import nodes_within, split_captures
from npujax.graph.builder import Builder
from npujax.graph.ir import INDEX, Graph, Module, Node, Value
from npujax.graph.mlir.forms import AXIS_NAMES
from npujax.graph.mlir.op_printer import NamedNode, op_text, symbol, types_of
from npujax.graph.ops.products import CONVOLUTIONS, per_axis

_INDENT = "  "
_YIELDS = {"scf.for": "scf.yield", "tensor.pad": "tensor.yield"}
# The ops that the compiler takes on `ui` types, by the start of their names.
_TAKING_UNSIGNED = (
    *("tensor.", "func.", "scf.", "annotation.", "arith.select"),
    *(f"linalg.{name}" for name in ("broadcast", "transpose", "fill", "copy", "select", "generic", "reduce")),
    *(f"hfusion.{name}" for name in ("select", "sort", "flip", "gather", "interleave", "deinterleave")),
)


def to_mlir(module: Module) -> str:
    """Print the entry and the functions that it calls. Values are renamed only where MLIR needs it."""
    target = f' attributes {{hacc.target = #hacc.target<"{module.target}">}}' if module.target else ""
    functions = [_function(graph, graph is module.entry) for graph in _called(module)]
    return "\n".join([f"module{target} {{", *_indented("\n\n".join(functions).split("\n")), "}", ""])


def rejections(module: Module) -> list[Diagnostic]:
    """Return a warning for each line with an op that npujax runs but the compiler rejects."""
    causes = {}
    for graph in _called(module):
        for node in nodes_within(graph):
            cause = _rejected(node)
            if cause:
                causes[node.at] = f"the vendor's compiler rejects {cause}"
    return [warning("compiler-rejects", message, at) for at, message in causes.items()]


def _rejected(node: Node) -> str | None:
    if node.op in CONVOLUTIONS and {*per_axis(node, "stride"), *per_axis(node, "dilation")} != {1}:
        return f"{node.op} with a stride or a dilation"
    unsigned = [value.type for value in (*node.operands, *node.results) if value.type.dtype.kind == "uint"]
    if node.op == "arith.constant" and node.result.type.is_tensor:
        return None
    if unsigned and (node.attrs.get("combiners") or not node.op.startswith(_TAKING_UNSIGNED)):
        return f"{node.op} on {unsigned[0].element}: it only moves unsigned elements"
    return None


def _called(module: Module) -> list[Graph]:
    """Return the functions that the entry reaches, with the entry last."""
    found = [module.entry]
    for graph in found:
        callees = dict.fromkeys(node.attrs["callee"] for node in graph.nodes if node.op == "func.call")
        found += [module.functions[name] for name in callees if module.functions[name] not in found]
    return [*found[1:], module.entry]


def _indented(lines: Iterable[str]) -> list[str]:
    return [_INDENT + line if line else line for line in lines]


def _function(graph: Graph, is_entry: bool) -> str:
    printer = _Printer()
    attrs = ["hacc.entry"] if is_entry else []
    if graph.place:
        attrs.append(f"hacc.function_kind = #hacc.function_kind<{graph.place}>")
    if graph.kind:
        attrs.append(f"hfusion.fusion_kind = #hfusion.fusion_kind<{graph.kind}>")
    header = f"func.func {symbol(graph.name)}({printer.parameters(graph.args)})"
    if graph.results:
        results = types_of(graph.results)
        header += f" -> {results}" if len(graph.results) == 1 else f" -> ({results})"
    if attrs:
        header += f" attributes {{{', '.join(attrs)}}}"
    return "\n".join([f"{header} {{", *printer.block(graph, "return"), "}"])


def _axis_names(arg: Value) -> str:
    return f" {{{AXIS_NAMES} = {json.dumps(arg.axis_names)}}}" if arg.axis_names else ""


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def _define(self, value: Value) -> str:
        """Give a value a name that is legal in MLIR and not yet taken."""
        name = stem = re.sub(r"[^\w$.-]", "_", value.name.removeprefix("%"), flags=re.ASCII)
        while name in self._taken or not re.fullmatch(r"\d+|\D.*", name):
            self._repeats[stem] += 1
            name = stem if stem[:1] not in "0123456789" else f"v{stem}"
            if name in self._taken:
                name += f"_{self._repeats[stem]}"
        self._taken.add(name)
        self._names[value] = f"%{name}"
        return self._names[value]

    def _name(self, value: Value) -> str:
        return self._names.get(value, value.name)  # a broken graph is still worth seeing

    def parameters(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self._define(value)}: {value.type}{_axis_names(value)}" for value in values)

    def block(self, graph: Graph, terminator: str) -> list[str]:
        lines = [line for node in graph.nodes for part in _spelled_out(node) for line in self._node(part)]
        if graph.results:
            terminator += f" {', '.join(map(self._name, graph.results))} : {types_of(graph.results)}"
        return _indented([*lines, terminator])

    def _node(self, node: Node) -> list[str]:
        results = [*map(self._define, node.results)]
        operands = [*map(self._name, node.operands)]
        parameters: list[tuple[str, Value]] = []
        lines: list[str] = []
        if node.body:
            own, captured = split_captures(node, node.body.args)
            parameters = [(self._define(value), value) for value in own]
            self._names.update(
                zip(captured, map(self._name, split_captures(node, node.inputs)[1]), strict=True)
            )
            lines = self.block(node.body, _YIELDS.get(node.op, "linalg.yield"))
        text = op_text(NamedNode(node, operands, parameters, lines))
        return (f"{', '.join(results)} = {text}" if results else text).split("\n")


def _spelled_out(node: Node) -> Sequence[Node]:
    """Restore what MLIR needs but the graph omits: the regions of pads and reduces, and `output_shape`."""
    if node.op == "tensor.pad" and node.body is None:
        place = (Value(f"%i{axis}", INDEX) for axis in range(node.result.type.rank))
        border = Value("%border", node.inputs[-1].type)
        body = Graph(node.op, (*place, border), (), (border,))
        return [node.replace(body=body, attrs={**node.attrs, "captures": 1})]
    if node.op == "linalg.reduce" and node.body is None and len(node.results) > 1:
        return [node.replace(body=_combining_body(node))]
    if node.op == "tensor.expand_shape" and node.attrs["static_output_shape"] is None:
        return _with_output_shape(node)
    return [node]


def _combining_body(node: Node) -> Graph:
    elements, inits = ([Value(name, v.type.element) for v in node.results] for name in ("%in", "%init"))
    build = Builder(node.at, "%next")
    results = [
        build.add(name, pair, [pair[0].type])
        for name, *pair in zip(node.attrs["combiners"], elements, inits, strict=True)
    ]
    return Graph(node.op, (*elements, *inits), tuple(build.nodes), tuple(itertools.chain(*results)))


def _with_output_shape(node: Node) -> list[Node]:
    build = Builder(node.at, "%size")
    shape = node.result.type.shape
    sizes: list[Value] = []
    for axis, group in enumerate(node.attrs["reassociation"]):
        if any(shape[part] is None for part in group):
            rest = build.constant(math.prod(shape[part] or 1 for part in group), INDEX)
            sizes += build.add("arith.divui", [build.dim(node.inputs[0], axis), rest], [INDEX])
    attrs = {**node.attrs, "static_output_shape": shape}
    return [*build.nodes, node.replace(inputs=(node.inputs[0], *sizes), attrs=attrs)]
