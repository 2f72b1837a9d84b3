"""Acts on a module when someone else imports it."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that leaves the finding and the loading to the others."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._is_asking = False  # the other finders, through a call that comes back here

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                vars(spec.loader).pop("exec_module", None)
                load(module)
                self._action()

            spec.loader.exec_module = load_and_act
        return spec


@contextlib.contextmanager
def once_imported(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` now if the module is loaded, or else as soon as the block loads it."""
    if sys.modules.get(name):
        action()
    watcher = _Watcher(name, action)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
