"""Reads one line of a PyPTO or TTK table as a case."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npujax.golden.inputs import Recipe
from npujax.golden.numbers import least_normal
from npujax.ops.dtypes import DType
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.quoting import unquoted
from npujax.sweeps.tables.rows import DISABLED, LIST_OF_TENSORS, Attribute, Operand, Place, Row, beside

_TTK_RANGE = (-2, 2)  # TTK's default range of values
# Our key for each column, and its titles: PyPTO's, TTK's, and those of TTK's older and aclnn tables.
_COLUMNS = {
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
_KEYS = {title.replace("_", ""): key for key, titles in _COLUMNS.items() for title in titles}
_DESCRIPTIVE = (
    "network_name",
    "op_name",
    "operation",
    "remark",
    "soc_series",
    "priority",
    "dump_file_prefix",
)


def column_key(title: str) -> str | None:
    """Return our key for a column's title, or None if no dialect has that title."""
    return _KEYS.get(_squeezed(title))


def _squeezed(title: str) -> str:
    return cells.key_of(title).replace("_", "")


def column_name(header: Sequence[str], number: int) -> str:
    """Return a column as messages name it, such as "column C (input_shape)"."""
    letters = ""
    rest = number + 1
    while rest:
        rest, digit = divmod(rest - 1, 26)
        letters = chr(ord("A") + digit) + letters
    title = header[number].strip() if number < len(header) else ""
    return f"column {letters} ({title})" if title else f"column {letters}"


@dataclass(frozen=True)
class SheetLine:
    header: Sequence[str]
    columns: Mapping[str, int]  # the number of each column, by its key
    texts: Sequence[str]  # the line's cells
    place: Place

    def text(self, key: str) -> str:
        number = self.columns.get(key, len(self.texts))
        return self.texts[number].strip() if number < len(self.texts) else ""

    def at(self, key: str) -> Place:
        return (
            self.place.at(column_name(self.header, self.columns[key])) if key in self.columns else self.place
        )

    def value(self, key: str) -> Any:
        """Return the parsed cell of this column, or None if it is empty or absent."""
        text = self.text(key)
        return cells.literal(text, self.at(key)) if text else None

    def _says_yes(self, key: str, default: bool) -> bool:
        text = self.text(key)
        return cells.switch(text, self.at(key)) if text else default

    def row(self, unnamed: str, path: Path) -> Row:
        """Return the case, which is called `unnamed` if the line gives no name. `path` is the table's."""
        self._check_width()
        name = unquoted(self.text("name")) or unnamed
        if not self._says_yes("enabled", default=True):
            return Row(name, (), (), self.place, skipped=DISABLED)
        if self.value("input_shape") is None:
            raise self.at("input_shape").wrong("the cell is empty")
        is_nested = any(_depth(self.value(key)) > 2 for key in ("input_shape", "output_shape"))
        if is_nested or any(_listed(self.value("tensor_list_distribution"))):
            return Row(name, (), (), self.place, skipped=LIST_OF_TENSORS)
        match self.value("range"):
            case ((str(word),),) if self._is_aclnn:
                return Row(name, (), (), self.place, skipped=f"npujax cannot draw {word!r} data")
        inputs, outputs = self._tensors()
        ranges = self._ranges("range", len(inputs))
        files = self._one_for_each("files", len(inputs), self._files())
        tensors = []
        for operand, span, file in zip(inputs, ranges, files, strict=True):
            if operand is not None:
                given = beside(path, str(file)) if file else file
                tensors.append(dataclasses.replace(operand, recipe=self._recipe(span, operand), given=given))
        formats = (name for side in ("input", "output") for name in _listed(self.value(f"{side}_format")))
        return Row(
            name,
            inputs=(*tensors, *self._scalars()),
            outputs=tuple(each for each in outputs if each),
            place=self.place,
            attributes=self._attributes(),
            skipped=cells.layout_refusal(formats),
        )

    @property
    def _shape_title(self) -> str:
        """The title of the column of input shapes, which tells the dialects apart."""
        return _squeezed(self.header[self.columns["input_shape"]])

    @property
    def _is_ttk(self) -> bool:
        return self._shape_title != "inputshape"

    @property
    def _is_aclnn(self) -> bool:
        """Whether it is TTK's table of aclnn calls, which lists the outputs among the inputs."""
        return self._shape_title == "tensorviewshapes"

    def _tensors(self) -> tuple[list[Operand | None], list[Operand | None]]:
        """Return the inputs and the outputs."""
        inputs = self._operands("input")
        if self._is_aclnn:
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
        """Return the inputs and the outputs of an aclnn call. In the inputs, None stands for an output."""
        is_in_place = "inplace" in self.text("api_name").lower()
        indices = _listed(self.value("output_tensor_indexes"))
        if tensors and not indices:
            indices = [0] if is_in_place else [-1]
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
                recipe = cells.recipe(_with_default_ends(span), dtype, self.at("scalar_data_ranges"))
                yield Operand(None, dtype, recipe)

    def _check_width(self) -> None:
        last = max(self.columns.values())
        for number, text in enumerate(self.texts):
            if number > last and text.strip():
                hint = "put quotes around a cell that holds the separator"
                raise self.place.at(column_name(self.header, number)).wrong(
                    f"{text!r} is under no heading", hint
                )

    def _operands(self, side: str) -> list[Operand | None]:
        """Return the tensors of the "input" or "output" side. None is an optional one that is absent."""
        value = self.value(f"{side}_shape")
        place = self.at(f"{side}_shape")
        cells.check_commas(self.text(f"{side}_shape"), place, are_sizes=True)
        words = _listed(self.value(f"{side}_dtype"))
        is_typeless = side == "input" and self.value("input_dtype") == ()
        if value is None or (is_typeless and isinstance(value, tuple) and not any(value)):
            return []  # an op with no tensors, whose constants are attributes
        if value == () and self.value(f"{side}_dtype") == ():
            return []
        is_one_shape = not isinstance(value, tuple) or not any(isinstance(n, tuple | None) for n in value)
        if is_one_shape and len(words) > 1:
            hint = "write each shape in its own brackets, as [128], [64] or ((128,), (64,))"
            raise place.wrong(f"{cells.shown(value)} is one shape, but there are {len(words)} types", hint)
        stated = [value] if is_one_shape else value
        shapes = [None if each is None else cells.shape(each, place) for each in stated]
        if side == "input" and not words:
            raise self.at("input_dtype").wrong("the cell is empty")
        words = self._one_for_each(f"{side}_dtype", len(shapes), words)
        return [
            None if shape is None else Operand(shape, cells.dtype(word, self.at(f"{side}_dtype")))
            for shape, word in zip(shapes, words, strict=True)
        ]

    def _one_for_each(self, key: str, count: int, values: Sequence[Any]) -> list[Any]:
        """Return a column's entry for each of `count` tensors. One entry serves all, unless it is a file."""
        if len(values) == count:
            return list(values)
        if not values:
            return [None] * count
        if len(values) == 1 and key != "files":
            return [values[0]] * count
        raise self.at(key).wrong(f"there are {len(values)} entries for {count} shapes")

    def _files(self) -> Sequence[Any]:
        return _listed(cells.literal(self.text("files").replace("\\", "/"), self.at("files")))

    def _ranges(self, key: str, count: int) -> list[Any]:
        """Return the range, or None, that this column gives to each of `count` operands."""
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
        return self._one_for_each(key, count, spans)

    def _recipe(self, span: Any, operand: Operand) -> Recipe | None:
        if self._is_ttk:
            span = _with_default_ends(span)
        elif span and None in span:
            raise self.at("range").wrong(f"{cells.shown(span)} leaves one end open", "write both ends")
        elif span and len(span) > 2:
            raise self.at("range").wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
        dtype = operand.dtype
        recipe = cells.recipe(span, dtype, self.at("range")) if span else None
        if isinstance(dtype, DType) and dtype.is_float:
            tiny = least_normal(dtype) / 2
            extras = {"nan": [math.nan], "inf": [math.inf, -math.inf], "subnormal": [tiny, -tiny]}
            for word, values in extras.items():
                if self._says_yes(f"enable_{word}", default=False):
                    recipe = recipe or Recipe()
                    recipe = dataclasses.replace(recipe, including=(*recipe.including, *values))
        return recipe

    def _attributes(self) -> dict[str, Any]:
        """Return TTK's dict of attributes, and PyPTO's, which are the columns that we do not know."""
        listed = self.value("attributes") or {}
        if not isinstance(listed, dict):
            raise self.at("attributes").wrong(f"{cells.shown(listed)} is not a dict, such as {{'dim': -1}}")
        return dict(self._other_columns()) | {
            cells.key_of(name): Attribute(value, self.at("attributes"), fills_input=True)
            for name, value in listed.items()
        }

    def _other_columns(self) -> Iterator[tuple[str, Attribute]]:
        """Yield each unknown column's cell as text. It may be a remark, so it is parsed only if used."""
        for key in self.columns:
            is_ignored = key in _DESCRIPTIVE or "_ori_" in key or key.startswith("dyn_")
            if key not in _COLUMNS and not is_ignored:
                yield key, Attribute(self.text(key), self.at(key))


def _with_default_ends(span: Sequence[Any] | None) -> tuple[Any, ...]:
    """Return a range of TTK's with its default in the place of each end that is None."""
    low, high, *including = span or (None, None)
    return (
        _TTK_RANGE[0] if low is None else low,
        _TTK_RANGE[1] if high is None else high,
        *(value for value in including if value is not None),
    )


def _listed(value: Any) -> Sequence[Any]:
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def _depth(value: Any) -> int:
    """Return how deep tuples are nested in the value."""
    return 1 + max(map(_depth, value), default=0) if isinstance(value, tuple) else 0
