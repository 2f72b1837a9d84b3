"""The rules of `hfusion-normalize-ops` for `signbit`, `isinf`, `isnan` and `nextafter`.

The compiler builds these from integer ops on a float's bits. The values stay the same, but the extra ops take
buffers.
"""

from __future__ import annotations

from npujax.fusion.normalize.expansions.exponentials import is_nan
from npujax.fusion.normalize.terms import Site, Term
from npujax.ops.dtypes import BF16, BOOL, F16, F32

_INFINITY = {16: 0x7C00, 32: 0x7F800000}  # bf16 has become f32 by now


def _float_input(site: Site) -> Term | None:
    x = site.inputs[0]
    return x if x.dtype in (F16, BF16, F32) and x.is_tensor else None


def signbit(site: Site) -> Term | None:
    x = _float_input(site)
    if not x:
        return None
    integer = x.dtype.signed
    return (x.bits_as(integer) & integer.limits[0]).differs(0)


def isinf(site: Site) -> Term | None:
    x = _float_input(site)
    if not x:
        return None
    integer = x.dtype.signed
    magnitude_mask = site.fill(integer.limits[1], site.empty(x, integer))
    excess = (x.bits_as(integer) & magnitude_mask) + -_INFINITY[x.dtype.bits]
    is_other = abs(excess.bits_as(x.dtype)).bits_as(integer).apply("min_signed", 1)
    negated = is_other.apply("mul", -1, out=is_other)
    return negated.apply("add", 1, out=negated).to(BOOL)


def isnan(site: Site) -> Term | None:
    x = _float_input(site)
    return is_nan(x) if x else None


def nextafter(site: Site) -> Term | None:
    if site.dtype not in (F16, F32):
        return None
    x, y = site.inputs
    site.sizes_from = x.value
    integer = x.dtype.signed
    sign_mask, size_mask = integer.limits
    x_bits, y_bits = x.bits_as(integer), y.bits_as(integer)
    x_is_nan = ~x.equals(x)
    any_nan = x_is_nan | ~y.equals(y)
    the_nan = x_is_nan.choose(x_bits, y_bits)
    x_size = x_bits & size_mask
    y_size = y_bits & size_mask
    are_equal = x.equals(y)
    x_is_zero, y_is_zero = x_size.equals(0), y_size.equals(0)
    x_sign, y_sign = x_bits & sign_mask, y_bits & sign_mask
    least = y_sign | 1
    signs_differ = ~x_sign.equals(y_sign)
    stepped = x_bits + ((x_size > y_size) | signs_differ).choose(site.scalar(-1, integer), 1)
    bits = x_is_zero.choose(y_is_zero.choose(y_bits, least), stepped)
    return any_nan.choose(the_nan, are_equal.choose(y_bits, bits)).bits_as(x.dtype)
