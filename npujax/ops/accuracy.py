"""Says how accurate each scalar op's float result is on the chip: unrounded, correctly rounded, or neither.

The interval bounds, the labels of a golden and the explanations of a mismatch all take it from here.
"""

TO_WHOLE_NUMBER = frozenset({"rint", "round", "floor", "ceil", "trunc"})
UNROUNDED = TO_WHOLE_NUMBER | {
    *("neg", "abs", "copysign", "logb", "round_odd"),
    *("maximum", "minimum", "maxnum", "minnum", "relu"),
}
CORRECTLY_ROUNDED = frozenset({"add", "sub", "mul", "fma", "square", "ldexp"})
# Every faultless device gives the same floats for these. It approximates each other op, to about 1 ULP.
REPRODUCIBLE = UNROUNDED | CORRECTLY_ROUNDED | {"nextafter"}
