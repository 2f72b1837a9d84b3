"""Reads statements and calls of SIMT functions.

A name stands for the variable that holds its newest value. Where paths join, after a branch or around a loop,
it gets a variable of its own, which each path assigns.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import math
from typing import Any

from npujax.ops.dtypes import I64, DType
from npujax.simt import ir, types
from npujax.simt.frontend import scalars, tiles
from npujax.simt.frontend.builder import Builder
from npujax.simt.frontend.expressions import ExpressionReader, assigned_names, like
from npujax.simt.frontend.objects import (
    Range,
    Section,
    TensorValue,
    TileValue,
    Unusable,
    check_shape,
    dims_and_dtype,
    index_into,
)
from npujax.simt.source import SimtFunction, Source

MAX_THREADS = 2048


@dataclasses.dataclass(frozen=True)
class _Loop:
    end: ir.Label
    next_iteration: ir.Label
    carried: dict[str, Any]


class FunctionReader(ExpressionReader):
    """Reads one call of a function: the outer kernel, an entry or a callee."""

    def __init__(
        self, build: Builder, source: Source, constants: dict[str, Any], callers: tuple[Source, ...] = ()
    ) -> None:
        super().__init__(build, source, constants)
        self.callers = (*callers, source)
        self.end = ir.Label()
        self.loops: list[_Loop] = []
        self.may_return_value = False
        self.returns: list[ir.Var | None] = []  # where each `return` so far has put its value

    def read(self) -> ir.Value | None:
        """Emit the function's body, and give the variable that holds what it returns."""
        with self.build.into([]) as body:
            falls_through = self._block(self.source.tree.body)
        result = self.returns[0] if self.returns else None
        if result is not None:
            if falls_through:
                with self.build.located(self.source.locate(self.source.tree)):
                    raise self.build.refuse(
                        "type", f"{self.source.name} does not return a value on every path"
                    )
            self.build.emit(ir.Let, result, ir.Const(0, result.dtype))
        self.build.emit(ir.Scope, self.end, tuple(body))
        return result

    def _block(self, body: list[ast.stmt]) -> bool:
        """Read statements, and say whether any path gets past them."""
        for node in body:
            with self.build.located(self.source.locate(node)):
                if not self._statement(node):
                    return False
        return True

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Pass() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                assigned = self._named_value(targets[0], value)
                for target in targets:
                    self._assign(target, assigned)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                assigned = self._named_value(target, value)
                self._check_annotation(ast.unparse(target), self._local_annotation(annotation), assigned)
                self._assign(target, assigned)
            case ast.AugAssign(target, op, value):
                self._update(target, op, value)
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(node)
            case ast.Break() | ast.Continue():
                loop = self.loops[-1]
                self._carry(loop)
                self.build.emit(ir.Exit, loop.end if isinstance(node, ast.Break) else loop.next_iteration)
                return False
            case ast.Return(value):
                self._return(self.evaluate(value) if value else None)
                return False
            case ast.With([ast.withitem(manager, None)], body) if isinstance(self.evaluate(manager), Section):
                outer, self.build.in_vector_section = self.build.in_vector_section, True
                falls_through = self._block(body)
                self.build.in_vector_section = outer
                return falls_through
            case ast.For() | ast.While():
                raise self.build.refuse("syntax", "a loop in a kernel cannot have an `else`")
            case _:
                raise self.build.refuse(
                    "syntax", f"a kernel cannot contain `{ast.unparse(node).splitlines()[0]}`"
                )
        return True

    def _local_annotation(self, node: ast.expr) -> Any:
        self.captured = self.source.annotation_names
        annotation = self.evaluate(node)
        self.captured = self.source.captured
        return annotation

    def _named_value(self, target: ast.expr, node: ast.expr) -> Any:
        self.build.target_name = target.id if isinstance(target, ast.Name) else "tile"
        value = self.evaluate(node)
        if value is None and isinstance(node, ast.Call):
            hint = "barriers, fences and atomics on f16 or bf16 must be statements of their own"
            raise self.build.refuse("type", f"{ast.unparse(node.func)} returns nothing here", help=hint)
        return value

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                if type(value) is not tuple or len(value) != len(parts):
                    raise self.build.refuse("type", f"expected a tuple of {len(parts)} items to unpack")
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case ast.Subscript(owner, index):
                self._store(self.evaluate(owner), self.evaluate(index), value)
            case _:
                raise self.build.refuse("syntax", f"a kernel cannot assign to `{ast.unparse(target)}`")

    def _update(self, target: ast.expr, op: ast.operator, value: ast.expr) -> None:
        if isinstance(target, ast.Subscript):  # its index is evaluated once
            owner, index = self.evaluate(target.value), self.evaluate(target.slice)
            self._store(owner, index, self.binary(op, self.subscript(owner, index), self.evaluate(value)))
        else:
            self._assign(target, self.binary(op, self.evaluate(target), self.evaluate(value)))

    def _store(self, owner: Any, index: Any, value: Any) -> None:
        build = self.build
        if not isinstance(owner, TensorValue | TileValue):
            raise build.refuse("type", f"only tensors and tiles can be written, not {scalars.kind_of(owner)}")
        element = build.convert(scalars.scalar(build, value, "the stored value"), owner.view.dtype)
        build.emit(ir.Store, owner.view, index_into(build, owner, index), element)

    def _if(self, node: ast.If) -> bool:
        build = self.build
        condition = scalars.truth(build, self.evaluate(node.test))
        if isinstance(condition, ir.Const):
            return self._block(node.body if condition.value else node.orelse)
        before, endings = self.names, []
        arms: list[list[ir.Statement]] = [[], []]
        for arm, body in zip(arms, (node.body, node.orelse), strict=True):
            self.names = dict(before)
            with build.into(arm):
                if self._block(body):
                    endings.append(self.names)
        if len(endings) == 2:
            one_arm = Unusable(f"only one arm of the branch at line {build.at.line} sets it")
            self.names = {
                name: self.merge(arms, [ending.get(name, one_arm) for ending in endings], scalars.covering)
                for name in endings[0] | endings[1]
            }
        elif endings:
            self.names = endings[0]
        build.emit(ir.If, condition, *map(tuple, arms))
        return bool(endings)

    def _loop(self, node: ast.For | ast.While) -> bool:
        build = self.build
        bounds = self.evaluate(node.iter) if isinstance(node, ast.For) else None
        if isinstance(node, ast.For) and not (
            isinstance(bounds, Range) and isinstance(node.target, ast.Name)
        ):
            raise build.refuse("syntax", "a `for` loop must be written `for name in pl.range(...)`")
        counter_name = ast.unparse(node.target) if isinstance(node, ast.For) else None
        loop, changed = _Loop(ir.Label(), ir.Label(), {}), assigned_names([node])
        for name in changed:
            value = self.names.get(name)
            if _is_scalars(value) and (name != counter_name or getattr(value, "dtype", None) == I64):
                loop.carried[name] = _copied(build, value)
        lost = Unusable(
            f"the loop at line {build.at.line} sets it, and it held no scalar to carry before that"
        )
        after = self.names | dict.fromkeys(changed, lost) | loop.carried
        counter = ir.Var(I64)
        with build.into([]) as body:
            self.names = after | {name: _copied(build, value) for name, value in loop.carried.items()}
            condition = (
                scalars.truth(build, self.evaluate(node.test)) if isinstance(node, ast.While) else None
            )
            if isinstance(condition, ir.Const) and not condition.value:
                build.emit(ir.Exit, loop.end)
            else:
                if isinstance(condition, ir.Var):
                    build.emit(ir.If, condition, (), (ir.Exit(build.at, loop.end),))
                if counter_name:
                    self.names[counter_name] = counter
                self._iteration(loop, node.body)
        self.names = after
        if isinstance(bounds, Range):
            build.emit(
                ir.For, loop.end, counter, ir.Var(I64), bounds.start, bounds.stop, bounds.step, tuple(body)
            )
            return True
        build.emit(ir.While, loop.end, tuple(body))
        return any(isinstance(inner, ir.Exit) and inner.label is loop.end for inner in ir.walk(tuple(body)))

    def _iteration(self, loop: _Loop, body: list[ast.stmt]) -> None:
        self.loops.append(loop)
        with self.build.into([]) as statements:
            if self._block(body):
                self._carry(loop)
        self.loops.pop()
        self.build.emit(ir.Scope, loop.next_iteration, tuple(statements))

    def _carry(self, loop: _Loop) -> None:
        for name, variable in loop.carried.items():
            self._carry_value(name, variable, self.names[name])

    def _carry_value(self, name: str, variable: Any, value: Any) -> None:
        if isinstance(variable, tuple) and type(value) is type(variable) and len(value) == len(variable):
            for pair in zip(variable, value, strict=True):
                self._carry_value(name, *pair)
        elif (
            isinstance(variable, ir.Var)
            and isinstance(value, ir.Value)
            and _widens(value.dtype, variable.dtype)
        ):
            self.build.emit(ir.Assign, variable, self.build.convert(value, variable.dtype))
        elif isinstance(value, Unusable):
            raise self.build.refuse("type", f"the loop cannot carry {name}: {value.reason}")
        else:
            message = (
                f"{name} enters the loop as {scalars.kind_of(variable)}, but becomes {scalars.kind_of(value)}"
            )
            hint = "cast it back; literals are i64 or f32, so `x + 1` is i64"
            raise self.build.refuse("type", message, help=hint)

    def _return(self, value: Any) -> None:
        build, result = self.build, None
        if value is not None:
            if not self.may_return_value:
                raise build.refuse("type", f"{self.source.name} cannot return a value; write it to a tensor")
            dtype = scalars.scalar(build, value, "the returned value").dtype
            annotation = self.source.annotation("return", self.source.tree.returns, self.constants)
            self._check_annotation("the returned value", annotation, value)
            result = (self.returns[0] if self.returns else None) or ir.Var(dtype)
            build.emit(ir.Assign, result, value)
        if self.returns and scalars.kind_of(self.returns[0]) != scalars.kind_of(value):
            message = (
                f"this returns {scalars.kind_of(value)}, but another path {scalars.kind_of(self.returns[0])}"
            )
            raise build.refuse("type", message)
        self.returns.append(result)
        build.emit(ir.Exit, self.end)

    def _check_annotation(self, name: str, annotation: Any, value: Any) -> None:
        """Annotations check and never convert."""
        if isinstance(annotation, types.Tensor | types.Tile):
            dims, dtype = dims_and_dtype(self.build, annotation)
            kind = TensorValue if isinstance(annotation, types.Tensor) else TileValue
            if not isinstance(value, kind) or value.view.dtype != dtype:
                given = (
                    f"{value.KIND} of {value.view.dtype}"
                    if hasattr(value, "view")
                    else scalars.kind_of(value)
                )
                raise self.build.refuse("type", f"{name} must be {kind.KIND} of {dtype}, but is {given}")
            check_shape(self.build, name, dims, value.view.shape)
        elif isinstance(annotation, DType):
            if not isinstance(value, ir.Value) or value.dtype.is_float != annotation.is_float:
                raise self.build.refuse(
                    "type", f"{name} is annotated {annotation}, but is {scalars.kind_of(value)}"
                )
        elif annotation is not None:
            raise self.build.refuse("type", f"the annotation of {name} must be a pl.Tensor or a pl.DT_* type")

    def inline(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build, name = self.build, function.source.name
        _check_is_simt(build, function)
        if function.max_threads is not None:
            raise build.refuse(
                "syntax", f"{name} is an entry: launch it from the outer kernel as {name}[threads](...)"
            )
        if build.threads is None:
            raise build.refuse("syntax", f"{name} has no max_threads, so only SIMT code can call it")
        callee = self._enter(function, arguments, keywords)
        callee.may_return_value = True
        return callee.read()

    def launch(self, function: Any, extents: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
        build = self.build
        _check_is_simt(build, function)
        if build.threads is not None or not build.in_vector_section:
            raise build.refuse(
                "syntax", "a launch belongs in the outer kernel, under `with pl.section_vector():`"
            )
        threads = _block_shape(build, function, extents)
        given = (*arguments, *keywords.values())
        regions = tuple(tiles.region(build, value) for value in given if isinstance(value, TileValue))
        entry = self._enter(function, arguments, keywords)
        build.threads = threads
        with build.into([]) as body:
            entry.read()
        build.threads = None
        build.emit(ir.Launch, function.source.name, math.prod(threads), regions, tuple(body))

    def _enter(
        self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]
    ) -> FunctionReader:
        build, source = self.build, function.source
        if source in self.callers:
            raise build.refuse("syntax", f"{source.name} calls itself; a SIMT function cannot be recursive")
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(p.arg, kind) for p in source.parameters])
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as problem:
            raise build.refuse("type", f"{source.name}: {problem}") from None
        reader = FunctionReader(build, source, self.constants, self.callers)
        for parameter in source.parameters:
            name, value = parameter.arg, given[parameter.arg]
            role = f"argument {name} of {source.name}"
            self._check_annotation(role, source.annotation(name, parameter.annotation, self.constants), value)
            reader.names[name] = _simt_argument(build, name, role, value)
        return reader


def _simt_argument(build: Builder, name: str, role: str, value: Any) -> Any:
    if isinstance(value, TileValue):
        return dataclasses.replace(value, name=name)
    if not isinstance(value, TensorValue):
        return scalars.scalar(build, value, f"{role}, being no tensor or tile,")
    if value.dynamic_axes:
        raise build.refuse(
            "shape", f"{role} has a DYNAMIC dimension, which SIMT code cannot take; use pl.STATIC"
        )
    view = dataclasses.replace(value.view, strides=ir.row_major(value.view.shape))
    if view != value.view:
        tiles.check_inside(build, view)
        build.warn("unsupported", f"SIMT code ignores the strides of {role}, and indexes it row by row")
    return TensorValue(name, view)


def _check_is_simt(build: Builder, function: Any) -> None:
    if not isinstance(function, SimtFunction):
        raise build.refuse("type", f"only a SIMT entry can be launched, not {scalars.kind_of(function)}")
    if not function.is_simt:
        message = f"{function.source.name} is a SIMD register function; those are not supported"
        raise build.refuse("unsupported", message, help='for a SIMT function, pass mode="simt"')


def _block_shape(build: Builder, function: SimtFunction, extents: Any) -> tuple[int, ...]:
    name, limit = function.source.name, function.max_threads
    if limit is None:
        raise build.refuse("syntax", f"{name} has no max_threads, so it is a callee and cannot be launched")
    if not types.is_integer(limit) or not 1 <= limit <= MAX_THREADS:
        raise build.refuse(
            "launch", f"max_threads of {name} must be an integer in 1..{MAX_THREADS}, not {limit!r}"
        )
    given = extents if isinstance(extents, tuple) else (extents,)
    shape = [scalars.constant(build, extent, "each extent of a block") for extent in given]
    if not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise build.refuse("launch", f"a block has one to three positive extents, not {shape}")
    if math.prod(shape) > limit:
        raise build.refuse(
            "launch", f"{math.prod(shape)} threads are more than {name}'s max_threads of {limit}"
        )
    return (*shape, 1, 1)[:3]


def _widens(source: DType, target: DType) -> bool:
    both_integers = {source.kind, target.kind} <= {"int", "uint"}
    return source == target or (both_integers and source.bits < target.bits)


def _is_scalars(value: Any) -> bool:
    return all(map(_is_scalars, value)) if isinstance(value, tuple) else isinstance(value, ir.Value)


def _copied(build: Builder, value: Any) -> Any:
    return (
        like(value, [_copied(build, item) for item in value])
        if isinstance(value, tuple)
        else build.copy(value)
    )
