"""Says how accurate each scalar op's float result is on the chip: unrounded, correctly rounded, or neither.

The interval bounds, the labels of a golden and the explanations of a mismatch all take it from here.
"""

TO_WHOLE_NUMBER = frozenset({"rint", "round", "floor", "ceil", "trunc"})
UNROUNDED = TO_WHOLE_NUMBER | {
    *("neg", "abs", "copysign", "logb", "round_odd"),
    *("maximum", "minimum", "maxnum", "minnum", "relu"),
}
CORRECTLY_ROUNDED = frozenset({"add", "sub", "mul", "fma", "square", "ldexp", "fdim", "remainder"})
# Every faultless device gives the same floats for these. It approximates each other op, to about 1 ULP.
REPRODUCIBLE = UNROUNDED | CORRECTLY_ROUNDED | {"nextafter"}

BESSEL_WAVES = frozenset({"j0", "j1", "jn", "y0", "y1", "yn"})
# The vendor's tests allow these a relative and an absolute error of far more than 1 ULP.
ROUGH = BESSEL_WAVES | {
    *("cyl_bessel_i0", "cyl_bessel_i1", "tgamma"),
    *("erfc", "erfcx", "erfinv", "erfcinv", "normcdf", "normcdfinv"),
}
ROUGH_RELATIVE_ERROR = 5e-4
ROUGH_ABSOLUTE_ERROR = 5e-6
