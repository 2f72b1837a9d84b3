"""Tells one version of the user's code from another, so that a resumed sweep redoes outdated results.

A difference that does not matter only costs a rerun, so doubtful differences count as changes. The search is
still best effort: it cannot see what the code reads from a server, or the state inside a library.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from npujax.diagnostics import Location
from npujax.golden.manifest import checksum
from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.pypto.source import Source
from npujax.runtime.graphs.program import Program
from npujax.runtime.kernels.function import KernelFunction
from npujax.sweeps.user_files import is_library, with_imports

_PLAIN = (bool, int, float, complex, str, bytes, type(None), type(...))
_MOST_VALUES = 5_000_000  # code that reaches more objects than this counts as changed on every run
_LONGEST_NAME = 1024
_HEAP_TYPE = 1 << 9  # the flag of every class that Python code defines
_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")


@dataclass(frozen=True)
class Fingerprint:
    sources: str  # a digest of the user's Python files
    state: str  # a digest of the loaded code, and of the values, data files and environment that it names


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def file_digest(path: Path) -> str | None:
    """Return the checksum of a file's contents, or None if the file cannot be read."""
    try:
        return checksum(path)
    except OSError:
        return None


def fingerprint(*roots: Any) -> Fingerprint:
    """Return the fingerprint of functions or other objects, and of all that they lead to."""
    walk = _Walk(roots)
    state = walk.run()
    # The running script also holds the call of the sweep, which may be edited to ask for more cases.
    # What the roots use of it is in `state`.
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").absolute()
    files = with_imports(walk.files) - {script}
    sources = sorted((path.name, file_digest(path) or "") for path in files)
    variables = [(text, os.environ[text]) for text in sorted(walk.texts & os.environ.keys())]
    return Fingerprint(digest(sources), digest(state, variables, _data_files(walk)))


def _data_files(walk: _Walk) -> list[tuple[str, str | None]]:
    """Return the name and checksum of each file that a string in the code may name, such as weights."""
    named_folders = filter(os.path.isdir, walk.texts - {".", "..", "/"})
    folders = {"", *map(os.path.dirname, walk.files), *named_folders}
    names = [text for text in walk.texts if os.path.splitext(text)[1] not in ("", ".", ".log")]
    paths = {os.path.abspath(os.path.join(folder, name)) for folder in folders for name in names}
    found = (Path(path) for path in sorted(paths) if os.path.isfile(path) and os.path.getsize(path))
    return [(path.name, file_digest(path)) for path in found]


class _Walk:
    """Hashes a graph of Python objects. It enters the user's code, and takes a library's by its version."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.files: set[str] = set()  # the source files of the user's functions and modules
        self.texts: set[str] = set()  # strings that may name a file, a variable or an attribute
        self._roots = list(roots)
        self._names: set[str] = set()  # the globals and attributes that the code uses
        self._modules: list[tuple[ModuleType, set[str]]] = []  # each with the attributes that were visited
        self._seen: dict[int, tuple[int, Any]] = {}  # keeping each value stops its id being reused

    def run(self) -> str:
        """Return the hash of all that the roots lead to, or a random one if there is too much to visit."""
        hashed = hashlib.blake2b()
        pending = list(self._roots)
        for _ in range(_MOST_VALUES):
            pending = pending or self._module_attributes()
            if not pending:
                return hashed.hexdigest()
            label, parts = self._described(pending.pop())
            hashed.update(repr((label, len(parts))).encode(errors="backslashreplace"))
            pending += parts
        return uuid.uuid4().hex

    def _module_attributes(self) -> list[Any]:
        """Return the attributes of the user's modules that the code names, and that were not yet visited."""
        found = []
        for module, visited in self._modules:
            for name in sorted(vars(module).keys() - visited):
                if (name in self._names or name in self.texts) and not name.startswith("__"):
                    visited.add(name)
                    found.append((name, vars(module)[name]))
        return found

    def _described(self, value: Any) -> tuple[object, list[Any]]:
        """Return a label that is hashed for the value itself, and the values in it, which are hashed next."""
        kind = type(value)
        if kind is str and len(value) <= _LONGEST_NAME:
            self.texts.add(value)
        if kind is int:
            return ("int", hex(value)), []  # `repr` refuses a long one
        if kind in _PLAIN:
            return value, []
        if kind is tuple:
            return "tuple", list(value)
        if kind in (set, frozenset):
            return "set", sorted(value, key=repr)
        if kind is CodeType:
            self._names.update(value.co_names)
            code = (value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames)
            return code, list(value.co_consts)
        if id(value) in self._seen:
            return ("again", self._seen[id(value)][0]), []
        self._seen[id(value)] = (len(self._seen), value)
        try:
            return self._described_object(value)
        except Exception:  # a lock or an open file cannot be pickled, and a user's class may raise anything
            return kind.__qualname__, [kind, _attributes(value)]

    def _described_object(self, value: Any) -> tuple[object, list[Any]]:
        kind = type(value)
        match value:
            case list() if kind is list:
                return "list", list(value)
            case dict() if kind is dict:
                return "dict", list(value.items())
            case FunctionType():
                return self._function(value)
            case ModuleType():
                return self._module(value)
            case type():
                return _class(value)
            case staticmethod() | classmethod():
                return kind.__name__, [value.__func__]
            case property():
                return "property", [value.fget]
            case functools.cached_property():
                return "property", [value.func]
            case os.PathLike():
                return "path", [os.fspath(value)]
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return _array(np.asarray(value)), []
            case DType() | np.dtype():
                return repr(value), []
            case Source():
                return "kernel", [value.original]
            case Program():
                return value.to_mlir(), [value.options]
            case KernelFunction():
                return "kernel", [value.variant, value.options]
            case Iterator():
                return kind.__qualname__, [_attributes(value)]
        if inspect.ismethod(value):
            return "method", [value.__func__, value.__self__]
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8)
            return (str(value.dtype), tuple(value.shape), _array(raw.numpy())), []
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
            return _array(np.asarray(value)), []
        if _is_from_library(kind) and hasattr(value, "__wrapped__"):  # such as `jax.jit`'s or `lru_cache`'s
            return (kind.__qualname__, _holds_results(value)), [value.__wrapped__]
        return _pickled(value)

    def _function(self, function: FunctionType) -> tuple[object, list[Any]]:
        code = function.__code__
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it was never set
                cells.append(cell.cell_contents)
        if is_library(code.co_filename) and not any(function is root for root in self._roots):
            # A decorator's closure holds the function that it wraps, and a factory's its settings.
            label = (code.co_qualname, _version(function.__globals__.get("__name__")), code.co_code)
            return label, [each for each in cells if callable(each) or type(each) in _PLAIN]
        self.files.add(code.co_filename)
        named = [(name, function.__globals__[name]) for name in _names(code) if name in function.__globals__]
        defaults = (function.__defaults__, function.__kwdefaults__)
        return "function", [code, *defaults, vars(function), cells, named]

    def _module(self, module: ModuleType) -> tuple[object, list[Any]]:
        file = vars(module).get("__file__")
        if _is_library_module(module):
            return (module.__name__, _version(module.__name__)), []
        if file:
            self.files.add(file)
        self._modules.append((module, set()))
        return module.__name__, []


def _holds_results(wrapper: Any) -> bool:
    """Whether it is a user's cached function that has run. It may then hold what a file used to say."""
    code = getattr(wrapper.__wrapped__, "__code__", None)
    is_cached = code and not is_library(code.co_filename) and hasattr(wrapper, "cache_info")
    return bool(is_cached and wrapper.cache_info().currsize)


def _names(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that the code uses, also in the functions nested in it."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_library_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return is_library(file) if file else module.__name__.partition(".")[0] in sys.stdlib_module_names


def _is_from_library(kind: type) -> bool:
    """Whether a library defines the class.

    `__module__` alone does not tell: a class that the user made by `exec` or a factory may name `builtins` or
    `types` there.
    """
    module = sys.modules.get(kind.__module__)
    if module is None or not _is_library_module(module):
        return False
    is_made_at_run_time = (
        kind.__module__ in ("builtins", "types", "abc", "enum") and kind.__flags__ & _HEAP_TYPE
    )
    return not is_made_at_run_time or kind.__name__ in vars(module)


def _version(module_name: str | None) -> str:
    package = sys.modules.get(str(module_name).partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def _class(kind: type) -> tuple[object, list[Any]]:
    if _is_from_library(kind):
        return (kind.__module__, kind.__qualname__, _version(kind.__module__)), []
    attributes = [(name, value) for name, value in vars(kind).items() if name not in _BOOKKEEPING]
    return kind.__qualname__, [kind.__bases__, *attributes]


def _array(array: np.ndarray[Any, Any]) -> object:
    return array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).digest()


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _pickled(value: Any) -> tuple[object, list[Any]]:
    """Describe any other object as `pickle` would: by its class, its state and its items."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, [type(value), _attributes(value)]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return "object", [type(value), *parts]


def program_digest(program: ir.Module) -> str:
    """Return a digest of a kernel's IR that is the same in every process and in every folder."""
    numbers: dict[Any, int] = {}

    def plain(part: Any) -> Any:
        if isinstance(part, Location):
            return part.line
        if isinstance(part, ir.Var | ir.Label | ir.Allocation):  # these compare by identity
            if part in numbers:
                return numbers[part]
            numbers[part] = len(numbers)
        if isinstance(part, DType):
            return part.name
        if isinstance(part, ir.Var):  # its name changes no result
            return "Var", [part.dtype.name, part.shape]
        if dataclasses.is_dataclass(part):
            fields = (each.name for each in dataclasses.fields(part) if each.name not in ("file", "origin"))
            return type(part).__name__, [plain(getattr(part, name)) for name in fields]
        if isinstance(part, tuple | list):
            return [plain(each) for each in part]
        return part if type(part) in _PLAIN else _Walk([part]).run()

    return digest(plain(program))
