"""Parses, evaluates and prints MLIR's affine maps, such as `(d0)[s0] -> (d0 * 2 + s0 floordiv 4)`.

They index the operands of `linalg.generic`, and compute sizes in `affine.apply`, `min` and `max`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from npujax.graph import dims

_MEANINGS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": dims.floor_div,
    "ceildiv": dims.ceil_div,
    "mod": lambda a, b: a - b * dims.floor_div(a, b),
}
DIVISIONS = ("floordiv", "ceildiv", "mod")
_LONGEST = 400  # tokens; keeps the recursion shallow


@dataclass(frozen=True)
class Variable:
    number: int  # dimensions first, then symbols


@dataclass(frozen=True)
class Binary:
    operator: str
    left: Term
    right: Term


Term: TypeAlias = int | Variable | Binary


def _on_sizes(name: str, a: Any, b: Any) -> Any:
    return _MEANINGS[name](a, b)


@dataclass(frozen=True)
class AffineMap:
    dimensions: int
    symbols: int
    results: tuple[Term, ...]

    @staticmethod
    def of_loops(rank: int, loops: Sequence[int]) -> AffineMap:
        return AffineMap(rank, 0, tuple(map(Variable, loops)))

    @property
    def loops(self) -> tuple[int, ...] | None:
        """The loop along each axis, if the map only picks and permutes them."""
        picked = tuple(term.number for term in self.results if isinstance(term, Variable))
        return picked if len(set(picked)) == len(self.results) else None

    def __call__(self, values: Sequence[Any], apply: Callable[[str, Any, Any], Any] = _on_sizes) -> list[Any]:
        """Evaluate the results. `apply` computes one operator; the default works on sizes."""

        def value(term: Term) -> Any:
            if isinstance(term, Binary):
                return apply(term.operator, value(term.left), value(term.right))
            return values[term.number] if isinstance(term, Variable) else term

        return [value(term) for term in self.results]

    def __str__(self) -> str:
        loops = [f"d{n}" for n in range(self.dimensions)]
        symbols = [f"s{n}" for n in range(self.symbols)]
        terms = self(loops + symbols, lambda name, a, b: f"({a} {name} {b})")
        results = ", ".join(text[1:-1] if text[0] == "(" else text for text in map(str, terms))
        brackets = f"[{', '.join(symbols)}]" if symbols else ""
        return f"affine_map<({', '.join(loops)}){brackets} -> ({results})>"


def parse_map(text: str) -> AffineMap:
    """Parse the text between the angle brackets of `affine_map<...>`. Raise ValueError if it is bad."""
    match = re.fullmatch(r"\s*\(([^()]*)\)\s*(?:\[([^\]]*)\])?\s*->\s*\((.*)\)\s*", text, re.DOTALL)
    if match is None:
        raise ValueError(text)
    loops, symbols = (re.findall(r"[\w$]+", part or "") for part in match.group(1, 2))
    results = [_TermParser(part, loops + symbols).whole() for part in match[3].split(",") if match[3].strip()]
    return AffineMap(len(loops), len(symbols), tuple(results))


class _TermParser:
    """A recursive-descent parser for one result of a map."""

    def __init__(self, text: str, names: list[str]) -> None:
        self._left = ["", *reversed(re.findall(r"[\w$]+|\S", text))]  # a stack of tokens; "" is the end
        self._names = names

    def whole(self) -> Term:
        if len(self._left) > _LONGEST:
            raise ValueError("too long")
        return self._sum(until="")

    def _sum(self, until: str) -> Term:
        term = self._product()
        while self._left[-1] in ("+", "-"):
            term = Binary(self._left.pop(), term, self._product())
        if self._left.pop() != until:
            raise ValueError(f"expected {until!r}")
        return term

    def _product(self) -> Term:
        term = self._atom()
        while self._left[-1] in ("*", *DIVISIONS):
            term = Binary(self._left.pop(), term, self._atom())
        return term

    def _atom(self) -> Term:
        token = self._left.pop()
        if token == "(":
            return self._sum(until=")")
        if token == "-":
            term = self._atom()
            return -term if isinstance(term, int) else Binary("*", term, -1)
        if token in self._names:
            return Variable(self._names.index(token))
        if int(token) >= 2**63:
            raise ValueError("too large")
        return int(token)
