"""Forges the outputs that faultless and faulty devices could give, with no help from the package."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

from tests.golden.arithmetics import Arithmetic, MisroundsOne, SkipsCasts, Truncates, legal_arithmetics

# An element is far off if it lies this many times its noise outside the range of the legal forms.
MARGIN = 2


@dataclass(frozen=True)
class Forgeries:
    """Each form is a list with an array for each output."""

    inputs: list
    legal: dict
    faulty: dict
    harmless: list  # the names of faults that came out no larger than rounding, and are left out


@dataclass(frozen=True)
class LegalRange:
    """The least and the greatest value that the legal forms give to each element of an output."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # the gap to the next number of the output's type

    @classmethod
    def of(cls, forms):
        values = np.stack(forms).astype(np.float64)
        return cls(values.min(0), values.max(0), _step(np.abs(values).max(0), forms[0].dtype))

    @property
    def noise(self):
        return self.high - self.low + self.step

    def excludes(self, forged):
        """Say whether a forged output is a real fault, and no mere rounding.

        It is one if an element is far off. It is also one if the legal forms agree on nearly every element
        and it changes a twentieth of those, if only by one step: far too many for ties to explain.
        """
        values = forged.astype(np.float64)
        beyond = np.maximum(self.low - values, values - self.high)
        if (beyond > MARGIN * self.noise).any():
            return True
        agreed = self.low == self.high
        return agreed.mean() > 0.95 and (beyond[agreed] > 0).mean() > 0.05


def _is_integer(dtype):
    return dtype.kind in "iu"


def _step(size, dtype):
    if _is_integer(dtype):
        return np.ones_like(size)
    info = ml_dtypes.finfo(dtype)
    normal = np.maximum(size, float(info.smallest_normal))
    return 2.0 ** np.floor(np.log2(normal)) * float(info.eps)


def _stored(values, dtype):
    """Round float64 values to `dtype`, and keep them inside its range."""
    if _is_integer(dtype):
        return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    return values.clip(-largest, largest).astype(dtype)


def _as_numpy(tensor):
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.double().numpy().astype(dtype, order="C")


def _drawn(operator, dtype, rng, scale):
    for each in operator.inputs:
        shape = [operator.rows * scale if size == "rows" else size for size in each.shape]
        values = torch.from_numpy(rng.normal(each.mean, each.sigma, shape))
        yield values.to(getattr(torch, each.dtype or dtype))


def _listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def _at_quantile(values, candidates, share):
    """Return the position of the candidate whose size is at that quantile of theirs."""
    positions = np.flatnonzero(candidates)
    by_size = positions[np.argsort(np.abs(values.flat[positions]))]
    return by_size[int(share * len(by_size))]


def _damaged(right, legal, rng):
    """Yield the name and the float64 values of each fault that is planted in a right output."""
    values = right.astype(np.float64)
    yield "zeros", np.zeros_like(values)
    yield "5% high", values * 1.05
    yield "rolled rows", np.roll(values, 1, axis=0)

    # A device that forgets the last, short piece of its work.
    dropped = values.copy()
    dropped.flat[-7:] = 0
    yield "a dropped tail", dropped
    if values.ndim == 2 and values.shape[1] > 3:
        dropped = values.copy()
        dropped[:, -3:] = 0
        yield "dropped row tails", dropped

    # An element of middling size, and a small one, which a limit on the largest error would miss.
    # Both are chosen among those that stand well clear of their noise.
    clear = np.abs(values) > 2 * MARGIN * legal.noise
    position = _at_quantile(values, clear, 0.5)
    error = max(0.1 * abs(values.flat[position]), 2 * MARGIN * legal.noise.flat[position])
    wrong = values.copy()
    wrong.flat[position] -= np.sign(values.flat[position]) * error
    yield "one wrong element", wrong
    wrong = values.copy()
    wrong.flat[_at_quantile(values, clear, 0.2)] = 0
    yield "one small element lost", wrong

    # Stale cells hold the previous row's values. They are chosen where that makes a difference.
    previous = np.roll(values, 1, axis=0)
    changing = np.flatnonzero(np.abs(previous - values) > 2 * MARGIN * legal.noise)
    cells = rng.choice(changing, max(1, round(0.003 * values.size)), replace=False)
    stale = values.copy()
    stale.flat[cells] = previous.flat[cells]
    yield "0.3% stale", stale

    if _is_integer(right.dtype):
        yield "every integer one high", values + 1


def forge(operator, dtype, seed=0, scale=1):
    """Draw inputs for an operator, and return them with its legal and its faulty outputs."""
    rng = np.random.default_rng(seed)
    inputs = list(_drawn(operator, dtype, rng, scale))
    written = _listed(operator.compute(Arithmetic(dtype), *inputs))

    def stored(results):
        return [_as_numpy(x.to(like.dtype)) for x, like in zip(_listed(results), written, strict=True)]

    def run(arithmetic):
        return stored(operator.compute(arithmetic, *map(arithmetic.load, inputs)))

    legal = {name: run(arithmetic) for name, arithmetic in legal_arithmetics(dtype, rng).items()}
    if operator.in_torch:
        legal["torch's own"] = stored(operator.in_torch(*(x.float() for x in inputs)))
    right = legal["as written"]
    ranges = [LegalRange.of(forms) for forms in zip(*legal.values(), strict=True)]

    candidates = {}
    for number, output in enumerate(right):
        for name, values in _damaged(output, ranges[number], rng):
            forged = list(right)
            forged[number] = _stored(values, output.dtype)
            candidates[f"{name} in output {number}"] = forged
    for name, habit in (("a skipped cast", SkipsCasts), ("truncation", Truncates)):
        forged = run(habit(dtype))
        if not _are_equal(forged, right):  # or the operator has no such step
            candidates[name] = forged
    faulty = {
        name: forged for name, forged in candidates.items() if any(map(LegalRange.excludes, ranges, forged))
    }
    harmless = [name for name in candidates if name not in faulty]

    # This one is real by its making: the float behind the integer is nowhere near a tie.
    misrounded = run(MisroundsOne(dtype))
    if not _are_equal(misrounded, right):
        faulty["one integer one off"] = misrounded
    return Forgeries([_as_numpy(x) for x in inputs], _distinct(legal), faulty, harmless)


def _are_equal(first, second):
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def _distinct(forms):
    """Leave out the forms that repeat an earlier one, as other orders do where there is no sum."""
    kept = {}
    for name, form in forms.items():
        if not any(_are_equal(form, earlier) for earlier in kept.values()):
            kept[name] = form
    return kept
