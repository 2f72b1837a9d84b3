"""The public functions that save, load and compare goldens."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, announce, did_you_mean, error
from npujax.golden import files, making, numbers, traced
from npujax.golden.case import Case, Output
from npujax.golden.comparison import Comparison, judged, judged_by_default
from npujax.golden.evidence import Evidence
from npujax.golden.formats import Format
from npujax.golden.kinds import inspector_of
from npujax.golden.numbers import Array
from npujax.golden.reader import read_case
from npujax.golden.recorded import as_recorded, stored_graph
from npujax.golden.rules import Rules, UserFunction, check_rules, rules_of
from npujax.golden.standards import Standard, chosen_standard
from npujax.golden.writer import check_free, write_case
from npujax.ops.dtypes import DType
from npujax.runtime.api import runnable_of
from npujax.runtime.host import as_numpy
from npujax.runtime.runnable import Parameter, Runnable, with_scalars


class Golden:
    """What `npujax.load_golden` returns. `program(*golden.inputs)` gives `golden.outputs`."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._evidence = Evidence(case, None)  # it keeps the bounds from one comparison to the next
        self.inputs: tuple[Array, ...] = tuple(each.array for each in case.inputs)
        self.outputs: tuple[Array, ...] = tuple(each.array for each in case.outputs)
        self.references: tuple[Array | None, ...] = tuple(each.reference for each in case.outputs)
        self.labels: tuple[str | None, ...] = tuple(x.label.kind if x.label else None for x in case.outputs)
        self.values: Mapping[str, Array] = case.values
        self.manifest: Mapping[str, Any] = case.origin

    def __repr__(self) -> str:
        inputs = ", ".join(each.name for each in self._case.inputs)
        outputs = ", ".join(each.name for each in self._case.outputs)
        return f"<npujax.Golden ({inputs}) -> ({outputs})>"


def save_golden(
    folder: str | os.PathLike[str],
    program: Any,
    *arguments: Any,
    format: str = "npy",
    case: str | None = None,
    seed: int = 0,
    data: str | Mapping[str, str] | None = None,
    values: Sequence[str] = (),
    float64: bool = True,
    force: bool = False,
    **options: Any,
) -> Golden:
    """Check and run a program or kernel, write its golden, and return that as loaded.

    Each argument is an array or a number, or a shape to draw one of; none is needed if all shapes are static.
    `data` says how to draw, for all or by name, as in `{"ids": "0,99"}`. `values` names intermediate values.
    """
    runnable = runnable_of(program, **options)
    form = Format(format, runnable.name if case is None else case)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise error("usage", f"seed must be a whole number from 0 up, not {seed!r}")
    check_free(Path(folder), form, force=force)
    known = runnable.flattened(*arguments) or [_declared_shape(each) for each in runnable.parameters()]
    _raise_errors(runnable.plan(*with_scalars(known)).diagnostics)
    recipes: dict[Any, str] = {None: data} if isinstance(data, str) else dict(data or {})
    arrays, drawn = making.draw(runnable, known, int(seed), recipes)
    inspector = inspector_of(runnable, arrays)
    _report(*inspector.findings())
    names = [values] if isinstance(values, str) else values
    made = making.full_case(inspector, drawn, seed=int(seed), values=names, float64=float64, report=_report)
    write_case(Path(folder), made, form, force=force)
    return load_golden(Path(folder, form.case_folder) if form.is_ttk else folder)


def _declared_shape(parameter: Parameter) -> tuple[int | str, ...] | None:
    if parameter.size or not parameter.has_static_shape:
        hint = "give an array or a shape for each argument"
        raise error("usage", f"the size of {parameter.name} is dynamic", help=hint)
    return parameter.shape


def _raise_errors(found: Sequence[Diagnostic]) -> None:
    errors = [finding for finding in found if finding.severity == "error"]
    if errors:
        raise Error(*errors)


def _report(*found: Diagnostic) -> None:
    """Raise the errors, or else announce the warnings."""
    _raise_errors(found)
    for finding in found:
        announce(finding, stacklevel=3)


def load_golden(folder: str | os.PathLike[str]) -> Golden:
    """Read a golden's folder or a TTK case's, verifying each file. This never runs code from a file."""
    return Golden(read_case(Path(folder)))


def compare(
    actual: Any,
    golden: Any = None,
    standard: str | None = None,
    *,
    program: Any = None,
    inputs: Sequence[Any] | None = None,
    against: str | None = None,
    second: Any = None,
    explain: bool | None = None,
    unordered: bool | str | Collection[str] = False,
    rule: UserFunction | Mapping[str, UserFunction] | None = None,
    **thresholds: float,
) -> Comparison:
    """Judge a device's outputs: one array or file, a sequence of them, or a dict by name.

    By default every element must lie within what rounding can explain; `standard` names one of the vendor's.
    `unordered` and `rule` judge the outputs whose order is the device's own, or those that they name.

    `golden` is a loaded golden or its folder, arrays like `actual`, or None to run `program` on `inputs`.
    Given a program, or a graph's golden, the result can say why the outputs differ. It tries causes for the
    outputs that fail; `explain=True` tries them for all, and `explain=False` for none.
    """
    chosen = chosen_standard(standard, thresholds, has_reference=against is not None or second is not None)
    rules = rules_of(unordered, rule)
    if isinstance(actual, Golden):
        raise error("usage", "the golden is the second argument", help="write compare(actual, golden)")
    if isinstance(golden, str | os.PathLike):
        golden = load_golden(golden)
    if isinstance(golden, Golden):
        if inputs is not None:
            raise error("usage", "a loaded golden has its own inputs")
        case = golden._case
        runnable = None if program is None else as_recorded(program, case.origin)
        evidence = golden._evidence if program is None else None
    elif (program is None) != (inputs is None) or (golden is None and program is None):
        raise error("usage", "compare needs a golden; program= and inputs= go together, and can stand for it")
    elif program is None:
        case = _case_of_arrays(actual, golden)
        runnable = None
        evidence = None
    else:
        runnable = as_recorded(program, {})
        emulated = _case_of_run(runnable, inputs, chosen, has_golden=golden is not None)
        case = _with_goldens(emulated, golden, chosen)
        evidence = Evidence(case, runnable, [each.array for each in emulated.outputs])
    return compare_case(
        case,
        _by_position(actual, case),
        chosen,
        runnable,
        against,
        _by_position(second, case),
        explain=explain,
        rules=rules,
        evidence=evidence,
    )


def compare_case(
    case: Case,
    actuals: Mapping[int | str, Any],
    standard: Standard | None,
    runnable: Runnable | None = None,
    against: str | None = None,
    seconds: Mapping[int | str, Any] | None = None,
    *,
    explain: bool | None = None,
    rules: Rules | None = None,
    evidence: Evidence | None = None,
) -> Comparison:
    """Judge `actuals`, which has arrays or paths: outputs by number, intermediate values by name."""
    if not actuals:
        raise error("usage", "there is no output to compare")
    if runnable and "kernel" not in case.origin:
        case = making.as_arguments(runnable, case)
    rules = rules or Rules()
    check_rules(rules, standard)
    outputs = {
        key: case.outputs[key] if isinstance(key, int) else Output(f"%{key}", case.values[key])
        for key in actuals
    }

    def loaded(key: int | str, given: Any) -> Array:
        return _loaded(given, _device_type(case, key, outputs[key]), outputs[key].array.shape)

    arrays = {key: loaded(key, given) for key, given in actuals.items()}
    evidence = evidence or Evidence(case, runnable)
    answers = {} if standard else evidence.answers(arrays, rules)
    found = []
    for key, actual in arrays.items():
        number = key if isinstance(key, int) else None
        if standard is None:
            found.append(judged_by_default(number, outputs[key], actual, answers[key]))
        else:
            second = loaded(key, seconds[key]) if seconds and key in seconds else None
            found.append(judged(number, outputs[key], actual, standard, against, second))
    return Comparison(found, case, lambda: runnable or stored_graph(case.origin), explain)


def key_of(name: str, case: Case) -> int | str:
    """Return an output's number, or a stored value's name. Where both have the name, `%` picks the value."""
    names = [each.name for each in case.outputs]
    bare = name.removeprefix("%")
    if bare in case.values and (name != bare or bare not in names):
        return bare
    if bare in names:
        return names.index(bare)
    if name in traced.result_names(case):
        return traced.result_names(case).index(name)
    if name.isdecimal() and int(name) < len(names):
        return int(name)
    known = [*traced.result_names(case), *names, *case.values]
    hint = did_you_mean(bare, known) or f"it has {', '.join(known)}"
    raise error("usage", f"the golden has no output or value {name!r}", help=hint)


def _device_type(case: Case, key: int | str, output: Output) -> DType:
    declared = case.origin.get("device_dtypes")
    if declared and isinstance(key, int):
        return numbers.dtype_named(declared[key])
    return numbers.dtype_of(output.array)


def _array(given: Any) -> Array:
    array = np.asarray(as_numpy(given, "the output", None))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _loaded(given: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    if isinstance(given, str | os.PathLike):
        return files.read_exactly(Path(given), dtype, shape)
    return files.conforming(_array(given), dtype, shape)


def _several(given: Any) -> list[Any]:
    """Return the arrays or files that were given together. A list of numbers is one array."""
    if isinstance(given, Mapping):
        return list(given.values())
    is_group = isinstance(given, list | tuple) and all(
        hasattr(x, "shape") or isinstance(x, str | os.PathLike) for x in given
    )
    return list(given) if is_group and given else [given]


def _by_position(given: Any, case: Case) -> dict[int | str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {key_of(str(name), case): each for name, each in given.items()}
    several = _several(given)
    if len(several) != len(case.outputs):
        names = ", ".join(each.name for each in case.outputs)
        message = f"expected {len(case.outputs)} outputs ({names}), but found {len(several)}"
        raise error("usage", message, help="to compare only some, give them by name")
    return dict(enumerate(several))


def _case_of_arrays(actual: Any, golden: Any) -> Case:
    """Return the case of goldens that come with no program. They may be wider than the device's floats."""
    arrays = _several(golden)
    names = list(golden) if isinstance(golden, Mapping) else [f"output {n}" for n in range(len(arrays))]
    case = Case((), tuple(Output(str(name), _array(x)) for name, x in zip(names, arrays, strict=True)))
    dtypes = [numbers.dtype_of(output.array) for output in case.outputs]
    for key, given in _by_position(actual, case).items():
        assert isinstance(key, int)
        if not isinstance(given, str | os.PathLike):
            own = numbers.dtype_of(_array(given))
            if _is_wider_float(dtypes[key], own):
                dtypes[key] = own
    return dataclasses.replace(case, origin={"device_dtypes": [dtype.numpy.name for dtype in dtypes]})


def _case_of_run(runnable: Runnable, inputs: Any, standard: Standard | None, *, has_golden: bool) -> Case:
    """Run the program on `inputs`, and in float64 too if the verdict will need that."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    inspector = inspector_of(runnable, runnable.arrays(*given))
    wants_float64 = _is_dual(standard) if has_golden else standard is None or standard.wants_float64
    results = inspector.run()
    references = making.float64_references(inspector) if wants_float64 else None
    return making.with_writers(inspector, making.case_of(inspector, results, references))


def _with_goldens(case: Case, golden: Any, standard: Standard | None) -> Case:
    """Put the user's goldens in place of the program's own results, or of its float64 references."""
    outputs = list(case.outputs)
    for key, given in _by_position(golden, case).items():
        assert isinstance(key, int)
        output = outputs[key]
        theirs = _array(given)
        their_type = numbers.dtype_of(theirs)
        own_type = numbers.dtype_of(output.array)
        is_wider = _is_wider_float(their_type, own_type)
        theirs = files.conforming(theirs, their_type if is_wider else own_type, output.array.shape)
        if is_wider and _is_dual(standard):
            outputs[key] = dataclasses.replace(output, reference=theirs)
        else:
            outputs[key] = dataclasses.replace(output, array=theirs)
    return dataclasses.replace(case, outputs=tuple(outputs))


def _is_dual(standard: Standard | None) -> bool:
    return standard is not None and standard.rule == "dual"


def _is_wider_float(dtype: DType, other: DType) -> bool:
    return dtype.is_float and other.is_float and dtype.bits > other.bits
