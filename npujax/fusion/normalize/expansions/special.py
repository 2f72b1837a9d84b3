"""The rules of `hfusion-normalize-ops` for erf, erfinv, lgamma, the Bessel function I0, and hypot.

These are the compiler's approximations, op for op, so that compiled mode has the same errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from npujax.fusion.normalize.expansions.series import clamped, horner
from npujax.fusion.normalize.terms import Operand, Site, Term
from npujax.ops.dtypes import BF16, F16, F32, I32


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split()))


_ERF_NUMERATOR = (0.053443748819, 7.5517016694, 101.62808918, 1393.8061484, 5063.791506, 29639.384698)
_ERF_DENOMINATOR = (31.212858877, 398.56963806, 3023.124815, 13243.365831, 26267.224157)
_ERFINV_CENTRAL = _numbers("""
    2.81022636e-08 3.43273939e-07 -3.5233877e-06 -4.39150654e-06 0.00021858087 -0.00125372503
    -0.00417768164 0.246640727 1.50140941""")
_ERFINV_TAIL = _numbers("""
    -0.000200214257 0.000100950558 0.00134934322 -0.00367342844 0.00573950773 -0.0076224613
    0.00943887047 1.00167406 2.83297682""")
# The Lanczos approximation with g = 7.
_LANCZOS = _numbers("""
    676.5203681218851 -1259.1392167224028 771.3234287776531 -176.6150291621406 12.507343278686905
    -0.13857109526572012 9.984369578019572e-6 1.5056327351493116e-7""")
# Chebyshev series of exp(-x) I0(x) up to 8, and of sqrt(x) exp(-x) I0(x) beyond.
_BESSEL_NEAR = _numbers("""
    -4.41534164648e-18 3.33079451882e-17 -2.43127984655e-16 1.71539128556e-15 -1.16853328780e-14
    7.67618549860e-14 -4.85644678311e-13 2.95505266313e-12 -1.72682629144e-11 9.67580903537e-11
    -5.18979560164e-10 2.65982372468e-9 -1.30002500999e-8 6.04699502254e-8 -2.67079385394e-7
    1.11738753912e-6 -4.41673835846e-6 1.64484480707e-5 -5.75419501008e-5 1.88502885096e-4
    -5.76375574539e-4 1.63947561694e-3 -4.32430999505e-3 1.05464603946e-2 -2.37374148059e-2
    4.93052842397e-2 -9.49010970480e-2 1.71620901522e-1 -3.04682672343e-1 6.76795274409e-1""")
_BESSEL_FAR = _numbers("""
    -7.23318048787e-18 -4.83050448594e-18 4.46562142030e-17 3.46122286770e-17 -2.82762398052e-16
    -3.42548561968e-16 1.77256013306e-15 3.81168066935e-15 -9.55484669883e-15 -4.15056934729e-14
    1.54008621752e-14 3.85277838274e-13 7.18012445138e-13 -1.79417853151e-12 -1.32158118404e-11
    -3.14991652796e-11 1.18891471078e-11 4.94060238822e-10 3.39623202571e-9 2.26666899050e-8
    2.04891858947e-7 2.89137052083e-6 6.88975834692e-5 3.36911647826e-3 8.04490411014e-1""")


def erf(x: Term) -> Term:
    x = clamped(x, 3.92)
    square = x * x
    numerator = x * horner(square * _ERF_NUMERATOR[0], square, _ERF_NUMERATOR[1:])
    return numerator / horner(square, square, _ERF_DENOMINATOR)


def erfinv(x: Term) -> Term:
    site = x.site
    depth = (x * x * -1 + 1).apply("log") * -1
    is_central = depth < 5
    offset = is_central.choose(depth + -2.5, depth.apply("sqrt") + -3)
    coefficients = (
        is_central.choose(site.scalar(central, F32), tail)
        for central, tail in zip(_ERFINV_CENTRAL, _ERFINV_TAIL, strict=True)
    )
    result = reduce(lambda total, coefficient: total * offset + coefficient, coefficients) * x
    return abs(x).equals(1).choose(x * math.inf, result)


def lgamma(x: Term) -> Term:
    is_reflected = x < 0.5
    z = is_reflected.choose(-x, x - 1)
    size = abs(x)
    series = x.site.scalar(1, F32)
    for k, coefficient in enumerate(_LANCZOS, 1):
        series = series + coefficient / (z + k)
    t = 7.5 + z
    log_t = math.log(7.5) + (z / 7.5).apply("log1p")
    stirling = (z + 0.5 - t / log_t) * log_t
    log_series = series.apply("log")
    direct = math.log(2 * math.pi) / 2 + stirling + log_series

    fraction = size - size.apply("floor")
    fraction = (fraction > 0.5).choose(1 - fraction, fraction)
    log_sine = (math.pi * fraction).apply("sin").apply("log")
    reflected = math.log(math.pi) - log_sine - direct
    result = is_reflected.choose((abs(log_sine) < math.inf).choose(reflected, -log_sine), direct)
    return (size >= math.inf).choose(x.filled(math.inf), result)


def _chebyshev(x: Term, coefficients: Sequence[float]) -> Term:
    """Sum a Chebyshev series by Clenshaw's recurrence."""
    newest = x * coefficients[0] + coefficients[1]
    previous: Operand = coefficients[0]
    for coefficient in coefficients[2:]:
        oldest, previous, newest = previous, newest, x * newest - previous + coefficient
    return (newest - oldest) * 0.5


def bessel_i0(x: Term) -> Term:
    size = abs(x)
    if_near = _chebyshev(size * 0.5 - 2, _BESSEL_NEAR)
    is_near = size <= 8
    far = is_near.choose(8, size)
    scaled = is_near.choose(if_near, _chebyshev(32 / far - 2, _BESSEL_FAR) / far.apply("sqrt"))
    return size.apply("exp") * scaled


def hypot(site: Site) -> Term | None:
    sides = site.inputs
    dtype = site.dtype
    if dtype not in (F32, F16, BF16) or (dtype == BF16 and len(sides) > 2):
        return None
    sides = sides if dtype == F32 else [side.to(F32, "round") for side in sides]
    site.sizes_from = sides[0].value
    sizes = [abs(side) for side in sides]
    any_infinite = sizes[0].equals(math.inf) | sizes[1].equals(math.inf)
    any_nan = ~sides[0].equals(sides[0]) | ~sides[1].equals(sides[1])
    for side, size in zip(sides[2:], sizes[2:], strict=True):
        any_infinite = any_infinite | size.equals(math.inf)
        any_nan = any_nan | ~side.equals(side)
    length = _plain_length(sizes) if dtype == F16 else _scaled_length(sizes, is_bf16=dtype == BF16)
    length = any_infinite.choose(math.inf, any_nan.choose(math.nan, length))
    if dtype == BF16:
        bits = length.bits_as(I32)
        length = ((bits + (0x7FFF + (bits.apply("shrui", 16) & 1))) & -0x10000).bits_as(F32)
    return length if dtype == F32 else length.to(dtype)


def _sum_of(term: Callable[[Term], Term], sizes: Sequence[Term]) -> Term:
    return reduce(Term.__add__, map(term, sizes))


def _plain_length(sizes: Sequence[Term]) -> Term:
    return _sum_of(lambda size: size * size, sizes).apply("sqrt")


def _scaled_length(sizes: Sequence[Term], *, is_bf16: bool) -> Term:
    longest = reduce(lambda a, b: (a > b).choose(a, b), sizes)
    is_zero = longest.equals(0)
    divisor = is_zero.choose(1, longest)

    def share(size: Term) -> Term:
        is_longest = size.equals(longest)
        ratio = size / divisor
        return is_zero.choose(0, is_longest.choose(1, ratio * ratio))

    total = _sum_of(share, sizes)
    root = total.apply("sqrt")
    if not is_bf16:
        return longest * root
    plain = _plain_length(sizes)
    limits = np.finfo(np.float32)
    squares_fit = (longest >= math.sqrt(limits.tiny)) & (longest <= math.sqrt(float(limits.max) / len(sizes)))
    root = (is_zero | root.equals(0)).choose(root, (root + total / root) * 0.5)
    return squares_fit.choose(plain, longest * root)
