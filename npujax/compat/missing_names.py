"""Lets a file import any public name of `pypto_pro`. One that npujax lacks is refused where it is used."""

from __future__ import annotations

import contextlib
import difflib
import importlib.abc
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest import mock

from npujax.pypto.unsupported import Unsupported

_PREFIX = "pypto_pro."
_MISSPELLING = 0.8  # a name that is this like a known one is taken to be mistyped, and not missing


class _MemberImporter(importlib.abc.Loader):
    """Imports `pypto_pro.a.b` as the attribute `b` of `pypto_pro.a`, whatever that is."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, member = name.rpartition(".")
        if name.startswith(_PREFIX) and hasattr(sys.modules[parent], member):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        parent, _, member = spec.name.rpartition(".")
        return getattr(sys.modules[parent], member)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: the member is complete."""


def _with_any_name(module: ModuleType) -> contextlib.AbstractContextManager[Any]:
    spelled = module.__name__.replace("npujax.language", "pl")
    own_getattr = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if own_getattr:
            with contextlib.suppress(AttributeError):
                return own_getattr(name)
        close = difflib.get_close_matches(name, dir(module), n=1, cutoff=_MISSPELLING)
        if close or name.startswith("_"):
            hint = f"; did you mean {close[0]}?" if close else ""
            raise AttributeError(f"{spelled} has no attribute {name}{hint}")
        return Unsupported(f"{spelled}.{name}")

    return mock.patch.dict(vars(module), __getattr__=look_up)


@contextlib.contextmanager
def any_name_importable(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Give these modules of `pypto_pro` every public name and submodule, for the length of the block."""
    importer: Any = _MemberImporter()
    with contextlib.ExitStack() as undo:
        for module in modules:
            undo.enter_context(_with_any_name(module))
        known = set(sys.modules)
        sys.meta_path.insert(0, importer)
        try:
            yield
        finally:
            sys.meta_path.remove(importer)
            for name in sys.modules.keys() - known:
                if name.startswith(_PREFIX):
                    del sys.modules[name]
