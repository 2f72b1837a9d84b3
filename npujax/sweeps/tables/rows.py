"""A case as a table states it, before it is matched to a kernel's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npujax.diagnostics import Error, error
from npujax.golden.inputs import Recipe
from npujax.ops.dtypes import DType

DISABLED = "the table disables it"  # the one reason to skip a case that does not fail a sweep
LIST_OF_TENSORS = "a list of tensors is no argument of a kernel"


@dataclass(frozen=True)
class Place:
    """Where in a table a value stands."""

    file: str
    where: str  # such as "row 7, column C (input_shape)"
    line: int | None = None

    def at(self, part: str) -> Place:
        return Place(self.file, f"{self.where}, {part}", self.line)

    def wrong(self, what: str, help: str | None = None) -> Error:
        """Return an error at this place, for the caller to raise."""
        return error("syntax", f"{self.where}: {what}", file=self.file, line=self.line, help=help)


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...] | None  # None for a scalar
    dtype: DType | str | None = None  # a string names a type that npujax lacks
    recipe: Recipe | None = None
    given: Any = None  # its values, if they are not drawn: a Path, or nested tuples of numbers


@dataclass(frozen=True)
class Attribute:
    value: Any
    place: Place = field(compare=False)
    fills_input: bool = False  # it gives the values of an input of its name, as TTK's attributes do


@dataclass(frozen=True)
class Row:
    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    place: Place = field(compare=False)
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # by name in lower case
    skipped: str | None = None  # why it is not to run
    must_be_refused: bool = False
    repeats: str | None = None  # the name in the table, if it was a duplicate and so `name` got a number


def beside(table: Path, name: str) -> Path:
    """Return the path of a file that a table names, which is relative to the table's folder."""
    return (table.parent / name.replace("\\", "/")).absolute()
