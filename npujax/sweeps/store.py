"""Keeps each case's record as it arrives, so that a sweep which is killed can go on."""

from __future__ import annotations

import csv
import dataclasses
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.folder import writing_in
from npujax.sweeps.records import Record, met_a_limit

RESULTS, PROGRESS = "results.csv", "progress.sqlite"
VERSION = 1  # of PROGRESS, whose records list their values in the order of COLUMNS
COLUMNS = tuple(field.name for field in dataclasses.fields(Record))

# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\s*[-=+@'\t\r]|[\d\s.,:/%$()eE+-]*\d[\d\s.,:/%$()+-]*$|(true|false)$"
    r"|(\d+[ -]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d*$",
    re.IGNORECASE,
)


class Store:
    """A record's stamp tells its case, and its `setup` the kernel and judge that it came from.

    A record that met a limit has `limits` at the end of its stamp, so it is stale under any others.
    """

    def __init__(self, folder: Path | None, limits: str) -> None:
        self.folder, self._limits = folder, limits
        if folder:
            with writing_in(folder):
                folder.mkdir(parents=True, exist_ok=True)
            if not (folder / PROGRESS).exists() and (taken := _taken(folder)):
                message = f"the folder holds {taken}, but no sweep of npujax's"
                raise error("file", message, file=str(folder), help="choose a new folder")
        try:
            self._db = sqlite3.connect(folder / PROGRESS if folder else "", timeout=2)
            self._db.execute("pragma locking_mode = exclusive")
            self._db.execute("pragma synchronous = normal")
            with self._db:
                self._db.execute("begin exclusive")
                if (version := self._db.execute("pragma user_version").fetchone()[0]) not in (0, VERSION):
                    raise sqlite3.DatabaseError(f"expected format version {VERSION}, but found {version}")
                self._db.execute(f"pragma user_version = {VERSION}")
                self._db.execute(
                    "create table if not exists records (name primary key, stamp, setup, wrong, record)"
                )
        except sqlite3.DatabaseError as problem:
            message = (
                "another sweep is running in it" if "locked" in str(problem) else f"{PROGRESS}: {problem}"
            )
            raise error("file", message, file=str(folder)) from None

    def close(self) -> None:
        self._db.close()

    def earlier(self) -> dict[str, tuple[str, str, bool]]:
        """By name: the stamp, the setup, and whether the case went wrong."""
        rows = self._db.execute("select name, stamp, setup, wrong from records")
        return {
            name: (stamp.removesuffix(self._limits), setup, bool(wrong)) for name, stamp, setup, wrong in rows
        }

    def forget(self, names: Iterable[str]) -> None:
        with self._db:
            self._db.executemany("delete from records where name = ?", ((name,) for name in names))

    def add(self, records: Sequence[Record], stamps: Mapping[str, str], setup: str) -> None:
        rows = (
            (
                r.case,
                stamps[r.case] + self._limits * met_a_limit(r),
                setup,
                r.went_wrong,
                json.dumps(_values(r)),
            )
            for r in records
        )
        try:
            with self._db:
                self._db.executemany("insert or replace into records values (?, ?, ?, ?, ?)", rows)
        except sqlite3.DatabaseError as problem:
            raise error("file", f"cannot write here: {problem}", file=str(self.folder)) from None

    def records(self, names: Iterable[str]) -> Iterator[Record]:
        for name in names:
            for (text,) in self._db.execute("select record from records where name = ?", (name,)):
                yield Record(*json.loads(text))

    def write_results(self, records: Iterable[Record]) -> None:
        """The byte order mark makes Excel read UTF-8."""
        if self.folder:
            with writing_in(self.folder):
                with (new := self.folder / f".{RESULTS}").open("w", newline="", encoding="utf-8-sig") as file:
                    csv.writer(file).writerow(COLUMNS)
                    csv.writer(file).writerows(map(_cells, records))
                new.replace(self.folder / RESULTS)

    def append_results(self, records: Iterable[Record]) -> None:
        if self.folder:
            with (
                writing_in(self.folder),
                (self.folder / RESULTS).open("a", newline="", encoding="utf-8") as file,
            ):
                csv.writer(file).writerows(map(_cells, records))


def _taken(folder: Path) -> str | None:
    return next((name for name in (RESULTS, "summary.txt", "goldens") if (folder / name).exists()), None)


def _values(record: Record) -> list[Any]:
    return [getattr(record, name) for name in COLUMNS]


def _cells(record: Record) -> Iterator[Any]:
    for name, value in zip(COLUMNS, _values(record), strict=True):
        if isinstance(value, float):
            yield f"{value:.6g}"
        else:
            is_text = isinstance(value, str) and name != "tiling_key"
            yield f"'{value}" if is_text and _NOT_TEXT.match(value) else value
