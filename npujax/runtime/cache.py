"""JAX's persistent cache of compilations, for the processes that are npujax's own."""

import atexit
import contextlib
import functools
import importlib.metadata
import os
import sys
import time
import warnings
from pathlib import Path

MAX_BYTES = 1 << 30
_SECONDS_BETWEEN_TRIMS = 60


@functools.cache
def keep_compilations() -> None:
    """Use the user's folder of caches, unless JAX is told of another. This does not import JAX."""
    if importlib.metadata.version("jaxlib") in ("0.10.0", "0.10.1"):
        return  # each hit would print a long false alarm about the machine's features
    # An entry that cannot be read or written only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    folder = _own_folder()
    if folder is None:
        return
    settings = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0}
    jax = sys.modules.get("jax")
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            if jax:
                jax.config.update(name, value)
    atexit.register(_trim_after_use, folder, _changed_at(folder))


def _own_folder() -> Path | None:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "npujax" / "jax"
    except RuntimeError:  # there is no home
        return None


def _changed_at(folder: Path) -> int | None:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return None


def _trim_after_use(folder: Path, changed_at: int | None) -> None:
    """Trim the cache if it may have grown: by this process, or by a sweep's workers."""
    if "jax" in sys.modules or _changed_at(folder) != changed_at:
        trim_compilations()


def trim_now_and_then() -> None:
    """Keep the cache within its limit while a long sweep fills it."""
    _trim_once(int(time.monotonic() // _SECONDS_BETWEEN_TRIMS))


@functools.lru_cache(1)
def _trim_once(period: int) -> None:
    trim_compilations()


def trim_compilations() -> None:
    """Delete the entries that were used least lately, until npujax's own cache is within its limit.

    JAX can bound a cache too, but it then needs `filelock` and lists the folder for each new entry.
    """
    folder = _own_folder()
    if folder is None or "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ:
        return
    given = os.environ.get("NPUJAX_CACHE_BYTES", "").strip() or str(MAX_BYTES)
    if not given.isdecimal():
        print(f"warning: NPUJAX_CACHE_BYTES must be a number of bytes, not {given!r}", file=sys.stderr)
        given = str(MAX_BYTES)
    entries = []
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            with contextlib.suppress(OSError):  # another process has just deleted it
                status = os.lstat(path)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in entries) - int(given)
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
