"""Judges one output under one of the vendor's standards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.golden import numbers
from npujax.golden.errors import ANYTHING, ElementRule, Errors, measure
from npujax.golden.numbers import Array
from npujax.golden.standards import GUARD, Standard, Thresholds, find_standard


@dataclass(frozen=True)
class Check:
    """One figure of a verdict, and the limit that it must keep."""

    name: str
    value: float
    limit: float
    strict: bool = False  # the value must be below the limit, not merely at most it
    basis: str = ""  # where the limit comes from, if it is none of the thresholds

    @property
    def passed(self) -> bool:
        return self.value < self.limit if self.strict else self.value <= self.limit

    def __str__(self) -> str:
        holds, fails = ("<", ">=") if self.strict else ("<=", ">")
        value, limit = (f"{x:,}" if isinstance(x, int) else f"{x:.4g}" for x in (self.value, self.limit))
        text = f"{self.name} {value} {holds if self.passed else fails} {limit}"
        return f"{text} ({self.basis})" if self.basis else text

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "value", "limit", "strict", "passed")}


@dataclass(frozen=True)
class Verdict:
    standard: str
    thresholds: Thresholds
    errors: Errors
    checks: tuple[Check, ...]
    _mark: Callable[[Array], Any] = field(repr=False)  # marks the elements that miss the standard in a mask
    undecided: str | None = None  # why an output that does not pass cannot be called wrong either

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def word(self) -> str:
        if self.passed:
            return "PASS"
        return "UNDECIDED" if self.undecided else "FAIL"

    @cached_property
    def outside(self) -> Array:
        """A flat mask of the elements that miss the standard."""
        mask = np.zeros(self.errors.count, bool)
        if self.errors.outside:
            self._mark(mask)
        return mask

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "standard": self.standard,
            "thresholds": dict(self.thresholds),
            "errors": dataclasses.asdict(self.errors),
            "checks": [check.to_dict() for check in self.checks],
        }


def judge(
    actual: Array,
    golden: Array,
    standard: Standard | str = "mixed",
    *,
    second: Array | None = None,
    quantised: bool = False,
) -> Verdict:
    """Return the verdict of a vendor's standard on one output.

    A float `golden` may be wider than `actual`, whose type picks the thresholds.
    `second` is another implementation at the device's precision: L0 to L2 need it, and `ulp` can use it.
    `quantised` says that an integer output was rounded from floats.
    """
    standard = find_standard(standard)
    dtype = numbers.dtype_of(actual)
    check_pair(actual, golden)
    if second is not None:
        check_pair(actual, second)
    limits = standard.thresholds(dtype, quantised=quantised)
    rule = _RULES[standard.rule if dtype.is_float else "integer"]
    errors, checks, mark = rule(actual, golden, second, limits)
    if "nonfinite" in limits and errors.nonfinite:
        checks.append(Check("NaN or infinity on one side only", errors.nonfinite, limits["nonfinite"]))
    return Verdict(standard.name, limits, errors, tuple(checks), mark)


def check_pair(actual: Array, golden: Array) -> None:
    """Raise an error unless the output has the golden's shape, and its type or a narrower float."""
    found = numbers.dtype_of(actual)
    expected = numbers.dtype_of(golden)
    is_narrower = found.is_float and expected.is_float and expected.bits > found.bits
    if found != expected and not is_narrower:
        raise error("type", f"expected an output of {expected.numpy.name}, but found {found.numpy.name}")
    if actual.shape != golden.shape:
        raise error("shape", f"expected an output of shape {golden.shape}, but found {actual.shape}")


# What each rule below returns: the errors, the checks, and a function that marks the misses in a mask.
# A rule takes the device's array `a`, the golden `g`, a second implementation's array, and the thresholds.
_Judged = tuple[Errors, list[Check], Callable[[Array], Any]]


def _measured(a: Array, g: Array, rule: ElementRule, **more: Any) -> tuple[Errors, Callable[[Array], Any]]:
    return measure(a, g, rule, **more), lambda mask: measure(a, g, rule, mask=mask, **more)


def _within(atol: float, rtol: float) -> ElementRule:
    return ElementRule(atol, rtol, lambda apart, size: apart > atol + rtol * size)


def _share(errors: Errors) -> float:
    return errors.outside / max(errors.count, 1)


def _integer(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    errors, mark = _measured(a, g, _within(limits["off_by"], 0))
    if "share" in limits:
        return errors, [Check("share outside", _share(errors), limits["share"])], mark
    return errors, [Check("elements outside", errors.outside, 0)], mark


def _exact(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    def count(mask: Array | None) -> int:
        total = 0
        for start, (x, y) in numbers.chunks(a, g):
            y = numbers.narrowed(y, numbers.dtype_of(x))
            if np.array_equal(numbers.bits(x), numbers.bits(y)):
                continue
            wrong = numbers.differ(x, y)
            if not limits["signed_zeros"]:
                wrong &= numbers.wide(x) != numbers.wide(y)
            total += int(np.count_nonzero(wrong))
            if mask is not None:
                mask[start : start + x.size] = wrong
        return total

    outside = count(None)
    if outside:
        errors = dataclasses.replace(measure(a, g, ANYTHING), outside=outside)
    else:
        errors = Errors(a.size, 0, 0, 0.0, 0, 0.0, 0.0, 0.0)
    return errors, [Check("elements with other bits", outside, 0)], count


def _tolerance(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    errors, mark = _measured(a, g, _within(limits["atol"], limits["rtol"]))
    return errors, [Check("share outside", _share(errors), limits["share"])], mark


def _mixed(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    errors, checks, mark = _tolerance(a, g, second, limits)
    largest = Check("largest error", errors.max_error, limits["floor"])
    if errors.max_error:
        dtype = numbers.dtype_of(a)
        at_worst = numbers.wide(numbers.narrowed(np.asarray(g.flat[errors.worst]), dtype))
        gap = numbers.ulp(np.fmin(np.abs(at_worst), numbers.largest(dtype)), dtype)
        in_ulps = limits["ulps"] * float(gap)
        if in_ulps > limits["floor"]:
            basis = f"{limits['ulps']:g} ULP of that element's golden, which is more than the floor"
            largest = dataclasses.replace(largest, limit=in_ulps, basis=basis)
    return errors, [*checks, largest], mark


def _mere(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    mare = limits["mare"]
    rule = ElementRule(mare * GUARD, mare, lambda apart, size: apart / (size + GUARD) >= mare)
    errors, mark = _measured(a, g, rule)
    checks = [
        Check(name.upper(), getattr(errors, name), limits[name], strict=True) for name in ("mere", "mare")
    ]
    return errors, checks, mark


def _ulp(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    dtype = numbers.dtype_of(a)
    most = limits["ulps"]
    least_gap = most * 2.0 ** -(dtype.fraction_bits + 1)
    rule = ElementRule(0, least_gap, lambda apart, size: apart > most * numbers.ulp(size, dtype))
    errors, mark = _measured(a, g, rule)
    # The standard offers up to three ways to pass, and one is enough.
    ways = [Check("share outside", _share(errors), limits["share"], strict=bool(errors.outside))]
    if not ways[0].passed and limits["mean_ulps"]:
        parts = (numbers.ulps_apart(x, y) for _, (x, y) in numbers.chunks(a, g))
        total = sum(float(part[np.isfinite(part)].sum()) for part in parts)
        ways.append(Check("mean ULP", total / errors.count, limits["mean_ulps"], strict=True))
    if second is not None and not any(way.passed for way in ways):
        theirs = _share(measure(second, g, rule))
        ways.append(Check("share outside, against the second's", _share(errors), theirs, strict=True))
    return errors, [way for way in ways if way.passed] or ways, mark


def _dual(a: Array, g: Array, second: Array | None, limits: Thresholds) -> _Judged:
    if second is None:
        message = "L0, L1 and L2 need a float64 golden and a second implementation at the device's precision"
        raise error("usage", message, help="compare with a saved golden, or give program= and inputs=")
    small = limits["small_value"]
    slack = limits["small_error"]
    least = small if limits["skip_small"] else 0
    theirs = measure(second, g, ANYTHING, least=least)
    floor = limits["least_divisor"]
    mare = limits["mare_ratio"] * max(theirs.mare, floor)
    rule = ElementRule(0, mare, lambda apart, size: (size >= least) & (apart / (size + GUARD) > mare))
    errors, mark = _measured(a, g, rule, second=second, least=least)
    checks = []
    for name in ("mare", "mere", "rmse"):
        ratio = getattr(errors, name) / max(getattr(theirs, name), floor)
        checks.append(Check(f"{name.upper()} ratio", ratio, limits[f"{name}_ratio"]))
    of_small = ElementRule(slack, 0, lambda apart, size: (size < small) & (apart > slack))

    def small_misses(x: Array) -> int:
        found = measure(x, g, of_small)
        return found.outside - found.nonfinite

    ratio = small_misses(a) / max(small_misses(second), 1)
    return errors, [*checks, Check("small-value ratio", ratio, limits["small_ratio"])], mark


_RULES = {
    "integer": _integer,
    "exact": _exact,
    "tolerance": _tolerance,
    "mixed": _mixed,
    "mere": _mere,
    "ulp": _ulp,
    "dual": _dual,
}
