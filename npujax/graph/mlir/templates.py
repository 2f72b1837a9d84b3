"""An op's own syntax as one line, from which it is both read and printed.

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
        for piece in self.text.split():
            if not (_read_operands(piece, cursor, draft) or _read_attribute(piece, cursor, draft)):
                _read_other(piece, cursor, draft)
        if self.results:
            draft.result_types = self.results(draft.operand_types)
        return draft


def _read_operands(piece: str, cursor: Cursor, draft: Draft) -> bool:
    if piece in ("%", "%*"):
        uses = [cursor.use()] if piece == "%" else cursor.separated(Cursor.use)
        draft.add(uses, [None] * len(uses))
    elif piece == ",%?":
        if cursor.accept("COMMA"):
            draft.add([cursor.use()], [None])
    elif piece == "[%]":
        uses = cursor.group("brackets", Cursor.use)
        draft.add(uses, [INDEX] * len(uses))
    elif piece == "ins":
        draft.add(*forms.operand_group(cursor, "ins"))
    elif piece.startswith("["):
        forms.mixed_sizes(cursor, draft, piece[1:-1])
    else:
        return False
    return True


def _read_attribute(piece: str, cursor: Cursor, draft: Draft) -> bool:
    name = piece.strip("#()<>=")
    if piece == "{}":
        draft.attrs |= cursor.dictionary()
    elif piece.endswith("="):
        cursor.expect(name)
        cursor.expect("=")
        draft.attrs[name] = cursor.take_value()
    elif piece.startswith("#"):
        draft.attrs[name] = cursor.integer()
    elif piece.startswith("(") and name != "types":
        draft.attrs[name] = cursor.inside(cursor.expect("parens", "'('")).whole(Cursor.integer)
    elif piece.startswith("<"):
        text = cursor.expect("ANGLE", "'<'").text[1:-1].strip()
        draft.attrs[name] = {"all": -1, "0": 0, "1": 1}.get(text, text)
    else:
        return False
    return True


def _read_other(piece: str, cursor: Cursor, draft: Draft) -> None:
    if piece == "region":
        draft.region = cursor.expect("region", "a region")
    elif piece == "results":
        draft.result_types = cursor.types()
    elif piece in ("types", "(types)"):
        draft.operand_types = list(cursor.types())
    elif piece.startswith("type"):
        draft.operand_types[int(piece[4:])] = cursor.type()
    elif piece.endswith("?"):
        cursor.accept(piece[:-1])
    else:
        cursor.expect(_MARKS.get(piece, piece), repr(piece))
