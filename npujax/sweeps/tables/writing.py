"""Writes cases as a table that TTK or PyPTO runs on a card."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.golden.distributions import ACTIVATIONS
from npujax.golden.folder import write_whole
from npujax.golden.inputs import FLOAT_RANGE, INTEGER_RANGE, Recipe
from npujax.ops.dtypes import BOOL, DType
from npujax.sweeps.tables.quoting import is_formula, quoted
from npujax.sweeps.tables.rows import Operand, Row

_SIGMAS = 3  # neither table can state a normal distribution, so it becomes a range of so many sigmas
_NAMES = ("case_name", "testcase_name", "op_name")
_ANY_NORMAL = (-100.0, 100.0)


def write_table(path: Path, rows: Iterable[Row], operator: str, dialect: str) -> list[str]:
    """Write the table, and return the names that got an apostrophe to keep them text in a spreadsheet."""
    records = [_ttk(row, operator) if dialect == "ttk" else _pypto(row) for row in rows]
    changed = []
    for record in records:
        for key in _NAMES:
            if key not in record:
                continue
            name = record[key]
            if is_formula(name):
                message = f"a spreadsheet would take the name {name!r} for a formula"
                raise error("usage", message, file=str(path), help="rename it")
            # The card's tools take an apostrophe for a part of the name, so a plain number gets none.
            if quoted(name) != name and not re.fullmatch(r"0|[1-9][0-9]{0,10}", name):
                record[key] = quoted(name)
                changed.append(name)
    columns = list(dict.fromkeys(key for record in records for key in record))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(records)
    write_whole(path, text.getvalue())
    return changed


def _dtype(operand: Operand) -> DType:
    assert isinstance(operand.dtype, DType)
    return operand.dtype


def _span(operand: Operand) -> tuple[Any, ...]:
    """Return the least and greatest value of the range that comes closest to the operand's recipe."""
    recipe = operand.recipe or Recipe()
    dtype = _dtype(operand)
    match recipe.distribution, recipe.parameters:
        case "normal", None:
            return _ANY_NORMAL
        case "normal", (least_mean, most_mean, _, most_sigma):
            return least_mean - _SIGMAS * most_sigma, most_mean + _SIGMAS * most_sigma
        case "normal" | "laplace", (mean, sigma):
            return mean - _SIGMAS * sigma, mean + _SIGMAS * sigma
        case "beta" | "softmax", _:
            return 0, 1
        case name, ends if name in ACTIVATIONS:
            return tuple(ACTIVATIONS[name](np.array(ends, float)).tolist())
    if recipe.parameters:
        return recipe.parameters
    if dtype == BOOL:
        return 0, 1
    return FLOAT_RANGE if dtype.is_float else INTEGER_RANGE


def _including(operand: Operand) -> tuple[Any, ...]:
    """Return the values that must appear in the operand's data."""
    recipe = operand.recipe or Recipe()
    if recipe.outliers:
        return (*recipe.including, 1000 * _span(operand)[1])
    return recipe.including


def _python(value: Any) -> str:
    """Return the value as the Python expression that TTK evaluates."""
    if isinstance(value, tuple):
        items = ", ".join(map(_python, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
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
    tile = [1 for _ in largest]
    if tile:
        tile[-1] = 32
    record["tile_shape"] = lists([tile])
    included = {str(value).lstrip("-") for each in row.inputs for value in _including(each)}
    record |= {f"enable_{word}": str(word in included) for word in ("inf", "nan")}
    return record | {name: str(each.value) for name, each in row.attributes.items() if not each.fills_input}
