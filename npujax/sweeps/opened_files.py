"""Records the files that a reference function opens, so that a resumed sweep notices if they change.

`fingerprints` finds only the files whose names stand in the code. This module uses Python's audit hook, so it
also finds computed names, but not a file that a C library opens by itself.
"""

from __future__ import annotations

import contextvars
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from npujax.sweeps.fingerprints import file_digest
from npujax.sweeps.user_files import is_library

# By absolute path: the checksum of a file as it was first read, or one of the words below.
Opened = dict[str, str]

ABSENT = "absent"
WRITTEN = "written"  # the reference itself writes the file, as a log or a cache, so changes do not count

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_recording: contextvars.ContextVar[Opened | None] = contextvars.ContextVar("recording", default=None)


def recording_files(function: Callable[..., Any], opened: Opened) -> Callable[..., Any]:
    """Return a function that does the same, and adds the files that it opens to `opened`."""
    _add_hook()

    def recording(*arguments: Any) -> Any:
        token = _recording.set(opened)
        try:
            return function(*arguments)
        finally:
            _recording.reset(token)

    return recording


def have_changed(opened: Mapping[str, str]) -> bool:
    """Whether a file that was only read has other contents now."""
    return any(found != WRITTEN and found != _contents(path) for path, found in opened.items())


def _contents(path: str) -> str:
    return file_digest(Path(path)) or ABSENT


@functools.cache
def _add_hook() -> None:
    """Add the audit hook, once. Python cannot remove one, so this waits until it is needed."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    opened = _recording.get()
    file, _, flags = arguments
    if opened is None or isinstance(file, int):
        return
    token = _recording.set(None)  # taking the checksum opens the file too
    try:
        _record(opened, os.path.abspath(os.fsdecode(file)), flags)
    except ValueError:  # it is no path, or a file in __pycache__ that belongs to no module
        pass
    finally:
        _recording.reset(token)


def _record(opened: Opened, path: str, flags: int) -> None:
    if Path(path).parent.name == "__pycache__":
        path = importlib.util.source_from_cache(path)
    if path.startswith(_OF_THE_SYSTEM) or is_library(path):
        return
    if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe would empty it
        return
    # `np.memmap` opens a file for update unless it is told otherwise, so that alone is no write.
    if flags & (os.O_WRONLY | os.O_CREAT):
        opened[path] = WRITTEN
    elif path not in opened:
        opened[path] = _contents(path)
