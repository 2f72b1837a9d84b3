"""Tries hypotheses and patterns, and keeps as *causes* those that reproduce the device's values.

A hypothesis needs a run of the program, and a pattern only the arrays. Many are tried, so some will match a
few elements by chance, and a false cause sends the user the wrong way. A cause is therefore kept only if the
device shows nearly all the changes that it predicts, and if `Inquiry.accept` finds enough evidence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.explain.hypotheses import Hypothesis, Match, Outputs
from npujax.golden.explain.patterns import Pattern
from npujax.golden.numbers import Array

_FAR = 8  # a difference of more ULP than this is no mere rounding
_LEAST_CONFIRMED = 0.9  # the device must show this share of the changes that a cause predicts
# The share of a predicted change by which the device may miss it, in a `near` and in a `rough` match.
_CLOSE = 1 / 256
_ROUGH = 1 / 16
_GROSS = 1 / 16  # a matter of precision seldom moves elements by this share of the output's usual size
_CONVINCING_BITS = 10  # chance gives this many bits of agreement once in a thousand times
_FEW = 10  # a cause that reproduces fewer elements is tentative
_SAMPLE = 1 << 16  # positions on which a pattern or a run is first tried
_QUICK_SAMPLE = 512  # about this many of a run's changes at those positions are checked first
# These change last bits only, so a later op may still have magnified what they explain.
_LAST_BITS = ("contract", "order", "reciprocal", "compiled", "source", "precision", "golden", "zero-sign")
# The bounds allow for these, so none of them explains an element that lies outside its bound. Another order
# may: a long running sum in 16 bits loses more than they allow.
_WITHIN_BOUNDS = ("contract", "reciprocal", "magnified")


@dataclass(frozen=True)
class Cause:
    code: str
    text: str
    explained: int  # how many of the differing elements it reproduces
    of: int  # how many elements differ from the golden, not counting those that were never written
    wrong: int  # how many of the elements that it reproduces are wrong
    tentative: bool  # it rests on so few elements, or bits, that they could agree by chance

    @property
    def share(self) -> float:
        return self.explained / self.of


def _unequal(a: Array, b: Array) -> Array:
    """Return where the arrays differ, but for the sign of zero."""
    with np.errstate(invalid="ignore"):
        return numbers.differ(a, b) & (a != b)


def is_far(values: Array, base: Array) -> Array:
    """Return where `values` differ from `base` by more than a rounding."""
    far = numbers.differ(values, base)
    if numbers.dtype_of(values).is_float and far.any():
        at = np.flatnonzero(far)
        far[at] = numbers.ulps_apart(values[at], base[at]) > _FAR
    return far


def _is_near(values: Array, base: Array, actual: Array, slack: float = _CLOSE) -> Array:
    """Return where the device gives `values`, allowing for other roundings in the ops after the cause."""
    if not numbers.dtype_of(values).is_float:
        return values == actual
    close = numbers.distance(values, actual) < slack * numbers.distance(values, base)
    return (close & np.isfinite(numbers.wide(values))) | (numbers.ulps_apart(actual, values) <= 1)


def _root_mean_square(x: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(x, dtype=np.float64).sum() / x.size))


def _outcome(match: Match, values: Array, base: Array, actual: Array) -> tuple[Array, Array]:
    """Return where a run predicts a change, and where the device shows it."""
    if match in ("bits", "places"):
        predicted = _unequal(values, base)
        shown = _unequal(actual, base) if match == "places" else ~_unequal(values, actual)
        return predicted, predicted & shown
    predicted = is_far(values, base)
    if match == "partly":
        predicted &= 2 * numbers.distance(actual, base) > numbers.distance(values, base)
    if not predicted.any():
        return predicted, predicted
    return predicted, predicted & _is_near(values, base, actual, _CLOSE if match == "near" else _ROUGH)


@dataclass
class Inquiry:
    """The search for the causes of one output's differences."""

    actual: Array
    base: Array  # what the kernel gives with no cause applied
    differing: Array  # a flat mask of the written elements that differ from the golden
    wrong: Array  # a flat mask of the elements that most need a cause, mostly those that fail
    blank: Array  # a flat mask of the elements that the device never wrote
    only_wrong: bool = False  # whether the other differences may go without a cause
    is_bounded: bool = False  # whether all that needs a cause lies outside its bound
    causes: list[Cause] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.open = self.differing.copy()  # a flat mask of the differences that no cause explains yet
        # A flat mask of the differences that a magnifier may still explain.
        self.magnifiable = (self.wrong if self.only_wrong else self.differing).copy()
        self.count = int(np.count_nonzero(self.differing))

    @cached_property
    def _sample(self) -> Array:
        size = self.actual.size
        return np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(size, size=_SAMPLE)

    @property
    def is_open(self) -> bool:
        """Whether anything still needs a cause."""
        return numbers.count_both(self.open, self.wrong) > 0 if self.only_wrong else bool(self.open.any())

    @property
    def is_far_off(self) -> bool:
        """Whether the errors that need a cause are too large for a matter of precision to be likely."""
        at = numbers.first_shared(self.wrong, self.open, _SAMPLE)
        if not at.size or not numbers.dtype_of(self.actual).is_float or self.actual.itemsize < 2:
            return False
        errors = numbers.distance(self.actual.flat[at], self.base.flat[at])
        usual = numbers.wide(self.base.flat[self._sample])
        return _root_mean_square(errors) > _GROSS * _root_mean_square(usual[np.isfinite(usual)])

    def could_be(self, code: str) -> bool:
        """Whether a cause of this kind is worth its runs."""
        return not (self.is_bounded and code in _WITHIN_BOUNDS)

    def accept(
        self, code: str, text: str, explained: Array, *, of: Array | None = None, is_certain: bool = False
    ) -> bool:
        """Keep a cause that reproduces the mask `explained`, if it is convincing. Return whether it was kept.

        `of` is the mask of what it has to explain, by default all that is still open.
        """
        left = self.open if of is None else of
        gained = numbers.count_both(explained, left)
        wrong = numbers.count_both(explained, self.wrong)
        if not gained or (self.only_wrong and not wrong):
            return False
        bits = np.inf if is_certain else self._bits_of_agreement(explained, left)
        is_weak = bits < _CONVINCING_BITS
        covers_all_wrong = wrong > 0 and wrong >= np.count_nonzero(self.wrong)
        if not covers_all_wrong:
            # Weak evidence is then enough only for a cause that explains every difference. A cause that
            # explains less than half of what is left needs very strong evidence.
            if is_weak and gained < self.count:
                return False
            is_minor = 2 * gained < np.count_nonzero(left)
            if not is_weak and is_minor and bits < 4 * _CONVINCING_BITS:
                return False
        count = numbers.count_both(explained, self.differing)
        is_tentative = not is_certain and (is_weak or count < _FEW)
        self.causes.append(Cause(code, text, count, self.count, wrong, is_tentative))
        self.open[explained] = False
        if not set(code.split("+")) <= set(_LAST_BITS):
            self.magnifiable[explained] = False
        return True

    def _bits_of_agreement(self, explained: Array, left: Array) -> float:
        """Estimate, in bits, how unlikely it is that a cause reproduces these elements by chance.

        Only the first few elements in both masks are counted. One that is far from `base` counts for more.
        """
        sample = numbers.first_shared(explained, left, _CONVINCING_BITS * 4)
        apart = numbers.ulps_apart(self.actual.flat[sample], self.base.flat[sample])
        return float(np.log2(1 + np.clip(2 * apart, 1, 2.0**12)).sum())

    def try_values(
        self,
        code: str,
        text: str,
        values: Array,
        match: Match = "bits",
        change: Callable[[Array], Array] | None = None,
    ) -> bool:
        """Keep a cause if the whole output that it predicts fits the device's. Return whether it was kept.

        `change` is applied to `values` a chunk at a time, which saves a large array.
        """
        if values.shape != self.actual.shape or (not change and values.dtype != self.actual.dtype):
            return False
        if match == "rough" and self.try_values(code, text, values, "bits", change):
            return True
        if not self._is_promising(values, match, change):
            return False
        predictions = 0
        hits = 0

        def is_explained(x: Array, base: Array, actual: Array, blank: Array) -> Array:
            nonlocal predictions, hits
            x = change(x) if change else x
            predicted, right = _outcome(match, x, base, actual)
            predictions += int(np.count_nonzero(predicted & ~blank))
            hits += int(np.count_nonzero(right & ~blank))
            if match in ("rough", "partly"):  # the smaller changes are too slight to count as evidence
                right = right | (_unequal(x, base) & ~is_far(actual, x))
            return np.asarray(right & ~blank)

        explained = numbers.map_chunks(is_explained, values, self.base, self.actual, self.blank)
        fewest = _FEW if match == "partly" else 1  # that match picks its own evidence
        return hits >= max(fewest, _LEAST_CONFIRMED * predictions) and self.accept(code, text, explained)

    def _is_promising(self, values: Array, match: Match, change: Callable[[Array], Array] | None) -> bool:
        """Whether a sample of the elements that a run changes fits the device. Few runs pass this."""
        at = self._sample
        arrays = (values, self.base, self.actual, self.blank)
        x, base, actual, blank = (each.reshape(-1)[at] for each in arrays)
        x = change(x) if change else x
        changed = np.flatnonzero((numbers.bits(x) != numbers.bits(base)) & ~blank)
        if not changed.size:
            return values.size > _SAMPLE
        changed = changed[:: max(changed.size // _QUICK_SAMPLE, 1)]
        predicted, right = _outcome(match, x[changed], base[changed], actual[changed])
        return int(np.count_nonzero(predicted & ~right)) <= max(int(np.count_nonzero(right)), _FEW)

    def try_zeros(self) -> None:
        """Explain the differences that are only in the sign of a zero."""
        zeros = numbers.map_chunks(lambda a, g: (a == 0) & (g == 0), self.actual, self.base)
        self.accept("zero-sign", "zeros have the other sign", zeros, is_certain=True)

    def large(self) -> Array:
        """Return a flat mask of the large differences that a magnified last bit could still explain."""
        return numbers.map_chunks(is_far, self.actual, self.base) & self.magnifiable

    def reached_by(self, values: Array) -> Array:
        """Return where a run predicts a large change, and the device shows it."""
        return numbers.map_chunks(lambda *parts: _outcome("near", *parts)[1], values, self.base, self.actual)

    def try_patterns(self, patterns: Callable[[Array, Array, Array], Iterable[Pattern]]) -> None:
        """Keep the first pattern that gives the values of nearly all the wrong elements that are still open.

        Unlike a hypothesis, a pattern does not predict which elements change, so it is tested only on those
        that did. `patterns` takes the device's values, the golden's, and the flat positions of some wrong
        elements.
        """
        sample = numbers.first_shared(self.wrong, self.open, _SAMPLE)
        if not sample.size:
            return
        for pattern in patterns(self.actual, self.base, sample):
            if np.mean(self._fits(pattern, sample)) < _LEAST_CONFIRMED:
                continue
            explained = np.zeros(self.open.size, bool)
            for start, (part,) in numbers.chunks(self.open):
                positions = start + np.flatnonzero(part)
                explained[positions] = self._fits(pattern, positions)
            if self.accept(pattern.code, pattern.text, explained):
                return

    def _fits(self, pattern: Pattern, positions: Array) -> Array:
        actual = self.actual.reshape(-1)[positions]
        predicted = pattern.values_at(positions)
        fits = ~_unequal(predicted, actual)
        if pattern.is_rough:
            base = self.base.reshape(-1)[positions]
            fits |= is_far(predicted, base) & _is_near(predicted, base, actual, _ROUGH)
        return fits


def run_causes(hypotheses: Iterable[Hypothesis], inquiries: dict[int, Inquiry]) -> list[Hypothesis]:
    """Return the hypotheses that fit some output. Stop as soon as nothing is left to explain."""
    fitting = []
    for hypothesis in _while_open(hypotheses, lambda: any(each.is_open for each in inquiries.values())):
        waiting = {
            n: each for n, each in inquiries.items() if each.is_open and each.could_be(hypothesis.code)
        }
        if not waiting:
            continue
        for outputs in _runs(hypothesis):
            for number, inquiry in waiting.items():
                inquiry.tried.append(hypothesis.code)
                if inquiry.try_values(hypothesis.code, hypothesis.text, outputs[number], hypothesis.match):
                    fitting.append(hypothesis)
    return list(dict.fromkeys(fitting))


def run_magnifiers(hypotheses: Iterable[Hypothesis], inquiries: dict[int, Inquiry]) -> list[Hypothesis]:
    """Return the magnifiers that fit: their runs together must give half of an output's large differences."""
    fitting = []
    large = {number: each.large() for number, each in inquiries.items() if each.could_be("magnified")}
    for hypothesis in _while_open(hypotheses, lambda: any(mask.any() for mask in large.values())):
        reached = {number: np.zeros_like(mask) for number, mask in large.items() if mask.any()}
        for outputs in _runs(hypothesis):
            for number, mask in reached.items():
                mask |= inquiries[number].reached_by(outputs[number]) & large[number]
        for number, mask in reached.items():
            inquiry = inquiries[number]
            inquiry.tried.append(hypothesis.code)
            is_most = 2 * np.count_nonzero(mask) >= np.count_nonzero(large[number])
            if is_most and inquiry.accept(hypothesis.code, hypothesis.text, mask, of=large[number]):
                large[number][:] = False
                fitting.append(hypothesis)
    return list(dict.fromkeys(fitting))


def _while_open(hypotheses: Iterable[Hypothesis], is_open: Callable[[], bool]) -> Iterator[Hypothesis]:
    """Yield hypotheses while one is needed. That is asked first, since making the next can be costly."""
    remaining = iter(hypotheses)
    while is_open():
        hypothesis = next(remaining, None)
        if hypothesis is None:
            return
        yield hypothesis


def _runs(hypothesis: Hypothesis) -> Iterator[Outputs]:
    """Yield the outputs of each run, until one faults."""
    try:
        for run in hypothesis.runs:
            yield run()
    except Error:  # the kernel faults under this hypothesis, so it is not what the device did
        return
