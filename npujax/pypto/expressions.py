"""Reads expressions. Each gives a scalar, a tuple, one of the `objects`, or a captured Python value."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npujax.diagnostics import did_you_mean
from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, I64, U32
from npujax.pypto import aggregates, host_calls, joins, refusals, scalars, tiles, transfers
from npujax.pypto.aggregates import Struct, StructArray, StructField, Tiling
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.divisions import marking_divisions
from npujax.pypto.groups import Group
from npujax.pypto.objects import Range, TensorValue, TileGroup, TileValue, Unusable, Xyz, declared_type
from npujax.pypto.source import SimtFunction, Source
from npujax.pypto.terms import Term
from npujax.pypto.types import DataType, Ptr, Scalar, StorageType, Tensor, Tile


@dataclasses.dataclass(frozen=True)
class PendingLaunch:
    """`function[extents]`, waiting for its arguments."""

    KIND = "a SIMT entry"
    function: SimtFunction
    extents: Any


@dataclasses.dataclass(frozen=True)
class Method:
    KIND = "a method"
    name: str
    handler: Callable[..., Any]


class ExpressionReader(ABC):
    """Emits the expressions of one function. `constants` are the launch's tiling key and dtypes."""

    def __init__(self, build: Builder, source: Source, constants: dict[str, Any]) -> None:
        self.build = build
        self.source = source
        self.constants = constants
        self.names: dict[str, Any] = {}  # the parameters and local variables
        self.captured = source.captured

    @abstractmethod
    def call(self, node: ast.Call, may_be_none: bool) -> Any:
        """Emit a call, and return its result."""

    def evaluate(self, node: ast.expr, may_be_none: bool = False) -> Any:
        """Emit an expression and return its value. Only with `may_be_none` may a `pl` call give none."""
        with self.build.located(self.source.locate(node)):
            match node:
                case ast.Constant(value):
                    return scalars.literal(self.build, value)
                case ast.Name(name):
                    return self._name(name)
                case ast.Tuple(items) | ast.List(items):
                    return tuple(self.items(items))
                case ast.Attribute(owner, name):
                    return self._attribute(self.evaluate(owner), name, ast.unparse(owner))
                case ast.Subscript(ast.Attribute(attr="shape") as owner, index):
                    axis = scalars.constant(self.build, self.evaluate(index), "the axis of a shape")
                    return self.subscript(self.evaluate(owner), ir.Const(axis, I64))
                case ast.Subscript(owner, index):
                    return self.subscript(self.evaluate(owner), self.evaluate(index))
                case ast.UnaryOp(op, operand):
                    return scalars.unary(self.build, op, self.evaluate(operand))
                case ast.BinOp(left, op, right):
                    return self.binary(op, self.evaluate(left), self.evaluate(right))
                case ast.BoolOp(op, operands):
                    lazy_operands = [partial(self.evaluate, operand) for operand in operands]
                    return self._short_circuit(lazy_operands, is_and=isinstance(op, ast.And))
                case ast.Compare(left, ops, rights):
                    return self._compare(self.evaluate(left), ops, rights)
                case ast.IfExp():
                    return self._conditional(node)
                case ast.Call():
                    return self.call(node, may_be_none)
                case ast.ListComp(item, [generator]) | ast.GeneratorExp(item, [generator]):
                    return self._comprehension(item, generator)
                case ast.Slice(lower, upper, step):
                    return slice(*(self.evaluate(part) if part else None for part in (lower, upper, step)))
            raise refusals.unsupported_syntax(self.build, node)

    def items(self, nodes: list[ast.expr]) -> list[Any]:
        """Evaluate the items of a list or the positional arguments of a call, and unpack those with `*`."""
        result = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                result.append(self.evaluate(node))
                continue
            unpacked = self.evaluate(node.value)
            if not isinstance(unpacked, tuple):
                raise self.build.refuse("type", f"* unpacks a list or tuple, not {scalars.kind_of(unpacked)}")
            result += unpacked
        return result

    def condition(self, node: ast.expr) -> ir.Value:
        return scalars.truth(self.build, self.evaluate(node))

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        match left, op, right:
            case tuple(), ast.Add(), tuple():
                return left + right
            case tuple(), ast.Mult(), _:
                copies = scalars.constant(self.build, right, "the factor of a list")
                self.build.count(len(left) * max(copies, 0))
                return left * copies
        if type(op) not in scalars.OPERATORS:
            raise self.build.refuse("syntax", "a kernel cannot contain this operator")
        with marking_divisions(self.build):
            return scalars.binary(self.build, scalars.OPERATORS[type(op)], left, right)

    def subscript(self, owner: Any, index: Any) -> Any:
        build = self.build
        parts = scalars.as_tuple(index)
        match owner:
            case Choice():
                return self.for_each_option(owner, lambda option: self.subscript(option, index))
            case TileValue() if not build.in_simt and any(isinstance(part, slice) for part in parts):
                return tiles.sub_view(build, owner, parts)
            case TensorValue() | TileValue():
                return transfers.read_element(build, owner, index)
            case StructField():
                return owner.read(build, index)
            case StructArray(name, records):
                return Struct(name, records, aggregates.checked_index(build, name, index, len(records)))
            case TileGroup():
                return tiles.group_slot(build, owner, index)
            case SimtFunction():
                return PendingLaunch(owner, index)
            case tuple() if not isinstance(owner, Xyz):
                return self._tuple_item(owner, scalars.integer(build, index, "an index"))
            case type() if owner in (Tensor, Tile, Ptr, Scalar):  # in the annotation of a variable
                return owner.__class_getitem__(host_calls.python_value(index))
            case dict():
                key = index.value if isinstance(index, ir.Const) else index
                if key in owner:
                    return scalars.literal(build, owner[key])
        raise build.refuse("type", f"{scalars.kind_of(owner)} cannot be indexed in this way")

    def _tuple_item(self, items: tuple[Any, ...], index: ir.Value) -> Any:
        build = self.build
        lowest = -len(items) if isinstance(index, ir.Const) else 0  # only a constant counts from the end
        message = f"index {{}} is outside a tuple of {len(items)} items"
        in_range = build.within(index, lowest, len(items) - 1)
        build.require(in_range, "out-of-bounds", message, (index,), index_rank=1)
        if isinstance(index, ir.Const):
            return items[int(index.value)]
        return self._chosen_item(items, index)

    def _chosen_item(self, items: tuple[Any, ...], index: ir.Value) -> Any:
        """Return the item at a run-time index, which is in range."""
        build = self.build
        result = joins.joined(items, joins.same_type, "its items")
        if isinstance(result, Unusable):
            raise build.refuse("type", "a run-time index needs a tuple whose items have one type")
        joins.declare(build, result, items[0])
        for number, item in enumerate(items):
            with build.when(Term(build, index).equals(number).value):
                joins.assign(build, result, item)
        return result

    def _comprehension(self, item: ast.expr, generator: ast.comprehension) -> tuple[Any, ...]:
        """Return the items of `[item for name in ...]`, which is unrolled."""
        build = self.build
        sequence = self.sequence(generator.iter)
        if generator.ifs or not isinstance(generator.target, ast.Name) or not isinstance(sequence, tuple):
            message = "a comprehension must be `[... for name in ...]`, over a list or a constant range"
            raise build.refuse("syntax", message)
        outer_names = self.names
        items = []
        for value in sequence:
            self.names = outer_names | {generator.target.id: value}
            items.append(self.evaluate(item))
        self.names = outer_names
        return tuple(items)

    def sequence(self, node: ast.expr) -> Any:
        """Evaluate an expression where Python's `range` is allowed, and gives a tuple."""
        match node:
            case ast.Call(ast.Name() as function, parts, []) if self.evaluate(function) is builtins.range:
                return self._constant_range(self.items(parts))
        return self.evaluate(node)

    def _constant_range(self, arguments: list[Any]) -> Any:
        build = self.build
        bounds = [scalars.constant(build, argument, "a bound of range") for argument in arguments]
        try:
            numbers = range(*bounds)
        except (TypeError, ValueError) as problem:
            raise build.refuse("type", str(problem)) from None
        build.count(len(numbers))
        return scalars.literal(build, tuple(numbers))

    def _name(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            if isinstance(value, Unusable):
                raise self.build.refuse("type", f"{name} cannot be used here: {value.reason}")
            return value
        for outside in (self.constants, self.captured):
            if name in outside:
                return scalars.literal(self.build, outside[name])
        hint = did_you_mean(name, self.names)
        raise self.build.refuse("syntax", f"{name} is not defined", help=hint, subcode="undefined-name")

    def _attribute(self, owner: Any, name: str, spelled: str) -> Any:
        build = self.build
        match owner, name:
            case Choice([TileGroup(), *_]), _ if name in tiles.GROUP_METHODS:
                return Method(f"{spelled}.{name}", partial(self._call_chosen_group, owner, name))
            case Choice([first, *_]), "dtype":
                return self._attribute(first, name, spelled)
            case Choice(), _:
                return self.for_each_option(owner, lambda option: self._attribute(option, name, spelled))
            case tuple(), _ if name in getattr(owner, "_fields", ()):
                return getattr(owner, name)
            case TensorValue(counts_bytes=True), "shape":
                return owner.sizes
            case TensorValue() | TileValue(), "shape":
                return tiles.shape_of(build, owner)
            case TensorValue() | TileValue(), "dtype":
                return declared_type(owner)
            case Struct(), _:
                field = aggregates.field(build, owner, name)
                return field.read(build) if field.length is None else field
            case Tiling(fields), _ if name in fields:
                return fields[name]
            case DataType() | StorageType(), _ if callable(getattr(owner, name, None)):
                return getattr(owner, name)
            case ir.Const(is_literal=True), "value":  # of an IntEnum's member
                return owner
            case TileValue(), "valid_shape":
                dtype = U32 if build.in_simt else I64
                return tuple(build.convert(size, dtype) for size in tiles.region(build, owner).valid)
            case Group(), _ if name in owner.methods:
                return Method(f"{spelled}.{name}", getattr(owner, name))
            case TileGroup(), _ if name in tiles.GROUP_METHODS:
                return Method(f"{spelled}.{name}", partial(tiles.GROUP_METHODS[name], owner))
        if isinstance(owner, ir.Value | tuple) or inspect.getattr_static(owner, "KIND", None):
            raise build.refuse("type", f"{spelled} has no attribute {name}")
        if not hasattr(owner, name):
            hint = did_you_mean(name, dir(owner))
            raise build.refuse("syntax", f"{spelled} has no attribute {name}", help=hint)
        return scalars.literal(build, getattr(owner, name))

    def _call_chosen_group(self, groups: Choice, method: str, build: Builder) -> Any:
        return self.for_each_option(groups, lambda group: tiles.GROUP_METHODS[method](group, build))

    def for_each_option(self, choice: Choice, use: Callable[[Any], Any], first: int = 0) -> Any:
        """Emit a branch that uses whichever option is chosen, from the `first` on, and return the result."""
        build = self.build
        if first == len(choice.options) - 1:
            return use(choice.options[first])
        arms: list[list[ir.Statement]] = [[], []]
        with build.into(arms[0]):
            if_chosen = use(choice.options[first])
        with build.into(arms[1]):
            otherwise = self.for_each_option(choice, use, first + 1)
        result = self.merge(arms, [if_chosen, otherwise], joins.arithmetic_type)
        if isinstance(result, Unusable):
            raise build.refuse("type", result.reason)
        build.emit(ir.If, Term(build, choice.index).equals(first).value, *map(tuple, arms))
        return result

    def _short_circuit(self, operands: Sequence[Callable[[], Any]], is_and: bool) -> ir.Value:
        """Emit `and` or `or`. Each operand is evaluated only where those before it leave the result open."""
        build = self.build
        first = scalars.truth(build, operands[0]())
        deciding = FALSE if is_and else TRUE
        if len(operands) == 1 or first == deciding:
            return first
        if isinstance(first, ir.Const):
            return self._short_circuit(operands[1:], is_and)
        result = build.copy(first)
        with build.into([]) as rest:
            build.emit(ir.Assign, result, self._short_circuit(operands[1:], is_and))
        if is_and:
            build.emit(ir.If, first, tuple(rest))
        else:
            build.emit(ir.If, first, (), tuple(rest))
        return result

    def _compare(self, left: Any, ops: list[ast.cmpop], rights: list[ast.expr]) -> ir.Value:
        """Emit a chain of comparisons: `a < b < c` is `a < b and b < c`."""
        right = self.evaluate(rights[0])
        first = self._relation(ops[0], left, right)
        if len(ops) == 1:
            return first
        rest = partial(self._compare, right, ops[1:], rights[1:])
        return self._short_circuit([lambda: first, rest], is_and=True)

    def _relation(self, op: ast.cmpop, left: Any, right: Any) -> ir.Value:
        if isinstance(op, ast.In | ast.NotIn):
            found = self._contains(right, left)
            return found if isinstance(op, ast.In) else scalars.unary(self.build, ast.Not(), found)
        if isinstance(op, ast.Is | ast.IsNot) and (left is None or right is None):
            is_equal = left is right
        elif isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot) and _python_can_compare(left, right):
            is_equal = left == right
        else:
            return self.binary(op, left, right)
        wants_equal = isinstance(op, ast.Eq | ast.Is)
        return ir.Const(is_equal == wants_equal, BOOL)

    def _contains(self, items: Any, value: Any) -> ir.Value:
        build = self.build
        if isinstance(items, Range):
            number = Term(build, scalars.integer(build, value, "what is looked for in a range"))
            if items.is_negated:
                number *= -1
            on_step = ((number - items.start) % items.step).equals(0)
            return ((number >= items.start) & (number < items.stop) & on_step).value
        if not isinstance(items, tuple):
            raise build.refuse("unsupported", "`in` needs a tuple, a list or a pl.range")
        found = Term(build, FALSE)
        for item in items:
            found |= self._relation(ast.Eq(), value, item)
        return found.value

    def _conditional(self, node: ast.IfExp) -> Any:
        build = self.build
        condition = self.condition(node.test)
        if isinstance(condition, ir.Const):
            return self.evaluate(node.body if condition.value else node.orelse)
        arms: list[list[ir.Statement]] = [[], []]
        values = []
        for arm, expression in zip(arms, (node.body, node.orelse), strict=True):
            with build.into(arm):
                values.append(self.evaluate(expression))
        result = self.merge(arms, values, joins.arithmetic_type)
        if isinstance(result, Unusable):
            raise build.refuse("type", result.reason)
        build.emit(ir.If, condition, *map(tuple, arms))
        return result

    def merge(
        self,
        arms: list[list[ir.Statement]],
        values: list[Any],
        common_type: joins.CommonType,
        name: str | None = None,
    ) -> Any:
        """Return one value for those with which the arms of a branch end, and assign it in each arm."""
        what = f"the arms of the branch at line {self.build.at.line}"
        result = joins.joined(values, common_type, what, name)
        for arm, value in zip(arms, values, strict=True):
            with self.build.into(arm):
                joins.assign(self.build, result, value)
        return result


def _python_can_compare(left: Any, right: Any) -> bool:
    """Whether Python's `==` gives the answer, as it does for strings, dtypes and members of enumerations."""
    values = (left, right)
    if any(isinstance(x, ir.Value | tuple | TensorValue | TileValue | np.ndarray) for x in values):
        return False
    return left is None or right is None or not any(map(joins.is_known_only_at_run_time, values))
