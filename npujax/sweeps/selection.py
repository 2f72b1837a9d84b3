"""Turns what the user asks for into cases."""

from __future__ import annotations

import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npujax.diagnostics import error
from npujax.golden.inputs import Recipe, parse_recipe
from npujax.sweeps.batcher import Batcher
from npujax.sweeps.cases import Binder, Case, unused_attributes
from npujax.sweeps.generation import MAX_ELEMENTS, generate
from npujax.sweeps.space import Space
from npujax.sweeps.tables import read_table
from npujax.sweeps.tables.rows import Row


@dataclass(frozen=True)
class Selected:
    """The cases of a sweep, with what the summary says about how they were chosen."""

    space: Space
    cases: list[Case]
    choices: str  # the seed and whatever else shaped the cases, but not their number
    is_generated: bool = False
    missed_edges: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def select(
    batcher: Batcher,
    cases: Any,
    *,
    seed: int = 0,
    shapes: Mapping[str, Any] | None = None,
    scalars: Mapping[str, Any] | None = None,
    data: Mapping[str, str] | str | None = None,
    max_elements: int | None = None,
    encoding: str | None = None,
) -> Selected:
    """Return the cases for `cases`: a count to generate, the path of a table, or a list."""
    space = Space(batcher, shapes or {}, scalars or {})
    seed = whole_number("seed", seed, 0)
    recipes = _recipes(space, {"": data} if isinstance(data, str) else data or {})
    choices = _choices_text(seed, space, recipes, max_elements)
    if isinstance(cases, numbers.Integral):
        limit = whole_number("max_elements", MAX_ELEMENTS if max_elements is None else max_elements, 1)
        made = generate(space, whole_number("cases", cases, 1), seed, recipes, limit)
        return Selected(space, made.cases, choices, True, made.missed, _guesses(space))
    binder = Binder(space, recipes, seed)
    if isinstance(cases, str | os.PathLike):
        rows = read_table(Path(cases), encoding)
        bound = list(map(binder.from_row, rows))
        return Selected(space, bound, choices, notes=tuple(_table_notes(rows, binder)))
    if not isinstance(cases, Iterable) or isinstance(cases, Mapping):
        message = f"cases must be a count, the path of a table, or a list, not {type(cases).__name__}"
        if cases is None:
            message = "nothing says which cases to run"
        hint = 'write cases=100 to generate some, cases="table.csv", or cases=[(8, 300), (1, 7)]'
        raise error("usage", message, help=hint)
    bound = [item if isinstance(item, Case) else binder.from_item(item, n) for n, item in enumerate(cases)]
    if not bound:
        raise error("usage", "the list holds no case")
    for name, count in Counter(case.name.casefold() for case in bound).items():
        if count > 1:
            raise error("usage", f"{count} cases are called {name!r}")
    return Selected(space, bound, choices)


def _choices_text(seed: int, space: Space, recipes: Mapping[int, Recipe], max_elements: int | None) -> str:
    """Return the text whose digest stored sweeps hold. It must not change with a class or field name."""
    spelled = ", ".join(
        f"{number}: Recipe(distribution={recipe.distribution!r}, parameters={recipe.parameters!r}, "
        f"outliers={recipe.outliers}, specials={recipe.specials}, including={recipe.including!r}, "
        f"ascending={recipe.ascending})"
        for number, recipe in recipes.items()
    )
    return f"({seed}, {space.patterns!r}, {{{spelled}}}, {max_elements!r})"


def _table_notes(rows: Sequence[Row], binder: Binder) -> Iterator[str]:
    unused = unused_attributes(rows, binder)
    if unused:
        yield f"not taken from the table: {', '.join(unused)}"
    renamed = [row for row in rows if row.repeats]
    if renamed:
        first = renamed[0]
        yield (
            f"numbered {len(renamed):,} cases that repeat a name: "
            f"{first.repeats} in {first.place.where} is called {first.name}"
        )


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise error("usage", f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)


def _recipes(space: Space, data: Mapping[str, str]) -> dict[int, Recipe]:
    """Return the recipes by parameter number. The name "" stands for every float tensor that is read."""
    floats = [
        n
        for n, p in enumerate(space.parameters)
        if p.shape is not None and p.holds_floats and p.use == "read"
    ]
    recipes = dict.fromkeys(floats, parse_recipe(str(data[""]))) if "" in data else {}
    return recipes | {space.number(name): parse_recipe(str(text)) for name, text in data.items() if name}


def _guesses(space: Space) -> tuple[str, ...]:
    """Return a note on the shapes that were assumed, if a kernel does not say which sizes are equal.

    A size that the user has not named has a dot in its name, which joins a parameter and an axis.
    """
    if space.batcher.declares_sizes or not any("." in str(name) for name in space.free):
        return ()
    pairs = zip(space.parameters, space.patterns, strict=True)
    shapes = ", ".join(f"{each.name} {list(shape)}" for each, shape in pairs if each.shape is not None)
    return (f"took the shapes to be {shapes}; say otherwise with --shape NAME=NxD",)
