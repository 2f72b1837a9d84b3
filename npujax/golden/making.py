"""Makes a case: draws the inputs that are missing, and runs the program as a device would and in float64."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from npujax.diagnostics import Diagnostic, Error, did_you_mean, error, warning
from npujax.golden import numbers
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Case, Input, Output
from npujax.golden.explain.hypotheses import Outputs
from npujax.golden.inputs import Recipe, make_input, parse_recipe
from npujax.golden.inspector import Inspector
from npujax.golden.kinds import inspector_of
from npujax.golden.large_inputs import make_start
from npujax.golden.numbers import Array
from npujax.runtime.runnable import Parameter, Runnable, plain_options, with_scalars

Report = Callable[[Diagnostic], None]

_LARGE = 2**20  # from this many elements of input and output on, a graph's bounds are stored


def draw(
    runnable: Runnable, known: Sequence[Any], seed: int, data: Mapping[str | None, Recipe | str]
) -> tuple[list[Array], list[str | None]]:
    """Return every argument as an array, and the recipe of each that was drawn.

    For each argument, `known` has an array or a number to use, the shape of a tensor to draw, or None for a
    scalar to draw. `data` has recipes by argument name. Its key None holds the default recipe for the tensors
    that are read and have no special use, such as an index or a scale.
    """
    described = with_scalars(known)
    parameters = runnable.parameters(*described)
    recipes = {name: parse_recipe(each) if isinstance(each, str) else each for name, each in data.items()}
    names = [each.name for each in parameters]
    for name in filter(None, recipes):
        if name not in names:
            hint = did_you_mean(name, names) or f"the arguments are {', '.join(names)}"
            raise error("usage", f"there is no argument {name!r} to make data for", help=hint)
        if not _must_be_drawn(known[names.index(name)]):
            raise error("usage", f"{name} is given, so no data can be made for it")
    inspector = inspector_of(runnable, described)
    special = inspector.special_recipes()
    arrays = list(known)
    drawn: list[str | None] = [None] * len(known)
    for number, (each, given) in enumerate(zip(parameters, known, strict=True)):
        if not _must_be_drawn(given):
            continue
        recipe = recipes.get(each.name)
        if recipe is None and each.use == "read":
            general = None if each.shape is None else recipes.get(None)
            recipe = special.get(number) or general or Recipe()
        shape = given or ()
        is_oversized = math.prod(shape) * each.dtype.itemsize > inspector.max_tensor_bytes
        make = make_start if is_oversized else make_input
        arrays[number] = make(each, shape, seed, number, recipe)
        drawn[number] = str(recipe) if recipe else None
    return runnable.arrays(*arrays), drawn


def _must_be_drawn(given: Any) -> bool:
    return given is None or isinstance(given, tuple)


def full_case(
    inspector: Inspector,
    recipes: Sequence[str | None],
    *,
    seed: int,
    values: Sequence[str],
    float64: bool,
    report: Report,
) -> Case:
    """Return all that `npujax golden` writes."""
    results = inspector.run()
    shown = inspector.values(values, results) if values else {}
    references = float64_references(inspector, report) if float64 else None
    case = case_of(inspector, results, references, seed=seed, recipes=recipes)
    case = _with_nonfinite_traced(inspector, with_writers(inspector, case))
    if float64:
        case = with_bounds(case, inspector.bounds)
    return dataclasses.replace(case, values=shown)


def case_of(
    inspector: Inspector,
    results: Outputs,
    references: Sequence[Array] | None,
    *,
    seed: int | None = None,
    recipes: Sequence[str | None] = (),
) -> Case:
    """Return the case of a run that gave `results`, and `references` in float64. This runs nothing."""
    runnable = inspector.runnable
    arrays = inspector.arguments
    inputs = [
        Input(each.name, np.asarray(arrays[number]), _role(each), recipes[number] if recipes else None)
        for number, each in enumerate(runnable.parameters(*arrays))
    ]
    declared = runnable.outputs(*arrays)
    tiles = inspector.tiles()
    outputs = []
    for number, (each, result, label) in enumerate(zip(declared, results, inspector.labels(), strict=True)):
        reference = references[number] if references and each.dtype.is_float else None
        outputs.append(
            Output(each.name, np.asarray(result), reference, label, tiles[number] if tiles else None)
        )
    plan = runnable.plan(*arrays)
    origin = {
        "seed": seed,
        "device_dtypes": [each.dtype.numpy.name for each in declared],
        "kernel": inspector.identity(),
        "target": plan.target,
        "options": plain_options(runnable.options),
        "plan": [{"name": each.name, "tiling": each.tiling, **each.maps_to_dict()} for each in plan.kernels],
    }
    return Case(tuple(inputs), tuple(outputs), origin=origin)


def _role(parameter: Parameter) -> Literal["tensor", "scalar", "destination"]:
    if parameter.shape is None:
        return "scalar"
    return "destination" if parameter.use == "written" else "tensor"


def float64_references(inspector: Inspector, report: Report | None = None) -> Sequence[Array] | None:
    """Return the results in float64, or None if they add nothing, or that run faults or passes a limit."""
    runnable = inspector.runnable
    has_floats = any(each.dtype.is_float for each in runnable.outputs(*inspector.arguments))
    if runnable.options.mode == "float64" or not has_floats:
        return None
    try:
        return inspector.float64_results()
    except Error as refusal:
        if report:
            report(warning("no-float64", f"there is no float64 reference: {refusal.diagnostics[0].message}"))
        return None


def as_arguments(runnable: Runnable, case: Case) -> Case:
    """Return the case with inputs that fit the program's parameters, or unchanged if that is not possible.

    Another tool's files may lack shapes, and the trailing arguments that are only written.
    """
    parameters = runnable.parameters()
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


def with_writers(inspector: Inspector, case: Case) -> Case:
    return _with_each(case, "writers", inspector.writers())


def with_bounds(case: Case, bounds: Callable[[], Sequence[Bound] | None]) -> Case:
    """Add the bounds, unless `compare` can quickly work them out from the graph that the manifest holds."""
    elements = sum(each.array.size for each in case.inputs) + sum(each.array.size for each in case.outputs)
    if "text" in case.origin["kernel"] and elements < _LARGE:
        return case
    return _with_each(case, "bound", bounds())


def _with_nonfinite_traced(inspector: Inspector, case: Case) -> Case:
    """Add where each output's first NaN or infinity comes from. Elements that nothing wrote do not count."""
    affected = {}
    for number, output in enumerate(case.outputs):
        written = output.array if output.writers is None else output.array[output.writers[0] >= 0]
        if _has_nonfinite(written):
            affected[number] = written
    if not affected:
        return case
    try:
        texts = dict(zip(affected, inspector.trace_nonfinite(affected), strict=True))
    except Error as refusal:
        texts = dict.fromkeys(affected, f"it was not traced: {refusal.diagnostics[0].message}")
    return _with_each(case, "nonfinite_note", [texts.get(number) for number in range(len(case.outputs))])


def _has_nonfinite(x: Array) -> bool:
    if not numbers.dtype_of(x).is_float:
        return False
    return not all(np.isfinite(part).all() for _, (part,) in numbers.chunks(x))


def _with_each(case: Case, field: str, values: Sequence[Any] | None) -> Case:
    """Set one field of every output, if there are values for it."""
    if values is None:
        return case
    pairs = zip(case.outputs, values, strict=True)
    outputs = tuple(dataclasses.replace(output, **{field: value}) for output, value in pairs)
    return dataclasses.replace(case, outputs=outputs)
