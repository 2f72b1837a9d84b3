import itertools
import math
import operator
from fractions import Fraction

import jax
import mpmath
import numpy as np
import pytest

from npujax.ops.dtypes import BF16, F32
from npujax.ops.elementwise import apply
from npujax.ops.numerics import Numerics
from tests.model.rounding import exact_float, exact_integer, round_array
from tests.ops.run import run_op
from tests.support import FLOATS, any_bits, assert_same_bits, ordinary, special_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_float = pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)


def operands(dtype, arity, count):
    rng = np.random.default_rng(0)
    specials = np.array(list(itertools.product(special_values(dtype), repeat=arity)), dtype).T
    return np.concatenate(
        [specials, any_bits(rng, (arity, count), dtype), ordinary(rng, (arity, count), dtype)], 1
    )


def signed_extremum(choose, pick_zero):
    return lambda a, b: np.where((a == 0) & (b == 0), pick_zero(a, b), choose(a, b))


IN_FLOAT64 = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "copysign": np.copysign,
    "maximum": signed_extremum(np.maximum, np.add),
    "minimum": signed_extremum(np.minimum, lambda a, b: -(-a - b)),
    "maxnum": signed_extremum(np.fmax, np.add),
    "minnum": signed_extremum(np.fmin, lambda a, b: -(-a - b)),
    "reciprocal": np.reciprocal,
    "square": np.square,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "rint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}


@every_float
@pytest.mark.parametrize("name", IN_FLOAT64)
@pytest.mark.sampled(20)
def test_arithmetic_is_correctly_rounded(name, dtype):
    function = IN_FLOAT64[name]
    inputs = operands(dtype, getattr(function, "nin", 2), 20000)
    inputs[inputs != inputs] = np.nan  # NumPy's fmax treats a signalling NaN apart
    assert_same_bits(run_op(name, *inputs), round_array(function(*inputs.astype(np.float64)), dtype))


@pytest.mark.parametrize("name", ["add", "sub", "maximum"])
def test_numbers_near_the_subnormals(name):
    rng = np.random.default_rng(0)
    shape = (2, 20000)
    inputs = np.float32(rng.uniform(-1, 1, shape) * 2.0 ** rng.integers(-150, -95, shape))
    inputs[1, :5000] = np.nextafter(inputs[0, :5000], np.float32(1))  # their difference is the last place
    assert_same_bits(run_op(name, *inputs), np.float32(IN_FLOAT64[name](*np.float64(inputs))))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("first", [-0.0, 1e-39])
def test_a_constant_that_is_nearly_an_iota(first, dtype):
    elements = np.array([first, 1, 2, 3], dtype.numpy)
    numerics = Numerics()
    with jax.enable_x64(True):
        result = jax.jit(lambda: numerics.decode(numerics.constant(elements, dtype), dtype))()
    assert_same_bits(result, elements)


def test_results_that_differ_only_in_a_subnormal_constant():
    constants = np.float32([0, 1e-39, 2e-39])
    numerics = Numerics()

    def sums(x):
        return [apply(numerics, "add", F32, x, numerics.constant(constant, F32)) for constant in constants]

    with jax.enable_x64(True):
        results = jax.jit(sums)(np.zeros(4, np.float32))
    assert_same_bits(np.array(results)[:, 0], constants)


@every_float
def test_fma_rounds_once(dtype):
    a, b, c = operands(dtype, 3, 1000)[:, 5::7]
    c[-200:] = (-a * b)[-200:]  # leaves only what rounding the product would lose

    def exact(a, b, c):
        if not all(map(math.isfinite, (a, b, c))) or a * b + c == 0:
            return a * b + c
        return exact_float(Fraction(a) * Fraction(b) + Fraction(c), dtype)

    expected = [exact(*map(float, row)) for row in zip(a, b, c, strict=True)]
    assert_same_bits(run_op("fma", a, b, c), np.array(expected).astype(dtype))


def test_fma_breaks_a_tie_that_float64_cannot_see():
    a = b = np.float32([1 + 2**-12])  # the product lies midway between two float32 numbers
    assert run_op("fma", a, b, np.float32([2**-80]))[0] == np.float32(1 + 2**-11 + 2**-23)


# The function at full precision, and NumPy's version for the special values.
LIBRARY = {
    "exp": (mpmath.exp, np.exp),
    "exp2": (lambda x: 2**x, np.exp2),
    "expm1": (mpmath.expm1, np.expm1),
    "log": (mpmath.log, np.log),
    "log2": (lambda x: mpmath.log(x, 2), np.log2),
    "log10": (mpmath.log10, np.log10),
    "log1p": (mpmath.log1p, np.log1p),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), lambda x: 1 / np.sqrt(x)),
    "sin": (mpmath.sin, np.sin),
    "cos": (mpmath.cos, np.cos),
    "tan": (mpmath.tan, np.tan),
    "asin": (mpmath.asin, np.arcsin),
    "acos": (mpmath.acos, np.arccos),
    "atan": (mpmath.atan, np.arctan),
    "sinh": (mpmath.sinh, np.sinh),
    "cosh": (mpmath.cosh, np.cosh),
    "tanh": (mpmath.tanh, np.tanh),
    "asinh": (mpmath.asinh, np.arcsinh),
    "acosh": (mpmath.acosh, np.arccosh),
    "atanh": (mpmath.atanh, np.arctanh),
    "erf": (mpmath.erf, np.vectorize(math.erf)),
    "lgamma": (
        lambda x: mpmath.loggamma(x).real,
        np.vectorize(lambda x: math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)),
    ),
    "pow": (mpmath.power, np.power),
    "atan2": (mpmath.atan2, np.arctan2),
}


@every_float
@pytest.mark.parametrize("name", LIBRARY)
@pytest.mark.sampled(18)
def test_library_functions_round_once(name, dtype):
    precise, plain = LIBRARY[name]
    inputs = operands(dtype, getattr(plain, "nin", 1), 300)
    near_whole_numbers = np.array(
        [n + sign * 2.0**-k for n in (1, 2) for sign in (1, -1) for k in range(5, 24)]
    )
    inputs[0, -76:] = near_whole_numbers.astype(dtype)
    wide = inputs.astype(np.float64)
    expected = plain(*wide)
    for i in np.flatnonzero(
        (abs(expected) < 1e60) & (abs(expected) > 1e-60) & (np.isfinite(wide) & (wide != 0)).all(0)
    ):
        with mpmath.workprec(200):
            value = precise(*map(mpmath.mpf, wide[:, i]))
        expected[i] = exact_float(Fraction(*mpmath.libmp.to_rational(value._mpf_)), dtype)
    assert_same_bits(run_op(name, *inputs), round_array(expected, dtype))


@every_float
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.sampled(6)
def test_comparisons_see_subnormals(name, dtype):
    a, b = operands(dtype, 2, 1000)
    assert_same_bits(run_op(name, a, b), getattr(operator, name)(a.astype(np.float64), b.astype(np.float64)))


def truncated(a, b):
    return exact_integer(Fraction(a, b), "trunc")


INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": truncated,
    "rem": lambda a, b: a - b * truncated(a, b),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "ceildiv": lambda a, b: -(-a // b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "maximum": max,
    "minimum": min,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "powi": lambda a, b: pow(a, b, 2**64) if b > 0 else a ** (b % 2) * (abs(a) == 1),
}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("name", INTEGER)
@pytest.mark.sampled(15)
def test_integers_wrap(name, dtype):
    a, b = operands(np.dtype(dtype), 2, 200)
    a = a[b != 0]
    b = b[b != 0]
    expected = [INTEGER[name](x, y) % 2**64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert_same_bits(run_op(name, a, b), np.array(expected, np.uint64).astype(dtype))
