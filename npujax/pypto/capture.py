"""Copies a function together with the values that it names, so that later changes do not reach a kernel."""

from __future__ import annotations

import copy
import dis
import enum
import functools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = {"npujax", "pypto_pro", *sys.stdlib_module_names}  # besides the installed packages
_NAMESPACES = ("SimpleNamespace", "Namespace")  # the library's classes in which users keep settings
_UNSET = object()
_COMPLETING = threading.RLock()  # a sweep reads one kernel in several threads


class Decorated(ABC):
    """A function that captured its names when it was decorated, and that other kernel code may name."""

    @abstractmethod
    def recaptured(self, capture: Capture) -> Any:
        """Return a copy in which `capture` has looked up the names that were undefined at decoration."""


class Capture:
    """Copies a decorated function, and every value that it can reach and that could change later.

    A name that is not defined yet, such as a helper further down the file, is looked up by `complete`.
    """

    def __init__(self, module: str | None = None) -> None:
        # The package of the decorated function's `module` counts as the user's, even if it is installed.
        self._home = _package(module)
        # The original and its copy, by the original's id. Keeping the original stops that id being reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._objects: dict[int, tuple[Any, Any, set[str]]] = {}  # the same, with the attributes copied
        self._late: list[Callable[[], None]] = []  # what `complete` has to run
        self._watched: list[tuple[str, Callable[[], bool]]] = []  # a name, and a test for a change
        self.changed: list[str] = []  # the names whose contents changed before `complete`

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty capture. Another process needs only the copies, which the function has."""
        return Capture, ()

    def complete(self) -> None:
        """Look up the names that were undefined, and note the objects that have changed."""
        with _COMPLETING:
            while self._late:
                self._late.pop()()
            self.changed += [name for name, has_changed in self._watched if has_changed()]
            self._watched.clear()
            self._copies.clear()
            self._objects.clear()

    def include(self, other: Capture) -> None:
        """Complete `other` together with this one."""

        def complete_other() -> None:
            other.complete()
            self.changed += other.changed

        self._late.append(complete_other)

    def remember(self, original: Any, copied: Any) -> None:
        """Record a copy. Do so before copying its parts, which may lead back to it."""
        self._copies[id(original)] = (original, copied)

    def function(self, live: Any, earlier: Any = None) -> FunctionType:
        """Return a copy of a function with variables of its own. Those of an `earlier` copy stay."""
        code = live.__code__
        names = dict(live.__globals__)
        kept: dict[str, Any] = {}
        if earlier is not None:
            names |= earlier.__globals__
            kept = variables_of(earlier)
        cells = {name: CellType() for name in code.co_freevars}
        copied = FunctionType(code, names, live.__name__, None, tuple(cells.values()))
        functools.update_wrapper(copied, live)
        copied.__dict__ = dict(vars(live))  # drops the `__wrapped__` that `update_wrapper` added
        if earlier is None:
            self.remember(live, copied)
        attributes = frozenset(name for inner in _code_objects(code) for name in inner.co_names)
        copied.__defaults__ = self._value(live.__defaults__, live.__name__, attributes)
        copied.__kwdefaults__ = self._value(live.__kwdefaults__, live.__name__, attributes)
        undefined = {*_global_names(code), *cells}

        def look_up() -> None:
            current = variables_of(live)
            for name in sorted(undefined & (current.keys() | kept.keys())):
                undefined.remove(name)
                value = kept[name] if name in kept else self._value(current[name], name, attributes)
                if name in cells:
                    cells[name].cell_contents = value
                else:
                    names[name] = value
            for name in live.__globals__.keys() - names.keys():  # postponed annotations may need any
                names[name] = live.__globals__[name]

        look_up()
        self._late.append(look_up)
        return copied

    def _value(self, value: Any, name: str, attributes: frozenset[str]) -> Any:
        """Copy what could change in `value`. Of an object, the code reads only these `attributes`."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, Decorated):
            return value.recaptured(self)
        if isinstance(value, FunctionType):
            return value if self._is_library(value.__module__) else self.function(value)
        if isinstance(value, tuple):
            items = [self._value(item, name, attributes) for item in value]
            is_same = all(item is old for item, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        if isinstance(value, list | dict):
            return self._container(value, name, attributes)
        if isinstance(value, np.ndarray | set):
            copied = value.copy()
            self._watched.append((name, lambda: not _is_same(value, copied)))
            return copied
        return self._object(value, name, attributes)

    def _container(self, live: Any, name: str, attributes: frozenset[str]) -> Any:
        before = copy.copy(live)
        copied = copy.copy(live)
        self.remember(live, copied)
        for key in live if isinstance(live, dict) else range(len(live)):
            item = self._value(live[key], name, attributes)
            if item is not live[key]:
                copied[key] = item
        self._watched.append((name, lambda: not _is_same(live, before)))
        return copied

    def _object(self, live: Any, name: str, attributes: frozenset[str]) -> Any:
        """Copy a module, a class or an instance of the user's, if the code reads attributes of it."""
        if not self._is_users(live):
            return live
        before = {key: value for key, value in _attributes_of(live).items() if key in attributes}
        if not before:
            return live
        if id(live) not in self._objects:
            stand_in = _Snapshot(live) if isinstance(live, ModuleType | type) else copy.copy(live)
            self._objects[id(live)] = (live, stand_in, set())
        _, copied, copied_keys = self._objects[id(live)]
        for key, value in before.items():
            if key in copied_keys:
                continue
            copied_keys.add(key)
            vars(copied)[key] = self._value(value, f"{name}.{key}", attributes)
            self._watched.append((f"{name}.{key}", functools.partial(_has_changed, live, key, value)))
        return copied

    def _is_users(self, value: Any) -> bool:
        """Whether it is a module, class or instance that the user wrote, and whose attributes can be set."""
        if isinstance(value, ModuleType):
            return not self._is_library(value.__name__)
        kind = value if isinstance(value, type) else type(value)
        if issubclass(kind, enum.Enum) or not hasattr(value, "__dict__"):
            return False
        return kind.__name__ in _NAMESPACES or not self._is_library(kind.__module__)

    def _is_library(self, module: str | None) -> bool:
        package = _package(module)
        if package == self._home:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in _LIBRARIES or "site-packages" in file or "dist-packages" in file


class _Snapshot:
    """Stands for a module or a class, with the attributes that it had when this was made."""

    def __init__(self, live: Any) -> None:
        self._live = live

    def __getattr__(self, name: str) -> Any:
        if name == "_live":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self._live, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._live(*arguments, **keywords)


def original(value: Any) -> Any:
    """Return the class or module for which a captured value stands, or else the value."""
    return value._live if isinstance(value, _Snapshot) else value


def variables_of(function: Any) -> dict[str, Any]:
    """Return a function's globals and closure values, without those that are not set."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            names[name] = cell.cell_contents
        except ValueError:
            names.pop(name, None)
    return names


def _attributes_of(value: Any) -> Mapping[str, Any]:
    """Return the attributes that a user could set, leaving out methods and properties."""
    if isinstance(value, ModuleType):
        return vars(value)
    kind = value if isinstance(value, type) else type(value)
    inherited = {key: item for base in reversed(kind.__mro__) for key, item in vars(base).items()}
    data = {key: item for key, item in inherited.items() if not hasattr(item, "__get__")}
    return data if value is kind else data | vars(value)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _has_changed(owner: Any, attribute: str, before: Any) -> bool:
    return not _is_same(getattr(owner, attribute, _UNSET), before)


def _is_same(a: Any, b: Any) -> bool:
    """Whether two values have the same type and contents. Other objects are compared by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, int | float | str | set) and a == b


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of each function, lambda or comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _global_names(code: CodeType) -> set[str]:
    instructions = (each for inner in _code_objects(code) for each in dis.get_instructions(inner))
    return {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
