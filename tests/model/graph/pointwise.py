"""What each scalar function gives, under its name in the `arith` and `math` dialects."""

import math
import operator

import mpmath
import numpy as np

from tests.model.graph.numbers import is_float, low_bits, rounded, signed, unsigned, whole, wide


def _in_float64(function):
    return lambda *xs: rounded(function(*map(wide, xs)), xs[0].dtype)


def _basic(function):
    """NumPy rounds these once in its own float types, and much faster than we do."""
    return lambda *xs: function(*xs) if xs[0].dtype.kind == "f" else _in_float64(function)(*xs)


def _each(function):
    return lambda *xs: wide(np.frompyfunc(function, len(xs), 1)(*xs))


def _on(reading, function):
    return lambda *xs: low_bits(function(*map(reading, xs)), xs[0].dtype)


def _lgamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _erfinv(x):
    return math.copysign(float(mpmath.erfinv(x)), x) if abs(x) <= 1 else math.nan


def _bessel_i0(x):
    return float(mpmath.besseli(0, x)) if abs(x) < 1000 else abs(x) * math.inf


def _maximum(a, b):
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a, b):
    return -_maximum(-a, -b)


def _ignoring_nan(choose):
    return lambda a, b: np.where(a != a, b, np.where(b != b, a, choose(a, b)))


def _exact(function):
    """For functions whose result always fits the operands' type."""
    return lambda *xs: np.asarray(function(*map(wide, xs))).astype(xs[0].dtype)


def _fma(a, b, c):
    if a.dtype == np.float64:
        return wide(a.astype(np.longdouble) * b + c)
    product, addend = wide(a) * wide(b), wide(c)
    total = np.asarray(product + addend)
    share = total - product
    lost = (product - (total - share)) + (addend - share)
    # An inexact sum moves to its odd neighbour, so that the second rounding sees which side it was on.
    moves = np.isfinite(lost) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return rounded(np.where(moves, np.nextafter(total, lost * np.inf), total), a.dtype)


def _with_sign(x, negative):
    top = unsigned(x).dtype.type(1 << (8 * x.itemsize - 1))
    return np.asarray(np.where(negative, unsigned(x) | top, unsigned(x) & ~top)).view(x.dtype)


def _is_negative(x):
    return signed(x) < 0


def _nonzero(divisor):
    if not np.all(divisor):
        raise ZeroDivisionError("integer division by zero")
    return divisor


def _remainder(a, b):
    return np.fmod(a, _nonzero(b))


def _integer_power(base, exponent):
    base, exponent = int(base), int(exponent)
    if exponent < 0 and abs(_nonzero(base)) != 1:
        return 0
    return pow(base, abs(exponent), 2**64)


def _shift_right_signed(x, count):
    return low_bits(signed(x) >> np.minimum(unsigned(count), 8 * x.itemsize - 1).astype(np.int8), x.dtype)


def _extended_product(reading):
    def multiply(a, b):
        product = np.asarray(reading(a).astype(object) * reading(b).astype(object), object)
        halves = (product, product >> (8 * a.itemsize))
        return tuple(low_bits(np.asarray(half % 2**64, np.uint64), a.dtype) for half in halves)

    return multiply


_LIBRARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    # np.power takes a lone exponent of 0.5 for a square root, which differs at -0 and -inf.
    "powf": np.float_power,
    "fpowi": np.float_power,
    "erf": _each(math.erf),
    "erfinv": _each(_erfinv),
    "lgamma": _each(_lgamma),
    "cyl_bessel_i0": _each(_bessel_i0),
    "hypot": lambda x, y, *z: np.hypot(np.hypot(x, y), *z) if z else np.hypot(x, y),
    # A finite exponent is held within float64's range, so that 0 * 2**5000 stays 0.
    "ldexp": lambda x, y: x * np.exp2(np.where(np.isinf(y), y, np.clip(y, -1000, 1000))),
    "ilogb": lambda x: np.floor(np.log2(np.abs(x))),
}

FUNCTIONS = {
    **{name: _in_float64(function) for name, function in _LIBRARY.items()},
    "addf": _basic(np.add),
    "subf": _basic(np.subtract),
    "mulf": _basic(np.multiply),
    "divf": _basic(np.divide),
    "sqrt": _basic(np.sqrt),
    "fma": _fma,
    "remf": _exact(np.fmod),
    "maximumf": _exact(_maximum),
    "minimumf": _exact(_minimum),
    "maxnumf": _exact(_ignoring_nan(_maximum)),
    "minnumf": _exact(_ignoring_nan(_minimum)),
    "floor": _exact(np.floor),
    "ceil": _exact(np.ceil),
    "trunc": _exact(np.trunc),
    "roundeven": _exact(np.rint),
    "round": _exact(lambda x: whole(x, "round")),
    "negf": lambda x: _with_sign(x, ~_is_negative(x)),
    "absf": lambda x: _with_sign(x, False),
    "copysign": lambda x, y: _with_sign(x, _is_negative(y)),
    "signbit": _is_negative,
    "nextafter": np.nextafter,
    "isinf": lambda x: np.isinf(wide(x)),
    "isnan": lambda x: np.isnan(wide(x)),
    "isfinite": lambda x: np.isfinite(wide(x)),
    "addi": _on(unsigned, np.add),
    "subi": _on(unsigned, np.subtract),
    "muli": _on(unsigned, np.multiply),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "absi": _on(signed, np.abs),
    "maxsi": _on(signed, np.maximum),
    "minsi": _on(signed, np.minimum),
    "maxui": _on(unsigned, np.maximum),
    "minui": _on(unsigned, np.minimum),
    "divsi": _on(signed, lambda a, b: (a - _remainder(a, b)) // b),
    "divui": _on(unsigned, lambda a, b: a // _nonzero(b)),
    "floordivsi": _on(signed, lambda a, b: a // _nonzero(b)),
    "ceildivsi": _on(signed, lambda a, b: a // _nonzero(b) + (a % b != 0)),
    "ceildivui": _on(unsigned, lambda a, b: a // _nonzero(b) + (a % b != 0)),
    "remsi": _on(signed, _remainder),
    "remui": _on(unsigned, _remainder),
    # MLIR leaves a shift by the width or more open; here it shifts every bit out.
    "shli": _on(unsigned, np.left_shift),
    "shrui": _on(unsigned, np.right_shift),
    "shrsi": _shift_right_signed,
    "ipowi": _on(signed, lambda a, b: np.asarray(np.frompyfunc(_integer_power, 2, 1)(a, b), np.uint64)),
    "mulsi_extended": _extended_product(signed),
    "mului_extended": _extended_product(unsigned),
    "select": np.where,
}
FUNCTIONS |= {
    "maxf": FUNCTIONS["maximumf"],
    "minf": FUNCTIONS["minimumf"],
    "mulext": FUNCTIONS["mulsi_extended"],
    "mulextui": FUNCTIONS["mului_extended"],
}


def scalar_function(name, *operands):
    result = FUNCTIONS[name](*map(np.asarray, operands))
    return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)


# The `fun` of an elemwise op, where its name is not the scalar's: (on floats, on integers).
_FUNS = {
    "add": ("addf", "addi"),
    "sub": ("subf", "subi"),
    "mul": ("mulf", "muli"),
    "div": ("divf", "divsi"),
    "div_unsigned": (None, "divui"),
    "max_signed": ("maximumf", "maxsi"),
    "min_signed": ("minimumf", "minsi"),
    "max_unsigned": ("maximumf", "maxui"),
    "min_unsigned": ("minimumf", "minui"),
    "max": ("maximumf", "maxsi"),
    "min": ("minimumf", "minsi"),
    "abs": ("absf", "absi"),
    "mod": ("remf", "remsi"),
    "modui": ("remf", "remui"),
    "vand": (None, "andi"),
    "vor": (None, "ori"),
    "vxor": (None, "xori"),
    "powi": (None, "ipowi"),
}


def elemwise(fun, *xs):
    x = xs[0]
    if fun in ("rec", "reciprocal"):
        return elemwise("div", np.ones((), x.dtype), x)
    if fun == "relu":
        return elemwise("max", np.zeros((), x.dtype), x)
    if fun == "square":
        return elemwise("mul", x, x)
    if fun == "vnot":
        return np.asarray(~x)
    if x.dtype == bool and fun in ("add", "mul"):
        fun = "vor" if fun == "add" else "vand"
    return scalar_function(_FUNS.get(fun, (fun, fun))[not is_float(x.dtype)], *xs)


def compare(predicate, a, b):
    """By a predicate of `arith.cmpf` or `arith.cmpi`."""
    if not is_float(a.dtype):
        reading = unsigned if predicate[0] == "u" else signed
        return np.asarray(getattr(operator, predicate[-2:])(reading(a), reading(b)))
    a, b = wide(a), wide(b)
    unordered = np.asarray((a != a) | (b != b))
    constants = {"ord": ~unordered, "uno": unordered, "true": True, "false": False}
    if predicate in constants:
        return np.broadcast_to(constants[predicate], unordered.shape)
    return np.where(unordered, predicate[0] == "u", getattr(operator, predicate[1:])(a, b))


def vector_compare(fun, a, b):
    """By a `compare_fn` of HFusion."""
    if is_float(a.dtype):
        return compare("une" if fun == "vne" else "o" + fun[-2:], a, b)
    return compare(fun[1:], a, b)
