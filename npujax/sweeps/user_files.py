"""Finds the Python files of the user's own that a file imports, without running any of them."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from npujax.diagnostics import ignoring_warnings

PACKAGE = Path(__file__).parents[1]
_LIBRARY_FOLDERS = (PACKAGE.resolve(), Path(sysconfig.get_path("stdlib")).resolve())
_IMPORTERS = ("import_module", "__import__")


@functools.cache
def is_library(file: str) -> bool:
    """Whether the file belongs to Python, to npujax or to an installed package."""
    if file.startswith("<"):
        return file.startswith("<frozen")
    path = Path(file).resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def with_imports(files: Iterable[str]) -> set[Path]:
    """Return the files and the user's files that they import, directly or not, also inside functions.

    An import whose name is computed at run time is not found.
    """
    pending = [Path(file).absolute() for file in files if os.path.isfile(file)]
    # The command lets a file import its neighbours, as Python does for a script.
    roots = [*dict.fromkeys(str(path.parent) for path in sorted(pending)), *sys.path]
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path in found:
            continue
        found.add(path)
        for name, level in _imports(path):
            if level:
                package = path.parents[level - 1 : level]  # none if the import climbs past the root
                imported = list(_files_under([str(folder) for folder in package], name))
            elif name.partition(".")[0] == PACKAGE.name:
                imported = []
            else:
                imported = [*_files_under(roots, name), *_loaded_files(name)]
            pending += (Path(file).absolute() for file in imported if not is_library(file))
    return found


def _imports(path: Path) -> set[tuple[str, int]]:
    """Return each dotted name that may be a module, with the number of dots before it."""
    try:
        return _imports_of_text(path.read_bytes()) if path.suffix == ".py" else set()
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()


@functools.lru_cache(1024)
def _imports_of_text(text: bytes) -> set[tuple[str, int]]:
    with ignoring_warnings("<unknown>"):
        return set(_imported_names(ast.parse(text)))


def _imported_names(tree: ast.Module) -> Iterator[tuple[str, int]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((each.name, 0) for each in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = f"{module}." if module else ""
                yield from ((start + each.name, level) for each in names)
                if level:
                    yield "__init__", level
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[ast.Constant(value=str(name)), *_],
            ) if called in _IMPORTERS:
                bare = name.lstrip(".")
                yield bare, len(name) - len(bare)


def _files_under(folders: list[str], name: str) -> Iterator[str]:
    """Yield the file of each package on the way to a module, and the module's own."""
    loaders = (
        (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
        (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
    )
    first, _, rest = name.partition(".")
    for folder in folders:
        if is_library(folder):
            continue
        spec = importlib.machinery.FileFinder(folder, *loaders).find_spec(first)
        if spec and spec.origin:
            yield spec.origin
        if spec and rest:
            yield from _files_under(list(spec.submodule_search_locations or ()), rest)


def _loaded_files(name: str) -> Iterator[str]:
    """Yield the files of a module that is loaded. It may lie off the path, as in an editable install."""
    first, _, rest = name.partition(".")
    attributes = getattr(sys.modules.get(first), "__dict__", {})
    file = attributes.get("__file__")
    if isinstance(file, str) and os.path.isfile(file):
        yield file
        if rest and "__path__" in attributes:
            yield from _files_under(list(attributes["__path__"]), rest)
