"""An op in its own syntax: the way back from `forms` and `templates`."""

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
class Writing:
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
        return f"ins({self.uses} : {types_of(self.node.inputs[: len(self.inputs)])})" * bool(self.inputs)

    @property
    def outs(self) -> str:
        return f"outs({', '.join(self.operands[len(self.node.inputs) :])} : {types_of(self.node.outs)})"

    @property
    def signature(self) -> str:
        return f"({', '.join(f'{name}: {value.type}' for name, value in self.parameters)})"

    def region(self, *, labelled: bool) -> str:
        return "\n".join(["{", *[f"^bb0{self.signature}:"] * labelled, *self.body, "}"])

    def value(self, name: str) -> str:
        return OPS[self.node.op].attrs[name].write(self.node.attrs[name])

    def dictionary(self, but: Iterable[str] = ()) -> str:
        entries = [
            f"{name} = {self.value(name)}"
            for name, attribute in OPS[self.node.op].attrs.items()
            if name not in but and (self.node.attrs[name] != attribute.default or name in _EVEN_IF_DEFAULT)
        ]
        return f"{{{', '.join(entries)}}}" * bool(entries)

    def sizes(self, name: str, left: list[str]) -> str:
        """Takes the dynamic ones from the front of `left`."""
        return f"[{', '.join(left.pop(0) if size is None else str(size) for size in self.node.attrs[name])}]"


def written(writing: Writing) -> str:
    node, form = writing.node, OPS[writing.node.op].form
    if form is forms.generic:
        return f'"{node.op}"({writing.uses}) : ({types_of(node.inputs)}) -> {types_of(node.results)}'
    if form is forms.empty:
        return f"{node.op}({writing.uses}) : {node.result.type}"
    pieces = _by_template(form, writing) if isinstance(form, Template) else _FORMS[form](writing)
    return " ".join(filter(None, [node.op, *pieces])).replace(" ,", ",")


def _by_template(template: Template, writing: Writing) -> list[str]:
    node, left, pieces = writing.node, writing.inputs, template.text.split()
    placed = [piece.strip("[]#()<>=") for piece in pieces]
    fixed = {
        "ins": writing.ins,
        "{}": writing.dictionary(but=placed),
        "region": writing.region(labelled=True),
        "results": types_of(node.results),
        "types": types_of(node.inputs),
        "(types)": f"({types_of(node.inputs)})",
    }

    def text(piece: str, name: str) -> str:
        if piece in fixed:
            return fixed[piece]
        if "%" in piece:
            uses = ", ".join([left.pop(0) for _ in range(1 if piece == "%" else len(left))])
            return {"[%]": f"[{uses}]", ",%?": f", {uses}" * bool(uses)}.get(piece, uses)
        if piece.startswith("type"):
            return str(node.inputs[int(piece[4:])].type)
        if name not in node.attrs or name == piece:
            return "" if piece.endswith("?") else piece
        if piece.startswith("["):
            return writing.sizes(name, left)
        value = "all" if piece.startswith("<") and node.attrs[name] < 0 else writing.value(name)
        return f"{name} = {value}" if piece.endswith("=") else piece.lstrip("#").replace(name, value)

    texts: list[str] = []
    for piece, name, before in zip(pieces, placed, ["", *pieces], strict=False):
        joins = piece[0] in "[(<" and before != ":" and not before.startswith("[")  # `%a[0]`, `dim(1)`
        texts.append((texts.pop() if joins else "") + text(piece, name))
    return texts


def _structured(writing: Writing) -> list[str]:
    node = writing.node
    pieces = [writing.dictionary(but=(*_AFTER_OUTS, "reduce_kind"))]
    if "reduce_kind" in node.attrs:
        pieces.append(f"<{node.attrs['reduce_kind']}>")
    if "combiners" in node.attrs and not node.body:
        pieces.append(f"{{ {node.attrs['combiners'][0]} }}")
    pieces += [writing.ins, writing.outs]
    pieces += [f"{name} = {writing.value(name)}" for name in _AFTER_OUTS if name in node.attrs]
    is_generic, results = node.op == "linalg.generic", types_of(node.results)
    if node.body:
        pieces += [writing.signature * (not is_generic), writing.region(labelled=is_generic)]
    if node.op not in _WITHOUT_RESULT_TYPES:
        pieces += ["->", f"({results})" if is_generic and len(node.results) > 1 else results]
    return pieces


def _same_type(writing: Writing) -> list[str]:
    return [writing.uses, ":", str(writing.node.inputs[-1].type)]


def _conversion(writing: Writing) -> list[str]:
    node, rounding = writing.node, writing.node.attrs.get("roundingmode", "to_nearest_even")
    rounding *= rounding != "to_nearest_even"
    return [writing.uses, rounding, ":", types_of(node.inputs), "to", types_of(node.results)]


def _selection(writing: Writing) -> list[str]:
    inputs = writing.node.inputs
    return [writing.uses, ":", types_of(inputs[:2] if inputs[0].type.is_tensor else inputs[1:2])]


def _reshape(writing: Writing) -> list[str]:
    node, (source, *sizes) = writing.node, writing.inputs
    pieces = [source, writing.value("reassociation")]
    if "static_output_shape" in node.attrs:
        pieces += ["output_shape", writing.sizes("static_output_shape", sizes)]
    return [*pieces, ":", str(node.inputs[0].type), "into", str(node.result.type)]


def _call(writing: Writing) -> list[str]:
    node, results = writing.node, types_of(writing.node.results)
    call = f"{symbol(node.attrs['callee'])}({writing.uses})"
    return [call, f": ({types_of(node.inputs)}) ->", results if len(node.results) == 1 else f"({results})"]


def _mark(writing: Writing) -> list[str]:
    return [writing.inputs[0], writing.dictionary(), ":", types_of(writing.node.inputs[:1])]


def _affine(writing: Writing) -> list[str]:
    affine, inputs = writing.node.attrs["map"], writing.inputs
    symbols = f"[{', '.join(inputs[affine.dimensions :])}]" * bool(affine.symbols)
    return [f"{affine}({', '.join(inputs[: affine.dimensions])}){symbols}"]


def _arange(writing: Writing) -> list[str]:
    declared, strides = writing.node.result.type, writing.inputs
    offset = f"offset[{strides.pop(0)}]" if len(strides) > declared.rank else ""
    return [offset, f"strides[{', '.join(strides)}]", writing.outs, f"-> {declared}"]


def _loop(writing: Writing) -> list[str]:
    (low, high, step, *inits), ((name, counter), *carried) = writing.inputs, writing.parameters
    assignments = ", ".join(f"{name} = {init}" for (name, _), init in zip(carried, inits, strict=True))
    return [
        f"{name} = {low} to {high} step {step}",
        f"iter_args({assignments}) -> ({types_of(writing.node.results)})",
        f": {counter.type}" * (counter.type != INDEX),
        writing.region(labelled=False),
    ]


_FORMS: dict[forms.Form, Callable[[Writing], list[str]]] = {
    forms.structured: _structured,
    forms.same_type: _same_type,
    forms.conversion: _conversion,
    forms.comparison: lambda writing: [writing.value("predicate"), ",", *_same_type(writing)],
    forms.selection: _selection,
    forms.constant: lambda writing: [
        constant_text(constant_elements(writing.node), writing.node.result.type)
    ],
    forms.dim: lambda writing: [writing.uses, ":", str(writing.node.inputs[0].type)],
    forms.reshape: _reshape,
    forms.call: _call,
    forms.no_result: _mark,
    forms.affine: _affine,
    forms.arange: _arange,
    forms.loop: _loop,
}
