"""Derives the polynomials in `npujax/ops/series/coefficients.py`: `python -m bench.conformance.coefficients`.

Each is a least-squares fit of the relative error at Chebyshev nodes, which comes near the best possible.
"""

from collections.abc import Callable

import mpmath
from mpmath import ln2, mpf, pi, sqrt

NODES = 60
Polynomial = list[mpf]  # lowest power first


def value(polynomial: Polynomial, x: mpf) -> mpf:
    return sum(coefficient * x**power for power, coefficient in enumerate(polynomial))


def fitted(
    function: Callable[[mpf], mpf], low: float, high: float, degree: int, divisor_degree: int = 0
) -> tuple[Polynomial, Polynomial, mpf]:
    """Return the numerator, the divisor and the greatest relative error of a rational function."""
    xs = [low + (high - low) * (1 + mpmath.cospi(mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    points = [(x, function(x)) for x in xs]
    divisor = [mpf(1)]
    for _ in range(5):  # each round weighs the equations by the last round's divisor
        rows = []
        sides = []
        for x, y in points:
            powers = [x**power for power in range(degree + 1)]
            divisor_powers = [-y * x**power for power in range(1, divisor_degree + 1)]
            weight = 1 / (y * value(divisor, x))
            rows.append([weight * term for term in powers + divisor_powers])
            sides.append(weight * y)
        solution = list(mpmath.lu_solve(mpmath.matrix(rows), mpmath.matrix(sides)))
        numerator = solution[: degree + 1]
        divisor = [mpf(1), *solution[degree + 1 :]]
    return numerator, divisor, max(abs(value(numerator, x) / value(divisor, x) / y - 1) for x, y in points)


# The function, its interval and the degrees. In all but the last two, the variable is a square.
FITS = {
    "SINE": (lambda z: (mpmath.sinpi(sqrt(z) / 2) / sqrt(z) - pi / 2) / z, 0, 0.51**2, 6),
    "COSINE": (lambda z: (mpmath.cospi(sqrt(z) / 2) - 1) / z, 0, 0.51**2, 6),
    "ERF": (lambda z: mpmath.erf(sqrt(z)) / sqrt(z), 0, 3.9375**2, 10, 11),
    "TANH": (lambda z: mpmath.tanh(sqrt(z)) / sqrt(z), 0, 9.125**2, 7, 7),
    "LOG": (lambda z: (2 * mpmath.atanh(sqrt(z)) / sqrt(z) - 2) / z, 0, 0.1716**2, 7),
    "LOG2": (lambda z: (mpmath.atanh(sqrt(z) * ln2 / 2) / (sqrt(z) * ln2 / 2) - 1) / z, 0, 0.4952**2, 7),
    "EXP": (lambda x: (mpmath.expm1(x) - x) / x**2, -0.35, 0.35, 10),
    "EXP2": (lambda x: (2**x - 1 - x * ln2) / x**2, -0.51, 0.51, 10),
}


def main() -> None:
    mpmath.mp.prec = 300
    for name, arguments in FITS.items():
        numerator, divisor, error = fitted(*arguments)
        print(f"# relative error 2**{float(mpmath.log(error, 2)):.1f}")
        print(f"{name} = {tuple(map(float, numerator))}")
        if len(divisor) > 1:
            print(f"{name}_DIVISOR = {tuple(map(float, divisor))}")


if __name__ == "__main__":
    main()
