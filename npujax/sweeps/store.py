"""Keeps each case's record as it arrives, so that a sweep which is killed can go on."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.folder import writing_in
from npujax.sweeps.opened_files import WRITTEN
from npujax.sweeps.records import Record, met_a_limit
from npujax.sweeps.tables.quoting import quoted

RESULTS = "results.csv"
PROGRESS = "progress.sqlite"
SUMMARY = "summary.txt"
GOLDENS = "goldens"
UNWRITTEN = "unwritten"  # the checksum of a golden that is still to be written; no file has it
VERSION = 1  # the format of PROGRESS, whose records list their values in the order of COLUMNS
COLUMNS = tuple(field.name for field in dataclasses.fields(Record))
_TABLES = (
    "records (name primary key, stamp, setup, wrong, record)",
    "goldens (name primary key, checksum)",
    "aliases (code primary key, original)",
    "opened (path primary key, contents)",
)


@dataclasses.dataclass(frozen=True, slots=True)
class Earlier:
    """What the store knows of a case, beside its record."""

    stamp: str
    setup: str
    went_wrong: bool
    golden: str | None  # the checksum of its golden's manifest; None if it is to have no golden


class Store:
    """The database of a sweep's folder, or a temporary one. stamps.py explains stamps and setups.

    `limits` is a digest of the limits, such as `max_steps`. It is appended to the stamp of a record that met
    a limit, so only those records go stale when the user raises a limit.
    """

    def __init__(self, folder: Path | None, limits: str) -> None:
        self.folder = folder
        self._limits = limits
        if folder:
            with writing_in(folder):
                folder.mkdir(parents=True, exist_ok=True)
            _check_is_ours(folder)
        try:
            self._db = sqlite3.connect(folder / PROGRESS if folder else "", timeout=2)
            self._db.execute("pragma locking_mode = exclusive")
            self._db.execute("pragma synchronous = normal")
            with self._db:
                self._db.execute("begin exclusive")
                (version,) = self._db.execute("pragma user_version").fetchone()
                if version not in (0, VERSION):
                    raise sqlite3.DatabaseError(f"expected format version {VERSION}, but found {version}")
                self._db.execute(f"pragma user_version = {VERSION}")
                for table in _TABLES:
                    self._db.execute(f"create table if not exists {table}")
        except sqlite3.DatabaseError as problem:
            is_locked = "locked" in str(problem)
            message = "another sweep is running in it" if is_locked else f"{PROGRESS}: {problem}"
            raise error("file", message, file=str(folder)) from None

    def close(self) -> None:
        self._db.close()

    def earlier(self) -> dict[str, Earlier]:
        query = "select name, stamp, setup, wrong, checksum from records left join goldens using (name)"
        return {
            name: Earlier(stamp.removesuffix(self._limits), setup, bool(wrong), golden)
            for name, stamp, setup, wrong, golden in self._db.execute(query)
        }

    def forget(self, names: Collection[str]) -> None:
        with self._changing():
            self._db.executemany("delete from records where name = ?", ((name,) for name in names))

    def with_goldens(self) -> set[str]:
        """Return the cases for which a run here may have written a golden. The first release kept no list."""
        query = (
            "select name from goldens where checksum is not null "
            "union select name from records where name not in (select name from goldens)"
        )
        return {name for (name,) in self._db.execute(query)}

    def set_goldens(self, names: Iterable[str], checksum: str | None) -> None:
        with self._changing():
            rows = ((name, checksum) for name in names)
            self._db.executemany("insert or replace into goldens values (?, ?)", rows)

    def opened(self) -> dict[str, str]:
        """Return the files that the reference has opened, each with its checksum at that time."""
        return {os.fsdecode(path): contents for path, contents in self._db.execute("select * from opened")}

    def add_opened(self, opened: Mapping[str, str]) -> None:
        """Record the files that the reference opened. A file seen with two checksums counts as changed."""
        statement = (
            "insert into opened values (:path, :contents) on conflict (path) do update set contents = "
            "case when :written in (contents, :contents) then :written else 'changed' end "
            "where contents != :contents"
        )
        with self._changing():
            for path, contents in opened.items():
                values = {"path": _portable(path), "contents": contents, "written": WRITTEN}
                self._db.execute(statement, values)

    def invalidate_all(self) -> None:
        """Make every record stale, and forget the files that they rest on."""
        with self._changing():
            self._db.execute("update records set stamp = ''")
            self._db.execute("delete from opened")
            self._db.execute("delete from aliases")

    def add(
        self,
        records: Sequence[Record],
        stamps: Mapping[str, str],
        setup: str,
        goldens: Mapping[str, str | None],
    ) -> None:
        """Store the records. `stamps` and `goldens`, which has checksums of manifests, are by case name."""
        with self._changing():
            for record in records:
                stamp = stamps[record.case]
                if met_a_limit(record):
                    stamp += self._limits
                row = (record.case, stamp, setup, record.went_wrong, json.dumps(_values(record)))
                self._db.execute("insert or replace into records values (?, ?, ?, ?, ?)", row)
            self._db.executemany("insert or replace into goldens values (?, ?)", goldens.items())

    def original(self, code: str) -> str:
        """Return the digest that the user's code had before a run brought it to the digest `code`."""
        found = self._db.execute("select original from aliases where code = ?", (code,)).fetchone()
        return found[0] if found else code

    def add_alias(self, code: str, original: str) -> None:
        with self._changing():
            self._db.execute("insert or replace into aliases values (?, ?)", (code, original))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.DatabaseError as problem:
            raise error("file", f"cannot write here: {problem}", file=str(self.folder)) from None

    def records(self, names: Iterable[str]) -> Iterator[Record]:
        for name in names:
            for (text,) in self._db.execute("select record from records where name = ?", (name,)):
                yield Record(*json.loads(text))

    def write_results(self, records: Iterable[Record]) -> None:
        """Replace results.csv in one step. Its byte order mark makes Excel read UTF-8."""
        if self.folder:
            draft = self.folder / f".{RESULTS}"
            with writing_in(self.folder):
                with draft.open("w", newline="", encoding="utf-8-sig") as file:
                    csv.writer(file).writerow(COLUMNS)
                    csv.writer(file).writerows(map(_cells, records))
                draft.replace(self.folder / RESULTS)

    def append_results(self, records: Iterable[Record]) -> None:
        if self.folder:
            results = self.folder / RESULTS
            with writing_in(self.folder), results.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(map(_cells, records))


def _portable(path: str) -> bytes:
    """Return the path relative to the current folder if it lies inside, and otherwise as it is.

    A copy of the project then checks its own files, and not those of the original.
    """
    return os.fsencode(os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path)


def _check_is_ours(folder: Path) -> None:
    """Refuse a folder in which a sweep would overwrite files that no sweep wrote."""
    if (folder / PROGRESS).exists():
        return
    for name in (RESULTS, SUMMARY, GOLDENS):
        if (folder / name).exists():
            message = f"the folder holds {name}, but no sweep of npujax's"
            raise error("file", message, file=str(folder), help="choose a new folder")


def _values(record: Record) -> list[Any]:
    return [getattr(record, name) for name in COLUMNS]


def _cells(record: Record) -> Iterator[Any]:
    for name, value in zip(COLUMNS, _values(record), strict=True):
        if isinstance(value, float):
            yield f"{value:.6g}"
        else:
            is_text = isinstance(value, str) and name != "tiling_key"
            yield quoted(value) if is_text else value
