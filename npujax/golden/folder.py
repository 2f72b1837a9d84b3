"""Writes a folder so that it appears whole or not at all."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from npujax.diagnostics import error

_OURS = re.compile(r"(input|golden)_\d+\.npy")


def check_free(folder: Path, *, replace: bool) -> None:
    """Even on request, only a folder that holds nothing but a golden is replaced."""
    try:
        names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    except OSError as problem:
        raise error("file", f"cannot write here: {problem.strerror}", file=str(folder)) from None
    if others := [name for name in names if not _OURS.fullmatch(name)]:
        message = f"the folder holds {others[0]}, which is no part of a golden"
        raise error("file", message, file=str(folder), help="choose a new or empty folder")
    if names and not replace:
        raise error("file", "the folder already holds a golden", file=str(folder), help="--force replaces it")


@contextlib.contextmanager
def whole_folder(folder: Path, *, replace: bool) -> Iterator[Path]:
    """Give a place to write in, and move it to `folder` once the block has ended well."""
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        try:
            (new := scratch / "new").mkdir()
            yield new
            check_free(folder, replace=replace)
            if folder.exists():
                folder.rename(scratch / "old")
            new.rename(folder)
        finally:
            if (scratch / "old").exists() and not folder.exists():
                (scratch / "old").rename(folder)
            shutil.rmtree(scratch)
    except OSError as problem:
        raise error("file", f"cannot write here: {problem.strerror}", file=str(folder)) from None
