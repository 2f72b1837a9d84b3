"""Symbolic sizes, such as `floordiv(N, 2) + 1`, which are read from their text.

A framework's own objects show their structure in no other way, and text can be pickled.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Location

_OPERATIONS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


def parsed(size: Any) -> ast.expr:
    return ast.parse(str(size).replace("^", "**"), mode="eval").body


def evaluated(term: ast.expr, lengths: Mapping[str, int]) -> int:
    """Return the value of a parsed size, given the length of each named axis."""
    match term:
        case ast.Name(name):
            return lengths[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluated(operand, lengths)
        case ast.BinOp(left, operation, right):
            return _OPERATIONS[type(operation).__name__](evaluated(left, lengths), evaluated(right, lengths))
        case ast.Call(ast.Name(name), parts):
            return _OPERATIONS[name](*(evaluated(part, lengths) for part in parts))
    return int(ast.literal_eval(term))


@dataclass(frozen=True)
class Minimum:
    """A lower bound on a symbolic size, which the trace assumed and each call must meet."""

    size: str
    least: int
    what: str
    at: Location | None
