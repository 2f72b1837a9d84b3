"""A Python function as the front end needs it: its syntax tree and the names that it captures."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from npujax.diagnostics import Location, error
from npujax.pypto.capture import Capture, Decorated, original, variables_of
from npujax.pypto.unsupported import check_is_supported

_CACHED_NAMESPACES = ("captured", "annotation_names")


class Source:
    """A function's source and names. Make it during decoration, while its factory's variables exist."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise error("usage", f"only a function can be a kernel, not {function!r}")
        self._function = function
        self.original = function  # without the copies of what it captures
        self._capture = Capture(function.__module__)
        self.signature = inspect.signature(function)
        self._factory_names = _enclosing_variables(function.__code__)
        self.name: str = function.__name__
        self.file = function.__code__.co_filename
        self.names_used = frozenset(function.__code__.co_names)  # globals and attributes
        try:
            self._lines = inspect.findsource(function)[0]
        except OSError:
            self._lines = []

    @classmethod
    def capturing(cls, function: Callable[..., Any]) -> Source:
        """Return the source of a function that is being decorated, with its names as they are now."""
        source = cls(function)
        source._function = source._capture.function(function)
        return source

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled when a sweep sends a kernel to a Ray worker.

        `captured` and `annotation_names` hold every global of the user's module, and some of those cannot be
        pickled, so the worker rebuilds both. The function brings along the globals that its body uses, but
        not those that only a postponed annotation names. These travel in `_factory_names`.
        """
        used = _names_in_annotations(self.tree)
        state = {key: value for key, value in vars(self).items() if key not in _CACHED_NAMESPACES}
        state["_factory_names"] = {
            name: value for name, value in self.annotation_names.items() if name in used
        }
        return state

    def __copy__(self) -> Source:
        """Return a shallow copy. The default would call `__getstate__`, which looks names up too early."""
        copied = object.__new__(Source)
        vars(copied).update(vars(self))
        return copied

    def capture_again(self, capture: Capture) -> None:
        """Let `capture` look up the names that were not defined when this function was decorated."""
        capture.include(self._capture)
        self._capture = Capture()
        self._function = capture.function(self.original, earlier=self._function)
        for cached in _CACHED_NAMESPACES:
            vars(self).pop(cached, None)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        code = self._function.__code__
        for node in ast.walk(_parse("".join(self._lines))):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                if first_line == code.co_firstlineno:
                    return node
        at = Location(self.file, code.co_firstlineno)
        hint = "define it with `def`, in a file or a notebook cell"
        raise error("unsupported", f"the source of {self.name} cannot be found", at, help=hint)

    @property
    def at(self) -> Location:
        """The location of the `def`."""
        return self.locate(self.tree)

    @functools.cached_property
    def captured(self) -> dict[str, Any]:
        """The names that the body can use. All specialisations see the same values."""
        self._capture.complete()
        return {**vars(builtins), **variables_of(self._function)}

    @property
    def changed_names(self) -> list[str]:
        """The captured lists, arrays and attributes that changed between decoration and first use."""
        self._capture.complete()
        return sorted(set(self._capture.changed))

    @functools.cached_property
    def annotation_names(self) -> dict[str, Any]:
        """The names that annotations can use. These include a factory's variables that no closure keeps."""
        return {**self.captured, **self._factory_names}

    @property
    def parameters(self) -> list[ast.arg]:
        given = self.tree.args
        if given.vararg or given.kwarg or given.kwonlyargs or given.defaults:
            message = f"{self.name} may have only required positional parameters"
            raise error("syntax", message, self.at)
        return [*given.posonlyargs, *given.args]

    def annotation(self, name: str, node: ast.expr | None, constants: dict[str, Any]) -> Any:
        """Return the value of the annotation of a parameter or of "return", or None if it has none."""
        if node is None:
            return None
        try:
            value = self.evaluated(self._function.__annotations__[name], constants)
        except Exception as problem:
            message = f"the annotation of {name} cannot be evaluated: {problem}"
            raise error("type", message, self.locate(node)) from None
        check_is_supported(value, self.locate(node))
        return value

    def evaluated(self, annotation: Any, constants: dict[str, Any]) -> Any:
        """Return the value of an annotation that may be quoted, postponed, or both."""
        for _ in range(2):
            if isinstance(annotation, str):
                annotation = eval(annotation, {**self.annotation_names, **constants})
        return original(annotation)

    def is_elif(self, node: ast.stmt) -> bool:
        return self._lines[node.lineno - 1].lstrip().startswith("elif") and isinstance(node, ast.If)

    def locate(self, node: ast.stmt | ast.expr | ast.arg) -> Location:
        text = self._lines[node.lineno - 1].rstrip()
        before = text.encode()[: node.col_offset].decode()  # `ast` counts bytes, and we count characters
        return Location(self.file, node.lineno, len(before) + 1, text)


@dataclass(frozen=True, eq=False)
class SimtFunction(Decorated):
    """A `@pl.vector_function`: an *entry* to launch if it has `max_threads`, and otherwise a *callee*."""

    source: Source
    max_threads: Any
    is_simt: bool = True  # False for a register function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise error("usage", f"{self.source.name} is a vector function; only a @pl.jit kernel can run it")

    def __getitem__(self, threads: Any) -> Any:
        return self

    def recaptured(self, capture: Capture) -> SimtFunction:
        copied = SimtFunction(copy.copy(self.source), self.max_threads, self.is_simt)
        capture.remember(self, copied)
        copied.source.capture_again(capture)
        return copied


def vector_function(
    function: Callable[..., Any] | None = None, *, mode: str | None = None, max_threads: int | None = None
) -> Any:
    """Make a register function or, given `mode="simt"`, a SIMT function: an entry if it has `max_threads`."""
    if mode not in (None, "simd", "simt"):
        raise error("usage", f'mode must be "simt" or "simd", not {mode!r}')

    def define(function: Callable[..., Any]) -> SimtFunction:
        return SimtFunction(Source.capturing(function), max_threads, mode == "simt")

    return define if function is None else define(function)


def simt_function(function: Callable[..., Any] | None = None, *, max_threads: int | None = None) -> Any:
    """Do as `vector_function(mode="simt")`. Older PyPTO releases spell it `pl.simt.function`."""
    if function is None and max_threads is None:
        raise error("usage", "write @pl.simt.function or @pl.simt.function(max_threads=N)")
    return vector_function(function, mode="simt", max_threads=max_threads)


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _names_in_annotations(function: ast.FunctionDef) -> set[str]:
    annotations = [getattr(node, "annotation", None) for node in ast.walk(function)]
    names: set[str] = set()
    for annotation in filter(None, [*annotations, function.returns]):
        names.update(node.id for node in ast.walk(annotation) if isinstance(node, ast.Name))
    return names


def _enclosing_variables(code: CodeType) -> dict[str, Any]:
    """Return the variables of the running functions inside which `code` is written."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            names = {**frame.f_locals, **names}
            code = frame.f_code
        frame = frame.f_back
    return names
