"""The public functions that save, load and compare goldens."""

from __future__ import annotations

import dataclasses
import functools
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
from npujax.golden.numbers import Array
from npujax.golden.reader import read_case
from npujax.golden.rules import Rules, UserFunction, check_rules, rules_of
from npujax.golden.standards import Standard, chosen_standard
from npujax.golden.subject import Subject, recorded_subject, subject_of
from npujax.golden.writer import check_free, write_case
from npujax.ops.dtypes import DType
from npujax.runtime.host import as_numpy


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
        inputs, outputs = (
            ", ".join(each.name for each in group) for group in (self._case.inputs, self._case.outputs)
        )
        return f"<npujax.Golden ({inputs}) -> ({outputs})>"


def save_golden(
    folder: str | os.PathLike[str],
    program: Any,
    /,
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
    subject = subject_of(program, **options)
    form = Format(format, subject.name if case is None else case)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise error("usage", f"seed must be a whole number from 0 up, not {seed!r}")
    check_free(Path(folder), form, force=force)
    known = subject.one_by_one(arguments) or [_declared_shape(each) for each in subject.parameters()]
    _admit(subject.program.plan(*(0 if given is None else given for given in known)).diagnostics, warn=False)
    recipes: dict[Any, str] = {None: data} if isinstance(data, str) else dict(data or {})
    arrays, drawn = making.draw(subject, known, int(seed), recipes)
    _admit(subject.findings(arrays))
    names = [values] if isinstance(values, str) else values
    made = making.full_case(
        subject,
        arrays,
        drawn,
        seed=int(seed),
        values=names,
        float64=float64,
        report=lambda found: _admit([found]),
    )
    write_case(Path(folder), made, form, force=force)
    return load_golden(Path(folder, form.case_folder) if form.is_ttk else folder)


def _declared_shape(parameter: Any) -> tuple[int, ...] | None:
    if parameter.size or not all(isinstance(size, int) for size in parameter.shape or ()):
        raise error(
            "usage",
            f"the size of {parameter.name} is dynamic",
            help="give an array or a shape for each argument",
        )
    return parameter.shape


def _admit(found: Sequence[Diagnostic], *, warn: bool = True) -> None:
    if errors := [finding for finding in found if finding.severity == "error"]:
        raise Error(*errors)
    for finding in found if warn else ():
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
        subject = None if program is None else recorded_subject(case.origin, program)
        evidence = golden._evidence if program is None else None
    else:
        case, subject, emulated = _case_from(actual, golden, program, inputs, chosen)
        evidence = Evidence(case, subject, emulated)
    return compare_case(
        case,
        _by_position(actual, case),
        chosen,
        subject,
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
    subject: Subject | None = None,
    against: str | None = None,
    seconds: Mapping[int | str, Any] | None = None,
    *,
    explain: bool | None = None,
    rules: Rules | None = None,
    evidence: Evidence | None = None,
) -> Comparison:
    """`actuals` has arrays or paths: outputs by number, intermediate values by name."""
    if not actuals:
        raise error("usage", "there is no output to compare")
    if subject and "kernel" not in case.origin:
        case = making.as_arguments(subject, case)
    rules = rules or Rules()
    check_rules(rules, standard)
    outputs = {
        key: case.outputs[key] if isinstance(key, int) else Output(f"%{key}", case.values[key])
        for key in actuals
    }

    def loaded(key: int | str, given: Any) -> Array:
        return _loaded(given, _device_type(case, key, outputs[key]), outputs[key].array.shape)

    arrays = {key: loaded(key, given) for key, given in actuals.items()}
    evidence = evidence or Evidence(case, subject)
    answers = {} if standard else evidence.answers(arrays, rules)
    found = []
    for key, actual in arrays.items():
        number = key if isinstance(key, int) else None
        if standard is None:
            found.append(judged_by_default(number, outputs[key], actual, answers[key]))
        else:
            second = loaded(key, seconds[key]) if seconds and key in seconds else None
            found.append(judged(number, outputs[key], actual, standard, against, second))
    open_subject = (lambda: subject) if subject else functools.partial(recorded_subject, case.origin)
    return Comparison(found, case, open_subject, explain)


def key_of(name: str, case: Case) -> int | str:
    """An output by its name or number, or a stored value. Where both have the name, `%` picks the value."""
    names, bare = [each.name for each in case.outputs], name.removeprefix("%")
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
    return (
        numbers.dtype_named(declared[key])
        if declared and isinstance(key, int)
        else numbers.dtype_of(output.array)
    )


def _array(given: Any) -> Array:
    array = np.asarray(as_numpy(given, "the output", None))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _loaded(given: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    if isinstance(given, str | os.PathLike):
        return files.read_exactly(Path(given), dtype, shape)
    return files.conforming(_array(given), dtype, shape)


def _several(given: Any) -> list[Any]:
    """A list of numbers is one array."""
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
    if len(several := _several(given)) != len(case.outputs):
        names = ", ".join(each.name for each in case.outputs)
        message = f"expected {len(case.outputs)} outputs ({names}), but found {len(several)}"
        raise error("usage", message, help="to compare only some, give them by name")
    return dict(enumerate(several))


def _case_from(
    actual: Any, golden: Any, program: Any, inputs: Sequence[Any] | None, standard: Standard | None
) -> tuple[Case, Subject | None, list[Array] | None]:
    """Return the case, its program, and that program's own results."""
    if (program is None) != (inputs is None) or (golden is None and program is None):
        raise error("usage", "compare needs a golden; program= and inputs= go together, and can stand for it")
    if program is None:
        names = (
            list(golden)
            if isinstance(golden, Mapping)
            else [f"output {n}" for n in range(len(_several(golden)))]
        )
        case = Case(
            (), tuple(Output(str(name), _array(x)) for name, x in zip(names, _several(golden), strict=True))
        )
        dtypes = [numbers.dtype_of(output.array) for output in case.outputs]
        for key, given in _by_position(
            actual, case
        ).items():  # a golden may be wider than the device's floats
            assert isinstance(key, int)
            own = dtypes[key] if isinstance(given, str | os.PathLike) else numbers.dtype_of(_array(given))
            dtypes[key] = (
                own if own.is_float and dtypes[key].is_float and own.bits < dtypes[key].bits else dtypes[key]
            )
        origin = {"device_dtypes": [dtype.numpy.name for dtype in dtypes]}
        return dataclasses.replace(case, origin=origin), None, None
    subject = recorded_subject({}, program)
    assert subject is not None
    arrays = subject.bound(inputs if isinstance(inputs, list | tuple) else [inputs])
    is_dual = standard is not None and standard.rule == "dual"
    wants_float64 = (standard is None or standard.wants_float64) if golden is None else is_dual
    references = None if wants_float64 else [None] * len(subject.outputs(arrays))
    case = making.with_writers(subject, making.case_of(subject, arrays, references=references))
    outputs = list(case.outputs)
    for key, given in _by_position(golden, case).items():
        assert isinstance(key, int)
        output, theirs = outputs[key], _array(given)
        dtype, own = numbers.dtype_of(theirs), numbers.dtype_of(output.array)
        is_wider = dtype.is_float and own.is_float and dtype.bits > own.bits
        theirs = files.conforming(theirs, dtype if is_wider else own, output.array.shape)
        is_reference = is_wider and is_dual
        outputs[key] = (
            dataclasses.replace(output, reference=theirs)
            if is_reference
            else dataclasses.replace(output, array=theirs)
        )
    return dataclasses.replace(case, outputs=tuple(outputs)), subject, [each.array for each in case.outputs]
