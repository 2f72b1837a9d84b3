"""Reads statements: assignments, branches and loops.

A name stands for the variable that holds its newest value. Where paths join, after a branch or around a loop,
it gets a variable of its own, which each path assigns.
"""

from __future__ import annotations

import ast
import contextlib
from abc import abstractmethod
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import aggregates, carrying, joins, refusals, scalars, transfers
from npujax.pypto.annotations import check_annotation
from npujax.pypto.builder import UNNAMED, Builder
from npujax.pypto.calls import CallReader
from npujax.pypto.choices import Choice
from npujax.pypto.objects import Range, Section, TensorValue, TileValue, Unusable, Xyz
from npujax.pypto.source import Source


class UnforeseenSection(Exception):
    """A section is for a kind of core that the blocks were not taken to have, so reading must start again."""


class StatementReader(CallReader):
    """Emits the statements of one function. A method that returns a bool says whether any path goes on."""

    def __init__(self, build: Builder, source: Source, constants: dict[str, Any]) -> None:
        super().__init__(build, source, constants)
        self._loops: list[carrying.Loop] = []  # those around the statement being read, outermost first

    @abstractmethod
    def read_return(self, node: ast.expr | None) -> None:
        """Emit a `return` of this expression."""

    def read_block(self, body: list[ast.stmt]) -> bool:
        is_elif = len(body) == 1 and self.source.is_elif(body[0])
        nesting = contextlib.nullcontext() if is_elif else self.build.nested()
        with nesting:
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
                self.build.target_name = UNNAMED
                self.evaluate(value, may_be_none=True)
            case ast.Assign(targets, value):
                assigned = self._value_for(targets[0], value)
                for target in targets:
                    self._assign(target, assigned)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                assigned = self._value_for(target, value)
                check_annotation(self.build, ast.unparse(target), self._annotation(annotation), assigned)
                self._assign(target, assigned)
            case ast.AugAssign(target, op, value):
                self._augmented_assign(target, op, value)
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While(orelse=[]):
                return self._while(node)
            case ast.For() | ast.While():
                raise self.build.refuse("syntax", "a loop in a kernel cannot have an `else`")
            case ast.Break() | ast.Continue():
                loop = self._loops[-1]
                loop.carry(self.names)
                self.build.emit(ir.Exit, loop.end if isinstance(node, ast.Break) else loop.next_iteration)
                return False
            case ast.Return(value):
                self.read_return(value)
                return False
            case ast.With([ast.withitem(_, None)]):
                return self._section(node)
            case _:
                raise refusals.unsupported_syntax(self.build, node)
        return True

    def _section(self, node: ast.With) -> bool:
        build = self.build
        section = self.evaluate(node.items[0].context_expr)
        if not isinstance(section, Section):
            raise refusals.unsupported_syntax(build, node)
        outer = build.section
        if outer not in (None, section.core):
            message = f"no core runs a {section.core.value} section inside a {build.core.value} section"
            raise build.refuse("syntax", message, help="end the outer section first")
        build.sections_met.add(section.core)
        if section.core not in build.cores:
            raise UnforeseenSection
        if section.core is not build.core:
            skipped = f"only the {section.core.value} section at line {build.at.line} sets it"
            self.names = dict.fromkeys(_assigned_names(node), Unusable(skipped)) | self.names
            return True
        build.section = section.core
        falls_through = self.read_block(node.body)
        build.section = outer
        return falls_through

    def _annotation(self, node: ast.expr) -> Any:
        """Evaluate the annotation of a local variable, which may use more names than the code does."""
        self.captured = self.source.annotation_names
        annotation = self.evaluate(node)
        self.captured = self.source.captured
        return annotation

    def _value_for(self, target: ast.expr, node: ast.expr) -> Any:
        """Evaluate the right side of an assignment. A tile or tensor that it makes gets the target's name."""
        match target, node:
            case ast.Tuple(names), ast.Tuple(items) if len(names) == len(items):
                return tuple(map(self._value_for, names, items))
            case ast.Name(name), ast.GeneratorExp():  # Python would evaluate its items later, and only once
                raise self.build.refuse(
                    "type", f"{name} cannot hold a generator", help="write [...] for a list"
                )
        self.build.target_name = target.id if isinstance(target, ast.Name) else UNNAMED
        value = self.evaluate(node)
        if value is None and isinstance(node, ast.Call) and self.build.in_simt:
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
            case ast.Attribute(owner, name) if not self.build.in_simt:
                aggregates.set_field(self.build, self.evaluate(owner), name, value)
            case _:
                raise self.build.refuse("syntax", f"a kernel cannot assign to `{ast.unparse(target)}`")

    def _augmented_assign(self, target: ast.expr, op: ast.operator, value: ast.expr) -> None:
        if isinstance(target, ast.Subscript):  # its index is evaluated only once
            owner = self.evaluate(target.value)
            index = self.evaluate(target.slice)
            old = self.subscript(owner, index)
            self._store(owner, index, self.binary(op, old, self.evaluate(value)))
        else:
            old = self.evaluate(target)
            if isinstance(old, tuple):  # Python would change it under all of its names
                name = ast.unparse(target)
                hint = f"make a new one, as in `{name} = {name} + [...]`"
                raise self.build.refuse("type", f"a kernel cannot change the list {name} in place", help=hint)
            self._assign(target, self.binary(op, old, self.evaluate(value)))

    def _store(self, owner: Any, index: Any, value: Any) -> None:
        build = self.build
        if isinstance(owner, aggregates.StructField):
            owner.write(build, index, value)
        elif isinstance(owner, Choice):
            self.for_each_option(owner, lambda option: self._store(option, index, value))
        elif not isinstance(owner, TensorValue | TileValue):
            raise build.refuse("type", f"only tensors and tiles can be written, not {scalars.kind_of(owner)}")
        elif owner.name in build.read_only:
            raise build.refuse("type", f"{owner.name} is a field of a tiling struct, which cannot be written")
        else:
            transfers.write_element(build, owner, index, value)

    def _if(self, node: ast.If) -> bool:
        build = self.build
        condition = self.condition(node.test)
        if isinstance(condition, ir.Const):
            return self.read_block(node.body if condition.value else node.orelse)
        before = self.names
        arms: list[list[ir.Statement]] = [[], []]
        endings = []  # the names at the end of each arm that falls through
        for arm, body in zip(arms, (node.body, node.orelse), strict=True):
            self.names = dict(before)
            with build.into(arm):
                if self.read_block(body):
                    endings.append(self.names)
        if len(endings) == 2:
            unset = Unusable(f"only one arm of the branch at line {build.at.line} sets it")
            self.names = {}
            for name in endings[0] | endings[1]:
                values = [ending.get(name, unset) for ending in endings]
                self.names[name] = self.merge(arms, values, scalars.covering, name)
        elif endings:
            self.names = endings[0]
        build.emit(ir.If, condition, *map(tuple, arms))
        return bool(endings)

    def _for(self, node: ast.For) -> None:
        bounds = self.evaluate(node.iter)
        if not isinstance(bounds, Range) or not isinstance(node.target, ast.Name):
            raise self.build.refuse("syntax", "a `for` loop must be written `for name in pl.range(...)`")
        counter = ir.Var(I64, name=node.target.id)
        body, end = self._loop(node, counter)
        if bounds.is_negated:
            negated = ir.Var(I64)
            body = (ir.Apply(self.build.at, counter, "neg", (negated,)), *body)
            counter = negated
        self.build.emit(ir.For, body, end, counter, ir.Var(I64), bounds.start, bounds.stop, bounds.step)

    def _while(self, node: ast.While) -> bool:
        body, end = self._loop(node, counter=None)
        self.build.emit(ir.While, body, end)
        return end in ir.escapes(body)

    def _loop(self, node: ast.For | ast.While, counter: ir.Var | None) -> tuple[ir.Body, ir.Label]:
        """Emit the variables that a loop carries, and return its body and the label of its end."""
        build = self.build
        before = self.names
        counter_name = counter.name if counter else None
        statement_count = len(build.statements)
        tile_count = len(build.tiles)
        handles: dict[str, joins.Handle | None] = {}
        while True:  # until every tile or struct that the loop may put in a name is known
            loop = carrying.Loop(build, before, _assigned_names(node), counter_name, handles)
            body = self._iteration(loop, node, counter)
            if not loop.widened:
                self.names = loop.names_after
                return body, loop.end
            handles |= loop.widened
            del build.statements[statement_count:]
            del build.tiles[tile_count:]

    def _iteration(self, loop: carrying.Loop, node: ast.For | ast.While, counter: ir.Var | None) -> ir.Body:
        build = self.build
        with build.into([]) as body:
            self.names = loop.names_inside()
            if isinstance(node, ast.For):
                self.names[ast.unparse(node.target)] = counter
            else:
                condition = self.condition(node.test)
                leave = ir.Exit(build.at, loop.end)
                if isinstance(condition, ir.Var):
                    build.emit(ir.If, condition, (), (leave,))
                elif not condition.value:
                    body.append(leave)
            never_runs = bool(body) and isinstance(body[-1], ir.Exit)
            if not never_runs:
                self._loops.append(loop)
                with build.into([]) as statements:
                    if self.read_block(node.body):
                        loop.carry(self.names)
                self._loops.pop()
                build.emit(ir.Scope, tuple(statements), loop.next_iteration)
        return tuple(body)


def _assigned_names(statement: ast.stmt) -> list[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return sorted({name.id for name in names if isinstance(name.ctx, ast.Store)})
