"""Helpers for the expansions of maths functions: computing in f32, clamping and polynomials."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npujax.fusion.normalize.rewriting import Rule
from npujax.fusion.normalize.terms import Site, Term
from npujax.ops.dtypes import F16, F32


def in_f32(function: Callable[..., Term], caution: str | None = None, *, in_f16_too: bool = False) -> Rule:
    """Return a rule that computes `function` of the inputs in f32. Back to f16, ties round away from zero.

    `caution` says where the function is off by more than rounding. Most such flaws do not show in f16.
    """

    def rule(site: Site) -> Term | None:
        inputs = site.inputs
        dtype = site.inputs[0].dtype
        if dtype not in (F16, F32) or any(x.dtype != dtype for x in inputs):
            return None
        if caution and (dtype == F32 or in_f16_too):
            site.warn(caution)
        if dtype == F32:
            return function(*inputs)
        return function(*(x.to(F32, "round") for x in inputs)).to(F16, "round")

    return rule


def clamped(x: Term, bound: float) -> Term:
    return x.apply("minf", bound).apply("maxf", -bound)


def horner(leading: Term, x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluate a polynomial in `x` by Horner's rule, given its highest coefficient times `x` as `leading`.

    For a * x^2 + b * x + c, `leading` is a * x and `coefficients` is (b, c). The caller makes the first
    product, because the compiler's formulas differ in how they write it.
    """
    total = leading + coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def with_sign_of(x: Term, magnitude: Term) -> Term:
    negated = magnitude * -1
    return (x < 0).choose(negated, magnitude)


def is_one_constant_element(x: Term) -> bool:
    return x.is_tensor and x.type.shape in ((), (1,)) and x.elements is not None
