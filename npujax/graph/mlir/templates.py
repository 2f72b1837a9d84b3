"""Describes an op's custom syntax in one line, from which it is both parsed and printed.

A template is a list of directives, like MLIR's assembly format:

%  %*  ,%?       one operand; several; one more, if it is there
[%]              index operands
ins              `ins(%a : type)`
[name]           sizes: numbers and index operands
name=            `name = value`
#name  (name)    an attribute's bare value; the same in parentheses
<name>           a number, or `all` for -1, in angle brackets
{}  region       the other attributes; the body
type0  types  (types)  results
word  word?      itself; itself or nothing
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.graph.ir import INDEX, Type
from npujax.graph.mlir import forms
from npujax.graph.mlir.cursor import Cursor
from npujax.graph.mlir.forms import Draft

_MARKS = {"->": "ARROW", ",": "COMMA"}


@dataclass(frozen=True)
class Template:
    text: str
    results: Callable[[list[Any]], list[Type]] | None = None  # from the operands' types, if none is written

    def __call__(self, cursor: Cursor) -> Draft:
        draft = Draft()
        for directive in self.text.split():
            if not (_read_operands(directive, cursor, draft) or _read_attribute(directive, cursor, draft)):
                _read_other(directive, cursor, draft)
        if self.results:
            draft.result_types = self.results(draft.operand_types)
        return draft


def _read_operands(directive: str, cursor: Cursor, draft: Draft) -> bool:
    if directive in ("%", "%*"):
        uses = [cursor.use()] if directive == "%" else cursor.separated(Cursor.use)
        draft.add(uses, [None] * len(uses))
    elif directive == ",%?":
        if cursor.accept("COMMA"):
            draft.add([cursor.use()], [None])
    elif directive == "[%]":
        uses = cursor.group("brackets", Cursor.use)
        draft.add(uses, [INDEX] * len(uses))
    elif directive == "ins":
        draft.add(*forms.operand_group(cursor, "ins"))
    elif directive.startswith("["):
        forms.mixed_sizes(cursor, draft, directive[1:-1])
    else:
        return False
    return True


def _read_attribute(directive: str, cursor: Cursor, draft: Draft) -> bool:
    name = directive.strip("#()<>=")
    if directive == "{}":
        draft.attrs |= cursor.dictionary()
    elif directive.endswith("="):
        cursor.expect(name)
        cursor.expect("=")
        draft.attrs[name] = cursor.take_value()
    elif directive.startswith("#"):
        draft.attrs[name] = cursor.integer()
    elif directive.startswith("(") and name != "types":
        draft.attrs[name] = cursor.inside(cursor.expect("parens", "'('")).whole(Cursor.integer)
    elif directive.startswith("<"):
        text = cursor.expect("ANGLE", "'<'").text[1:-1].strip()
        draft.attrs[name] = {"all": -1, "0": 0, "1": 1}.get(text, text)
    else:
        return False
    return True


def _read_other(directive: str, cursor: Cursor, draft: Draft) -> None:
    if directive == "region":
        draft.region = cursor.expect("region", "a region")
    elif directive == "results":
        draft.result_types = cursor.types()
    elif directive in ("types", "(types)"):
        draft.operand_types = list(cursor.types())
    elif directive.startswith("type"):
        draft.operand_types[int(directive[4:])] = cursor.type()
    elif directive.endswith("?"):
        cursor.accept(directive[:-1])
    else:
        cursor.expect(_MARKS.get(directive, directive), repr(directive))
