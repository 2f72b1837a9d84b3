"""Parsers for the custom syntax of MLIR ops.

Each parser, called a form, returns a `Draft` with what the generic form `"op"(...) {...} : (...) -> ...`
would say, so the reader treats both alike. A form's docstring shows the syntax that it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npujax.diagnostics import error
from npujax.graph.ir import INDEX, Type
from npujax.graph.mlir.cursor import Cursor, Literal, Tagged, Use
from npujax.graph.mlir.syntax import Clause
from npujax.ops.dtypes import BOOL

AXIS_NAMES = "npujax.axis_names"  # an argument's attribute


class Parameter(NamedTuple):
    name: Use
    type: Type
    axis_names: tuple[str, ...] = ()


Parameters = list[Parameter]

OLD_NAMES = {"arith.maxf": "arith.maximumf", "arith.minf": "arith.minimumf"}


@dataclass
class Draft:
    """An op as written, before names are resolved and anything is checked."""

    operands: list[Use] = field(default_factory=list)  # destinations last
    operand_types: list[Type | None] = field(default_factory=list)  # None where the syntax does not say
    result_types: list[Type] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)  # values, or cursors that have yet to be read
    region: Clause | None = None
    parameters: Parameters | None = None  # of the region, where they stand before it

    def add(self, uses: list[Use], types: Sequence[Type | None]) -> None:
        self.operands += uses
        self.operand_types += types


Form = Callable[[Cursor], Draft]


def generic(cursor: Cursor) -> Draft:
    draft = Draft(cursor.group("parens", Cursor.use), attrs=cursor.dictionary("properties"))
    if cursor.sees("parens"):
        regions = cursor.group("parens", lambda c: c.accept("dictionary") or c.expect("region", "a region"))
        draft.region = regions[0] if regions and regions[0].kind == "region" else None
    draft.attrs |= cursor.dictionary()
    cursor.expect(":")
    return _with_signature(cursor, draft)


def _with_signature(cursor: Cursor, draft: Draft) -> Draft:
    draft.operand_types += cursor.group("parens", Cursor.type)
    cursor.expect("ARROW", "'->'")
    draft.result_types = cursor.types()
    return draft


def parameter(cursor: Cursor) -> Parameter:
    use = cursor.use()
    cursor.expect(":")
    declared = cursor.type()
    written = cursor.dictionary().get(AXIS_NAMES)
    if written is None:
        return Parameter(use, declared)
    names = written.attribute()
    if not isinstance(names, tuple) or list(map(type, names)) != [str] * declared.rank:
        raise error("syntax", f"{AXIS_NAMES} must list one string for each axis of {declared}", use.at)
    return Parameter(use, declared, names)


def _typed_uses(cursor: Cursor) -> tuple[list[Use], list[Type]]:
    uses = cursor.uses()
    if uses:
        cursor.expect(":")
    return uses, cursor.types() if uses else []


def operand_group(cursor: Cursor, keyword: str) -> tuple[list[Use], list[Type]]:
    cursor.expect(keyword)
    return cursor.inside(cursor.expect("parens", "'('")).whole(_typed_uses)


def _named_values(cursor: Cursor) -> dict[str, Any]:
    """Read attributes of the form `dimensions = [1]`."""
    values = {}
    while name := cursor.accept("WORD"):
        cursor.expect("=")
        values[name.text] = cursor.take_value()
    return values


def structured(cursor: Cursor) -> Draft:
    """`{attrs} ins(...) outs(...) name = value {attrs} (parameters) {region} -> types`"""
    draft = Draft(attrs=cursor.dictionary())
    short_form = cursor.accept("region")
    if short_form:  # `{ arith.addf {fastmath = ...} }`
        draft.attrs[getattr(short_form.items[0], "name", "")] = True
    kind = cursor.accept("ANGLE")
    if kind:  # `<max>`
        draft.attrs["reduce_kind"] = Tagged("#hfusion.reduce_with_index_kind", kind.text[1:-1].strip())
    if cursor.sees("ins"):
        draft.add(*operand_group(cursor, "ins"))
    outs, draft.result_types = operand_group(cursor, "outs")
    draft.add(outs, draft.result_types)
    draft.attrs |= _named_values(cursor)
    draft.attrs |= cursor.dictionary()
    if cursor.sees("parens"):
        draft.parameters = cursor.group("parens", parameter)
    draft.region = cursor.accept("region")
    if cursor.accept("ARROW"):
        draft.result_types = cursor.types()
    return draft


def _operands_and_type(cursor: Cursor) -> tuple[Draft, Type]:
    draft = Draft(cursor.uses())
    while flag := cursor.accept("WORD"):  # `fastmath<...>`, `overflow<...>`, or truncf's rounding
        if not cursor.accept("ANGLE"):
            draft.attrs["roundingmode"] = flag.text
    draft.attrs |= cursor.dictionary()
    cursor.expect(":")
    return draft, cursor.type()


def same_type(cursor: Cursor) -> Draft:
    """`%a, %b : type`"""
    draft, shared = _operands_and_type(cursor)
    draft.operand_types = [shared] * len(draft.operands)
    draft.result_types = [shared]
    return draft


def conversion(cursor: Cursor) -> Draft:
    """`%a : type to type`"""
    draft, source = _operands_and_type(cursor)
    cursor.expect("to")
    draft.operand_types = [source]
    draft.result_types = [cursor.type()]
    return draft


def comparison(cursor: Cursor) -> Draft:
    """`predicate, %a, %b : type`"""
    predicate = (cursor.accept("STRING") or cursor.expect("WORD", "a predicate")).text.strip('"')
    cursor.expect("COMMA", "','")
    draft = same_type(cursor)
    compared = draft.result_types[0]
    draft.attrs["predicate"] = predicate
    draft.result_types = [Type(BOOL, compared.shape, compared.is_tensor)]
    return draft


def selection(cursor: Cursor) -> Draft:
    """`%condition, %a, %b : condition type, type`, where the condition's type may be left out."""
    draft, first = _operands_and_type(cursor)
    condition, chosen = (first, cursor.type()) if cursor.accept("COMMA") else (None, first)
    draft.operand_types = [condition, chosen, chosen]
    draft.result_types = [chosen]
    return draft


def constant(cursor: Cursor) -> Draft:
    cursor.dictionary()
    if cursor.done:
        raise cursor.unexpected("a value")
    if cursor.sees("nan", "inf", "NaN", "Inf"):
        raise cursor.unexpected("a bit pattern, such as 0x7F800000 for an f32 infinity")
    value = cursor.attribute()
    if not isinstance(value, Literal | bool):
        raise cursor.unexpected("':' and a type")
    declared = value.type if isinstance(value, Literal) else Type(BOOL, is_tensor=False)
    return Draft(attrs={"value": value}, result_types=[declared])


def empty(cursor: Cursor) -> Draft:
    """`(%size, ...) : type`"""
    sizes = cursor.group("parens", Cursor.use)
    cursor.dictionary()
    cursor.expect(":")
    return Draft(sizes, [INDEX] * len(sizes), [cursor.type()])


def dim(cursor: Cursor) -> Draft:
    """`%tensor, %axis : type`"""
    cursor.dictionary()
    draft, source = _operands_and_type(cursor)
    draft.operand_types = [source, INDEX]
    draft.result_types = [INDEX]
    return draft


def mixed_sizes(cursor: Cursor, draft: Draft, name: str) -> None:
    """Read `[%n, 4]` as the attribute `(None, 4)` and an index operand for each None."""
    items = cursor.group("brackets", lambda c: c.use() if c.sees("VALUE") else c.integer())
    uses = [item for item in items if isinstance(item, Use)]
    draft.add(uses, [INDEX] * len(uses))
    draft.attrs[name] = tuple(None if isinstance(item, Use) else item for item in items)


def reshape(cursor: Cursor) -> Draft:
    """`%a [[0, 1], [2]] output_shape [...] : type into type`"""
    draft = Draft([cursor.use()], [None], attrs={"reassociation": cursor.take_value()})
    if cursor.accept("output_shape"):
        mixed_sizes(cursor, draft, "static_output_shape")
    cursor.dictionary()
    cursor.expect(":")
    draft.operand_types[0] = cursor.type()
    cursor.expect("into")
    draft.result_types = [cursor.type()]
    return draft


def call(cursor: Cursor) -> Draft:
    """`@callee(%a, %b) : (types) -> types`"""
    callee = cursor.expect("SYMBOL", "a function such as @f").text[1:].strip('"')
    draft = Draft(cursor.group("parens", Cursor.use), attrs={"callee": callee})
    cursor.dictionary()
    cursor.expect(":")
    return _with_signature(cursor, draft)


def no_result(cursor: Cursor) -> Draft:
    """`%a, %b {attrs} : types`: a return, a yield or a mark."""
    attrs = cursor.dictionary()
    draft = Draft(cursor.uses(), attrs=attrs | cursor.dictionary())
    if draft.operands:
        cursor.expect(":")
        draft.operand_types += cursor.types()
    return draft


def affine(cursor: Cursor) -> Draft:
    """`map (%dimension, ...) [%symbol, ...]`"""
    draft = Draft(attrs={"map": cursor.attribute()}, result_types=[INDEX])
    for kind in ("parens", "brackets"):
        uses = cursor.group(kind, Cursor.use) if cursor.sees(kind) else []
        draft.add(uses, [INDEX] * len(uses))
    cursor.dictionary()
    return draft


def arange(cursor: Cursor) -> Draft:
    """`offset[%o] strides[%s, ...] outs(...) -> type`, where the offset may be left out."""
    cursor.dictionary()
    uses = cursor.group("brackets", Cursor.use) if cursor.accept("offset") else []
    cursor.expect("strides")
    uses += cursor.group("brackets", Cursor.use)
    draft = structured(cursor)
    draft.operands[:0] = uses
    draft.operand_types[:0] = [INDEX] * len(uses)
    return draft


def loop(cursor: Cursor) -> Draft:
    """`%i = %low to %high step %step iter_args(%a = %init, ...) -> (types) : type {region}`"""

    def assignment(cursor: Cursor) -> tuple[Use, Use]:
        name = cursor.use()
        cursor.expect("=")
        return name, cursor.use()

    counter, low = assignment(cursor)
    draft = Draft([low])
    for word in ("to", "step"):
        cursor.expect(word)
        draft.operands.append(cursor.use())
    cursor.expect("iter_args", "iter_args, without which a loop computes nothing")
    carried = cursor.group("parens", assignment)
    cursor.expect("ARROW", "'->'")
    draft.result_types = cursor.types()
    counted = cursor.type() if cursor.accept(":") else INDEX
    draft.operand_types += [counted] * 3
    draft.add([init for _, init in carried], draft.result_types)
    names = [name for name, _ in carried]
    draft.parameters = [Parameter(counter, counted), *map(Parameter, names, draft.result_types)]
    draft.region = cursor.expect("region", "the loop's body")
    cursor.dictionary()
    return draft
