"""Prints one op in its custom MLIR syntax. It has the inverse of each parser in `forms` and `templates`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from npujax.graph.bodies import split_captures
from npujax.graph.ir import INDEX, Node, Value
from npujax.graph.mlir import forms
from npujax.graph.mlir.constants import constant_text
from npujax.graph.mlir.templates import Template
from npujax.graph.ops import OPS
from npujax.graph.ops.arith import constant_elements

_EVEN_IF_DEFAULT = ("fun", "compare_fn", "round_mode", "tie_break_left")
_AFTER_OUTS = ("dimensions", "permutation", "axis")
_WITHOUT_RESULT_TYPES = ("linalg.broadcast", "linalg.transpose", "linalg.reduce")


def types_of(values: Iterable[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def symbol(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_][\w$.]*", name, re.ASCII):
        return f"@{name}"
    return '@"{}"'.format(re.sub(r'["\\\n]', "_", name))


@dataclass(frozen=True)
class NamedNode:
    """A node with its values named and its body printed."""

    node: Node
    operands: Sequence[str]
    parameters: Sequence[tuple[str, Value]]  # of the body, without what it captures
    body: Sequence[str]

    @property
    def inputs(self) -> list[str]:
        return list(split_captures(self.node, self.operands[: len(self.node.inputs)])[0])

    @property
    def uses(self) -> str:
        return ", ".join(self.inputs)

    @property
    def ins(self) -> str:
        return f"ins({self.uses} : {types_of(self.node.inputs[: len(self.inputs)])})" if self.inputs else ""

    @property
    def outs(self) -> str:
        return f"outs({', '.join(self.operands[len(self.node.inputs) :])} : {types_of(self.node.outs)})"

    @property
    def signature(self) -> str:
        return f"({', '.join(f'{name}: {value.type}' for name, value in self.parameters)})"

    def region(self, *, labelled: bool) -> str:
        label = [f"^bb0{self.signature}:"] if labelled else []
        return "\n".join(["{", *label, *self.body, "}"])

    def value(self, name: str) -> str:
        return OPS[self.node.op].attrs[name].write(self.node.attrs[name])

    def dictionary(self, but: Iterable[str] = ()) -> str:
        entries = [
            f"{name} = {self.value(name)}"
            for name, attribute in OPS[self.node.op].attrs.items()
            if name not in but and (self.node.attrs[name] != attribute.default or name in _EVEN_IF_DEFAULT)
        ]
        return f"{{{', '.join(entries)}}}" if entries else ""

    def sizes(self, name: str, left: list[str]) -> str:
        """Print a list of sizes, taking the name of each dynamic one from the front of `left`."""
        return f"[{', '.join(left.pop(0) if size is None else str(size) for size in self.node.attrs[name])}]"


def op_text(named: NamedNode) -> str:
    node = named.node
    form = OPS[named.node.op].form
    if form is forms.generic:
        return f'"{node.op}"({named.uses}) : ({types_of(node.inputs)}) -> {types_of(node.results)}'
    if form is forms.empty:
        return f"{node.op}({named.uses}) : {node.result.type}"
    words = _by_template(form, named) if isinstance(form, Template) else _FORMS[form](named)
    return " ".join(filter(None, [node.op, *words])).replace(" ,", ",")


def _by_template(template: Template, named: NamedNode) -> list[str]:
    """Return the words of an op's text, one for each directive of its template."""
    node = named.node
    left = named.inputs  # the operands that are not yet printed
    directives = template.text.split()
    placed = [directive.strip("[]#()<>=") for directive in directives]
    fixed = {
        "ins": named.ins,
        "{}": named.dictionary(but=placed),
        "region": named.region(labelled=True),
        "results": types_of(node.results),
        "types": types_of(node.inputs),
        "(types)": f"({types_of(node.inputs)})",
    }

    def text(directive: str, name: str) -> str:
        if directive in fixed:
            return fixed[directive]
        if "%" in directive:
            uses = ", ".join([left.pop(0) for _ in range(1 if directive == "%" else len(left))])
            if directive == ",%?" and uses:
                return f", {uses}"
            return f"[{uses}]" if directive == "[%]" else uses
        if directive.startswith("type"):
            return str(node.inputs[int(directive[4:])].type)
        if name not in node.attrs or name == directive:
            return "" if directive.endswith("?") else directive
        if directive.startswith("["):
            return named.sizes(name, left)
        value = "all" if directive.startswith("<") and node.attrs[name] < 0 else named.value(name)
        return f"{name} = {value}" if directive.endswith("=") else directive.lstrip("#").replace(name, value)

    texts: list[str] = []
    for directive, name, before in zip(directives, placed, ["", *directives], strict=False):
        joins = directive[0] in "[(<" and before != ":" and not before.startswith("[")  # `%a[0]`, `dim(1)`
        texts.append((texts.pop() if joins else "") + text(directive, name))
    return texts


def _structured(named: NamedNode) -> list[str]:
    node = named.node
    words = [named.dictionary(but=(*_AFTER_OUTS, "reduce_kind"))]
    if "reduce_kind" in node.attrs:
        words.append(f"<{node.attrs['reduce_kind']}>")
    if "combiners" in node.attrs and not node.body:
        words.append(f"{{ {node.attrs['combiners'][0]} }}")
    words += [named.ins, named.outs]
    words += [f"{name} = {named.value(name)}" for name in _AFTER_OUTS if name in node.attrs]
    is_generic = node.op == "linalg.generic"
    results = types_of(node.results)
    if node.body:
        words += ["" if is_generic else named.signature, named.region(labelled=is_generic)]
    if node.op not in _WITHOUT_RESULT_TYPES:
        words += ["->", f"({results})" if is_generic and len(node.results) > 1 else results]
    return words


def _same_type(named: NamedNode) -> list[str]:
    return [named.uses, ":", str(named.node.inputs[-1].type)]


def _conversion(named: NamedNode) -> list[str]:
    node = named.node
    rounding = node.attrs.get("roundingmode", "")
    if rounding == "to_nearest_even":
        rounding = ""
    return [named.uses, rounding, ":", types_of(node.inputs), "to", types_of(node.results)]


def _selection(named: NamedNode) -> list[str]:
    inputs = named.node.inputs
    return [named.uses, ":", types_of(inputs[:2] if inputs[0].type.is_tensor else inputs[1:2])]


def _reshape(named: NamedNode) -> list[str]:
    node = named.node
    source, *sizes = named.inputs
    words = [source, named.value("reassociation")]
    if "static_output_shape" in node.attrs:
        words += ["output_shape", named.sizes("static_output_shape", sizes)]
    return [*words, ":", str(node.inputs[0].type), "into", str(node.result.type)]


def _call(named: NamedNode) -> list[str]:
    node = named.node
    results = types_of(named.node.results)
    call = f"{symbol(node.attrs['callee'])}({named.uses})"
    return [call, f": ({types_of(node.inputs)}) ->", results if len(node.results) == 1 else f"({results})"]


def _mark(named: NamedNode) -> list[str]:
    return [named.inputs[0], named.dictionary(), ":", types_of(named.node.inputs[:1])]


def _affine(named: NamedNode) -> list[str]:
    affine = named.node.attrs["map"]
    inputs = named.inputs
    symbols = f"[{', '.join(inputs[affine.dimensions :])}]" if affine.symbols else ""
    return [f"{affine}({', '.join(inputs[: affine.dimensions])}){symbols}"]


def _arange(named: NamedNode) -> list[str]:
    declared = named.node.result.type
    strides = named.inputs
    offset = f"offset[{strides.pop(0)}]" if len(strides) > declared.rank else ""
    return [offset, f"strides[{', '.join(strides)}]", named.outs, f"-> {declared}"]


def _loop(named: NamedNode) -> list[str]:
    low, high, step, *inits = named.inputs
    (name, counter), *carried = named.parameters
    assignments = ", ".join(f"{name} = {init}" for (name, _), init in zip(carried, inits, strict=True))
    return [
        f"{name} = {low} to {high} step {step}",
        f"iter_args({assignments}) -> ({types_of(named.node.results)})",
        f": {counter.type}" if counter.type != INDEX else "",
        named.region(labelled=False),
    ]


_FORMS: dict[forms.Form, Callable[[NamedNode], list[str]]] = {
    forms.structured: _structured,
    forms.same_type: _same_type,
    forms.conversion: _conversion,
    forms.comparison: lambda named: [named.value("predicate"), ",", *_same_type(named)],
    forms.selection: _selection,
    forms.constant: lambda named: [constant_text(constant_elements(named.node), named.node.result.type)],
    forms.dim: lambda named: [named.uses, ":", str(named.node.inputs[0].type)],
    forms.reshape: _reshape,
    forms.call: _call,
    forms.no_result: _mark,
    forms.affine: _affine,
    forms.arange: _arange,
    forms.loop: _loop,
}
