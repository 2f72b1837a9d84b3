"""Every scalar function of `pl.simt` in every type that it takes, against mpmath and NumPy."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from tests.model.rounding import exact_float, exact_integer, round_array
from tests.simt.build import refusal, run, some_of
from tests.support import FLOATS, any_bits, assert_same_bits, ordinary, special_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def library(precise, plain):
    """mpmath's value, rounded once; NumPy's where an operand is special or the result far out of range."""

    def expected(dtype, *operands):
        values = plain(*operands)
        regular = (np.isfinite(operands) & (np.array(operands) != 0)).all(0)
        for i in np.flatnonzero(regular & (abs(values) < 1e60) & (abs(values) > 1e-60)):
            with mpmath.workprec(200):
                value = precise(*(mpmath.mpf(x[i]) for x in operands))
            values[i] = exact_float(Fraction(*mpmath.libmp.to_rational(value._mpf_)), dtype)
        return values

    return expected


def exact(function):
    return lambda dtype, *operands: function(*operands)


def each(function):
    return lambda dtype, *operands: np.array([function(*row) for row in np.transpose(operands).tolist()])


def cube_root(x):
    return mpmath.sign(x) * mpmath.cbrt(abs(x))


def half_turns(function, x):
    with mpmath.workprec(200):
        return float(function(x)) if math.isfinite(x) else math.nan


def sinpi(x):
    return math.copysign(0, x) if x % 1 == 0 else half_turns(mpmath.sinpi, x)


def tanpi(x):
    if x % 1 == 0.5 and (2 * x) % 2 == 1:
        return math.inf if x % 2 == 0.5 else -math.inf
    return sinpi(x) if x % 1 == 0 else half_turns(lambda x: mpmath.sinpi(x) / mpmath.cospi(x), x)


def fma(dtype, *operands):
    def one(a, b, c):
        if not all(map(math.isfinite, (a, b, c))) or a * b + c == 0:
            return a * b + c
        return exact_float(Fraction(a) * Fraction(b) + Fraction(c), dtype)

    return each(one)(dtype, *operands)


def extreme(choose, sign_of_zero):
    def function(a, b):
        zero = np.where(sign_of_zero(np.signbit(a), np.signbit(b)), -0.0, 0.0)
        return np.where((a == 0) & (b == 0), zero, choose(a, b))

    return exact(function)


def away_from_zero(x):
    return math.copysign(exact_integer(Fraction(x), "round"), x) if math.isfinite(x) else x


def logb(x):
    return np.where(x == 0, -np.inf, np.where(np.isfinite(x), np.frexp(x)[1] - 1, abs(x)))


def next_after(a, b):
    return np.where(a == b, a, np.nextafter(a.astype(np.float32), b.astype(np.float32)))


def without_minus_zero(function):
    return lambda x: function(x) + 0.0


EVERY_FLOAT = {
    "abs(a)": exact(np.abs),
    "min(a, c)": extreme(np.fmin, np.logical_or),
    "max(lhs=a, rhs=c)": extreme(np.fmax, np.logical_and),
    "fma(a, c, d)": fma,
    "sqrt(a)": library(mpmath.sqrt, np.sqrt),
    "rsqrt(a)": library(lambda x: 1 / mpmath.sqrt(x), lambda x: 1 / np.sqrt(x)),
    "exp(a)": library(mpmath.exp, np.exp),
    "exp2(a)": library(lambda x: 2**x, np.exp2),
    "exp10(a)": library(lambda x: 10**x, lambda x: 10**x),
    "log(a)": library(mpmath.log, np.log),
    "log2(a)": library(lambda x: mpmath.log(x, 2), np.log2),
    "log10(a)": library(mpmath.log10, np.log10),
    "sin(a)": library(mpmath.sin, np.sin),
    "cos(a)": library(mpmath.cos, np.cos),
    "tanh(a)": library(mpmath.tanh, without_minus_zero(np.tanh)),
    "rint(a)": exact(np.rint),
    "round(a)": each(away_from_zero),
    "floor(a)": exact(np.floor),
    "ceil(a)": exact(np.ceil),
    "trunc(a)": exact(np.trunc),
    "isnan(a)": exact(np.isnan),
    "isinf(a)": exact(np.isinf),
}
HALVES = {
    "max_nan(a, c)": extreme(np.maximum, np.logical_and),
    "min_nan(a, c)": extreme(np.minimum, np.logical_or),
    "rcp(a)": exact(np.reciprocal),
}
SINGLE = {
    "log1p(a)": library(mpmath.log1p, without_minus_zero(np.log1p)),
    "expm1(a)": library(mpmath.expm1, np.expm1),
    "cbrt(a)": library(cube_root, np.cbrt),
    "rcbrt(a)": library(lambda x: 1 / cube_root(x), lambda x: 1 / np.cbrt(x)),
    "tan(a)": library(mpmath.tan, np.tan),
    "atan(a)": library(mpmath.atan, np.arctan),
    "asin(a)": library(mpmath.asin, np.arcsin),
    "acos(a)": library(mpmath.acos, np.arccos),
    "atan2(a, c)": library(mpmath.atan2, np.arctan2),
    "sinpi(a)": each(sinpi),
    "cospi(a)": each(lambda x: half_turns(mpmath.cospi, x)),
    "tanpi(a)": each(tanpi),
    "sinh(a)": library(mpmath.sinh, np.sinh),
    "cosh(a)": library(mpmath.cosh, np.cosh),
    "asinh(a)": library(mpmath.asinh, np.arcsinh),
    "acosh(a)": library(mpmath.acosh, np.arccosh),
    "atanh(a)": library(mpmath.atanh, np.arctanh),
    "fmod(a, c)": exact(np.fmod),
    "logb(a)": exact(logb),
    "ilogb(a)": exact(lambda x: np.nan_to_num(logb(x), nan=-(2**31), neginf=-(2**31), posinf=2**31 - 1)),
    "signbit(a)": exact(np.signbit),
    "copysign(a, c)": exact(np.copysign),
    "nextafter(a, c)": exact(next_after),
}
FINITE = {"isfinite(a)": exact(np.isfinite)}
OFFERED = {
    "f32": EVERY_FLOAT | SINGLE | FINITE,
    "f16": EVERY_FLOAT | HALVES | FINITE,
    "bf16": EVERY_FLOAT | HALVES,
}
TO_INTEGERS = ("is", "ilogb", "signbit")


def operands(dtype, count):
    rng = np.random.default_rng(0)
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)), dtype).T
    specials = np.stack([*pairs, rng.permutation(pairs[0])])
    return np.concatenate([specials, any_bits(rng, (3, count), dtype), ordinary(rng, (3, count), dtype)], 1)


def run_each(calls, x):
    """The result of each call, in a row of its own: in `same`, or for another type in `whole`."""
    targets = ["whole" if call.startswith(TO_INTEGERS) else "same" for call in calls]
    lines = [
        f"{target}[{n}, t] = simt.{call}" for n, (target, call) in enumerate(zip(targets, calls, strict=True))
    ]
    same, whole = (np.zeros((len(calls), x.shape[1]), dtype) for dtype in (x.dtype, np.int64))
    got = run(
        "\n".join(["a, c, d = x[0, t], x[1, t], x[2, t]", *lines]), x.shape[1], x=x, same=same, whole=whole
    )
    return [got[target][n] for n, target in enumerate(targets)]


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.sampled(1)
def test_float_functions_round_once_and_keep_their_special_values(name):
    dtype, functions = FLOATS[name], OFFERED[name]
    x = operands(dtype, 120)
    x[x != x] = np.nan  # NumPy's fmax treats a signalling NaN apart
    for (call, function), got in zip(functions.items(), run_each(functions, x), strict=True):
        expected = function(dtype, *x[: call.count(",") + 1].astype(np.float64))
        expected = expected.astype(np.int64) if got.dtype == np.int64 else round_array(expected, dtype)
        try:
            assert_same_bits(got, expected)
        except AssertionError as problem:
            problem.add_note(call)
            raise


@pytest.mark.parametrize("name", FLOATS)
def test_a_float_function_refuses_the_types_that_it_lacks(name):
    for call in {*HALVES, *SINGLE, *FINITE} - {*OFFERED[name]}:
        found = refusal(run_each, [call], np.zeros((3, 1), FLOATS[name]))
        assert (found.code, found.message.endswith(f"not {name}")) == ("type", True)


@pytest.mark.parametrize(
    "dtype",
    some_of(
        [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)], "int8", "int32", "uint64"
    ),
)
def test_integer_functions(dtype):
    x = operands(np.dtype(dtype), 100)
    bits = 8 * x.itemsize
    functions = {"min(a, c)": min, "max(a, c)": max}
    if bits >= 32:
        functions["mul_hi(a, c)"] = lambda a, c: a * c >> bits
        functions |= (
            {"abs(a)": lambda a, c: abs(a)}
            if x.dtype.kind == "i"
            else {"popcount(a)": lambda a, c: a.bit_count()}
        )
    expected = [[function(a, c) % 2**64 for a, c in x[:2].T.tolist()] for function in functions.values()]
    assert_same_bits(run_each(functions, x), np.array(expected, np.uint64).astype(dtype))


@pytest.mark.parametrize("name", FLOATS)
def test_bitcast_and_abs_keep_every_bit_of_a_nan(name):
    dtype = FLOATS[name]
    bits = 8 * dtype.itemsize
    x = any_bits(np.random.default_rng(0), 2048, f"uint{bits}")
    x[:64] |= np.array(np.inf, dtype).view(x.dtype)
    real = {"f32": "pl.DT_FP32", "f16": "pl.DT_FP16", "bf16": "pl.DT_BF16"}[name]
    body = f"""
        y[t] = simt.bitcast(x[t], {real})
        signed = simt.bitcast(y[t], pl.DT_INT{bits})
        x[t] = simt.bitcast(simt.abs(simt.bitcast(signed, {real})), pl.DT_UINT{bits})
    """
    got = run(body, 2048, x=x, y=np.zeros(2048, dtype))
    assert (got["y"].tobytes(), got["x"].tobytes()) == (x.tobytes(), (x << 1 >> 1).tobytes())
