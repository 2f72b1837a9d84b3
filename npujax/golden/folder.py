"""Puts a golden's files in place so that a reader finds the earlier golden or the new one, never a mix."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from npujax.diagnostics import error

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def kept_copy(folder: Path, manifest: str) -> Path:
    """Where the earlier golden stays whole while its files are replaced one by one."""
    return folder / f".earlier-{manifest.replace('/', '-')}"


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise error("file", f"cannot write here: {problem.strerror or problem}", file=str(folder)) from None


def write_whole(path: Path, text: str) -> None:
    """A file that is already there stays until the new one is complete."""
    with writing_in(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8", newline="")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".npujax-", dir=path.parent) as scratch:
            (new := Path(scratch, "new")).write_text(text, encoding="utf-8", newline="")
            new.replace(path)


@contextlib.contextmanager
def staged(folder: Path, manifest: str, earlier: Collection[str], *, shared: bool) -> Iterator[Path]:
    """Give a place to write in. Once the block has ended well, its files take the place of `earlier`."""
    folder = folder.resolve()
    in_place = shared or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK)
    home = folder if in_place and folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".npujax-", dir=home))
    try:
        (new := scratch / "new").mkdir()
        yield new
        if not (home != folder and (_moved(new, folder) or (not shared and _exchanged(new, folder)))):
            _replace_files(new, folder, manifest, earlier, scratch)
    finally:
        shutil.rmtree(scratch)


def _moved(new: Path, folder: Path) -> bool:
    """This fails if the folder holds anything, as when another process has just made it."""
    try:
        new.rename(folder)
    except OSError:
        return False
    return True


def _exchanged(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return bool(swap and not swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE))


def _replace_files(new: Path, folder: Path, manifest: str, earlier: Collection[str], scratch: Path) -> None:
    kept = kept_copy(folder, manifest)
    if (folder / manifest).exists() and not kept.exists():
        for name in filter(lambda name: (folder / name).exists(), earlier):
            (copy := scratch / "kept" / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                copy.hardlink_to(folder / name)
            except OSError:
                shutil.copyfile(folder / name, copy)
        (scratch / "kept").rename(kept)
    names = {path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()}
    for name in set(earlier) - names:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == manifest):
        top = name.partition("/")[0]
        if (new / name).exists() and not (top != name and _moved(new / top, folder / top)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(folder / name)
    if kept.exists():
        kept.rename(scratch / "done")
