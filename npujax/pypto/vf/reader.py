"""Reads register functions. All their calls are inlined, and the outermost becomes one instruction on V."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from npujax.diagnostics import Error
from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import joins, scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.objects import ZERO, Range, TensorValue, TileGroup, TileValue
from npujax.pypto.source import SimtFunction, Source
from npujax.pypto.statements import StatementReader
from npujax.pypto.terms import Term
from npujax.pypto.types import Intrinsic
from npujax.pypto.vf import loops, merging
from npujax.pypto.vf.calls import Call
from npujax.pypto.vf.namespace import PREFIX, Vf, operate
from npujax.pypto.vf.outermost import LoopVariables, OutermostCall
from npujax.pypto.vf.outside_lanes import with_shadows
from npujax.pypto.vf.pointers import AddressRegister, TilePointer, pointer_to
from npujax.pypto.vf.registers import Mask, Register
from npujax.targets import UB, CoreKind, Pipe

_ALLOWED = ("range", "min", "max", "const", "constexpr")  # of the functions of `pl`
_IN_THE_CALLER = "do that in the outer kernel, and pass the result as an argument"
_OWN_KINDS = Register | Mask | TilePointer | AddressRegister


def call_register_function(
    build: Builder, source: Source, constants: dict[str, Any], arguments: list[Any], keywords: dict[str, Any]
) -> None:
    """Emit a call from the outer kernel."""
    if build.in_simt or build.section is not CoreKind.VECTOR:
        message = f"{source.name} is a register function: call it under `with pl.section_vector():`"
        raise build.refuse("syntax", message, help='for a SIMT function, pass mode="simt"')
    outermost = OutermostCall(build)
    with build.into([]) as body:
        _Reader(outermost, source, constants, callers=()).read(arguments, keywords)
        for check in outermost.final_checks.values():
            check()
    ids = tiles.mutex_ids(build, *_flattened((*arguments, *keywords.values())))
    with build.auto_locked(Pipe.V, ids), build.instruction(source.name, Pipe.V, is_register_code=True):
        build.add(*outermost.declarations, *with_shadows(build, tuple(body), outermost.outside_lanes))


def _flattened(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple) else (value,)


class _Reader(StatementReader):
    """Reads one call of a register function, or of a plain Python function that such a one calls."""

    def __init__(
        self, outermost: OutermostCall, source: Source, constants: dict[str, Any], callers: tuple[Source, ...]
    ) -> None:
        super().__init__(outermost.build, source, constants)
        self._outermost = outermost
        self._stack = (*callers, source)
        self._conditions_outside = outermost.conditions
        self._may_return = False
        self._result: Any = None
        self._targets: dict[ast.expr, ast.expr] = {}  # for the right side of an assignment, its left side
        self._endings: dict[ast.For, loops.Endings] = {}  # kept, since an outer loop may be read again
        self._failures: list[Error] | None = None  # inside a loop, those of the statements that were skipped

    def read(self, arguments: list[Any], keywords: dict[str, Any], may_return: bool = False) -> Any:
        """Emit the function's body for these arguments, and return its result."""
        build = self.build
        source = self.source
        if any(caller.at == source.at for caller in self._stack[:-1]):
            raise build.refuse("syntax", f"{source.name} calls itself; a kernel cannot be recursive")
        bound = build.bind(source.name, source.signature, arguments, keywords)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(value, TileGroup):  # one in a tuple is refused only where it is used
                message = f"argument {name} of {source.name} is a tile group, and not a tile"
                raise build.refuse("type", message, help="take one with .next(), .current() or an index")
        self.names = {name: self._argument(name, value) for name, value in bound.arguments.items()}
        self._may_return = may_return
        self.read_block(source.tree.body)
        return self._result

    def _argument(self, name: str, value: Any) -> Any:
        build = self.build
        if isinstance(value, tuple):
            return scalars.tuple_like(value, [self._argument(name, item) for item in value])
        if isinstance(value, TileValue):
            tile = tiles.tile_in(build, value, f"argument {name} of {self.source.name}", UB)
            return pointer_to(build, tile)
        return _unshared(scalars.literal(build, value))

    def read_return(self, node: ast.expr | None) -> None:
        if not self._may_return:
            hint = "store results in a tile; to skip code, put it under an `if`"
            raise self.build.refuse("syntax", "a register function cannot contain `return`", help=hint)
        if self._outermost.conditions > self._conditions_outside:
            message = "a function that register code calls cannot return from a loop or a run-time branch"
            raise self.build.refuse("syntax", message)
        self._result = self.evaluate(node, may_be_none=True) if node else None

    def inline_python(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        callee = _Reader(self._outermost, self.build.source_of(function), self.constants, self._stack)
        return callee.read(arguments, keywords, may_return=True)

    def inline_simt(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> None:
        if function.is_simt:
            raise self._cannot(f"call the SIMT function {function.source.name}")
        _Reader(self._outermost, function.source, self.constants, self._stack).read(arguments, keywords)

    def launch(self, function: Any, extents: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
        raise self._cannot("launch threads")

    def _cannot(self, what: str, help: str | None = None) -> Error:
        return self.build.refuse("syntax", f"a register function cannot {what}", help=help)

    # Expressions.

    def _name(self, name: str) -> Any:
        return Vf if name == "vf" and name not in self.names else super()._name(name)

    def _attribute(self, owner: Any, name: str, spelled: str) -> Any:
        if isinstance(owner, TileGroup):
            raise self._cannot("choose a tile of a group", _IN_THE_CALLER)
        return super()._attribute(owner.tile if isinstance(owner, TilePointer) else owner, name, spelled)

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        build = self.build
        if isinstance(right, TilePointer) and isinstance(op, ast.Add) and isinstance(left, ir.Value):
            return self.binary(op, right, left)
        if isinstance(left, TilePointer) and isinstance(op, ast.Add | ast.Sub):
            elements = Term(build, scalars.integer(build, right, "what is added to a tile"))
            return left.plus(build, elements if isinstance(op, ast.Add) else Term(build, 0) - elements)
        result = super().binary(op, left, right)
        is_division = isinstance(op, ast.Div | ast.FloorDiv | ast.Mod)
        if is_division and result.dtype.is_float and isinstance(result, ir.Var):
            raise self._cannot("divide scalars as floats", f"use // on integers, or {_IN_THE_CALLER}")
        return result

    def subscript(self, owner: Any, index: Any) -> Any:
        parts = scalars.as_tuple(index)
        if isinstance(owner, TilePointer) and any(isinstance(part, slice) for part in parts):
            return self._slice(owner, parts)
        if isinstance(owner, TilePointer | TensorValue):
            raise self._cannot("read a single element", f"use vf.load_align with BRC, or {_IN_THE_CALLER}")
        if isinstance(owner, TileGroup):
            raise self._cannot("choose a tile of a group", _IN_THE_CALLER)
        return super().subscript(owner, index)

    def _chosen_item(self, items: tuple[Any, ...], index: ir.Value) -> Any:
        if any(isinstance(item, _OWN_KINDS) for item in items):
            return self.for_each_option(Choice(items, index), lambda item: item)
        return super()._chosen_item(items, index)

    def _slice(self, pointer: TilePointer, parts: tuple[Any, ...]) -> TilePointer:
        """Return the pointer to the first element of a slice, as older releases of PyPTO do."""
        build = self.build
        if len(parts) != 2 or not all(isinstance(part, slice) and part.step is None for part in parts):
            raise build.refuse("shape", "a slice of a tile has two axes, and no steps")
        row, column = (scalars.integer(build, part.start or ZERO, "a bound of a slice") for part in parts)
        build.warn("syntax", "newer PyPTO releases refuse a slice in a register function; write `tile + n`")
        return pointer.plus(build, Term(build, row) * pointer.row_length + column)

    def _call_pypto(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, Intrinsic) and function.name not in _ALLOWED:
            raise self._cannot(f"call pl.{function.name}", _IN_THE_CALLER)
        return super()._call_pypto(function, arguments, keywords)

    def evaluate(self, node: ast.expr, may_be_none: bool = False) -> Any:
        operation = self._operation(node)
        if operation is None:
            return super().evaluate(node, may_be_none)
        assert isinstance(node, ast.Call)
        with self.build.located(self.source.locate(node)):
            result = self._operate(operation, node)
            if result is None and not may_be_none:
                raise self.build.refuse("type", f"vf.{operation} returns nothing")
        return result

    def _operation(self, node: ast.expr) -> str | None:
        """Return the name of the `vf` operation that an expression calls, if it does."""
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute | ast.Name):
            return None
        function = self.evaluate(node.func)
        if isinstance(function, Intrinsic) and function.name.startswith(PREFIX):
            return function.name.removeprefix(PREFIX)
        return None

    def _operate(self, operation: str, node: ast.Call) -> Any:
        arguments = self.items(node.args)
        keywords = self.keywords(node)
        target = self._targets.get(node)
        previous = self.names.get(target.id) if isinstance(target, ast.Name) else None
        first_target = target.elts[0] if isinstance(target, ast.Tuple) else target
        call = Call(
            name=operation,
            outermost=self._outermost,
            scope=self,
            names=self.names,
            target=first_target.id if isinstance(first_target, ast.Name) else None,
            previous=previous,
        )
        return operate(call, arguments, keywords)

    def merge(
        self,
        arms: list[list[ir.Statement]],
        values: list[Any],
        common_type: joins.CommonType,
        name: str | None = None,
    ) -> Any:
        if all(value is values[0] for value in values):
            return values[0]
        if all(isinstance(value, ir.Value) for value in values):
            return super().merge(arms, values, common_type, name)
        holder = merging.holder_for(values, f"the arms of the branch at line {self.build.at.line}")
        for arm, value in zip(arms, values, strict=True):
            with self.build.into(arm):
                merging.put(self.build, ir.Assign, holder, value)
        return holder

    # Statements.

    def _statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.While | ast.Break | ast.Continue | ast.With):
            keyword = type(node).__name__.lower()
            raise self._cannot(f"contain `{keyword}`", "it has only `for` over pl.range, and `if`")
        if self._failures is None:
            return super()._statement(node)
        # It may read a register that the loop sets only further down, and whose type is not known yet.
        # So a failure counts only if it is still there in the loop's last reading.
        try:
            return super()._statement(node)
        except Error as failure:
            if failure.diagnostics[0].code == "limit":
                raise
            self._failures.append(failure)
            return True

    def _annotation(self, node: ast.expr) -> Any:
        is_register_type = ast.unparse(node) in ("vf.reg_tensor", "vf.mask_tensor")
        return None if is_register_type else super()._annotation(node)

    def _value_for(self, target: ast.expr, node: ast.expr) -> Any:
        self._targets[node] = target
        return super()._value_for(target, node)

    def _assign(self, target: ast.expr, value: Any) -> None:
        super()._assign(target, _unshared(value))

    def _store(self, owner: Any, index: Any, value: Any) -> None:
        raise self._cannot("write a single element", "use vf.store_align with FIRST_ELEMENT")

    def _if(self, node: ast.If) -> bool:
        with self.build.into([]):
            is_constant = isinstance(self.condition(node.test), ir.Const)
        if is_constant:
            return super()._if(node)
        with self._outermost.conditional():
            return super()._if(node)

    def _for(self, node: ast.For) -> None:
        build = self.build
        bounds = self.evaluate(node.iter)
        if not isinstance(bounds, Range) or not isinstance(node.target, ast.Name):
            raise build.refuse("syntax", "a `for` loop must be written `for name in pl.range(...)`")
        loops.require_16_bits(self._outermost, bounds)
        counters = LoopVariables(ir.Var(I64, name=node.target.id), ir.Var(I64))
        carried, body = self._read_trip(node, node.target.id, counters)
        used_outside = _names_in(self.source.tree) - _names_in(node)
        with build.into(body):
            carried.leave(self.names, wanted=set(used_outside))
        self.names = carried.declare()
        build.emit(ir.For, tuple(body), ir.Label(), *counters, bounds.start, bounds.stop, bounds.step)

    def _read_trip(
        self, node: ast.For, counter: str, counters: LoopVariables
    ) -> tuple[loops.Carried, list[ir.Statement]]:
        """Read a loop's body until its holders are right. Return those, and the statements."""
        before = self.names
        outer_failures = self._failures
        endings = self._endings.setdefault(node, loops.likely_endings(node, before))
        is_outdated = True
        while is_outdated:
            carried = loops.Carried(self.build, before, endings)
            failures = self._failures = []
            with self.build.into([]) as body, self._outermost.loop(counters):
                self.names = carried.enter() | {counter: counters.variable}
                self.read_block(node.body)
            read_early = set(self.names) if failures else self._outermost.merged_while_unset
            is_outdated = carried.learn(self.names, read_early)
        self._failures = outer_failures
        if outer_failures is not None:
            outer_failures += failures
        elif failures:
            raise failures[0]
        return carried, body


@functools.lru_cache(maxsize=256)
def _names_in(node: ast.stmt) -> Counter[str]:
    return Counter(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))


def _unshared(value: Any) -> Any:
    """Return a register or pointer as a new object, by which the name that gets it can be found."""
    if isinstance(value, tuple):
        return scalars.tuple_like(value, [_unshared(item) for item in value])
    return dataclasses.replace(value) if isinstance(value, _OWN_KINDS) else value
