"""The arithmetic of the partial evaluator: it folds what is static, and emits a node for anything else.

A value is a static index, a condition or a run-time array. So `thread * 4 + 1` emits nothing, and neither
does `thread < n` for a static `n`, while `x[thread] + 1` emits a `Compute`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I32, I64, DType
from npujax.ops.modes import Overflow
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import ALWAYS, NEVER, Array, Condition, all_at_most_zero
from npujax.simt.dense.indices import LARGEST, StaticIndex, divided, mapped, union, without_serial

Value = StaticIndex | Condition | Array  # a boolean is always a `Condition`

# For each comparison, the bounds that are at most 0 exactly where it holds.
_BOUNDS: dict[str, Callable[[StaticIndex], tuple[StaticIndex, ...]]] = {
    "le": lambda difference: (difference,),
    "lt": lambda difference: (difference + 1,),
    "ge": lambda difference: (-difference,),
    "gt": lambda difference: (-difference + 1,),
    "eq": lambda difference: (difference, -difference),
}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_MAX_SHIFT = 48


@dataclass
class Emitter:
    """Collects nodes, and tracks the active lanes. A value that it returns is right only in active lanes."""

    at: Location
    mask: Condition = ALWAYS
    body: list[nodes.Node] = field(default_factory=list)
    masks: dict[Condition, Array] = field(default_factory=dict)  # the conditions already emitted as arrays

    def constant(self, value: ir.Const) -> Value:
        if value.dtype == BOOL:
            return ALWAYS if value.value else NEVER
        if not value.dtype.is_float and abs(value.value) < LARGEST:
            return StaticIndex(int(value.value))
        result = Array(value.dtype)
        self.body.append(nodes.Constant(result, value))
        return result

    def array(self, value: Value, dtype: DType) -> Array:
        """Return any value as a run-time array."""
        if isinstance(value, Array):
            return value
        if isinstance(value, StaticIndex):
            result = Array(dtype, without_serial(value.axes))
            self.body.append(nodes.Constant(result, value))
            return result
        bounds = (StaticIndex(0),) if value.is_always else value.bounds
        flags = list(value.flags)
        for bound in bounds:
            kind = I32 if bound.magnitude < 2**31 else I64
            left = self.array(bound, kind)
            zero = self.array(StaticIndex(0), kind)
            flags.append(self._compute("le", BOOL, left, zero))
        return functools.reduce(functools.partial(self._compute, "and", BOOL), flags)

    def mask_array(self, condition: Condition) -> Array | None:
        """Return a condition as the mask of a node, which is None if it always holds."""
        if not condition.is_always and condition not in self.masks:
            self.masks[condition] = self.array(condition, BOOL)
        return self.masks.get(condition)

    def apply(self, op: str, dtype: DType, *operands: Value, result: DType | None = None) -> Value:
        """Apply an elementwise op to operands of `dtype`. That is also the default type of the result."""
        if all(isinstance(operand, Condition) for operand in operands) and op in ("and", "or", "not"):
            logic: dict[str, Any] = {"and": operator.and_, "or": self.either, "not": self.negated}
            return logic[op](*operands)
        static = [operand for operand in operands if isinstance(operand, StaticIndex)]
        if len(static) == len(operands):
            if op in _BOUNDS:
                return self._compare(op, *static)
            if op == "ne":
                return self.negated(self._compare("eq", *static))
            folded = _wrapped(_folded(op, dtype, *static), dtype)
            if folded is not None:
                return folded
        arrays = [self.array(operand, dtype) for operand in operands]
        return of_array(self._compute(op, result or dtype, *arrays))

    def convert(self, statement: ir.Cast | ir.Bitcast, value: Value) -> Value:
        source = statement.value.dtype
        target = statement.result.dtype
        if isinstance(statement, ir.Cast) and not target.is_float:
            number = as_static(value)
            if number is not None and target == BOOL:
                return self.apply("ne", source, number, StaticIndex(0))
            folded = _wrapped(number, target) if statement.overflow is Overflow.WRAP else None
            if folded is not None:
                return folded
        return of_array(self._emit(statement, (self.array(value, source),)))

    def negated(self, condition: Condition) -> Condition:
        if condition.is_always:
            return NEVER
        if condition is NEVER:
            return ALWAYS
        if len(condition.bounds) == 1 and not condition.flags:
            return Condition((-condition.bounds[0] + 1,))
        holds = as_static(condition)
        if holds is not None:
            return all_at_most_zero(holds)
        return Condition(flags=(self._compute("not", BOOL, self.array(condition, BOOL)),))

    def either(self, first: Condition, second: Condition) -> Condition:
        """Return the disjunction, by De Morgan's law. What the two share stays outside it, and so static."""
        if first is NEVER:
            return second
        if second is NEVER:
            return first
        shared = first.shared_with(second)
        neither = self.negated(first.beyond(shared)) & self.negated(second.beyond(shared))
        return shared & self.negated(neither)

    def select(self, condition: Condition, dtype: DType, chosen: Value, otherwise: Value) -> Value:
        if condition.is_always or chosen is otherwise:
            return chosen
        if condition is NEVER:
            return otherwise
        if isinstance(chosen, Condition) and isinstance(otherwise, Condition):
            if otherwise.implies(condition):  # as in `a and b`
                return condition & chosen
            return self.either(condition & chosen, self.negated(condition) & otherwise)
        if isinstance(chosen, StaticIndex) and isinstance(otherwise, StaticIndex):
            if chosen.equals(otherwise):
                return chosen
            holds = as_static(condition)
            change = None if holds is None else mapped(np.multiply, holds, chosen - otherwise)
            if change is not None:
                return otherwise + change
        parts = (self.array(condition, BOOL), self.array(chosen, dtype), self.array(otherwise, dtype))
        result = Array(dtype, union(*(part.axes for part in parts)))
        self.body.append(nodes.Select(result, *parts))
        return result

    def _compare(self, op: str, left: StaticIndex, right: StaticIndex) -> Condition:
        """Return a comparison, without what the mask already decides."""
        holds = Condition(_BOUNDS[op](left - right))
        return NEVER if (self.mask & holds) is NEVER else holds.beyond(self.mask)

    def _compute(self, op: str, dtype: DType, *operands: Array) -> Array:
        return self._emit(ir.Apply(self.at, ir.Var(dtype), op, ()), operands)

    def _emit(self, statement: ir.Apply | ir.Cast | ir.Bitcast, operands: tuple[Array, ...]) -> Array:
        # Only floats need a mask: junk in an inactive lane must not ask for the exact path.
        mask = self.mask_array(self.mask) if operands[0].dtype.is_float else None
        result = Array(statement.result.dtype, union(*(operand.axes for operand in operands)))
        self.body.append(nodes.Compute(result, statement, operands, mask))
        return result


def of_array(array: Array) -> Value:
    return Condition(flags=(array,)) if array.dtype == BOOL else array


def as_static(value: Value) -> StaticIndex | None:
    """Return a value as a static index if it is one, or is a condition that can be one of 0 and 1."""
    if isinstance(value, StaticIndex):
        return value
    if isinstance(value, Array) or value.flags:
        return None
    return mapped(lambda *bounds: functools.reduce(operator.and_, (b <= 0 for b in bounds), 1), *value.bounds)


def _wrapped(number: StaticIndex | None, dtype: DType) -> StaticIndex | None:
    """Return the number wrapped around to `dtype`, or None if the result would not be static."""
    if number is None or number.magnitude >= LARGEST:
        return None
    low, high = dtype.limits
    if low <= number.low and number.high <= high:
        return number
    return mapped(lambda values: values.astype(dtype.numpy), number) if dtype.bits < 64 else None


def _folded(op: str, dtype: DType, *operands: StaticIndex) -> StaticIndex | None:
    """Return the result of an integer op before it wraps around, or None to leave the op to run time."""
    match op, operands:
        case "neg", (a,):
            return -a
        case "abs", (a,):
            return mapped(np.abs, a)
        case "add", (a, b):
            return a + b
        case "sub", (a, b):
            return a - b
        case "mul", (a, b) if a.magnitude * b.magnitude < LARGEST:
            return _product(a, b)
        case "shl" | "shr", (a, b) if b.low >= 0 and b.high < min(dtype.bits, _MAX_SHIFT):
            power = mapped(lambda counts: 1 << counts, b)
            scaling = "mul" if op == "shl" else "floordiv"
            return None if power is None else _folded(scaling, dtype, a, power)
        case "floordiv" | "mod", (a, b) if b.low > 0:
            return _division(op, a, b)
        case "minnum" | "maxnum", (a, b):
            return _extremum(op, a, b)
        case "and", (a, b) if b.is_constant and b.base >= 0 and (b.base + 1).bit_count() == 1:
            return _division("mod", a, b + 1)  # a mask of the low bits
        case "and" | "or" | "xor", (a, b):
            return mapped(_BITWISE[op], a, b)
    return None


def _product(a: StaticIndex, b: StaticIndex) -> StaticIndex | None:
    if b.is_constant:
        return a * b.base
    if a.is_constant:
        return b * a.base
    return mapped(np.multiply, a, b)


def _division(op: str, a: StaticIndex, b: StaticIndex) -> StaticIndex | None:
    if not b.is_constant:
        return mapped(np.floor_divide if op == "floordiv" else np.mod, a, b)
    parts = divided(a, b.base)
    if parts is None:
        return None
    quotient, remainder = parts
    return quotient if op == "floordiv" else remainder


def _extremum(op: str, a: StaticIndex, b: StaticIndex) -> StaticIndex | None:
    """Return the minimum or maximum. It goes by the difference, in which the tables of both cancel."""
    is_maximum = op == "maxnum"
    difference = a - b
    if difference.low >= 0:
        return a if is_maximum else b
    if difference.high <= 0:
        return b if is_maximum else a
    extremum = np.maximum if is_maximum else np.minimum
    excess = mapped(lambda values: extremum(values, 0), difference)
    return None if excess is None else b + excess
