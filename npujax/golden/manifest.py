"""The manifest: what a golden holds and where it came from. docs/formats.md describes each field."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.formats import is_inside

VERSION = 1
_MARK = "npujax_golden"

Manifest = dict[str, Any]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(path: Path, fields: Manifest) -> None:
    manifest = {_MARK: VERSION, **fields}
    path.write_text(json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1) + "\n", encoding="utf-8")


def is_ours(path: Path) -> bool:
    """Whether npujax wrote this file, even if it is damaged now."""
    return path.is_file() and f'"{_MARK}"'.encode() in path.read_bytes()


def read_manifest(path: Path) -> Manifest:
    file = str(path)
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as problem:
        raise error("file", f"cannot read it: {problem.strerror}", file=file) from None
    except (ValueError, RecursionError) as problem:
        raise error("file", f"expected a whole JSON manifest, but found: {problem}", file=file) from None
    if not isinstance(manifest, dict) or _MARK not in manifest:
        raise error("file", f"expected the manifest of a golden, but found no {_MARK!r} in it", file=file)
    if manifest[_MARK] != VERSION:
        message = f"expected format version {VERSION}, but found {manifest[_MARK]!r}"
        raise error("file", message, file=file, help="a later npujax may read it")
    expected = manifest.pop("sha256", None)
    found = _digest(manifest)
    if found != expected:
        raise error("file", f"it was altered: expected SHA-256 {expected}, but found {found}", file=file)
    for entry in entries(manifest):
        if not isinstance(entry["file"], str) or not is_inside(entry["file"]):
            raise error("file", f"expected files inside the folder, but found {entry['file']!r}", file=file)
    return manifest


def entries(manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Yield the entry of each file of data."""
    for group in ("inputs", "outputs", "values"):
        for entry in manifest.get(group, ()):
            extras = (entry.get(key) for key in ("reference", "writers", "bounds"))
            yield from filter(None, (entry, *extras))


def _digest(manifest: Manifest) -> str:
    """Return the SHA-256 of the content, not of the text, so that other line ends or spacing do no harm."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
