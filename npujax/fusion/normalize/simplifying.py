"""simplify-ops and inline-brc: what cancels is removed, and what is one number becomes a scalar."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from npujax.diagnostics import warning
from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.bfloat import REMOVABLE
from npujax.fusion.normalize.expansions import ELEMENTWISE
from npujax.fusion.normalize.expansions.arithmetic import constant_behind, xor_as_not
from npujax.fusion.normalize.rewriting import Rules, Warnings, rewritten
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.bodies import body_of
from npujax.graph.builder import Builder
from npujax.graph.ir import INDEX, Graph, Node, Value
from npujax.ops.dtypes import BF16, F16, F32, F64, DType

_PRECISION = {BF16: 0, F16: 1, F32: 2, F64: 3}
# For each function, its neutral operand and the sides on which that may stand.
_NEUTRAL = {"add": (0, (0, 1)), "mul": (1, (0, 1)), "sub": (0, (1,)), "div": (1, (1,))}
_TAKING_SCALARS = (*ELEMENTWISE.split(), "hfusion.select", "linalg.select")


def _round_trip(site: Site) -> Term | None:
    """A chain of casts that ends in the type that it began with."""
    if site.inputs[0].dtype.is_float != site.dtype.is_float:
        return None
    x, chain = site.term(site.node.result), []
    while (cast := x.made_by("hfusion.cast")) and cast.source.type != cast.result.type:
        chain.append(cast)
        x = site.term(cast.source)
        if x.type == site.node.result.type:
            return x if _may_drop(site, chain[::-1]) else None
    return None


def _may_drop(site: Site, chain: list[Step]) -> bool:
    """Only a narrowing between floats that the user wrote, and that is widened again, has to stay."""
    dtypes = [site.dtype, *(cast.result.type.dtype for cast in chain)]
    gains = [
        _PRECISION[new] - _PRECISION[old] if new in _PRECISION and old in _PRECISION else None
        for old, new in pairwise(dtypes)
    ]
    first_loss = next((i for i, gain in enumerate(gains) if gain and gain < 0), len(gains))
    if any(gain and gain > 0 for gain in gains[first_loss:]):
        lossy = [cast for cast, gain in zip(chain, gains, strict=True) if gain is None or gain < 0]
        return all(map(_is_removable, lossy))
    if not all(_holds(dtype, site.dtype) for dtype in dtypes):
        route = " to ".join(dtype.name for dtype in dtypes)
        site.warn(f"the casts from {route} are dropped, with their rounding and wrapping")
    return True


def _is_removable(cast: Node | Step) -> bool:
    return any(flag in (cast.attrs.get("fastmath") or "") for flag in (REMOVABLE["fastmath"], "fast"))


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide.is_float and not narrow.is_float:
        return wide.fraction_bits + 1 >= narrow.bits
    return wide == narrow or (wide.is_float == narrow.is_float and wide.bits > narrow.bits)


def _transposes_that_cancel(site: Site) -> Term | None:
    x, order = site.term(site.node.result), list(range(site.out.type.rank))
    while transpose := x.made_by("linalg.transpose"):
        x, order = site.term(transpose.source), [transpose.attrs["permutation"][axis] for axis in order]
        if order == sorted(order):
            return x
    return None


def _neutral_operand(site: Site) -> Term | None:
    neutral, sides = _NEUTRAL[site.node.attrs["fun"]]
    for side in sides:
        if constant_behind(site.inputs[side]).number == neutral:
            return site.inputs[1 - side]
    return None


_SIMPLIFYING = Rules(
    *scalars.ROWS,
    ("hfusion.cast", _round_trip),
    ("linalg.transpose", _transposes_that_cancel),
    ("hfusion:vxor", xor_as_not),
    ("linalg:add linalg:sub linalg:mul linalg:div", _neutral_operand),
)


def simplify_ops(graph: Graph, warnings: Warnings = None) -> Graph:
    graph = rewritten(graph, _SIMPLIFYING, warnings)
    moved = _with_casts_around_loops(graph, warnings)
    return graph if moved is graph else simplify_ops(moved, warnings)


def _with_casts_around_loops(graph: Graph, warnings: Warnings) -> Graph:
    """A value that each turn of a loop casts on entry and casts back on exit is carried as it is computed."""
    nodes = []
    for node in graph.nodes:
        if node.op == "scf.for":
            body = _with_casts_around_loops(body_of(node), warnings)
            nodes += _uncast_loop(node, warnings) if body is node.body else [node.replace(body=body)]
        else:
            nodes.append(node)
    return graph if tuple(nodes) == graph.nodes else graph.replace(nodes=tuple(nodes))


def _uncast_loop(loop: Node, warnings: Warnings) -> list[Node]:
    body = body_of(loop)
    for number, (carried, yielded) in enumerate(zip(body.args[1:], body.results, strict=False)):
        users, leaving = body.users[carried], body.producers.get(yielded)
        if len(users) != 1 or leaving is None or carried in body.results or leaving is users[0]:
            continue
        entering, computed = users[0], leaving.operands[:1]
        if {entering.op, leaving.op} != {"hfusion.cast"} or carried in entering.outs:
            continue
        wide = entering.result.type
        if computed[0].type != wide or wide.dtype.is_float != carried.type.dtype.is_float:
            continue
        if warnings is not None and not _is_removable(leaving):
            warnings.append(warning("rewrite", "this cast is done once, after the loop", leaving.at))
        init, result = loop.inputs[3 + number], loop.results[number]
        builder, total = Builder(entering.at, result.name), Value(result.name, wide)
        start = builder.into(entering.op, [init], builder.empty_like(init, wide.dtype), **entering.attrs)
        body = body.replace(
            args=_with_item(body.args, 1 + number, entering.result),
            nodes=tuple(node for node in body.nodes if node is not entering),
            results=_with_item(body.results, number, computed[0]),
        )
        inputs, results = _with_item(loop.inputs, 3 + number, start), _with_item(loop.results, number, total)
        builder.nodes.append(loop.replace(inputs=inputs, results=results, body=body))
        out = builder.empty_like(init)
        return [*builder.nodes, leaving.replace(inputs=(total,), outs=(out,), results=(result,))]
    return [loop]


def _with_item(values: tuple[Value, ...], place: int, value: Value) -> tuple[Value, ...]:
    return (*values[:place], value, *values[place + 1 :])


def _uses_for_a_scalar(site: Site, is_scalar: bool) -> Iterator[tuple[Step, int]]:
    """The inputs of elementwise ops that the result reaches, also through casts."""
    pending = [site.node.result]
    while pending:
        value = pending.pop()
        for user in dict.fromkeys(site.editor.users(value)):
            if user.op.endswith(".select") and user.source is value:
                continue
            if user.op in _TAKING_SCALARS and not (is_scalar and value in user.outs):
                yield from ((user, number) for number, read in enumerate(user.inputs) if read is value)
            elif user.op in ("hfusion.cast", "tensor.cast") and user.source is value:
                pending.append(user.result)


def _as_scalar_operand(site: Site) -> Term | None:
    (x,) = site.inputs
    if x.number is None and any(size != 1 for size in x.type.shape):
        return None
    uses = list(_uses_for_a_scalar(site, not x.is_tensor))
    if not uses:
        return None
    if x.is_tensor and x.number is not None:
        x = x.first_element()
    elif x.is_tensor:
        x = site.plain(
            "tensor.extract", [x, *[site.term(site.constant(0, INDEX))] * x.type.rank], x.type.element
        )
    for user, number in uses:
        site.rewirings.append((user, number, x.to(user.inputs[number].type.dtype).value))
    return site.term(site.node.result)


_INLINING = Rules(*scalars.ROWS, ("linalg.fill linalg.broadcast", _as_scalar_operand))


def inline_broadcasts(graph: Graph, warnings: Warnings = None) -> Graph:
    return rewritten(graph, _INLINING, warnings)
