"""The rules of `hfusion-normalize-ops` for casts.

The vector unit converts only between some pairs of types, so the compiler routes other casts through a third
type. It also moves a cast before a fill or a broadcast. Both can round twice, or lose the cast's rounding,
sign or saturation; the rules do the same, and warn.
"""

from __future__ import annotations

from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize.expansions.arithmetic import wrapped
from npujax.fusion.normalize.terms import Site, Term, default_rounding
from npujax.graph.ir import Type
from npujax.ops.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, DType

# The types that a cast passes through. Those of the first table read the source with the cast's sign.
_SIGN_KEEPING_ROUTES = {
    **{(source, BF16): (F32,) for source in (I8, I16, I32, I64)},
    **{(I8, target): (F16,) for target in (F32, I16, I32)},
    (I64, F16): (F32,),
    (I8, I64): (F16, F32),
}
_SIGNED_ROUTES = dict.fromkeys([(BOOL, I64), (I32, F16), (I16, I32), (I16, I64)], (F32,))
_SATURATING_ROUTES = {
    **dict.fromkeys([(F32, I16), (F16, I8), (I64, I32), (I32, I16)], ()),
    **dict.fromkeys([(F32, I8), (I16, I8)], (F16,)),
    **dict.fromkeys([(I64, I8), (I32, I8)], (F32, F16)),
    (I64, I16): (F32,),
}
_TESTED_AS = {I8: F16, I16: F16, F16: F16, I32: F32, I64: F32, BF16: F32, F32: F32}


def _is_unsigned(site: Site) -> bool:
    return bool(site.node.attrs["cast"] == "cast_unsigned")


def _warn_of_lost_modes(site: Site, *, keeps_rounding: bool, keeps_sign: bool) -> None:
    source = site.inputs[0].dtype
    target = site.dtype
    rounding = site.node.attrs["round_mode"]
    used = default_rounding(source, target)
    if not keeps_rounding and rounding.removesuffix("withoverflow") != used:
        site.warn(f"the cast from {source} to {target} rounds with {used}, not with {rounding}")
    if site.node.attrs["enable_saturate"] or site.node.attrs["unsigned_mode"] != "si2si":
        site.warn("this cast is rewritten without its enable_saturate and unsigned_mode")
    if not keeps_sign and _is_unsigned(site) and source != BOOL:
        site.warn(f"the unsigned cast from {source} to {target} becomes a signed one", always=True)


def _saturation_mark(site: Site) -> Step | None:
    mark = site.term(site.node.result).mark("overflow_mode")
    return mark if mark and mark.attrs["overflow_mode"].endswith("saturate") else None


def _warn_of_moving(site: Site, *, keeps_sign: bool = False) -> None:
    _warn_of_lost_modes(site, keeps_rounding=True, keeps_sign=keeps_sign)
    saturates = _saturation_mark(site) or not site.node.attrs["enable_overflow"]
    if saturates and site.dtype.kind == "int" and site.inputs[0].dtype.bits >= site.dtype.bits:
        site.warn("this cast moves before the fill or broadcast that it reads, and no longer saturates")


def before_broadcast(site: Site) -> Term | None:
    (x,) = site.inputs
    dtype = site.dtype
    rounding = site.node.attrs["round_mode"]
    broadcast = x.made_by("linalg.broadcast")
    if broadcast is None or (x.dtype == F16 and dtype in (BOOL, I8)):
        return None
    _warn_of_moving(site)
    converted = site.term(broadcast.inputs[0]).to(dtype, rounding)
    return site.emit("linalg.broadcast", [converted], site.empty(site.out), **broadcast.attrs)


def before_fill(site: Site) -> Term | None:
    (x,) = site.inputs
    dtype = site.dtype
    rounding = site.node.attrs["round_mode"]
    scalar = x.source("linalg.fill")
    if scalar is None:
        return None
    if rounding == default_rounding(x.dtype, dtype):
        _warn_of_moving(site, keeps_sign=scalar.number is not None and scalar.number >= 0)
        _warn_of_scalar_cast(scalar, dtype, is_rounded=x.dtype == dtype)
        return site.fill(scalar.to(dtype), site.empty(site.out))
    if x.type.rank == 0:
        return None
    _warn_of_moving(site)
    point = site.fill(scalar, site.plain("tensor.empty", [], Type(scalar.dtype)))
    axes = tuple(range(x.type.rank))
    return site.emit("linalg.broadcast", [point.to(dtype, rounding)], site.empty(site.out), dimensions=axes)


def _warn_of_scalar_cast(scalar: Term, dtype: DType, *, is_rounded: bool) -> None:
    """Warn where the scalar `arith` cast differs from the `hfusion.cast` that it replaces."""
    site = scalar.site
    number = scalar.number
    if is_rounded and dtype.is_float and (number is None or number % 1):
        site.warn("the rounding of a filled tensor to whole numbers is dropped", always=True)
    if scalar.dtype == BOOL != dtype and number is not False:
        site.warn(f"a filled i1 that is true is cast to the {dtype} -1, not 1", always=dtype.is_float)
    if dtype == BOOL != scalar.dtype and number not in (0, 1):
        site.warn(
            "a filled tensor that is cast to i1 gives its lowest bit, not whether it is nonzero", always=True
        )


def in_steps(site: Site) -> Term | None:
    """Route a cast through the types between which the vector unit can convert."""
    (x,) = site.inputs
    target = site.dtype
    if target == BOOL:
        wide = _TESTED_AS.get(x.dtype)
        if wide is None:
            return None
        return (x if wide == x.dtype else x.to(wide)).differs(0)
    if x.dtype.bits > target.bits and not target.is_float:
        mark = _saturation_mark(site)
        if mark:
            return _saturating(site, mark) if (x.dtype, target) in _SATURATING_ROUTES else None
        return _wrapping(site)
    keeps_sign = (x.dtype, target) in _SIGN_KEEPING_ROUTES
    route = _SIGN_KEEPING_ROUTES.get((x.dtype, target)) or _SIGNED_ROUTES.get((x.dtype, target))
    if route is None:
        return None
    _warn_of_lost_modes(site, keeps_rounding=not target.is_float or x.dtype.bits <= 8, keeps_sign=keeps_sign)
    x = x.to(route[0], unsigned=keeps_sign and _is_unsigned(site))
    for dtype in (*route[1:], target):
        x = x.to(dtype)
    return x


def _saturating(site: Site, mark: Step) -> Term:
    """Route a narrowing cast that is marked to saturate."""
    (x,) = site.inputs
    target = site.dtype
    route = _SATURATING_ROUTES[x.dtype, target]
    from_float = x.dtype.is_float
    _warn_of_lost_modes(site, keeps_rounding=not from_float, keeps_sign=from_float)
    for dtype in route:
        x = x.to(dtype, "trunc", wraps=False)
    rounding = "trunc" if x.dtype.is_float else "rint"
    result = x.to(target, rounding, wraps=False, unsigned=from_float and _is_unsigned(site))
    site.spent_marks.append(mark)
    return result


def _wrapping(site: Site) -> Term | None:
    """Route a narrowing cast to an integer that is not marked to saturate."""
    (x,) = site.inputs
    target = site.dtype
    attrs = site.node.attrs
    pair = (x.dtype, target)
    wraps = attrs["enable_overflow"]
    unsigned = _is_unsigned(site)
    if pair == (F32, I8) or (pair == (F32, I16) and wraps):
        x = x.to(I32, unsigned=unsigned and target == I16)
    elif pair == (F16, I8) and wraps:
        _warn_of_lost_modes(site, keeps_rounding=False, keeps_sign=True)
        site.warn(
            "the cast from f16 to i8 first adds 128 in f16: a fraction can round up, and x < -128 is clamped"
        )
        return wrapped(x, target).to(target, wraps=False, unsigned=unsigned)
    elif pair in ((I64, I16), (I64, I8)):
        x = x.to(I32, "truncwithoverflow")
    elif pair not in ((I32, I8), (I16, I8)) or attrs["round_mode"] == "truncwithoverflow":
        return None
    _warn_of_lost_modes(site, keeps_rounding=not pair[0].is_float, keeps_sign=True)
    if not wraps and attrs["round_mode"] != "truncwithoverflow":
        site.warn(f"the cast from {pair[0]} to {target} wraps, although enable_overflow is false")
    return x.to(target, "truncwithoverflow")


def scalar_round_trip(site: Site) -> Term | None:
    original = site.inputs[0].source("arith.truncf")
    return original if original and original.type == site.node.result.type else None
