"""Writes, verifies and removes the goldens of a sweep's cases, so that they always match the results.

`as_rows` turns cases into the rows of a table, which a card's test tools can run.
"""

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
from npujax.golden.inspector import Inspector
from npujax.golden.making import case_of, with_bounds
from npujax.golden.manifest import entries, is_ours, read_manifest
from npujax.golden.numbers import Array
from npujax.golden.writer import write_case
from npujax.runtime.runnable import with_scalars
from npujax.sweeps.batcher import Batcher, FindBounds
from npujax.sweeps.cases import Case
from npujax.sweeps.fingerprints import file_digest
from npujax.sweeps.judging import folder_name
from npujax.sweeps.records import Record
from npujax.sweeps.store import UNWRITTEN
from npujax.sweeps.tables.rows import Attribute, Operand, Place, Row

_OF_A_GOLDEN = re.compile(
    r"manifest\.json|(golden|(input|scalar|golden|float64|writers|bounds)_.+)\.(bin|npy|npz|pt)"
)


def write_golden(
    inspector: Inspector,
    root: Path,
    format_name: str,
    case: Case,
    results: Sequence[Array],
    float64: Callable[[], Sequence[Array]],
    bounds: FindBounds,
) -> None:
    recipes = [str(each) if each else None for each in case.recipes]
    try:
        references = float64()
    except Error:  # float64 mode refuses the kernel, as for a bitcast
        references = None
    stored = case_of(inspector, results, references, seed=case.seed, recipes=recipes)
    folder, form = _place(root, format_name, case.name)
    write_case(folder, with_bounds(stored, bounds), form, force=True, among_others=True)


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
        """Return the checksum of the manifest of a case that has just run, to be stored for `is_intact`.

        The result is UNWRITTEN if writing failed, and None if the case has no golden.
        """
        if not (self.root and self.format_name):
            return None
        found = None
        with contextlib.suppress(Error):  # no format takes the name
            folder, form = _place(self.root, self.format_name, record.case)
            found = file_digest(folder / form.manifest)
        if not found and "error[file]" in record.diagnostics:
            return UNWRITTEN  # so the next run tries again
        return found

    def is_intact(self, case: str, checksum: str | None) -> bool:
        """Whether a case's golden is still as it was written. True too if the case is to have none."""
        if not (self.root and self.format_name and checksum):
            return True
        folder, form = _place(self.root, self.format_name, case)
        if file_digest(folder / form.manifest) != checksum or kept_copy(folder, form.manifest).exists():
            return False
        listed = entries(read_manifest(folder / form.manifest))
        return all(file_digest(folder / entry["file"]) == entry["sha256"] for entry in listed)

    def has_any(self, cases: Collection[str]) -> bool:
        return any(
            is_ours(each.start / each.manifest) for layouts in self._layouts(cases) for each in layouts
        )

    def remove(self, cases: Collection[str], spared: Collection[Path]) -> None:
        """Remove the goldens of these cases, and the leftovers of killed writes.

        Other files stay, such as a device's outputs or a copy of a golden. So do the files in `spared`, which
        cases read as their inputs.
        """
        if not (self.root and self.root.is_dir()):
            return
        with writing_in(self.root):
            for layouts in self._layouts(cases):
                for path in _files_of_golden(layouts):
                    if path.resolve() not in spared:
                        remove(path)
                for folder in (folder for layout in layouts for folder in layout.folders):
                    with contextlib.suppress(OSError):  # it holds files of the user's
                        folder.rmdir()
            for leftover in list(self.root.glob(f"{SCRATCH}*")):
                remove(leftover)

    def _layouts(self, cases: Collection[str]) -> Iterator[list[_Layout]]:
        """Yield, for each case, the places in which some format may have put its golden."""
        if not (self.root and self.root.is_dir()):
            return
        present = {path.name for path in self.root.iterdir()}
        for case in cases:
            layouts = []
            if folder_name(case) in present:
                own = self.root / folder_name(case)
                layouts.append(_Layout(own, MANIFEST, (own / "input", own / "output", own)))
            for name in {ttk_folder(case), case}:  # the first release did not hash TTK's names
                manifest = f"{name}{BESIDE}/{MANIFEST}"
                if present & {name, name + BESIDE, kept_copy(self.root, manifest).name}:
                    layouts.append(
                        _Layout(self.root, manifest, (self.root / name, self.root / (name + BESIDE)))
                    )
            yield layouts


@dataclass(frozen=True)
class _Layout:
    """Where one format puts the files of a case's golden."""

    start: Path  # the folder to which `manifest`, and the paths that it lists, are relative
    manifest: str
    folders: tuple[Path, ...]  # inner folders first, the order in which they can be removed


def _files_of_golden(layouts: Sequence[_Layout]) -> list[Path]:
    """Return the files of a golden, and the leftovers of killed writes.

    The manifest lists the files. If it is lost, they are guessed from their names.
    """
    folders = (folder for layout in layouts for folder in layout.folders if folder.is_dir())
    inside = [path for folder in folders for path in folder.iterdir()]
    leftovers = [path for path in inside if path.name.startswith(SCRATCH)]
    listed = []
    for layout in layouts:
        if kept_copy(layout.start, layout.manifest).exists():
            leftovers.append(kept_copy(layout.start, layout.manifest))
        with contextlib.suppress(Error):
            manifest = read_manifest(layout.start / layout.manifest)
            listed += [layout.start / entry["file"] for entry in entries(manifest)]
            listed.append(layout.start / layout.manifest)
    usual = [path for path in inside if _OF_A_GOLDEN.fullmatch(path.name) and path.is_file()]
    return [*leftovers, *(listed or usual)]


def as_rows(batcher: Batcher, cases: Sequence[Case]) -> Iterator[Row]:
    """Yield a table's row for each case that fits the kernel."""
    nowhere = Place("", "")
    for case in cases:
        if case.skipped or case.refusal:
            continue
        try:
            parameters = batcher.check(case.sizes).parameters
            types = batcher.runnable.outputs(*with_scalars(case.sizes))
        except Error:
            continue
        inputs = []
        scalars = {}
        for number, each in enumerate(parameters):
            if each.shape is None:
                scalars[each.name] = Attribute(np.asarray(case.argument(number, each)).item(), nowhere)
            elif each.use == "read":
                inputs.append(Operand(case.sizes[number], each.dtype, case.recipes[number]))
                if case.given and isinstance(case.given[number], tuple):
                    scalars[each.name] = Attribute(case.given[number], nowhere, fills_input=True)
        outputs = tuple(Operand(each.shape, each.dtype) for each in types)
        yield Row(case.name, tuple(inputs), outputs, nowhere, scalars)
