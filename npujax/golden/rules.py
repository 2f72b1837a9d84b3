"""Rules that users state for outputs whose order is the device's own, such as slots that atomics give."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.diagnostics import did_you_mean, error
from npujax.golden import numbers
from npujax.golden.allowances import Expected
from npujax.golden.bounds.bound import Bound
from npujax.golden.numbers import Array
from npujax.golden.rounding import by_rounding, verdict_of
from npujax.golden.standards import Standard
from npujax.golden.verdicts import Check, Verdict
from npujax.runtime.host import as_numpy

# Given the device's output and the golden, it says whether the output is right, or which elements are.
UserFunction = Callable[[Array, Array], Any]
Rule = Callable[[Array, Expected], Verdict]


@dataclass(frozen=True)
class Rules:
    by_name: Mapping[str, Rule] = field(default_factory=dict)
    # The rule for the outputs that depend on the order of atomics, or for all outputs if none does.
    general: Rule | None = None

    def __bool__(self) -> bool:
        return bool(self.by_name or self.general)

    def for_outputs(self, names: Sequence[str], are_reordered: Sequence[bool]) -> list[Rule | None]:
        """Return the rule for each output, or None for one that gets the default verdict."""
        for name in self.by_name:
            if name not in names:
                hint = did_you_mean(name, names) or f"the outputs are {', '.join(names)}"
                raise error("usage", f"there is no output {name!r} to apply the rule to", help=hint)
        takes_general = are_reordered if any(are_reordered) else [True] * len(names)
        return [
            self.by_name.get(name, self.general if takes else None)
            for name, takes in zip(names, takes_general, strict=True)
        ]


def rules_of(
    unordered: bool | str | Collection[str] = False,
    rule: UserFunction | Mapping[str, UserFunction] | None = None,
) -> Rules:
    """Return the rules that the keywords of `compare` state. Each either names outputs, or is general."""
    by_name: dict[str, Rule] = {}
    general: Rule | None = None
    if isinstance(unordered, bool | np.bool_):
        general = in_any_order if unordered else None
    elif isinstance(unordered, Collection):
        names = [unordered] if isinstance(unordered, str) else unordered
        by_name = dict.fromkeys(names, in_any_order)
    else:
        raise error("usage", f"unordered must be True, False or names of outputs, not {unordered!r}")
    if isinstance(rule, Mapping):
        by_name |= {name: _by_function(function) for name, function in rule.items()}
    elif rule is not None and general is not None:
        message = "unordered and a rule would both judge the same outputs"
        raise error("usage", message, help="name the outputs")
    elif rule is not None:
        general = _by_function(rule)
    return Rules(by_name, general)


def check_rules(rules: Rules, standard: Standard | None) -> None:
    if rules and standard:
        message = f"the standard {standard.name} stays as it is published, and takes no rule of your own"
        raise error("usage", message, help="leave out either the standard, or unordered and rule")


def in_any_order(actual: Array, expected: Expected) -> Verdict:
    """Judge the elements wherever they stand: the k-th smallest must be a legal k-th smallest."""

    def in_order(x: Array) -> Array:
        return x.reshape(-1)[_ascending(x)]

    def bound() -> Bound | None:
        own = expected.bound()
        return own and Bound(in_order(own.low), in_order(own.high))

    order = _ascending(actual)
    golden = in_order(expected.golden)
    values = actual.reshape(-1)[order]
    verdict = by_rounding(values, Expected(golden, expected.label, bound))
    outside = np.zeros(actual.size, bool)
    if not verdict.passed:
        # One wrong element shifts all the later ones, so blame those that the golden has no match for.
        unmatched = _are_unmatched(values, numbers.narrowed(golden, numbers.dtype_of(values)))
        blamed = verdict.outside & unmatched
        outside[order] = blamed if blamed.any() else verdict.outside
    count = int(np.count_nonzero(outside))
    checks = (Check("elements with no match in any order", count, 0),)
    found = verdict_of(actual, expected.golden, outside, undecided=verdict.undecided)
    return dataclasses.replace(found, standard="unordered", checks=checks)


def _ascending(x: Array) -> Array:
    flat = x.reshape(-1)
    return np.argsort(numbers.wide(flat) if numbers.dtype_of(x).is_float else flat, kind="stable")


def _are_unmatched(values: Array, golden: Array) -> Array:
    """Return which of the sorted `values` are left over after pairing them with the sorted `golden`."""
    if numbers.dtype_of(values).is_float:
        values = numbers.wide(values)
        golden = numbers.wide(golden)
    earlier_equals = np.arange(values.size) - np.searchsorted(values, values)
    return earlier_equals >= np.searchsorted(golden, values, "right") - np.searchsorted(golden, values)


def _by_function(function: UserFunction) -> Rule:
    """Return a rule that asks the user's function."""
    if not callable(function):
        raise error("usage", f"a rule must be a function of the output and its golden, not {function!r}")

    def rule(actual: Array, expected: Expected) -> Verdict:
        try:
            answer = function(np.array(actual), np.array(expected.golden))
        except AssertionError:
            answer = False
        except (Exception, SystemExit) as problem:
            raise error("usage", f"the rule raised {type(problem).__name__}: {problem}") from None
        are_right = np.asarray(as_numpy(answer, "the rule's answer", None))
        if are_right.dtype != bool or are_right.shape not in ((), actual.shape):
            message = f"the rule must return True, False or a boolean for each element, not {answer!r}"
            raise error("usage", message)
        if are_right.shape or are_right:
            outside = ~np.broadcast_to(are_right, actual.shape).reshape(-1)
            check = Check("elements that the rule refuses", int(np.count_nonzero(outside)), 0)
        else:
            golden = numbers.narrowed(expected.golden, numbers.dtype_of(actual))
            outside = numbers.map_chunks(numbers.differ, actual, golden)
            check = Check("refusals by the rule", 1, 0)
        found = verdict_of(actual, expected.golden, outside)
        return dataclasses.replace(found, standard="your rule", checks=(check,))

    return rule
