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

import numpy as np

from npujax.diagnostics import Error, error, ignoring_warnings, optional_module
from npujax.golden.inputs import Recipe
from npujax.golden.numbers import least_normal
from npujax.ops.dtypes import DType
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.quoting import unquoted
from npujax.sweeps.tables.rows import DISABLED, LIST_OF_TENSORS, Attribute, Operand, Place, Row, beside

Grid = Sequence[Sequence[str]]

_TTK_RANGE = (-2, 2)
_COLUMNS = {  # ours: PyPTO's, TTK's, and those of TTK's older tables and of its tables of aclnn calls
    "name": ("case_name", "testcase_name"),
    "input_shape": ("input_shape", "input_shapes", "stc_inputs", "tensor_view_shapes"),
    "input_dtype": ("input_dtype", "input_dtypes", "stc_input_dtypes", "tensor_dtypes"),
    "input_format": ("input_format", "input_formats", "stc_input_formats", "tensor_formats"),
    "output_shape": ("output_shape", "output_shapes", "stc_outputs"),
    "output_dtype": ("output_dtype", "output_dtypes"),
    "output_format": ("output_format", "output_formats"),
    "range": ("input_datarange", "input_data_ranges"),
    "enabled": ("is_enabled",),
    "files": ("manual_input_binaries", "manual_input_data_binaries"),
    **{
        name: (name,)
        for name in (
            *("attributes", "enable_nan", "enable_inf", "enable_subnormal", "const_input_indexes"),
            *("api_name", "output_tensor_indexes", "tensor_list_distribution"),
            *("scalar_dtypes", "scalar_data_ranges"),
        )
    },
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
    hint = "PyPTO's tables have a column input_shape, "
    hint += "and TTK's input_shapes or tensor_view_shapes; ATK's and msOpST's end in .json"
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
        name = unquoted(self.text("name")) or unnamed
        if self.text("enabled") and not cells.switch(self.text("enabled"), self.at("enabled")):
            return Row(name, (), (), self.place, skipped=DISABLED)
        if self.value("input_shape") is None:
            raise self.at("input_shape").wrong("the cell is empty")
        is_nested = any(_depth(self.value(key)) > 2 for key in ("input_shape", "output_shape"))
        if is_nested or any(_listed(self.value("tensor_list_distribution"))):
            return Row(name, (), (), self.place, skipped=LIST_OF_TENSORS)
        match self.value("range"):
            case ((str(word),),) if self._shape_title == "tensorviewshapes":
                return Row(name, (), (), self.place, skipped=f"npujax cannot draw {word!r} data")
        inputs, outputs = self._tensors()
        ranges = self._ranges("range", len(inputs))
        files = self._for_each("files", len(inputs), self._files())
        drawn = (
            dataclasses.replace(each, recipe=self._recipe(span, each), given=file and beside(path, str(file)))
            for each, span, file in zip(inputs, ranges, files, strict=True)
            if each is not None
        )
        formats = (name for side in ("input", "output") for name in _listed(self.value(f"{side}_format")))
        return Row(
            name,
            (*drawn, *self._scalars()),
            tuple(filter(None, outputs)),
            self.place,
            self._attributes(),
            cells.layout_refusal(formats),
        )

    @property
    def _shape_title(self) -> str:
        return cells.key_of(self.header[self.columns["input_shape"]]).replace("_", "")

    @property
    def _is_ttk(self) -> bool:
        return self._shape_title != "inputshape"

    def _tensors(self) -> tuple[list[Operand | None], list[Operand | None]]:
        """Return the inputs and the outputs."""
        inputs = self._operands("input")
        if self._shape_title == "tensorviewshapes":
            return self._split_call(inputs)
        if self.text("output_shape").strip("'\"").upper() != "ELEWISE":
            return inputs, self._operands("output")
        try:
            shape = np.broadcast_shapes(*(each.shape or () for each in inputs if each))
        except ValueError:
            return inputs, []  # the kernel will refuse them
        words = _listed(self.value("output_dtype"))
        return inputs, [Operand(shape, cells.dtype(word, self.at("output_dtype"))) for word in words]

    def _split_call(self, tensors: list[Operand | None]) -> tuple[list[Operand | None], list[Operand | None]]:
        """An aclnn call lists its outputs among its tensors. In the inputs, None keeps their places."""
        is_in_place = "inplace" in self.text("api_name").lower()
        usual = [0] if is_in_place else [-1]
        indices = _listed(self.value("output_tensor_indexes")) or (usual if tensors else [])
        for index in indices:
            if type(index) is not int or not -len(tensors) <= index < len(tensors):
                raise self.at("output_tensor_indexes").wrong(f"there is no tensor {cells.shown(index)}")
        only_written = set() if is_in_place else {index % len(tensors) for index in indices}
        inputs = [None if number in only_written else each for number, each in enumerate(tensors)]
        return inputs, [tensors[index] for index in indices]

    def _scalars(self) -> Iterator[Operand]:
        words = _listed(self.value("scalar_dtypes"))
        for word, span in zip(words, self._ranges("scalar_data_ranges", len(words)), strict=True):
            if word is not None:
                dtype = cells.dtype(word, self.at("scalar_dtypes"))
                yield Operand(None, dtype, cells.recipe(_closed(span), dtype, self.at("scalar_data_ranges")))

    def _check_width(self) -> None:
        last = max(self.columns.values())
        for number, text in enumerate(self.texts):
            if number > last and text.strip():
                hint = "put quotes around a cell that holds the separator"
                raise self.place.at(_column(self.header, number)).wrong(f"{text!r} is under no heading", hint)

    def _operands(self, side: str) -> list[Operand | None]:
        """None stands for an optional operand that is absent."""
        value, place = self.value(f"{side}_shape"), self.at(f"{side}_shape")
        cells.check_commas(self.text(f"{side}_shape"), place, are_sizes=True)
        words = _listed(self.value(f"{side}_dtype"))
        is_typeless = side == "input" and self.value("input_dtype") == ()
        if value is None or (is_typeless and isinstance(value, tuple) and not any(value)):
            return []  # an op with no tensors, whose constants are attributes
        if value == () and self.value(f"{side}_dtype") == ():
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

    def _ranges(self, key: str, count: int) -> list[Any]:
        cells.check_commas(self.text(key), self.at(key))
        value = self.value(key)
        if value is None or value == ():
            return [None] * count
        spans = list(value) if _depth(value) > 1 else [value]
        for span in spans:
            if span is not None and (not isinstance(span, tuple) or len(span) < 2):
                raise self.at(key).wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
        if key == "range" and len(spans) > max(count, 1):  # older tables give a constant input no shape
            constants = _listed(self.value("const_input_indexes"))
            spans = [span for number, span in enumerate(spans) if number not in constants]
        if self._is_ttk and 1 < len(spans) < count:
            spans += [None] * (count - len(spans))
        return self._for_each(key, count, spans)

    def _recipe(self, span: Any, operand: Operand) -> Recipe | None:
        if self._is_ttk:
            span = _closed(span)
        elif span and None in span:
            raise self.at("range").wrong(f"{cells.shown(span)} leaves one end open", "write both ends")
        elif span and len(span) > 2:
            raise self.at("range").wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
        dtype = operand.dtype
        recipe = span and cells.recipe(span, dtype, self.at("range"))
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
            cells.key_of(name): Attribute(value, self.at("attributes"), fills_input=True)
            for name, value in listed.items()
        }

    def _other_columns(self) -> Iterator[tuple[str, Attribute]]:
        for key in self.columns:
            if (
                key not in _COLUMNS
                and key not in _DESCRIPTIVE
                and "_ori_" not in key
                and not key.startswith("dyn_")
            ):
                yield key, Attribute(self.text(key), self.at(key))


def _closed(span: Sequence[Any] | None) -> tuple[Any, ...]:
    """Return a range of TTK's with its default in the place of each end that is None."""
    low, high, *including = span or (None, None)
    return (
        _TTK_RANGE[0] if low is None else low,
        _TTK_RANGE[1] if high is None else high,
        *(value for value in including if value is not None),
    )


def _listed(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, tuple) else 0
