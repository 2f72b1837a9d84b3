"""PyPTO's and TTK's tables, as CSV or as a workbook."""

from __future__ import annotations

import csv
import dataclasses
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npujax.diagnostics import Error, error, ignoring_warnings, optional_module
from npujax.golden.inputs import Recipe
from npujax.golden.numbers import least_normal
from npujax.ops.dtypes import DType
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.rows import DISABLED, Attribute, Operand, Place, Row, beside

Grid = Sequence[Sequence[str]]

_TTK_RANGE = (-2, 2)
_COLUMNS = {  # ours: PyPTO's, TTK's
    "name": ("case_name", "testcase_name"),
    **{
        f"{side}_{what}": (f"{side}_{what}", f"{side}_{what}s")
        for side in ("input", "output")
        for what in ("shape", "dtype", "format")
    },
    "range": ("input_datarange", "input_data_ranges"),
    "attributes": ("attributes",),
    "enabled": ("is_enabled",),
    "files": ("manual_input_binaries",),
    **{name: (name,) for name in ("enable_nan", "enable_inf", "enable_subnormal")},
}
_OURS = {theirs.replace("_", ""): ours for ours, names in _COLUMNS.items() for theirs in names}
_DESCRIPTIVE = (
    "network_name",
    "op_name",
    "operation",
    "remark",
    "soc_series",
    "priority",
    "dump_file_prefix",
)


def read_csv(text: str, path: Path) -> list[Row]:
    for delimiter in ",;\t|":
        lines = (
            next(csv.reader([line[:4096]], delimiter=delimiter), []) for line in text.split("\n", 200)[:200]
        )
        if _header_row(list(lines)) is None:
            continue
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            grid = list(reader)
        except csv.Error as problem:
            raise error(
                "syntax", f"this is not CSV: {problem}", file=str(path), line=reader.line_num
            ) from None
        return _table({"": grid}, path)
    raise _no_header(path)


def read_workbook(path: Path) -> list[Row]:
    openpyxl = optional_module("openpyxl", "reading .xlsx")
    content = path.read_bytes()
    try:
        with ignoring_warnings("openpyxl"):  # about styles
            books = [openpyxl.load_workbook(io.BytesIO(content), data_only=each) for each in (True, False)]
    except Exception as problem:  # openpyxl passes on whatever its zip and XML readers raise
        raise error("file", f"this is no .xlsx workbook: {problem}", file=str(path)) from None
    # A formula that was never computed keeps its text, which is then refused as a cell.
    grids = {
        sheet.title: [
            [_text(written if value is None else value) for value, written in zip(*pair, strict=True)]
            for pair in zip(sheet.values, books[1][sheet.title].values, strict=True)
        ]
        for sheet in books[0].worksheets
        if sheet.sheet_state == "visible"
    }
    for title, grid in grids.items():
        # Cells that are merged down a column show their value in each row, but only the first holds it.
        start = _header_row(grid)
        for span in books[0][title].merged_cells.ranges if start is not None else ():
            if span.min_row - 1 > (start or 0):
                for row in grid[span.min_row : span.max_row]:
                    row[span.min_col - 1] = grid[span.min_row - 1][span.min_col - 1]
    return _table(grids, path)


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _ours(title: str) -> str | None:
    return _OURS.get(cells.key_of(title).replace("_", ""))


def _header_row(grid: Grid) -> int | None:
    return next((n for n, row in enumerate(grid) if "input_shape" in map(_ours, row)), None)


def _no_header(path: Path) -> Error:
    hint = "PyPTO's tables have a column input_shape, and TTK's input_shapes; ATK's and msOpST's end in .json"
    return error("file", "no row of this file is the header of a case table", file=str(path), help=hint)


def _table(grids: Mapping[str, Grid], path: Path) -> list[Row]:
    headers = {title: start for title, grid in grids.items() if (start := _header_row(grid)) is not None}
    if not headers:
        raise _no_header(path)
    rows: list[Row] = []
    for title, start in headers.items():
        grid, sheet = grids[title], f"sheet {title!r}, " if len(grids) > 1 else ""
        columns = _columns(grid[start], Place(str(path), f"{sheet}row {start + 1}", start + 1))
        for number, texts in enumerate(grid[start + 1 :], start + 2):
            if any(text.strip() for text in texts) and texts != grid[start]:
                line = _Line(grid[start], columns, texts, Place(str(path), f"{sheet}row {number}", number))
                rows.append(line.row(f"case_{len(rows)}", path))
    return rows


def _columns(header: Sequence[str], place: Place) -> dict[str, int]:
    columns: dict[str, int] = {}
    for number, title in enumerate(header):
        key = _ours(title) or cells.key_of(title)
        if not _ours(title) and key in _COLUMNS:
            key = "" if any(_ours(other) == key for other in header) else key
        if key and columns.setdefault(key, number) != number:
            raise place.at(_column(header, number)).wrong(f"it repeats {_column(header, columns[key])}")
    if "input_dtype" not in columns:  # it is never left out, so the header is damaged
        raise place.wrong("there is no column input_dtype or input_dtypes")
    return columns


def _column(header: Sequence[str], number: int) -> str:
    letters, rest = "", number + 1
    while rest:
        rest, digit = divmod(rest - 1, 26)
        letters = chr(ord("A") + digit) + letters
    title = header[number].strip() if number < len(header) else ""
    return f"column {letters}" + (f" ({title})" if title else "")


@dataclass(frozen=True)
class _Line:
    header: Sequence[str]
    columns: Mapping[str, int]
    texts: Sequence[str]
    place: Place

    def text(self, key: str) -> str:
        number = self.columns.get(key, len(self.texts))
        return self.texts[number].strip() if number < len(self.texts) else ""

    def at(self, key: str) -> Place:
        return self.place.at(_column(self.header, self.columns[key])) if key in self.columns else self.place

    def value(self, key: str) -> Any:
        return cells.literal(text, self.at(key)) if (text := self.text(key)) else None

    def row(self, unnamed: str, path: Path) -> Row:
        self._check_width()
        name = self.text("name") or unnamed
        if self.text("enabled") and not cells.switch(self.text("enabled"), self.at("enabled")):
            return Row(name, (), (), self.place, skipped=DISABLED)
        if self.value("input_shape") is None:
            raise self.at("input_shape").wrong("the cell is empty")
        if any(_depth(self.value(key)) > 2 for key in ("input_shape", "output_shape")):
            return Row(name, (), (), self.place, skipped="a list of tensors is no argument of a kernel")
        inputs, outputs = self._operands("input"), self._operands("output")
        ranges, files = self._ranges(len(inputs)), self._for_each("files", len(inputs), self._files())
        drawn = (
            dataclasses.replace(each, recipe=self._recipe(span, each), given=file and beside(path, str(file)))
            for each, span, file in zip(inputs, ranges, files, strict=True)
            if each is not None
        )
        formats = (name for side in ("input", "output") for name in _listed(self.value(f"{side}_format")))
        present = tuple(filter(None, outputs))
        return Row(name, tuple(drawn), present, self.place, self._attributes(), cells.layout_refusal(formats))

    def _check_width(self) -> None:
        last = max(self.columns.values())
        for number, text in enumerate(self.texts):
            if number > last and text.strip():
                hint = "put quotes around a cell that holds the separator"
                raise self.place.at(_column(self.header, number)).wrong(f"{text!r} is under no heading", hint)

    def _operands(self, side: str) -> list[Operand | None]:
        """None stands for an optional operand that is absent."""
        value, place = self.value(f"{side}_shape"), self.at(f"{side}_shape")
        words = _listed(self.value(f"{side}_dtype"))
        if value is None:
            return []
        is_one = not isinstance(value, tuple) or not any(isinstance(n, tuple | None) for n in value)
        if is_one and len(words) > 1:
            hint = "write each shape in its own brackets, as [128], [64] or ((128,), (64,))"
            raise place.wrong(f"{cells.shown(value)} is one shape, but there are {len(words)} types", hint)
        shapes = [
            None if each is None else cells.shape(each, place) for each in ([value] if is_one else value)
        ]
        if side == "input" and not words:
            raise self.at("input_dtype").wrong("the cell is empty")
        words = self._for_each(f"{side}_dtype", len(shapes), words)
        return [
            None if shape is None else Operand(shape, cells.dtype(word, self.at(f"{side}_dtype")))
            for shape, word in zip(shapes, words, strict=True)
        ]

    def _for_each(self, key: str, count: int, values: Sequence[Any]) -> list[Any]:
        if len(values) not in (0, 1, count) or (key == "files" and len(values) not in (0, count)):
            raise self.at(key).wrong(f"there are {len(values)} entries for {count} shapes")
        return list(values) if len(values) == count else [values[0] if values else None] * count

    def _files(self) -> Sequence[Any]:
        return _listed(cells.literal(self.text("files").replace("\\", "/"), self.at("files")))

    def _ranges(self, count: int) -> list[Any]:
        value = self.value("range")
        if value is None or value == ():
            return [None] * count
        spans = value if _depth(value) > 1 else [value]
        for span in spans:
            if span is not None and (not isinstance(span, tuple) or len(span) < 2):
                raise self.at("range").wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
        return self._for_each("range", count, spans)

    def _recipe(self, span: Any, operand: Operand) -> Recipe | None:
        is_ttk = cells.key_of(self.header[self.columns["input_shape"]]).endswith("s")
        if span is not None and None in span and (not is_ttk or set(span) != {None}):
            raise self.at("range").wrong(f"{cells.shown(span)} leaves one end open", "write both ends")
        span = (_TTK_RANGE if is_ttk else None) if span is None or None in span else span
        if span and len(span) > 2 and not is_ttk:
            raise self.at("range").wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
        recipe, dtype = span and cells.recipe(span, self.at("range")), operand.dtype
        if isinstance(dtype, DType) and dtype.is_float:
            tiny = least_normal(dtype) / 2
            extras = {"nan": [math.nan], "inf": [math.inf, -math.inf], "subnormal": [tiny, -tiny]}
            for word, values in extras.items():
                if (text := self.text(f"enable_{word}")) and cells.switch(text, self.at(f"enable_{word}")):
                    recipe = recipe or Recipe()
                    recipe = dataclasses.replace(recipe, including=(*recipe.including, *values))
        return recipe

    def _attributes(self) -> dict[str, Any]:
        """A column of PyPTO's stays text until a parameter asks for it, since it may be a remark."""
        listed = self.value("attributes") or {}
        if not isinstance(listed, dict):
            raise self.at("attributes").wrong(f"{cells.shown(listed)} is not a dict, such as {{'dim': -1}}")
        return dict(self._other_columns()) | {
            cells.key_of(name): Attribute(value, self.at("attributes")) for name, value in listed.items()
        }

    def _other_columns(self) -> Iterator[tuple[str, Attribute]]:
        for key in self.columns:
            if key not in _COLUMNS and key not in _DESCRIPTIVE and "_ori_" not in key:
                yield key, Attribute(self.text(key), self.at(key))


def _listed(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, tuple) else 0
