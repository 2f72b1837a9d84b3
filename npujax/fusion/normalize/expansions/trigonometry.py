"""The rules of `hfusion-normalize-ops` for sin, cos, tan and their inverses.

The compiler reduces the argument and evaluates a polynomial, all in f32. These are its formulas, op for op,
so that compiled mode has the same errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from npujax.fusion.normalize.expansions.series import clamped, horner, with_sign_of
from npujax.fusion.normalize.terms import Term
from npujax.ops.dtypes import F32

# Each tuple sums to pi or to pi/2. Its leading parts are short, so that their multiples are exact.
_PI_PARTS = (3.1416015625, -8.9071691036224365e-06, -1.7412276065442711e-09, 1.2446743939339977e-13)
_PI_PARTS_FOR_TAN = (3.140625, 9.670257568359375e-4, 6.2771141529083252e-7, 1.2164491636212915e-10)
_PI_TAIL_FOR_TAN = -1.0290623200529979e-13
_HALF_PI_PARTS = (1.5707963705062866, -4.371139000189375e-08)

_SINE = (2.6049265215988271e-06, -1.9808944489341229e-04, 8.3330497145652771e-03, -1.6666658222675323e-01, 1)
_ARCSINE = (0.059274584886282809, 0.073496900982905745, 0.16668899232596927)
_ARCTANGENT = (1 / 13, -1 / 11, 1 / 9, -1 / 7, 1 / 5, -1 / 3, 1)
_ARCTANGENT_OF_RATIO = (-0.01171914, 0.05292646, -0.12123907, 0.19401768, -0.33269410, 0.99998005)
_TAN_EIGHTH_PI = math.tan(np.float32(math.pi / 8))


def _half_turns(turns: Term, coarse: Term) -> tuple[Term, Term, Term]:
    """Return the angle's number of half turns as (whole, high, low), where whole = high + low.

    `turns` is about x / pi, and `coarse` is x / (2048 pi). `high` is a multiple of 2048. The split keeps each
    part short, so that its products with _PI_PARTS lose fewer bits.
    """
    whole = turns.to(F32, "round")
    high = coarse.to(F32, "round") * 2048
    return whole, high, whole - high


def _signed_sine(angle: Term, half_turns: Term) -> Term:
    sign = (half_turns * 0.5).to(F32, "floor") * 4 + half_turns * -2 + 1
    square = angle * angle
    return horner(square * _SINE[0], square, _SINE[1:]) * angle * sign


def sin(x: Term) -> Term:
    turns = x * (1 / math.pi)
    whole, high, low = _half_turns(turns, turns * (1 / 2048))
    for part in _PI_PARTS:
        x = x - part * high - part * low
    return _signed_sine(x, whole)


def cos(x: Term) -> Term:
    turns = x * (1 / math.pi)
    whole, high, low = _half_turns(turns + 0.5, turns * (1 / 2048))
    first, second, *rest = _PI_PARTS
    x = x - first * high - first * low - second * high + _HALF_PI_PARTS[0] - second * low
    for part in rest:
        x = x - part * high - part * low
    return clamped(_signed_sine(x + _HALF_PI_PARTS[1], whole), 1)


def tan(x: Term) -> Term:
    """Expand tan as a rational function. The distance to each pole is reduced separately, for accuracy."""
    whole = (x * (1 / math.pi)).to(F32, "round")

    def reduced(angle: Term, parts: Sequence[float]) -> Term:
        for part in parts:
            angle = angle - whole * part
        return angle

    middle = _PI_PARTS_FOR_TAN[2:3]
    small = (_PI_PARTS_FOR_TAN[3], _PI_TAIL_FOR_TAN)
    rough = reduced(x, _PI_PARTS_FOR_TAN[:2])
    above = rough + _HALF_PI_PARTS[0]
    below = rough + -_HALF_PI_PARTS[0]
    above, below = reduced(above, middle), reduced(below, middle)
    above = above + _HALF_PI_PARTS[1]
    below = below + -_HALF_PI_PARTS[1]
    above, below = reduced(above, small), reduced(below, small)
    angle = reduced(rough, middle + small)
    square = angle * angle
    upper = (square * 0.06985208315519988 + -6.87115736516342) * square
    numerator = upper.apply("add", 61.20362572811089, out=upper).apply("mul", angle, out=upper)
    return numerator / ((square + -24.804892886112677) * above * below)


def _folded_arcsine(x: Term) -> tuple[Term, Term]:
    """Return whether |x| < 1/2, and the arcsine of |x| if so, otherwise that of sqrt((1 - |x|) / 2)."""
    size = abs(x)
    root = ((1 - size) * 0.5).apply("sqrt")
    is_small = size < 0.5
    y = is_small.choose(size, root)
    square = y * y
    correction = horner(_ARCSINE[0] * square, square, _ARCSINE[1:])
    return is_small, y + y * square * correction


def asin(x: Term) -> Term:
    is_small, angle = _folded_arcsine(x)
    return with_sign_of(x, is_small.choose(angle, math.pi / 2 - angle * 2))


def acos(x: Term) -> Term:
    is_small, angle = _folded_arcsine(x)
    below_right_angle = math.pi / 2 - angle
    above_right_angle = math.pi / 2 + angle
    near_zero = angle * 2
    near_pi = math.pi - near_zero
    is_negative = x < 0
    if_small = is_negative.choose(above_right_angle, below_right_angle)
    return is_small.choose(if_small, is_negative.choose(near_pi, near_zero))


def _arctangent_series(x: Term) -> Term:
    square = x * x
    return horner(square * _ARCTANGENT[0], square, _ARCTANGENT[1:]) * x


def _arctangent_below_one(x: Term) -> Term:
    """Take the smaller of the series around 0 and around pi/8: each is too large far from its centre."""
    around_zero = _arctangent_series(x)
    centre = x.filled(_TAN_EIGHTH_PI)
    denominator = x * centre + 1
    return around_zero.apply("minf", _arctangent_series(abs((x - centre) / denominator)) + math.pi / 8)


def atan(x: Term) -> Term:
    x = clamped(x, 10000)
    size = abs(x)
    direct = _arctangent_below_one(size)
    angle = direct.apply("minf", _arctangent_below_one(abs((size + -1) / (size + 1))) + math.pi / 4)
    scaled = x * 2.0**62
    return angle * (scaled / (abs(scaled) + 2.0**-62))


def atan2(y: Term, x: Term) -> Term:
    site = y.site
    width, height = abs(x), abs(y)
    is_steep = height > width
    longer, shorter = is_steep.choose(height, width), is_steep.choose(width, height)
    zeros, ones = longer.filled(0), longer.filled(1)
    divisor = longer.equals(zeros).choose(ones, longer)
    ratio = shorter.apply("div", divisor, out=site.empty(y if y.is_tensor else divisor))
    square = ratio * ratio
    flat = ratio * horner(_ARCTANGENT_OF_RATIO[0] * square, square, _ARCTANGENT_OF_RATIO[1:])
    acute = is_steep.choose(flat.filled(math.pi / 2) - flat, flat)

    origin = width.filled(0)
    no_angle = acute.filled(0)
    half_turn = acute.filled(math.pi)
    is_left = x < origin
    is_down = y < origin
    is_up = y >= origin
    second, third = (is_left.apply("vand", half, out=site.empty(half)) for half in (is_up, is_down))
    in_fourth = acute * -1
    in_second = half_turn - acute
    in_third = acute - half_turn
    angle = third.choose(in_third, second.choose(in_second, is_down.choose(in_fourth, acute)))
    angle = acute.differs(acute).choose(no_angle, angle)
    origin, no_angle = width.filled(0), angle.filled(0)
    on_y_axis, on_x_axis = x.equals(origin), y.equals(origin)
    return on_y_axis.apply("vand", on_x_axis, out=site.empty(on_x_axis)).choose(no_angle, angle)
