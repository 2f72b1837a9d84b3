"""Computes with values that may be known, and adds a node only for those that are not."""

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
from npujax.simt.dense.conditions import ALWAYS, NEVER, Array, Condition
from npujax.simt.dense.indices import LARGEST, StaticIndex, divided, mapped, union

Value = StaticIndex | Condition | Array  # a boolean is always a `Condition`

_BOUNDS: dict[str, Callable[[StaticIndex], tuple[StaticIndex, ...]]] = {  # of the difference of the operands
    "le": lambda d: (d,),
    "lt": lambda d: (d + 1,),
    "ge": lambda d: (-d,),
    "gt": lambda d: (-d + 1,),
    "eq": lambda d: (d, -d),
}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@dataclass
class Values:
    """The nodes so far, and the lanes that are active. What is said of a value holds only for those."""

    at: Location
    mask: Condition = ALWAYS
    body: list[nodes.Node] = field(default_factory=list)
    masks: dict[Condition, Array] = field(default_factory=dict)  # those that have been computed

    def constant(self, value: ir.Const) -> Value:
        if value.dtype == BOOL:
            return ALWAYS if value.value else NEVER
        if not value.dtype.is_float and abs(value.value) < LARGEST:
            return StaticIndex(int(value.value))
        self.body.append(nodes.Constant(result := Array(value.dtype), value))
        return result

    def array(self, value: Value, dtype: DType) -> Array:
        if isinstance(value, Array):
            return value
        if isinstance(value, StaticIndex):
            result = Array(dtype, tuple(axis for axis in value.axes if not axis.is_serial))
            self.body.append(nodes.Constant(result, value))
            return result
        flags = list(value.flags)
        for bound in value.bounds or (() if flags else (StaticIndex(0),)):
            kind = I32 if bound.magnitude < 2**31 else I64
            flags.append(
                self._computed("le", BOOL, self.array(bound, kind), self.array(StaticIndex(0), kind))
            )
        return functools.reduce(functools.partial(self._computed, "and", BOOL), flags)

    def flag(self, condition: Condition) -> Array | None:
        if not condition.is_always and condition not in self.masks:
            self.masks[condition] = self.array(condition, BOOL)
        return self.masks.get(condition)

    def apply(self, op: str, dtype: DType, *operands: Value, result: DType | None = None) -> Value:
        if all(isinstance(operand, Condition) for operand in operands) and op in ("and", "or", "not"):
            logic: dict[str, Any] = {"and": operator.and_, "or": self.either, "not": self.negated}
            return logic[op](*operands)
        numbers = [operand for operand in operands if isinstance(operand, StaticIndex)]
        if len(numbers) == len(operands) == 2 and (op in _BOUNDS or op == "ne"):
            holds = self._settled(Condition(_BOUNDS.get(op, _BOUNDS["eq"])(numbers[0] - numbers[1])))
            return self.negated(holds) if op == "ne" else holds
        if len(numbers) == len(operands) and (known := _fitted(_integer(op, dtype, *numbers), dtype)):
            return known
        return of_array(self._computed(op, result or dtype, *(self.array(x, dtype) for x in operands)))

    def convert(self, statement: ir.Cast | ir.Bitcast, value: Value) -> Value:
        source, target = statement.value.dtype, statement.result.dtype
        if isinstance(statement, ir.Cast) and not target.is_float:
            number = as_number(value)
            if number is not None and target == BOOL:
                return self.apply("ne", source, number, StaticIndex(0))
            if statement.overflow is Overflow.WRAP and (known := _fitted(number, target)):
                return known
        operand = self.array(value, source)
        mask = self.flag(self.mask) if source.is_float else None
        result = Array(target, union(operand.axes))
        self.body.append(nodes.Compute(result, statement, (operand,), mask))
        return of_array(result)

    def _computed(self, op: str, dtype: DType, *operands: Array) -> Array:
        mask = self.flag(self.mask) if operands[0].dtype.is_float else None
        result = Array(dtype, union(*(operand.axes for operand in operands)))
        statement = ir.Apply(self.at, ir.Var(dtype), op, ())
        self.body.append(nodes.Compute(result, statement, operands, mask))
        return result

    def _settled(self, condition: Condition) -> Condition:
        return NEVER if self.mask & condition is NEVER else condition.beyond(self.mask)

    def negated(self, condition: Condition) -> Condition:
        if condition.is_always or condition is NEVER:
            return NEVER if condition.is_always else ALWAYS
        if len(condition.bounds) == 1 and not condition.flags:
            return Condition((-condition.bounds[0] + 1,))
        if (number := as_number(condition)) is not None:
            return ALWAYS & Condition((number,))
        return Condition(flags=(self._computed("not", BOOL, self.array(condition, BOOL)),))

    def either(self, a: Condition, b: Condition) -> Condition:
        if NEVER in (a, b):
            return a if b is NEVER else b
        shared = a.shared_with(b)
        return shared & self.negated(self.negated(a.beyond(shared)) & self.negated(b.beyond(shared)))

    def select(self, condition: Condition, dtype: DType, chosen: Value, otherwise: Value) -> Value:
        if condition.is_always or condition is NEVER or chosen is otherwise:
            return chosen if condition.is_always else otherwise
        if isinstance(chosen, Condition) and isinstance(otherwise, Condition):
            if otherwise.implies(condition):  # as in `a and b`
                return condition & chosen
            return self.either(condition & chosen, self.negated(condition) & otherwise)
        if isinstance(chosen, StaticIndex) and isinstance(otherwise, StaticIndex):
            difference, holds = chosen - otherwise, as_number(condition)
            if difference.equals(StaticIndex(0)):
                return chosen
            if holds is not None and (step := mapped(np.multiply, holds, difference)) is not None:
                return otherwise + step
        parts = (self.array(condition, BOOL), self.array(chosen, dtype), self.array(otherwise, dtype))
        result = Array(dtype, union(*(part.axes for part in parts)))
        self.body.append(nodes.Select(result, *parts))
        return result


def of_array(array: Array) -> Value:
    return Condition(flags=(array,)) if array.dtype == BOOL else array


def as_number(value: Value) -> StaticIndex | None:
    """A known integer, or a known condition as 0 and 1."""
    if not isinstance(value, Condition):
        return value if isinstance(value, StaticIndex) else None
    if value.flags:
        return None
    return mapped(lambda *bounds: functools.reduce(operator.and_, (b <= 0 for b in bounds), 1), *value.bounds)


def _fitted(number: StaticIndex | None, dtype: DType) -> StaticIndex | None:
    """The number, wrapped around to `dtype`."""
    if number is None or number.magnitude >= LARGEST:
        return None
    low, high = dtype.limits
    if low <= number.low and number.high <= high:
        return number
    return mapped(lambda values: values.astype(dtype.numpy), number) if dtype.bits < 64 else None


def _integer(
    op: str, dtype: DType, a: StaticIndex, b: StaticIndex | None = None, *_: StaticIndex
) -> StaticIndex | None:
    """The result before it wraps around; None leaves the op to run time."""
    if b is None:
        return -a if op == "neg" else mapped(np.abs, a) if op == "abs" else None
    if op in ("add", "sub"):
        return a + b if op == "add" else a - b
    if op in ("shl", "shr") and b.low >= 0 and b.high < min(dtype.bits, 48):
        power = mapped(lambda counts: 1 << counts, b)
        return None if power is None else _integer("mul" if op == "shl" else "floordiv", dtype, a, power)
    if op == "mul" and a.magnitude * b.magnitude < LARGEST:
        return a * b.base if not b.terms else b * a.base if not a.terms else mapped(np.multiply, a, b)
    if op == "and" and not b.terms and b.base >= 0 and not b.base & b.base + 1:
        op, b = "mod", b + 1
    if op in ("floordiv", "mod") and b.low > 0:
        if b.terms:
            return mapped(np.floor_divide if op == "floordiv" else np.mod, a, b)
        parts = divided(a, b.base)
        return None if parts is None else parts[op == "mod"]
    if op in ("minnum", "maxnum"):
        difference = a - b
        if difference.low >= 0 or difference.high <= 0:
            return a if (difference.low >= 0) == (op == "maxnum") else b
        excess = mapped(lambda values: (np.maximum if op == "maxnum" else np.minimum)(values, 0), difference)
        return None if excess is None else b + excess
    return mapped(_BITWISE[op], a, b) if op in _BITWISE else None
