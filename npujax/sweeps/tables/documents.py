"""Reads ATK's and msOpST's lists of cases, which are JSON."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.inputs import Recipe
from npujax.ops.dtypes import BOOL, DType
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.rows import LIST_OF_TENSORS, Attribute, Operand, Place, Row, beside

_MSOPST_RANGE = (0.1, 1.0)
# msOpST's `value_range` is a range for these distributions, and two parameters for the next.
_OF_A_RANGE = ("uniform", "triangular", "relu", "sigmoid", "softmax", "tanh")
_OF_PARAMETERS = ("normal", "laplace", "beta")
_LEAST_PARAMETER = 1e-4  # msOpST keeps a width from being zero
# These keys have no effect. They become attributes, so that the summary lists them as unused.
_NOT_APPLIED = ("standard", "error_threshold", "calc_expect_func_file")


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any key that it repeats."""


@dataclass(frozen=True)
class _Object:
    """A JSON object whose keys are distinct and normalised, with its place for messages."""

    fields: dict[str, Any]
    place: Place

    @staticmethod
    def of(value: Any, place: Place) -> _Object:
        if not isinstance(value, _Pairs):
            raise place.wrong(f"expected an object, but found {cells.shown(value)[:60]}")
        fields: dict[str, Any] = {}
        for key, item in value:
            if cells.key_of(key) in fields:
                raise place.at(key).wrong("the key is given twice")
            fields[cells.key_of(key)] = item
        return _Object(fields, place)

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def items(self, key: str) -> list[Any]:
        """Return the value as a list: empty if the key is absent, and of one item if the value is no list."""
        value = self.get(key)
        return [] if value is None else _as_list(value)

    def objects(self, key: str) -> list[_Object]:
        return [_Object.of(each, self.place.at(f"{key}[{n}]")) for n, each in enumerate(self.items(key))]

    def word(self, key: str) -> str:
        return "" if self.get(key) is None else str(self.get(key)).strip()


def _as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]  # `isinstance` would take `_Pairs` for a list


def read_json(text: str, path: Path) -> list[Row]:
    try:
        document = json.loads(text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as problem:
        message = f"this is not JSON: {problem.msg}"
        raise error("syntax", message, file=str(path), line=problem.lineno, column=problem.colno) from None
    except (RecursionError, ValueError):
        message = "this JSON is nested too deeply, or a number is too long"
        raise error("syntax", message, file=str(path)) from None
    rows: list[Row] = []
    for number, item in enumerate(_as_list(document)):
        case = _Object.of(item, Place(str(path), f"case {number + 1}"))
        if "inputs" in case.fields:
            rows.append(_atk_row(case, number))
        elif "input_desc" in case.fields:
            rows += _msopst_rows(case, number, path)
        else:
            raise case.place.wrong("it has neither inputs, as ATK's cases do, nor input_desc, as msOpST's")
    return rows


def _not_applied(case: _Object) -> dict[str, Attribute]:
    return {key: Attribute(None, case.place.at(key)) for key in _NOT_APPLIED if case.get(key)}


def _atk_row(case: _Object, number: int) -> Row:
    name = f"{case.word('name') or 'case'}_{case.word('id') or number}"
    inputs = []
    formats = []
    attributes = _not_applied(case)
    for position, item in enumerate(case.items("inputs")):
        at = case.place.at(f"inputs[{position}]")
        members = [_Object.of(member, at) for member in _as_list(item)]
        if not members:
            continue
        each = members[0]
        kind = each.word("type").lower()
        values = [value for member in members for value in member.items("range_values")]
        place = each.place.at("range_values")
        if kind.startswith("attr"):
            key = cells.key_of(each.word("name") or f"inputs[{position}]")  # so that the summary can list it
            attributes[key] = Attribute(values[0] if len(values) == 1 else values, place)
            continue
        if type(item) is list:
            return Row(name, (), (), case.place, skipped=LIST_OF_TENSORS)
        if kind not in ("tensor", "scalar"):
            raise each.place.at("type").wrong(f"{kind!r} is none of tensor, scalar and attr")
        if values == ["null"]:  # an optional input that is absent
            continue
        if len(values) > 2:
            raise place.wrong(f"{cells.shown(values)} is neither one number nor a pair")
        if "shape" not in each.fields and kind == "tensor":
            raise each.place.wrong("the tensor has no shape")
        shape = None
        if kind == "tensor":
            shape = cells.shape(each.get("shape") or (), each.place.at("shape"))
        dtype = cells.dtype(each.get("dtype"), each.place.at("dtype"))
        inputs.append(Operand(shape, dtype, _atk_recipe(values, dtype, place)))
        formats += each.items("format")
    return Row(name, tuple(inputs), (), case.place, attributes, cells.layout_refusal(formats))


def _atk_recipe(values: Sequence[Any], dtype: DType | str | None, place: Place) -> Recipe | None:
    """Return the recipe for `range_values`: a range, or a normal distribution."""
    if not values:
        return None
    if not isinstance(values[0], _Pairs):
        return cells.recipe([0, 1] if values == [1, 0] else values, dtype, place)
    normal = _Object.of(values[0], place)
    if normal.word("name").lower() != "nd" or len(values) > 1:
        raise place.wrong("the one distribution that is read has the name nd, a mean and a std")
    if dtype == BOOL:
        return Recipe()
    ends: list[int | float] = []
    for key in ("mean", "std"):
        if len(normal.items(key)) not in (1, 2):
            raise place.at(key).wrong("expected one number or a pair")
        ends += cells.recipe(normal.items(key), None, place.at(key)).parameters or ()
    _, _, least_std, _ = ends
    if not all(map(math.isfinite, ends)) or least_std < 0:
        raise place.wrong("the mean and the std must be finite, and the std not negative")
    return Recipe("normal", tuple(ends))


def _msopst_rows(case: _Object, number: int, path: Path) -> Iterator[Row]:
    """Yield a row for each combination of format, type, distribution and range.

    Each operand lists its choices for these. The nth choices of all operands go together.
    """
    inputs = case.objects("input_desc")
    outputs = case.objects("output_desc")
    attributes = _not_applied(case) | {
        cells.key_of(each.word("name")): Attribute(each.get("value"), each.place.at("value"))
        for each in case.objects("attr")
    }
    expect = case.word("expect").lower()
    if expect not in ("", "success", "failed"):
        raise case.place.at("expect").wrong(f"{expect!r} is neither success nor failed")
    keys = ("format", "type", "data_distribute", "value_range")
    counts = {key: max((len(_choices(each, key)) for each in inputs), default=1) for key in keys}
    crossed = list(itertools.product(*(range(count) for count in counts.values())))
    for serial, picks in enumerate(crossed):
        chosen = [
            {key: _chosen(each, key, pick, counts[key]) for key, pick in zip(keys, picks, strict=True)}
            for each in (*inputs, *outputs)
        ]
        operands = [_msopst_operand(*pair, path) for pair in zip((*inputs, *outputs), chosen, strict=True)]
        formats = (own["format"] for own, operand in zip(chosen, operands, strict=True) if operand)
        name = case.word("case_name") or f"case_{number}"
        place = case.place
        if len(crossed) > 1:
            name += f"_{serial + 1}"
            place = place.at(f"combination {serial + 1}")
        yield Row(
            name,
            inputs=tuple(each for each in operands[: len(inputs)] if each),
            outputs=tuple(Operand(each.shape, each.dtype) for each in operands[len(inputs) :] if each),
            place=place,
            attributes=attributes,
            skipped=cells.layout_refusal(formats),
            must_be_refused=expect == "failed",
        )


def _choices(operand: _Object, key: str) -> Sequence[Any]:
    items = operand.items(key)
    is_one_range = key == "value_range" and items and type(items[0]) is not list
    if is_one_range:
        return [items]
    return items or [None]


def _chosen(operand: _Object, key: str, pick: int, count: int) -> Any:
    choices = _choices(operand, key)
    if len(choices) not in (1, count):
        raise operand.place.at(key).wrong(f"it lists {len(choices)} entries, but the inputs list {count}")
    return choices[pick % len(choices)]


def _msopst_operand(operand: _Object, chosen: dict[str, Any], path: Path) -> Operand | None:
    if str(chosen["type"]).upper() == "UNDEFINED":  # an optional operand that is absent
        return None
    at = operand.place.at
    is_dynamic = any(size in (-1, -2) for size in operand.items("shape"))
    shape_key = "typical_shape" if is_dynamic else "shape"
    if is_dynamic and operand.get(shape_key) is None:
        raise at("shape").wrong("a dynamic size needs a typical_shape")
    shape = cells.shape(operand.get(shape_key), at(shape_key))
    dtype = cells.dtype(chosen["type"], at("type"))
    value = operand.get("value")
    if value is not None:
        given = beside(path, value) if isinstance(value, str) else _numbers(value, at("value"))
        return Operand(shape, dtype, given=given)
    span = chosen["value_range"] or _MSOPST_RANGE
    if not isinstance(span, list | tuple) or len(span) != 2:
        raise at("value_range").wrong(f"{cells.shown(span)} is not a range", "write [least, greatest]")
    return Operand(shape, dtype, _msopst_recipe(span, chosen["data_distribute"], dtype, operand.place))


def _msopst_recipe(span: Sequence[Any], distribution: Any, dtype: DType | str | None, place: Place) -> Recipe:
    """Return the recipe for a `value_range` and a `data_distribute`."""
    word = str(distribution or "uniform").strip().lower()
    at = place.at("value_range")
    if word not in (*_OF_A_RANGE, *_OF_PARAMETERS):
        raise place.at("data_distribute").wrong(f"{word!r} is not one of msOpST's distributions")
    if dtype == BOOL:  # msOpST ignores the range
        return Recipe()
    if word == "uniform":
        return cells.recipe(span, dtype, at)
    first, second = (cells.number(value, at) for value in span)
    if not (math.isfinite(first) and math.isfinite(second)):
        raise at.wrong(f"{word} needs two finite numbers, not {cells.shown(span)}")
    if word in _OF_A_RANGE:
        return Recipe(word, cells.recipe(span, dtype, at).parameters)
    if word == "beta":
        first = abs(first) or _LEAST_PARAMETER
    return Recipe(word, (first, abs(second) or _LEAST_PARAMETER))


def _numbers(value: Any, place: Place) -> Any:
    if type(value) is list:
        return tuple(_numbers(each, place) for each in value)
    return cells.number(value, place)
