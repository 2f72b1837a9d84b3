"""Draws random numbers that are the same on every machine.

NumPy promises the same stream only of its bit generators, and `log` and `cos` differ between machines.
So values come from raw bits through nothing but correctly rounded arithmetic.
"""

import math
from collections.abc import Callable

import numpy as np

from npujax.golden.numbers import Array

Source = np.random.PCG64

_LN2 = 0.6931471805599453


def _unit(raw: Array) -> Array:
    """Return floats from 0 to below 1, made of the top 53 of each 64 raw bits."""
    return (raw >> np.uint64(11)).view(np.int64) * 2.0**-53


def _log(x: Array) -> Array:
    fraction, exponent = np.frexp(x)
    z = (fraction - 1) / (fraction + 1)
    return exponent * _LN2 + z * np.polyval([2 / n for n in range(17, 0, -2)], z * z)


def _exp(x: Array) -> Array:
    """Return exp(x), for x up to 0."""
    x = np.maximum(x, -800)
    exponent = np.rint(x / _LN2)
    series = np.polyval([1 / math.factorial(n) for n in range(13, -1, -1)], x - exponent * _LN2)
    return np.ldexp(series, exponent.astype(np.int32))


def uniform(source: Source, count: int, low: float, high: float) -> Array:
    share = _unit(source.random_raw(count))
    return low * (1 - share) + high * share  # high - low may overflow


def normal(source: Source, count: int, mean: float = 0, sigma: float = 1) -> Array:
    """Draw by Box and Muller's transform, with series for the logarithm and the sine."""
    u, v = _unit(source.random_raw(2 * count)).reshape(count, 2).T
    angle = (v - 0.5) * math.pi
    sine = angle * np.polyval([1 / math.factorial(n) for n in range(13, 0, -2)], -(angle * angle))
    return mean + sigma * (np.sqrt(np.abs(2 * _log(1 - u))) * sine)


def laplace(source: Source, count: int, mean: float, scale: float) -> Array:
    u, v = _unit(source.random_raw(2 * count)).reshape(count, 2).T
    return mean + scale * (_log(1 - u) - _log(1 - v))


def triangular(source: Source, count: int, low: float, peak: float, high: float) -> Array:
    """Draw a mix of the lesser and the greater of two uniform numbers, weighted by where the peak lies."""
    u, v = _unit(source.random_raw(2 * count)).reshape(count, 2).T
    lesser = np.minimum(u, v)
    greater = np.maximum(u, v)
    return low * (1 - greater) + peak * (greater - lesser) + high * lesser


def beta(source: Source, count: int, a: float, b: float) -> Array:
    return _sigmoid(_log_of_gamma(source, count, a) - _log_of_gamma(source, count, b))


def _log_of_gamma(source: Source, count: int, shape: float) -> Array:
    """Draw logarithms of gamma variates, by Marsaglia and Tsang's method. Small variates would underflow."""
    d = shape + 2 / 3
    logarithms = np.empty(count)
    missing = np.arange(count)
    while missing.size:
        x = normal(source, missing.size)
        root = 1 + x / math.sqrt(9 * d)
        cube = np.maximum(root * root * root, 2.0**-1000)
        threshold = x * x / 2 + d - d * cube + d * _log(cube)
        is_kept = (root > 0) & (_log(1 - uniform(source, missing.size, 0, 1)) < threshold)
        logarithms[missing[is_kept]] = _log(d * cube[is_kept])
        missing = missing[~is_kept]
    return logarithms + _log(1 - uniform(source, count, 0, 1)) / shape


def _sigmoid(x: Array) -> Array:
    small = _exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _tanh(x: Array) -> Array:
    small = _exp(-2 * np.abs(x))
    return np.sign(x) * (1 - small) / (1 + small)


def _softmax(x: Array) -> Array:
    """Return the softmax over the whole tensor, as msOpST takes it."""
    powers = _exp(x - x.max(initial=-np.inf))
    return powers / math.fsum(powers)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "softmax": _softmax,
    "tanh": _tanh,
}
