"""What a graph's text and plan say about its outputs and its indices."""

import dataclasses
from collections.abc import Iterator, Mapping

from npujax.autoschedule.nest import Compute, For, op_name
from npujax.autoschedule.scheduled import ScheduledKernel
from npujax.golden import sensitivity
from npujax.golden.case import Label, TileMap
from npujax.golden.inputs import Recipe
from npujax.graph import dims, formula
from npujax.graph.bodies import split_captures
from npujax.graph.formula import Apply, Bitcast, Cast, Expr, Operand
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import accumulates, behind_reshapes, formula_of, is_unfilled, read_operands, role
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import BOOL
from npujax.runtime.graphs.sized import SizedGraph

_APPROXIMATE = ("erfinv", "bessel")
_MOVES = ("tensor.", "arith.constant", "hfusion.flip", "hfusion.gather", "interleave")


def ops_of(node: Node) -> list[str]:
    """The rows of the op tables that an elementwise node applies."""
    expr = formula_of(node)
    return [part.name for part in formula.walk(expr) if isinstance(part, Apply)] if expr else []


def described(node: Node) -> str:
    name = op_name(node)
    short = name.partition(":")[2] if "elemwise" in name else node.op.partition(".")[2]
    return sensitivity.named(f"{short} ({node.results[0].name})", node.at)


def is_float_sum(node: Node) -> bool:
    return tuple(node.attrs.get("combiners", ())) == ("arith.addf",)


def filled_values(graph: Graph) -> list[Value]:
    return [value for value in graph.values() if not is_unfilled(graph, value)]


def labels(graph: Graph, given: Mapping[Value, Label] | None = None) -> list[Label]:
    found = {arg: (given or {}).get(arg, sensitivity.UNTOUCHED) for arg in graph.args}
    for node in graph.nodes:
        found.update(dict.fromkeys(node.results, _label(node, [found[value] for value in node.operands])))
    return [found[value] for value in graph.results]


def _label(node: Node, operands: list[Label]) -> Label:
    if expr := formula_of(node):
        label = _of_formula(expr, operands, described(node))
        is_atomic_sum = node.attrs.get("atomic_kind") == "add" and expr.dtype.is_float
        return sensitivity.unordered(label, described(node)) if is_atomic_sum else label
    label = sensitivity.joined(operands[number] for number in read_operands(node))
    if node.op in ("hfusion.gather", "tensor.extract"):  # what lies at the next index need not be near
        return dataclasses.replace(label, quantised=operands[0].quantised)
    if any(word in node.op for word in _MOVES):
        return label
    label = sensitivity.joined([label, *(labels(node.body) if node.body else ())])
    has_floats = any(value.type.dtype.is_float for value in node.results)
    sums = {"arith.addf", "arith.mulf"}.intersection(node.attrs.get("combiners", ()))
    reduces_by_body = node.body is not None and node.op in ("linalg.reduce", "linalg.generic")
    reduces_by_body = reduces_by_body and _body_sums(node)
    if has_floats and (sums or reduces_by_body or accumulates(node)):
        return sensitivity.unordered(label, described(node))
    is_approximate = any(word in node.op for word in _APPROXIMATE)
    return sensitivity.after_op(label, node.op, described(node), gives_float=is_approximate)


def _body_sums(node: Node) -> bool:
    """Whether the body adds to or multiplies a destination's running value."""
    assert node.body is not None
    own, _ = split_captures(node, node.body.args)
    running = set(own[len(own) - len(node.outs) :])
    return any({"add", "mul"} & set(ops_of(each)) and running & set(each.inputs) for each in node.body.nodes)


def _of_formula(expr: Expr, operands: list[Label], place: str) -> Label:
    if isinstance(expr, Operand):
        return operands[expr.number]
    label = sensitivity.joined(_of_formula(arg, operands, place) for arg in expr.args)
    if isinstance(expr, Apply):
        return sensitivity.after_op(label, expr.name, place, gives_float=expr.dtype.is_float)
    if isinstance(expr, Cast):
        to_integer = not expr.dtype.is_float and expr.dtype != BOOL
        return sensitivity.after_cast(label, from_float=expr.args[0].dtype.is_float, to_integer=to_integer)
    return label


def tile_maps(plan: SizedGraph) -> list[TileMap | None]:
    graph = plan.fused.graph
    maps = {
        value: _tile_map(scheduled, number)
        for scheduled in plan.scheduled.values()
        for number, value in enumerate(scheduled.symbolic.kernel.results)
    }
    return [maps.get(value) or maps.get(behind_reshapes(graph, value)) for value in graph.results]


def _tile_map(plan: ScheduledKernel, number: int) -> TileMap | None:
    makers = {tile: statement for statement in plan.nest.body for tile in statement.results}
    tile = plan.nest.results[number]
    while isinstance(maker := makers.get(tile), Compute) and role(maker.node) is Role.RESHAPE:
        tile = maker.operands[0].tile
    if not isinstance(maker, For):
        return None
    window, shape = maker.yields[maker.results.index(tile)].window, tile.shape
    axes, sizes = [], []
    for cut in maker.loop.cuts:
        extent, size = (dims.evaluate(dim, plan.sizes) for dim in (cut.extent, cut.tile))
        if cut in window:
            axes.append(window.index(cut))
            sizes.append(size)
        elif extent > size:
            return None
    extents = tuple(dims.evaluate(size, plan.sizes) for size in shape)
    return TileMap(extents, tuple(axes), tuple(sizes), dims.evaluate(maker.loop.cores, plan.sizes))


def index_recipes(plan: SizedGraph) -> dict[int, Recipe]:
    """A range for each integer argument that reaches an index through nothing but moves and casts."""
    graph = plan.fused.graph
    bounds = _index_bounds(graph, plan)
    return {
        n: Recipe(parameters=(0, max(bounds[arg] - 1, 0)))
        for n, arg in enumerate(graph.args)
        if arg in bounds
    }


def indexes_an_empty_axis(plan: SizedGraph) -> bool:
    """Whether the graph looks an element up where there is none, so that no index could be valid."""
    lookups = (pair for node in plan.fused.graph.nodes for pair in _indices_of(node, plan, {}))
    return any(size == 0 and 0 not in plan.shape(index) for index, size in lookups)


def _wraps_an_index(node: Node, graph: Graph) -> bool:
    """Whether this is `where(i < 0, i + n, i)`, with which JAX lets an index count from the end."""
    if node.op != "hfusion.select":
        return False
    _, shifted, index = node.inputs
    return any(shifted in user.results for user in graph.users.get(index, ()))


def _index_bounds(
    graph: Graph, plan: SizedGraph, outside: Mapping[Value, Value] | None = None
) -> dict[Value, int]:
    bounds: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        found = list(_indices_of(node, plan, outside or {}))
        expr = formula_of(node) if not node.body else None
        is_move = all(isinstance(x, Operand | Cast | Bitcast) for x in formula.walk(expr)) if expr else False
        if node.results[0] in bounds and (is_move or (expr is None and any(w in node.op for w in _MOVES))):
            sources = node.inputs if node.op == "tensor.concat" else node.inputs[:1]
            found += [(value, bounds[node.results[0]]) for value in sources]
        elif node.results[0] in bounds and _wraps_an_index(node, graph):
            found.append((node.inputs[2], bounds[node.results[0]]))
        for value, size in found:
            if not value.type.dtype.is_float:
                bounds[value] = min(bounds.get(value, size), size)
    return bounds


def _indices_of(node: Node, plan: SizedGraph, outside: Mapping[Value, Value]) -> Iterator[tuple[Value, int]]:
    def shape(value: Value) -> tuple[int, ...]:
        value = outside.get(value, value)
        static = tuple(size for size in value.type.shape if size is not None)
        is_known = value in plan.fused.graph.users
        return static if len(static) == value.type.rank else plan.shape(value) if is_known else ()

    if node.op == "hfusion.gather" and shape(node.inputs[0]):
        yield node.inputs[1], shape(node.inputs[0])[node.attrs["axis"]]
    elif node.op == "hfusion.histogram":
        yield node.inputs[0], node.attrs["num_bins"]
    elif node.op in ("tensor.extract", "tensor.insert"):
        indexed, *place = node.inputs[node.op == "tensor.insert" :]
        yield from zip(place, shape(indexed), strict=False)
    elif node.body:
        (own, captured), (elements, inner) = (split_captures(node, x) for x in (node.inputs, node.body.args))
        outer = dict(zip(inner, captured, strict=True))
        if node.op != "scf.for":
            outer |= dict(zip(elements, own, strict=False))
        within = _index_bounds(node.body, plan, {arg: outside.get(v, v) for arg, v in outer.items()})
        yield from ((outer[arg], size) for arg, size in within.items() if arg in outer)
