"""Writes a case's files and its manifest."""

import dataclasses
import functools
import importlib.metadata
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Error, error
from npujax.golden import files
from npujax.golden.case import Case
from npujax.golden.folder import kept_copy, staged, writing_in
from npujax.golden.formats import Format
from npujax.golden.manifest import checksum, entries, is_ours, read_manifest, write_manifest
from npujax.golden.numbers import Array

_USUAL = re.compile(r"((input|golden|float64|writers)_\d+|value_.+)\.(npy|npz|pt)")


def write_case(folder: Path, case: Case, form: Format, *, force: bool = False) -> list[str]:
    """Return the names of the files of data. Several processes may write TTK cases into one folder."""
    names, earlier = form.files(case), check_free(folder, form, force=force)
    with writing_in(folder):
        if not force and (taken := [name for name in names.values() if (folder / name).exists()]):
            raise error("file", f"{taken[0]} is already there", file=str(folder), help=_FORCE)
        with staged(folder, form.manifest, earlier, shared=form.shares_folder) as place:
            (place / form.manifest).parent.mkdir(exist_ok=True)
            write_manifest(place / form.manifest, _written(place, case, form, names))
            check_free(folder, form, force=force)  # writing may have taken long
    return list(names.values())


_FORCE = "--force, or force=True, replaces it"


def check_free(folder: Path, form: Format, *, force: bool) -> set[str]:
    """Return the files of the golden that is there. Even on request, no other file is given up."""
    if form.suffix == ".pt":
        files.need_torch()
    with writing_in(folder):
        kept = kept_copy(folder, form.manifest)
        earlier = _listed(folder, form, force=force) | _listed(kept, form, force=force)
        own = folder / form.case if form.is_ttk else folder
        if own.exists() and form.name != "bin":
            usual = files.TTK_NAME if form.is_ttk else _USUAL
            for path in _files_in(own, kept):
                name = path.relative_to(folder).as_posix()
                if name not in earlier and not (path.parent == own and usual.fullmatch(path.name)):
                    message = f"the folder holds {name}, which is no part of a golden"
                    raise error("file", message, file=str(folder), help="choose a new or empty folder")
                earlier.add(name)
    if earlier and not force:
        raise error("file", "the folder already holds a golden", file=str(own), help=_FORCE)
    return earlier


def _files_in(folder: Path, kept: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from () if path == kept or path.name.startswith(".npujax-") else _files_in(path, kept)
        else:
            yield path


def _listed(folder: Path, form: Format, *, force: bool) -> set[str]:
    if not (path := folder / form.manifest).is_file():
        return set()
    try:
        return {form.manifest, *(entry["file"] for entry in entries(read_manifest(path)))}
    except Error:
        if force and is_ours(path):
            return {form.manifest}
        raise


def _written(place: Path, case: Case, form: Format, names: dict[tuple[str, int], str]) -> dict[str, Any]:
    def entry(kind: str, number: int, array: Array | None) -> Any:
        if array is None:
            return None
        (path := place / names[kind, number]).parent.mkdir(parents=True, exist_ok=True)
        if kind == "writers":
            np.savez_compressed(path, writers=array)
        else:
            files.write_array(path, array)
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
            "nonfinite": each.nonfinite,
            "tiles": each.tiles and dataclasses.asdict(each.tiles),
            "reference": entry("reference", number, each.reference),
            "writers": entry("writers", number, each.writers),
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
