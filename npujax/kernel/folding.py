"""Arithmetic on constants, as Python does it."""

import operator
from collections.abc import Callable
from typing import Any

from npujax.ops.dtypes import DType

# By the row of the op tables. The caller rounds or wraps the result to its type.
FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "powi": operator.pow,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "minnum": min,
    "maxnum": max,
}


def wrapped(number: int, dtype: DType) -> int:
    """Return the number wrapped around to the range of an integer type."""
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


def fits(number: float, dtype: DType) -> bool:
    return dtype.limits[0] <= number <= dtype.limits[1]
