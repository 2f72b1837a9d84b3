"""JAX's symbolic sizes, which show their structure only in their text."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Location, error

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
    """What JAX took for granted of a size."""

    size: str
    least: int
    what: str
    at: Location | None

    def check(self, lengths: Mapping[str, int]) -> None:
        try:
            if evaluated(parsed(self.size), lengths) >= self.least:
                return
        except ZeroDivisionError:
            raise error("divide-by-zero", "a size is divided by zero", self.at) from None
        given = ", ".join(f"{name} is {length}" for name, length in lengths.items())
        hint = "JAX traces a named axis as if it were never empty; trace this case with a number in its spec"
        message = f"{self.what} needs {self.size} >= {self.least}, but {given}"
        raise error("shape", message, self.at, help=hint)
