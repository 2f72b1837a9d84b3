"""Finds the header and the rows of PyPTO's and TTK's tables, in a CSV file or a workbook."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import Error, error, ignoring_warnings, optional_module
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.rows import Place, Row
from npujax.sweeps.tables.sheet_lines import SheetLine, column_key, column_name

Grid = Sequence[Sequence[str]]


def read_csv(text: str, path: Path) -> list[Row]:
    """Read CSV with the first separator under which one of the top lines is a header."""
    top = [line[:4096] for line in text.split("\n", 200)[:200]]
    for delimiter in ",;\t|":
        top_rows = [next(csv.reader([line], delimiter=delimiter), []) for line in top]
        if _header_row(top_rows) is None:
            continue
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            grid = list(reader)
        except csv.Error as problem:
            message = f"this is not CSV: {problem}"
            raise error("syntax", message, file=str(path), line=reader.line_num) from None
        return _table({"": grid}, path)
    raise _no_header(path)


def read_workbook(path: Path) -> list[Row]:
    openpyxl = optional_module("openpyxl", "reading .xlsx")
    content = path.read_bytes()
    try:
        with ignoring_warnings("openpyxl"):  # about styles
            computed = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
            written = openpyxl.load_workbook(io.BytesIO(content), data_only=False)
    except Exception as problem:  # openpyxl passes on whatever its zip and XML readers raise
        raise error("file", f"this is no .xlsx workbook: {problem}", file=str(path)) from None
    visible = [sheet for sheet in computed.worksheets if sheet.sheet_state == "visible"]
    return _table({sheet.title: _grid(sheet, written[sheet.title]) for sheet in visible}, path)


def _grid(computed: Any, written: Any) -> Grid:
    """Return the text of each cell. `computed` has the values of formulas, and `written` their text."""
    grid = [
        list(map(_cell_text, values, formulas))
        for values, formulas in zip(computed.values, written.values, strict=True)
    ]
    header = _header_row(grid)
    if header is None:
        return grid
    # Cells that are merged down a column show their value in each row, but only the first holds it.
    for span in computed.merged_cells.ranges:
        top = span.min_row - 1  # openpyxl counts from 1
        column = span.min_col - 1
        if top > header:
            for row in grid[top + 1 : span.max_row]:
                row[column] = grid[top][column]
    return grid


def _cell_text(value: object, formula: object) -> str:
    if value is not None:
        return str(value)
    return "" if formula is None else str(formula)  # a formula with no value is refused when it is parsed


def _header_row(grid: Grid) -> int | None:
    return next((n for n, row in enumerate(grid) if "input_shape" in map(column_key, row)), None)


def _no_header(path: Path) -> Error:
    hint = "PyPTO's tables have a column input_shape, "
    hint += "and TTK's input_shapes or tensor_view_shapes; ATK's and msOpST's end in .json"
    return error("file", "no row of this file is the header of a case table", file=str(path), help=hint)


def _table(grids: Mapping[str, Grid], path: Path) -> list[Row]:
    """Return the cases of every sheet that has a header. Blank rows and repeats of the header are skipped."""
    if all(_header_row(grid) is None for grid in grids.values()):
        raise _no_header(path)
    rows: list[Row] = []
    for title, grid in grids.items():
        start = _header_row(grid)
        if start is None:
            continue
        header = grid[start]
        sheet = f"sheet {title!r}, " if len(grids) > 1 else ""
        columns = _columns(header, Place(str(path), f"{sheet}row {start + 1}", start + 1))
        for number, texts in enumerate(grid[start + 1 :], start + 2):
            if any(text.strip() for text in texts) and texts != header:
                line = SheetLine(header, columns, texts, Place(str(path), f"{sheet}row {number}", number))
                rows.append(line.row(f"case_{len(rows)}", path))
    return rows


def _columns(header: Sequence[str], place: Place) -> dict[str, int]:
    """Return the number of each column by its key. A title that no dialect has is its own key."""
    columns: dict[str, int] = {}
    for number, title in enumerate(header):
        key = column_key(title)
        if key is None:
            key = cells.key_of(title)
            if key in map(column_key, header):  # such as a column "name" beside "case_name"
                continue
        if key and columns.setdefault(key, number) != number:
            raise place.at(column_name(header, number)).wrong(
                f"it repeats {column_name(header, columns[key])}"
            )
    if "input_dtype" not in columns:  # it is never left out, so the header is damaged
        raise place.wrong("there is no column input_dtype or input_dtypes")
    return columns
