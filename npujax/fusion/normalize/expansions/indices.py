"""The rules of `hfusion-normalize-ops` for `hfusion.reduce_with_index`, which is argmin and argmax.

The compiler moves the reduced axis last, widens narrow values, adds a search for NaN, and computes indices in
i32. Each step adds ops and buffers.
"""

from __future__ import annotations

import math

from npujax.fusion.normalize.expansions.exponentials import is_nan
from npujax.fusion.normalize.retyping import computed_in
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Type
from npujax.ops.dtypes import BOOL, F16, I8, I32, I64


def along_last_axis(site: Site) -> list[Term] | None:
    """Transpose the reduced axis to the end, if the sizes suit the transposing instruction."""
    (axis,) = site.node.attrs["dimensions"]
    shape = site.inputs[0].type.shape
    dtype = site.dtype
    if axis == len(shape) - 1 or not dtype.is_float or None in shape:
        return None
    sizes = shape[axis] or 0, math.prod(size or 0 for size in shape[axis + 1 :])
    if all(one % (256 // dtype.bits) or other % 16 for one, other in (sizes, sizes[::-1])):
        return None
    order = (*range(axis), *range(axis + 1, len(shape)), axis)
    inputs = [
        site.emit("linalg.transpose", [x], site.term(site.empty_like(x.value, axes=order)), permutation=order)
        for x in site.inputs
    ]
    return site.clone(inputs, dimensions=(len(shape) - 1,))


def of_narrow_values(site: Site) -> list[Term] | None:
    dtype = site.dtype
    kind = site.node.attrs["reduce_kind"]
    if dtype not in (BOOL, I8):
        return None
    unsigned = kind.endswith("ui") and dtype == I8
    return computed_in(
        site,
        dtype,
        F16,
        widen=lambda x: x.to(F16, unsigned=unsigned),
        narrow_again=lambda x: x.to(dtype, wraps=dtype == BOOL, unsigned=unsigned),
        reduce_kind=kind.removesuffix("ui"),
        unsigned_src=False,
        already_denaned=dtype == I8,
    )


def with_nan_first(site: Site) -> list[Term] | None:
    """Add a second reduce that finds a NaN, whose index then wins."""
    if not site.dtype.is_float or site.node.attrs.get("already_denaned"):
        return None
    x, *indices = site.inputs
    value, index = site.clone(already_denaned=True)
    winner = -math.inf if site.node.attrs["reduce_kind"] == "min" else math.inf
    flags = is_nan(x).choose(site.scalar(winner, x.dtype), 0, out=site.empty(x))
    found, where = site.clone([flags, *indices], [site.empty(value), site.empty(index)], already_denaned=True)
    has_nan = site.plain("hfusion.isinf", [found], Type(BOOL, found.type.shape))
    return [value, has_nan.choose(where, index, out=site.empty(where))]


def with_narrow_indices(site: Site) -> list[Term] | None:
    x, *indices = site.inputs
    start, first_index = map(site.term, site.node.outs)
    if first_index.dtype != I64:
        return None
    inputs = [x, *(given.to(I32) for given in indices)]
    # The compiler forgets here that it has dealt with NaN, and deals with it again.
    value, index = site.clone(inputs, [start, first_index.to(I32)], already_denaned=False)
    return [value, index.to(I64)]
