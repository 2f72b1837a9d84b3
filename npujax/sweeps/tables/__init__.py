"""Reads case tables as teams save them: PyPTO's and TTK's sheets, and ATK's and msOpST's JSON.

Each of these dialects becomes the same plain `Row`s.
"""

import codecs
import dataclasses
import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from npujax.diagnostics import error, reading
from npujax.sweeps.tables import documents, sheets
from npujax.sweeps.tables.rows import DISABLED, Row

_ENCODING_HELP = (
    'name its encoding: --encoding gbk, or encoding="gbk", reads the CSV that Chinese Excel saves. '
    "Or save it as CSV UTF-8"
)


def read_table(path: Path, encoding: str | None = None) -> list[Row]:
    """Return the cases of a table, each with a name of its own. The file's suffix tells its format."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise error("file", f"{suffix} files are not read", file=str(path), help="save it as .xlsx or CSV")
    with reading(str(path), _ENCODING_HELP):
        if suffix in (".xlsx", ".xlsm"):
            table = sheets.read_workbook(path)
        else:
            text = _text(path, encoding).removeprefix("\ufeff")
            table = documents.read_json(text, path) if suffix == ".json" else sheets.read_csv(text, path)
    if not table:
        raise error("file", "the table holds no case", file=str(path))
    for row in table:
        if any(unicodedata.category(mark) in ("Cc", "Cs") for mark in row.name):  # no command could repeat it
            raise row.place.wrong(f"the name {row.name!r} holds a control character")
    return _with_distinct_names(table)


def _text(path: Path, encoding: str | None) -> str:
    if encoding is None:
        return path.read_text(encoding="utf-8")
    try:
        if path.read_bytes().startswith(codecs.BOM_UTF8) and "utf-8" not in codecs.lookup(encoding).name:
            raise UnicodeError  # the mark would be read as letters, and change the name of the first column
        return path.read_text(encoding=encoding)
    except UnicodeError:
        raise error("file", f"this is not {encoding} text", file=str(path), help="check --encoding") from None
    except (LookupError, TypeError, ValueError):
        raise error("usage", f"{encoding!r} is not an encoding", help="try gbk, gb18030 or utf-16") from None


def _with_distinct_names(table: Sequence[Row]) -> list[Row]:
    """Number each repeat of a name. Letter case does not count, since names become those of folders."""
    stated = {row.name.casefold() for row in table}
    taken: set[str] = set()
    rows = list(table)
    numbers: dict[str, itertools.count[int]] = {}
    enabled_first = sorted(enumerate(table), key=lambda pair: pair[1].skipped == DISABLED)
    for position, row in enabled_first:
        key = row.name.casefold()
        if key in taken:
            names = (f"{row.name}_{number}" for number in numbers.setdefault(key, itertools.count(2)))
            name = next(name for name in names if name.casefold() not in stated)
            rows[position] = dataclasses.replace(row, name=name, repeats=row.name)
        taken.add(key)
    return rows
