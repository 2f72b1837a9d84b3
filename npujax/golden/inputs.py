"""Makes the inputs that the user does not bring.

NumPy promises the same stream only of its bit generators, and `log` and `cos` differ between machines.
So values come from raw bits through nothing but correctly rounded arithmetic.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from npujax.diagnostics import did_you_mean, error
from npujax.golden.numbers import Array, chunks, largest, least_normal, narrowed, ulp
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.prefill import unwritten
from npujax.runtime.parameters import Parameter

FLOAT_RANGE = (-5.0, 5.0)  # as in the vendor's precision standard
INTEGER_RANGE = (1, 100)  # without zero, so that divisions are defined
_MEANS, _SIGMAS = (-100.0, 100.0), (1.0, 25.0)  # the standard's, for its normal inputs

Number = int | float


@dataclass(frozen=True)
class Recipe:
    """How to draw a tensor. `str(recipe)` gives the text that `parse_recipe` reads."""

    distribution: Literal["uniform", "normal"] = "uniform"
    # The least and greatest value, or the mean and sigma. None takes the default, or draws them.
    # A range is cut to the type's; a range of one value, even NaN or an infinity, is a constant.
    parameters: tuple[Number, Number] | None = None
    outliers: bool = False  # one element in a thousand, and at least one, is a thousand times as large
    specials: bool = False  # zeros, subnormals, limits, infinities and NaN appear
    including: tuple[Number, ...] = ()  # these appear, as far as there is room
    ascending: bool = False

    def __str__(self) -> str:
        words = [self.distribution + (f":{_listed(self.parameters)}" if self.parameters else "")]
        words += [name for name in ("outliers", "specials", "ascending") if getattr(self, name)]
        return "+".join([*words, f"including:{_listed(self.including)}"] if self.including else words)

    def make(self, shape: Sequence[int], dtype: DType, seed: int, stream: int = 0) -> Array:
        """Give each argument a `stream` of its own, so that bringing one leaves the others as they were."""
        source, values = np.random.PCG64([seed, stream]), np.empty(math.prod(shape), dtype.numpy)
        if self.distribution == "normal":
            mean, sigma = self.parameters or (_uniform(source, 1, *span)[0] for span in (_MEANS, _SIGMAS))
            for _, (part,) in chunks(values):
                part[:] = _fitted(mean + sigma * _normal(source, part.size), dtype)
        else:
            default = FLOAT_RANGE if dtype.is_float else (0, 1) if dtype == BOOL else INTEGER_RANGE
            for _, (part,) in chunks(values):
                part[:] = _in_range(source, part.size, *(self.parameters or default), dtype)
        if self.outliers and values.size:
            places = _places(source, max(1, values.size // 1000), values.size)
            values[places] = _fitted(values[places].astype(np.float64) * 1000, dtype)
        wanted = [*self.including, *(_special_values(dtype) if self.specials else ())]
        for place, value in zip(_places(source, len(wanted), values.size), wanted, strict=False):
            values[place] = _constant(value, dtype)
        if self.ascending:
            values = values[
                np.argsort(values.astype(np.float64) if dtype.is_float else values, kind="stable")
            ]
        return values.reshape(shape)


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
            word, rest = "uniform", word
        numbers = tuple(_number(each, text) for each in rest.strip("[]()").split(",")) if rest else ()
        changes: dict[str, Any]
        match word, numbers:
            case ("uniform" | "normal", () | (_, _)) if part:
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
    """With no recipe, a tensor that is only written holds the prefill, and one that atomics update zero."""
    dtype = parameter.dtype
    if recipe is None and parameter.use != "read":
        return np.full(shape, unwritten(dtype) if parameter.use == "written" else 0, dtype.numpy)
    return (recipe or Recipe()).make(shape, dtype, seed, number)


def _listed(numbers: Sequence[Number]) -> str:
    return ",".join(map(str, numbers))


def _number(word: str, text: str) -> Number:
    try:
        return int(word) if re.fullmatch(r"\s*[-+]?\d+\s*", word) else float(word)
    except ValueError:
        raise error(
            "usage", f"{word.strip()!r} in {text!r} is not a number", help=f"write {_FORMS}"
        ) from None


def _special_values(dtype: DType) -> list[Number]:
    if not dtype.is_float:
        return [0, *dtype.limits, 1, max(-1, dtype.limits[0])]
    sizes = [0.0, float(ulp(np.zeros(()), dtype)), least_normal(dtype), largest(dtype)]
    sizes = [math.inf] * dtype.has_infinity + sizes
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
    return np.clip(np.rint(x), low, high if high < 2**53 else np.nextafter(float(high), 0)).astype(
        dtype.numpy
    )


def _in_range(source: np.random.PCG64, count: int, low: Number, high: Number, dtype: DType) -> Array:
    if low == high or (low != low and high != high):
        return _constant(low, dtype)
    least, most = (-largest(dtype), largest(dtype)) if dtype.is_float else dtype.limits
    start, stop = max(low, least), min(high, most)
    if not dtype.is_float and start <= stop:
        start, stop = math.ceil(start), math.floor(stop)
    if not start <= stop:
        raise error("usage", f"the range {low} to {high} holds no value of {dtype.numpy.name}")
    if dtype.is_float:
        return _fitted(_uniform(source, count, start, stop), dtype)
    raw, span = source.random_raw(count), int(stop - start + 1)
    offsets = raw % np.uint64(span) if span < 2**64 else raw
    return (offsets + np.uint64(int(start) % 2**64)).astype(dtype.numpy)


def _unit(raw: Array) -> Array:
    return (raw >> np.uint64(11)).view(np.int64) * 2.0**-53


def _uniform(source: np.random.PCG64, count: int, low: float, high: float) -> Array:
    share = _unit(source.random_raw(count))
    return low * (1 - share) + high * share  # high - low may overflow


def _normal(source: np.random.PCG64, count: int) -> Array:
    """Box and Muller's transform, with series for the logarithm and the sine."""
    u, v = _unit(source.random_raw(2 * count)).reshape(count, 2).T
    fraction, exponent = np.frexp(1 - u)
    z = (fraction - 1) / (fraction + 1)
    logarithm = exponent * 0.6931471805599453 + z * np.polyval([2 / n for n in range(17, 0, -2)], z * z)
    angle = (v - 0.5) * math.pi
    sine = angle * np.polyval([1 / math.factorial(n) for n in range(13, 0, -2)], -(angle * angle))
    return np.sqrt(np.abs(2 * logarithm)) * sine


def _places(source: np.random.PCG64, count: int, size: int) -> list[int]:
    """Distinct positions, as many as fit."""
    chosen: dict[int, None] = {}
    while len(chosen) < min(count, size):
        chosen[int(source.random_raw()) % size] = None
    return list(chosen)
