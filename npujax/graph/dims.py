"""Arithmetic on sizes that are either ints or symbolic expressions.

Shapes and tilings are computed once for a graph with dynamic axes, and evaluated when the sizes are known.
Plain integers stay plain, so a static graph never imports sympy, which is slow to load.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from npujax.diagnostics import error
from npujax.ops import sizes as integers

Dim: TypeAlias = Any  # an int, or a sympy expression that stands for one
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[Dim, Any]  # by symbol

_ONE_CLASS_EACH = threading.Lock()  # two threads must not each make a class: those would compare unequal


def symbol(name: str) -> Dim:
    import sympy

    return sympy.Symbol(name, integer=True)


@functools.cache
def _symbolic(name: str, meaning: Callable[..., Any]) -> type:
    """Make a sympy function that folds on integers. Sympy's own Min, Max and Piecewise take milliseconds."""
    import sympy

    def fold(cls: type, *args: Any) -> Any:
        return sympy.Integer(meaning(*map(int, args))) if all(arg.is_Integer for arg in args) else None

    members = {"eval": classmethod(fold), "meaning": staticmethod(meaning), "is_integer": True}
    return type(name, (sympy.Function,), members)


def _function(name: str, meaning: Callable[..., Any]) -> Callable[..., Dim]:
    """Return a function that computes `meaning` on ints, and builds an expression on anything else."""

    def build(*args: Dim) -> Dim:
        if all(isinstance(arg, int) for arg in args):
            return meaning(*args)
        with _ONE_CLASS_EACH:
            symbolic = _symbolic(name, meaning)
        return plain(symbolic(*args))

    return build


def _where(condition: Any, a: Any, b: Any) -> Any:
    """Return `a if condition else b` without a branch, because sizes may also be traced JAX arrays."""
    return b + (a - b) * condition


def _truncating_div(a: Any, b: Any) -> Any:
    rounded_away = (a % b != 0) & ((a < 0) != (b < 0))
    return a // b + _where(rounded_away, 1, 0)


floor_div = _function("floordiv", operator.floordiv)
ceil_div = _function("ceildiv", integers.ceil_div)
truncating_div = _function("truncdiv", _truncating_div)
minimum = _function("min", lambda a, b: _where(a < b, a, b))
maximum = _function("max", lambda a, b: _where(a > b, a, b))
align_up = _function("align_up", integers.round_up)
align_down = _function("align_down", lambda a, unit: a // unit * unit)
at_most = _function("le", lambda a, b: _where(a <= b, 1, 0))
equal = _function("eq", lambda a, b: _where(a == b, 1, 0))
_select = _function("select", lambda condition, a, b: _where(condition != 0, a, b))


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int):
        return a if condition else b
    return _select(condition, a, b)


def plain(dim: Dim) -> Dim:
    """Turn a sympy integer, as `n - n` leaves, back into an int."""
    return int(dim) if getattr(dim, "is_Integer", False) else dim


def evaluate(dim: Dim, sizes: Sizes) -> Any:
    """Return the value of `dim`, given those of its symbols as ints or as JAX arrays."""
    if isinstance(dim, int) or dim.is_Integer:
        return int(dim)
    if dim.is_Symbol:
        return sizes[dim]
    if not _is_plain(dim):
        return _by_sympy(dim, sizes)
    args = [evaluate(arg, sizes) for arg in dim.args]
    if dim.is_Add:
        return functools.reduce(operator.add, args)
    if dim.is_Mul:
        return functools.reduce(operator.mul, args)
    if dim.is_Pow:
        return pow(*args)
    return dim.meaning(*args)


def _is_plain(dim: Dim) -> bool:
    """Whether the outermost operation keeps integers whole, so that it can be evaluated without sympy."""
    if dim.is_Add or dim.is_Mul or dim.is_Pow:
        return not any(
            arg.is_Number and not (arg.is_Integer and (arg > 0 or not dim.is_Pow)) for arg in dim.args
        )
    return hasattr(dim, "meaning")


def _by_sympy(dim: Dim, sizes: Sizes) -> int:
    """Evaluate any other expression. A user's scheduler may write `//`, `%` or sympy's own functions."""
    import sympy

    value = dim.xreplace({symbol: sympy.Integer(int(sizes[symbol])) for symbol in dim.free_symbols})
    if value not in (sympy.true, sympy.false) and not value.is_Integer:
        raise error(
            "schedule", f"{dim} must be an integer, but is {value}".replace("$", ""), help="divide with //"
        )
    return int(bool(value) if value in (sympy.true, sympy.false) else value)
