"""Reads case tables as teams save them. Each dialect becomes the same plain rows."""

import unicodedata
from pathlib import Path

from npujax.diagnostics import error, reading
from npujax.sweeps.tables import documents, sheets
from npujax.sweeps.tables.rows import Row


def read_table(path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    with reading(str(path), "save it as UTF-8; Excel calls that CSV UTF-8"):
        if suffix in (".xlsx", ".xlsm"):
            table = sheets.read_workbook(path)
        elif suffix in (".xls", ".ods", ".numbers"):
            raise error(
                "file", f"{suffix} files are not read", file=str(path), help="save it as .xlsx or CSV"
            )
        else:
            text = path.read_text(encoding="utf-8-sig")
            table = documents.read_json(text, path) if suffix == ".json" else sheets.read_csv(text, path)
    if not table:
        raise error("file", "the table holds no case", file=str(path))
    first: dict[str, str] = {}
    for row in table:
        if any(unicodedata.category(mark) in ("Cc", "Cs") for mark in row.name):  # no command could repeat it
            raise row.place.wrong(f"the name {row.name!r} holds a control character")
        if (earlier := first.setdefault(row.name.casefold(), row.place.where)) != row.place.where:
            raise row.place.wrong(
                f"the name {row.name!r} is taken by {earlier}", "give each case its own name"
            )
    return table
