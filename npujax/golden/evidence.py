"""Gathers what the default verdict needs to know of a case, from its files or by running its program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from functools import cached_property

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Case, Label
from npujax.golden.deciding import Answer, Question, decide
from npujax.golden.inspector import Inspector
from npujax.golden.kinds import inspector_of
from npujax.golden.numbers import Array
from npujax.golden.recorded import stored_graph
from npujax.golden.rounding import by_rounding
from npujax.golden.rules import Rules
from npujax.runtime.runnable import Runnable


class Evidence:
    """Judges outputs by the default verdict, and runs the program lazily for the labels and bounds it needs.

    `given` is the program that the user named, if any; else a graph stored in the manifest is used.
    `emulated` has the results of `given`, if the caller knows them already.
    """

    def __init__(self, case: Case, given: Runnable | None, emulated: Sequence[Array] | None = None) -> None:
        self._case = case
        self._given = given
        self._known_results = emulated
        self._notes: tuple[str, ...] = ()

    def answers(self, actuals: Mapping[int | str, Array], rules: Rules) -> dict[int | str, Answer]:
        """Judge outputs, which `actuals` has by number, and intermediate values, which it has by name."""
        questions = [self._question(number, actuals.get(number)) for number in range(len(self._case.outputs))]
        decided = decide(questions, rules, lambda: self._inspector)
        found: dict[int | str, Answer] = {n: answer for n, answer in enumerate(decided) if answer}
        names = [key for key in actuals if isinstance(key, str)]
        bounds = functools.cache(lambda: self._inspector.value_bounds(names) if self._inspector else {})

        def bound(name: str) -> Bound | None:
            return bounds().get(name)

        for name in names:
            expected = Expected(self._case.values[name], bound=functools.partial(bound, name))
            found[name] = Answer(by_rounding(actuals[name], expected), expected.golden)
        return {key: dataclasses.replace(each, notes=each.notes + self._notes) for key, each in found.items()}

    def _question(self, number: int, actual: Array | None) -> Question:
        output = self._case.outputs[number]
        bound = functools.partial(self._bound, number)
        if self._emulated is None or self._labels is None:
            expected = Expected(output.array, output.label, bound, output.reference)
            return Question(output.name, actual, expected)
        own = self._emulated[number]
        expected = Expected(own, self._labels[number], bound, output.reference)
        return Question(output.name, actual, expected, None if _are_same(own, output.array) else output.array)

    @cached_property
    def _inspector(self) -> Inspector | None:
        """The program with its arguments, if both are at hand. Another tool's files may lack arguments."""
        try:
            runnable = self._given or stored_graph(self._case.origin, scheduled=False)
            if runnable is None:
                return None
            return inspector_of(runnable, runnable.arrays(*(each.array for each in self._case.inputs)))
        except Error as refusal:
            self._note_unused(refusal.diagnostics[0].message)
            return None

    def _note_unused(self, reason: str) -> None:
        self._notes += (f"the verdict is not based on the program, which does not fit the golden: {reason}",)

    @cached_property
    def _labels(self) -> Sequence[Label] | None:
        return self._inspector.labels() if self._inspector else None

    @cached_property
    def _emulated(self) -> Sequence[Array] | None:
        """The results of a program that the user named, which need not be the one that made the golden."""
        if self._known_results is not None:
            return self._known_results
        if self._given is None or all(output.bound for output in self._case.outputs) or not self._inspector:
            return None
        try:
            results = self._inspector.run()
        except Error as refusal:
            self._note_unused(refusal.diagnostics[0].message)
            return None
        if [x.shape for x in results] != [output.array.shape for output in self._case.outputs]:
            self._note_unused("its outputs have other shapes")
            return None
        return results

    @cached_property
    def _bounds(self) -> Sequence[Bound] | None:
        if self._inspector is None or (self._given and self._emulated is None):
            return None
        return self._inspector.bounds()

    def _bound(self, number: int) -> Bound | None:
        stored = self._case.outputs[number].bound
        if stored:
            return stored
        return self._bounds[number] if self._bounds else None


def _are_same(first: Array, second: Array) -> bool:
    if first is second:
        return True
    return first.dtype == second.dtype and not numbers.map_chunks(numbers.differ, first, second).any()
