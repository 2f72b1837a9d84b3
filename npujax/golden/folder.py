"""Puts a golden's files in place so that no reader finds a mix of the earlier golden and the new one."""

import contextlib
import ctypes
import hashlib
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from npujax.diagnostics import error

SCRATCH = ".npujax-"  # starts the name of a folder in which files are written aside
_MOST_WRITERS = 4  # a rerun looks for the leftovers of this many concurrent writers of one golden
# Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def kept_copy(folder: Path, manifest: str) -> Path:
    """Return the folder that keeps a copy of the earlier golden while its files are replaced one by one.

    It exists only during the replacement, so a reader that finds it knows that the write is not complete. It
    is empty if there was no earlier golden.
    """
    return folder / f".earlier-{manifest.replace('/', '-')}"


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Turn a failure to write into a `file` error."""
    try:
        yield
    except OSError as problem:
        raise error("file", f"cannot write here: {problem.strerror or problem}", file=str(folder)) from None


def write_whole(path: Path, text: str) -> None:
    """Write a text file. One that is already there stays until the new one is complete."""
    with writing_in(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8", newline="")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(path.parent, path.name) as scratch:
            new = scratch / "new"
            new.write_text(text, encoding="utf-8", newline="")
            new.replace(path)


@contextlib.contextmanager
def staged(
    folder: Path, manifest: str, earlier: Callable[[], Collection[str]], *, shared: bool
) -> Iterator[Path]:
    """Yield a scratch folder to write a golden in, and move its files into `folder` if the block succeeds.

    `earlier()` lists the files that they replace. With `shared`, `folder` holds other files too, which stay.
    """
    folder = folder.resolve()
    in_place = shared or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK)
    is_inside = in_place and folder.exists()
    home, other_home = (folder, folder.parent) if is_inside else (folder.parent, folder)
    home.mkdir(parents=True, exist_ok=True)
    target = f"{folder.name}/{manifest}"
    _clear_leftovers(other_home, target)
    with _scratch(home, target) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        with _locked(home, wait=True):
            replaced = earlier()
            if not is_inside and (_moved(new, folder) or (not shared and _exchanged(new, folder))):
                return
            _replace_files(new, folder, manifest, replaced, scratch)


def _scratch_paths(home: Path, target: str) -> Iterator[Path]:
    """Yield names for scratch folders. They follow from `target`, so a rerun need not list a large folder."""
    digest = hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
    return (home / f"{SCRATCH}{digest}-{number}" for number in itertools.count())


def _clear_leftovers(home: Path, target: str) -> None:
    """Remove the scratch folders that no living writer of `target` holds."""
    for path in itertools.islice(_scratch_paths(home, target), _MOST_WRITERS):
        with contextlib.suppress(OSError), _locked(path, wait=False):
            shutil.rmtree(path)


@contextlib.contextmanager
def _scratch(home: Path, target: str) -> Iterator[Path]:
    """Give an empty folder in `home`, and remove it afterwards."""
    _clear_leftovers(home, target)
    with contextlib.ExitStack() as stack:
        for path in _scratch_paths(home, target):
            try:
                path.mkdir()
            except FileExistsError:
                continue
            # Another writer may take it for a leftover before it is locked.
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                stack.enter_context(_locked(path, wait=False))
                break
        stack.callback(shutil.rmtree, path)
        yield path


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Hold a folder against other writers, or raise BlockingIOError. A killed process holds nothing."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no locks
        if not os.path.samestat(os.fstat(handle), folder.stat()):
            raise BlockingIOError
        yield
    finally:
        os.close(handle)


def remove(path: Path) -> None:
    """Delete a file, a link, or a folder with all that it holds."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _moved(new: Path, folder: Path) -> bool:
    """Rename `new`, and return whether that worked. It does not if `folder` already holds anything."""
    try:
        new.rename(folder)
    except OSError:
        return False
    return True


def _exchanged(a: Path, b: Path) -> bool:
    """Swap two folders in one step, and return whether the system could."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return bool(swap and not swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE))


def _replace_files(new: Path, folder: Path, manifest: str, earlier: Collection[str], scratch: Path) -> None:
    """Remove every old file before the first new one arrives, since other tools read no manifest.

    The manifest is replaced in between. So it lists whatever a kill leaves, for a rerun to clear.
    """
    kept = kept_copy(folder, manifest)
    if not kept.exists():
        has_earlier = (folder / manifest).exists()
        _copy_files(folder, earlier if has_earlier else (), scratch / "kept")
        (scratch / "kept").rename(kept)
    names = {path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()}
    for name in sorted({*earlier, *names} - {manifest}):
        (folder / name).unlink(missing_ok=True)
    (folder / manifest).parent.mkdir(exist_ok=True)
    (new / manifest).replace(folder / manifest)
    for name in sorted(names - {manifest}):
        top = name.partition("/")[0]
        if not (new / name).exists():  # it has moved with its subfolder
            continue
        if top != name and _moved(new / top, folder / top):
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(folder / name)
    kept.rename(scratch / "done")


def _copy_files(source: Path, names: Collection[str], target: Path) -> None:
    target.mkdir()
    for name in names:
        if (source / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (target / name).hardlink_to(source / name)
            except OSError:
                shutil.copyfile(source / name, target / name)
