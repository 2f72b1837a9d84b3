"""Builds verified graphs from parsed MLIR.

It chooses the entry function, resolves names, checks types, and follows calls. Only the functions that the
entry reaches are read, so a file may also hold functions with ops that npujax does not know.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Diagnostic, Location, did_you_mean, error
from npujax.graph.bodies import closed
from npujax.graph.calls import inline_calls
from npujax.graph.ir import Graph, Module, Node, Type, Value
from npujax.graph.mlir import forms
from npujax.graph.mlir.cursor import LEVEL, Context, Cursor, Tagged, Use
from npujax.graph.mlir.forms import Draft
from npujax.graph.mlir.limits import check_text
from npujax.graph.mlir.split_input import chosen_piece
from npujax.graph.mlir.syntax import Clause, Operation, parse_document
from npujax.graph.ops import OPS, verify
from npujax.graph.ops.attributes import read_attributes
from npujax.options import Options, check_file_size, past_limit, too_deep

Scope = MutableMapping[str, Value]

_LOWER_DIALECTS = ("hivm", "memref", "bufferization", "llvm", "vector", "gpu")
# Advice for real MLIR ops that npujax lacks, where "did you mean" would mislead.
_INSTEAD = {
    "scf.if": "compute both sides, and choose with arith.select or hfusion.select",
    **dict.fromkeys(
        ("scf.while", "scf.forall", "scf.parallel", "affine.for"), "the one loop that npujax reads is scf.for"
    ),
}
_TERMINATORS = ("func.return", "linalg.yield", "scf.yield", "tensor.yield")


@dataclass(frozen=True)
class _UnreadFunction:
    """A function whose body is still unread."""

    operation: Operation
    attrs: Mapping[str, Cursor]
    region: Clause
    parameters: Clause | None  # None in the generic form, where the block's label has them
    results: Cursor | None


def read_module(text: str, file: str, entry: str | None = None, options: Options | None = None) -> Module:
    """Read the entry function and what it calls. Other functions only have to parse."""
    options = options or Options()
    check_file_size(len(text), file, options)
    text, entry = chosen_piece(text, file, entry)
    check_text(text, file, options)
    document = parse_document(text, file, options.max_nesting)
    reader = _Reader(document.aliases, options)
    reader.collect(document.operations)
    graph = reader.function(reader.choose_entry(entry, file), None)
    return Module(graph, reader.graphs, reader.target, tuple(reader.warnings))


def _nested_operations(clauses: Iterable[Any]) -> Iterator[Operation]:
    pending = list(clauses)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, Operation):
            yield item
        pending += reversed(item.clauses if isinstance(item, Operation) else item.items)


class _Reader:
    def __init__(self, aliases: Mapping[str, Sequence[Clause]], options: Options) -> None:
        self._context = Context(aliases, options)
        self._options = options
        self._depth = 0  # of the regions and calls around what is being read
        self._inlined_sizes: dict[str, tuple[int, int]] = {}  # of each function that has been read
        self._functions: dict[str, _UnreadFunction] = {}
        self._reading: set[str] = set()
        self.graphs: dict[str, Graph] = {}
        self.target: str | None = None
        self.warnings: list[Diagnostic] = []

    def _cursor(self, operation: Operation) -> Cursor:
        return Cursor(operation.clauses, operation.at, self._context)

    def collect(self, operations: Iterable[Any]) -> None:
        for operation in operations:
            if not isinstance(operation, Operation):
                continue
            if operation.name == "builtin.module":
                self._collect_module(operation)
            elif operation.name == "func.func":
                self._collect_function(operation)
            elif operation.name in OPS or operation.name in _TERMINATORS:
                raise error("syntax", f"{operation.name} stands outside any function", operation.at)

    def _collect_module(self, operation: Operation) -> None:
        cursor = self._cursor(operation)
        if operation.is_generic:
            draft = cursor.whole(forms.generic)
        else:
            cursor.accept("SYMBOL")
            draft = Draft(attrs=cursor.dictionary() if cursor.accept("attributes") else {})
            draft.region = cursor.accept("dictionary") or cursor.expect("region", "the module's body")
            cursor.finish()
        self.target = _tag_text(draft.attrs, "hacc.target") or self.target
        self.collect(draft.region.items if draft.region else ())

    def _collect_function(self, operation: Operation) -> None:
        cursor = self._cursor(operation)
        parameters = None
        results = None
        if operation.is_generic:
            draft = cursor.whole(forms.generic)
            if "sym_name" not in draft.attrs:
                raise error("syntax", "the function has no sym_name", operation.at)
            name = str(draft.attrs["sym_name"].attribute())
            attrs = draft.attrs
            region = draft.region
        else:
            cursor.accept("private", "public", "nested")
            name = cursor.expect("SYMBOL", "a name such as @f").text[1:].strip('"')
            parameters = cursor.expect("parens", "'('")
            results = cursor.take_until("attributes", "region", "dictionary")
            attrs = cursor.dictionary() if cursor.accept("attributes") else {}
            region = cursor.accept("region")
            cursor.finish()
        if name in self._functions:
            first = self._functions[name].operation.at.line
            hint = "rename one, or divide the file into pieces with `// -----` lines"
            raise error("syntax", f"@{name} is already defined at line {first}", operation.at, help=hint)
        if region is not None:
            self._functions[name] = _UnreadFunction(operation, attrs, region, parameters, results)

    def choose_entry(self, entry: str | None, file: str) -> str:
        """Return `entry` if given. Otherwise choose among uncalled functions, by `hacc.entry`."""
        names = ", ".join(self._functions)
        if not self._functions:
            raise error("syntax", "there is no function with a body here", file=file, line=1)
        if entry is not None:
            if entry.removeprefix("@") not in self._functions:
                raise error(
                    "usage", f"there is no function {entry!r}", file=file, help=f"the functions are {names}"
                )
            return entry.removeprefix("@")
        regions = [function.region for function in self._functions.values()]
        calls = [op for op in _nested_operations(regions) if op.name == "func.call"]
        called = {self._callee(self._draft(op), op) for op in calls if not _mentions_memref(op)}
        uncalled = [name for name in self._functions if name not in called] or list(self._functions)
        marked = [name for name in uncalled if "hacc.entry" in self._functions[name].attrs]
        if len(uncalled) == 1 or len(marked) == 1:
            return (marked or uncalled)[0]
        hint = f"choose one with --entry NAME or entry=: {', '.join(uncalled)}"
        raise error("usage", f"there are {len(uncalled)} entry functions", file=file, help=hint)

    def _callee(self, draft: Draft, operation: Operation) -> str:
        return read_attributes(OPS["func.call"].attrs, draft.attrs, operation.name, operation.at, [])[
            "callee"
        ]

    def function(self, name: str, called_at: Location | None) -> Graph:
        if name in self.graphs:
            return self.graphs[name]
        if name not in self._functions:
            raise error("unsupported", f"a call to @{name}, which has no body in this file", called_at)
        if name in self._reading:
            raise error("unsupported", f"a recursive call to @{name}", called_at)
        self._reading.add(name)
        function = self._functions[name]
        self._refuse_unknown_ops(function.region)
        parameters = None
        if function.parameters:
            header = Cursor([function.parameters], function.operation.at, self._context)
            parameters = header.group("parens", forms.parameter)
        graph = self._block(name, function.region, parameters, {})
        if function.results is not None:
            declared = function.results.whole(_result_types)
            _same_types(f"@{name} returns", graph.results, declared, function.region.items[-1].at)
        self._inlined_sizes[name] = self._inlined_size(graph)
        self.graphs[name] = graph.replace(
            place=_tag_text(function.attrs, "hacc.function_kind"),
            kind=_tag_text(function.attrs, "hfusion.fusion_kind"),
            at=function.operation.at,
        )
        return self.graphs[name]

    def _inlined_size(self, graph: Graph) -> tuple[int, int]:
        """Return the op count and the depth after inlining calls, and refuse either past its limit."""
        count = depth = 0
        for node in graph.nodes:
            is_call = node.op == "func.call"
            inner = self._inlined_size(node.body) if node.body else (0, 0)
            ops, below = self._inlined_sizes[node.attrs["callee"]] if is_call else inner
            count = count + 1 + ops
            depth = max(depth, below)
            if count > self._options.max_ops:
                what = f"with its calls inlined, {graph.name} has more ops"
                raise past_limit("max_ops", self._options, what, node.at)
            if depth >= self._options.max_nesting:
                raise too_deep("calls and regions", self._options, node.at)
        return count, depth + 1

    def _refuse_unknown_ops(self, region: Clause) -> None:
        """Refuse unknown ops before reading types, because an unknown op makes the clearer message."""
        operations = list(_nested_operations([region]))
        for operation in operations:
            if operation.name.partition(".")[0] in _LOWER_DIALECTS or _mentions_memref(operation):
                raise error(
                    "unsupported", f"{operation.name} is below the tensor level", operation.at, help=LEVEL
                )
        for operation in operations:
            known = operation.name in OPS or operation.name in (*forms.OLD_NAMES, *_TERMINATORS)
            # The vendor's mathExt ops turn up only where the generic form spells out a named op.
            if not known and not operation.name.startswith("mathExt."):
                hint = _INSTEAD.get(operation.name) or did_you_mean(operation.name, OPS)
                raise error("unsupported", f"the op {operation.name}", operation.at, help=hint)

    def _block(self, name: str, region: Clause, parameters: forms.Parameters | None, outer: Scope) -> Graph:
        if self._depth >= self._options.max_nesting:
            raise too_deep("calls and regions", self._options, region.at)
        self._depth += 1
        items = list(region.items)
        if isinstance(items[0], Clause):
            label = items.pop(0)
            cursor = Cursor(label.items, label.at, self._context)
            parameters = cursor.group("parens", forms.parameter) if cursor.sees("parens") else parameters
        scope = ChainMap({}, outer)
        args = tuple(
            _define(scope, use.name, declared, use.at, names) for use, declared, names in parameters or ()
        )
        nodes: list[Node] = []
        for item in items:
            if not isinstance(item, Operation):
                raise error("unsupported", "a region of several blocks", item.at)
            if item.name in _TERMINATORS and item is items[-1]:
                self._depth -= 1
                return Graph(
                    name, args, tuple(nodes), _operands(self._draft(item), item, scope), at=region.at
                )
            nodes.append(self._node(item, scope))
        raise error("syntax", "this block does not end with a return or a yield", region.at)

    def _draft(self, operation: Operation) -> Draft:
        op = OPS.get(forms.OLD_NAMES.get(operation.name, operation.name))
        form = op.form if op else forms.no_result
        return self._cursor(operation).whole(forms.generic if operation.is_generic else form)

    def _node(self, operation: Operation, scope: Scope) -> Node:
        """Read one op into a verified node, and define its results in `scope`."""
        op = OPS.get(forms.OLD_NAMES.get(operation.name, operation.name))
        at = operation.at
        if op is None:
            raise error("syntax", f"{operation.name} cannot stand here", at)
        draft = self._draft(operation)
        operands = _operands(draft, operation, scope)
        names = operation.results or tuple(
            f"%unused{at.line}_{at.column}#{i}" for i in range(len(draft.result_types))
        )
        if len(names) != len(draft.result_types):
            raise error(
                "syntax", f"{op.name} has {len(draft.result_types)} results, but names {len(names)}", at
            )
        body = None
        captured: tuple[Value, ...] = ()
        if draft.region and op.has_body:  # in the generic form, a named op also spells out what it means
            body, captured = closed(self._block(op.name, draft.region, draft.parameters, scope))
            if any(inner.op in ("func.call", "annotation.mark") for inner in body.nodes):
                self._inlined_size(body)
                body = inline_calls(Module(body, self.graphs))[0]
        results = tuple(_define(scope, *named, at) for named in zip(names, draft.result_types, strict=True))
        input_count = max(len(operands) - len(results), 0) if op.has_outs else len(operands)
        attrs = read_attributes(op.attrs, draft.attrs, op.name, at, self.warnings)
        attrs |= {"captures": len(captured)} if captured else {}
        node = Node(
            op.name, operands[:input_count] + captured, operands[input_count:], results, attrs, at, body
        )
        node = op.complete(node, draft) if op.complete else node
        verify(node)
        if op.name == "func.call":
            callee = self.function(node.attrs["callee"], at)
            _same_types(f"the call of @{callee.name} passes", operands, [v.type for v in callee.args], at)
            _same_types(f"the call of @{callee.name} gives", results, [v.type for v in callee.results], at)
        return node


def _mentions_memref(operation: Operation) -> bool:
    groups = [clause.items for clause in operation.clauses if clause.kind == "parens"]
    return any(clause.text == "memref" for clauses in (operation.clauses, *groups) for clause in clauses)


def _tag_text(attrs: Mapping[str, Cursor], name: str) -> str | None:
    value = attrs[name].attribute() if name in attrs else None
    return value.text if isinstance(value, Tagged) else None


def _result_types(cursor: Cursor) -> list[Type]:
    if not cursor.accept("ARROW"):
        return []
    if cursor.sees("parens"):
        return cursor.group("parens", lambda inner: (inner.type(), inner.dictionary())[0])
    return [cursor.type()]


def _define(scope: Scope, name: str, declared: Type, at: Location, axis_names: tuple[str, ...] = ()) -> Value:
    if _key(name) in scope:
        raise error("syntax", f"{name} is defined twice", at)
    scope[_key(name)] = Value(name, declared, axis_names)
    return scope[_key(name)]


def _key(name: str) -> str:
    return name.removesuffix("#0")  # `%r` and `%r#0` are one value


def _resolve(use: Use, claimed: Type | None, scope: Scope) -> Value:
    if _key(use.name) not in scope:
        raise error("syntax", f"{use.name} is not defined", use.at, help=did_you_mean(use.name, scope))
    value = scope[_key(use.name)]
    if claimed not in (None, value.type):
        raise _mismatch(
            f"{use.name} is {value.type}, but is used here as {claimed}", value.type, claimed, use.at
        )
    return value


def _operands(draft: Draft, operation: Operation, scope: Scope) -> tuple[Value, ...]:
    if len(draft.operands) != len(draft.operand_types):
        counts = f"{len(draft.operands)} operands, but types for {len(draft.operand_types)}"
        raise error("syntax", f"{operation.name} has {counts}", operation.at)
    return tuple(_resolve(*pair, scope) for pair in zip(draft.operands, draft.operand_types, strict=True))


def _same_types(what: str, values: Sequence[Value], declared: Sequence[Type], at: Location) -> None:
    found = [value.type for value in values]
    if found != list(declared):
        message = f"{what} ({', '.join(map(str, found))}), but ({', '.join(map(str, declared))}) is declared"
        ours, theirs = next(((a, b) for a, b in zip(found, declared, strict=False) if a != b), (None, None))
        raise _mismatch(message, ours, theirs, at)


def _mismatch(message: str, a: Type | None, b: Type | None, at: Location) -> Exception:
    return error("shape" if a and b and a.element == b.element else "type", message, at)
