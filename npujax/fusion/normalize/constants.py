"""Evaluates an op's formula on constants with NumPy, for constant folding.

It declines wherever NumPy might not give the exact result, and the op is then left to run time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from npujax.graph.formula import Apply, Bitcast, Cast, Constant, Expr, Operand
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Rounding

Elements: TypeAlias = np.ndarray[Any, Any]


class _LeftToRunTimeError(Exception):
    pass


def _dividing(function: Callable[[Elements, Elements], Any]) -> Callable[[Elements, Elements], Any]:
    def guarded(a: Elements, b: Elements) -> Any:
        if b.dtype.kind in "iu" and not b.all():
            raise _LeftToRunTimeError
        return function(a, b)

    return guarded


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _dividing(lambda a, b: (a - np.fmod(a, b)) // b if b.dtype.kind in "iu" else a / b),
    "rem": _dividing(np.fmod),
    "floordiv": _dividing(np.floor_divide),
    "ceildiv": _dividing(lambda a, b: np.where(a % b != 0, a // b + 1, a // b)),
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "maximum": lambda a, b: np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b))),
    "minimum": lambda a, b: np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b))),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def evaluated(expr: Expr, operands: Sequence[Elements], *, may_round: bool = True) -> Elements | None:
    """Return the formula's value on `operands`, which are by number, or None to leave it to run time.

    Without `may_round`, a cast between floats is folded only if it is exact.
    """
    try:
        with np.errstate(all="ignore"):
            return _evaluate(expr, operands, may_round)
    except _LeftToRunTimeError:
        return None


def _evaluate(expr: Expr, operands: Sequence[Elements], may_round: bool) -> Elements:
    args = [_evaluate(arg, operands, may_round) for arg in expr.args]
    match expr:
        case Operand():
            return operands[expr.number]
        case Constant():
            return np.asarray(expr.value, expr.dtype.numpy)
        case Bitcast():
            return args[0].view(expr.dtype.numpy)
        case Cast():
            return _cast(expr, args[0], may_round)
        case Apply():
            if expr.name not in _FUNCTIONS:
                raise _LeftToRunTimeError
            return np.asarray(_FUNCTIONS[expr.name](*args)).astype(expr.dtype.numpy)
    return np.where(*args)


def _cast(expr: Cast, x: Elements, may_round: bool) -> Elements:
    source = expr.args[0].dtype
    target = expr.dtype
    if target == BOOL or not (source.is_float or target.is_float):
        return np.asarray(x != 0) if target == BOOL else x.astype(target.numpy)
    wide = x.astype(np.float64)
    if target.is_float:
        result = x.astype(target.numpy)
        is_exact = np.array_equal(result.astype(np.float64), wide, equal_nan=True)
        # NumPy rounds to nearest only, and reaches the narrow types through float32.
        rounds_once = target.bits >= 32 or np.array_equal(wide.astype(np.float32), wide, equal_nan=True)
        may_round = (may_round or not source.is_float) and expr.rounding == Rounding.RINT and rounds_once
        if is_exact or may_round:
            return result
    elif str(expr.rounding) in _FUNCTIONS:
        whole = _FUNCTIONS[str(expr.rounding)](wide)
        low, high = target.limits
        if np.all((whole >= low) & (whole < high + 1)):
            return np.asarray(whole).astype(target.numpy)
    raise _LeftToRunTimeError
