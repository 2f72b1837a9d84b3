"""Writes each case's golden, and cases as a table for a card."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from npujax.diagnostics import Error
from npujax.golden.formats import Format
from npujax.golden.making import case_of
from npujax.golden.numbers import Array
from npujax.golden.writer import write_case
from npujax.sweeps.cases import Case
from npujax.sweeps.judging import folder_name
from npujax.sweeps.subjects import Job, Subject
from npujax.sweeps.tables.rows import Attribute, Operand, Place, Row


def write_golden(
    subject: Subject,
    root: Path,
    format_name: str,
    case: Case,
    job: Job,
    results: Sequence[Array],
    float64: Callable[[], Sequence[Array]],
) -> None:
    form, recipes = (
        Format(format_name, folder_name(case.name)),
        [str(each) if each else None for each in case.recipes],
    )
    try:
        references: Sequence[Array | None] = float64()
    except Error:  # float64 mode refuses the kernel, as for a bitcast
        references = [None] * len(results)
    stored = case_of(
        subject.golden, job[1], results=results, references=references, seed=case.seed, recipes=recipes
    )
    write_case(root if form.is_ttk else root / form.case, stored, form, force=True)


def as_rows(subject: Subject, cases: Sequence[Case]) -> Iterator[Row]:
    """Those of the cases that fit the kernel."""
    nowhere = Place("", "")
    for case in cases:
        if case.skipped or case.refusal:
            continue
        try:
            parameters, outputs = subject.check(case.sizes).parameters, subject.output_types(case.sizes)
        except Error:
            continue
        inputs, scalars = [], {}
        for number, each in enumerate(parameters):
            if each.shape is None:
                scalars[each.name] = Attribute(np.asarray(case.argument(number, each)).item(), nowhere)
            elif each.use == "read":
                inputs.append(Operand(case.sizes[number], each.dtype, case.recipes[number]))
        yield Row(case.name, tuple(inputs), tuple(Operand(*each) for each in outputs), nowhere, scalars)
