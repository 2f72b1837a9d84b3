"""Gives the default verdict on all the outputs of a case. One order of the atomics must explain them all."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import on_demand
from npujax.golden.inspector import NO_KERNEL, Inspector
from npujax.golden.numbers import Array
from npujax.golden.rounding import against_another, by_rounding, verdict_of
from npujax.golden.rules import Rules
from npujax.golden.verdicts import Verdict

if TYPE_CHECKING:
    from npujax.golden.atomics import NoOrder

_STATE_THE_RULE = "state the rule with --unordered, or a function of your own with --rule"

# Gives the program and its arguments, or None if they are not at hand.
OpenInspector = Callable[[], Inspector | None]


@dataclass(frozen=True, eq=False)
class Question:
    """One output to be judged, with what is expected of it."""

    name: str
    actual: Array | None  # None if it is not to be judged
    expected: Expected
    # The user's golden, if it differs from the emulator's result. It then comes from another implementation,
    # and the output is compared with it.
    another: Array | None = None

    @property
    def is_reordered(self) -> bool:
        return self.expected.label is not None and self.expected.label.reordered


@dataclass(frozen=True, eq=False)
class Answer:
    """The verdict on one `Question`."""

    verdict: Verdict
    golden: Array  # what the output was compared with
    notes: tuple[str, ...] = ()


def decide(questions: Sequence[Question], rules: Rules, open_inspector: OpenInspector) -> list[Answer | None]:
    """Return an answer for each output that is to be judged, by the user's rule for it or by rounding."""
    stated = rules.for_outputs([each.name for each in questions], [each.is_reordered for each in questions])
    answers: list[Answer | None] = []
    for question, rule in zip(questions, stated, strict=True):
        if question.actual is None:
            answers.append(None)
        elif rule is None:
            answers.append(_by_default(question))
        else:
            expected = question.expected if question.another is None else Expected(question.another)
            answers.append(Answer(rule(question.actual, expected), expected.golden))
    reordered = {
        number: answer
        for number, answer in enumerate(answers)
        if answer and questions[number].is_reordered and not stated[number]
    }
    if any(not answer.verdict.passed for answer in reordered.values()):
        for number, answer in _in_another_order(questions, reordered, open_inspector).items():
            answers[number] = answer
    return answers


def _by_default(question: Question) -> Answer:
    assert question.actual is not None
    if question.another is None:
        return Answer(by_rounding(question.actual, question.expected), question.expected.golden)
    return Answer(against_another(question.actual, question.another, question.expected), question.another)


def _in_another_order(
    questions: Sequence[Question], answers: dict[int, Answer], open_inspector: OpenInspector
) -> dict[int, Answer]:
    """Judge the order-dependent outputs again, under an order of the atomics that fits the device.

    `answers` has their verdicts under the emulator's order, by output number. At least one of them failed.
    """
    inspector = open_inspector()
    if inspector is None:
        return _undecided(questions, answers, NO_KERNEL)
    found = _judge_in_found_order(questions, answers, inspector)
    is_legal = all(answer.verdict.passed for answer in found.values())
    if not is_legal or all(questions[number].another is None for number in answers):
        return found
    # The other implementation has an order of its own too, and its results must be legal in that.
    theirs = [_as_output(question) for question in questions]
    return _judge_in_found_order(theirs, answers, inspector)


def _as_output(question: Question) -> Question:
    """Return the question with the other implementation's result in place of the device's."""
    if question.actual is None or question.another is None:
        return question
    another = numbers.narrowed(question.another, numbers.dtype_of(question.actual))
    return Question(question.name, another, question.expected)


def _judge_in_found_order(
    questions: Sequence[Question], answers: dict[int, Answer], inspector: Inspector
) -> dict[int, Answer]:
    """Search for an order that gives the questions' `actual` arrays, and return new `answers` under it."""
    from npujax.golden.atomics import NoOrder, Undecided

    try:
        order = inspector.find_order([question.actual for question in questions])
    except Error as refusal:
        return _undecided(questions, answers, refusal.diagnostics[0].message)
    if isinstance(order, Undecided):
        return _undecided(questions, answers, order.reason)
    if isinstance(order, NoOrder):
        return _illegal(questions, answers, order)
    bound = on_demand(lambda: inspector.bounds_in(order))
    again = {}
    for number in answers:
        question = questions[number]
        assert question.actual is not None
        expected = Expected(order.outputs[number], question.expected.label, functools.partial(bound, number))
        note = "the atomics landed in another legal order, and the output was judged in that order"
        again[number] = Answer(by_rounding(question.actual, expected), expected.golden, (note,))
    return again


def _illegal(questions: Sequence[Question], answers: dict[int, Answer], proof: NoOrder) -> dict[int, Answer]:
    """Return failing answers that blame the elements in the proof, not all that differ from the golden."""
    note = f"no order of the atomics gives this: {proof.reason}"
    failed = {
        number: answer if answer.verdict.passed else dataclasses.replace(answer, notes=(note,))
        for number, answer in answers.items()
    }
    actual = questions[proof.output].actual
    if proof.output in answers and actual is not None and proof.elements.size:
        golden = answers[proof.output].golden
        outside = np.zeros(actual.size, bool)
        outside[proof.elements] = True
        failed[proof.output] = Answer(verdict_of(actual, golden, outside), golden, (note,))
    return failed


def _undecided(questions: Sequence[Question], answers: dict[int, Answer], reason: str) -> dict[int, Answer]:
    """Return the answers with each failure turned into UNDECIDED, since another order may explain it."""
    undecided = dict(answers)
    for number, answer in answers.items():
        actual = questions[number].actual
        if actual is not None and not answer.verdict.passed:
            why = f"{reason}; or {_STATE_THE_RULE}"
            verdict = verdict_of(actual, answer.golden, answer.verdict.outside, undecided=why)
            undecided[number] = Answer(verdict, answer.golden)
    return undecided
