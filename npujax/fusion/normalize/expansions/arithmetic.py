"""The rules of `hfusion-normalize-ops` for arithmetic, logic, shifts and comparisons.

The vector unit lacks many of these for some types, so the compiler builds them from others. Several are
inexact: integer division, for example, is done in f32. A rule returns None where it does not apply.
"""

from __future__ import annotations

from npujax.fusion.normalize.expansions.exponentials import is_nan
from npujax.fusion.normalize.expansions.series import is_one_constant_element
from npujax.fusion.normalize.terms import Site, Term
from npujax.ops.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, DType


def constant_behind(x: Term) -> Term:
    """Return the value behind any fills and casts. Like the compiler, this ignores what the casts do."""
    while source := x.source("linalg.fill", "hfusion.cast"):
        x = source
    return x


def with_scalar_constants(site: Site) -> list[Term] | None:
    """Replace each operand that is a constant tensor of one element by a scalar."""
    if not any(map(is_one_constant_element, site.inputs)):
        return None
    return site.clone([x.first_element() if is_one_constant_element(x) else x for x in site.inputs])


def broadcast_as_fill(site: Site) -> Term | None:
    (x,) = site.inputs
    return site.fill(x.first_element(), site.out) if is_one_constant_element(x) else None


def negation(site: Site) -> Term:
    return site.inputs[0].apply("mul", -1, out=site.out)


def scalar_minus_tensor(site: Site) -> Term | None:
    scalar, tensor = site.inputs
    if scalar.is_tensor or not tensor.is_tensor:
        return None
    return scalar.apply("add", tensor * site.scalar(-1, scalar.dtype), out=site.out)


def _is_scalar_one(x: Term) -> bool:
    return not x.is_tensor and x.number == 1


def _denominator(x: Term) -> Term | None:
    """Return y if `x` is 1 / y."""
    division = x.made_by("linalg:div")
    if division and _is_scalar_one(x.site.term(division.inputs[0])):
        return x.site.term(division.inputs[1])
    return x.source("hfusion:rec")


def times_reciprocal(site: Site) -> Term | None:
    """Turn x * (1 / y) into x / y."""
    for factor, other in (site.inputs, site.inputs[::-1]):
        denominator = _denominator(factor)
        if denominator:
            if not site.dtype.is_float:
                site.warn("x * (1 / y) becomes x / y, although the integer 1 / y is 0 for |y| > 1")
            return other.apply("div", denominator, out=site.empty(site.out))
    return None


def one_over(site: Site) -> Term | None:
    one, x = site.inputs
    is_reciprocal = one.dtype.is_float and one.dtype not in (F32, BF16) and _is_scalar_one(one)
    return x.apply("rec", out=site.out) if is_reciprocal else None


def reciprocal_in_f32(site: Site) -> Term | None:
    (x,) = site.inputs
    return x.to(F32).apply("rec").to(x.dtype) if x.dtype == site.dtype != F32 else None


def rsqrt(site: Site) -> Term:
    return site.inputs[0].apply("sqrt").apply("rec", out=site.out)


def floor_or_ceil(site: Site) -> Term | None:
    (x,) = site.inputs
    rounding = site.node.attrs["fun"]
    if not x.is_tensor:
        return None
    if x.dtype == site.dtype and x.dtype in (F16, BF16):
        x = x.to(F32).to(F32, rounding)
    return x.to(site.dtype, rounding, out=site.out)


def extremum_of_numbers(site: Site) -> Term:
    """Expand maxnum and minnum, which ignore a NaN operand, with selects."""
    x, y = site.inputs
    x_is_nan, y_is_nan = is_nan(x), is_nan(y)
    site.sizes_from = x.value if x.is_tensor else site.out.value
    extremum = x.apply(site.node.attrs["fun"].replace("num", ""), y)
    return y_is_nan.choose(x, x_is_nan.choose(y, extremum))


def _quotient(x: Term, y: Term, dtype: DType, rounding: str, *, unsigned: bool = False) -> Term:
    """Divide in f32, and round the quotient to `dtype`."""
    site = x.site
    if x.dtype != F32:
        x, y = x.to(F32, unsigned=unsigned), y.to(F32, unsigned=unsigned)
    quotient = x.apply("div", y, out=site.empty(site.out, F32))
    if dtype in (I8, I16):
        return quotient.to(I32, rounding).to(dtype, "truncwithoverflow")
    return quotient.to(dtype, rounding)


def _warn_of_float_division(site: Site) -> None:
    if site.dtype.bits > 16:
        site.warn(f"{site.dtype} division is done in f32, so it is inexact for operands past 2^24")


def integer_division(site: Site) -> Term | None:
    if site.dtype.is_float or site.dtype == I64:
        return None
    x, y = site.inputs
    _warn_of_float_division(site)
    return _quotient(x, y, site.dtype, "trunc", unsigned=site.node.attrs["fun"] == "div_unsigned")


def rounding_division(site: Site) -> Term:
    x, y = site.inputs
    fun = site.node.attrs["fun"]
    if fun != "ceildivui":
        _warn_of_float_division(site)
        return _quotient(x, y, site.dtype, fun.removesuffix("divsi"))
    if site.dtype != I8:
        site.warn("ceildivui passes its quotient through f16, so it is inexact past 2048")
    quotient = _quotient(x.to(F32, unsigned=True), y.to(F32, unsigned=True), F32, "ceil")
    return quotient.to(I32, "ceil").to(F16).to(site.dtype, wraps=False, unsigned=True)


def _unless_zero(divisor: Term, remainder: Term, substitute: int) -> Term:
    """Return `remainder`, with `substitute` wherever the divisor is zero."""
    divisor = divisor if divisor.is_tensor else remainder.filled(divisor)
    return divisor.equals(0).choose(substitute, remainder)


def remainder(site: Site) -> Term | None:
    """Expand mod to x - trunc(x / y) * y. Wide integers keep the op, with a test for zero."""
    x, y = site.inputs
    dtype = site.dtype
    unsigned = site.node.attrs["fun"] == "modui"
    if site.node.attrs.get("already_handle_mod_zero"):
        return None
    if dtype.is_float:
        site.warn("mod becomes x - trunc(x / y) * y: inexact for a large quotient, and NaN for an infinite y")
        quotient = _quotient(x, y, F32, "trunc").to(dtype, wraps=False)
        product = y.apply("mul", quotient, out=site.empty(site.out))
        return x.apply("sub", product, out=site.empty(site.out))
    substitute = 255 if unsigned and dtype.bits < 32 else -1
    if not constant_behind(y).number:
        site.warn(f"an integer mod by zero gives {substitute}")
    if dtype.bits >= 32:
        return _unless_zero(y, site.clone(already_handle_mod_zero=True)[0], substitute)
    x, y = x.to(F32, "trunc", unsigned=unsigned), y.to(F32, "trunc", unsigned=unsigned)
    product = y.apply("mul", _quotient(x, y, F32, "trunc"), out=site.empty(site.out, F32))
    result = _unless_zero(y, x.apply("sub", product, out=site.empty(site.out, F32)), substitute)
    return (result.to(F16, wraps=False) if dtype == I8 else result).to(dtype, wraps=False, unsigned=unsigned)


def wrapped(x: Term, dtype: DType) -> Term:
    """Wrap a float into an integer type's range as the compiler does, which misses values below the range."""
    half = 2 ** (dtype.bits - 1)
    return (x + half).apply("mod", 2 * half) + -half


def integer_power(site: Site) -> Term | None:
    dtype = site.dtype
    if dtype not in (I8, I16) or any(x.dtype != dtype for x in site.inputs):
        return None
    site.warn(f"powi on {dtype} becomes exp(y * log|x|) in f32, cut to an integer: it can be off by one")
    x, y = (operand.to(F32) for operand in site.inputs)
    result = x.apply("powf", y, out=site.out.to(F32))
    return (result if dtype == I8 else wrapped(result, dtype)).to(dtype)


def wide_product(site: Site) -> list[Term] | None:
    x, y = site.inputs
    if x.dtype != I8:
        return None
    product = x.to(I16) * y.to(I16)
    high = product.apply("shrsi", 8)
    low = product.apply("shli", 8).apply("shrsi", 8)
    high, low = (half.to(I8, "truncwithoverflow") for half in (high, low))
    return [low, high]


def product_of_masks(site: Site) -> Term | None:
    x, y = site.inputs
    return x.apply("vand", y, out=site.out) if x.dtype == y.dtype == BOOL else None


def xor_as_not(site: Site) -> Term | None:
    x = site.inputs[0]
    ones = constant_behind(site.inputs[1])
    is_all_ones = not ones.dtype.is_float and (ones.number is True or ones.number == -1)
    return x.apply("vnot", out=x) if is_all_ones and x.is_tensor else None


def xor(site: Site) -> Term:
    """Expand xor to (x | y) & ~(x & y)."""
    x, y = site.inputs
    site.sizes_from = site.out.value
    either = x | y
    both = x & y
    return both.apply("vnot", out=both) & either


def _is_emulated_shift(site: Site) -> bool:
    return (
        site.node.attrs["fun"] != "shrui" and site.term(site.node.result).mark("soft_simd_mode") is not None
    )


def shift_by_arithmetic(site: Site) -> Term | None:
    """Multiply or divide by a power of two, for a shift that is marked `soft_simd_mode`."""
    x, count = site.inputs
    dtype = site.dtype
    is_left = site.node.attrs["fun"] == "shli"
    if not _is_emulated_shift(site) or x.type != count.type or dtype.bits > (32 if is_left else 16):
        return None
    if dtype != I32:
        x, count = x.to(I32), count.to(I32)
    is_valid = (count >= 0) & (count < (32 if is_left else 31))
    factor = site.call("powi", 2, is_valid.choose(count, 0))
    if is_left:
        result = is_valid.choose(x * factor, 0)
    else:
        result = is_valid.choose(x.apply("floordivsi", factor), (x >= 0).choose(site.scalar(0, I32), -1))
    return result if dtype == I32 else result.to(dtype, "truncwithoverflow")


def shift_of_bytes(site: Site) -> Term | None:
    fun = site.node.attrs["fun"]
    if site.inputs[0].dtype != I8 or _is_emulated_shift(site):
        return None
    x, count = (operand.to(I16, unsigned=fun == "shrui") for operand in site.inputs)
    rounding = "truncwithoverflow" if fun == "shli" else "rint"
    return x.apply(fun, count).to(I8, rounding, unsigned=fun == "shrui")


def integer_comparison(site: Site) -> Term | None:
    """Widen i8 and unsigned i32, and order signed i32 by testing which operand equals the maximum."""
    x, y = site.inputs
    fun = site.node.attrs["compare_fn"]
    unsigned = fun.startswith("vu")
    if x.dtype == I8 or (x.dtype == I32 and unsigned):
        x, y = (operand.to(F16 if x.dtype == I8 else I64, unsigned=unsigned) for operand in (x, y))
        return site.compare(fun.replace("vu", "v"), x, y)
    if x.dtype != I32 or fun in ("veq", "vne"):
        return None
    test = "vne" if fun in ("vlt", "vgt") else "veq"
    return site.compare(test, x.apply("max_signed", y), x if fun in ("vlt", "vge") else y)


def nonzero_as_cast(site: Site) -> Term | None:
    if site.node.attrs["compare_fn"] != "vne":
        return None
    for zeros, x in (site.inputs, site.inputs[::-1]):
        scalar = zeros.source("linalg.fill")
        if scalar and not scalar.dtype.is_float and scalar.number == 0:
            return x if x.dtype == BOOL and x.is_tensor else site.emit("hfusion.cast", [x], site.out)
    return None


def not_equal(site: Site) -> Term | None:
    x, y = site.inputs
    return x.equals(y).apply("vnot", out=site.out) if site.node.attrs["compare_fn"] == "vne" else None
