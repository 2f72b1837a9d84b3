"""Makes the inputs that the user does not bring."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import did_you_mean, error
from npujax.golden import coded_inputs, distributions
from npujax.golden.numbers import Array, chunks, largest, least_normal, narrowed, ulp
from npujax.ops.dtypes import BOOL, F32, DType
from npujax.ops.prefill import unwritten
from npujax.runtime.runnable import Parameter

FLOAT_RANGE = (-5.0, 5.0)  # as in the vendor's precision standard
INTEGER_RANGE = (1, 100)  # without zero, so that divisions are defined
_MEANS_AND_SIGMAS = (-100.0, 100.0, 1.0, 25.0)  # the standard's, for its normal inputs
_PARAMETER_COUNTS = {
    "uniform": (0, 2),
    "normal": (0, 2, 4),
    **dict.fromkeys(("laplace", "beta", "triangular", *distributions.ACTIVATIONS), (2,)),
}

Number = int | float


@dataclass(frozen=True)
class Recipe:
    """How to draw a tensor. `str(recipe)` gives the text that `parse_recipe` reads."""

    distribution: str = "uniform"  # one of `_PARAMETER_COUNTS`
    # The least and greatest value, or the distribution's own parameters. None takes the default.
    # A normal's four are the ranges from which its mean and its sigma are drawn.
    # A range is cut to the type's; a range of one value, even NaN or an infinity, is a constant.
    parameters: tuple[Number, ...] | None = None
    outliers: bool = False  # one element in a thousand, and at least one, is a thousand times as large
    specials: bool = False  # zeros, subnormals, limits, infinities and NaN appear
    including: tuple[Number, ...] = ()  # these appear, as far as the tensor is large enough
    ascending: bool = False

    def __post_init__(self) -> None:
        numbers = self.parameters or ()
        if self.distribution not in ("uniform", "normal") and not all(map(math.isfinite, numbers)):
            raise error("usage", f"the parameters of {self.distribution} must be finite")
        if self.distribution == "beta" and min(numbers) <= 0:
            raise error("usage", "the parameters of beta must be positive")

    def __str__(self) -> str:
        words = [self.distribution + (f":{_listed(self.parameters)}" if self.parameters else "")]
        words += [name for name in ("outliers", "specials", "ascending") if getattr(self, name)]
        if self.including:
            words.append(f"including:{_listed(self.including)}")
        return "+".join(words)

    def make(self, shape: Sequence[int], dtype: DType, seed: int, stream: int = 0) -> Array:
        """Draw a tensor. Each argument has its own `stream`, so bringing one leaves the others unchanged."""
        source = np.random.PCG64([seed, stream])
        values = np.empty(math.prod(shape), dtype.numpy)
        low, high = (self.parameters or _default_range(dtype))[:2]
        if self.distribution == "uniform":
            for _, (part,) in chunks(values):
                part[:] = _in_range(source, part.size, low, high, dtype)
        elif self.distribution in distributions.ACTIVATIONS:
            drawn = distributions.uniform(source, values.size, low, high)
            values[:] = _fitted(distributions.ACTIVATIONS[self.distribution](drawn), dtype)
        else:
            sample = self._sampler(source)
            for _, (part,) in chunks(values):
                part[:] = _fitted(sample(part.size), dtype)
        if self.outliers and values.size:
            places = _places(source, max(1, values.size // 1000), values.size)
            values[places] = _fitted(values[places].astype(np.float64) * 1000, dtype)
        wanted = [*self.including, *(_special_values(dtype) if self.specials else ())]
        for place, value in zip(_places(source, len(wanted), values.size), wanted, strict=False):
            values[place] = _constant(value, dtype)
        if self.ascending:
            keys = values.astype(np.float64) if dtype.is_float else values
            values = values[np.argsort(keys, kind="stable")]
        return values.reshape(shape)

    def _sampler(self, source: np.random.PCG64) -> Callable[..., Array]:
        """Return a function of a count, having drawn the parameters that hold for the whole tensor."""
        match self.distribution, self.parameters or _MEANS_AND_SIGMAS:
            case "normal", (least_mean, most_mean, least_sigma, most_sigma):
                mean = distributions.uniform(source, 1, least_mean, most_mean)[0]
                sigma = distributions.uniform(source, 1, least_sigma, most_sigma)[0]
                return functools.partial(distributions.normal, source, mean=mean, sigma=sigma)
            case "triangular", (low, high):
                peak = distributions.uniform(source, 1, low, high)[0]
                return functools.partial(distributions.triangular, source, low=low, peak=peak, high=high)
            case name, (first, second):
                return lambda count: getattr(distributions, name)(source, count, first, second)
        raise AssertionError(self)


# The value distributions of the vendor's dual-benchmark standard.
STANDARD_RECIPES = {
    "uniform": Recipe(),
    "normal": Recipe("normal"),
    "small": Recipe(parameters=(-0.001, 0.001)),
    "outliers": Recipe(outliers=True),
    "specials": Recipe(specials=True),
    "nan": Recipe(parameters=(math.nan, math.nan)),
    "inf": Recipe(parameters=(math.inf, math.inf)),
    "-inf": Recipe(parameters=(-math.inf, -math.inf)),
}
_FORMS = (
    "LOW,HIGH, normal, normal:MEAN,SIGMA, small, constant:VALUE, outliers, specials or including:VALUE,..."
)


def parse_recipe(text: str) -> Recipe:
    """Read parts joined by `+`, such as `normal:0,1+outliers` or `0,99+ascending`."""
    recipe = Recipe()
    for part in re.split(r"\+\s*(?=[a-z]{4})", text.strip().lower()):
        word, colon, rest = (piece.strip() for piece in part.partition(":"))
        if not colon and not re.fullmatch(r"[a-z]{4,}", word):
            rest = word  # bare numbers are a range
            word = "uniform"
        numbers = tuple(_number(each, text) for each in rest.strip("[]()").split(",")) if rest else ()
        changes: dict[str, Any]
        match word, numbers:
            case _ if part and len(numbers) in _PARAMETER_COUNTS.get(word, ()):
                changes = {"distribution": word, "parameters": numbers or None}
            case ("uniform" | "constant", (value,)):
                changes = {"parameters": (value, value)}
            case ("small", ()):
                changes = {"parameters": STANDARD_RECIPES["small"].parameters}
            case ("outliers" | "specials" | "ascending", ()):
                changes = {word: True}
            case ("including", (_, *_)):
                changes = {word: numbers}
            case _:
                hint = did_you_mean(word, set(STANDARD_RECIPES) - {word}) or f"write {_FORMS}"
                raise error("usage", f"{part!r} describes no input data", help=hint)
        recipe = dataclasses.replace(recipe, **changes)
    return recipe


def make_input(
    parameter: Parameter, shape: Sequence[int], seed: int, number: int, recipe: Recipe | None = None
) -> Array:
    """Return an argument, drawn by its recipe.

    With no recipe, a tensor that is only written holds the prefill, and one that atomics update holds zeros.
    A recipe gives numbers, so an argument that holds codes gets those of the numbers.
    """
    dtype = parameter.dtype
    if recipe is None and parameter.use != "read":
        return np.full(shape, unwritten(dtype) if parameter.use == "written" else 0, dtype.numpy)
    recipe = recipe or Recipe()
    if parameter.codes is None:
        return recipe.make(shape, dtype, seed, number)
    count = math.prod(shape) * coded_inputs.numbers_in_a_code(parameter.codes)
    drawn = _cut_to(recipe, *coded_inputs.limits_of(parameter.codes)).make([count], F32, seed, number)
    return coded_inputs.encoded(drawn, parameter.codes, dtype).reshape(shape)


def _cut_to(recipe: Recipe, least: float, most: float) -> Recipe:
    """Return a uniform recipe with its range cut to these limits, and any other as it is."""
    low, high = (recipe.parameters or FLOAT_RANGE)[:2]
    if recipe.distribution != "uniform" or not low < high:
        return recipe
    return dataclasses.replace(recipe, parameters=tuple(np.clip([low, high], least, most).tolist()))


def _default_range(dtype: DType) -> tuple[Number, Number]:
    if dtype.is_float:
        return FLOAT_RANGE
    return (0, 1) if dtype == BOOL else INTEGER_RANGE


def _listed(numbers: Sequence[Number]) -> str:
    return ",".join(map(str, numbers))


def _number(word: str, text: str) -> Number:
    try:
        return int(word) if re.fullmatch(r"\s*[-+]?\d+\s*", word) else float(word)
    except ValueError:
        message = f"{word.strip()!r} in {text!r} is not a number"
        raise error("usage", message, help=f"write {_FORMS}") from None


def _special_values(dtype: DType) -> list[Number]:
    if not dtype.is_float:
        return [0, *dtype.limits, 1, max(-1, dtype.limits[0])]
    sizes = [0.0, float(ulp(np.zeros(()), dtype)), least_normal(dtype), largest(dtype)]
    if dtype.has_infinity:
        sizes.insert(0, math.inf)
    return [math.nan, *(sign * size for size in sizes for sign in (1, -1))]


def _constant(value: Number, dtype: DType) -> Array:
    if dtype.is_float:
        return narrowed(np.asarray(value, np.float64), dtype)
    if not (dtype.limits[0] <= value <= dtype.limits[1] and value == int(value)):
        raise error("usage", f"{value} is no value of {dtype.numpy.name}")
    return np.asarray(int(value), dtype.numpy)


def _fitted(x: Array, dtype: DType) -> Array:
    """Round to the nearest finite value of `dtype`."""
    if dtype.is_float:
        return narrowed(np.where(np.isfinite(x), np.clip(x, -largest(dtype), largest(dtype)), x), dtype)
    low, high = dtype.limits
    most = high if high < 2**53 else np.nextafter(float(high), 0)  # as a float64, it would round up
    return np.clip(np.rint(x), low, most).astype(dtype.numpy)


def _in_range(source: np.random.PCG64, count: int, low: Number, high: Number, dtype: DType) -> Array:
    """Return uniform values from the part of the range that `dtype` can hold."""
    if low == high or (low != low and high != high):
        return _constant(low, dtype)
    least, most = (-largest(dtype), largest(dtype)) if dtype.is_float else dtype.limits
    start = max(low, least)
    stop = min(high, most)
    if not dtype.is_float and start <= stop:
        start = math.ceil(start)
        stop = math.floor(stop)
    if not start <= stop:
        raise error("usage", f"the range {low} to {high} holds no value of {dtype.numpy.name}")
    if dtype.is_float:
        return _fitted(distributions.uniform(source, count, start, stop), dtype)
    raw = source.random_raw(count)
    span = int(stop - start + 1)
    offsets = raw % np.uint64(span) if span < 2**64 else raw
    return (offsets + np.uint64(int(start) % 2**64)).astype(dtype.numpy)


def _places(source: np.random.PCG64, count: int, size: int) -> list[int]:
    """Return `count` distinct random positions below `size`, or as many as there are."""
    chosen: dict[int, None] = {}
    while len(chosen) < min(count, size):
        chosen[int(source.random_raw()) % size] = None
    return list(chosen)
