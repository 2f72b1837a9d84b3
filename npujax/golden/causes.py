"""Tries causes, and keeps those that reproduce the device's values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
_MOST_POSITIONS = 1 << 22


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
    """As `differ`, flat, and blind to the sign of zero."""
    with np.errstate(invalid="ignore"):
        return (numbers.differ(a, b) & (a != b)).reshape(-1)


@dataclass
class Inquiry:
    """The search for the causes of one output's differences."""

    actual: Array
    base: Array  # what the kernel gives with no cause applied
    differing: Array  # a flat mask
    seen: Array  # a flat mask of the elements that the device wrote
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
        positions = np.flatnonzero(explained & left)
        if not positions.size:
            return False
        sample = positions[: _CONVINCING_BITS * 4]
        apart = numbers.ulps_apart(self.actual.flat[sample], self.base.flat[sample])
        evidence = float(np.log2(1 + np.clip(2 * apart, 1, 2.0**12)).sum())
        evidence = np.inf if is_certain else evidence
        remaining = int(np.count_nonzero(left))
        if evidence < _CONVINCING_BITS:
            if positions.size < self.count:
                return False
            text += "; so few elements could also agree by chance"
        elif 2 * positions.size < remaining and evidence < 4 * _CONVINCING_BITS:
            return False
        self.causes.append(Cause(code, text, int(np.count_nonzero(explained & self.differing)), self.count))
        self.open &= ~explained
        return True

    def try_whole(self, code: str, text: str, values: Array, *, near: bool = False) -> None:
        if (values.dtype, values.shape) != (self.actual.dtype, self.actual.shape):
            return
        predicted = (self._far(values) if near else _unequal(values, self.base)) & self.seen
        agrees = self._near(values) if near else ~_unequal(values, self.actual)
        right = np.count_nonzero(predicted & agrees)
        if right and right >= _RIGHT * np.count_nonzero(predicted):
            accepted = self.accept(code, text, agrees & _unequal(values, self.base))
            if accepted and (near or code in ("rounding", "flush", "saturate")):
                self.magnifiable &= ~agrees

    def try_any(self, code: str, text: str, runs: Iterable[Array]) -> None:
        """Half of the large differences must each come out of some run."""
        large = self.large()
        explained = np.zeros_like(large)
        for values in runs:
            explained |= self._far(values) & self._near(values) & large
        if 2 * np.count_nonzero(explained) >= np.count_nonzero(large) and self.accept(
            code, text, explained, of=large
        ):
            self.magnifiable[:] = False

    def large(self) -> Array:
        return self._far(self.actual) & self.magnifiable

    def _far(self, values: Array) -> Array:
        least = _FAR if numbers.dtype_of(values).is_float else 0
        return (numbers.ulps_apart(values, self.base) > least).reshape(-1)

    def _near(self, values: Array) -> Array:
        """The ops after the cause may round otherwise on the device."""
        if not numbers.dtype_of(values).is_float:
            return ~_unequal(values, self.actual)
        with np.errstate(invalid="ignore"):
            close = numbers.distance(values, self.actual) < numbers.distance(values, self.base) / 256
        return (close | (numbers.ulps_apart(self.actual, values) <= 1)).reshape(-1)

    def try_guesses(self, wrong: Array, output: Output, inputs: Sequence[Input]) -> None:
        """These causes predict no place, so they must give nearly all of the `wrong` elements."""
        positions = np.flatnonzero(wrong & self.open)
        if positions.size < 3:
            return
        sample = positions[:: -(-positions.size // _MOST_POSITIONS)]
        held = self.actual.reshape(-1)
        for guess in patterns.misplaced(self.actual, self.base, sample, output, inputs):
            if np.mean(~_unequal(guess.values_at(sample), held[sample])) >= _RIGHT:
                explained = np.zeros_like(wrong)
                differing = np.flatnonzero(self.open)
                explained[differing] = ~_unequal(guess.values_at(differing), held[differing])
                if self.accept(guess.code, guess.text, explained):
                    self.magnifiable &= ~explained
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
