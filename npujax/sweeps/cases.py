"""A case, ready to run, and the ways to get cases from a table or a list."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Error, error
from npujax.golden.files import read_exactly
from npujax.golden.inputs import Recipe, make_input
from npujax.golden.numbers import Array
from npujax.ops.dtypes import DType
from npujax.pypto.types import is_integer
from npujax.runtime.arrays import scalar_argument, tensor_argument
from npujax.runtime.host import as_numpy
from npujax.runtime.runnable import Parameter
from npujax.sweeps.batcher import Sizes
from npujax.sweeps.space import Space
from npujax.sweeps.tables import cells
from npujax.sweeps.tables.rows import Operand, Place, Row


@dataclass(frozen=True, slots=True)
class Case:
    """One run of a sweep. `sizes`, `recipes` and `given` have an entry for each parameter."""

    name: str
    seed: int
    sizes: Sizes = ()
    recipes: tuple[Recipe | None, ...] = ()
    given: tuple[Any, ...] = ()  # for each parameter a file, its values or None; empty if all are drawn
    expected: tuple[Operand, ...] = ()  # the outputs, as a table states them
    edges: tuple[str, ...] = ()  # the labels of the edges that a generated case covers
    skipped: str | None = None  # the reason, if it is not to run
    refusal: Error | None = None  # why it does not fit the kernel
    must_be_refused: bool = False  # the table expects an error, so the case passes only if it gets one

    def arguments(self, parameters: Sequence[Parameter]) -> list[Array]:
        return [self.argument(number, each) for number, each in enumerate(parameters)]

    def pinned(self, parameters: Sequence[Parameter]) -> dict[str, dict[str, Any]]:
        """Return the `shapes`, `scalars` and `data` with which a sweep generates this very case again."""
        known = [(each, size) for each, size in zip(parameters, self.sizes, strict=True) if size is not None]
        return {
            "shapes": {each.name: size for each, size in known if each.shape is not None},
            "scalars": {each.name: size for each, size in known if each.shape is None},
            "data": {each.name: str(own) for each, own in zip(parameters, self.recipes, strict=True) if own},
        }

    def argument(self, number: int, parameter: Parameter) -> Array:
        """Return the data for one parameter: as given, or else drawn from its recipe."""
        size = self.sizes[number]
        dtype = parameter.dtype
        given = self.given[number] if self.given else None
        if isinstance(given, Path):
            return np.array(read_exactly(given, dtype, size))
        if isinstance(given, np.ndarray):
            return given
        if given is not None:
            return _array_of(given, size, parameter)
        if parameter.shape is None and size is not None:
            return np.asarray(scalar_argument(size, dtype, parameter.name, None))
        return make_input(parameter, size or (), self.seed, number, self.recipes[number])


def _array_of(values: Any, shape: tuple[int, ...], parameter: Parameter) -> Array:
    """Return an array of the values that a table lists. A single value fills it."""
    if isinstance(values, tuple) and len(values) == 1 and not isinstance(values[0], tuple):
        return np.full(shape, scalar_argument(values[0], parameter.dtype, parameter.name, None))
    try:
        flat = np.array(values, object).reshape(shape).ravel()
    except ValueError:
        raise error("shape", f"the values of {parameter.name} do not fill the shape {shape}") from None
    elements = [scalar_argument(value, parameter.dtype, parameter.name, None) for value in flat]
    return np.array(elements, parameter.dtype.numpy).reshape(shape)


def _flattened(value: Any) -> list[Any]:
    return [item for part in value for item in _flattened(part)] if isinstance(value, tuple) else [value]


def _number(given: Any, parameter: Parameter, place: Place) -> int | float:
    value = cells.number(given, place)
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and not parameter.dtype.is_float else value


def case_seed(seed: int, name: str) -> int:
    """Return a case's seed. It depends on the name, so the data stay when other cases come or go."""
    return seed << 32 | zlib.crc32(name.encode(errors="replace"))


def check_counts(space: Space, sizes: Sequence[Any], recipes: Sequence[Recipe | None]) -> None:
    """Refuse a kernel's integer scalar that has neither a value nor a recipe.

    Such a scalar is nearly always a count of elements, and a random count would not match the shapes.
    """
    if not space.batcher.declares_sizes:
        for each, size, recipe in zip(space.parameters, sizes, recipes, strict=True):
            if each.shape is None and not each.dtype.is_float and size is None and recipe is None:
                hint = f"give it a number or a size: --shape x=NxD --scalar {each.name}=N*D"
                raise error("usage", f"the integer {each.name} has no value", help=hint)


class Binder:
    """Makes cases from table rows or list items, by matching their operands to the program's parameters.

    `data` has the user's recipes by parameter number. They override the ranges that a row states.
    """

    def __init__(self, space: Space, data: Mapping[int, Recipe], seed: int) -> None:
        self._space = space
        self._data = data
        self._seed = seed
        # Each list below holds the numbers of parameters.
        numbered = list(enumerate(space.parameters))
        self._tensors = [n for n, each in numbered if each.shape is not None]
        self._scalars = [n for n, each in numbered if each.shape is None]
        self._read = [n for n in self._tensors if space.parameters[n].use == "read"]
        self._written = [n for n in self._tensors if n not in self._read]
        self._dynamic = [n for n in self._read if not all(isinstance(s, int) for s in space.patterns[n])]
        self.applied: set[str] = set()  # the attributes that some parameter took

    def from_row(self, row: Row) -> Case:
        """Return the case for a row of a table, marked as refused or skipped if it does not fit."""
        case = Case(row.name, case_seed(self._seed, row.name), must_be_refused=row.must_be_refused)
        if row.skipped:
            return dataclasses.replace(case, skipped=row.skipped)
        scalars = self._named_scalars(row)
        filled = self._named_tensors(row)
        try:
            operands = self._operands(row, scalars, filled)
        except Error as refusal:
            return dataclasses.replace(case, refusal=refusal)
        case = self._completed(dataclasses.replace(case, expected=row.outputs), operands, scalars)
        for number, operand in operands.items():
            each = self._space.parameters[number]
            if each.shape is not None and not is_alike(operand.dtype, each.dtype):
                why = f"{each.name} is {each.dtype.numpy.name}, and the case has {type_name(operand.dtype)}"
                return dataclasses.replace(case, skipped=why)
        return case

    def _named_scalars(self, row: Row) -> dict[int, Any]:
        """Return, by parameter number, the value of each scalar that has an attribute of the same name."""
        keys = {number: cells.key_of(self._space.parameters[number].name) for number in self._scalars}
        unnamed = [
            n for n, key in keys.items() if key not in row.attributes and self._space.patterns[n] is None
        ]
        if len(unnamed) == 1:
            keys[unnamed[0]] = "scalar"  # PyPTO's column for an op's one scalar
        scalars = {}
        for number, key in keys.items():
            attribute = row.attributes.get(key)
            if attribute and (attribute.value != "" or self._space.patterns[number] is None):
                self.applied.add(key)
                scalars[number] = _number(attribute.value, self._space.parameters[number], attribute.place)
        return scalars

    def _named_tensors(self, row: Row) -> dict[int, tuple[Any, ...]]:
        """Return, by parameter number, the elements of each input that has an attribute of its name."""
        filled = {}
        for number in self._read:
            parameter = self._space.parameters[number]
            key = cells.key_of(parameter.name)
            attribute = row.attributes.get(key)
            if attribute and attribute.fills_input and attribute.value is not None:
                self.applied.add(key)
                values = _flattened(attribute.value)
                filled[number] = tuple(_number(value, parameter, attribute.place) for value in values)
        return filled

    def _operands(
        self, row: Row, named: Mapping[int, Any], filled: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Operand]:
        """Return the row's operands by parameter number.

        A row lists its tensors by position, so their count tells which parameters are meant: the inputs, all
        tensors, or the inputs that no attribute fills. `named` and `filled` are the scalars and the tensors
        that attributes give.
        """
        tensors = [each for each in row.inputs if each.shape is not None]
        outputs = self._written if len(self._written) == len(row.outputs) else []
        if len(tensors) == len(self._read):
            receivers = self._read + outputs
        elif len(self._tensors) in (len(tensors), len(tensors) + len(row.outputs)):
            receivers = self._tensors
        elif len(tensors) == len(self._read) - len(filled):
            receivers = [n for n in self._read if n not in filled] + outputs
        else:
            names = ", ".join(self._space.parameters[n].name for n in self._read) or "none"
            raise error("shape", f"the case has {len(tensors)} input tensors, but the kernel reads: {names}")
        scalars = [each for each in row.inputs if each.shape is None]
        free = [n for n in self._scalars if not self._space.parameters[n].size]
        if len(scalars) != len(free):  # the row leaves out the scalars that attributes give
            free = [n for n in free if n not in named]
        if len(scalars) > len(free):
            raise error("shape", f"the case has {len(scalars)} scalars, but the kernel takes {len(free)}")
        operands = dict(zip(receivers, (*tensors, *row.outputs), strict=False))
        operands |= {n: each for n, each in zip(free, scalars, strict=False) if n not in named}
        for number, values in filled.items():
            stated = operands.get(number, Operand((len(values),)))
            operands[number] = dataclasses.replace(stated, recipe=None, given=stated.given or values)
        return operands

    def from_item(self, item: Any, serial: int) -> Case:
        """Return the case for an item of a Python list: a shape, or arguments in a sequence or a dict."""
        name = f"case_{serial}"
        if isinstance(item, Mapping):
            item = dict(item)
            if all(each.name != "name" for each in self._space.parameters):
                name = str(item.pop("name", name))
            by_number = {self._space.number(str(key)): value for key, value in item.items()}
        else:
            by_number = self._positional(item, serial)
        operands = {n: self._operand(n, value, name) for n, value in by_number.items() if n in self._tensors}
        scalars = {n: value for n, value in by_number.items() if n in self._scalars}
        for number, value in scalars.items():
            each = self._space.parameters[number]
            scalar = scalar_argument(value, each.dtype, f"{each.name} of {name}", None)
            scalars[number] = np.asarray(scalar).item()
        return self._completed(Case(name, case_seed(self._seed, name)), operands, scalars)

    def _positional(self, item: Any, serial: int) -> dict[int, Any]:
        """Return the values by parameter number. Their count tells which parameters are meant."""
        values = [item]
        if isinstance(item, tuple | list):
            is_one_shape = self._tensors and all(map(is_integer, item))
            if not is_one_shape:
                values = list(item)
        count = len(self._space.parameters)
        for group in (range(count), self._tensors, self._read):
            if len(group) == len(values):
                return dict(zip(group, values, strict=True))
        receivers = self._dynamic or self._read
        if len(values) > len(receivers):
            raise error("usage", f"case {serial} has {len(values)} arguments, and the kernel {count}")
        return dict(zip(receivers, values, strict=False))

    def _operand(self, number: int, value: Any, case: str) -> Operand:
        each = self._space.parameters[number]
        if isinstance(value, tuple | list) and all(is_integer(size) and size >= 0 for size in value):
            return Operand(tuple(map(int, value)))
        if not hasattr(value, "shape"):
            raise error("usage", f"{each.name} of {case} needs a shape or an array, not {value!r}")
        name = f"{each.name} of {case}"
        array = np.asarray(tensor_argument(as_numpy(value, name, None), each.dtype, name, None))
        return Operand(array.shape, given=array)

    def _completed(self, case: Case, operands: Mapping[int, Operand], scalars: Mapping[int, Any]) -> Case:
        """Return the case with its recipes, and with the sizes that follow from the stated ones."""
        own = [operands.get(number, Operand(None)) for number in range(len(self._space.parameters))]
        recipes = tuple(self._data.get(number, each.recipe) for number, each in enumerate(own))
        given = tuple(each.given for each in own) if any(each.given is not None for each in own) else ()
        stated = [scalars.get(number, each.shape) for number, each in enumerate(own)]
        try:
            sizes = self._space.completed(stated)
        except Error as refusal:
            return dataclasses.replace(case, refusal=refusal)
        check_counts(self._space, sizes, recipes)
        return dataclasses.replace(case, sizes=sizes, recipes=recipes, given=given)


def unused_attributes(rows: Iterable[Row], binder: Binder) -> list[str]:
    """Return the attributes that have a value in some row, and that no parameter took."""
    filled = dict.fromkeys(key for row in rows for key, each in row.attributes.items() if each.value != "")
    return [key for key in filled if key not in binder.applied]


def is_alike(stated: DType | str | None, dtype: DType) -> bool:
    """Whether a table's element type fits `dtype`. Signs do not count, as MLIR's integers have none."""
    if isinstance(stated, DType) and {stated.kind, dtype.kind} == {"int", "uint"}:
        return stated.bits == dtype.bits
    return stated is None or stated == dtype


def type_name(dtype: DType | str | None) -> str:
    return dtype.numpy.name if isinstance(dtype, DType) else str(dtype)
