"""Evaluates the integer and boolean statements of register code in NumPy, where some operands are unknown.

An unknown integer is None. A boolean is `NO`, `MAYBE` or `YES` in each lane, so that a comparison of unknown
data under a known mask is still known to be false outside that mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npujax.kernel import ir
from npujax.kernel.folding import FOLDS
from npujax.memory.arrays import Array
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.modes import Overflow

Known = Any  # a NumPy array or scalar, or None

NO, MAYBE, YES = np.arange(3, dtype=np.int8)

_AS_IN_PYTHON = ("add", "sub", "mul", "floordiv", "mod", "shl", "shr", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{op: FOLDS[op] for op in (*_AS_IN_PYTHON, *_COMPARISONS)},
    "minnum": np.minimum,
    "maxnum": np.maximum,
    "neg": np.negative,
    "not": np.invert,
}
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {
    "and": np.minimum,
    "or": np.maximum,
    "not": lambda x: YES - x,
    "xor": lambda a, b: np.minimum(np.maximum(a, b), YES - np.minimum(a, b)),
}


def can_evaluate(statement: ir.Statement) -> bool:
    """Whether `evaluate` takes a statement."""
    if any(value.dtype.is_float for value in (*statement.results(), *statement.operands())):
        return False
    match statement:
        case ir.Apply():
            return statement.op in _table(statement)
        case ir.Cast():
            return statement.overflow is Overflow.WRAP
        case ir.Call():
            return statement.op in ("move_lanes", "regroup_bytes")
    return isinstance(statement, ir.Let | ir.Assign | ir.Bitcast | ir.Select | ir.Iota | ir.CreateMask)


def evaluate(statement: ir.Statement, operands: Sequence[Known]) -> Known:
    """Return the result of a statement, as far as its operands are known."""
    (result,) = statement.results()
    if any(operand is None for operand in operands):
        return unknown(result)
    match statement:
        case ir.Apply():
            value = _table(statement)[statement.op](*operands)
            return YES * value if statement.op in _COMPARISONS else value
        case ir.Cast() | ir.Bitcast() if statement.value.dtype == BOOL:
            is_known = (operands[0] != MAYBE).all()
            return from_integers(operands[0] == YES, result.dtype) if is_known else unknown(result)
        case ir.Cast() | ir.Bitcast():
            return from_integers(operands[0], result.dtype)
        case ir.Select():
            return selected(result, *operands)
        case ir.Iota():
            return np.indices(result.shape, result.dtype.numpy)[statement.axis]
        case ir.CreateMask():
            positions = np.indices(result.shape, sparse=True)
            return YES * functools.reduce(np.logical_and, map(np.less, positions, operands))
        case ir.Call(op="move_lanes"):
            zero = np.zeros(1, operands[0].dtype)  # it comes last, where a source of -1 points
            return np.concatenate([*map(np.ravel, operands), zero])[sources_of(statement)]
        case ir.Call():
            return np.ravel(operands[0]).view(result.dtype.numpy)
    return operands[0]


def selected(result: ir.Var, condition: Array, chosen: Known, otherwise: Known) -> Known:
    """Return `chosen` where the condition holds, and `otherwise` where it does not."""
    if chosen is None or otherwise is None:
        return None
    value = np.where(condition == YES, chosen, otherwise)
    is_open = (condition == MAYBE) & (chosen != otherwise)
    if result.dtype == BOOL:
        return np.where(is_open, MAYBE, value)
    return None if is_open.any() else value


def unknown(variable: ir.Var) -> Known:
    return np.full(variable.shape, MAYBE) if variable.dtype == BOOL else None


def from_integers(numbers: Any, dtype: DType) -> Known:
    """Return NumPy integers as values of a type, to which they wrap."""
    return YES * (numbers != 0) if dtype == BOOL else numbers.astype(dtype.numpy)


@functools.lru_cache(maxsize=1024)
def constant(value: ir.Const) -> Known:
    return None if value.dtype.is_float else from_integers(np.uint64(int(value.value) % 2**64), value.dtype)


@functools.lru_cache(maxsize=1024)
def sources_of(move: ir.Call) -> Array:
    """Return for each lane of a `move_lanes` its place among all the inputs, or -1 if it becomes zero."""
    return np.array(move.attributes["sources"], np.intp)


def _table(statement: ir.Apply) -> dict[str, Callable[..., Any]]:
    return _ON_BOOLEANS if statement.inputs[0].dtype == BOOL else _ON_INTEGERS
