"""The rules of `hfusion-normalize-ops` for ops that the vector unit lacks on f16, i8 or i1.

The compiler runs them in a wider type, between casts. That needs wider buffers, and changes some results: an
f16 sum is rounded only at its end.
"""

from __future__ import annotations

from npujax.fusion.normalize.retyping import FLOAT_TWINS, computed_in, converted, mentions
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Node
from npujax.ops.dtypes import BOOL, F16, F32, I8, I16, I32, DType

# For each function on i8, its float counterpart and type. Other functions have separate rules, or need none.
_ON_BYTES = {
    **{fun: (fun, F32) for fun in ("add", "sub", "mul")},
    **{f"{side}_{sign}": (f"{side}f", F16) for side in ("max", "min") for sign in ("signed", "unsigned")},
    "absi": ("abs", F16),
    "relu": ("relu", F16),
}
_MASK_COMBINERS = {
    **dict.fromkeys(("arith.addi", "arith.maxui", "arith.maxsi"), "arith.ori"),
    **dict.fromkeys(("arith.muli", "arith.minui", "arith.minsi"), "arith.andi"),
}


def half_in_f32(site: Site) -> list[Term] | None:
    return computed_in(site, F16, F32) if site.dtype == F16 and mentions(site, F16) else None


def _combining_ops(reduce: Node) -> list[str]:
    return [step.op for step in reduce.body.nodes] if reduce.body else list(reduce.attrs["combiners"])


def half_sum(site: Site) -> list[Term] | None:
    is_sum = mentions(site, F16) and "arith.addf" in _combining_ops(site.node)
    return computed_in(site, F16, F32) if is_sum else None


def half_product(site: Site) -> Term | None:
    return site.clone(outs=[site.out.to(F32)])[0].to(F16) if site.dtype == F16 else None


def byte_function(site: Site) -> Term | None:
    if site.node.attrs["fun"] not in _ON_BYTES or site.dtype != I8:
        return None
    fun, wide = _ON_BYTES[site.node.attrs["fun"]]
    unsigned = site.node.attrs["fun"].endswith("unsigned")
    *inputs, out = converted([*site.inputs, site.out], I8, lambda x: x.to(wide, unsigned=unsigned))
    return site.call(fun, *inputs, out=out).to(I8, wraps=not unsigned, unsigned=unsigned)


def byte_scan(site: Site) -> list[Term] | None:
    return computed_in(site, I8, I32, narrow_again=lambda x: x.to(I8, "trunc")) if site.dtype == I8 else None


def byte_reduce(site: Site) -> list[Term] | None:
    """Reduce i8 in f32 if it adds, and otherwise in f16."""
    node = site.node
    ops = _combining_ops(site.node)
    last = node.body.producers.get(node.body.results[0]) if node.body else None
    deciding = last.op if last else next(iter(ops), None)
    if not mentions(site, I8) or deciding not in (*FLOAT_TWINS, "arith.select"):
        return None
    wide = F32 if "arith.addi" in ops else F16
    unsigned = deciding in ("arith.maxui", "arith.minui")
    if node.body or "arith.muli" in ops:
        site.warn(f"this reduce of i8 is done in {wide}, where no step wraps")
    combiners = tuple(
        FLOAT_TWINS.get(name, name) if value.type.dtype == I8 else name
        for name, value in zip(node.attrs["combiners"], node.results, strict=False)
    )
    wraps = not deciding.startswith(("arith.max", "arith.min"))
    return computed_in(
        site,
        I8,
        wide,
        widen=lambda x: x.to(wide, unsigned=unsigned),
        narrow_again=lambda x: x.to(I8, wraps=wraps, unsigned=unsigned),
        combiners=combiners,
    )


def mask_reduce(site: Site) -> list[Term] | None:
    combiners = site.node.attrs["combiners"]
    if site.dtype != BOOL or not combiners or combiners[0] not in _MASK_COMBINERS:
        return None
    logical = _MASK_COMBINERS[combiners[0]]
    if combiners[0] in ("arith.addi", "arith.maxsi", "arith.minsi"):
        site.warn(f"a reduce of i1 with {combiners[0]} becomes one with {logical}")
    return site.clone(combiners=(logical, *combiners[1:]))


def _moved_in_f16(site: Site, *dtypes: DType) -> list[Term] | None:
    """Run an op that only moves elements in f16, if its type is one of `dtypes`."""
    dtype = site.dtype
    if dtype not in dtypes:
        return None
    return computed_in(site, dtype, F16, narrow_again=lambda x: x.to(dtype, wraps=False))


def bytes_in_f16(site: Site) -> list[Term] | None:
    return _moved_in_f16(site, I8)


def masks_in_f16(site: Site) -> list[Term] | None:
    return _moved_in_f16(site, BOOL)


def unaligned_insert(site: Site) -> list[Term] | None:
    shape = site.inputs[0].type.shape
    strides = site.node.attrs["static_strides"]
    is_aligned = len(shape) == 1 and strides[0] == 1 and (shape[0] or 0) * site.dtype.bits % 256 == 0
    return None if is_aligned else _moved_in_f16(site, BOOL, I8)


def byte_gather(site: Site) -> Term | None:
    if site.dtype != I8:
        return None
    source, indices = site.inputs
    return site.clone([source.to(F16), indices], [site.out.to(F16)])[0].to(I8, wraps=False)


def narrow_broadcast(site: Site) -> Term | None:
    if site.dtype not in (BOOL, I8):
        return None
    (wide,) = site.clone([site.inputs[0].to(F16, "trunc")], [site.empty(site.out, F16)])
    return wide.to(site.dtype, wraps=False, out=site.out)


def mask_comparison(site: Site) -> Term | None:
    if site.inputs[0].dtype != BOOL:
        return None
    fun = site.node.attrs["compare_fn"]
    if fun in ("vlt", "vle", "vgt", "vge"):
        site.warn("a signed comparison of i1 reads true as 1, not as -1")
    if any(not x.is_tensor and x.number is not False for x in site.inputs):
        site.warn("this comparison reads a true i1 scalar as -1, but a true element as 1", always=True)
    return site.compare(fun.replace("vu", "v"), *(x.to(F16) for x in site.inputs))


def mask_select(site: Site) -> Term | None:
    if site.dtype != BOOL:
        return None
    mask, a, b = site.inputs
    return site.select(mask, a.to(I16), b.to(I16), site.out.to(I16)).to(BOOL, "trunc", wraps=False)
