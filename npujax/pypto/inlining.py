"""Reads whole functions. Every call is inlined, and a launch becomes a `Launch` with the entry's body."""

from __future__ import annotations

import ast
import inspect
import math
from typing import Any

from npujax.kernel import ir
from npujax.pypto import joins, scalars, simt_calls, tiles
from npujax.pypto.aggregates import StructArray
from npujax.pypto.annotations import check_annotation
from npujax.pypto.builder import Builder
from npujax.pypto.objects import Unusable
from npujax.pypto.pipeline.marks import StageLabel, is_stage
from npujax.pypto.source import SimtFunction, Source
from npujax.pypto.statements import StatementReader
from npujax.pypto.vf.reader import call_register_function
from npujax.targets import CoreKind, Pipe


class _InliningReader(StatementReader):
    """Reads one call of a function, and makes a new reader for each call in it."""

    def __init__(
        self, build: Builder, source: Source, constants: dict[str, Any], callers: tuple[Source, ...] = ()
    ) -> None:
        super().__init__(build, source, constants)
        self._stack = (*callers, source)
        self._end = ir.Label()
        self._result_name = build.target_name

    def _returned_value(self, node: ast.expr | None, may_be_none: bool) -> Any:
        self.build.target_name = self._result_name  # a tile that is made here gets the caller's name for it
        return self.evaluate(node, may_be_none) if node else None

    def inline_python(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build = self.build
        source = build.source_of(function)
        if any(caller.at == source.at for caller in self._stack):
            raise build.refuse("syntax", f"{source.name} calls itself; a kernel cannot be recursive")
        bound = build.bind(source.name, source.signature, arguments, keywords)
        bound.apply_defaults()
        reader = _PythonReader(build, source, self.constants, self._stack)
        reader.names = {name: scalars.literal(build, value) for name, value in bound.arguments.items()}
        return reader.read_stage() if is_stage(function) else reader.read()

    def inline_simt(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build = self.build
        name = function.source.name
        if not function.is_simt:
            return call_register_function(build, function.source, self.constants, arguments, keywords)
        if function.max_threads is not None:
            message = f"{name} is an entry: launch it from the outer kernel as {name}[threads](...)"
            raise build.refuse("syntax", message)
        if not build.in_simt:
            raise build.refuse("syntax", f"{name} has no max_threads, so only SIMT code can call it")
        callee = self._simt_reader(function.source, arguments, keywords)
        callee.may_return_value = True
        return callee.read()

    def launch(self, function: Any, extents: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
        build = self.build
        simt_calls.check_is_simt(build, function)
        if build.in_simt or build.section is not CoreKind.VECTOR:
            message = "a launch belongs in the outer kernel, under `with pl.section_vector():`"
            raise build.refuse("syntax", message)
        threads = simt_calls.block_shape(build, function, extents)
        ids = tiles.mutex_ids(build, *arguments, *keywords.values())
        entry = self._simt_reader(function.source, arguments, keywords)
        build.threads = threads
        with build.into([]) as body:
            entry.read()
        build.threads = None
        with build.auto_locked(Pipe.V, ids):
            build.emit(ir.Launch, tuple(body), function.source.name, math.prod(threads))

    def _simt_reader(self, source: Source, arguments: list[Any], keywords: dict[str, Any]) -> FunctionReader:
        """Return a reader for a SIMT function, with its parameters checked and bound to the arguments."""
        build = self.build
        if source in self._stack:
            raise build.refuse("syntax", f"{source.name} calls itself; a SIMT function cannot be recursive")
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(each.arg, kind) for each in source.parameters])
        given = build.bind(source.name, signature, arguments, keywords).arguments
        reader = FunctionReader(build, source, self.constants, self._stack)
        for parameter in source.parameters:
            name = parameter.arg
            role = f"argument {name} of {source.name}"
            annotation = source.annotation(name, parameter.annotation, self.constants)
            check_annotation(build, role, annotation, given[name])
            reader.names[name] = simt_calls.argument(build, name, role, given[name])
        return reader


class FunctionReader(_InliningReader):
    """Reads an outer kernel, a SIMT entry or a SIMT callee. Only a callee may return a value: one scalar."""

    may_return_value = False
    _has_returned = False
    _result: ir.Var | None = None  # where each `return` puts its value

    def read(self) -> ir.Value | None:
        """Emit the function's body, and return the variable that holds its result."""
        build = self.build
        with build.into([]) as body:
            falls_through = self.read_block(self.source.tree.body)
        if self._result is not None:
            if falls_through:
                with build.located(self.source.at):
                    raise build.refuse("type", f"{self.source.name} does not return a value on every path")
            build.emit(ir.Let, self._result, ir.Const(0, self._result.dtype))
        build.emit(ir.Scope, tuple(body), self._end)
        return self._result

    def read_return(self, node: ast.expr | None) -> None:
        build = self.build
        value = self._returned_value(node, may_be_none=False)
        if value is not None:
            self._check_result(value)
        if not self._has_returned:
            self._has_returned = True
            self._result = None if value is None else ir.Var(value.dtype)
        kind = scalars.kind_of(value)
        earlier_kind = scalars.kind_of(self._result)
        if kind != earlier_kind:
            raise build.refuse("type", f"this returns {kind}, but another path {earlier_kind}")
        if self._result is not None:
            build.emit(ir.Assign, self._result, value)
        build.emit(ir.Exit, self._end)

    def _check_result(self, value: Any) -> None:
        build = self.build
        if not self.may_return_value:
            raise build.refuse("type", f"{self.source.name} cannot return a value; write it to a tensor")
        scalars.scalar(build, value, "the returned value")
        annotation = self.source.annotation("return", self.source.tree.returns, self.constants)
        check_annotation(build, "the returned value", annotation, value)


class _PythonReader(_InliningReader):
    """Reads a plain Python function that kernel code calls. It may return values of any kind."""

    def __init__(
        self, build: Builder, source: Source, constants: dict[str, Any], callers: tuple[Source, ...]
    ) -> None:
        super().__init__(build, source, constants, callers)
        self._exits: dict[ir.Statement, Any] = {}  # the `Exit` of each `return`, and the value it returns

    def read_return(self, node: ast.expr | None) -> None:
        self._exit(self._returned_value(node, may_be_none=True))

    def _exit(self, value: Any) -> None:
        self.build.emit(ir.Exit, self._end)
        self._exits[self.build.statements[-1]] = value

    def read_stage(self) -> Any:
        """Do as `read`, inside a scope by which a kernel with `pipeline=` finds the stage."""
        build = self.build
        takes_struct_array = any(isinstance(value, StructArray) for value in self.names.values())
        with build.into([]) as body:
            result = self.read()
        label = StageLabel(self.source.name, build.section, result is not None, takes_struct_array)
        build.emit(ir.Scope, tuple(body), label)
        return result

    def read(self) -> Any:
        """Emit the function's body, and return its result."""
        build = self.build
        with build.into([]) as body:
            if self.read_block(self.source.tree.body):
                self._exit(None)
        returned = list(self._exits.values()) or [None]
        if len(self._exits) == 1 and body[-1] in self._exits:
            build.add(*body[:-1])
            return returned[0]

        # The result's type is known only now, so its assignments are put before each `Exit` afterwards.
        result = joins.joined(returned, joins.arithmetic_type, f"the returns of {self.source.name}")
        result = joins.with_new_variables(result)  # a value may be returned from inside a loop
        if isinstance(result, Unusable):
            raise build.refuse("type", result.reason)
        joins.declare(build, result, returned[0])

        def with_assignments(statement: ir.Statement) -> ir.Body:
            with build.into([]) as assignments:
                if statement in self._exits:
                    joins.assign(build, result, self._exits[statement])
            return (*assignments, statement)

        build.emit(ir.Scope, ir.rewritten(tuple(body), with_assignments), self._end)
        return result
