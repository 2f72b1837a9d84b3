"""Writes cases as a table that TTK or PyPTO runs on a card."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.folder import write_whole
from npujax.golden.inputs import FLOAT_RANGE, INTEGER_RANGE, Recipe
from npujax.ops.dtypes import BOOL, DType
from npujax.sweeps.tables.rows import Operand, Row

_SIGMAS = 3  # neither table can state a normal distribution, so it becomes a range of so many sigmas
_NAMES = ("case_name", "testcase_name", "op_name")
_ANY_NORMAL = (-100.0, 100.0)


def write_table(path: Path, rows: Iterable[Row], operator: str, dialect: str) -> None:
    records = [_ttk(row, operator) if dialect == "ttk" else _pypto(row) for row in rows]
    # The card's tools would take a protecting apostrophe for a part of the name.
    for name in (record.get(key, "") for record in records for key in _NAMES):
        if name.lstrip().startswith(tuple("=+-@")):
            message = f"a spreadsheet would take the name {name!r} for a formula"
            raise error("usage", message, file=str(path), help="rename it")
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows(records)
    write_whole(path, text.getvalue())


def _dtype(operand: Operand) -> DType:
    assert isinstance(operand.dtype, DType)
    return operand.dtype


def _span(operand: Operand) -> tuple[Any, ...]:
    recipe, dtype = operand.recipe or Recipe(), _dtype(operand)
    if recipe.distribution == "normal":
        mean, sigma = recipe.parameters or (0, _ANY_NORMAL[1] / _SIGMAS)
        return mean - _SIGMAS * sigma, mean + _SIGMAS * sigma
    return recipe.parameters or (
        FLOAT_RANGE if dtype.is_float else (0, 1) if dtype == BOOL else INTEGER_RANGE
    )


def _including(operand: Operand) -> tuple[Any, ...]:
    recipe = operand.recipe or Recipe()
    return (*recipe.including, *[1000 * _span(operand)[1]] * recipe.outliers)


def _python(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_python, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_python(item)}" for name, item in value.items()) + "}"
    return f"float('{value}')" if str(value) in ("nan", "inf", "-inf") else repr(value)


def _ttk(row: Row, operator: str) -> dict[str, str]:
    record = {"testcase_name": row.name, "op_name": operator}
    for side, operands in (("input", row.inputs), ("output", row.outputs)):
        record[f"{side}_shapes"] = _python(tuple(each.shape for each in operands))
        record[f"{side}_dtypes"] = _python(tuple(_dtype(each).numpy.name for each in operands))
        record[f"{side}_formats"] = _python(("ND",) * len(operands))
    record["attributes"] = _python({name: each.value for name, each in row.attributes.items()})
    record["input_data_ranges"] = _python(tuple((*_span(each), *_including(each)) for each in row.inputs))
    return record


def _pypto(row: Row) -> dict[str, str]:
    def lists(values: Iterable[Sequence[Any] | None]) -> str:
        return ", ".join(str(list(each or ())) for each in values)

    def word(operand: Operand) -> str:
        name = _dtype(operand).numpy.name.replace("bfloat", "bf").replace("float", "fp")
        return name.replace("_", "").removesuffix("fn")

    record = {"case_name": row.name}
    for side, operands in (("input", row.inputs), ("output", row.outputs)):
        record[f"{side}_shape"] = lists(each.shape for each in operands)
        record[f"{side}_dtype"] = ", ".join(map(word, operands))
        record[f"{side}_format"] = ", ".join(["ND"] * len(operands))
        if side == "input":
            record["input_datarange"] = lists(map(_span, operands))
    # PyPTO's own tiling needs these two; one view of everything always fits the shape.
    largest = max((each.shape or () for each in row.inputs), key=len, default=())
    record["view_shape"] = lists([[max(size, 1) for size in largest]])
    record["tile_shape"] = lists([[*[1] * (len(largest) - 1), 32][: len(largest)]])
    included = {str(value).lstrip("-") for each in row.inputs for value in _including(each)}
    record |= {f"enable_{word}": str(word in included) for word in ("inf", "nan")}
    return record | {name: str(each.value) for name, each in row.attributes.items()}
