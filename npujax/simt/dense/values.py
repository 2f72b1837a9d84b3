"""The arithmetic of the partial evaluator: it folds what is static, and emits a node for anything else.

A value is a static index, a condition or a run-time array. So `thread * 4 + 1` emits nothing, and neither
does `thread < n` for a static `n`, while `x[thread] + 1` emits a `Compute`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.modes import Overflow
from npujax.simt.dense import affine, nodes
from npujax.simt.dense.affine import Affine
from npujax.simt.dense.conditions import ALWAYS, NEVER, Array, Condition
from npujax.simt.dense.indices import LARGEST, Axes, StaticIndex, divided, mapped, union, without_serial
from npujax.simt.dense.lanes import Lanes
from npujax.simt.dense.proofs import highest, lowest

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
_LOGIC: dict[str, Callable[..., Condition]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_MAX_SHIFT = 48
_LONGEST_CONDITION = 24  # bounds and flags


class Division(NamedTuple):
    """A static index that the kernel divides by a constant. `layouts` splits axes to suit it."""

    dividend: StaticIndex
    divisor: int


@dataclass
class Emitter:
    """Collects nodes, and tracks the active lanes. A value that it returns is right only in active lanes."""

    at: Location
    lanes: Lanes = field(default_factory=lambda: Lanes(grid=()))
    mask: Condition = ALWAYS
    body: list[nodes.Node] = field(default_factory=list)
    divisions: list[Division] = field(default_factory=list)
    affine_forms: dict[Array, Affine] = field(default_factory=dict)  # of the integers that have one
    # For a comparison of such integers, the axes along which it holds everywhere if it does at both ends.
    monotone_flags: dict[Array, Axes] = field(default_factory=dict)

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
        result = Array(dtype, without_serial(value.axes))
        if isinstance(value, StaticIndex):
            self.body.append(nodes.Constant(result, value))
        else:
            self.body.append(nodes.Holds(result, value))
        return result

    def apply(self, op: str, dtype: DType, *operands: Value, result: DType | None = None) -> Value:
        """Apply an elementwise op to operands of `dtype`. That is also the default type of the result."""
        if all(isinstance(operand, Condition) for operand in operands) and op in _LOGIC:
            return self._kept_small(_LOGIC[op](*operands))
        static = [operand for operand in operands if isinstance(operand, StaticIndex)]
        if len(static) == len(operands):
            if op in _BOUNDS:
                return self._compare(op, *static)
            if op == "ne":
                return ~self._compare("eq", *static)
            folded = self._static_result(op, dtype, static)
            if folded is not None:
                return folded
        arrays = tuple(self.array(operand, dtype) for operand in operands)
        computed = self._emit(ir.Apply(self.at, ir.Var(result or dtype), op, ()), arrays)
        if _is_integer(dtype):
            forms = list(map(self.as_affine, operands))
            if op in ("lt", "le", "gt", "ge"):
                difference = affine.applied("sub", forms)
                self.monotone_flags[computed] = difference.monotone_axes if difference else ()
            else:
                self._remember(computed, affine.applied(op, forms))
        return of_array(computed)

    def as_affine(self, value: Value) -> Affine:
        """Return an integer in terms of the arrays that it is computed from."""
        assert not isinstance(value, Condition)
        known = self.affine_forms.get(value) if isinstance(value, Array) else None
        return known or Affine.of(value)

    def convert(self, statement: ir.Cast | ir.Bitcast, value: Value) -> Value:
        source = statement.value.dtype
        target = statement.result.dtype
        if isinstance(statement, ir.Cast) and not target.is_float and not isinstance(value, Array):
            number = value.as_index() if isinstance(value, Condition) else value
            if number is not None and target == BOOL:
                return self.apply("ne", source, number, StaticIndex(0))
            folded = self._wrapped(number, target) if statement.overflow is Overflow.WRAP else None
            if folded is not None:
                return folded
        converted = self._emit(statement, (self.array(value, source),))
        wraps = isinstance(statement, ir.Cast) and statement.overflow is Overflow.WRAP
        if wraps and _is_integer(source) and _is_integer(target):
            self._remember(converted, self.as_affine(value))
        return of_array(converted)

    def select(self, condition: Condition, dtype: DType, chosen: Value, otherwise: Value) -> Value:
        if condition.is_always or chosen is otherwise:
            return chosen
        if condition is NEVER:
            return otherwise
        if isinstance(chosen, Condition) and isinstance(otherwise, Condition):
            if otherwise.implies(condition):  # as in `a and b`
                return self._kept_small(condition & chosen)
            return self._kept_small((condition & chosen) | (~condition & otherwise))
        if isinstance(chosen, StaticIndex) and isinstance(otherwise, StaticIndex):
            if chosen.equals(otherwise):
                return chosen
            holds = condition.as_index()
            change = None if holds is None else mapped(np.multiply, holds, chosen - otherwise)
            if change is not None:
                return otherwise + change
        arms = (self.array(chosen, dtype), self.array(otherwise, dtype))
        result = Array(dtype, without_serial(union(condition.axes, *(arm.axes for arm in arms))))
        self.body.append(nodes.Select(result, condition, *arms))
        return result

    def _remember(self, array: Array, form: Affine | None) -> None:
        held = form and form.held_in(array.dtype)
        if held:
            self.affine_forms[array] = held

    def _kept_small(self, condition: Condition) -> Condition:
        """Return a long condition as one flag. An unrolled loop might double its length in each iteration."""
        if len(list(condition.parts())) <= _LONGEST_CONDITION:
            return condition
        return Condition(flags=(self.array(condition, BOOL),))

    def _compare(self, op: str, left: StaticIndex, right: StaticIndex) -> Condition:
        """Return a comparison, without what the mask already decides."""
        holds = Condition(tuple(map(self.lanes.bound, _BOUNDS[op](left - right))))
        return NEVER if (self.mask & holds) is NEVER else holds.beyond(self.mask)

    def _static_result(self, op: str, dtype: DType, operands: list[StaticIndex]) -> StaticIndex | None:
        op, operands = _as_arithmetic(op, dtype, operands)
        match op, operands:
            case "floordiv" | "mod", (dividend, divisor) if divisor.is_constant and divisor.base > 1:
                self.divisions.append(Division(dividend, divisor.base))
            case "minnum" | "maxnum", (a, b):
                is_less = self._compare("le", a, b)
                if is_less.is_always or self._compare("ge", a, b).is_always:
                    return a if is_less.is_always == (op == "minnum") else b
        return self._wrapped(_folded(op, *operands), dtype)

    def _wrapped(self, number: StaticIndex | None, dtype: DType) -> StaticIndex | None:
        """Return the number wrapped around to `dtype`, or None if the result would not be static."""
        if number is None or number.magnitude >= LARGEST:
            return None
        number = self.lanes.index(number)
        low, high = dtype.limits
        if low <= number.low and number.high <= high:
            return number
        if low <= lowest(number, self.mask.bounds) and highest(number, self.mask.bounds) <= high:
            return number  # as for an unsigned `i - 1` after `if i > 0`
        return mapped(lambda values: values.astype(dtype.numpy), number) if dtype.bits < 64 else None

    def _emit(self, statement: ir.Apply | ir.Cast | ir.Bitcast, operands: tuple[Array, ...]) -> Array:
        # Only floats need a mask: junk in an inactive lane must not ask for the exact path.
        active = self.mask if operands[0].dtype.is_float else ALWAYS
        result = Array(statement.result.dtype, union(*(operand.axes for operand in operands)))
        self.body.append(nodes.Compute(result, statement, operands, active))
        return result


def _is_integer(dtype: DType) -> bool:
    return dtype.kind in ("int", "uint")


def of_array(array: Array) -> Value:
    return Condition(flags=(array,)) if array.dtype == BOOL else array


def _as_arithmetic(op: str, dtype: DType, operands: list[StaticIndex]) -> tuple[str, list[StaticIndex]]:
    """Return a shift, a mask of the low bits or a truncating division as the arithmetic that it does."""
    match op, operands:
        case "shl" | "shr", (a, b) if b.low >= 0 and b.high < min(dtype.bits, _MAX_SHIFT):
            power = mapped(lambda counts: 1 << counts, b)
            if power is not None:
                return ("mul" if op == "shl" else "floordiv"), [a, power]
        case "and", (a, b) if b.is_constant and b.base >= 0 and (b.base + 1).bit_count() == 1:
            return "mod", [a, b + 1]
        case "div" | "rem", (a, b) if a.low >= 0:
            return ("floordiv" if op == "div" else "mod"), operands
    return op, operands


def _folded(op: str, *operands: StaticIndex) -> StaticIndex | None:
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
        case "floordiv" | "mod", (a, b) if b.low > 0:
            return _division(op, a, b)
        case "minnum" | "maxnum", (a, b):
            return _extremum(op, a, b)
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
    extremum = np.maximum if op == "maxnum" else np.minimum
    excess = mapped(lambda values: extremum(values, 0), a - b)
    return None if excess is None else b + excess
