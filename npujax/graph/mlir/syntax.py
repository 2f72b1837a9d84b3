"""Parses MLIR text into a tree of ops and clauses, with the grammar in `mlir.lark`.

It knows no dialect and attaches no meaning, so any op parses and can later be refused by name.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lark

from npujax.diagnostics import Error, Location, error


@dataclass(frozen=True)
class Clause:
    """A token, or a group: parens, brackets, dictionary, properties, entry, region or label."""

    kind: str
    text: str
    at: Location
    items: tuple[Any, ...] = ()  # clauses; for a region, operations and labels


@dataclass(frozen=True)
class Operation:
    name: str
    results: tuple[str, ...]  # `%r:2` stands here as `%r#0` and `%r#1`
    is_generic: bool
    clauses: tuple[Clause, ...]
    at: Location


@dataclass(frozen=True)
class Document:
    operations: tuple[Operation, ...]
    aliases: Mapping[str, tuple[Clause, ...]]


def parse_document(text: str, file: str, nesting: int) -> Document:
    builder = _TreeBuilder(text, file)
    try:
        items = builder.transform(_parser(nesting).parse(text))
    except lark.UnexpectedInput as problem:
        raise builder.syntax_error(problem) from None
    operations = tuple(item for item in items if isinstance(item, Operation))
    aliases: dict[str, tuple[Clause, ...]] = {}
    for alias in (item for item in items if isinstance(item, Clause)):
        if alias.text in aliases and _spelling(aliases[alias.text]) != _spelling(alias.items):
            raise error("syntax", f"the alias {alias.text} is defined twice", alias.at)
        aliases[alias.text] = alias.items
    return Document(operations, aliases)


def _spelling(clauses: tuple[Clause, ...]) -> list[Any]:
    return [
        (clause.text, _spelling(clause.items)) if isinstance(clause, Clause) else clause for clause in clauses
    ]


@functools.cache
def _parser(nesting: int) -> lark.Lark:
    def nest_locations(terminal: lark.lexer.TerminalDef) -> None:
        """Let `loc(...)` nest `nesting` deep. A regular expression must spell out each level."""
        if terminal.name == "LOCATION":
            text = r'"(?:[^"\\\n]|\\.)*+"|[^()"]++'
            terminal.pattern = lark.lexer.PatternRE(
                "loc" + rf"\((?:{text}|" * nesting + "(?!)" + r")*+\)" * nesting
            )

    return lark.Lark.open(
        "mlir.lark", rel_to=__file__, parser="lalr", maybe_placeholders=False, edit_terminals=nest_locations
    )


class _TreeBuilder(lark.visitors.Transformer_NonRecursive[lark.Token, Any]):
    def __init__(self, text: str, file: str) -> None:
        super().__init__()
        self._lines = [line.rstrip() for line in text.split("\n")]
        self._file = file

    def _at(self, line: Any, column: Any) -> Location:
        return Location(self._file, line, column, self._lines[line - 1])

    def __default_token__(self, token: lark.Token) -> Clause:
        return Clause(token.type, str(token), self._at(token.line, token.column))

    def __default__(self, kind: str, children: list[Any], meta: Any) -> Clause:
        first, *items = children
        return Clause(str(kind), first.text.rstrip("= \t\r\n"), first.at, tuple(items))

    def start(self, children: list[Any]) -> list[Any]:
        return children

    def operation(self, children: list[Clause]) -> Operation:
        at = children[0].at
        results = []
        if children[0].kind == "RESULTS":
            for result in children.pop(0).text.removesuffix("=").split(","):
                name, _, count = (part.strip() for part in result.partition(":"))
                results += [f"{name}#{i}" for i in range(int(count[:5]))] if count else [name]
        name_token, *clauses = children
        is_generic = name_token.kind == "QUOTED_OP_NAME"
        bare = name_token.text.strip('"')
        full = {"module": "builtin.module", "return": "func.return", "call": "func.call"}.get(bare, bare)
        return Operation(full, tuple(results), is_generic, tuple(clauses), at)

    def syntax_error(self, problem: lark.UnexpectedInput) -> Error:
        at = self._at(max(problem.line, 1), max(problem.column, 1))
        if isinstance(problem, lark.UnexpectedToken):
            found = "end of file" if problem.token.type == "$END" else repr(str(problem.token))
        else:
            found = repr(at.text[at.column - 1 : at.column])
        if found == "'<'":
            return error("syntax", "this '<' is never closed", at)
        return error("syntax", f"unexpected {found}", at, help=self._innermost_open(problem))

    def _innermost_open(self, problem: Any) -> str | None:
        for item in reversed(problem.state.value_stack if problem.state else ()):
            if isinstance(item, lark.Token) and item in ("(", "[", "{", "<{"):
                return f"the '{item}' at line {item.line}, column {item.column} is still open"
        return None
