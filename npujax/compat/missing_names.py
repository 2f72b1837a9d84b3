"""Lets a file use any public name of `pypto_pro`. One that npujax lacks is refused where it is used."""

from __future__ import annotations

import contextlib
import enum
import importlib.abc
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from npujax.diagnostics import Error, did_you_mean
from npujax.pypto.types import WithMembers
from npujax.pypto.unsupported import Unsupported

_PACKAGES = ("pypto_pro", "pypto")


def _missing(owner: str, name: str, known: Iterable[str]) -> Any:
    """Return what stands for a name that a module, an enumeration or an object lacks."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name}")
    if name.endswith("Error"):  # `except` and `pytest.raises` take only a true class
        return Error
    return Unsupported(f"{owner}.{name}", hint=did_you_mean(name, known))


def _with_any_name(module: ModuleType) -> contextlib.AbstractContextManager[Any]:
    spelled = module.__name__.replace("npujax.language", "pl")
    own_getattr = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if own_getattr:
            with contextlib.suppress(AttributeError):
                return own_getattr(name)
        return _missing(spelled, name, dir(module))

    return mock.patch.dict(vars(module), __getattr__=look_up)


class _WithAnyMember(enum.EnumType):
    """The metaclass that each enumeration of `pl` has under the stand-ins."""

    def __getattr__(cls, name: str) -> Any:
        if not name.startswith("_") and name in cls.__members__:
            return cls.__members__[name]
        return _missing(f"pl.{cls.__name__}", name, vars(cls)["_member_names_"])


def _missing_data_type(owner: type, name: str) -> Any:
    return _missing("pl.DataType", name, filter(str.isupper, vars(owner)))


class PlatformInfo(SimpleNamespace):
    """The result of `get_platform_info`."""

    def __getattr__(self, name: str) -> Any:
        return _missing("get_platform_info()", name, vars(self))


def _is_in_pypto(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PACKAGES


class _MemberImporter(importlib.abc.Loader):
    """Imports `pypto_pro.a.b` as the attribute `b` of `pypto_pro.a`, whatever that is."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, member = name.rpartition(".")
        if _is_in_pypto(parent) and hasattr(sys.modules[parent], member):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        parent, _, member = spec.name.rpartition(".")
        return getattr(sys.modules[parent], member)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: the member is complete."""


@contextlib.contextmanager
def any_name_usable(modules: dict[str, ModuleType]) -> Iterator[None]:
    """Give every public name to PyPTO's modules among these, and to their namespaces and enumerations."""
    own = [module for name, module in modules.items() if _is_in_pypto(name)]
    members = [value for module in own for name, value in vars(module).items() if not name.startswith("_")]
    namespaces = [member for member in members if isinstance(member, ModuleType)]
    enumerations = [member for member in members if isinstance(member, enum.EnumType)]
    importer: Any = _MemberImporter()
    with contextlib.ExitStack() as undo:
        for module in {*own, *namespaces}:
            undo.enter_context(_with_any_name(module))
        for enumeration in enumerations:
            undo.callback(setattr, enumeration, "__class__", type(enumeration))
            enumeration.__class__ = _WithAnyMember
        undo.enter_context(mock.patch.object(WithMembers, "__getattr__", _missing_data_type, create=True))
        known = set(sys.modules)
        sys.meta_path.insert(0, importer)
        try:
            yield
        finally:
            sys.meta_path.remove(importer)
            for name in filter(_is_in_pypto, sys.modules.keys() - known):
                del sys.modules[name]
