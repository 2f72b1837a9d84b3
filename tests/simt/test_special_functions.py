"""The newest scalar functions of `pl.simt`: their values, special values, slopes and intervals."""

import itertools
import math

import jax
import ml_dtypes
import mpmath
import numpy as np
import pytest

import npujax
from npujax.ops.chip import Chip
from npujax.ops.dtypes import F32
from npujax.ops.elementwise import OPS
from npujax.ops.intervals import functions as on_intervals
from npujax.ops.intervals.values import Interval
from tests.simt.build import run, simt_kernel
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INF = math.inf
NAN = math.nan


def quantile(p):
    with mpmath.workprec(400):
        return mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1)


def norm(*components):
    return mpmath.norm(components)


# For each function: mpmath's version, and the range of its operands.
SMOOTH = {
    "erf": (mpmath.erf, -4, 4),
    "erfc": (mpmath.erfc, -4, 10.1),
    "erfcx": (lambda x: mpmath.exp(x * x) * mpmath.erfc(x), -9, 60),
    "erfinv": (mpmath.erfinv, -0.999, 0.999),
    "erfcinv": (lambda x: -quantile(x / 2) / mpmath.sqrt(2), 0.001, 1.999),
    "normcdf": (mpmath.ncdf, -14, 5),
    "normcdfinv": (quantile, 0.001, 0.999),
    "tgamma": (mpmath.gamma, -12, 30),
    "lgamma": (lambda x: mpmath.log(abs(mpmath.gamma(x))), -12, 30),
    "cyl_bessel_i0": (lambda x: mpmath.besseli(0, x), -40, 40),
    "cyl_bessel_i1": (lambda x: mpmath.besseli(1, x), -40, 40),
    "j0": (mpmath.j0, -50, 50),
    "j1": (mpmath.j1, -50, 50),
    "y0": (lambda x: mpmath.bessely(0, x), 0.01, 50),
    "y1": (lambda x: mpmath.bessely(1, x), 0.01, 50),
    "jn": (lambda n, x: mpmath.besselj(int(n), x), -50, 50),
    "yn": (lambda n, x: mpmath.bessely(int(n), x), 2, 50),
    "pow": (mpmath.power, 0.1, 9),
    "hypot": (norm, -9, 9),
    "rhypot": (lambda *x: 1 / norm(*x), -9, 9),
    "norm3d": (norm, -9, 9),
    "rnorm3d": (lambda *x: 1 / norm(*x), -9, 9),
    "norm4d": (norm, -9, 9),
    "rnorm4d": (lambda *x: 1 / norm(*x), -9, 9),
    "fdim": (lambda a, b: max(a - b, 0), -9, 9),
    "remainder": (lambda a, b: a - b * mpmath.nint(a / b), -9, 9),
}
ARITY = dict.fromkeys(("jn", "yn", "pow", "hypot", "rhypot", "fdim", "remainder"), 2)
ARITY |= {"norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}

# Operands, and then the result. They are from C's annex F, and the vendor's pages.
SPECIAL = {
    "erf": [(-0.0, -0.0), (INF, 1), (-INF, -1)],
    "erfc": [(-0.0, 1), (INF, 0), (-INF, 2), (11, 0)],
    "erfcx": [(0, 1), (INF, 0), (-INF, INF), (-30, INF)],
    "erfinv": [(-0.0, -0.0), (1, INF), (-1, -INF), (1.5, NAN), (-INF, NAN)],
    "erfcinv": [(0, INF), (2, -INF), (1, 0), (-1, NAN), (2.5, NAN)],
    "normcdf": [(0, 0.5), (INF, 1), (-INF, 0)],
    "normcdfinv": [(0, -INF), (1, INF), (0.5, 0), (-0.5, NAN), (INF, NAN)],
    "tgamma": [
        (0, INF),
        (-0.0, -INF),
        (-3, NAN),
        (-INF, NAN),
        (INF, INF),
        (6, 120),
        (40, INF),
        (-60.5, -0.0),
    ],
    "lgamma": [(0, INF), (-3, INF), (INF, INF), (-INF, INF), (1, 0), (2, 0)],
    "cyl_bessel_i0": [(0, 1), (INF, INF), (-INF, INF), (1000, INF)],
    "cyl_bessel_i1": [(-0.0, -0.0), (0, 0), (INF, INF), (-INF, -INF)],
    "j0": [(0, 1), (INF, 0), (-INF, 0)],
    "j1": [(0, 0), (-0.0, -0.0), (INF, 0), (-INF, -0.0), (2**-140, 2**-141)],
    "y0": [(0, -INF), (-0.0, -INF), (INF, 0), (-1, NAN), (-INF, NAN)],
    "y1": [(0, -INF), (INF, 0), (-1, NAN), (2**-140, -INF)],
    "jn": [(-1, 1, NAN), (0, 0, 1), (3, 0, 0), (4, INF, 0), (4, -INF, 0), (2, 2**-70, 2**-143), (900, 1, 0)],
    "yn": [(-1, 1, NAN), (3, 0, -INF), (3, INF, 0), (3, -1, NAN), (900, 1, -INF)],
    "pow": [(NAN, 0, 1), (1, NAN, 1), (-1, INF, 1), (-2, 0.5, NAN), (-0.0, -3, -INF), (-INF, 2, INF)],
    "hypot": [(INF, NAN, INF), (NAN, -INF, INF), (-0.0, 0, 0), (3 * 2**-149, 4 * 2**-149, 5 * 2**-149)],
    "rhypot": [(NAN, INF, 0), (0, -0.0, INF), (0, 2.0**127, 2.0**-127)],
    "norm3d": [(NAN, 1, -INF, INF), (0, 0, 0, 0), (2.0**100, 2.0**101, 2.0**101, 3 * 2.0**100)],
    "rnorm3d": [(INF, NAN, 1, 0), (0, 0, 0, INF)],
    "norm4d": [(1, NAN, 1, INF, INF), (1, 1, 1, -1, 2)],
    "rnorm4d": [(1, INF, NAN, 1, 0), (0, 0, 0, 0, INF)],
    "fdim": [(1, 1, 0), (-0.0, 0, 0), (INF, INF, 0), (1, NAN, NAN), (INF, 1, INF)],
    "remainder": [
        (5, 2, 1),
        (7, 2, -1),
        (-4, 2, -0.0),
        (1, 0, NAN),
        (INF, 1, NAN),
        (3, INF, 3),
        (2.0**100, 3, 1),
    ],
}
FAR = {  # operands beyond the usual range
    "erfcx": [1e30],
    "erfcinv": [1e-40, 1 + 2**-23],
    "normcdfinv": [1e-40, 1 - 2**-24],
    "erfinv": [1e-20, 1 - 2**-24],
    "j0": [2.4048256, 24.9, 25.1, 1e30],
    "j1": [3.831706, 1e-10, -1e9],
    "y0": [0.89357697, 1e-40, 1e20],
    "y1": [2.1971413, 1e-30, 1e6],
}


def operands_for(name, count):
    _, low, high = SMOOTH[name]
    rng = np.random.default_rng(list(name.encode()))
    rows = rng.uniform(low, high, (ARITY.get(name, 1), count))
    if name in ("jn", "yn"):
        rows[0] = rng.integers(0, 40 if name == "jn" else 20, count)
    return rows.astype(np.float32)


def precise(name, operands):
    with mpmath.workprec(120):
        return np.array([float(SMOOTH[name][0](*map(mpmath.mpf, each))) for each in operands.T.tolist()])


def call_of(name):
    operands = [f"x[{number}, t]" for number in range(ARITY.get(name, 1))]
    if name in ("jn", "yn"):
        operands[0] = "simt.cast(x[0, t], pl.DT_INT32)"
    return f"out[t] = simt.{name}({', '.join(operands)})"


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(3)
def test_values_and_special_values(name):
    usual = operands_for(name, 40)
    if name in FAR:
        usual = np.concatenate([usual, np.float32([FAR[name]])], axis=1)
    *special, special_results = np.float32([*SPECIAL[name], (*usual[:-1, 0], NAN, NAN)]).T
    x = np.concatenate([usual, special], axis=1)
    out = run(call_of(name), x.shape[1], x=x, out=np.zeros(x.shape[1], np.float32))["out"]
    np.testing.assert_array_max_ulp(out[: usual.shape[1]], precise(name, usual).astype(np.float32), 1)
    assert_same_bits(out[usual.shape[1] :], special_results)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(1)
def test_slopes(name):
    x = operands_for(name, 6)
    if name in ("jn", "yn"):
        x[0, 0] = 0
    out = np.zeros(6, np.float32)
    function = npujax.as_function(simt_kernel(call_of(name), 6, x=x, out=out))
    slopes = jax.grad(lambda x: function(x, out)["out"].sum())(x)[-1]
    with mpmath.workprec(120):
        expected = [
            mpmath.diff(lambda last, first=first: SMOOTH[name][0](*first, last), last, h=1e-12)
            for *first, last in (map(mpmath.mpf, each) for each in x.T.tolist())
        ]
    np.testing.assert_allclose(slopes, np.float32(expected), rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(3)
def test_an_interval_holds_the_values_between_its_ends(name):
    """The intervals are wide, so that many hold a turning point or a pole. The values were tested above."""
    high = SMOOTH[name][-1]
    rng = np.random.default_rng(1)
    lows = operands_for(name, 300).astype(np.float64)
    highs = np.minimum(lows + rng.choice([0, 1e-3, 0.3, 2], lows.shape), high)
    if name in ("jn", "yn"):
        highs[0] = lows[0]
    inside = lows + (highs - lows) * rng.random((50, *lows.shape))
    with jax.enable_x64(True):
        bounds = jax.jit(
            lambda a, b: on_intervals._float_result(OPS[name], F32, Chip(), *map(Interval, a, b))
        )
        least, greatest = bounds(lows, highs)
        values = jax.jit(OPS[name].real)(*inside.swapaxes(0, 1))
        assert ((least <= values) & (values <= greatest)).all()
        is_point = (lows == highs).all(0)
        assert (greatest - least <= 2e-3 * abs(values[0]) + 2e-5)[is_point].all()


def signed(number, bits):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def low_24(number, dtype):
    return signed(number, 24) if dtype == np.int32 else number % 2**24


def byte_perm(a, b, c):
    pool = a.to_bytes(4, "little") + b.to_bytes(4, "little")
    return int.from_bytes([pool[c >> 4 * k & 7] for k in range(4)], "little")


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.sampled(2)
def test_integer_functions(dtype):
    info = np.iinfo(dtype)
    bits = info.bits
    calls = {}
    if info.min:
        calls["clz(a)"] = lambda a, b: bits - (a % 2**bits).bit_length()
        calls["ffs(value=a)"] = lambda a, b: (a & -a).bit_length()
    else:
        calls["brev(a)"] = lambda a, b: int(f"{a:0{bits}b}"[::-1], 2)
    if bits == 32:
        wrap = (lambda n: signed(n, 32)) if info.min else (lambda n: n % 2**32)
        calls["mul24(a, c)"] = lambda a, b: wrap(low_24(a, dtype) * low_24(b, dtype))
        calls["mul_i32_to_i64(a, c)"] = lambda a, b: a * b
        calls["hadd(a, c)"] = lambda a, b: (a + b) // 2
        calls["rhadd(a, c)"] = lambda a, b: (a + b + 1) // 2
        calls["sad(a, c, 4000000000)"] = lambda a, b: (abs(a - b) + 4000000000) % 2**32
    if dtype == np.uint32:
        calls["byte_perm(a, c, a ^ c)"] = lambda a, b: byte_perm(a, b, a ^ b)
    rng = np.random.default_rng(0)
    numbers = [0, 1, 8, info.min, info.max, *rng.integers(info.min, info.max, 6, dtype).tolist()]
    pairs = list(itertools.product(numbers, repeat=2))
    lines = [f"out[{row}, t] = simt.{call}" for row, call in enumerate(calls)]
    arrays = {"x": np.array(pairs, dtype), "out": np.zeros((len(calls), len(pairs)), np.int64)}
    simt_kernel("\n".join(["a, c = x[t, 0], x[t, 1]", *lines]), len(pairs), **arrays)(**arrays)
    for (call, function), got in zip(calls.items(), arrays["out"].tolist(), strict=True):
        assert got == [signed(function(*pair), 64) for pair in pairs], call


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.sampled(1)
def test_unordered_comparisons_and_fma_relu(dtype):
    a, b = np.array(list(itertools.product([-2, -0.0, 0, 1.5, INF, NAN], repeat=2))).T
    tests = {"equ": a == b, "leu": a <= b, "geu": a >= b, "ltu": a < b, "gtu": a > b}
    lines = [f"out[{row}, t] = simt.{name}(a[t], c[t])" for row, name in enumerate(tests)]
    body = "\n".join([*lines, "fused[t] = simt.fma_relu(a[t], c[t], 1.0)"])
    got = run(
        body, 36, a=a.astype(dtype), c=b.astype(dtype), out=np.zeros((5, 36), bool), fused=np.zeros(36, dtype)
    )
    np.testing.assert_array_equal(got["out"], np.array([*tests.values()]) | np.isnan(a) | np.isnan(b))
    assert_same_bits(got["fused"], np.maximum(a * b + 1, 0).astype(dtype))


def test_scaling_saturation_and_rounding_to_i64():
    x = np.float32([1.5, -2.5, 0.25, 3e38, -3e38, 2**-149, -0.0, INF, NAN])
    n = np.int32([-149, -(2**31), 2**31 - 1, -270, 1, 270, 5, -(2**31), 0])
    body = """
        out[0, t] = simt.ldexp(x[t], n[t])
        out[1, t] = simt.scalbn(x[t], n[t] * 1024)
        out[2, t] = simt.saturate(x[t])
        whole[0, t] = simt.rint(x[t], dtype=pl.DT_INT64)
        whole[1, t] = simt.round(x[t], dtype=pl.DT_INT64)
    """
    got = run(body, 9, x=x, n=n, out=np.zeros((3, 9), np.float32), whole=np.zeros((2, 9), np.int64))
    assert_same_bits(got["out"][0], np.ldexp(x, n))
    assert_same_bits(got["out"][1], np.ldexp(x, 1024 * np.sign(n)))
    assert_same_bits(got["out"][2], np.float32([1, 0, 0.25, 1, 0, 2**-149, 0, 1, 0]))
    rest = [0, 2**63 - 1, -(2**63), 0, 0, 2**63 - 1, 0]
    assert got["whole"].tolist() == [[2, -2, *rest], [2, -3, *rest]]
