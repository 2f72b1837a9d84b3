"""Tries causes, and keeps those that reproduce the device's values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers, patterns
from npujax.golden.case import Input, Output
from npujax.golden.numbers import Array
from npujax.golden.trials import Outputs, Trial

_FAR = 8  # ULP: beyond this, a difference is no mere rounding
_RIGHT = 0.9  # of the changes that a cause predicts, the device must show this share
_CONVINCING_BITS = 10
_MOST_POSITIONS = 1 << 20  # on which a guess is first tried


@dataclass(frozen=True)
class Cause:
    code: str
    text: str
    explained: int
    of: int  # the elements that differ from the golden, leaving out those that were never written

    @property
    def share(self) -> float:
        return self.explained / self.of


def _unequal(a: Array, b: Array) -> Array:
    """As `differ`, but blind to the sign of zero."""
    with np.errstate(invalid="ignore"):
        return numbers.differ(a, b) & (a != b)


def is_far(values: Array, base: Array) -> Array:
    return numbers.ulps_apart(values, base) > (_FAR if numbers.dtype_of(values).is_float else 0)


def _is_near(values: Array, base: Array, actual: Array) -> Array:
    """The ops after the cause may round otherwise on the device."""
    if not numbers.dtype_of(values).is_float:
        return values == actual
    close = numbers.distance(values, actual) < numbers.distance(values, base) / 256
    return is_far(values, base) & (close | (numbers.ulps_apart(actual, values) <= 1))


@dataclass
class Inquiry:
    """The search for the causes of one output's differences."""

    actual: Array
    base: Array  # what the kernel gives with no cause applied
    differing: Array  # a flat mask
    blank: Array  # a flat mask of the elements that the device never wrote
    causes: list[Cause] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.open = self.differing.copy()  # not yet explained
        self.magnifiable = self.differing.copy()
        self.count = int(np.count_nonzero(self.differing))

    def accept(
        self, code: str, text: str, explained: Array, *, of: Array | None = None, is_certain: bool = False
    ) -> bool:
        """`explained` is a mask. A few elements will do only if they are most of those that are left."""
        left = self.open if of is None else of
        if not (gained := numbers.count_both(explained, left)):
            return False
        sample = numbers.first_shared(explained, left, _CONVINCING_BITS * 4)
        apart = numbers.ulps_apart(self.actual.flat[sample], self.base.flat[sample])
        evidence = float(np.log2(1 + np.clip(2 * apart, 1, 2.0**12)).sum())
        evidence = np.inf if is_certain else evidence
        remaining = int(np.count_nonzero(left))
        if evidence < _CONVINCING_BITS:
            if gained < self.count:
                return False
            text += "; so few elements could also agree by chance"
        elif 2 * gained < remaining and evidence < 4 * _CONVINCING_BITS:
            return False
        self.causes.append(Cause(code, text, numbers.count_both(explained, self.differing), self.count))
        self.open[explained] = False
        return True

    def try_whole(
        self,
        code: str,
        text: str,
        values: Array,
        *,
        near: bool = False,
        change: Callable[[Array], Array] | None = None,
    ) -> None:
        """`change` is applied to `values` a piece at a time, which saves an array of full size."""
        if values.shape != self.actual.shape or (not change and values.dtype != self.actual.dtype):
            return
        predictions = 0

        def is_right(x: Array, base: Array, actual: Array, blank: Array) -> Array:
            nonlocal predictions
            x = change(x) if change else x
            predicted = (is_far if near else _unequal)(x, base) & ~blank
            predictions += int(np.count_nonzero(predicted))
            return np.asarray(predicted & (_is_near(x, base, actual) if near else ~_unequal(x, actual)))

        right = numbers.piecewise(is_right, values, self.base, self.actual, self.blank)
        is_shown = np.count_nonzero(right) >= _RIGHT * predictions
        if (
            is_shown
            and self.accept(code, text, right)
            and (near or code in ("rounding", "flush", "saturate"))
        ):
            self.magnifiable[right] = False

    def try_zeros(self) -> None:
        zeros = numbers.piecewise(lambda a, g: (a == 0) & (g == 0), self.actual, self.base)
        self.accept("zero-sign", "zeros have the other sign", zeros, is_certain=True)

    def try_any(self, code: str, text: str, runs: Iterable[Array]) -> None:
        """Half of the large differences must each come out of some run."""
        large = self.large()
        explained = np.zeros_like(large)
        for values in runs:
            explained |= numbers.piecewise(_is_near, values, self.base, self.actual) & large
        is_most = 2 * np.count_nonzero(explained) >= np.count_nonzero(large)
        if is_most and self.accept(code, text, explained, of=large):
            self.magnifiable[:] = False

    def large(self) -> Array:
        return numbers.piecewise(is_far, self.actual, self.base) & self.magnifiable

    def try_guesses(self, wrong: Array, output: Output, inputs: Sequence[Input]) -> None:
        """These causes predict no place, so they must give nearly all of the `wrong` elements."""
        sample, held = numbers.first_shared(wrong, self.open, _MOST_POSITIONS), self.actual.reshape(-1)
        for guess in (
            patterns.misplaced(self.actual, self.base, sample, output, inputs) if sample.size > 2 else ()
        ):
            if np.mean(_unequal(guess.values_at(sample), held[sample])) <= 1 - _RIGHT:
                explained = np.zeros(held.size, bool)
                for start, (part, values) in numbers.chunks(self.open, held):
                    if part.any():
                        guessed = guess.values_at(np.arange(start, start + part.size))
                        explained[start : start + part.size] = part & ~_unequal(guessed, values)
                if self.accept(guess.code, guess.text, explained):
                    self.magnifiable[explained] = False
                    return


def run_causes(trials: Iterable[Trial], inquiries: dict[int, Inquiry]) -> None:
    """Stop as soon as nothing is left to explain."""
    for trial in trials if any(each.open.any() for each in inquiries.values()) else ():
        waiting = {number: each for number, each in inquiries.items() if each.open.any()}
        for outputs in _runs(trial):
            for number, inquiry in waiting.items():
                inquiry.tried.append(trial.code)
                inquiry.try_whole(trial.code, trial.text, outputs[number], near=trial.match == "near")
        if not any(each.open.any() for each in inquiries.values()):
            return


def run_magnifiers(trials: Iterable[Trial], inquiries: dict[int, Inquiry]) -> None:
    waiting = {number: each for number, each in inquiries.items() if each.large().any()}
    for trial in trials if waiting else ():
        runs = _runs(trial)
        for number, inquiry in waiting.items():
            inquiry.tried.append(trial.code)
            inquiry.try_any(trial.code, trial.text, (outputs[number] for outputs in runs))
        if not (waiting := {number: each for number, each in waiting.items() if each.large().any()}):
            return


def _runs(trial: Trial) -> list[Outputs]:
    try:
        return list(trial.runs())
    except Error:  # the kernel cannot run so, and then the device did not either
        return []
