"""Writes each case's golden and keeps it in step with its result; turns cases into a table for a card."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npujax.diagnostics import Error
from npujax.golden.folder import SCRATCH, kept_copy, remove, writing_in
from npujax.golden.formats import BESIDE, MANIFEST, Format, ttk_folder
from npujax.golden.making import case_of, with_bounds
from npujax.golden.manifest import entries, read_manifest
from npujax.golden.numbers import Array
from npujax.golden.writer import write_case
from npujax.sweeps.cases import Case
from npujax.sweeps.fingerprints import file_digest
from npujax.sweeps.judging import folder_name
from npujax.sweeps.records import Record
from npujax.sweeps.subjects import Job, Subject
from npujax.sweeps.tables.rows import Attribute, Operand, Place, Row

_OF_A_GOLDEN = re.compile(
    r"manifest\.json|(golden|(input|scalar|golden|float64|writers|bounds)_.+)\.(bin|npy|npz|pt)"
)


def write_golden(
    subject: Subject,
    root: Path,
    format_name: str,
    case: Case,
    job: Job,
    results: Sequence[Array],
    float64: Callable[[], Sequence[Array]],
) -> None:
    recipes = [str(each) if each else None for each in case.recipes]
    try:
        references: Sequence[Array | None] = float64()
    except Error:  # float64 mode refuses the kernel, as for a bitcast
        references = [None] * len(results)
    stored = case_of(
        subject.golden, job[1], results=results, references=references, seed=case.seed, recipes=recipes
    )
    folder, form = _place(root, format_name, case.name)
    write_case(folder, with_bounds(subject.golden, stored), form, force=True)


def _place(root: Path, format_name: str, case: str) -> tuple[Path, Format]:
    """Return the folder that the paths of a case's golden start from, and its format."""
    form = Format(format_name, case)
    return (root if form.is_ttk else root / folder_name(case)), form


@dataclass(frozen=True)
class GoldenFolder:
    """The folder `goldens` of a sweep."""

    root: Path | None  # None if the sweep has no folder
    format_name: str | None  # None if this run writes no goldens

    def checksum(self, record: Record) -> str | None:
        """Return what `is_intact` later needs for a case that has just run."""
        if not (self.root and self.format_name):
            return None
        found = None
        with contextlib.suppress(Error):  # no format takes the name
            folder, form = _place(self.root, self.format_name, record.case)
            found = file_digest(folder / form.manifest)
        if not found and "error[file]: cannot write here" in record.diagnostics:
            return "unwritten"  # no file matches this, so the next run tries again
        return found

    def is_intact(self, case: str, checksum: str | None) -> bool:
        if not (self.root and self.format_name and checksum):
            return True
        folder, form = _place(self.root, self.format_name, case)
        if file_digest(folder / form.manifest) != checksum or kept_copy(folder, form.manifest).exists():
            return False
        listed = entries(read_manifest(folder / form.manifest))
        return all(file_digest(folder / entry["file"]) == entry["sha256"] for entry in listed)

    def keep_only(self, cases: Collection[str], spared: Collection[Path]) -> None:
        """Remove the goldens of all other cases, and the leftovers of killed writes.

        Files that no golden would hold stay, such as a device's outputs, and so do those in `spared`.
        """
        if not (self.root and self.root.is_dir()):
            return
        kept = {spell(case) for case in cases for spell in (folder_name, ttk_folder)}
        with writing_in(self.root):
            for path in list(self.root.iterdir()):
                if path.name in kept or path.name.removesuffix(BESIDE) in kept:
                    continue
                if path.is_dir():
                    _remove_golden(path, spared, _listed_in(path))


def _listed_in(folder: Path) -> set[Path]:
    start = folder.parent if folder.name.endswith(BESIDE) else folder
    try:
        return {start / entry["file"] for entry in entries(read_manifest(folder / MANIFEST))}
    except Error:
        return set()


def _remove_golden(path: Path, spared: Collection[Path], listed: Collection[Path]) -> None:
    """The usual names of files serve where the manifest is lost."""
    if path.name.startswith((SCRATCH, ".earlier-")):
        remove(path)
    elif path.is_dir() and not path.is_symlink():
        for inner in list(path.iterdir()):
            _remove_golden(inner, spared, listed)
        if not any(path.iterdir()):
            path.rmdir()
    elif (path in listed or _OF_A_GOLDEN.fullmatch(path.name)) and path.resolve() not in spared:
        path.unlink()


def as_rows(subject: Subject, cases: Sequence[Case]) -> Iterator[Row]:
    """Those of the cases that fit the kernel."""
    nowhere = Place("", "")
    for case in cases:
        if case.skipped or case.refusal:
            continue
        try:
            parameters, outputs = subject.check(case.sizes).parameters, subject.output_types(case.sizes)
        except Error:
            continue
        inputs, scalars = [], {}
        for number, each in enumerate(parameters):
            if each.shape is None:
                scalars[each.name] = Attribute(np.asarray(case.argument(number, each)).item(), nowhere)
            elif each.use == "read":
                inputs.append(Operand(case.sizes[number], each.dtype, case.recipes[number]))
                if case.given and isinstance(case.given[number], tuple):
                    scalars[each.name] = Attribute(case.given[number], nowhere, fills_input=True)
        yield Row(case.name, tuple(inputs), tuple(Operand(*each) for each in outputs), nowhere, scalars)
