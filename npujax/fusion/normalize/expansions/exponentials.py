"""The rules of `hfusion-normalize-ops` for exponentials, logarithms, powers and hyperbolic functions.

The compiler builds them all from `exp`, `log` and `sqrt`. These are its formulas, op for op and with their
flaws, so that compiled mode loses the same digits.
"""

from __future__ import annotations

import math
from typing import Any

from npujax.fusion.normalize.expansions.series import clamped, is_one_constant_element, with_sign_of
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Type
from npujax.ops.dtypes import BOOL, F16, F32, I32

# Where the compiler tests for an infinite exponent, it compares with infinity's bits read as a number.
_INFINITY_BITS = {F16: 0x7C00, F32: 0x7F800000}


def exp2(x: Term) -> Term:
    return (x * math.log(2)).apply("exp")


def expm1(x: Term) -> Term:
    return x.apply("exp") - 1


def log1p(site: Site) -> Term:
    site.warn("log1p becomes log(x + 1), which loses the digits of a small x")
    return (site.inputs[0] + 1).apply("log")


def log_to_base(site: Site) -> Term:
    x = site.inputs[0]
    out = site.out
    is_half = x.dtype == F16
    x, like = (x.to(F32), out.to(F32)) if is_half else (x, out)
    natural = x.apply("log")
    base = natural.filled(2 if site.node.attrs["fun"] == "log2" else 10)
    quotient = natural.apply("div", base.apply("log"), out=site.empty(like))
    return quotient.to(F16, out=out) if is_half else quotient


def ilogb(site: Site) -> Term:
    site.warn("ilogb becomes floor(log(|x|) / log(2)), which can be off by one near a power of two")
    return abs(site.inputs[0]).apply("log2").apply("floor")


def ldexp(site: Site) -> Term | None:
    x, exponent = site.inputs
    exponent = exponent.to(F32) if exponent.dtype == I32 else exponent
    if exponent.dtype not in _INFINITY_BITS or not exponent.is_tensor:
        return None
    site.warn("ldexp becomes x * exp(y * log(2)), which is inexact even for a whole y")
    power = exponent.apply("exp2")
    power = is_nan(exponent).choose(exponent, power)
    sentinel = exponent.filled(-_INFINITY_BITS[exponent.dtype])
    is_sentinel = exponent.equals(sentinel)
    power = is_sentinel.choose(exponent, power)
    has_its_size = abs(exponent).equals(sentinel)
    return x * (~is_sentinel & has_its_size).choose(exponent.filled(0), power)


def is_nan(x: Term) -> Term:
    return x.differs(x)


def tanh(x: Term) -> Term:
    growth = (clamped(x, 8.8) * 2).apply("exp")
    return (growth + -1) / (growth + 1)


def sinh(x: Term) -> Term:
    """Expand sinh. Its masks are `arith` ops, as in the compiler, and only a later pass names them."""
    site = x.site
    mask_type = Type(BOOL, x.type.shape)

    def beyond(predicate: str, bound: float) -> Term:
        return site.plain("arith.cmpf", [x, x.filled(bound)], mask_type, predicate=predicate)

    rising = x.apply("exp")
    falling = (x * -1).apply("exp")
    result = (rising - falling) * 0.5
    if_large = rising * 0.5
    if_negative = falling * -0.5
    is_large = beyond("ogt", 5)
    is_negative = beyond("olt", -5)
    is_small = site.plain("arith.andi", [beyond("ogt", -0.1), beyond("olt", 0.1)], mask_type)
    for mask, choice in ((is_small, x), (is_large, if_large), (is_negative, if_negative)):
        result = site.plain("arith.select", [mask, choice, result], x.type)
    return result


def acosh(x: Term) -> Term:
    if_huge = x.apply("log") + math.log(2)
    if_medium = (x + ((x - 1) * (x + 1)).apply("sqrt")).apply("log")
    excess = x - 1
    if_near_one = (excess + (excess * excess + 2 * excess).apply("sqrt")).apply("log1p")
    result = (x >= 2).choose(if_medium, if_near_one)
    result = (x >= 1e8).choose(if_huge, result)
    result = (x < 1).choose(math.nan, result)
    return x.equals(1).choose(0, result)


def atanh(x: Term) -> Term:
    size = abs(x)
    gap = 1 - size
    twice = 2 * size
    if_small = 0.5 * (twice + twice * size / gap).apply("log1p")
    if_large = 0.5 * (twice / gap).apply("log1p")
    return with_sign_of(x, (size < 0.5).choose(if_small, if_large))


def power(site: Site) -> Term | None:
    base, exponent = site.inputs
    if base.dtype != F32:
        return None
    known = _known_exponent(exponent)
    if known == 0:
        return site.fill(1, site.empty(base if base.is_tensor else site.out))
    if known == 0.5:
        site.warn("a power of 0.5 becomes sqrt, which gives NaN for -inf and keeps the sign of -0")
        return base.apply("sqrt")
    if known == 1:
        return base
    if known in (2, 3):
        return base * (base if known == 2 else base * base)
    site.warn("powf becomes exp(y * log|x|): the error grows with y * log|x|, and 1 ** inf gives NaN")
    return _any_power(base, exponent)


def _known_exponent(exponent: Term) -> Any:
    """Return the exponent if the compiler takes it for a constant.

    The compiler reads through one cast, and takes the first element of a constant for all of them.
    """
    scalar = (exponent.source("hfusion.cast") or exponent).source("linalg.fill")
    if scalar:
        return scalar.number
    elements = exponent.elements
    if elements is None or not elements.size:
        return None
    first = elements.flat[0].item()
    if exponent.number is None and first in (0, 0.5, 1, 2, 3):
        exponent.site.warn(f"powf takes its first exponent, {first:g}, for every element")
    return first


def _is_whole(x: Term) -> Term:
    return x.apply("floor").equals(x)


def _is_finite(x: Term) -> Term:
    return ~abs(x).equals(math.inf)


def _any_power(base: Term, given: Term) -> Term:
    """Expand pow to exp(y * log|x|), with selects for a negative base and the special cases."""
    site = base.site
    base = base if base.is_tensor else site.out.filled(base)
    if given.is_tensor and not is_one_constant_element(given):
        exponent = given
    else:
        exponent = base.filled(given.number if given.is_tensor else given)
    alternates = base.bits_as(I32).apply("shrsi", 31).equals(-1) & _is_whole(exponent)
    sign = abs(exponent).apply("mod", 2) * -2 + 1
    signed = (abs(base).apply("log") * exponent).apply("exp") * sign
    result = alternates.choose(signed, (abs(base).apply("log") * given).apply("exp"))
    result = (abs(base).equals(1) & abs(exponent).equals(_INFINITY_BITS[F32])).choose(1, result)
    is_complex = ((base < 0) & _is_finite(base)) & (_is_finite(exponent) & ~_is_whole(exponent))
    result = is_complex.choose(math.nan, result)
    return given.equals(0).choose(1, result)
