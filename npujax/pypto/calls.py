"""Reads calls: of `pl` functions and methods, of SIMT functions, and of plain Python."""

from __future__ import annotations

import ast
import builtins
import inspect
from abc import abstractmethod
from typing import Any

from npujax.kernel import ir
from npujax.pypto import host_calls, intrinsics, refusals, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.expressions import ExpressionReader, Method, PendingLaunch
from npujax.pypto.source import SimtFunction
from npujax.pypto.types import Intrinsic, TileType


class CallReader(ExpressionReader):
    """Emits the expressions of one function, with their calls."""

    @abstractmethod
    def inline_simt(self, function: SimtFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Emit a call of a SIMT function from SIMT code, and return its result."""

    @abstractmethod
    def inline_python(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Emit a call of a plain Python function, and return its result."""

    @abstractmethod
    def launch(self, function: Any, extents: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
        """Emit the launch of a SIMT entry on a block with these extents."""

    def call(self, node: ast.Call, may_be_none: bool) -> Any:
        build = self.build
        function = self.evaluate(node.func)
        spelled = ast.unparse(node.func)
        refusals.check_is_not_debugging(build, function, spelled)
        if any(function is known for known in (builtins.min, builtins.max, builtins.abs, TileType)):
            function = Intrinsic(function.__name__)
        if isinstance(function, Intrinsic):
            intrinsics.check_place(build, function.name)
        elif function is builtins.range:
            raise build.refuse("unsupported", "range is not a pl function", help="use pl.range")
        elif (function is builtins.list or function is builtins.tuple) and len(node.args) == 1:
            sequence = self.sequence(node.args[0])
            if isinstance(sequence, tuple):
                return tuple(sequence)
        arguments = self._arguments(function, node)
        makes_tuple = isinstance(function, Intrinsic) and function.name == "make_tuple"
        keywords = self.keywords(node, names_tiles=makes_tuple)
        if not isinstance(function, Intrinsic | SimtFunction | PendingLaunch | Method):
            return self._call_python(function, spelled, arguments, keywords)
        result = self._call_with_choices(function, arguments, keywords)
        if result is None and not may_be_none and not isinstance(function, SimtFunction):
            hint = (
                "barriers, fences, tile operations and atomics on f16 or bf16 must be statements of their own"
            )
            raise build.refuse("type", f"{spelled} returns nothing here", help=hint)
        return result

    def keywords(self, node: ast.Call, names_tiles: bool = False) -> dict[str, Any]:
        """Evaluate a call's keyword arguments. With `names_tiles`, a tile made in one is named after it."""
        build = self.build
        result: dict[str, Any] = {}
        for keyword in node.keywords:
            if names_tiles and keyword.arg:
                build.target_name = keyword.arg
            value = self.evaluate(keyword.value)
            given = {keyword.arg: value} if keyword.arg else value
            if not isinstance(given, dict):
                raise build.refuse("type", f"** unpacks a dict, not {scalars.kind_of(value)}")
            for name, item in given.items():
                if name in result:
                    raise build.refuse("type", f"the argument {name} is given twice")
                result[name] = scalars.literal(build, item)
        return result

    def _call_with_choices(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Emit the call once for each option of each argument that is chosen at run time."""
        choice = next((x for x in (*arguments, *keywords.values()) if isinstance(x, Choice)), None)
        # Threads that choose differently must still meet at the callee's barriers and warp functions.
        takes_choices = isinstance(function, SimtFunction) and function.is_simt
        if choice is None or takes_choices:
            return self._call_pypto(function, arguments, keywords)

        def call_with(option: Any) -> Any:
            positional = [option if x is choice else x for x in arguments]
            named = {name: option if x is choice else x for name, x in keywords.items()}
            return self._call_with_choices(function, positional, named)

        return self.for_each_option(choice, call_with)

    def _call_pypto(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        build = self.build
        match function:
            case SimtFunction():
                return self.inline_simt(function, arguments, keywords)
            case PendingLaunch():
                return self.launch(function.function, function.extents, arguments, keywords)
            case Method():
                return intrinsics.call(build, function.name, function.handler, arguments, keywords)
            case Intrinsic("simt.launch"):
                return intrinsics.call(build, "pl.simt.launch", self._older_launch, arguments, keywords)
        handler = intrinsics.HANDLERS[function.name]
        return intrinsics.call(build, f"pl.{function.name}", handler, arguments, keywords)

    def _call_python(
        self, function: Any, spelled: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        if function is builtins.len and len(arguments) == 1 and isinstance(arguments[0], tuple):
            return scalars.literal(self.build, len(arguments[0]))
        function = host_calls.without_cache(function)
        constant = host_calls.constant_result(function, arguments, keywords)
        if constant is not None:
            return _derived(scalars.literal(self.build, constant), *arguments, *keywords.values())
        if host_calls.is_users_method(function):
            return self.inline_python(function.__func__, [function.__self__, *arguments], keywords)
        if not inspect.isfunction(function):
            raise refusals.unsupported_call(self.build, function, spelled)
        return self.inline_python(function, arguments, keywords)

    def _arguments(self, function: Any, node: ast.Call) -> list[Any]:
        """Evaluate the positional arguments. Atomics and `pto_assert` also need their first one's syntax."""
        parts = node.args
        name = function.name if isinstance(function, Intrinsic) else ""
        if parts and name.startswith("simt.atomic_"):
            parts = self._atomic_arguments(name, node)
        arguments = self.items(parts)
        if parts and name == "pto_assert":
            return [ast.unparse(parts[0]), *arguments]
        return arguments

    def _atomic_arguments(self, name: str, node: ast.Call) -> list[ast.expr]:
        """Return the positional arguments, with `atomic_add(t[i], v)` read as `atomic_add(t, [i], v)`."""
        target, *rest = node.args
        operand_count = 2 if name.endswith("cas") else 1
        if len(rest) + len(node.keywords) != operand_count:
            return node.args
        if not isinstance(target, ast.Subscript):
            raise self.build.refuse("type", f"write the target of pl.{name} as a subscript: t[i]")
        return [target.value, target.slice, *rest]

    def _older_launch(self, build: Builder, function: Any, threads: Any, args: Any = ()) -> None:
        """Handle `pl.simt.launch`, which older PyPTO releases have in place of `function[threads](...)`."""
        if not isinstance(args, tuple):
            raise build.refuse("type", "args must be a tuple")
        self.launch(function, threads, list(args), {})


def _derived(result: Any, *arguments: Any) -> Any:
    """Return the result of a call on constants, with its numbers marked as varying if an argument is."""
    if isinstance(result, tuple):
        return scalars.tuple_like(result, [_derived(item, *arguments) for item in result])
    return ir.derived(result, *arguments) if isinstance(result, ir.Const) else result
