"""Reads statements and calls of SIMT functions and plain Python ones.

A name stands for the variable that holds its newest value. Where paths join, after a branch or around a loop,
it gets a variable of its own, which each path assigns.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import aggregates, carrying, joins, scalars, simt_calls, tiles, transfers
from npujax.pypto.builder import Builder
from npujax.pypto.expressions import ExpressionReader, assigned_names
from npujax.pypto.objects import (
    Range,
    Section,
    TensorValue,
    TileValue,
    Unusable,
    Xyz,
)
from npujax.pypto.source import SimtFunction, Source
from npujax.targets import Pipe


class FunctionReader(ExpressionReader):
    """Reads one call of a function: the outer kernel, an entry or a callee."""

    def __init__(
        self, build: Builder, source: Source, constants: dict[str, Any], callers: tuple[Source, ...] = ()
    ) -> None:
        super().__init__(build, source, constants)
        self.callers = (*callers, source)
        self.end = ir.Label()
        self.loops: list[carrying.Loop] = []
        self.may_return_value = False
        self.is_python = False
        self.result_name = build.target_name  # the caller's, for a tile that is made in a `return`
        self.exits: dict[ir.Statement, Any] = {}  # of a plain function, with the value that each returns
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
        self.build.emit(ir.Scope, tuple(body), self.end)
        return result

    def read_python(self) -> Any:
        """Emit a plain function's body. Only once it is read is it known what its `return`s must assign."""
        build, self.is_python = self.build, True
        with build.into([]) as body:
            if self._block(self.source.tree.body):
                self._return(None)
        given = list(self.exits.values()) or [None]
        if len(self.exits) == 1 and body[-1] in self.exits:
            build.statements += body[:-1]
            return given[0]
        result = joins.joined(given, joins.arithmetic_type, f"the returns of {self.source.name}")
        result = joins.renewed(result)  # a value may be returned from inside a loop
        if isinstance(result, Unusable):
            raise build.refuse("type", result.reason)
        joins.declare(build, result, given[0])

        def assigning(statement: ir.Statement) -> ir.Body:
            with build.into([]) as before:
                if statement in self.exits:
                    joins.assign(build, result, self.exits[statement])
            return (*before, statement)

        build.emit(ir.Scope, ir.rewritten(tuple(body), assigning), self.end)
        return result

    def _block(self, body: list[ast.stmt]) -> bool:
        """Read statements, and say whether any path gets past them."""
        is_elif = len(body) == 1 and self.source.is_elif(body[0])
        with contextlib.nullcontext() if is_elif else self.build.nested():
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
                self.build.target_name = "tile"
                self.evaluate(value, is_statement=True)
            case ast.Assign(targets, value):
                assigned = self._named_value(targets[0], value)
                for target in targets:
                    self._assign(target, assigned)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                assigned = self._named_value(target, value)
                simt_calls.check_annotation(
                    self.build, ast.unparse(target), self._local_annotation(annotation), assigned
                )
                self._assign(target, assigned)
            case ast.AugAssign(target, op, value):
                self._update(target, op, value)
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(node)
            case ast.Break() | ast.Continue():
                loop = self.loops[-1]
                loop.carry(self.names)
                self.build.emit(ir.Exit, loop.end if isinstance(node, ast.Break) else loop.next_iteration)
                return False
            case ast.Return(value):
                self.build.target_name = self.result_name
                self._return(self.evaluate(value, self.is_python) if value else None)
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
        match target, node:
            case ast.Tuple(names), ast.Tuple(items) if len(names) == len(items):
                return tuple(map(self._named_value, names, items))
        self.build.target_name = target.id if isinstance(target, ast.Name) else "tile"
        value = self.evaluate(node)
        if value is None and isinstance(node, ast.Call) and self.build.threads:
            raise self.build.refuse("type", f"{ast.unparse(node.func)} returns nothing here")
        return value

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                if not isinstance(value, tuple) or isinstance(value, Xyz) or len(value) != len(parts):
                    raise self.build.refuse("type", f"expected a tuple of {len(parts)} items to unpack")
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case ast.Subscript(owner, index):
                self._store(self.evaluate(owner), self.evaluate(index), value)
            case ast.Attribute(owner, name) if self.build.threads is None:
                aggregates.set_field(self.build, self.evaluate(owner), name, value)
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
        if isinstance(owner, aggregates.Variables):
            owner.write(build, index, value)
        elif not isinstance(owner, TensorValue | TileValue):
            raise build.refuse("type", f"only tensors and tiles can be written, not {scalars.kind_of(owner)}")
        elif owner.name in build.read_only:
            raise build.refuse("type", f"{owner.name} is a field of a tiling struct, which cannot be written")
        else:
            transfers.write_element(build, owner, index, value)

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
        before, counter = self.names, ir.Var(I64)
        models: dict[str, Any] = {}
        while True:  # until every tile that the loop may put in a name is known
            marks = (len(build.statements), len(build.tiles))
            loop = carrying.Loop(build, before, assigned_names([node]), counter_name, models)
            body = self._iteration(loop, node, counter)
            if not loop.revised:
                break
            models |= loop.revised
            del build.statements[marks[0] :], build.tiles[marks[1] :]
        self.names = loop.names_after
        if isinstance(bounds, Range):
            build.emit(ir.For, body, loop.end, counter, ir.Var(I64), bounds.start, bounds.stop, bounds.step)
            return True
        build.emit(ir.While, body, loop.end)
        return loop.end in ir.escapes(body)

    def _iteration(self, loop: carrying.Loop, node: ast.For | ast.While, counter: ir.Var) -> ir.Body:
        build = self.build
        with build.into([]) as body:
            self.names = loop.names_inside()
            if isinstance(node, ast.For):
                self.names[ast.unparse(node.target)] = counter
            elif isinstance(condition := scalars.truth(build, self.evaluate(node.test)), ir.Var):
                build.emit(ir.If, condition, (), (ir.Exit(build.at, loop.end),))
            elif not condition.value:
                body.append(ir.Exit(build.at, loop.end))
            if not (body and isinstance(body[-1], ir.Exit)):
                self.loops.append(loop)
                with build.into([]) as statements:
                    if self._block(node.body):
                        loop.carry(self.names)
                self.loops.pop()
                build.emit(ir.Scope, tuple(statements), loop.next_iteration)
        return tuple(body)

    def _return(self, value: Any) -> None:
        build, result = self.build, None
        if self.is_python:
            build.emit(ir.Exit, self.end)
            self.exits[build.statements[-1]] = value
            return
        if value is not None:
            if not self.may_return_value:
                raise build.refuse("type", f"{self.source.name} cannot return a value; write it to a tensor")
            dtype = scalars.scalar(build, value, "the returned value").dtype
            annotation = self.source.annotation("return", self.source.tree.returns, self.constants)
            simt_calls.check_annotation(build, "the returned value", annotation, value)
            result = (self.returns[0] if self.returns else None) or ir.Var(dtype)
            build.emit(ir.Assign, result, value)
        if self.returns and scalars.kind_of(self.returns[0]) != scalars.kind_of(value):
            message = (
                f"this returns {scalars.kind_of(value)}, but another path {scalars.kind_of(self.returns[0])}"
            )
            raise build.refuse("type", message)
        self.returns.append(result)
        build.emit(ir.Exit, self.end)

    def inline_python(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build, source = self.build, self.build.source_of(function)
        if any(caller.locate(caller.tree) == source.locate(source.tree) for caller in self.callers):
            raise build.refuse("syntax", f"{source.name} calls itself; a kernel cannot be recursive")
        try:
            bound = source.signature.bind(*arguments, **keywords)
        except TypeError as problem:
            raise build.refuse("type", f"{source.name}: {problem}") from None
        bound.apply_defaults()
        reader = FunctionReader(build, source, self.constants, self.callers)
        reader.names = {name: scalars.literal(build, value) for name, value in bound.arguments.items()}
        return reader.read_python()

    def inline(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build, name = self.build, function.source.name
        simt_calls.check_is_simt(build, function)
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
        simt_calls.check_is_simt(build, function)
        if build.threads is not None or not build.in_vector_section:
            raise build.refuse(
                "syntax", "a launch belongs in the outer kernel, under `with pl.section_vector():`"
            )
        threads = simt_calls.block_shape(build, function, extents)
        ids = tiles.mutex_ids(build, *arguments, *keywords.values())
        entry = self._enter(function, arguments, keywords)
        build.threads = threads
        with build.into([]) as body:
            entry.read()
        build.threads = None
        with build.holding(Pipe.V, ids):
            build.emit(ir.Launch, tuple(body), function.source.name, math.prod(threads))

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
            simt_calls.check_annotation(
                build, role, source.annotation(name, parameter.annotation, self.constants), value
            )
            reader.names[name] = simt_calls.argument(build, name, role, value)
        return reader
