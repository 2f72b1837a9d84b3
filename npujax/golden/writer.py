"""Writes a case's files and its manifest."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Error, error
from npujax.golden import files
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Case
from npujax.golden.folder import SCRATCH, kept_copy, staged, writing_in
from npujax.golden.formats import BESIDE, MANIFEST, Format, is_inside
from npujax.golden.manifest import checksum, entries, is_ours, read_manifest, write_manifest
from npujax.golden.numbers import Array, bits

_USUAL = re.compile(r"((input|golden|float64|writers|bounds)_\d+|value_.+)\.(npy|npz|pt)")
_FORCE = "--force, or force=True, replaces it"


def write_case(
    folder: Path, case: Case, form: Format, *, force: bool = False, among_others: bool = False
) -> list[str]:
    """Write a case, and return the names of its files of data.

    With `among_others`, the folder may hold other files, which stay. Several processes may write TTK cases
    into one folder.
    """
    names = form.files(case)
    earlier = functools.partial(check_free, folder, form, force=force, among_others=among_others)
    with writing_in(folder):
        ours = earlier()
        was_unhashed = bool(_unhashed_files(folder, form, force=force))
        taken = [name for name in names.values() if name not in ours and (folder / name).exists()]
        if taken and not force:
            raise error("file", f"{taken[0]} is already there", file=str(folder), help=_FORCE)
        with staged(folder, form.manifest, earlier, shared=form.shares_folder or among_others) as place:
            (place / form.manifest).parent.mkdir(exist_ok=True)
            write_manifest(place / form.manifest, _written(place, case, form, names))
        if was_unhashed:
            for name in (form.case, form.case + BESIDE):
                with contextlib.suppress(OSError):  # it holds files of the user's
                    (folder / name).rmdir()
    return list(names.values())


def check_free(folder: Path, form: Format, *, force: bool, among_others: bool = False) -> set[str]:
    """Return the files of the golden that is there, or raise an error if the folder may not be written.

    `force` allows an earlier golden to be replaced, but never a file that is no part of a golden.
    """
    if form.suffix == ".pt":
        files.need_torch()
    with writing_in(folder):
        kept = kept_copy(folder, form.manifest)
        whole = _listed(kept, form.manifest, force=force) | _unhashed_files(folder, form, force=force)
        listed = _listed(folder, form.manifest, force=force)
        earlier = whole | listed
        own = folder / form.case_folder if form.is_ttk else folder
        if own.exists() and form.name != "bin" and not among_others:
            usual = files.TTK_NAME if form.is_ttk else _USUAL
            for path in _files_in(own, kept):
                name = path.relative_to(folder).as_posix()
                if name not in earlier and not (path.parent == own and usual.fullmatch(path.name)):
                    message = f"the folder holds {name}, which is no part of a golden"
                    raise error("file", message, file=str(folder), help="choose a new or empty folder")
                earlier.add(name)
        leftovers = listed - whole if kept.exists() else set()  # left by a write that was cut short
    if earlier - leftovers and not force:
        raise error("file", "the folder already holds a golden", file=str(own), help=_FORCE)
    return earlier


def _unhashed_files(folder: Path, form: Format, *, force: bool) -> set[str]:
    """Return the files of this TTK case if it was stored under its own name, where TTK does not look."""
    manifest = f"{form.case}{BESIDE}/{MANIFEST}"
    is_file_name = "/" not in form.case and is_inside(manifest) and len(os.fsencode(form.case)) < 240
    if form.is_ttk and manifest != form.manifest and is_file_name:
        return _listed(folder, manifest, force=force)
    return set()


def _files_in(folder: Path, kept: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.is_dir() or path.is_symlink():
            yield path
        elif path != kept and not path.name.startswith(SCRATCH):
            yield from _files_in(path, kept)


def _listed(folder: Path, manifest: str, *, force: bool) -> set[str]:
    """Return the manifest and the files that it lists, or nothing if there is none."""
    path = folder / manifest
    if not path.is_file():
        return set()
    try:
        return {manifest, *(entry["file"] for entry in entries(read_manifest(path)))}
    except Error:
        if force and is_ours(path):
            return {manifest}
        raise


def _written(place: Path, case: Case, form: Format, names: dict[tuple[str, int], str]) -> dict[str, Any]:
    """Write the files of data, and return the fields of their manifest."""

    def entry(kind: str, number: int, array: Array | None, bound: Bound | None = None) -> Any:
        if array is None:
            return None
        path = place / names[kind, number]
        path.parent.mkdir(parents=True, exist_ok=True)
        if bound is not None:  # as bits, since NumPy's files lack bfloat16
            np.savez(path, low=bits(bound.low), high=bits(bound.high), others=bound.others)
        elif kind == "writers":
            np.savez_compressed(path, writers=array)
        else:
            files.write_array(path, array.reshape(form.stored_shape(names[kind, number], array.shape)))
        sizes = {"dtype": array.dtype.name, "shape": list(array.shape), "bytes": path.stat().st_size}
        return {"file": names[kind, number], **sizes, "sha256": checksum(path)}

    inputs = [
        {"name": each.name, "role": each.role, "recipe": each.recipe, **entry("input", number, each.array)}
        for number, each in enumerate(case.inputs)
    ]
    outputs = [
        {
            "name": each.name,
            **entry("golden", number, each.array),
            "label": each.label and dataclasses.asdict(each.label),
            "nonfinite": each.nonfinite_note,
            "tiles": each.tiles and dataclasses.asdict(each.tiles),
            "reference": entry("reference", number, each.reference),
            "writers": entry("writers", number, each.writers),
            "bounds": each.bound and entry("bounds", number, each.bound.low, each.bound),
        }
        for number, each in enumerate(case.outputs)
    ]
    values = [
        {"name": name, **entry("value", n, array)} for n, (name, array) in enumerate(case.values.items())
    ]
    listed = {"inputs": inputs, "outputs": outputs, "values": values}
    return {"format": form.name, "versions": versions(), **listed, **case.origin}


@functools.cache
def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("npujax", "jax", "numpy", "ml_dtypes")}
    return found | {"python": platform.python_version()}
