"""Makes a case: draws the inputs that are missing, and runs both references."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, did_you_mean, error, warning
from npujax.golden import numbers
from npujax.golden.case import Case, Input, Output
from npujax.golden.explain.hypotheses import Outputs
from npujax.golden.inputs import Recipe, make_input, parse_recipe
from npujax.golden.large_inputs import make_start
from npujax.golden.numbers import Array
from npujax.golden.subject import Subject
from npujax.runtime.parameters import Parameter

Report = Callable[[Diagnostic], None]

_LARGE = 2**20  # elements of input and output


def draw(
    subject: Subject, known: Sequence[Any], seed: int, data: Mapping[str | None, Recipe | str]
) -> tuple[list[Array], list[str | None]]:
    """Every argument as an array, and the recipe of each that was drawn.

    `known` has an array or a number, a shape, or None for a scalar to draw. The recipe under None in `data`
    is for each tensor that is read, is no index and has none of its own.
    """
    described = [0 if given is None else given for given in known]
    parameters = subject.parameters(described)
    recipes = {name: parse_recipe(each) if isinstance(each, str) else each for name, each in data.items()}
    names = [each.name for each in parameters]
    for name in filter(None, recipes):
        if name not in names:
            hint = did_you_mean(name, names) or f"the arguments are {', '.join(names)}"
            raise error("usage", f"there is no argument {name!r} to make data for", help=hint)
        if not _is_open(known[names.index(name)]):
            raise error("usage", f"{name} is given, so no data can be made for it")
    indices = subject.index_recipes(described)
    arrays = list(known)
    drawn: list[str | None] = [None] * len(known)
    for number, (each, given) in enumerate(zip(parameters, known, strict=True)):
        if _is_open(given):
            general = recipes.get(None) if each.shape is not None else None
            usual = (indices.get(number) or general or Recipe()) if each.use == "read" else None
            recipe = recipes.get(each.name, usual)
            make = make_start if subject.can_only_check(each, given or ()) else make_input
            arrays[number], drawn[number] = (
                make(each, given or (), seed, number, recipe),
                str(recipe) if recipe else None,
            )
    return subject.bound(arrays), drawn


def _is_open(given: Any) -> bool:
    return given is None or isinstance(given, tuple)


def case_of(
    subject: Subject,
    arrays: Sequence[Array],
    *,
    results: Outputs | None = None,
    references: Sequence[Array | None] | None = None,
    seed: int | None = None,
    recipes: Sequence[str | None] = (),
) -> Case:
    """This runs only what it is not given."""
    results = subject.run(arrays) if results is None else results
    references = float64_references(subject, arrays) if references is None else references
    declared = subject.outputs(arrays)
    inputs = (
        Input(each.name, np.asarray(array), _role(each), recipe)
        for each, array, recipe in zip(
            subject.parameters(arrays), arrays, recipes or [None] * len(arrays), strict=True
        )
    )
    parts = zip(declared, results, references, subject.labels(arrays), subject.tiles(arrays), strict=True)
    outputs = (
        Output(name, np.asarray(result), reference if dtype.is_float else None, label, tiles)
        for (name, dtype), result, reference, label, tiles in parts
    )
    origin = {"seed": seed, "device_dtypes": [dtype.numpy.name for _, dtype in declared]}
    return Case(tuple(inputs), tuple(outputs), origin=origin | subject.origin(arrays))


def float64_references(
    subject: Subject, arrays: Sequence[Array], report: Report | None = None
) -> Sequence[Array | None]:
    """A run in float64 may fault where the true one does not, or pass a limit. Then there is none."""
    declared = subject.outputs(arrays)
    if subject.options["mode"] != "float64" and any(dtype.is_float for _, dtype in declared):
        try:
            return subject.references(arrays)
        except Error as refusal:
            if report:
                report(
                    warning("no-float64", f"there is no float64 reference: {refusal.diagnostics[0].message}")
                )
    return [None] * len(declared)


def as_arguments(subject: Subject, case: Case) -> Case:
    """Add what another tool's files leave out: shapes, and last arguments that are only written."""
    parameters = subject.parameters()
    tensors = [each for each in case.inputs if each.role != "scalar"]
    scalars = [each for each in case.inputs if each.role == "scalar"]
    missing = [each for each in parameters if each.shape is not None][len(tensors) :]
    if len(missing) > len(case.outputs) or len(case.inputs) + len(missing) != len(parameters):
        return case
    for each, output in zip(missing, case.outputs[len(case.outputs) - len(missing) :], strict=True):
        tensors.append(Input(each.name, np.zeros(output.array.shape, each.dtype.numpy), "destination"))
    if len(scalars) != sum(each.shape is None for each in parameters):
        return case
    inputs = [scalars.pop(0) if each.shape is None else _shaped(tensors.pop(0), each) for each in parameters]
    return dataclasses.replace(case, inputs=tuple(inputs))


def _shaped(given: Input, parameter: Parameter) -> Input:
    """Give a raw file's elements the parameter's shape, if that leaves at most one size open."""
    shape = [size if isinstance(size, int) else -1 for size in parameter.shape or ()]
    if given.array.ndim == 1:
        with contextlib.suppress(ValueError):  # binding the arguments says what does not fit
            return dataclasses.replace(given, array=given.array.reshape(shape))
    return given


def with_writers(subject: Subject, case: Case) -> Case:
    pairs = zip(case.outputs, subject.writers([each.array for each in case.inputs]), strict=True)
    return dataclasses.replace(case, outputs=tuple(dataclasses.replace(x, writers=w) for x, w in pairs))


def with_bounds(subject: Subject, case: Case) -> Case:
    """Add the bounds, unless `compare` can quickly work them out from the graph that the manifest holds."""
    arrays = [each.array for each in case.inputs]
    elements = sum(each.size for each in (*arrays, *(output.array for output in case.outputs)))
    if "text" in case.origin["kernel"] and elements < _LARGE:
        return case
    bounds = subject.bounds(arrays)
    if bounds is None:
        return case
    pairs = zip(case.outputs, bounds, strict=True)
    return dataclasses.replace(case, outputs=tuple(dataclasses.replace(x, bound=b) for x, b in pairs))


def with_nonfinite_traced(subject: Subject, case: Case) -> Case:
    """The prefill in cells that a kernel never writes is no op's doing."""
    written = {
        n: x.array if x.writers is None else x.array[x.writers[0] >= 0] for n, x in enumerate(case.outputs)
    }
    affected = {number: x for number, x in written.items() if _has_nonfinite(x)}
    try:
        found = subject.nonfinite([each.array for each in case.inputs], affected) if affected else []
    except Error as refusal:
        found = [f"it was not traced: {refusal.diagnostics[0].message}"] * len(affected)
    texts = dict(zip(affected, found, strict=True))
    outputs = (dataclasses.replace(output, nonfinite=texts.get(n)) for n, output in enumerate(case.outputs))
    return dataclasses.replace(case, outputs=tuple(outputs))


def _has_nonfinite(x: Array) -> bool:
    return numbers.dtype_of(x).is_float and not all(
        np.isfinite(part).all() for _, (part,) in numbers.chunks(x)
    )


def full_case(
    subject: Subject,
    arrays: Sequence[Array],
    recipes: Sequence[str | None],
    *,
    seed: int,
    values: Sequence[str],
    float64: bool,
    report: Report,
) -> Case:
    """All that `npujax golden` writes."""
    results = subject.run(arrays)
    shown = subject.values(arrays, values, results) if values else {}
    references = float64_references(subject, arrays, report) if float64 else [None] * len(results)
    case = case_of(subject, arrays, results=results, references=references, seed=seed, recipes=recipes)
    case = with_nonfinite_traced(subject, with_writers(subject, case))
    return dataclasses.replace(with_bounds(subject, case) if float64 else case, values=shown)


def _role(parameter: Parameter) -> Any:
    return "scalar" if parameter.shape is None else "destination" if parameter.use == "written" else "tensor"
