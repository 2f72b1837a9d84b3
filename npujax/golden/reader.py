"""Reads a case back: by its manifest or, where another tool wrote it, by the names of its files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import announce, error, warning
from npujax.golden import files
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Case, Input, Label, Output, TileMap
from npujax.golden.folder import kept_copy
from npujax.golden.formats import BESIDE, MANIFEST, ttk_folder
from npujax.golden.manifest import Manifest, checksum, is_ours, read_manifest
from npujax.golden.numbers import Array, dtype_named
from npujax.ops.dtypes import DType

_PLAIN_NAME = re.compile(r"(?P<role>input|golden)_(?P<index>\d+)\.(?:npy|pt)")


def read_case(path: Path) -> Case:
    """Return the case in a golden's folder, a TTK case's folder, or a folder with just one TTK case."""
    try:
        found = find_manifest(path)
        if not found:
            return _by_names(_case_folder(path))
        root, name = found
        if root == kept_copy(root.parent, name):
            _report_cut_short(path, has_earlier=(root / name).is_file())
        return _by_manifest(root, name)
    except OSError as problem:
        file = str(problem.filename or path)
        raise error("file", f"cannot read it: {problem.strerror}", file=file) from None


def _report_cut_short(path: Path, *, has_earlier: bool) -> None:
    message = "the writing of this golden was cut short"
    if not has_earlier:
        raise error("file", message, file=str(path), help="write it again")
    message += ", so the earlier one is read, and the files in the folder may not be its own"
    hint = "write it again before a device reads its inputs"
    announce(warning("file", message, file=str(path), help=hint), stacklevel=4)


def _case_folder(path: Path) -> Path:
    """Return the folder that a path means. A TTK case may go by its name, though its folder's is hashed."""
    if os.path.exists(path):  # unlike Path.exists, this takes a name that is too long for a file
        return path
    hashed = path.parent / ttk_folder(path.name)
    return hashed if hashed.exists() else path


def find_manifest(path: Path) -> tuple[Path, str] | None:
    """Return the folder that the manifest's paths start from, and the manifest's own path in it."""
    path = _case_folder(path)
    for root, name in _manifest_places(path):
        kept = kept_copy(root, name)
        if kept.exists():  # a write was cut short
            return kept, name
        if (root / name).is_file():
            return root, name
    cases = sorted(each.name.removesuffix(BESIDE) for each in path.glob(f"*{BESIDE}"))
    if len(cases) > 1:
        message = f"expected one case, but found {len(cases):,}"
        raise error("usage", message, file=str(path), help=f"name one, such as {path / cases[0]}")
    return find_manifest(path / cases[0]) if cases else None


def listing_of(file: Path) -> tuple[Path, int] | None:
    """Return the golden whose manifest lists this file as an output, and that output's number."""
    file = file.resolve()
    for folder in file.parents[:2]:
        for root, name in _manifest_places(folder):
            if is_ours(root / name):
                listed = [root / each["file"] for each in read_manifest(root / name)["outputs"]]
                return (folder, listed.index(file)) if file in listed else None
    return None


def _manifest_places(path: Path) -> list[tuple[Path, str]]:
    named = path.resolve() if path.name in ("", "..") else path
    return [(path, MANIFEST), (named.parent, f"{named.name}{BESIDE}/{MANIFEST}")]


def _by_manifest(root: Path, name: str) -> Case:
    manifest = read_manifest(root / name)
    try:
        return _listed_case(root, manifest)
    except (KeyError, TypeError, ValueError) as problem:
        message = f"expected the fields of a manifest, but found them wrong at {problem}"
        raise error("file", message, file=str(root / name)) from None


def _listed_case(root: Path, manifest: Manifest) -> Case:
    def verified(entry: dict[str, Any]) -> Path:
        path = root / entry["file"]
        found = checksum(path)
        if found != entry["sha256"]:
            message = f"it was altered: expected SHA-256 {entry['sha256']}, but found {found}"
            raise error("file", message, file=str(path))
        return path

    def load(entry: dict[str, Any] | None) -> Any:
        if entry is None:
            return None
        # A wrong size or type says more than a wrong checksum, so it is looked for first.
        array = files.read_exactly(root / entry["file"], dtype_named(entry["dtype"]), entry["shape"])
        verified(entry)
        return array

    def writers(entry: dict[str, Any]) -> Array:
        with np.load(verified(entry)) as archive:
            return archive["writers"]

    def bound(entry: dict[str, Any]) -> Bound:
        dtype = dtype_named(entry["dtype"]).numpy
        with np.load(verified(entry)) as archive:
            low, high = (archive[end].view(dtype).reshape(entry["shape"]) for end in ("low", "high"))
            return Bound(low, high, archive["others"])

    def output(entry: dict[str, Any]) -> Output:
        label = entry["label"]
        tiles = entry["tiles"]
        return Output(
            entry["name"],
            load(entry),
            load(entry["reference"]),
            label and _label(label, dtype_named(entry["dtype"])),
            tiles and _tile_map(tiles),
            entry["writers"] and writers(entry["writers"]),
            entry["nonfinite"],
            bound(entry["bounds"]) if entry.get("bounds") else None,
        )

    return Case(
        tuple(Input(each["name"], load(each), each["role"], each["recipe"]) for each in manifest["inputs"]),
        tuple(map(output, manifest["outputs"])),
        {each["name"]: load(each) for each in manifest["values"]},
        manifest,
    )


def _tile_map(fields: dict[str, Any]) -> TileMap:
    return TileMap(tuple(fields["shape"]), tuple(fields["axes"]), tuple(fields["sizes"]), fields["cores"])


def _label(fields: dict[str, Any], dtype: DType) -> Label:
    """Return a stored label.

    Release 0.1 did not store `reordered`. Its labels name the atomic, and a float one is mostly a sum.
    """
    because = fields.get("because", "")
    is_sum = dtype.is_float and because.startswith(("atomic_add", "atomic_sub"))
    return Label(**{"reordered": because.startswith("atomic_") and not is_sum, **fields})


def numbered_files(folder: Path, role: str) -> list[Path]:
    """Return the files of one role, in order. Their indices must run from 0 without gaps."""
    found = []
    for path in folder.iterdir():
        named = files.TTK_NAME.fullmatch(path.name) or _PLAIN_NAME.fullmatch(path.name)
        if named and named["role"] == role:
            found.append((int(named["index"]), path))
    indices = [index for index, _ in sorted(found)]
    if indices != list(range(len(found))):
        message = f"expected {role} files numbered from 0 without gaps or repeats, but found {indices}"
        raise error("file", message, file=str(folder))
    return [path for _, path in sorted(found)]


def is_absent(path: Path) -> bool:
    """Whether the file is TTK's mark for an optional input that is not given."""
    return path.stem.endswith("_none")


def _by_names(folder: Path) -> Case:
    def arrays(role: str) -> Sequence[tuple[str, Array]]:
        paths = (path for path in numbered_files(folder, role) if not is_absent(path))
        return [("_".join(path.stem.split("_")[:2]), _as_named(path)) for path in paths]

    goldens = arrays("golden")
    if not goldens:
        message = f"expected {MANIFEST} or files such as golden_0_float16__shape_2x8.bin, but found neither"
        raise error("file", message, file=str(folder), help="for a bare golden.bin, name the file itself")
    inputs = [Input(*pair) for pair in arrays("input")]
    inputs += [
        Input(name, array.reshape(()) if array.size == 1 else array, "scalar")
        for name, array in arrays("scalar")
    ]
    return Case(tuple(inputs), tuple(Output(*pair) for pair in goldens))


def _as_named(path: Path) -> Array:
    array = files.read_array(path)
    dtype, _ = files.described_by_name(path)
    return files.conforming(array, dtype, array.shape, str(path)) if dtype else array
