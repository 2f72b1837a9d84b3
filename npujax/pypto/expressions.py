"""Reads expressions. Each gives a scalar, a tuple, one of the `objects`, or a captured Python value."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from npujax.diagnostics import did_you_mean
from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, I64, U32
from npujax.pypto import aggregates, host_calls, intrinsics, joins, scalars, tiles, transfers
from npujax.pypto.aggregates import Struct, StructArray, Tiling, Variables
from npujax.pypto.builder import Builder
from npujax.pypto.divisions import marking_divisions
from npujax.pypto.objects import Range, TensorValue, TileGroup, TileValue, Unusable, Xyz
from npujax.pypto.source import SimtFunction, Source
from npujax.pypto.terms import Term
from npujax.pypto.types import FP4, DataType, Intrinsic, TileType


@dataclasses.dataclass(frozen=True)
class _Entry:
    """`function[extents]`, waiting for its arguments."""

    KIND = "a SIMT entry"
    function: SimtFunction
    extents: Any


@dataclasses.dataclass(frozen=True)
class _Method:
    KIND = "a method"
    name: str
    handler: Callable[..., Any]


class ExpressionReader(ABC):
    def __init__(self, build: Builder, source: Source, constants: dict[str, Any]) -> None:
        self.build, self.source, self.constants = build, source, constants
        self.names: dict[str, Any] = {}
        self.captured = source.captured

    @abstractmethod
    def inline(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def inline_python(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def launch(self, function: Any, extents: Any, arguments: list[Any], keywords: dict[str, Any]) -> None: ...

    def evaluate(self, node: ast.expr, is_statement: bool = False) -> Any:
        with self.build.located(self.source.locate(node)):
            match node:
                case ast.Constant(value):
                    return scalars.literal(self.build, value)
                case ast.Name(name):
                    return self._name(name)
                case ast.Tuple(items) | ast.List(items):
                    return tuple(map(self.evaluate, items))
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
                    return self._short_circuit(
                        isinstance(op, ast.And), [partial(self.evaluate, x) for x in operands]
                    )
                case ast.Compare(left, ops, rights):
                    return self._compare(self.evaluate(left), ops, rights)
                case ast.IfExp():
                    return self._conditional(node)
                case ast.Call():
                    return self._call(node, is_statement)
                case ast.Slice(lower, upper, step):
                    return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            raise self.build.refuse("syntax", f"a kernel cannot contain `{ast.unparse(node)}`")

    def binary(self, op: ast.AST, left: Any, right: Any) -> ir.Value:
        if type(op) not in scalars.OPERATORS:
            raise self.build.refuse("syntax", "a kernel cannot contain this operator")
        with marking_divisions(self.build):
            return scalars.binary(self.build, scalars.OPERATORS[type(op)], left, right)

    def subscript(self, owner: Any, index: Any) -> Any:
        build = self.build
        parts = index if isinstance(index, tuple) else (index,)
        match owner:
            case TileValue() if build.threads is None and any(isinstance(part, slice) for part in parts):
                return tiles.sub_view(build, owner, parts)
            case TensorValue() | TileValue():
                return transfers.read_element(build, owner, index)
            case Variables():
                return owner.read(build, index)
            case StructArray(name, records):
                return Struct(name, records, aggregates.checked_index(build, name, index, len(records)))
            case TileGroup():
                return tiles.group_slot(build, owner, index)
            case SimtFunction():
                return _Entry(owner, index)
            case tuple() if not isinstance(owner, Xyz):
                return self._item(owner, scalars.integer(build, index, "an index"))
            case dict() if (key := index.value if isinstance(index, ir.Const) else index) in owner:
                return scalars.literal(build, owner[key])
        raise build.refuse("type", f"{scalars.kind_of(owner)} cannot be indexed in this way")

    def _item(self, items: tuple[Any, ...], index: ir.Value) -> Any:
        build, is_constant = self.build, isinstance(index, ir.Const)
        message = f"index {{}} is outside a tuple of {len(items)} items"
        in_range = build.within(index, -len(items) * is_constant, len(items) - 1)
        build.require(in_range, "out-of-bounds", message, (index,), index_rank=1)
        if isinstance(index, ir.Const):
            return items[int(index.value)]
        result = joins.joined(items, lambda a, b: a if a == b else None, "its items")
        if isinstance(result, Unusable):
            raise build.refuse("type", "a run-time index needs a tuple whose items have one type")
        for number, item in enumerate(items):
            with build.into([]) as arm:
                joins.assign(build, result, item)
            build.emit(ir.If, Term(build, index).equals(number).value, tuple(arm))
        return result

    def _name(self, name: str) -> Any:
        if name in self.names:
            if isinstance(value := self.names[name], Unusable):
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
            case tuple(), _ if name in getattr(owner, "_fields", ()):
                return getattr(owner, name)
            case TensorValue() | TileValue(), "shape":
                return tiles.shape_of(build, owner.sizes, owner.is_packed)
            case TensorValue() | TileValue(), "dtype":
                return FP4 if owner.is_packed else DataType.of(owner.view.dtype)
            case Struct(), _:
                variables = aggregates.field(build, owner, name)
                return variables.read(build) if variables.length is None else variables
            case Tiling(fields), _ if name in fields:
                return fields[name]
            case DataType(), _ if callable(getattr(owner, name, None)):
                return getattr(owner, name)
            case ir.Const(is_literal=True), "value":  # of an IntEnum's member
                return owner
            case TileValue(), "valid_shape":
                dtype = U32 if build.threads else I64
                return tuple(build.convert(size, dtype) for size in tiles.region(build, owner).valid)
            case TileGroup(), _ if name in tiles.GROUP_METHODS:
                return _Method(f"{spelled}.{name}", partial(tiles.GROUP_METHODS[name], owner))
        if isinstance(owner, ir.Value | tuple) or hasattr(owner, "KIND"):
            raise build.refuse("type", f"{spelled} has no attribute {name}")
        if not hasattr(owner, name):
            raise build.refuse(
                "syntax", f"{spelled} has no attribute {name}", help=did_you_mean(name, dir(owner))
            )
        value = getattr(owner, name)
        if isinstance(value, Intrinsic) and not value.supported:
            raise build.refuse("unsupported", f"pl.{value.name} is not supported")
        return scalars.literal(build, value)

    def _short_circuit(self, is_and: bool, operands: list[Callable[[], Any]]) -> ir.Value:
        build = self.build
        first = scalars.truth(build, operands[0]())
        if len(operands) == 1 or first == (FALSE if is_and else TRUE):
            return first
        if isinstance(first, ir.Const):
            return self._short_circuit(is_and, operands[1:])
        result = build.copy(first)
        with build.into([]) as rest:
            build.emit(ir.Assign, result, self._short_circuit(is_and, operands[1:]))
        build.emit(ir.If, first, *((tuple(rest), ()) if is_and else ((), tuple(rest))))
        return result

    def _compare(self, left: Any, ops: list[ast.cmpop], rights: list[ast.expr]) -> ir.Value:
        right = self.evaluate(rights[0])
        first = self._relation(ops[0], left, right)
        if len(ops) == 1:
            return first
        return self._short_circuit(True, [lambda: first, lambda: self._compare(right, ops[1:], rights[1:])])

    def _relation(self, op: ast.cmpop, left: Any, right: Any) -> ir.Value:
        if isinstance(op, ast.In | ast.NotIn):
            found = self._contains(right, left)
            return found if isinstance(op, ast.In) else scalars.unary(self.build, ast.Not(), found)
        if isinstance(op, ast.Is | ast.IsNot) and (left is None or right is None):
            return ir.Const((left is right) == isinstance(op, ast.Is), BOOL)
        captured = not any(
            isinstance(x, ir.Value | tuple | TensorValue | TileValue | np.ndarray) for x in (left, right)
        )
        if captured and isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
            return ir.Const((left == right) == isinstance(op, ast.Eq | ast.Is), BOOL)
        return self.binary(op, left, right)

    def _contains(self, items: Any, value: Any) -> ir.Value:
        build = self.build
        if isinstance(items, Range):
            number = Term(build, scalars.integer(build, value, "what is looked for in a range"))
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
        condition = scalars.truth(build, self.evaluate(node.test))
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

    def merge(self, arms: list[list[ir.Statement]], values: list[Any], common: Callable[..., Any]) -> Any:
        """One value for the two that the arms of a branch end with. `common` picks the type of scalars."""
        result = joins.joined(values, common, f"the arms of the branch at line {self.build.at.line}")
        for arm, value in zip(arms, values, strict=True):
            with self.build.into(arm):
                joins.assign(self.build, result, value)
        return result

    def _call(self, node: ast.Call, is_statement: bool) -> Any:
        build, function = self.build, self.evaluate(node.func)
        if any(isinstance(x, ast.Starred) for x in node.args) or any(k.arg is None for k in node.keywords):
            raise build.refuse("syntax", "a call in a kernel cannot unpack with * or **")
        if any(function is known for known in (builtins.min, builtins.max, builtins.abs, TileType)):
            function = Intrinsic(function.__name__)
        if isinstance(function, Intrinsic):
            intrinsics.check_place(build, function.name)
        elif function is builtins.range:
            raise build.refuse("unsupported", "range is not a pl function", help="use pl.range")
        arguments = self._arguments(function, node)
        keywords = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        if not isinstance(function, Intrinsic | SimtFunction | _Entry | _Method):
            return self._call_python(function, ast.unparse(node.func), arguments, keywords)
        result = self._call_pypto(function, arguments, keywords)
        if result is None and not is_statement and not isinstance(function, SimtFunction):
            hint = (
                "barriers, fences, tile operations and atomics on f16 or bf16 must be statements of their own"
            )
            raise build.refuse("type", f"{ast.unparse(node.func)} returns nothing here", help=hint)
        return result

    def _call_pypto(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build = self.build
        match function:
            case SimtFunction():
                return self.inline(function, arguments, keywords)
            case _Entry():
                return self.launch(function.function, function.extents, arguments, keywords)
            case _Method():
                return intrinsics.call(build, function.name, function.handler, arguments, keywords)
            case Intrinsic("simt.launch"):
                return intrinsics.call(build, "pl.simt.launch", self._older_launch, arguments, keywords)
        if function.name not in intrinsics.HANDLERS:
            raise build.refuse("unsupported", f"pl.{function.name} is not supported")
        return intrinsics.call(
            build, f"pl.{function.name}", intrinsics.HANDLERS[function.name], arguments, keywords
        )

    def _call_python(
        self, function: Any, spelled: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        if function is builtins.len and len(arguments) == 1 and isinstance(arguments[0], tuple):
            return scalars.literal(self.build, len(arguments[0]))
        if (constant := host_calls.constant_result(function, arguments, keywords)) is not None:
            return scalars.literal(self.build, constant)
        if not inspect.isfunction(function) or self.build.threads is not None:
            message = f"{spelled} is not a pl function or a SIMT function, and gives no constant here"
            raise self.build.refuse("unsupported", message)
        return self.inline_python(function, arguments, keywords)

    def _arguments(self, function: Any, node: ast.Call) -> list[Any]:
        """Positional arguments, with `atomic_add(t[i], v)` read as `atomic_add(t, [i], v)`."""
        parts = list(node.args)
        if isinstance(function, Intrinsic) and function.name.startswith("simt.atomic_"):
            operand_count = 2 if function.name.endswith("cas") else 1
            if parts and len(parts) + len(node.keywords) == operand_count + 1:
                if not isinstance(parts[0], ast.Subscript):
                    raise self.build.refuse(
                        "type", f"write the target of pl.{function.name} as a subscript: t[i]"
                    )
                parts[:1] = [parts[0].value, parts[0].slice]
        if isinstance(function, Intrinsic) and function.name == "pto_assert" and parts:
            parts.insert(0, ast.copy_location(ast.Constant(ast.unparse(parts[0])), parts[0]))
        return [self.evaluate(part) for part in parts]

    def _older_launch(self, build: Builder, function: Any, threads: Any, args: Any = ()) -> None:
        if not isinstance(args, tuple):
            raise build.refuse("type", "args must be a tuple")
        self.launch(function, threads, list(args), {})


def assigned_names(body: list[ast.stmt]) -> list[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return sorted(
        {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    )
